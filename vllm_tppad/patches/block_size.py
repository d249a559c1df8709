"""A hybrid's KV block is made long enough for the widest recurrent state to fit the narrowest page."""

import copy
from collections.abc import Callable
from contextlib import ExitStack
from contextvars import ContextVar
from typing import Any

from vllm_tppad.layout import Layout, families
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
    with ExitStack() as stack:
        stack.callback(_aligning.reset, _aligning.set(layout_of(vllm_config.model_config)))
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
