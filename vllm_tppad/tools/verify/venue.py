"""Where `verify` runs, and how it sets up the engine there."""

from dataclasses import dataclass
from typing import Any, Literal

from vllm_tppad import gpus, nogpu
from vllm_tppad.nogpu import engine
from vllm_tppad.tools import machine
from vllm_tppad.tools.errors import Failure
from vllm_tppad.tools.verify import cases, shared_gpu
from vllm_tppad.tools.verify.footprint import GPU_SHARE, Footprint

Kind = Literal["gpus", "shared gpu", "simulated gpus", "cpu ranks"]

_HOST_MODEL_LEN = 2048  # room for an image
_HOST_BATCHED_TOKENS = 256  # so that the long prompt takes several steps


@dataclass(frozen=True)
class Venue:
    kind: Kind
    platform: str | None  # None for this machine's real GPUs
    description: str
    lengths: cases.Lengths

    def require_room(self, needs: Footprint, tp: int, against_tp: int) -> None:
        if self.platform:
            return needs.require_host(max(needs.ranks, against_tp))
        memories = [memory for _, memory in machine.local_gpus()]
        if self.kind == "shared gpu":
            return needs.require_one_gpu(max(needs.ranks, against_tp), memories[0])
        if needs.ranks > len(memories):
            raise Failure(
                f"These flags need {needs.ranks} GPUs, and there are {len(memories)}. "
                "Pass --share-gpu, --simulate or --cpu."
            )
        used = memories[: max(needs.ranks, against_tp)]
        needs.require_gpus(min(tp, against_tp), min(used, key=lambda memory: memory or 0))

    def settings(self, needs: Footprint) -> dict[str, Any]:
        """For `vllm.LLM`, where the user's flags say nothing."""
        if self.platform:
            return {
                "block_size": engine.DEFAULTS["block_size"] if self.platform == nogpu.CPU else None,
                "kv_cache_memory_bytes": needs.kv_bytes,
                "max_model_len": min(needs.max_model_len, _HOST_MODEL_LEN),
                "max_num_batched_tokens": needs.step_tokens(_HOST_BATCHED_TOKENS),
                "skip_mm_profiling": True,
            }
        as_served = {
            "block_size": None,
            "kv_cache_memory_bytes": None,  # a size would turn the extensible cache off
            "max_model_len": -1,  # the model's own, or what fits
            "max_num_batched_tokens": needs.max_num_batched_tokens,  # `vllm.LLM` has other defaults
            "max_num_seqs": needs.max_num_seqs,
            "gpu_memory_utilization": GPU_SHARE,  # scoring a prompt takes room for its logits
        }
        if self.kind == "gpus":
            return as_served
        return as_served | {
            "kv_cache_memory_bytes": needs.kv_bytes,  # no rank can measure what it alone takes
            "max_num_batched_tokens": needs.step_tokens(shared_gpu.BATCHED_TOKENS),
            "max_num_seqs": shared_gpu.SEQUENCES,
        }


def choose(cpu: bool, simulate: str | None, share_gpu: bool, ranks: int) -> Venue:
    if cpu + (simulate is not None) + share_gpu > 1:
        raise Failure("--cpu, --simulate and --share-gpu are three ways to run on fewer GPUs. Choose one.")
    if simulate is not None:
        name = gpus.find(simulate).name
        return Venue(
            "simulated gpus", nogpu.SIMULATED + name, f"simulated {name} GPUs", cases.ON_SIMULATED_GPUS
        )
    if cpu:
        return Venue("cpu ranks", nogpu.CPU, "CPU ranks", cases.ON_CPU_RANKS)
    found = machine.local_gpus()
    if share_gpu and not found:
        raise Failure("--share-gpu needs a GPU, and none was found. Pass --simulate or --cpu.")
    if share_gpu:
        return Venue("shared gpu", None, f"one {found[0][0]}, which the ranks share", cases.ON_GPUS)
    if len(found) < ranks:
        hint = "; --share-gpu would use one" if found else ""
        return Venue("cpu ranks", nogpu.CPU, f"CPU ranks (GPUs here: {len(found)}{hint})", cases.ON_CPU_RANKS)
    return Venue("gpus", None, f"{found[0][0]} GPUs", cases.ON_GPUS)
