"""Well-known models at full size, as configs that state only what differs from transformers' defaults."""

# ruff: noqa: C408

from tests.checkpoints import deepseek_v4, files

BLOCK_FP8 = dict(quant_method="fp8", activation_scheme="dynamic", weight_block_size=[128, 128])
AWQ = dict(quant_method="awq", bits=4, group_size=128, zero_point=True, version="gemm")


def sizes(architecture, model_type, layers, hidden, heads, kv_heads, mlp, vocabulary, **others):
    return dict(
        architectures=[architecture],
        model_type=model_type,
        dtype="bfloat16",
        num_hidden_layers=layers,
        hidden_size=hidden,
        num_attention_heads=heads,
        num_key_value_heads=kv_heads,
        intermediate_size=mlp,
        vocab_size=vocabulary,
        max_position_embeddings=8192,
        **others,
    )


LLAMA_70B = sizes("LlamaForCausalLM", "llama", 80, 8192, 64, 8, 28672, 128256)
YI_34B_AWQ = sizes("LlamaForCausalLM", "llama", 60, 7168, 56, 8, 20480, 64000, quantization_config=AWQ)
R1 = sizes("DeepseekV3ForCausalLM", "deepseek_v3", 61, 7168, 128, 128, 18432, 129280) | dict(
    n_routed_experts=256, topk_method="noaux_tc", scoring_func="sigmoid", quantization_config=BLOCK_FP8
)
QWEN3_30B_AWQ = sizes("Qwen3MoeForCausalLM", "qwen3_moe", 48, 2048, 32, 4, 6144, 151936) | dict(
    head_dim=128, num_experts=128, moe_intermediate_size=768, quantization_config=AWQ
)
V4_PRO_ATTENTION = deepseek_v4.FAMILIES["deepseek_v4"] | dict(  # four layers at Pro's widths
    hidden_size=7168, num_attention_heads=128, o_groups=16, o_lora_rank=1024, moe_intermediate_size=3072
)


def saved(config):
    return files.write(files.new_folder("sizes"), config, {})
