"""Kimi-K3 and DeepSeek-V4.1 fuse a row-parallel product with its all-reduce, on a B200."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from vllm_tppad.layout import families
from vllm_tppad.patches.config.metadata import layouts_of, model_type_of
from vllm_tppad.patches.config.sizes import gpu_capability
from vllm_tppad.patches.records import uneven_linear_shards
from vllm_tppad.patching import Patches

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.model_executor.kernels.linear.cute_dsl.gemm_rs_ar import GemmRsAr
    from vllm.model_executor.layers.linear import RowParallelLinear

patches = Patches()


def is_needed(vllm_config: VllmConfig) -> bool:
    if not layouts_of(vllm_config) or not model_type_of(vllm_config).startswith(families.FUSED_ALL_REDUCE):
        return False
    capability = gpu_capability()
    return capability is not None and capability[0] == 10


@patches.wrap("vllm.model_executor.kernels.linear.cute_dsl.gemm_rs_ar:GemmRsAr.can_run", "linear")
def keep_plain_all_reduce(original: Callable[..., bool], self: GemmRsAr, linear: RowParallelLinear) -> bool:
    """Each rank goes by its own width, and vLLM assumes that all agree. Remove when they decide as one."""
    return uneven_linear_shards(linear) is None and original(self, linear)
