from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.wide_ep.stand_ins import Buffer
from vllm_tppad.layout import deepep

R1 = deepep.Exchange(deepep.LOW_LATENCY, ranks=16, experts=256, top_k=8, hidden=7168, tokens=256)
quick = settings(derandomize=True, deadline=None, database=None)
ranks = st.integers(2, 8) | st.integers(2, 40).map(lambda nodes: 8 * nodes)
exchanges = st.builds(
    lambda ranks, each, **sizes: replace(R1, ranks=ranks, experts=ranks * each, **sizes),
    ranks,
    st.integers(1, 64),
    hidden=st.sampled_from(deepep.HIDDEN_SIZES),
    tokens=st.integers(1, 20000),
)


@quick
@given(st.integers(1, 1024), st.integers(1, 320))
def test_spares_are_the_fewest_that_even_out_and_every_slot_has_one_source(experts, ranks):
    slots = experts + deepep.spare_experts(experts, ranks)
    assert slots % ranks == 0 and experts <= slots < experts + ranks
    filled = [slot for expert in range(experts) for slot in deepep.copies(expert, experts, slots)]
    assert sorted(filled) == list(range(slots))


@quick
@given(st.integers(1, 20000), ranks)
def test_capacity_is_the_least_that_fills_whole_tiles(tokens, ranks):
    expected = next(t for t in range(tokens, tokens + 128) if ranks * t % 128 == 0)
    assert deepep.token_capacity(tokens, ranks) == expected


@quick
@given(exchanges)
def test_sizes_agree_with_deepeps_layout(exchange):
    sizes = exchange.capacity, exchange.hidden, exchange.ranks, exchange.experts
    assert exchange.rdma_bytes == Buffer.get_low_latency_rdma_size_hint(*sizes)
    assert exchange.queue_depth >= max(1024, 2 * (exchange.capacity + 1))
    assert exchange.queue_depth.bit_count() == 1
    fits = exchange.rdma_bytes // 16 < 2**31 - 1 and exchange.queue_depth <= 32768
    assert fits == (not list(exchange.problems()))


@quick
@given(exchanges)
def test_the_token_count_that_a_refusal_suggests_is_the_largest_that_works(exchange):
    assert not list(replace(exchange, tokens=exchange.most_tokens).problems())
    assert list(replace(exchange, tokens=exchange.most_tokens + 1).problems())


def test_r1():
    assert [deepep.spare_experts(256, ranks) for ranks in (3, 6, 16, 24)] == [2, 2, 0, 8]
    assert R1.most_tokens == 2304
    assert [replace(R1, tokens=tokens).queue_depth for tokens in (504, 512, 2304)] == [1024, 2048, 8192]


@pytest.mark.parametrize(
    ("backend", "changes", "problem"),
    [
        (deepep.LOW_LATENCY, {"top_k": 11, "ranks": 7}, None),
        (deepep.LOW_LATENCY, {"top_k": 12}, "at most 11 experts"),
        (deepep.LOW_LATENCY, {"hidden": 8320}, "largest hidden size is 8192"),
        (deepep.LOW_LATENCY, {"experts": 16, "hidden": 2048, "tokens": 16384}, "deepest is 32768"),
        (deepep.LOW_LATENCY, {"nvlink_mib": 2048}, "Set it to 2047 or less"),
        (deepep.HIGH_THROUGHPUT, {"top_k": 32, "tokens": 16384, "ranks": 24}, None),
        (deepep.HIGH_THROUGHPUT, {"ranks": 8, "nvlink_mib": 4096}, None),
        (deepep.HIGH_THROUGHPUT, {"ranks": 6}, "one of 2, 4, 8, 16, 24"),
        (deepep.HIGH_THROUGHPUT, {"ranks": 2, "experts": 512}, "128 experts a rank, not 256"),
        (deepep.V2, {"ranks": 12, "top_k": 16, "tokens": 16384}, None),
        (deepep.V2, {"dtype": "float16"}, "--dtype bfloat16"),
    ],
)
def test_each_backend_has_its_own_limits(backend, changes, problem):
    problems = list(replace(R1, backend=backend, **changes).problems())
    assert [problem in text for text in problems] == ([True] if problem else [])
