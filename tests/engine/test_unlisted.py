"""Families that no table names are laid out from their own layers, or refused. So are encoders."""

import pytest

from tests.checkpoints import files, tiny
from tests.checkpoints.unlisted import GQA, UNLISTED, saved
from tests.sweeps.families import ENCODERS, pooled
from vllm_tppad.errors import Refused
from vllm_tppad.nogpu import engine


@pytest.mark.slow_after_first
@pytest.mark.parametrize("model_type", UNLISTED)
def test_laid_out(exact, model_type):
    exact(saved(model_type, **UNLISTED[model_type]), 3)


@pytest.mark.slow
@pytest.mark.parametrize("platform", ["cpu", "sim-h100"])
def test_real_gpt2(exact, platform):
    whole, _ = exact("openai-community/gpt2", 5, platform, prompts=["One, two, three,"], max_tokens=3)
    assert whole.texts[0].startswith(" four")


@pytest.mark.parametrize(
    ("model_type", "sizes", "cause"),
    [
        ("falcon", {"alibi": True}, "works out for itself which heads"),
        ("stablelm", GQA, "reshapes by the whole model's head count"),
        ("lfm2", GQA | {"conv_dim": 256, "layer_types": ["conv", "full_attention"]}, r"conv"),
        ("biogpt", {"intermediate_size": 512}, "does not split the projections of .*self_attn"),
    ],
)
def test_refused(cpu, model_type, sizes, cause):
    with pytest.raises(Refused, match=f"{cause}.*--tensor-parallel-size 2 and --tensor-parallel-size 4"):
        engine.run(cpu, saved(model_type, **sizes), 3)


FALCON_H1 = GQA | {"head_dim": 32, "mamba_d_state": 16, "mamba_n_groups": 1, "mlp_multipliers": [0.5, 2.0]}


@pytest.mark.parametrize(
    ("mixer", "cause"),
    [
        ({"mamba_d_ssm": 256, "mamba_n_heads": 8}, "FalconH1SSMDecoderLayer cuts its tensors"),
        ({"mamba_d_ssm": 192, "mamba_n_heads": 6}, r"FalconH1MLP\) treats each column alone.*tp_size"),
    ],
    ids=["its mixer", "its MLP"],
)
def test_falcon_h1_finds_its_multipliers_by_equal_shards(cpu, mixer, cause):
    with pytest.raises(Refused, match=cause):
        engine.run(cpu, saved("falcon_h1", **FALCON_H1, **mixer), 3)


def test_an_unknown_activation_is_not_split_around(cpu):
    def centre_the_columns():
        from vllm.model_executor.models import qwen3

        class Centred(qwen3.SiluAndMul):
            def forward(self, x):
                return super().forward(x - x.mean(-1, keepdim=True))

        qwen3.SiluAndMul = Centred

    with pytest.raises(Refused, match=r"layers\.0\.mlp \(Qwen3MLP\) treats each column alone.*Centred"):
        engine.run(cpu, tiny("qwen3"), 3, prepare=centre_the_columns)


@pytest.mark.slow
def test_a_reranker_whose_head_is_built_while_it_loads(cpu):
    """It scores by the logits of two words, so vLLM makes a language-model head and takes two rows."""
    from transformers import AutoTokenizer

    folder = tiny("qwen3", vocab_size=50257, num_hidden_layers=2)
    folder = files.derive(folder, "reranker", *files.read(folder))
    AutoTokenizer.from_pretrained("openai-community/gpt2").save_pretrained(folder)
    overrides = {
        "architectures": ["Qwen3ForSequenceClassification"],
        "classifier_from_token": ["no", "yes"],
        "is_original_qwen3_reranker": True,
    }

    def scores(tp):
        llm = engine.start(folder, tensor_parallel_size=tp, runner="pooling", hf_overrides=overrides)
        return [each.outputs.score for each in llm.score("Where?", ["In Paris.", "A heron."], use_tqdm=False)]

    (whole,), (split,) = cpu.run(scores, 1, 1), cpu.run(scores, 1, 5)
    assert whole[0] != whole[1] and split == pytest.approx(whole, abs=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("model", ENCODERS)
def test_embedding_and_reranking(cpu, model):
    found, allowed = pooled(cpu, model, 5)
    assert found < allowed
