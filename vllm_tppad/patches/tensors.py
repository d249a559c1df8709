"""Take a rank's span out of a whole tensor."""

from collections.abc import Sequence

import torch

from vllm_tppad.errors import WrongSize
from vllm_tppad.layout.spans import Span


def check_length(tensor: torch.Tensor, dim: int, length: int) -> None:
    if dim >= tensor.ndim or tensor.shape[dim] != length:
        raise WrongSize(
            f"has shape {tuple(tensor.shape)}, but the config makes dimension {dim} {length} long"
        )


def take(tensor: torch.Tensor, dim: int, span: Span, fill: int = 0) -> torch.Tensor:
    """A view, unless the rank is built wider than its span."""
    check_length(tensor, dim, span.total)
    piece = tensor.narrow(dim, span.start, span.size)
    if span.size == span.built:
        return piece
    shape = list(tensor.shape)
    shape[dim] = span.built - span.size
    return torch.cat([piece, torch.full(shape, fill, device=tensor.device).to(tensor.dtype)], dim)


def take_each(tensor: torch.Tensor, dim: int, spans: Sequence[Span], fill: int = 0) -> list[torch.Tensor]:
    """The rank's span of each part of a tensor that is stacked along `dim`."""
    check_length(tensor, dim, sum(span.total for span in spans))
    parts = tensor.split([span.total for span in spans], dim)
    return [take(part, dim, span, fill) for part, span in zip(parts, spans, strict=True)]
