"""The steps of `verify`: choose where to run, size the model, then run it at both sizes."""

from dataclasses import dataclass
from typing import Any

from vllm_tppad import gpus, nogpu
from vllm_tppad.nogpu import engine
from vllm_tppad.nogpu.launcher import Launcher
from vllm_tppad.tools import machine, serve_flags
from vllm_tppad.tools.errors import Failure
from vllm_tppad.tools.verify import compare, footprint
from vllm_tppad.tools.verify.checkpoint import Checkpoint

QUESTION = "The capital of France is"
PASSAGE = (
    "Three porters had to carry eight crates up to the observatory, and eight does not divide by three. "
    "The youngest proposed adding an empty crate, so that each would have the same number. The eldest said "
    "that nobody should climb a hill with an empty box. So on Monday she took two and the others three, on "
    "Tuesday the turn passed on, and by the end of the week their backs ached equally. The astronomer, who "
    "only counted lenses, found 8 x 12 = 96 of them every evening and never learned who had carried which."
)


@dataclass(frozen=True)
class Venue:
    platform: str | None  # None for this machine's real GPUs
    description: str


def choose_venue(cpu: bool, simulate: str | None, ranks: int) -> Venue:
    if cpu and simulate is not None:
        raise Failure("--cpu and --simulate are two ways to run without GPUs. Choose one.")
    if simulate is not None:
        gpu = gpus.find(simulate)
        return Venue(nogpu.SIMULATED + gpu.name, f"simulated {gpu.name} GPUs")
    if cpu:
        return Venue(nogpu.CPU, "CPU ranks")
    found = machine.local_gpus()
    if len(found) < ranks:
        return Venue(nogpu.CPU, f"CPU ranks (GPUs here: {len(found)})")
    name, _ = found[0]
    return Venue(None, f"{name} GPUs")


class Verification:
    """Constructing one sizes the model, and fails if it is too large. It fetches no weight."""

    def __init__(
        self,
        launcher: Launcher,
        venue: Venue,
        checkpoint: Checkpoint,
        tp: int,
        against_tp: int,
        flags: list[str],
        dtype: str | None,
        trust_remote_code: bool,
    ) -> None:
        self.launcher, self.folder, self.tp, self.against_tp = launcher, checkpoint.folder, tp, against_tp
        self.prompts = (QUESTION, PASSAGE) if checkpoint.has_tokenizer else engine.PROMPTS
        defaults: dict[str, Any] = {
            **engine.DEFAULTS,
            **checkpoint.options,
            "dtype": dtype or ("float32" if venue.platform else "auto"),
            "block_size": engine.DEFAULTS["block_size"] if venue.platform == nogpu.CPU else None,
            "kv_cache_memory_bytes": None,
            "trust_remote_code": trust_remote_code,
            "language_model_only": True,
            "skip_tokenizer_init": not checkpoint.has_tokenizer,
        }
        (self.options,) = launcher.run(serve_flags.engine_options, 1, str(self.folder), flags, defaults)
        (self.footprint,) = launcher.run(footprint.measure, 1, self.folder, tp, self.options)
        self.ranks = self.footprint.workers * self.footprint.replicas
        if venue.platform:
            self.footprint.require_host(max(self.ranks, against_tp))
            return
        found = machine.local_gpus()
        if self.ranks > len(found):
            raise Failure(
                f"These flags need {self.ranks} GPUs, and there are {len(found)}. Pass --simulate or --cpu."
            )
        _, memory = found[0]
        self.footprint.require_gpus(min(tp, against_tp), memory)

    def run(self, step: machine.Step) -> tuple[compare.Run, compare.Run]:
        """The reference, and the run to judge."""
        job = str(self.folder), self.prompts, self.options, self.footprint
        step(f"Running TP {self.against_tp}")
        (reference,) = self.launcher.run(compare.run, 1, *job, self.against_tp, True)
        step(f"Running TP {self.tp}")
        # An engine without a server has data parallelism only as one process for each rank.
        processes = self.ranks if self.footprint.replicas > 1 else 1
        split, *_ = self.launcher.run(compare.run, processes, *job, self.tp, False)
        return reference, split
