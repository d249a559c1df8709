"""An executor that answers the engine from ranks built earlier, which need not all be alive at once."""

import pickle
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

from vllm.config import VllmConfig
from vllm.v1.engine.core import EngineCore
from vllm.v1.executor.abstract import Executor
from vllm.v1.kv_cache_interface import KVCacheConfig

from vllm_tppad.nogpu.dry.build import Rank
from vllm_tppad.nogpu.dry.platform import GPUS


class Replay(Executor):
    """A rank that was not built answers as the first one built in its pipeline stage."""

    def __init__(self, config: VllmConfig, ranks: Sequence[Rank], reserve: int) -> None:
        size = config.parallel_config.world_size
        per_stage = size // config.parallel_config.pipeline_parallel_size
        built = {rank.rank: rank for rank in ranks}
        first = {rank.rank // per_stage: rank for rank in reversed(ranks)}
        self.ranks = [built.get(rank, first[rank // per_stage]) for rank in range(size)]
        self.answers = [pickle.loads(rank.pickled) for rank in self.ranks]
        self.reserve = reserve
        self.allocated = 0
        # Workers settle the block sizes once they know their attention backends.
        vars(config.cache_config).update(
            vars(self.answers[0]["cache_config"]), enable_extensible_kv_cache=False
        )
        super().__init__(config)

    def plan_cache(self) -> None:
        """Run the engine's own planning, which ends in `initialize_from_config`."""
        engine = SimpleNamespace(model_executor=self, collective_rpc=self.collective_rpc)
        EngineCore._initialize_kv_caches(engine, self.vllm_config)

    def collective_rpc(self, method: str, *args: Any, **kwargs: Any) -> list[Any]:
        return [answers[method] for answers in self.answers if method in answers]

    def determine_available_memory(self) -> list[int]:
        return [self.cache_config.kv_cache_memory_bytes or self._left_on(rank) for rank in self.ranks]

    def _left_on(self, rank: Rank) -> int:
        gpu = GPUS[rank.rank % len(GPUS)]
        share = int(gpu.memory * self.cache_config.resolved_gpu_memory_utilization) - self.reserve
        return share - rank.weight_bytes - rank.host_bytes * gpu.unified_memory

    def initialize_from_config(self, kv_cache_configs: list[KVCacheConfig]) -> None:
        stages = kv_cache_configs[0].pipeline_stages
        self.allocated = kv_cache_configs[0].num_blocks * max(stage.bytes_per_block for stage in stages)

    def _init_executor(self) -> None:
        pass

    def check_health(self) -> None:
        pass
