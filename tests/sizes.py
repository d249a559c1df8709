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
QWEN3_5_27B = sizes("Qwen3_5ForCausalLM", "qwen3_5_text", 64, 5120, 24, 4, 17408, 248320) | dict(
    head_dim=256, linear_num_key_heads=16, linear_num_value_heads=48, mamba_ssm_dtype="float32"
)
R1 = sizes("DeepseekV3ForCausalLM", "deepseek_v3", 61, 7168, 128, 128, 18432, 129280) | dict(
    n_routed_experts=256, topk_method="noaux_tc", scoring_func="sigmoid", quantization_config=BLOCK_FP8
)
QWEN3_30B_AWQ = sizes("Qwen3MoeForCausalLM", "qwen3_moe", 48, 2048, 32, 4, 6144, 151936) | dict(
    head_dim=128, num_experts=128, moe_intermediate_size=768, quantization_config=AWQ
)
NVFP4 = dict(quant_method="modelopt", quant_algo="NVFP4", group_size=16, ignore=["lm_head", "*mlp.gate"])
GLM_5 = sizes("GlmMoeDsaForCausalLM", "glm_moe_dsa", 4, 6144, 64, 64, 12288, 154880) | dict(
    n_routed_experts=16
)
MIMO_V2 = sizes("MiMoV2ForCausalLM", "mimo_v2_flash", 2, 256, 64, 4, 1024, 1024) | dict(  # its real heads
    head_dim=192,
    v_head_dim=128,
    partial_rotary_factor=0.334,
    sliding_window=128,
    sliding_window_size=128,
    swa_num_attention_heads=64,
    swa_num_key_value_heads=8,
    swa_head_dim=192,
    swa_v_head_dim=128,
    hybrid_layer_pattern=[0, 1],
    moe_layer_freq=[0, 0],
    hidden_act="silu",
    layernorm_epsilon=1e-5,
    attention_bias=False,
    add_swa_attention_sink_bias=True,
    attention_projection_layout="fused_qkv",
    quantization_config=BLOCK_FP8,
)
GLM_AIR = sizes("Glm4MoeForCausalLM", "glm4_moe", 46, 4096, 96, 8, 10944, 151552) | dict(
    head_dim=128, n_routed_experts=128, moe_intermediate_size=1408, first_k_dense_replace=1
)
QWEN3_NEXT = sizes("Qwen3NextForCausalLM", "qwen3_next", 48, 2048, 16, 2, 5120, 151936) | dict(
    head_dim=256, num_experts=512, moe_intermediate_size=512, shared_expert_intermediate_size=512
)
V4_PRO_ATTENTION = deepseek_v4.FAMILIES["deepseek_v4"] | dict(  # four layers at Pro's widths
    hidden_size=7168, num_attention_heads=128, o_groups=16, o_lora_rank=1024, moe_intermediate_size=3072
)
V41_FLASH = deepseek_v4.FAMILIES["deepseek_v41"] | dict(
    vocab_size=129280,
    hidden_size=5120,
    num_hidden_layers=40,
    num_attention_heads=64,
    q_lora_rank=1280,
    o_lora_rank=1024,
    moe_intermediate_size=2304,
    n_routed_experts=384,
    num_experts_per_tok=6,
    compress_ratios=[0] * 2 + [2] * 18 + [1] * 20 + [0] * 3,
    kv_source_layer_ids=[2, 8, 14, 20],
    index_source_layer_ids=[2, 8, 14, *range(20, 40, 4)],
    candidate_source_layer_id=20,
    engram_layer_ids=[1, 14],
    engram_num_embeddings=[384006168, 384016682],
    engram_vocab_size=16000000,
    engram_head_dim=256,
    num_nextn_predict_layers=3,
    dspark_target_layer_ids=[37, 38, 39],
    dspark_markov_rank=256,
    dspark_n_routed_experts=128,
    dspark_num_experts_per_tok=3,
)


def saved(config):
    if config["model_type"] == "deepseek_v41":
        outside = {key: config[key] for key in deepseek_v4.OUTSIDE_TEXT_CONFIG}
        inside = {key: value for key, value in config.items() if key not in outside}
        config = outside | {"text_config": inside | {"model_type": "deepseek_v41_text"}}
    return files.write(files.new_folder("sizes"), config, {})
