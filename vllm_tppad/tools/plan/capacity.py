"""What a GPU's memory holds beside the weights, counted in the engine's own blocks."""

import bisect
import itertools
import math
from dataclasses import dataclass

from vllm_tppad.gpus import Gpu
from vllm_tppad.tools.plan import on_disk
from vllm_tppad.tools.plan.survey import Built, Stage

SHORTEST = 4096  # a split that holds no request of this length is of no use
_REPEATED = 1.33  # how much more than a pipeline the leanest other split is taken to hold, at most


@dataclass(frozen=True)
class Capacity:
    built: Built
    gpu: Gpu
    length: int  # the context that was asked for

    @property
    def room(self) -> int:
        """For weights and KV cache. With a cache of a fixed size, vLLM ignores its share."""
        share = 1 if self.built.kv_bytes else self.built.utilization
        beside = on_disk.LEAST_BESIDE if self.built.tables_on_disk else self.gpu.working_memory
        return int(self.gpu.memory * share) - beside - self.built.buffers

    @property
    def fullest(self) -> Stage:
        return max(self.built.stages, key=self._taken)

    @property
    def taken(self) -> int:
        """The weights in the fullest GPU's memory."""
        return self._taken(self.fullest)

    @property
    def longest(self) -> int:
        """The longest request that fits, up to `length`. The engine keeps one block for itself."""
        if self.taken > self.room:
            return 0
        blocks = self._blocks - bool(self.built.groups)
        return bisect.bisect(range(1, self.length + 1), blocks, key=self._needed)

    @property
    def fits(self) -> bool:
        return self.longest >= min(self.length, SHORTEST)

    def requests(self, length: int) -> int | None:
        """How many of this length fit at once, over all data-parallel ranks. None if they take no cache."""
        if length > self.longest:
            return 0
        return (self._blocks - 1) // self._needed(length) * self.built.split.dp if self.built.groups else None

    @property
    def kv_tokens(self) -> int:
        """As the engine logs it, for requests of the longest length; summed over data-parallel ranks."""
        if not (self.built.groups and (length := self.longest)):
            return 0
        return int(self._blocks / self._needed(length) * length) * self.built.split.dp

    def request_bytes(self, length: int) -> int:
        """The KV cache that one request takes on a GPU."""
        return self._needed(length) * max(stage.block for stage in self.built.stages)

    @property
    def cache_bytes(self) -> int:
        """The whole KV cache on that GPU."""
        return self._blocks * max(stage.block for stage in self.built.stages)

    def within_reach(self, gpus: int) -> bool:
        """Whether these weights might fit this many GPUs, if another split repeated less of them."""
        return self.taken * self.built.split.gpus / gpus <= _REPEATED * self.room

    def more_gpus(self, per_node: int) -> list[int]:
        """The two smallest counts at which an even share of the weights fits. Past a node, whole nodes."""
        gpus, room = self.built.split.gpus, self.room - (self.built.kv_bytes or 0)
        if room <= 0:
            return []
        need = self.taken + self.request_bytes(min(self.length, SHORTEST))
        counts = itertools.count(max(gpus + 1, math.ceil(gpus * need / room)))
        return list(itertools.islice((n for n in counts if n <= per_node or n % per_node == 0), 2))

    @property
    def _blocks(self) -> int:
        fixed, free = self.built.kv_bytes or 0, {s: self.room - self._taken(s) for s in self.built.stages}
        if min(free.values()) < fixed:
            return 0
        return min(((fixed or free[stage]) // stage.block for stage in free if stage.block), default=0)

    def _needed(self, length: int) -> int:
        return sum(group.blocks(length) for group in self.built.groups)

    def _taken(self, stage: Stage) -> int:
        return stage.weights + stage.host * self.gpu.unified_memory
