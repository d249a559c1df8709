"""Run each way to use N devices on the same workload, and make a row of each."""

import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean, median
from typing import Any

from harness import stock
from harness.cluster import Cluster
from harness.sizes import Config
from harness.workload import Measured, Workload, measure
from vllm_tppad.cli.checkpoint import Checkpoint
from vllm_tppad.cli.common import one_line
from vllm_tppad.layout.model import Model
from vllm_tppad.nogpu import engine
from vllm_tppad.nogpu.launcher import Launcher

Row = dict[str, Any]
ROUNDING = 0.2  # below float32, how far a fixed token's log-probability may move on average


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

    def layouts(self, model: Model) -> Iterator[Row]:
        """If ours does not start, that is an error. An alternative that does not start is a result."""
        source, tp = self.checkpoint.folder, self.devices
        yield self._row("tppad", f"TP {tp}", source, {"tensor_parallel_size": tp}, stock.ON)
        yield _attempt("zero-padded", self._zero_padded)
        yield _attempt("stock-tp", self._stock, stock.tp_sizes(model, tp)[0], 1)
        pipelines = [_attempt("stock-pp", self._stock, *split) for split in stock.pipelines(model, tp)]
        yield max(pipelines, key=lambda row: row["output_tokens_per_s"] or 0)

    def backends(self, names: list[str], cluster: Cluster) -> Iterator[Row]:
        """Data-parallel attention and expert parallelism over all devices, on each all-to-all backend."""
        for turn, name in enumerate(names):
            yield _attempt(name, self._expert_parallel, cluster, cluster.environment(self.devices, turn))

    def _zero_padded(self, name: str) -> Row:
        self.step("Writing the zero-padded copy")
        source, config, tp = self.checkpoint.folder, self.checkpoint.config, self.devices
        with tempfile.TemporaryDirectory() as folder:
            (sizes,) = self.launcher.run(_pad, 1, source, config, tp, Path(folder))
            options = {"tensor_parallel_size": tp, "hf_overrides": sizes}
            return self._row(name, f"TP {tp}", Path(folder), options, stock.OFF)

    def _stock(self, name: str, tp: int, pp: int) -> Row:
        options = {"tensor_parallel_size": tp, "pipeline_parallel_size": pp}
        split = f"TP {tp}" + (f" x PP {pp}" if pp > 1 else "")
        return self._row(name, split, self.checkpoint.folder, options, stock.OFF)

    def _expert_parallel(self, name: str, cluster: Cluster, env: dict[str, str]) -> Row:
        options = {
            "data_parallel_size": self.devices,
            "enable_expert_parallel": True,
            "all2all_backend": name,
        }
        return self._row(
            name, f"DEP {self.devices}", self.checkpoint.folder, options, stock.ON | env, cluster
        )

    def _row(
        self,
        name: str,
        split: str,
        folder: Path,
        options: dict[str, Any],
        env: dict[str, str],
        cluster: Cluster | None = None,
    ) -> Row:
        self.step(f"Running {name}, {split}")
        overflow, devices = self.first.overflow if self.first else None, self.devices
        arguments = folder, self.options | options, self.workload, overflow, self.repeats

        def rank() -> Measured:
            if cluster:
                cluster.join(devices)
            return measure(*arguments)

        measured = self.launcher.run(rank, devices // cluster.nodes if cluster else 1, env=env)[0]
        self.first = self.first or measured
        check, long = measured.check, measured.overflow
        return {
            "layout": name,
            "split": split,
            **{figure: median(samples) for figure, samples in measured.samples.items()},
            "kv_tokens": check.kv_tokens * options.get("data_parallel_size", 1),
            "weight_bytes": max(check.weight_bytes),
            "kv_limited": min(long.count, self.workload.long.count) * long.length > check.kv_tokens,
            **_agreement(self.first.check, check, exact=self.options["dtype"] == "float32"),
            "samples": measured.samples,
        }


def _agreement(first: engine.Result, other: engine.Result, exact: bool) -> Row:
    """Below float32 a correct split may pick other tokens, so there the prompts' fixed tokens count."""
    gap = fmean(engine.gaps(first.prompt_logprobs, other.prompt_logprobs))
    same = first.tokens == other.tokens
    return {"same_tokens": same, "mean_logprob_gap": gap, "agrees": same if exact else gap <= ROUNDING}


def _attempt(name: str, run: Callable[..., Row], *args: Any) -> Row:
    try:
        return run(name, *args)
    except Exception as error:
        return {"layout": name, "output_tokens_per_s": None, "kv_tokens": None, "error": one_line(error)}


def _pad(source: Path, config: Config, tp: int, folder: Path) -> Config:
    from harness import padded_copy

    return padded_copy.write(source, config, tp, folder)
