"""Each format through the real engine, with vLLM's own parameters and loaders and dequantizing kernels."""

import pytest

from tests.checkpoints import FORMATS, files, quantized, tiny
from tests.sweeps.families import WIDE_HEADS
from vllm_tppad.nogpu import engine

SMALL = {"num_hidden_layers": 2}


@pytest.mark.slow_after_first
@pytest.mark.parametrize("format", sorted(set(FORMATS) - {"mxfp4"}))
def test_linears_and_experts(exact, format):
    exact(quantized(tiny("qwen2_moe", **WIDE_HEADS), format), 3, max_tokens=2)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "format", "tp", "sizes"),
    [
        pytest.param(
            "llama", "awq", 3, {"num_attention_heads": 28, "head_dim": 128, "hidden_size": 896}, id="like Yi"
        ),
        pytest.param("deepseek_v3", "fp8_block", 6, {}, id="like R1: heads in pairs, refined experts, zeros"),
        pytest.param("gpt_oss", "mxfp4", 3, {"intermediate_size": 576}, id="a short last tile"),
        pytest.param("phi3", "fp8_block", 3, {}, id="block scales fused on disk"),
        pytest.param("phi3", "gptq", 3, {}, id="packed words fused on disk"),
        pytest.param("qwen3_moe", "awq", 5, {"moe_intermediate_size": 384}, id="experts cut inside a group"),
        pytest.param(
            "qwen2_moe",
            "fp8_block",
            2,
            {"shared_expert_intermediate_size": 128},
            id="a one-block shared expert",
        ),
        pytest.param(
            "mixtral", "ct_mxfp4", 2, {"intermediate_size": 288}, id="an even split inside an MX block"
        ),
    ],
)
def test_cases(exact, family, format, tp, sizes):
    exact(quantized(tiny(family, **SMALL, **sizes), format), tp, max_tokens=2)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["fp8", "fp8_per_block"])
def test_quantizing_at_load_time(exact, method):
    exact(tiny("mixtral", **SMALL), 3, quantization=method, max_tokens=2)


@pytest.mark.slow
def test_kv_heads_that_share_a_block_where_stock_starts(cpu, exact):
    """Stock checks no block in a stacked layer, and gives each rank half of one scale's rows."""
    model = quantized(tiny("qwen3", **SMALL, head_dim=64, num_key_value_heads=2), "fp8_block")
    exact(model, 2, max_tokens=2)
    with pytest.raises(RuntimeError, match="exceeds dimension size"):
        engine.run(cpu, model, 2, env={"VLLM_TPPAD": "0"})


@pytest.mark.parametrize("tp", [2, 3])
def test_a_deleted_quantization_config_is_named(cpu, tp):
    folder = quantized(tiny("deepseek_v3", **SMALL), "fp8_block")
    config, tensors = files.read(folder)
    del config["quantization_config"]
    with pytest.raises(ValueError, match=r"weight_scale_inv.*Restore `quantization_config`"):
        engine.run(cpu, files.derive(folder, "stripped", config, tensors), tp)
