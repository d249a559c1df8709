"""Add query heads of zeros, for sparse-attention kernels that are compiled for a few head counts only."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

import torch

from vllm_tppad.patching import override_attrs

if TYPE_CHECKING:
    from vllm.models.deepseek_v41.nvidia.specialized_decode.ampere.attention import DeepseekV41AmpereAttention
    from vllm.v1.attention.backends.mla.flashinfer_mla_sparse_sm120 import FlashInferMLASparseSM120Impl


def attend(
    padded_heads: int,
    original: Callable[..., torch.Tensor],
    self: FlashInferMLASparseSM120Impl,
    q: torch.Tensor,
    *args: object,
    **kwargs: object,
) -> torch.Tensor:
    heads = q.size(1)
    q = torch.nn.functional.pad(q, (0, 0, 0, padded_heads - heads))
    with override_attrs(self, {"num_heads": padded_heads}):
        return original(self, q, *args, **kwargs)[:, :heads]


def rotate(
    padded_heads: int,
    original: Callable[..., torch.Tensor],
    self: DeepseekV41AmpereAttention,
    *args: object,
    **kwargs: object,
) -> torch.Tensor:
    """This kernel does the padding. Attention then reads a view of the real heads, as it does on Hopper."""
    heads = self.padded_heads
    with override_attrs(self, {"padded_heads": padded_heads}):
        return original(self, *args, **kwargs)[:, :heads]


def whole_tiles_of_heads(original: Callable[[int], int], num_heads: int) -> int:
    """vLLM pads queries to this count, and assumes that TRT-LLM's tiles of 16 divide any from 17 to 31.

    Remove when it pads those to 32 itself.
    """
    return 32 if 16 < num_heads < 32 else original(num_heads)
