"""Sparse MLA (DeepSeek-V3.2, GLM-5) on SM120, whose prefill kernel exists only for some head counts."""

from collections.abc import Callable
from typing import Any

from vllm_tppad.corrections import note
from vllm_tppad.layout.kernels import sparse_heads
from vllm_tppad.patches.seams import Seams, wrap_own
from vllm_tppad.patches.shown import shown

seams = Seams()


@seams.wrap(
    "vllm.v1.attention.backends.mla.flashinfer_mla_sparse_sm120:FlashInferMLASparseSM120Impl.__init__"
)
def inspect_layer(original: Callable[..., None], self: Any, *args: Any, **kwargs: Any) -> None:
    original(self, *args, **kwargs)
    if sparse_heads(self.num_heads) != self.num_heads:
        wrap_own(self, "_run_mqa_kernel", pad_queries)
        note("Sparse attention gets query heads of zeros, up to a count that FlashInfer's kernel takes.")


def pad_queries(original: Callable[..., Any], self: Any, q: Any, *args: Any, **kwargs: Any) -> Any:
    from torch.nn.functional import pad

    heads, padded = q.size(1), sparse_heads(q.size(1))
    with shown(self, {"num_heads": padded}):
        return original(self, pad(q, (0, 0, 0, padded - heads)), *args, **kwargs)[:, :heads]
