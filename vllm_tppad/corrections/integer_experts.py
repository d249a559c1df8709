"""INT4 and INT8 experts of which a rank holds only a few quantisation groups."""

from collections.abc import Callable
from typing import Any

from vllm_tppad.corrections import note
from vllm_tppad.patches.seams import Seams

MOE = "vllm.model_executor.layers.fused_moe"
_GROUPS_IN_A_BLOCK = (8, 4, 2, 1)  # all that `moe_wna16_gemm` is compiled for
_USUAL_BLOCK = 128

seams = Seams()
small_batch_seams = Seams()  # these run in every step, so only a layer that needs them installs them


@seams.wrap(f"{MOE}.oracle.int_wna16:marlin_moe_permute_scales", "s", "size_k", "size_n", "group_size")
def order_scales(original: Callable[..., Any], s: Any, size_k: int, size_n: int, group_size: int) -> Any:
    """Marlin reads scales in one order if a matrix has a single group, and in another if it has more.

    vLLM tells which by the rank's width, even for gate and up, whose groups run along the hidden size.
    """
    groups = s.size(1)
    return original(s, groups * group_size if group_size > 0 else size_k, size_n, group_size)


@small_batch_seams.wrap(f"{MOE}.fused_moe:_ensure_block_size_k_divisible", "size_k", "group_size")
def choose_block(original: Callable[..., int], size_k: int, block_size_k: int, group_size: int) -> int:
    """vLLM takes any block that divides the width, such as three groups."""
    groups = original(size_k, block_size_k, group_size) // group_size
    return group_size * next(count for count in _GROUPS_IN_A_BLOCK if groups % count == 0)


@seams.wrap(f"{MOE}.routed_experts:RoutedExperts.__init__")
def inspect_layer(original: Callable[..., None], self: Any, *args: Any, **kwargs: Any) -> None:
    from vllm.model_executor.layers.fused_moe.fused_moe import _ensure_block_size_k_divisible

    original(self, *args, **kwargs)
    method, width = self.quant_method, self.moe_config.intermediate_size_per_partition
    backend = getattr(method, "wna16_moe_backend", None) or getattr(method, "wna16_backend", None)
    if backend is None or not (group := _group_size(self)):
        return
    if "MARLIN" in backend.name and width == group < self.moe_config.hidden_dim:
        seams.install()  # raises if vLLM has moved the function
        note(f"Experts of {width} columns a rank get their scales in the order that Marlin reads.")
    elif backend.name == "TRITON":
        block = _ensure_block_size_k_divisible(width, max(_USUAL_BLOCK, group), group)
        if block // group not in _GROUPS_IN_A_BLOCK:
            small_batch_seams.install()
            note(f"Experts of {width} columns a rank get a block that vLLM's kernel takes.")


def _group_size(layer: Any) -> int | None:
    """Each format keeps it in another place. A layer's own may have been halved to fit the rank."""
    holders = layer, layer.quant_method, getattr(layer.quant_method, "quant_config", None)
    size = next(filter(None, (getattr(holder, "group_size", None) for holder in holders)), -1)
    return size if size > 0 else None
