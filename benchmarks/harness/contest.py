"""Run each way to use N devices on the same workload, and make a row of each."""

import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean, median
from typing import Any

from harness import stock
from harness.cluster import Cluster
from harness.sizes import Config
from harness.workload import Measured, Workload, measure
from vllm_tppad.layout.model import ModelSizes
from vllm_tppad.nogpu import engine
from vllm_tppad.nogpu.launcher import Launcher
from vllm_tppad.tools.errors import one_line
from vllm_tppad.tools.verify.checkpoint import Checkpoint

Row = dict[str, Any]
ROUNDING = 0.2  # below float32, how far a fixed token's log-probability may move on average


@dataclass
class Entry:
    """One way to use the devices, and its runs so far."""

    name: str
    split: str
    folder: Path
    options: dict[str, Any]
    env: dict[str, str]
    required: bool = False  # otherwise, failing to start is its result
    runs: list[Measured] = field(default_factory=list)
    error: str | None = None


@dataclass
class Contest:
    """The first engine to run sizes the long workload, and the others must give its tokens."""

    launcher: Launcher
    checkpoint: Checkpoint
    devices: int
    options: dict[str, Any]
    workload: Workload
    repeats: int
    step: Callable[[str], None]
    first: Measured | None = field(default=None, init=False)

    def layouts(self, model: ModelSizes) -> list[Row]:
        source, tp = self.checkpoint.folder, self.devices
        ours = Entry("tppad", f"TP {tp}", source, {"tensor_parallel_size": tp}, stock.ON, required=True)
        smaller = self._stock("stock-tp", stock.tp_sizes(model, tp)[0], 1)
        pipelines = [self._stock("stock-pp", *split) for split in stock.pipelines(model, tp)]
        with tempfile.TemporaryDirectory() as folder:
            rows = self._rounds([ours, self._zero_padded(Path(folder)), smaller, *pipelines])
        return [*rows[:3], max(rows[3:], key=lambda row: row["output_tokens_per_s"] or 0)]

    def backends(self, names: list[str], cluster: Cluster) -> list[Row]:
        """Data-parallel attention and expert parallelism over all devices, on each all-to-all backend."""
        wide = {"data_parallel_size": self.devices, "enable_expert_parallel": True}
        split, folder = f"DEP {self.devices}", self.checkpoint.folder
        entries = [Entry(name, split, folder, wide | {"all2all_backend": name}, stock.ON) for name in names]
        return self._rounds(entries, cluster)

    def _zero_padded(self, folder: Path) -> Entry:
        self.step("Writing the zero-padded copy")
        source, config, tp = self.checkpoint.folder, self.checkpoint.config, self.devices
        entry = Entry("zero-padded", f"TP {tp}", folder, {"tensor_parallel_size": tp}, stock.OFF)
        with _attempt(entry):
            (entry.options["hf_overrides"],) = self.launcher.run(_pad, 1, source, config, tp, folder)
        return entry

    def _stock(self, name: str, tp: int, pp: int) -> Entry:
        options = {"tensor_parallel_size": tp, "pipeline_parallel_size": pp}
        split = f"TP {tp}" + (f" x PP {pp}" if pp > 1 else "")
        return Entry(name, split, self.checkpoint.folder, options, stock.OFF)

    def _rounds(self, entries: list[Entry], cluster: Cluster | None = None) -> list[Row]:
        """Each repeat starts every engine anew, in turn, so that a machine's drift falls on all alike."""
        for turn, entry in enumerate(entries * self.repeats):
            if not entry.error:
                self.step(f"Running {entry.name}, {entry.split} ({len(entry.runs) + 1} of {self.repeats})")
                with _attempt(entry):
                    entry.runs.append(self._run(entry, cluster, turn))
                    self.first = self.first or entry.runs[0]
        return [self._row(entry) for entry in entries]

    def _run(self, entry: Entry, cluster: Cluster | None, turn: int) -> Measured:
        overflow, devices = self.first.overflow if self.first else None, self.devices
        arguments = entry.folder, self.options | entry.options, self.workload, overflow

        def rank() -> Measured:
            if cluster:
                cluster.join(devices)
            return measure(*arguments)

        env = entry.env | (cluster.environment(devices, turn) if cluster else {})
        return self.launcher.run(rank, devices // cluster.nodes if cluster else 1, env=env)[0]

    def _row(self, entry: Entry) -> Row:
        if entry.error or not self.first:
            return {
                "layout": entry.name,
                "output_tokens_per_s": None,
                "kv_tokens": None,
                "error": entry.error,
            }
        check, long = entry.runs[0].check, entry.runs[0].overflow
        samples = {figure: [run.figures[figure] for run in entry.runs] for figure in entry.runs[0].figures}
        return {
            "layout": entry.name,
            "split": entry.split,
            **{figure: median(each) for figure, each in samples.items()},
            "kv_tokens": check.kv_tokens * entry.options.get("data_parallel_size", 1),
            "weight_bytes": max(check.weight_bytes),
            "kv_limited": min(long.count, self.workload.long.count) * long.length > check.kv_tokens,
            **_agreement(self.first.check, check, exact=self.options["dtype"] == "float32"),
            "samples": samples,
        }


def _agreement(first: engine.Result, other: engine.Result, exact: bool) -> Row:
    """Below float32 a correct split may pick other tokens, so there the prompts' fixed tokens count."""
    gap = fmean(engine.gaps(first.prompt_logprobs, other.prompt_logprobs))
    same = first.tokens == other.tokens
    return {"same_tokens": same, "mean_logprob_gap": gap, "agrees": same if exact else gap <= ROUNDING}


@contextmanager
def _attempt(entry: Entry) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if entry.required:
            raise
        entry.error = one_line(error)


def _pad(source: Path, config: Config, tp: int, folder: Path) -> Config:
    from harness import padded_copy

    return padded_copy.write(source, config, tp, folder)
