"""Layout arithmetic and the family tables. Nothing here imports vLLM or torch."""

import zlib
from collections.abc import Collection
from dataclasses import dataclass, replace

from vllm_tppad.errors import Refused
from vllm_tppad.layout.columns import TOLERANCE, Columns
from vllm_tppad.layout.formats import Format
from vllm_tppad.layout.heads import Heads, HeadSpans
from vllm_tppad.layout.model import Axis, Kind, Model

VERSION = 2  # raise it with any change to who holds what: ranks compare it, and it keys compiled graphs
CUSTOM_ALL_REDUCE = (1, 2, 4, 6, 8)  # the sizes for which vLLM has a faster all-reduce than NCCL's
LARGEST_SUGGESTION = 128


@dataclass(frozen=True)
class Layout:
    """A model on `tp` ranks. Without expert parallelism, experts are also split over data-parallel ranks."""

    model: Model
    tp: int
    dp: int = 1
    expert_parallel: bool = False

    def uneven(self, kinds: Collection[Kind] | None = None) -> list[Axis]:
        """The axes, of these kinds or any, that stock vLLM cannot split correctly."""
        chosen = (axis for axis in self.model.axes if kinds is None or axis.kind in kinds)
        return [axis for axis in chosen if not axis.split.even(self.ranks(axis.kind))]

    def ranks(self, kind: Kind) -> int:
        """How many ways an axis of this kind is split."""
        if kind == "experts":
            return 1 if self.expert_parallel else self.tp * self.dp
        return 1 if kind == "shared" and self.expert_parallel and self.dp > 1 else self.tp

    def head_spans(self, kind: Kind) -> list[list[HeadSpans]]:
        """For each uneven axis of heads of this kind, every rank's heads in its first layer."""
        splits = (axis.split for axis in self.uneven([kind]))
        return [split.spans(self.tp, 0) for split in splits if isinstance(split, Heads)]

    def head_counts(self) -> list[int]:
        """The numbers of query heads that ranks have in uneven attention layers, in ascending order."""
        return sorted({spans.query.built for by_rank in self.head_spans("attention") for spans in by_rank})

    def checksum(self) -> str:
        """Of all that decides who holds what."""
        return f"{zlib.crc32(repr((VERSION, self)).encode()):08x}"

    def experts(self, width: int) -> Columns:
        """An expert's columns. Data-parallel ranks exchange scales, so theirs keep whole blocks."""
        format: Format = self.model.format("experts")
        return Columns(width, format, refinable=self.dp == 1)

    def widths(self, axis: Axis, turn: int) -> list[int]:
        """How wide each rank is built, in query heads or columns, in the `turn`-th layer with this axis."""
        split, ranks = self._dealt(axis), self.ranks(axis.kind)
        if isinstance(split, Heads):
            return [spans.query.built for spans in split.spans(ranks, turn)]
        if split.even(ranks) and (axis.kind != "experts" or split.format.tile is None):
            return [split.total // ranks] * ranks
        return [span.built for span in split.spans(ranks, turn)]

    def distinct_ranks(self) -> list[int]:
        """Ranks that between them have every set of layer shapes, with the fullest and the emptiest."""
        shapes: list[set[tuple[Axis, int]]] = [set() for _ in range(self.tp)]
        for axis in self._rotating():
            for turn in range(min(self.model.layers, self.tp)):
                for own, width in zip(shapes, self.widths(axis, turn), strict=False):
                    own.add((axis, width))
        first = {frozenset(shapes[rank]): rank for rank in reversed(range(self.tp))}
        return sorted({*first.values(), self.tp - 1})

    def shapes_differ(self) -> bool:
        """Whether any layer is wider on one rank than on another."""
        return any(len(set(self.widths(axis, 0))) > 1 for axis in self._rotating())

    def summary(self) -> str:
        """What is uneven and what that costs, in one line."""
        parts = "; ".join(self._cost(axis) for axis in self.uneven())
        sentences = [f"{self._name} does not divide {parts}."]
        if self.shapes_differ():
            sentences.append("The wider pieces rotate from layer to layer, so that memory stays even.")
        sentences += (self._expert_advice(axis) for axis in self._rotating() if axis.kind == "experts")
        if self.model.sparse and self.uneven(["attention"]):
            sentences.append(
                "Sparse attention cannot share out a prompt's tokens, so long prefills are slower."
            )
        if self.tp not in CUSTOM_ALL_REDUCE:
            sentences.append(
                f"At TP {self.tp} vLLM has only NCCL's all-reduce, which is slower at small batches."
            )
        return " ".join(filter(None, sentences))

    def refusal(self, cause: str, kinds: Collection[Kind] | None = None) -> Refused:
        """The error for something that cannot be exact while axes of these kinds are uneven."""
        sizes = [tp for tp in range(1, LARGEST_SUGGESTION + 1) if not replace(self, tp=tp).uneven(kinds)]
        nearest = [tp for tp in sizes if tp < self.tp][-1:] + [tp for tp in sizes if tp > self.tp][:1]
        names = ", ".join(axis.name for axis in self.uneven(kinds) or self.uneven())
        advice = (
            f"The nearest sizes that work: {' and '.join(f'--tensor-parallel-size {tp}' for tp in nearest)}."
            if nearest
            else "Use --enable-expert-parallel, or a --data-parallel-size that divides them."
        )
        return Refused(f"vllm-tppad: {self._name} does not divide {names}, and {cause}. {advice}")

    @property
    def _name(self) -> str:
        return f"TP {self.tp}" + (f" x DP {self.dp}" if self.dp > 1 else "")

    def _rotating(self) -> list[Axis]:
        return [
            axis
            for axis in self.model.axes
            if axis.kind not in ("vocabulary", "draft") and self.ranks(axis.kind) > 1
        ]

    def _dealt(self, axis: Axis) -> Heads | Columns:
        if axis.kind == "experts" and isinstance(axis.split, Columns):
            return self.experts(axis.split.total)
        return axis.split

    def _cost(self, axis: Axis) -> str:
        if axis not in self._rotating():
            return axis.name
        split, widths = self._dealt(axis), self.widths(axis, 0)
        total = split.query if isinstance(split, Heads) else split.total
        costs = [" to ".join(map(str, sorted({min(widths), max(widths)}))) + " a rank"]
        costs.append(f"the widest does {max(widths) * len(widths) / total:.2f}x an even share")
        if zeros := sum(widths) - total:
            costs.append(f"{zeros} more of zeros")
        if isinstance(split, Heads) and split.repeated(len(widths)):
            costs.append("groups are repeated")
        return f"{axis.name} ({', '.join(costs)})"

    def _expert_advice(self, axis: Axis) -> str:
        columns, ranks = self._dealt(axis), self.ranks("experts")
        assert isinstance(columns, Columns)
        if kernel := columns.slower_kernel(ranks):
            return f"Narrow experts run on the slower {kernel} kernel; --enable-expert-parallel avoids that."
        if (memory := sum(self.widths(axis, 0)) / columns.total) <= TOLERANCE:
            return ""
        advice = (
            f"The experts are too narrow to fill every rank, and take {memory:.2f}x their memory; "
            "--enable-expert-parallel avoids their zeros"
        )
        if self.dp == 1 and columns.format.refined_after:
            return f"{advice}, and {columns.format.refined_after} allows narrower pieces."
        return f"{advice}."
