"""Pieces of an axis, and how they are dealt to ranks."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction


@dataclass(frozen=True)
class Span:
    """One rank's piece of an axis of `total` real elements.

    The rank owns `size` of them from `start` and is built `built` wide. The difference is zeros.
    """

    total: int
    start: int
    size: int
    built: int

    @classmethod
    def whole(cls, total: int) -> "Span":
        return cls(total, 0, total, total)

    def scaled(self, factor: int | Fraction) -> "Span":
        """The same piece of a tensor with `factor` entries for each element: rows, scales or packed words.

        Only the axis's last entry may be partly used, as a scale for a short last block is.
        """
        start, stop, built = (n * factor for n in (self.start, self.start + self.size, self.built))
        total = math.ceil(self.total * factor)
        if self.start + self.size == self.total:
            stop = total
        if start % 1 or stop % 1 or built % 1:
            raise ValueError(f"{self} splits an entry that covers {1 / Fraction(factor)} elements")
        return Span(total, int(start), int(stop - start), int(built))


def deal(total: int, unit: int, ranks: int) -> list[Span]:
    """Consecutive spans of whole units, widest first. A rank left without any is built one unit wide."""
    each, extra = divmod(math.ceil(total / unit), ranks)
    spans, start = [], 0
    for rank in range(ranks):
        built = (each + (rank < extra)) * unit
        size = min(built, total - start)
        spans.append(Span(total, start if size else 0, size, built or unit))
        start += size
    return spans


def rotation(widths: Sequence[int], turn: int) -> list[int]:
    """Which piece each rank takes at a turn, of pieces with these widths, widest first.

    Each turn passes the wider pieces on to the next ranks in the ring, so that the totals even out.
    """
    *wider, _ = Counter(widths).values()
    shift = turn * math.gcd(*wider)
    return [(rank - shift) % len(widths) for rank in range(len(widths))]
