"""Averages that span ranks: OLMo's and MiniMax's q and k norms, Mamba's gated norm and Gemma-3n's GELU.

vLLM's own versions average over equal shards, or over one. These add up and divide by the real width.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

import torch
from torch import nn
from vllm.distributed import tensor_model_parallel_all_reduce

from vllm_tppad.layout.spans import Span

if TYPE_CHECKING:
    from vllm.model_executor.layers.activation import GeluAndMulSparse


def _sum_over_ranks(x: torch.Tensor) -> torch.Tensor:
    """FlashInfer's all-reduce takes any matrix, and would read float32 through its 16-bit workspace."""
    return tensor_model_parallel_all_reduce(x.flatten()).view_as(x)


class SparseGeluAcrossRanks(nn.Module):
    """Columns of zeros add nothing to the sums, and their up projection keeps them zero."""

    def __init__(self, replaced: GeluAndMulSparse, width: int) -> None:
        super().__init__()
        self.std_multiplier = replaced.std_multiplier
        self.approximate = replaced.approximate
        self.width = width

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        gate, up = x.float().chunk(2, -1)
        sums = torch.stack([gate.sum(-1, keepdim=True), gate.square().sum(-1, keepdim=True)])
        mean, mean_square = _sum_over_ranks(sums) / self.width
        cutoff = mean + self.std_multiplier * (mean_square - mean.square()).clamp_min(0).sqrt()
        return (nn.functional.gelu((gate - cutoff).relu(), approximate=self.approximate) * up).to(x.dtype)


class NormAcrossRanks(nn.Module):
    """Normalises `groups` equal groups of an axis, of which this rank's span lies within one.

    `copies` ranks hold the same span, as they do of a replicated KV head.
    """

    def __init__(self, replaced: nn.Module, span: Span, groups: int = 1, copies: int = 1) -> None:
        super().__init__()
        self.span = span
        self.eps = replaced.variance_epsilon
        self.group = span.start * groups // span.total
        share = torch.zeros(groups, dtype=torch.float32, device=replaced.weight.device)
        share[self.group] = groups / (span.total * copies)
        self.register_buffer("share", share, persistent=False)
        self.weight = nn.Parameter(replaced.weight.new_ones(span.padded_size), requires_grad=False)

    def forward(self, x: torch.Tensor, gate: torch.Tensor | None = None) -> torch.Tensor:
        y = x.float()
        if gate is not None:
            y = y * nn.functional.silu(gate.float())
        means = _sum_over_ranks(y.square().sum(-1, keepdim=True) * self.share)
        return (y * torch.rsqrt(means[..., self.group, None] + self.eps) * self.weight).to(x.dtype)


def normalise_qk(
    original: Callable[..., tuple[torch.Tensor, ...]],
    q_norm: nn.Module,
    k_norm: nn.Module,
    qkv: torch.Tensor,
    q_size: int,
    kv_size: int,
) -> tuple[torch.Tensor, ...]:
    """MiniMax-M2 fuses its two norms, and takes the mean of equal shards' means.

    Remove when vLLM weighs each rank's mean by its width.
    """
    if not isinstance(q_norm, NormAcrossRanks):
        return original(q_norm, k_norm, qkv, q_size, kv_size)
    q, k, v = qkv.split([q_size, kv_size, kv_size], dim=-1)
    return q_norm(q), k_norm(k), v
