"""Properties of the partitioning, over sizes that no model has."""

import math
from collections import Counter
from dataclasses import replace
from fractions import Fraction

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from vllm_tppad.layout.columns import SLACK, Columns
from vllm_tppad.layout.heads import Heads
from vllm_tppad.layout.kernels import nearest_tuned_width
from vllm_tppad.layout.kv_cache import kv_blocks
from vllm_tppad.layout.layout import Layout
from vllm_tppad.layout.model import Axis, ModelSizes
from vllm_tppad.layout.quantization import PLAIN, PLAIN_EXPERTS, Format, Quantization
from vllm_tppad.layout.shares import in_lowest_terms
from vllm_tppad.layout.spans import Span

quick = settings(derandomize=True, max_examples=200, deadline=None, database=None)
ranks, turns = st.integers(2, 64), st.integers(0, 130)
units = st.sampled_from([1, 1, 1, 2, 4])
heads = st.builds(
    lambda kv, group, *rest: Heads(kv * group, kv, *rest),
    st.integers(1, 40),
    st.integers(1, 16),
    units,
    units,
    st.booleans(),
    st.just("any"),
    st.booleans(),
)
FP8 = Format(128, 128, 128, refined_by="a slower kernel")
SWIZZLED = Format(1, 16, 128, least=64, multiple=64)
formats = st.sampled_from(
    [PLAIN, PLAIN_EXPERTS, FP8, Format(8, 128, 128), Format(1, 16, 128), Format(1, 32, 256), SWIZZLED]
)
STEPPED = [replace(PLAIN_EXPERTS, step=16), Format(1, 1, 128, step=16), replace(SWIZZLED, step=64)]
formats |= st.sampled_from(STEPPED)
widths = st.integers(1, 1000).map(lambda n: 32 * n) | st.integers(1, 5000)
columns = st.builds(Columns, widths, formats, st.booleans())
narrow_experts = st.builds(Columns, st.integers(1, 8).map(lambda n: 128 * n), st.just(FP8), st.just(True))
columns |= narrow_experts  # which are cut inside a block


@st.composite
def on_ranks(draw, splits):
    """A split and a count of ranks, with equal or unequal shares."""
    shares = draw(st.just(()) | st.lists(st.integers(1, 12), min_size=2, max_size=9).map(in_lowest_terms))
    return replace(draw(splits), shares=shares), len(shares) or draw(ranks)


def owned(span):
    return range(span.start, span.start + span.real_size)


@quick
@given(on_ranks(heads), turns)
def test_each_query_head_has_one_owner_which_holds_its_kv_head(split, rotation_index):
    heads, ranks = split
    spans, group = heads.spans(ranks, rotation_index), heads.query // heads.kv
    assert sorted(head for query, _ in spans for head in owned(query)) == list(range(heads.query))
    for query, kv in spans:
        local_group, rest = divmod(query.padded_size, kv.padded_size)
        assert rest == 0
        for local in range(query.padded_size):
            if local < query.real_size:
                assert kv.start + local // local_group == (query.start + local) // group
            else:  # a head of zeros reads a KV head of zeros
                assert local // local_group >= kv.real_size


@quick
@given(on_ranks(heads), turns)
def test_heads_that_share_a_block_stay_together(split, rotation_index):
    heads, ranks = split
    for query, kv in heads.spans(ranks, rotation_index):
        assert query.start % heads.query_unit == query.padded_size % heads.query_unit == 0
        assert kv.start % heads.kv_unit == kv.padded_size % heads.kv_unit == 0


@quick
@given(st.integers(1, 8), st.integers(0, 63), ranks, st.integers(1, 100))
def test_rotation_keeps_the_ranks_within_one_kv_head(each, extra, ranks, layers):
    kv = each * ranks + extra % ranks
    heads = Heads(4 * kv, kv)
    by_layer = [heads.spans(ranks, rotation_index) for rotation_index in range(layers)]
    totals = [sum(layer[rank].kv.padded_size for layer in by_layer) for rank in range(ranks)]
    assert sum(totals) == kv * layers
    assert totals[0] == max(totals) <= min(totals) + 1


