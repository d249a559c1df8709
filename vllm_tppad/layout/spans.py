"""Pieces of an axis, and how they are given to ranks."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction


@dataclass(frozen=True)
class Span:
    """One rank's piece of an axis of `total` real elements.

    The rank owns `real_size` of them from `start`, and is built `padded_size` wide. The difference is zeros.
    """

    total: int
    start: int
    real_size: int
    padded_size: int

    @classmethod
    def whole(cls, total: int) -> "Span":
        return cls(total, 0, total, total)

    @property
    def stop(self) -> int:
        return self.start + self.real_size

    @property
    def padding(self) -> int:
        return self.padded_size - self.real_size

    def __str__(self) -> str:
        real = f"[{self.start}:{self.stop}] of {self.total}"
        return f"{real} and {self.padding} zeros" if self.padding else real

    def scaled(self, factor: int | Fraction) -> "Span":
        """The same piece of a tensor with `factor` entries for each element: rows, scales or packed words.

        Only the axis's last entry may be partly used, as a scale for a short last block is.
        """
        total = math.ceil(self.total * factor)
        start = self.start * factor
        stop = total if self.stop == self.total else self.stop * factor
        padded_size = self.padded_size * factor
        if start % 1 or stop % 1 or padded_size % 1:
            raise ValueError(f"The span {self} splits an entry that covers {1 / Fraction(factor)} elements")
        return Span(total, int(start), int(stop - start), int(padded_size))


def partition(total: int, unit: int, ranks: int) -> list[Span]:
    """Consecutive spans of whole units, widest first. A rank left without any is built one unit wide."""
    each, extra = divmod(math.ceil(total / unit), ranks)
    spans, start = [], 0
    for rank in range(ranks):
        units = each + 1 if rank < extra else each
        if units == 0:
            spans.append(Span(total, 0, 0, unit))
        else:
            spans.append(Span(total, start, min(units * unit, total - start), units * unit))
            start = spans[-1].stop
    return spans


def rotation(widths: Sequence[int], rotation_index: int) -> list[int]:
    """Which piece each rank takes in a layer, of pieces with these widths, widest first.

    Each layer passes the wider pieces on to the next ranks in the ring, so that the totals even out.
    """
    *wider, _ = Counter(widths).values()
    shift = rotation_index * math.gcd(*wider)
    return [(rank - shift) % len(widths) for rank in range(len(widths))]
