"""Families that no table names are laid out from their own layers, or refused. So are encoders."""

import pytest
import torch

from tests.checkpoints import files
from vllm_tppad.errors import Refused
from vllm_tppad.nogpu import engine

SIZES = {
    "vocab_size": 443,
    "hidden_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 8,
    "pad_token_id": 0,
}
GQA = {"num_key_value_heads": 4, "intermediate_size": 512}


def saved(model_type, **sizes):
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **SIZES, **sizes))
    for parameter in model.parameters():
        parameter.data += 0.05 * torch.randn_like(parameter)
    model.save_pretrained(folder := files.new_folder(model_type))
    return folder


@pytest.mark.parametrize(
    ("model_type", "sizes"),
    [
        ("bloom", {}),  # ALiBi; the only one here with a table entry
        ("gpt2", {"activation_function": "gelu"}),
        ("opt", {"ffn_dim": 512}),
        ("phi", {"intermediate_size": 512}),
        ("starcoder2", GQA),
        ("smollm3", GQA),
        ("glm4", GQA | {"head_dim": 32}),
        ("exaone4", GQA),
    ],
)
def test_laid_out(exact, model_type, sizes):
    exact(saved(model_type, **sizes), 3)


@pytest.mark.parametrize(
    ("model_type", "sizes", "cause"),
    [
        ("falcon", {"alibi": True}, "works out for itself which heads"),
        ("stablelm", GQA, "reshapes by the whole model's head count"),
        ("lfm2", GQA | {"conv_dim": 256, "layer_types": ["conv", "full_attention"]}, r"conv"),
    ],
)
def test_refused(cpu, model_type, sizes, cause):
    with pytest.raises(Refused, match=f"{cause}.*--tensor-parallel-size 2 and --tensor-parallel-size 4"):
        engine.run(cpu, saved(model_type, **sizes), 3)


@pytest.mark.parametrize(
    ("model", "tp"),
    [("sentence-transformers/all-MiniLM-L6-v2", 5), ("cross-encoder/ms-marco-MiniLM-L6-v2", 5)],
)
def test_embedding_and_reranking(cpu, model, tp):
    def numbers(tp):
        llm = engine.start(model, tensor_parallel_size=tp, runner="pooling", kv_cache_memory_bytes=None)
        texts = ["Paris is the capital of France.", "A heron stands in the river."]
        if "cross-encoder" in model:
            return [each.outputs.score for each in llm.score("Where is Paris?", texts, use_tqdm=False)]
        return [x for each in llm.embed(texts, use_tqdm=False) for x in each.outputs.embedding]

    (whole,), (split,) = cpu.run(numbers, 1, 1), cpu.run(numbers, 1, tp)
    assert split == pytest.approx(whole, abs=1e-4)
