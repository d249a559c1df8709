"""Every slot is loaded with the right expert, by each of vLLM's ways of loading experts."""

import pytest

from tests.checkpoints import quantized, tiny
from tests.wide_ep import on_ranks

EXPERTS, RANKS, EACH = 5, 4, 2  # rank 2 holds a real expert and a spare, rank 3 only spares
SMALL = {"num_hidden_layers": 2, "intermediate_size": 256}
MODELS = {
    "deepseek_v3": {"n_routed_experts": EXPERTS, "n_group": 1},
    "qwen3_moe": {"num_experts": EXPERTS},
    "mixtral": {"num_local_experts": EXPERTS},
    "granitemoe": {"num_local_experts": EXPERTS},
    "gpt_oss": {"num_local_experts": EXPERTS},
    "llama4": {"num_local_experts": EXPERTS},
}
FILTER = {"enable_ep_weight_filter": True}
CASES = {
    **{family: (family, None, {}) for family in MODELS},
    "deepseek_v3-fp8-filter": ("deepseek_v3", "fp8_block", FILTER),
    "qwen3_moe-static-fp8-filter": ("qwen3_moe", "fp8_tensor", FILTER),
    "deepseek_v3-nvfp4": ("deepseek_v3", "modelopt_nvfp4", {}),
    "qwen3_moe-quantized-on-load": ("qwen3_moe", None, {"quantization": "fp8"}),
    "gpt_oss-mxfp4": ("gpt_oss", "mxfp4", {}),
}


def checkpoint(family, format):
    folder = tiny(family, **SMALL, **MODELS[family])
    return quantized(folder, format) if format else folder


@pytest.fixture(scope="module")
def slots(cpu):
    """By case: what one rank loads, and what each of four ranks on DeepEP loads."""
    cases = [(checkpoint(family, format), options) for family, format, options in CASES.values()]
    (whole,) = cpu.run(on_ranks.loaded_slots, 1, cases)
    split = cpu.run(
        on_ranks.loaded_slots, RANKS, cases, env={"VLLM_ALL2ALL_BACKEND": "deepep_high_throughput"}
    )
    return dict(zip(CASES, zip(whole, zip(*split, strict=True), strict=True), strict=True))


@pytest.mark.parametrize("case", CASES)
def test_real_experts_come_first_and_spares_copy_them(slots, case):
    whole, ranks = slots[case]
    assert whole
    for name, experts in whole.items():
        assert len(experts) == EXPERTS
        expected = (2 * experts)[: RANKS * EACH]
        if "nvfp4" in case and "input_scale" in name:  # every rank holds all of these
            assert [rank[name] for rank in ranks] == [expected] * RANKS
        else:
            assert [slot for rank in ranks for slot in rank[name]] == expected, name


def test_allgather_keeps_its_uneven_split(cpu, slots):
    cases = ["deepseek_v3", "gpt_oss", "gpt_oss-mxfp4"]
    ranks = cpu.run(on_ranks.loaded_slots, 2, [(checkpoint(*CASES[case][:2]), {}) for case in cases])
    for case, first, second in zip(cases, *ranks, strict=True):
        for name, experts in slots[case][0].items():
            assert (first[name], second[name]) == (experts[:3], experts[3:]), (case, name)
