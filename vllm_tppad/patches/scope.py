"""What the wrapped constructors share while one model is built."""

from collections import Counter
from collections.abc import Hashable
from contextvars import ContextVar
from dataclasses import dataclass, field

from vllm_tppad.errors import Refused
from vllm_tppad.layout import Layout
from vllm_tppad.layout.families import Block
from vllm_tppad.layout.heads import Heads, HeadSpans
from vllm_tppad.layout.spans import Span


@dataclass(frozen=True)
class Cache:
    """One rank's cache in a layer. The layer's `tppad_cache` lists every rank's."""

    sizes: dict[str, int]  # the layer's attributes that size it
    zeros: bool = False  # the rank sits this layer out, and it can share a scratch cache with the others
    borrowed: bool = False  # the rank sits this layer out, and it reads another layer's cache

    @property
    def slotless(self) -> bool:
        return self.zeros or self.borrowed

    @property
    def width(self) -> tuple[int, ...]:
        return tuple(self.sizes.values())


@dataclass
class HeadScope:
    """One module that is split by heads."""

    block: Block
    heads: Heads
    rows: dict[str, int]  # of one head along each axis
    by_rank: list[HeadSpans]
    rank: int
    resized: bool  # if uneven: whether its constructor sees this rank's heads x TP, or the real counts
    hidden: dict[int, int] = field(default_factory=dict)  # a hidden size that it is shown, and the real one
    slopes: list[float] | None = None  # of every real head

    @property
    def even(self) -> bool:
        return self.heads.even(len(self.by_rank))

    def span(self, axis: str) -> Span:
        return getattr(self.by_rank[self.rank], axis)

    def seen(self, axis: str) -> int:
        """The count along an axis as the constructor sees it."""
        span = self.span(axis)
        return span.built * len(self.by_rank) if self.resized else span.total


@dataclass
class Build:
    layout: Layout
    rank: int
    heads_rotate: bool = True
    turns: Counter[Hashable] = field(default_factory=Counter)  # how many layers of each kind came before
    inside: HeadScope | None = None  # the native module under construction
    by_prefix: dict[str, HeadScope] = field(default_factory=dict)  # modules of transformers
    finished: dict[str, HeadScope] = field(default_factory=dict)  # native modules, by prefix
    packed: set[str] = field(default_factory=set)  # prefixes of MLPs that chunk one projection in two
    open: dict[int, tuple[str, Span]] = field(default_factory=dict)  # by width: cuts that await their sum

    def next_turn(self, kind: Hashable) -> int:
        self.turns[kind] += 1
        return self.turns[kind] - 1

    def scope_of(self, prefix: str) -> HeadScope | None:
        """The module, if it is split by heads, that a layer with this prefix belongs to."""
        return self.inside or self.by_prefix.get(prefix.rpartition(".")[0])

    def refuse(self, cause: str) -> Refused:
        return self.layout.refusal(cause)


building: ContextVar[Build | None] = ContextVar("building", default=None)
