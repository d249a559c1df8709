"""How long a hybrid's KV block must be to hold recurrent states of unequal sizes.

Each answer is a share of the length at which the widest state fits the narrowest page of keys and values.
"""

from fractions import Fraction

from vllm_tppad.layout import Layout


def packed(layout: Layout) -> Fraction:
    """With a block's layers side by side, only the average state has to fit the average page."""
    share = Fraction(1)
    for by_rank in layout.head_spans("recurrent"):
        share *= Fraction(sum(spans.query.built for spans in by_rank), layout.tp * by_rank[0].query.built)
    for by_rank in layout.head_spans("attention"):
        share /= Fraction(sum(spans.kv.size for spans in by_rank), layout.tp * by_rank[-1].kv.built)
    return share


def paged(layout: Layout) -> Fraction:
    """With a page to each state, the wider states may take the wider pages, if there are enough of those."""
    for states, pages in zip(layout.head_spans("recurrent"), layout.head_spans("attention"), strict=False):
        least, narrowest = states[-1].kv.built, pages[-1].kv.built
        if all(s.kv.built * narrowest <= p.kv.built * least for s, p in zip(states, pages, strict=True)):
            return Fraction(least, states[0].kv.built)
    return Fraction(1)
