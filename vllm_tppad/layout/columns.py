"""The inner width of an MLP or an expert, dealt out in units."""

import functools
import math
from dataclasses import dataclass

from vllm_tppad.layout.formats import PLAIN, SMALLEST_REFINED_BLOCK, Format
from vllm_tppad.layout.spans import Span, deal, rotation

TOLERANCE = 1.03  # what a coarser unit may cost over an even split
_PLAIN_UNITS = (128, 64, 32, 16, 8)


@dataclass(frozen=True)
class Columns:
    """`refinable` columns are an expert's, which vLLM can cut inside a quantisation block."""

    total: int
    format: Format = PLAIN
    refinable: bool = False

    def even(self, ranks: int) -> bool:
        """Whether stock vLLM splits these columns correctly."""
        each, extra = divmod(self.total, ranks)
        if self.format.at_load_time or (self.format.stock_pads and self.total % self.format.block == 0):
            return not extra
        return ranks == 1 or (not extra and each % self._smallest_block == 0)

    def unit(self, ranks: int) -> int:
        """Quantised: the kernel's tile, unless it costs memory. Plain: the largest that costs no time."""
        if self.format.tile is None:
            units = [math.gcd(unit, self.total) for unit in _PLAIN_UNITS if unit >= self.format.least]
            widest = {unit: deal(self.total, unit, ranks)[0].built for unit in units}
            return next((u for u in units if widest[u] * ranks <= TOLERANCE * self.total), units[-1])
        unit, finest = self.format.tile, math.lcm(self._smallest_block, self.format.least, 16)
        while unit % (2 * finest) == 0 and _built(self.total, unit, ranks) > TOLERANCE * self.total:
            unit //= 2
        return unit

    def spans(self, ranks: int, turn: int) -> list[Span]:
        """Each rank's span in the `turn`-th layer that has these columns."""
        pieces = _pieces(self, ranks)
        return [pieces[i] for i in rotation([piece.built for piece in pieces], turn)]

    def slower_kernel(self, ranks: int) -> str | None:
        """The kernel that the layer falls back to because its pieces are smaller than a block."""
        return self.format.refined_by if self.unit(ranks) % self.format.block else None

    @property
    def _smallest_block(self) -> int:
        if self.refinable and self.format.refined_by and self.total % self.format.block == 0:
            return math.gcd(self.format.block, SMALLEST_REFINED_BLOCK)
        return math.lcm(self.format.block, self.format.multiple)


@functools.cache
def _pieces(columns: Columns, ranks: int) -> list[Span]:
    return deal(columns.total, columns.unit(ranks), ranks)


def _built(total: int, unit: int, ranks: int) -> int:
    return sum(span.built for span in deal(total, unit, ranks))
