"""Sparse MLA with heads that differ from layer to layer.

Its layers share one indexer's results, so they must agree on the backend and on which requests are decodes.
vLLM settles both by the head count.
"""

from collections.abc import Callable
from typing import Any

from vllm_tppad.layout import Layout
from vllm_tppad.patches.seams import Seams
from vllm_tppad.patches.stamp import layouts_of

MLA = "vllm.v1.attention.backends.mla"
_LONGEST_DECODE = 128  # in tokens; the least that any of the backends chooses

seams = Seams()


def _uneven(vllm_config: Any) -> list[Layout]:
    layouts = layouts_of(vllm_config) if vllm_config else []
    return [layout for _, layout in layouts if layout.uneven(["attention"])]


@seams.wrap(
    "vllm.model_executor.layers.attention.sparse_mla_attention:"
    "SparseMLACommonMetadataBuilder._init_reorder_batch_threshold",
    "reorder_batch_threshold",
)
def one_threshold(
    original: Callable[..., None],
    self: Any,
    reorder_batch_threshold: int | None = 1,
    *args: Any,
    **kwargs: Any,
) -> None:
    """A layer that takes a request for a prefill may skip the scoring that the next layer counts on."""
    if reorder_batch_threshold and _uneven(self.vllm_config):
        reorder_batch_threshold = min(reorder_batch_threshold, _LONGEST_DECODE)
    original(self, reorder_batch_threshold, *args, **kwargs)


@seams.wrap(f"{MLA}.flashattn_mla_sparse:FlashAttnMLASparseFA4Backend.supports_combination")
def pass_over_fa4(original: Callable[..., str | None], cls: type, *args: Any, **kwargs: Any) -> str | None:
    """It takes only powers of two, and asks the model, which states the widest rank's heads."""
    from vllm.config import get_current_vllm_config_or_none

    for layout in _uneven(get_current_vllm_config_or_none()):
        if len(counts := layout.head_counts()) > 1:
            return f"FA4 sparse MLA cannot take layers of {' and '.join(map(str, counts))} heads"
    return original(cls, *args, **kwargs)


@seams.wrap(f"{MLA}.flashinfer_mla_sparse:trtllm_gen_query_heads", "num_heads")
def whole_tiles_of_heads(original: Callable[[int], int], num_heads: int) -> int:
    """vLLM pads queries to this count. Between 16 and 32, TRT-LLM's tiles of 16 heads do not divide them."""
    return 32 if 16 < num_heads < 32 else original(num_heads)
