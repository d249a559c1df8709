"""Models with recurrent layers, layers of several shapes or a vision tower, against one rank."""

import pytest

from tests.checkpoints import image_prompt, tiny
from tests.sweeps.families import SMOL_VLM, TOWERS, red_square

HYBRIDS = ["qwen3_next", "nemotron_h", "falcon_h1", "lfm2", "gemma4_shared_kv", "step3p5"]
HYBRIDS += ["qwen3_5", "qwen3_5_moe", "granitemoehybrid", "gemma4", "gemma4_moe", "lfm2_moe"]


@pytest.mark.slow_after_first
@pytest.mark.parametrize("family", HYBRIDS)
@pytest.mark.exhaustive_after(6)
def test_three_ranks_equal_one(exact, family):
    exact(tiny(family), 3)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "tp", "sizes"),
    [
        ("qwen3_next", 4, {"linear_num_key_heads": 2}),  # whose groups cannot be repeated
        ("qwen3_5", 3, {"linear_num_key_heads": 2}),
        ("nemotron_h", 3, {"n_groups": 2}),
    ],
)
def test_more_ranks_than_groups(exact, family, tp, sizes):
    exact(tiny(family, **sizes), tp)


@pytest.mark.slow_after_first
@pytest.mark.parametrize("family", TOWERS)
@pytest.mark.exhaustive_after(2)
def test_an_image(exact, family):
    exact(tiny(family), 3, prompts=[image_prompt(family)], trust_remote_code=family == "internvl")


@pytest.mark.slow
def test_a_data_parallel_tower_is_left_whole(exact):
    exact(tiny("qwen3_vl"), 3, prompts=[image_prompt("qwen3_vl")], mm_encoder_tp_mode="data")


@pytest.mark.slow
@pytest.mark.parametrize("tp", [2, 5])
@pytest.mark.exhaustive_after(1)
def test_real_weights_describe_an_image(exact, tp):
    whole, _ = exact(SMOL_VLM, tp, max_tokens=6, **red_square())
    assert "red" in whole.texts[0].lower()
