"""Query heads and the KV heads that they share, dealt out in groups."""

import functools
import math
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from vllm_tppad.layout.spans import Span, deal, rotation


class HeadSpans(NamedTuple):
    query: Span
    kv: Span


@dataclass(frozen=True)
class Heads:
    """`query` heads in `kv` equal groups: KV heads, Mamba groups or a delta net's key heads.

    The units say how many heads share a quantisation block. With fewer groups than ranks, a group is
    repeated and its query heads are split if `repeatable`; otherwise the spare ranks get a group of zeros.
    If groups are `cached` token by token, each is repeated equally often and the ranks left over sit the
    layer out: one more copy of some groups would cost cache, and the layer would still wait for the others.
    """

    query: int
    kv: int
    query_unit: int = 1
    kv_unit: int = 1
    repeatable: bool = True
    stock_repeats: Literal["any", "single", "none"] = "any"  # which group counts stock vLLM repeats
    cached: bool = True
    at_load_time: bool = False  # each rank quantises its own heads, so stock vLLM may cut a block

    def even(self, ranks: int) -> bool:
        """Whether stock vLLM splits these heads correctly."""
        if self.at_load_time:
            return replace(self, query_unit=1, kv_unit=1, at_load_time=False).even(ranks)
        repeats = {"any": ranks % self.kv == 0, "single": self.kv == 1, "none": False}[self.stock_repeats]
        groups_fit = self.kv % (ranks * self.kv_unit) == 0 or (repeats and self.kv_unit == 1)
        return ranks == 1 or (groups_fit and self.query % (ranks * self.query_unit) == 0)

    def spans(self, ranks: int, turn: int) -> list[HeadSpans]:
        """Each rank's heads in the `turn`-th layer that has them. At turn 0, rank 0 is the widest."""
        pieces = _pieces(self, ranks)
        return [pieces[i] for i in rotation([query.built if query.size else 0 for query, _ in pieces], turn)]

    def repeated(self, ranks: int) -> bool:
        """Whether several ranks hold the same group."""
        return sum(piece.kv.size for piece in _pieces(self, ranks)) > self.kv


@functools.cache
def _pieces(heads: Heads, ranks: int) -> list[HeadSpans]:
    """A zero query head always has a zero KV head, so its output is zero whatever the format of o_proj."""
    group = heads.query // heads.kv
    unit = math.lcm(heads.kv_unit, heads.query_unit // math.gcd(heads.query_unit, group))
    if heads.kv >= ranks or unit > 1 or not heads.repeatable:
        return [HeadSpans(kv.scaled(group), kv) for kv in deal(heads.kv, unit, ranks)]
    copies = [ranks // heads.kv] * heads.kv if heads.cached else [c.size for c in deal(ranks, 1, heads.kv)]
    pieces = [
        HeadSpans(
            replace(part, total=heads.query, start=head * group + part.start), Span(heads.kv, head, 1, 1)
        )
        for head, count in enumerate(copies)
        for part in deal(group, heads.query_unit, count)
        if part.size
    ]
    zeros = HeadSpans(Span(heads.query, 0, 0, heads.query_unit), Span(heads.kv, 0, 0, 1))
    return sorted(pieces, key=lambda piece: -piece.query.built) + [zeros] * (ranks - len(pieces))
