"""Each family's config. No sharded size is a multiple of 3 or 5."""

# ruff: noqa: C408

BASE = dict(
    vocab_size=443,
    hidden_size=256,
    num_hidden_layers=4,
    num_attention_heads=8,
    num_key_value_heads=4,
    intermediate_size=1024,
    max_position_embeddings=512,
    bos_token_id=1,
    eos_token_id=2,
    pad_token_id=0,
)
HEADS = dict(BASE, head_dim=32)
WINDOWS = dict(sliding_window=16, layer_types=["sliding_attention", "full_attention"])
GRANITE = dict(
    embedding_multiplier=2.0, logits_scaling=0.5, residual_multiplier=0.7, attention_multiplier=0.2
)
EXPERTS = dict(intermediate_size=512, num_local_experts=8, num_experts_per_tok=2)
QWEN_EXPERTS = dict(moe_intermediate_size=512, num_experts=8, num_experts_per_tok=2)
DEEPSEEK_EXPERTS = dict(
    moe_intermediate_size=512,
    n_routed_experts=8,
    n_shared_experts=1,
    num_experts_per_tok=2,
    first_k_dense_replace=1,
    n_group=2,
    topk_group=1,
    routed_scaling_factor=1.5,
)
MLA = dict(
    BASE,
    num_key_value_heads=8,
    q_lora_rank=128,
    kv_lora_rank=512,
    qk_nope_head_dim=128,
    qk_rope_head_dim=64,
    v_head_dim=128,
)
NOAUX = dict(scoring_func="sigmoid", topk_method="noaux_tc", norm_topk_prob=True)
DELTA_NET = dict(
    HEADS,
    head_dim=64,
    layer_types=["linear_attention", "full_attention"],
    linear_num_key_heads=4,
    linear_num_value_heads=8,
    linear_key_head_dim=32,
    linear_value_head_dim=32,
)
QWEN_SHARED = dict(QWEN_EXPERTS, shared_expert_intermediate_size=512)
MROPE = dict(rope_type="default", rope_theta=1e4, mrope_section=[4, 2, 2], mrope_interleaved=True)
QWEN3_5 = dict(DELTA_NET, rope_parameters=dict(MROPE, partial_rotary_factor=0.25))
GEMMA4 = dict(
    HEADS,
    **WINDOWS,
    model_type="gemma4_text",
    global_head_dim=64,
    num_global_key_value_heads=2,
    attention_k_eq_v=True,
    hidden_size_per_layer_input=0,
    vocab_size_per_layer_input=443,
)
SPARSE_MLA = dict(MLA | DEEPSEEK_EXPERTS | NOAUX, index_n_heads=32, num_nextn_predict_layers=0)

