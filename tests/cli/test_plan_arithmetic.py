"""The parts of `plan` that need no vLLM."""

from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.cli.work import dense
from tests.sizes import LLAMA_70B
from vllm_tppad import gpus
from vllm_tppad.cli.plan_notes import notes
from vllm_tppad.layout import model
from vllm_tppad.layout.heads import Heads
from vllm_tppad.layout.quantization import Quantization
from vllm_tppad.tools.plan import diagram
from vllm_tppad.tools.plan.capacity import Capacity
from vllm_tppad.tools.plan.choice import Comparison
from vllm_tppad.tools.plan.splits import Split, candidates, usable, with_deepep
from vllm_tppad.tools.plan.survey import Built, CacheGroup, Stage, Survey

GIB = 1 << 30
H100 = gpus.find("H100")
LLAMA = model.read(LLAMA_70B, [(64, 8, 128)], Quantization())
SURVEY = Survey(LLAMA, 131072, False)
quick = settings(derandomize=True, max_examples=50, deadline=None)


def built(split, weights, host=0, plugin=False):
    """A dense model of this many GiB, split evenly."""
    each, block = weights * GIB * split.dp // split.gpus, (5 << 20) // split.gpus
    stage = Stage(each, host * GIB // split.gpus, block * split.dp)
    work = dense(weights * GIB // 2, split.tp)
    groups = (CacheGroup(16, 1, 8192),)
    return Built(split, plugin, (stage,) * split.pp, groups, work, 256, 1, kv_bytes=None, can_offload=True)


def compared(rows, context=8192, batch=8, goal="latency", gpu=H100, **options):
    return Comparison(replace(SURVEY, built=tuple(rows)), gpu, context, batch, goal, **options)


def best(*arguments, **options):
    return str(compared(*arguments, **options).best.built.split)


@pytest.mark.parametrize(
    "count, experts, names",
    [
        (1, 8, "TP 1"),
        (3, 0, "TP 3, TP 2, PP 3, DP 3"),
        (6, 0, "TP 6, TP 4, TP 2 x PP 3, DP 6, TP 2 x DP 3, TP 3 x DP 2"),
        (15, 8, "TP 14, TP 8, TP 2 x PP 7, TP 7 x PP 2, TP 15 + Ray"),
        (32, 256, "TP 32, TP 8 x PP 4, TP 32 + EP, DP 32 + EP"),
        (128, 8, "TP 128, TP 64, TP 16 x PP 8"),
    ],
)
def test_the_candidates(count, experts, names):
    assert ", ".join(map(str, candidates(LLAMA, experts, count, per_node=8))) == names


@pytest.mark.parametrize(
    "kv_heads, latent, count, dcp", [(8, False, 6, 1), (2, False, 6, 3), (2, False, 5, 5), (64, True, 6, 6)]
)
def test_dcp_is_offered_where_ranks_would_repeat_a_cache(kv_heads, latent, count, dcp):
    sizes = model.read(LLAMA_70B, [(64, kv_heads, 128)], Quantization())
    assert max(split.dcp for split in candidates(sizes, 0, count, 8, latent)) == dcp


def test_dcp_stays_inside_a_node():
    assert [str(s) for s in candidates(LLAMA, 256, 16, 8, latent=True) if s.dcp > 1] == [
        "TP 8 x PP 2 + DCP 8"
    ]


@pytest.mark.parametrize("count, per_node, offered", [(8, 8, 0), (12, 8, 0), (16, 4, 0), (24, 8, 1)])
def test_deepep_is_offered_on_whole_nodes_of_eight(count, per_node, offered):
    assert len(with_deepep(candidates(LLAMA, 256, count, per_node), per_node)) == offered


def test_nodes_are_filled_equally():
    assert [usable(count, per_node=8) for count in (7, 9, 12, 15, 17, 20)] == [7, 8, 12, 14, 16, 18]
    assert usable(15, per_node=5) == usable(15, per_node=1) == 15


@quick
@given(st.integers(1, 1024), st.integers(1, 16))
def test_every_candidate_keeps_to_the_gpus_and_the_nodes(count, per_node):
    for split in candidates(LLAMA, 256, count, per_node):
        each, extra = divmod(split.gpus, split.nodes(per_node))
        assert split.gpus <= count and each + bool(extra) <= per_node and bool(extra) == split.ray


@quick
@given(st.integers(1, 200), st.integers(1, 8))
def test_the_longest_context_is_the_last_that_holds_a_request(weights, tp):
    row = Capacity(built(Split(tp), weights), H100, 131072)
    if row.longest:
        assert row.requests(row.longest) >= 1 and row.taken + row.request_bytes(row.longest) <= row.room
    if row.longest < row.length:
        assert row.taken + row.request_bytes(row.longest + 1) + row.fullest.block > row.room


def test_tables_on_the_host_take_a_gb10s_memory():
    row = Capacity(built(Split(3), weights=283, host=189), gpus.find("GB10"), 131072)
    assert not row.fits and replace(row, gpu=replace(row.gpu, unified_memory=False)).fits
    assert row.more_gpus(per_node=1) == [5, 6]
    assert replace(row, gpu=gpus.find("RTX 4090")).more_gpus(per_node=8) == [16, 24]


def test_a_gpu_is_left_idle_only_for_a_clear_gain_or_little_cache():
    small = built(Split(7), 1, plugin=True), built(Split(4), 1)
    assert best(small, 1024, 1, gpu=H100.on_pcie()) == "TP 4"
    comparison = compared([built(Split(7), 30, plugin=True), built(Split(4), 30)], 1024, 1)
    seven, four = (comparison.speed(row).tokens_per_second for row in comparison.rows)
    assert 1.05 * seven < four < 1.15 * seven and comparison.best is comparison.rows[0]


def test_a_layout_that_holds_the_batch_beats_a_faster_one():
    rows = built(Split(2), 131), built(Split(1, pp=3), 131)
    assert [best(rows, batch=batch) for batch in (1, 32)] == ["TP 2", "PP 3"]


def test_a_tie_does_not_go_to_ray_for_a_little_more_cache():
    comparison = compared([built(Split(14), 700), built(Split(15, ray=True), 700)])
    plain, on_ray = comparison.rows
    assert comparison.speed(on_ray) < comparison.speed(plain) and on_ray.kv_tokens > 1.1 * plain.kv_tokens
    assert comparison.best is plain


@pytest.mark.parametrize(
    "split, context, host_gib, gib",
    [
        (Split(4), 32768, 2048, 336),  # twice the GPUs' 168 GiB
        (Split(4), 32768, 512, 256),  # half the host
        (Split(4), 32768, 400, 0),  # it would hold little that the GPUs do not
        (Split(4), 8192, 2048, 0),
        (Split(4, dp=2), 32768, 1024, 256),  # each replica takes its own
    ],
)
def test_the_size_of_kv_offloading(split, context, host_gib, gib):
    comparison = compared([built(split, 131)], context, host_memory=host_gib * GIB)
    assert comparison.offloading(comparison.best) == gib


def test_each_goal_has_its_layout():
    rows = built(Split(4), 16), built(Split(1, dp=4), 16)
    assert [best(rows, 2048, goal=goal) for goal in ("latency", "throughput", "context")] == [
        "TP 4",
        "DP 4",
        "TP 4",
    ]
    assert best(rows, 2048, batch=360) == "DP 4"


@quick
@given(st.integers(1, 131072), st.integers(1, 4096), st.sampled_from(["latency", "throughput", "context"]))
def test_a_layout_serves_no_more_requests_than_it_holds(context, batch, goal):
    rows = built(Split(3), 131), built(Split(2), 131), built(Split(1, pp=3), 131), built(Split(1), 131)
    comparison = compared(rows, context, batch, goal)
    assert comparison.best.fits and comparison.speed(comparison.rows[-1]) is None
    for row in comparison.rows[:-1]:
        assert 1 <= comparison.speed(row).requests <= row.requests(min(context, row.longest))


@pytest.mark.parametrize(
    "count, splits, context, words",
    [
        (4, [Split(4)], 8192, []),
        (7, [Split(7)], 8192, ["VLLM_TPPAD_ALL_REDUCE=1"]),
        (4, [Split(4)], 32768, ["--kv-offloading-size"]),
        (15, [Split(14), Split(7, pp=2)], 8192, ["can use 14 of the 15", "slower network, use TP 7 x PP 2"]),
        (16, [Split(1, dp=16, ep=True, deepep=True)], 8192, ["needs DeepEP", "crosses nodes"]),
    ],
)
def test_the_notes(count, splits, context, words):
    rows = [built(split, 16 if split.ep else 700 if count > 8 else 131) for split in splits]
    said = list(notes(count, compared(rows, context, batch=1)))
    assert len(said) == len(words) and all(word in note for word, note in zip(words, said, strict=True))


def test_the_diagram():
    assert list(diagram.draw(Heads(16, 8), 3)) == [
        " Rank                    Heads    Groups  Heads by layer",
        "    0  ######..........  0-5      0-2      6  6  4  6 ...",
        "    1  ......######....  6-11     3-5      6  4  6  6 ...",
        "    2  ............####  12-15    6-7      4  6  6  4 ...",
    ]
    many = list(diagram.draw(Heads(128, 128), 1024))
    assert len(many) == 13 and many[-1].split()[::2][:2] == ["1023", "zeros"] and max(map(len, many)) <= 80
