"""DeepSeek-V4.1 on an A100. Attention takes any head count, but the kernel that rotates queries does not."""

from collections.abc import Callable
from typing import Any

from vllm_tppad.corrections import note
from vllm_tppad.layout.kernels import sparse_heads
from vllm_tppad.patches.seams import Seams, wrap_own
from vllm_tppad.patches.shown import shown

AMPERE = "vllm.models.deepseek_v41.nvidia.specialized_decode.ampere.attention"

seams = Seams()


@seams.wrap(f"{AMPERE}:DeepseekV41AmpereAttention.__init__")
def inspect_layer(original: Callable[..., None], self: Any, *args: Any, **kwargs: Any) -> None:
    original(self, *args, **kwargs)
    if sparse_heads(self.padded_heads) != self.padded_heads:
        wrap_own(self, "_fused_qnorm_rope_kv_insert", pad_queries)
        note("DeepSeek-V4.1's queries are rotated with heads of zeros, up to a count that the kernel takes.")


def pad_queries(original: Callable[..., Any], self: Any, *args: Any, **kwargs: Any) -> Any:
    """That kernel does the padding. Attention then reads a view of the real heads, as it does on Hopper."""
    heads = self.padded_heads
    with shown(self, {"padded_heads": sparse_heads(heads)}):
        return original(self, *args, **kwargs)[:, :heads]
