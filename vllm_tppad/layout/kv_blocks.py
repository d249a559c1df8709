"""How long a hybrid's KV block must be to hold recurrent states of unequal sizes.

Each answer is a share of the length at which the widest state fits the narrowest page of keys and values.
"""

from fractions import Fraction

from vllm_tppad.layout.layout import Layout


def packed(layout: Layout) -> Fraction:
    """With a block's layers side by side, only the average state has to fit the average page."""
    share = Fraction(1)
    for by_rank in layout.head_spans("recurrent"):
        average = Fraction(sum(spans.query.padded_size for spans in by_rank), layout.tp)
        share *= average / by_rank[0].query.padded_size
    for by_rank in layout.head_spans("attention"):
        average = Fraction(sum(spans.kv.real_size for spans in by_rank), layout.tp)
        share /= average / by_rank[-1].kv.padded_size
    return share


def paged(layout: Layout) -> Fraction:
    """With a page to each state, the wider states may take the wider pages, if there are enough of those."""
    for states, pages in zip(layout.head_spans("recurrent"), layout.head_spans("attention"), strict=False):
        state_groups = [spans.kv.padded_size for spans in states]  # widest first, as the pages are
        page_heads = [spans.kv.padded_size for spans in pages]
        heads_per_group = Fraction(page_heads[-1], state_groups[-1])
        if all(
            groups * heads_per_group <= heads for groups, heads in zip(state_groups, page_heads, strict=True)
        ):
            return Fraction(state_groups[-1], state_groups[0])
    return Fraction(1)
