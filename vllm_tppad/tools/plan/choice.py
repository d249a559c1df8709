"""Hold the builds against a GPU and a workload, and choose one."""

import math
from dataclasses import dataclass, replace
from functools import cached_property

from vllm_tppad.gpus import GPUS, Gpu
from vllm_tppad.tools.plan import decode
from vllm_tppad.tools.plan.capacity import Capacity
from vllm_tppad.tools.plan.survey import Survey

DEFAULT_CONTEXT = 8192
TIE = 1.05  # decode times this close are the same, as far as the estimate can tell


@dataclass(frozen=True)
class Comparison:
    survey: Survey
    gpu: Gpu
    context: int
    batch: int

    @cached_property
    def rows(self) -> list[Capacity]:
        return [Capacity(built, self.gpu, self.survey.length) for built in self.survey.built]

    @cached_property
    def best(self) -> Capacity | None:
        """The fastest of those that hold the batch, or the most of it. Ties go to room, then to stock."""
        if not (rows := [row for row in self.rows if row.fits]):
            return None
        most = max(map(self._served, rows))
        rows = [row for row in rows if self._served(row) == most]
        fastest = min(map(self._seconds, rows))
        rows = [row for row in rows if self._seconds(row) <= TIE * fastest]
        roomiest = max(row.kv_tokens for row in rows)
        rows = [row for row in rows if TIE * row.kv_tokens >= roomiest]
        return min(rows, key=lambda row: row.built.plugin)

    def decode_time(self, row: Capacity) -> float | None:
        """Relative to the best."""
        return self._seconds(row) / self._seconds(self.best) if self.best and row.fits else None

    def other_gpus(self) -> list[Gpu]:
        """Those whose memory would hold one of these builds."""
        others = (gpu for gpu in GPUS if gpu.name != self.gpu.name)
        return [gpu for gpu in others if any(replace(row, gpu=gpu).fits for row in self.rows)]

    def _served(self, row: Capacity) -> tuple[float, int]:
        requests = row.requests(self.context)
        return min(self.batch, math.inf if requests is None else requests), min(self.context, row.longest)

    def _seconds(self, row: Capacity) -> float:
        return decode.seconds(self.survey, row.built, self.gpu, self.context, self.batch)
