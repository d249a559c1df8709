"""What a model's config says about splitting it over some ranks."""

import zlib
from collections.abc import Collection
from dataclasses import dataclass

from vllm_tppad import layout
from vllm_tppad.layout.columns import Columns
from vllm_tppad.layout.heads import Heads, HeadSpans
from vllm_tppad.layout.model import Axis, Kind, ModelSizes
from vllm_tppad.layout.shares import Shares, as_text

CUSTOM_ALL_REDUCE = (1, 2, 4, 6, 8)  # the sizes for which vLLM has a faster all-reduce than NCCL's
STOCK_MULTICAST = (6, 8)  # of those, the ones at which it can be the switch's multicast
MULTICAST_ALL_REDUCE = (3, 5, 7)  # and those for which we offer that
_DRAFT_LAYERS = 16  # the most that a draft has, whose config need not state them


def checksum(value: object) -> str:
    """Of a value's `repr`, and of the version of the arithmetic that turns it into spans."""
    return f"{zlib.crc32(repr((layout.VERSION, value)).encode()):08x}"


@dataclass(frozen=True)
class Layout:
    """A model on `tp` ranks. Without expert parallelism, experts are also split over data-parallel ranks."""

    model: ModelSizes
    tp: int
    dp: int = 1
    expert_parallel: bool = False
    dcp: int = 1  # the model's axes of attention heads say which layers it applies to

    @property
    def shares(self) -> Shares:
        return self.model.shares

    def __str__(self) -> str:
        text = f"TP {self.tp} x DP {self.dp}" if self.dp > 1 else f"TP {self.tp}"
        if self.shares:
            return f"{text} with shares {as_text(self.shares)}"
        return f"{text} with DCP {self.dcp}" if self.dcp > 1 else text

    def uneven(self, kinds: Collection[Kind] | None = None) -> list[Axis]:
        """The axes, of these kinds or any, that stock vLLM cannot split correctly."""
        chosen = (axis for axis in self.model.axes if kinds is None or axis.kind in kinds)
        return [axis for axis in chosen if not axis.split.even(self.ranks(axis.kind))]

    def reshapes_dcp(self) -> bool:
        """Whether DCP's collectives get shapes that stock vLLM never gives them."""
        return self.dcp > 1 and (self.dcp.bit_count() > 1 or bool(self.uneven(["attention"])))

    def ranks(self, kind: Kind) -> int:
        """How many ways an axis of this kind is split."""
        if kind == "experts":
            return 1 if self.expert_parallel else self.tp * self.dp
        if kind == "shared" and self.expert_parallel and self.dp > 1:
            return 1
        return self.tp

    def _layers_with_every_shape(self) -> range:
        """As rotation indices. With equal shares, each layer has the same shapes on other ranks."""
        return range(max(self.model.layers, _DRAFT_LAYERS) if self.shares else 1)

    def uneven_heads(self, kind: Kind) -> list[Heads]:
        return [axis.split for axis in self.uneven([kind]) if isinstance(axis.split, Heads)]

    def spans_in_any_layer(self, heads: Heads) -> list[HeadSpans]:
        """Of every rank, widest first."""
        spans = [each for index in self._layers_with_every_shape() for each in heads.spans(self.tp, index)]
        return sorted(spans, key=lambda each: (each.kv.padded_size, each.query.padded_size), reverse=True)

    def head_spans(self, kind: Kind) -> list[list[HeadSpans]]:
        """For each uneven axis of heads of this kind, the heads that ranks have, widest first."""
        return list(map(self.spans_in_any_layer, self.uneven_heads(kind)))

    def head_counts(self) -> list[int]:
        """The numbers of query heads that ranks have in uneven attention layers, in ascending order."""
        counts = {spans.query.padded_size for of_axis in self.head_spans("attention") for spans in of_axis}
        return sorted(counts)

    def expert_columns(self, width: int) -> Columns:
        """An expert's columns. Data-parallel ranks exchange scales, so theirs keep whole blocks."""
        return Columns(width, self.model.format("experts"), self.dp == 1, self.shares * self.dp)

    def split_of(self, axis: Axis) -> Heads | Columns:
        """What is partitioned along an axis. Experts that stock vLLM accepts may still be split our way."""
        if axis.kind == "experts":
            return self.expert_columns(axis.split.total)
        return axis.split

    def widths(self, axis: Axis, rotation_index: int) -> list[int]:
        """How wide each rank is built, in query heads or columns, in one of the layers with this axis."""
        split, ranks = self.split_of(axis), self.ranks(axis.kind)
        if isinstance(split, Heads):
            return [spans.query.padded_size for spans in split.spans(ranks, rotation_index)]
        keeps_tiles = axis.kind == "experts" and split.format.tile is not None
        if split.even(ranks) and not keeps_tiles:
            return [split.total // ranks] * ranks
        return [span.padded_size for span in split.spans(ranks, rotation_index)]

    def all_widths(self, axis: Axis) -> set[int]:
        """Of any rank in any layer."""
        return {width for index in self._layers_with_every_shape() for width in self.widths(axis, index)}

    def rotating_axes(self) -> list[Axis]:
        """Those whose wider pieces pass from rank to rank. A vocabulary is padded instead."""
        return [
            axis
            for axis in self.model.axes
            if axis.kind not in ("vocabulary", "draft") and self.ranks(axis.kind) > 1
        ]

    def distinct_ranks(self) -> list[int]:
        """Ranks that between them have every set of layer shapes, with the fullest and the emptiest."""
        shapes_by_rank: list[set[object]] = [{share} for share in self.shares or (1,) * self.tp]
        for axis in self.rotating_axes():
            for rotation_index in range(self.model.layers):
                for shapes, width in zip(shapes_by_rank, self.widths(axis, rotation_index), strict=False):
                    shapes.add((axis, width))
        first_rank_with: dict[frozenset[object], int] = {}
        for rank, shapes in enumerate(shapes_by_rank):
            first_rank_with.setdefault(frozenset(shapes), rank)
        return sorted({*first_rank_with.values(), self.tp - 1})

    def shapes_differ(self, kinds: Collection[Kind] | None = None) -> bool:
        """Whether any layer, of these kinds or any, is wider on one rank than on another."""
        chosen = (axis for axis in self.rotating_axes() if kinds is None or axis.kind in kinds)
        return any(len(self.all_widths(axis)) > 1 for axis in chosen)
