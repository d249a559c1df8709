"""Take a rank's span out of a whole tensor."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch

from vllm_tppad.errors import WrongSize

if TYPE_CHECKING:
    from vllm_tppad.layout.spans import Span


def check_length(tensor: torch.Tensor, dim: int, length: int) -> None:
    if dim >= tensor.ndim or tensor.shape[dim] != length:
        raise WrongSize(
            f"has shape {tuple(tensor.shape)}, but the config makes dimension {dim} {length} long"
        )


def take(tensor: torch.Tensor, dim: int, span: Span, fill: int = 0) -> torch.Tensor:
    """A view, unless the rank is built wider than its span."""
    check_length(tensor, dim, span.total)
    piece = tensor.narrow(dim, span.start, span.real_size)
    if not span.padding:
        return piece
    shape = list(tensor.shape)
    shape[dim] = span.padding
    return torch.cat([piece, torch.full(shape, fill, device=tensor.device).to(tensor.dtype)], dim)


def take_each(tensor: torch.Tensor, dim: int, spans: Sequence[Span], fill: int = 0) -> list[torch.Tensor]:
    """The rank's span of each part of a tensor that is stacked along `dim`."""
    check_length(tensor, dim, sum(span.total for span in spans))
    parts = tensor.split([span.total for span in spans], dim)
    return [take(part, dim, span, fill) for part, span in zip(parts, spans, strict=True)]
