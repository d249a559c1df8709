"""The tiny checkpoints and the CPU ranks' stand-ins, against transformers and vLLM's loaders."""

import pytest
import torch

from tests.checkpoints import dequantized, files, quantized, tiny, with_mtp
from tests.checkpoints.quantize import PROJECTION
from vllm_tppad.nogpu import engine
from vllm_tppad.nogpu.dry.build import configure


def distance_from_transformers(result, folder):
    """The largest difference in log-probability, over the tokens that the engine read and wrote."""
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager").requires_grad_(False)
    expected = []
    for prompt, completion in zip(result.prompt_tokens, result.tokens, strict=True):
        tokens = torch.tensor(prompt + completion)
        logprobs = model(tokens[None], use_cache=False).logits[0, :-1].log_softmax(-1)
        expected.append(logprobs.gather(1, tokens[1:, None])[:, 0].tolist())
    return max(engine.gaps(expected, list(map(list.__add__, result.prompt_logprobs, result.logprobs))))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "format", "tp", "sizes"),
    [
        ("deepseek_v3", "fp8_block", 1, {}),  # the last block of its latent projection is partial
        ("qwen2_moe", "awq", 1, {}),
        ("qwen3_moe", "awq", 2, {"moe_intermediate_size": 384}),  # vLLM halves the experts' groups
        ("qwen2_moe", "gptq", 1, {}),
        ("qwen2_moe", "ct_w4a16_asym", 1, {}),
        ("llama4", "ct_fp8_channel", 1, {}),
        ("mixtral", "modelopt_nvfp4", 1, {}),
        ("gpt_oss", "mxfp4", 1, {}),
    ],
)
def test_a_quantized_model_equals_its_dequantized_copy(cpu, family, format, tp, sizes):
    model = tiny(family, num_hidden_layers=2, **sizes)
    result = engine.run(cpu, quantized(model, format), tp, max_tokens=2)
    assert distance_from_transformers(result, dequantized(model, format)) < 1e-4
    assert distance_from_transformers(result, model) > 1e-2


@pytest.mark.slow
def test_quantizing_at_load_time_rounds_to_fp8(cpu):
    model = tiny("mixtral", num_hidden_layers=2)
    config, clipped = files.read(model)
    rounded = dict(clipped)
    for name in filter(PROJECTION.fullmatch, clipped):
        clipped[name].clamp_(-448 / 4096, 448 / 4096)  # so the scale is 1/4096 however vLLM fuses them
        rounded[name] = (clipped[name] * 4096).to(torch.float8_e4m3fn).float() / 4096
    result = engine.run(cpu, files.derive(model, "clipped", config, clipped), quantization="fp8")
    assert distance_from_transformers(result, files.derive(model, "rounded", config, rounded)) < 1e-4


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen3_5", "granitemoehybrid"])
def test_a_recurrent_state_carries_over_chunks_and_steps(cpu, family):
    result = engine.run(cpu, tiny(family), max_num_batched_tokens=20, enable_prefix_caching=False)
    assert distance_from_transformers(result, tiny(family)) < 1e-4


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen3_next", "nemotron_h"])
def test_a_recurrent_state_follows_accepted_and_rejected_drafts(cpu, family):
    by_chance = {"rejection_sample_method": "synthetic", "synthetic_acceptance_rates": [0.8, 0.5]}
    speculation = {"method": "mtp", "num_speculative_tokens": 2, **by_chance}
    result = engine.run(cpu, with_mtp(tiny(family)), speculative_config=speculation)
    assert distance_from_transformers(result, tiny(family)) < 1e-4


@pytest.mark.slow
@pytest.mark.parametrize("family", ["deepseek_v41", "kimi_k3_vl"])
def test_a_checkpoint_written_by_hand_fills_every_parameter(dry, family):
    def unfilled(folder):
        from vllm_tppad.nogpu.dry.worker import built

        with built(configure(folder), device="cpu") as worker:
            model = worker.get_model()
            raw = {name: p.data.view(-1).view(torch.uint8) for name, p in model.named_parameters()}
            for data in raw.values():
                data.fill_(255)
            model.load_weights(files.read(folder)[1].items())
            return [name for name, data in raw.items() if (data == 255).float().mean() > 0.2]

    assert dry.run(unfilled, 1, tiny(family)) == [[]]
