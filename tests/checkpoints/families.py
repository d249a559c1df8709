"""Each family's config. No sharded size is a multiple of 3 or 5."""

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
    "cohere2": dict(BASE, **WINDOWS, logit_scale=0.5),
    "olmo2": BASE,
    "olmo3": dict(BASE, **WINDOWS),
    "mixtral": dict(HEADS, **EXPERTS),
    "qwen2_moe": dict(BASE, **QWEN_EXPERTS, shared_expert_intermediate_size=1024),
    "qwen3_moe": dict(HEADS, **QWEN_EXPERTS, norm_topk_prob=True),
    "deepseek_v2": MLA | DEEPSEEK_EXPERTS | dict(q_lora_rank=None, n_shared_experts=2, n_group=1),
    "deepseek_v3": dict(MLA, **DEEPSEEK_EXPERTS, **NOAUX, num_nextn_predict_layers=0),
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
}
