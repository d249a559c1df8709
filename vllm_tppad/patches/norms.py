"""Averages that span ranks: OLMo's and MiniMax's q and k norms, Mamba's gated norm and Gemma-3n's GELU.

vLLM's own versions average over equal shards, or over one. These add up and divide by the real width.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from vllm.distributed import tensor_model_parallel_all_reduce

from vllm_tppad.layout.families import KV, Q
from vllm_tppad.layout.spans import Span
from vllm_tppad.patches import tensors
from vllm_tppad.patches.scope import HeadScope
from vllm_tppad.patches.seams import Seams

seams = Seams()


def _sum_over_ranks(x: torch.Tensor) -> torch.Tensor:
    """FlashInfer's all-reduce takes any matrix, and would read float32 through its 16-bit workspace."""
    return tensor_model_parallel_all_reduce(x.flatten()).view_as(x)


class SparseGeluAcrossRanks(nn.Module):
    """Columns of zeros add nothing to the sums, and their up projection keeps them zero."""

    def __init__(self, like: Any, width: int) -> None:
        super().__init__()
        self.deviations, self.approximate, self.width = like.std_multiplier, like.approximate, width

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        gate, up = x.float().chunk(2, -1)
        sums = torch.stack([gate.sum(-1, keepdim=True), gate.square().sum(-1, keepdim=True)])
        mean, mean_square = _sum_over_ranks(sums) / self.width
        cutoff = mean + self.deviations * (mean_square - mean.square()).clamp_min(0).sqrt()
        return (nn.functional.gelu((gate - cutoff).relu(), approximate=self.approximate) * up).to(x.dtype)


class NormAcrossRanks(nn.Module):
    """Normalises `groups` equal groups of an axis, of which this rank's span lies within one.

    `copies` ranks hold the same span, as they do of a repeated KV head.
    """

    def __init__(self, like: Any, span: Span, groups: int = 1, copies: int = 1) -> None:
        super().__init__()
        self.span, self.eps = span, like.variance_epsilon
        self.group = span.start * groups // span.total
        share = torch.zeros(groups, dtype=torch.float32, device=like.weight.device)
        share[self.group] = groups / (span.total * copies)
        self.register_buffer("share", share, persistent=False)
        self.weight = nn.Parameter(like.weight.new_ones(span.built), requires_grad=False)
        self.weight.weight_loader = self.weight_loader

    def weight_loader(self, param: nn.Parameter, loaded_weight: torch.Tensor) -> None:
        param.data.copy_(tensors.take(loaded_weight, 0, self.span))

    def forward(self, x: torch.Tensor, gate: torch.Tensor | None = None) -> torch.Tensor:
        y = x.float() if gate is None else x.float() * nn.functional.silu(gate.float())
        means = _sum_over_ranks(y.square().sum(-1, keepdim=True) * self.share)
        return (y * torch.rsqrt(means[..., self.group, None] + self.eps) * self.weight).to(x.dtype)


def across_ranks(scope: HeadScope, module: nn.Module) -> dict[str, NormAcrossRanks]:
    """Replacements, by name, for the module's norms that need them."""
    from vllm.model_executor.layers.layernorm import RMSNorm

    found = {}
    for name, axis in scope.block.norms.items():
        norm, heads = getattr(module, name, None), scope.span(axis)
        span = heads.scaled(scope.rows[axis])
        whole = isinstance(norm, RMSNorm) and heads.total > 1 and norm.weight.numel() == span.total
        if whole or (norm and scope.resized):
            copies = sum(getattr(spans, axis) == heads for spans in scope.by_rank)
            found[name] = NormAcrossRanks(norm, span, copies=copies)
    gated = getattr(module, "norm", None)
    if getattr(gated, "use_rms_norm", False) and scope.heads.repeated(len(scope.by_rank)):
        found["norm"] = NormAcrossRanks(gated, scope.span(Q).scaled(scope.rows[Q]), scope.span(KV).total)
    return found


@seams.wrap(
    "vllm.model_executor.layers.minimax_rms_norm.rms_norm_tp:MiniMaxText01RMSNormTP.forward_qkv", "qkv"
)
def normalise_qk(
    original: Callable[..., Any], q_norm: Any, k_norm: Any, qkv: torch.Tensor, q_size: int, kv_size: int
) -> tuple[torch.Tensor, ...]:
    if not isinstance(q_norm, NormAcrossRanks):
        return original(q_norm, k_norm, qkv, q_size, kv_size)
    q, k, v = qkv.split([q_size, kv_size, kv_size], dim=-1)
    return q_norm(q), k_norm(k), v
