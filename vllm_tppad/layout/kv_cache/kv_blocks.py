"""Fill the KV blocks of several kinds of layers: how long a block is, and which layers share one.

All groups of layers draw on one pool, whose blocks are as large as the fullest group. A hybrid's length is
given as a share of that at which the widest state fits the narrowest page of keys and values.
"""

import bisect
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from statistics import geometric_mean
from typing import NamedTuple

from vllm_tppad.layout.heads import Heads, HeadSpans
from vllm_tppad.layout.layout import Layout

# What each set of attention metadata in a step, and each doubling of a block's tokens, must save in bytes.
_PRICE = 1.01
_STATES_HELD = 2  # by a request in each group: 1 with no prefix cache, and up to 3 with one
SHORT_REQUEST = 1024  # tokens

Groups = list[Sequence[int]]  # each holds indices of layers
Held = tuple[float, ...]  # the blocks that a request holds, for each of the requests that are weighed


@dataclass(frozen=True)
class Kind:
    """Layers that can share a block table."""

    pages: Sequence[int]  # each layer's bytes in a block
    blocks: Mapping[int, Held]  # in each group, by how many times longer the blocks are made
    divisible: bool = True


class Split(NamedTuple):
    groups: Groups
    scale: int  # how many times longer the blocks are made
    block_bytes: int  # of the fullest group
    blocks: Held  # in all of the groups
    overheads: float  # how often `_PRICE` is due


def packed(layout: Layout, attention_layers: int, recurrent_layers: int, groups: int) -> Fraction:
    """With a block's layers side by side, only the sums on the fullest rank have to fit.

    The states are in this many `groups`.
    """
    states, pages = Fraction(math.ceil(recurrent_layers / groups)), Fraction(attention_layers)
    for heads in layout.uneven_heads("recurrent"):
        widths = [spans.query.padded_size for spans in layout.spans_in_any_layer(heads)]
        fullest = _fullest(layout, heads, recurrent_layers, lambda spans: spans.query.padded_size)
        unit = math.gcd(*widths)
        states = Fraction(max(math.ceil(fullest / (groups * unit)) * unit, max(widths)), max(widths))
    for heads in layout.uneven_heads("attention"):
        fullest = _fullest(layout, heads, attention_layers, lambda spans: spans.kv.real_size)
        pages = Fraction(fullest, layout.spans_in_any_layer(heads)[-1].kv.padded_size)
    return states / pages


def best_length(length_by_groups: Mapping[int, int], longest_request: int, dcp: int) -> int:
    """Of a hybrid's block, in tokens, given the length that each count of groups of states would need."""

    def cost(groups: int) -> float:
        length = length_by_groups[groups]
        requests = min(SHORT_REQUEST, longest_request), longest_request
        held = _STATES_HELD * groups + 0.5  # a request's last block of tokens is half empty
        blocks = [held + tokens / (length * dcp) for tokens in requests]
        return length * geometric_mean(blocks) * _PRICE**groups

    return length_by_groups[min(length_by_groups, key=cost)]


def _fullest(layout: Layout, heads: Heads, layers: int, size: Callable[[HeadSpans], int]) -> int:
    """The most that one rank holds in this many layers."""
    by_layer = (heads.spans(layout.tp, rotation_index) for rotation_index in range(layers))
    return max(sum(map(size, own)) for own in zip(*by_layer, strict=True))


def paged(layout: Layout) -> Fraction:
    """With a page to each state, the wider states may take the wider pages, if there are enough of those."""
    if layout.shares:
        return Fraction(1)
    for states, pages in zip(layout.head_spans("recurrent"), layout.head_spans("attention"), strict=False):
        state_groups = [spans.kv.padded_size for spans in states]  # widest first, as the pages are
        page_heads = [spans.kv.padded_size for spans in pages]
        heads_per_group = Fraction(page_heads[-1], state_groups[-1])
        if all(
            groups * heads_per_group <= heads for groups, heads in zip(state_groups, page_heads, strict=True)
        ):
            return Fraction(state_groups[-1], state_groups[0])
    return Fraction(1)


def split_kinds(kinds: Sequence[Kind], keep_order: bool) -> list[Split]:
    """The split of each kind with which short and long requests take the least of the pool.

    With `keep_order`, each group has an equal share of any run of layers, such as a pipeline stage.
    Since slots come widest first, that also keeps the groups level on a rank with a smaller share.
    """
    choices = [list(_splits(kind, keep_order)) for kind in kinds]
    least = max(min(split.block_bytes for split in splits) for splits in choices)
    sizes = sorted(
        {split.block_bytes for splits in choices for split in splits if split.block_bytes >= least}
    )
    return min(([_best_within(splits, size) for splits in choices] for size in sizes), key=_cost)


def _best_within(splits: Sequence[Split], block_bytes: int) -> Split:
    fitting = (split for split in splits if split.block_bytes <= block_bytes)
    return min(fitting, key=lambda split: (sum(split.blocks), split.overheads))


def _cost(splits: Sequence[Split]) -> float:
    blocks = map(sum, zip(*(split.blocks for split in splits), strict=True))
    request_bytes = max(split.block_bytes for split in splits) * geometric_mean(blocks)
    return request_bytes * math.pow(_PRICE, sum(split.overheads for split in splits))


def _splits(kind: Kind, keep_order: bool) -> Iterator[Split]:
    """vLLM builds metadata for each size of page in each group, so runs of equal pages are the cheaper."""
    pages = kind.pages
    for count in range(1, len(pages) + 1 if kind.divisible else 2):
        in_turn: Groups = [range(first, len(pages), count) for first in range(count)]
        for groups in [in_turn] if keep_order else [in_turn, _level_runs(pages, count)]:
            fullest = max(sum(pages[index] for index in group) for group in groups)
            builds = sum(len({pages[index] for index in group}) for group in groups)
            for scale, held in kind.blocks.items():
                blocks = tuple(each * len(groups) for each in held)
                yield Split(groups, scale, fullest * scale, blocks, builds + math.log2(scale))


def _level_runs(pages: Sequence[int], count: int) -> Groups:
    """The layers, widest first, in at most `count` runs of which the fullest is as small as can be."""
    order = sorted(range(len(pages)), key=pages.__getitem__, reverse=True)
    ends = list(itertools.accumulate((pages[index] for index in order), initial=0))

    def runs(room: int) -> Groups:
        starts = [0]
        while starts[-1] < len(order):
            starts.append(bisect.bisect_right(ends, ends[starts[-1]] + room) - 1)
        return [order[start:stop] for start, stop in itertools.pairwise(starts)]

    rooms = range(max(pages), ends[-1] + 1)
    return runs(rooms[bisect.bisect_left(rooms, True, key=lambda room: len(runs(room)) <= count)])