@quick
@given(st.integers(1, 16), st.integers(1, 16), ranks)
def test_sitting_out_is_shared_equally_and_widens_no_layer(kv, group, ranks):
    assume(kv < ranks and group >= ranks // kv)
    heads, repeated = Heads(kv * group, kv), Heads(kv * group, kv, cached=False)
    assert heads.spans(ranks, 0)[0].query.padded_size == repeated.spans(ranks, 0)[0].query.padded_size
    by_layer = [heads.spans(ranks, rotation_index) for rotation_index in range(ranks)]
    assert {sum(layer[rank].kv.real_size for layer in by_layer) for rank in range(ranks)} == {
        ranks - ranks % kv
    }


@quick
@given(st.integers(1, 16), st.integers(1, 8), ranks, turns)
def test_an_even_split_of_heads_is_stocks(kv, group, ranks, rotation_index):
    """Stock vLLM builds such a layer, so it does not matter which rank has which piece."""
    heads = Heads(math.lcm(kv, ranks) * group, kv)
    assume(heads.even(ranks))
    pieces = sorted(heads.spans(ranks, rotation_index), key=lambda piece: piece.query.start)
    for rank, (query, keys) in enumerate(pieces):
        assert (query.start, query.real_size) == (rank * heads.query // ranks, heads.query // ranks)
        assert (keys.start, keys.real_size) == (rank * kv // ranks, max(1, kv // ranks))


@quick
@given(on_ranks(columns), turns)
def test_each_column_has_one_owner(split, rotation_index):
    columns, ranks = split
    spans = sorted(
        (span for span in columns.spans(ranks, rotation_index) if span.real_size), key=lambda span: span.start
    )
    assert [span.start for span in spans] == [0, *(span.start + span.real_size for span in spans[:-1])]
    assert sum(span.real_size for span in spans) == columns.total


@quick
@given(on_ranks(columns), turns)
def test_a_span_starts_on_the_block_that_vllm_takes_for_its_width(split, rotation_index):
    columns, ranks = split
    for span in columns.spans(ranks, rotation_index):
        block = math.gcd(columns.format.block, span.padded_size)
        assert block == columns.format.block or (
            columns.refinable and columns.format.refined_by and block >= 32
        )
        assert span.start % block == span.padded_size % columns.format.multiple == 0


@quick
@given(st.integers(1, 400), ranks, formats, st.integers(1, 100))
def test_rotation_keeps_the_ranks_within_one_unit_and_spends_no_zeros(blocks, ranks, format, layers):
    columns = Columns(256 * (blocks + ranks), format)
    totals = Counter()
    for rotation_index in range(layers):
        totals.update(dict(enumerate(span.padded_size for span in columns.spans(ranks, rotation_index))))
    assert totals.total() == columns.total * layers
    assert max(totals.values()) - min(totals.values()) <= columns.unit(ranks)


@quick
@given(st.integers(2, 100), st.integers(2, 7), st.sampled_from(STEPPED))
def test_the_widest_expert_is_near_an_even_share_or_as_near_as_its_kernel_allows(units, ranks, format):
    total, step = 64 * units, format.step
    widths = [span.padded_size for span in Columns(total, format).spans(ranks, 0)]
    assert all(width % step == 0 for width in widths)
    assert max(widths) <= max(SLACK * total / ranks, math.ceil(total / ranks / step) * step)
    if total % (ranks * step) == 0:
        assert set(widths) == {total // ranks}


def test_tuned_tiles_come_from_the_nearest_width_within_a_factor_of_two():
    tuned = [192, 384, 512]
    assert [nearest_tuned_width(width, tuned) for width in (384, 256, 288, 96, 80, 1280)] == [
        384,
        192,
        384,
        192,
        80,
        1280,
    ]


@pytest.mark.parametrize(
    ("ranks", "unit", "slower"), [(7, 128, False), (16, 128, False), (24, 64, True), (48, 32, True)]
)
def test_experts_keep_whole_blocks_until_those_would_cost_memory(ranks, unit, slower):
    experts = Columns(2048, FP8, refinable=True)
    assert (experts.unit(ranks), bool(experts.slower_kernel(ranks))) == (unit, slower)


def test_a_span_scales_to_a_short_last_block_but_not_to_part_of_one():
    assert Span(320, 256, 64, 128).scaled(Fraction(1, 128)) == Span(3, 2, 1, 1)
    with pytest.raises(ValueError, match="covers 128"):
        Span(384, 64, 128, 128).scaled(Fraction(1, 128))


@quick
@given(st.integers(1, 16), st.integers(1, 32), st.integers(2, 12))
def test_a_hybrids_block_holds_its_states(kv, groups, ranks):
    """In tokens of one KV head, with a state of one such token a group."""
    attention, recurrent = Heads(kv * 6, kv), Heads(groups, groups, stock_repeats="none", cached=False)
    assume(groups >= ranks and not attention.even(ranks))
    axes = Axis("attention", attention, ""), Axis("recurrent", recurrent, "")
    layout = Layout(ModelSizes(axes, 1, Quantization(), {}), ranks)
    pages, states = ([spans.kv for spans in each.spans(ranks, 0)] for each in (attention, recurrent))
    longest = Fraction(max(state.padded_size for state in states), min(page.padded_size for page in pages))
    assert (
        kv_blocks.packed(layout, ranks, ranks, 1) * longest * sum(page.real_size for page in pages) == groups
    )
    # With 5 layers of attention and 14 of states, three blocks hold the fullest rank's states.
    block = (
        kv_blocks.packed(layout, 5, 14, 3)
        * longest
        * math.ceil(5 * sum(page.real_size for page in pages) / ranks)
    )
    assert 0 <= 3 * block - 14 * groups / ranks < 3 * math.gcd(*(state.padded_size for state in states))
    tokens = kv_blocks.paged(layout) * longest
    assert all(
        state.padded_size <= tokens * page.padded_size for state, page in zip(states, pages, strict=True)
    )
