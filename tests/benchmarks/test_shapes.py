"""The arithmetic behind the alternatives."""

import layer
from harness import sizes
from hypothesis import given, settings
from hypothesis import strategies as st

from vllm_tppad.layout import model
from vllm_tppad.layout.layout import Layout
from vllm_tppad.layout.quantization import Quantization
from vllm_tppad.tools.bench import configs
from vllm_tppad.tools.bench.one_layer import shapes
from vllm_tppad.tools.bench.one_layer.layer import UNITS
from vllm_tppad.tools.bench.zero_padded import padding

LLAMA_70B = sizes.MODELS["Llama-3.1-70B"]


@settings(derandomize=True, deadline=None)
@given(*(st.integers(1, most) for most in (16, 9, 4000, 5000, 32)))
def test_stock_splits_a_padded_model_and_an_even_one_is_not_padded(kv, group, eighths, vocabulary, tp):
    def uneven(config):
        heads = config["num_attention_heads"], config["num_key_value_heads"], 64
        return Layout(model.read(config, [heads], Quantization()), tp).uneven()

    config = configs.decoder("llama", "Llama", 2, 256, (kv * group, kv, 64), 8 * eighths, vocabulary)
    padded = padding.padded_sizes(config, tp)
    assert not uneven(config | padded)
    assert bool(padded) == bool(uneven(config))
    assert all(size >= config[key] for key, size in padded.items())


def test_slowest_ranks_of_llama_70b_on_six():
    assert shapes.of_layouts(LLAMA_70B, 6) == {
        "tppad": shapes.Shape(16, 2, 4864, tp=6),
        "zero-padded": shapes.Shape(16, 2, 4864, tp=6),
        "stock-tp": shapes.Shape(16, 2, 7168, tp=4),
        "stock-pp": shapes.Shape(32, 4, 14336, tp=2, pp=3),
    }


def test_the_layer_runs_at_every_shape(capsys):
    layer.main(["--device", "cpu", "--shrink", "512", "--gpus", "5"])
    lines = [line.split()[0] for line in capsys.readouterr().out.splitlines() if "columns" in line]
    assert lines == ["tppad", "zero-padded", "stock-tp", "stock-pp", *["unit"] * len(UNITS)]
