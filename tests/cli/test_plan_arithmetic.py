"""The parts of `plan` that need no vLLM."""

from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.sizes import LLAMA_70B
from vllm_tppad import gpus
from vllm_tppad.cli import common
from vllm_tppad.layout import model
from vllm_tppad.layout.heads import Heads
from vllm_tppad.layout.quantization import Quantization
from vllm_tppad.tools import errors, machine
from vllm_tppad.tools.plan import decode, diagram
from vllm_tppad.tools.plan.capacity import Capacity
from vllm_tppad.tools.plan.choice import Comparison
from vllm_tppad.tools.plan.splits import Split, candidates
from vllm_tppad.tools.plan.survey import Built, CacheGroup, Stage, Survey

GIB = 1 << 30
H100 = gpus.find("H100")
LLAMA = model.read(LLAMA_70B, [(64, 8, 128)], Quantization())
SURVEY = Survey(LLAMA, 131072, False, token_bytes=16384, experts=0, top_k=0)
quick = settings(derandomize=True, max_examples=50, deadline=None)


def built(split, weights, host=0, plugin=False):
    """A dense model of this many GiB, split evenly."""
    each, block = weights * GIB // split.gpus, (5 << 20) // split.gpus
    stage = Stage(each, host * GIB // split.gpus, block, dense=each, experts=0)
    group = CacheGroup(16, 1, 8192, block * split.pp, None)
    return Built(split, plugin, (stage,) * split.pp, (group,), utilization=1, kv_bytes=None)


@pytest.mark.parametrize(
    "count, experts, names",
    [
        (1, 8, "TP 1"),
        (3, 0, "TP 3, TP 2, PP 3"),
        (6, 0, "TP 6, TP 4, TP 2 x PP 3"),
        (13, 0, "TP 13, TP 8"),
        (32, 256, "TP 32, TP 8 x PP 4, TP 32 + EP, DP 32 + EP"),
        (128, 8, "TP 128, TP 64, TP 16 x PP 8"),
    ],
)
def test_the_candidates(count, experts, names):
    assert ", ".join(map(str, candidates(LLAMA, experts, count, per_node=8))) == names


@quick
@given(st.integers(1, 1024), st.integers(1, 16))
def test_every_candidate_keeps_to_the_gpus_and_the_nodes(count, per_node):
    for split in candidates(LLAMA, 256, count, per_node):
        each, extra = divmod(split.gpus, split.nodes(per_node))
        assert split.gpus <= count and each <= per_node and not extra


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


@pytest.mark.parametrize("weights, best", [(131, "TP 3"), (1, "TP 2")])
def test_stock_is_recommended_where_the_all_reduce_costs_more_than_a_gpu_saves(weights, best):
    rows = built(Split(3), weights, plugin=True), built(Split(2), weights)
    assert str(Comparison(replace(SURVEY, built=rows), H100, 1024, 1).best.built.split) == best


def test_a_layout_that_holds_the_batch_beats_a_faster_one():
    survey = replace(SURVEY, built=(built(Split(2), 131), built(Split(1, pp=3), 131)))
    assert [str(Comparison(survey, H100, 8192, n).best.built.split) for n in (1, 32)] == ["TP 2", "PP 3"]


def test_slower_links_make_decoding_slower():
    links = H100, H100.on_pcie(), replace(H100, per_node=1)
    nvlink, pcie, network = (decode.seconds(SURVEY, built(Split(4), 131), gpu, 1024, 8) for gpu in links)
    assert nvlink < pcie < network


def test_the_experts_that_a_step_reads():
    assert decode.experts_read(256, 8, tokens=1, ranks=1) == pytest.approx(8 / 256)
    assert 8 / 256 < decode.experts_read(256, 8, tokens=1, ranks=32) < 8 / 32
    assert decode.experts_read(256, 8, tokens=4096, ranks=32) == pytest.approx(1)


def test_the_diagram():
    assert list(diagram.draw(Heads(16, 8), 3)) == [
        " Rank                    Heads    Groups  Heads by layer",
        "    0  ######..........  0-5      0-2      6  6  4  6 ...",
        "    1  ......######....  6-11     3-5      6  4  6  6 ...",
        "    2  ............####  12-15    6-7      4  6  6  4 ...",
    ]
    many = list(diagram.draw(Heads(128, 128), 1024))
    assert len(many) == 13 and many[-1].split()[::2][:2] == ["1023", "zeros"] and max(map(len, many)) <= 80


@pytest.mark.parametrize("text", ["24", "24GB", " 24 GiB ", "24g", "24.0", "24576MiB", "24576 mb"])
def test_memory_as_people_write_it(text):
    assert common.mebibytes(text) == 24576


@pytest.mark.parametrize(
    "device, name, link",
    [
        ("NVIDIA A100-PCIE-40GB", "A100", "PCIe"),
        ("NVIDIA H200", "H200", "NVLink"),
        ("NVIDIA H20-3e", "H20", "NVLink"),
        ("NVIDIA GeForce RTX 3090 Ti", "RTX 3090", "PCIe"),
        ("NVIDIA RTX PRO 6000 Blackwell Server Edition", "RTX PRO 6000", "PCIe"),
    ],
)
def test_a_local_gpu_keeps_its_own_memory(monkeypatch, device, name, link):
    monkeypatch.setattr(machine, "local_gpus", lambda: [(device, 48 * GIB), (device, 40 * GIB)])
    gpu = machine.choose_gpu(None, None)
    assert (gpu.name, gpu.interconnect, gpu.memory) == (name, link, 40 * GIB)


def test_an_unknown_local_gpu(monkeypatch):
    monkeypatch.setattr(machine, "local_gpus", lambda: [("Tesla T4", 16 * GIB)])
    with pytest.raises(errors.Failure, match="Tesla T4 is unknown"):
        machine.choose_gpu(None, None)
