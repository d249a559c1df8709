"""The shape of a hybrid's KV blocks, which hold either tokens or recurrent states.

By default each layer has its own array of pages and a state takes one page, so a block is made long enough
for the widest state to fit the narrowest page. If the attention backends can stride over whole blocks, the
layers are packed side by side instead. Then only the sums have to match, and those are even.
"""

import copy
import math
from collections.abc import Callable
from contextlib import ExitStack
from contextvars import ContextVar
from fractions import Fraction
from typing import Any

from vllm_tppad.layout import Layout, families
from vllm_tppad.patches.features import HEADS
from vllm_tppad.patches.seams import Seams, arguments
from vllm_tppad.patches.shown import shown
from vllm_tppad.patches.stamp import layout_of, layouts_of

seams = Seams()
SHAPES = "vllm.model_executor.layers.mamba.mamba_utils:MambaStateShapeCalculator"
_STATE = {name: axis for block in families.RECURRENT.values() for name, axis in block.state.items()}
_aligning: ContextVar[Layout | None] = ContextVar("aligning", default=None)


@seams.wrap("vllm.platforms.interface:Platform._align_hybrid_block_size", "vllm_config")
def narrowest_page(
    original: Callable[..., None], cls: type, vllm_config: Any, *args: Any, **kwargs: Any
) -> None:
    model_config = vllm_config.model_config
    if _packed(vllm_config):
        model_class, _ = model_config.registry.resolve_model_cls(model_config.architecture, model_config)
        if not hasattr(model_class, "get_packed_hybrid_block_size"):
            model_class.get_packed_hybrid_block_size = staticmethod(_packed_block_size)
    with ExitStack() as stack:
        stack.callback(_aligning.reset, _aligning.set(layout_of(model_config)))
        for config, layout in layouts_of(vllm_config):
            for by_rank in layout.head_spans("attention"):
                arch = copy.copy(config.model_arch_config)
                arch.total_num_kv_heads = min(spans.kv.built for spans in by_rank) * layout.tp
                stack.enter_context(shown(config, {"model_arch_config": arch}))
        original(cls, vllm_config, *args, **kwargs)


@seams.wrap(f"{SHAPES}.mamba2_state_shape", "intermediate_size", "n_groups", "num_heads")
@seams.wrap(f"{SHAPES}.gated_delta_net_state_shape", "num_k_heads", "num_v_heads")
@seams.wrap(f"{SHAPES}.kda_state_shape", "num_heads")
def widest_state(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    call, layout = arguments(original, *args, **kwargs), _aligning.get()
    for by_rank in layout.head_spans("recurrent") if layout else ():
        for name, axis in _STATE.items():
            if call.arguments.get(name):
                widest = getattr(by_rank[0], axis)
                call.arguments[name] = call.arguments[name] // widest.total * widest.built * len(by_rank)
    return original(*call.args, **call.kwargs)


@seams.wrap("vllm.v1.worker.worker_base:WorkerBase.get_supported_kv_cache_layouts")
def prefer_packed(original: Callable[..., list[str]], self: Any) -> list[str]:
    from vllm.v1.kv_cache_layout import KVCacheLayout

    names = original(self)
    if not _packed(self.vllm_config):
        return names
    return sorted(names, key=lambda name: not KVCacheLayout[name].is_block_outermost)


def _packed(vllm_config: Any) -> bool:
    """A packed block cannot be split into a kernel's smaller ones. MLA has nothing to gain."""
    from vllm import envs
    from vllm.config import set_current_vllm_config
    from vllm.platforms import current_platform
    from vllm.v1.attention.backends.utils import get_supported_kv_cache_layouts

    config = vllm_config.model_config
    uneven = (layout := layout_of(config)) and layout.uneven(HEADS)
    if not (uneven and config.is_hybrid) or config.use_mla or envs.VLLM_KV_CACHE_LAYOUT:
        return False
    with set_current_vllm_config(vllm_config):
        backends = current_platform._find_non_ssm_backends(vllm_config)
        sizes = [size for backend in backends for size in backend.get_supported_kernel_block_sizes()]
        strided = any(each.is_block_outermost for each in get_supported_kv_cache_layouts(backends))
    return bool(backends) and strided and not any(isinstance(size, int) for size in sizes)


def _packed_block_size(vllm_config: Any, narrowest: int, widest: int, alignment: int) -> int | None:
    """vLLM's hook. The average state fits the average page, so a block is as long as on one rank."""
    if not ((layout := layout_of(vllm_config.model_config)) and _packed(vllm_config)):
        return None
    tokens = Fraction(widest, narrowest)
    for by_rank in layout.head_spans("recurrent")[:1]:
        tokens *= Fraction(sum(spans.query.built for spans in by_rank), layout.tp * by_rank[0].query.built)
    for by_rank in layout.head_spans("attention")[:1]:
        tokens /= Fraction(sum(spans.kv.size for spans in by_rank), layout.tp * by_rank[-1].kv.built)
    return math.ceil(tokens / alignment) * alignment
