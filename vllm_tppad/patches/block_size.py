"""The shape of a hybrid's KV blocks, which hold either tokens or recurrent states.

vLLM is shown the widest state and the narrowest page, and makes a block long enough for one to fit the other.
Where the attention backends can stride over whole blocks, the layers are packed side by side instead.
"""

import copy
import math
from collections.abc import Callable
from contextlib import ExitStack
from contextvars import ContextVar
from typing import Any

from vllm_tppad.layout import Layout, blocks, families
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
    if _uneven_hybrid(model_config):
        model_class, _ = model_config.registry.resolve_model_cls(model_config.architecture, model_config)
        if not hasattr(model_class, "get_packed_hybrid_block_size"):
            model_class.get_packed_hybrid_block_size = staticmethod(_shorter_block)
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


def _uneven_hybrid(config: Any) -> Layout | None:
    """MLA repeats its cache on every rank, so it has nothing to gain."""
    layout = layout_of(config)
    return layout if layout and layout.uneven(HEADS) and config.is_hybrid and not config.use_mla else None


def _packed(vllm_config: Any) -> bool:
    """A packed block cannot be split into a kernel's smaller ones."""
    from vllm import envs
    from vllm.config import set_current_vllm_config
    from vllm.platforms import current_platform
    from vllm.v1.attention.backends.utils import get_supported_kv_cache_layouts

    if envs.VLLM_KV_CACHE_LAYOUT or not _uneven_hybrid(vllm_config.model_config):
        return False
    with set_current_vllm_config(vllm_config):
        backends = current_platform._find_non_ssm_backends(vllm_config)
        sizes = [size for backend in backends for size in backend.get_supported_kernel_block_sizes()]
        strided = any(each.is_block_outermost for each in get_supported_kv_cache_layouts(backends))
    return bool(backends) and strided and not any(isinstance(size, int) for size in sizes)


def _shorter_block(vllm_config: Any, narrowest: int, widest: int, alignment: int) -> int | None:
    """vLLM's hook for a block whose states it should not pad. It gives a token's page and a state's."""
    if not (layout := _uneven_hybrid(vllm_config.model_config)):
        return None
    if _packed(vllm_config):
        share = blocks.packed(layout)
    elif (share := blocks.paged(layout)) == 1:
        return None
    return math.ceil(share * widest / narrowest / alignment) * alignment