# A family is a `model_type` of transformers, unless its entry names another.
# `layer_types` is a pattern, repeated over however many layers there are.
FAMILIES = {
    "llama": HEADS,
    "mistral": dict(HEADS, sliding_window=16),
    "qwen2": BASE,
    "qwen3": HEADS,
    "gemma2": dict(HEADS, **WINDOWS, query_pre_attn_scalar=32),
    "gemma3": dict(HEADS, **WINDOWS, query_pre_attn_scalar=32, model_type="gemma3_text"),
    "phi3": dict(BASE, original_max_position_embeddings=512),
    "granite": dict(BASE, **GRANITE),
    # vLLM widens this window by one token, so only below it do vLLM and transformers agree.
    "cohere2": dict(BASE | WINDOWS, sliding_window=128, logit_scale=0.5),
    "olmo2": BASE,
    "olmo3": dict(BASE, **WINDOWS),
    "mixtral": dict(HEADS, **EXPERTS),
    "qwen2_moe": dict(BASE, **QWEN_EXPERTS, shared_expert_intermediate_size=1024),
    "qwen3_moe": dict(HEADS, **QWEN_EXPERTS, norm_topk_prob=True),
    "deepseek_v2": MLA | DEEPSEEK_EXPERTS | dict(q_lora_rank=None, n_shared_experts=2, n_group=1),
    "deepseek_v3": dict(MLA, **DEEPSEEK_EXPERTS, **NOAUX, num_nextn_predict_layers=0),
    "deepseek_v32": SPARSE_MLA,
    "glm_moe_dsa": dict(SPARSE_MLA, qk_nope_head_dim=192, v_head_dim=256, indexer_rope_interleave=True),
    "glm4_moe": dict(HEADS, **DEEPSEEK_EXPERTS, attention_bias=True, num_nextn_predict_layers=0),
    "granitemoe": BASE | GRANITE | EXPERTS,
    "gpt_oss": HEADS | WINDOWS | EXPERTS | dict(head_dim=64, max_position_embeddings=131072),
    "llama4": HEADS
    | EXPERTS
    | dict(
        model_type="llama4_text",
        num_experts_per_tok=1,
        intermediate_size_mlp=1024,
        interleave_moe_layer_step=2,
    ),
    "olmoe": dict(BASE, intermediate_size=512, num_experts=8, num_experts_per_tok=2),
    "minimax_m2": dict(HEADS, **EXPERTS, rotary_dim=16, scoring_func="sigmoid", use_routing_bias=True),
    "qwen3_next": DELTA_NET | QWEN_SHARED,
    "qwen3_5": dict(QWEN3_5, model_type="qwen3_5_text"),
    "qwen3_5_moe": dict(QWEN3_5, **QWEN_SHARED, model_type="qwen3_5_moe_text"),
    "nemotron_h": dict(
        HEADS,
        layer_types=[
            "linear_attention",
            "moe",
            "full_attention",
            "linear_attention",
            "mlp",
            "full_attention",
        ],
        num_hidden_layers=6,
        mamba_num_heads=16,
        mamba_head_dim=32,
        n_groups=4,
        ssm_state_size=16,
        chunk_size=16,
        n_routed_experts=8,
        moe_intermediate_size=512,
        moe_shared_expert_intermediate_size=1024,
    ),
    "granitemoehybrid": dict(
        BASE | GRANITE | EXPERTS,
        layer_types=["mamba", "attention"],
        position_embedding_type="nope",
        shared_intermediate_size=1024,
        mamba_n_heads=16,
        mamba_d_state=16,
        mamba_chunk_size=16,
    ),
    "falcon_h1": dict(
        HEADS,
        num_hidden_layers=3,
        mamba_d_ssm=256,
        mamba_n_heads=8,
        mamba_d_state=16,
        mamba_chunk_size=16,
        mamba_rms_norm=True,
        key_multiplier=0.8,
        mlp_multipliers=[0.5, 2.0],
        ssm_multipliers=[0.6, 1.3, 0.8, 1.7, 0.4],
    ),
    "lfm2": dict(
        BASE, layer_types=["conv", "conv", "full_attention"], conv_bias=True, conv_dim=256, block_dim=256
    ),
    "lfm2_moe": dict(
        BASE, **QWEN_EXPERTS, layer_types=["conv", "conv", "full_attention"], num_dense_layers=1
    ),
    "gemma3n": dict(
        HEADS,
        **WINDOWS,
        model_type="gemma3n_text",
        activation_sparsity_pattern=[0.95, 0.5, 0.0, 0.0],
        num_kv_shared_layers=2,
        vocab_size_per_layer_input=443,
        hidden_size_per_layer_input=16,
        laurel_rank=64,
    ),
    "gemma4": GEMMA4,
    "gemma4_moe": dict(
        GEMMA4, enable_moe_block=True, num_experts=8, top_k_experts=2, moe_intermediate_size=512
    ),
    "gemma4_shared_kv": dict(
        GEMMA4,
        num_hidden_layers=6,
        num_kv_shared_layers=2,
        attention_k_eq_v=False,
        use_double_wide_mlp=True,
        hidden_size_per_layer_input=16,
    ),
}
