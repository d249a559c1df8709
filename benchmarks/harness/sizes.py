"""The sizes of some well-known language models, as configs that vLLM can build without weights."""

from vllm_tppad.tools.bench.configs import LLAMA_70B, decoder

# Keys that are left out take transformers' defaults, such as the pattern of sliding, full and linear layers.
_GEMMA_4 = {
    "sliding_window": 1024,
    "global_head_dim": 512,
    "attention_k_eq_v": True,
    "hidden_size_per_layer_input": 0,
}
MODELS = {
    "Llama-3.1-8B": decoder("llama", "Llama", 32, 4096, (32, 8, 128), 14336, 128256),
    "Llama-3.1-70B": LLAMA_70B,
    "Llama-3.1-405B": decoder("llama", "Llama", 126, 16384, (128, 8, 128), 53248, 128256),
    "Gemma-3-27B": decoder("gemma3_text", "Gemma3", 62, 5376, (32, 16, 128), 21504, 262208)
    | {"sliding_window": 1024},
    "gpt-oss-120b": decoder("gpt_oss", "GptOss", 36, 2880, (64, 8, 64), 2880, 201088)
    | {"sliding_window": 128, "num_local_experts": 128, "num_experts_per_tok": 4},
    "Qwen3.5-27B": decoder("qwen3_5_text", "Qwen3_5", 64, 5120, (24, 4, 256), 17408, 248320)
    | {"linear_num_key_heads": 16, "linear_num_value_heads": 48, "mamba_ssm_dtype": "float32"},
    "Qwen3-235B-A22B": decoder("qwen3_moe", "Qwen3Moe", 94, 4096, (64, 4, 128), 12288, 151936)
    | {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 1536},
    "Gemma-4-31B": decoder("gemma4_text", "Gemma4", 60, 5376, (32, 16, 256), 21504, 262144)
    | _GEMMA_4
    | {"num_global_key_value_heads": 4},
    "Gemma-4-26B-A4B": decoder("gemma4_text", "Gemma4", 30, 2816, (16, 8, 256), 2112, 262144)
    | _GEMMA_4
    | {"num_global_key_value_heads": 2, "enable_moe_block": True}
    | {"num_experts": 128, "top_k_experts": 8, "moe_intermediate_size": 704},
    "Nemotron-3-Nano": decoder("nemotron_h", "NemotronH", 52, 2688, (32, 2, 128), 1856, 131072)
    | {"hybrid_override_pattern": "MEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEMEM*EMEMEMEME"}
    | {"mamba_num_heads": 64, "mamba_head_dim": 64, "n_groups": 8, "mamba_ssm_cache_dtype": "float32"}
    | {"n_routed_experts": 128, "num_experts_per_tok": 6, "moe_intermediate_size": 1856}
    | {"moe_shared_expert_intermediate_size": 3712},
}

_BLOCK_FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
_MODELOPT = {"quant_method": "modelopt", "kv_cache_quant_algo": "FP8", "ignore": ["lm_head"]}
_INT4_EXPERTS = {
    "quant_method": "compressed-tensors",
    "format": "pack-quantized",
    "config_groups": {
        "experts": {
            "targets": ["Linear"],
            "weights": {"type": "int", "num_bits": 4, "strategy": "group", "group_size": 32},
        }
    },
    "ignore": ["lm_head", "re:.*self_attn", "re:.*shared_experts", r"re:.*mlp\.(gate|up|gate_up|down)_proj"],
}
_QWEN3_32B = decoder("qwen3", "Qwen3", 64, 5120, (64, 8, 128), 25600, 151936)
_ROUTING = {"topk_method": "noaux_tc", "scoring_func": "sigmoid"}
_R1 = decoder("deepseek_v3", "DeepseekV3", 61, 7168, (128, 128, 64), 18432, 129280) | _ROUTING
_KIMI_K2 = decoder("deepseek_v3", "DeepseekV3", 61, 7168, (64, 64, 64), 18432, 163840) | _ROUTING

# With the formats that they are served in.
CHECKPOINTS = {
    "Llama-70B BF16": MODELS["Llama-3.1-70B"],
    "Llama-70B FP8": MODELS["Llama-3.1-70B"] | {"quantization_config": _MODELOPT | {"quant_algo": "FP8"}},
    "Llama-70B NVFP4": MODELS["Llama-3.1-70B"]
    | {"quantization_config": _MODELOPT | {"quant_algo": "NVFP4", "group_size": 16}},
    "Qwen3-32B BF16": _QWEN3_32B,
    "Qwen3-32B FP8": _QWEN3_32B | {"quantization_config": _BLOCK_FP8},
    "gpt-oss-120b MXFP4": MODELS["gpt-oss-120b"] | {"quantization_config": {"quant_method": "mxfp4"}},
    "MiniMax-M2.5 FP8": decoder("minimax_m2", "MiniMaxM2", 62, 3072, (48, 8, 128), 1536, 200064)
    | {"scoring_func": "sigmoid", "rotary_dim": 64, "quantization_config": _BLOCK_FP8},
    "Kimi-K2.5 INT4": _KIMI_K2
    | {"n_routed_experts": 384, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 1}
    | {"quantization_config": _INT4_EXPERTS},
    "DeepSeek-R1 FP8": _R1 | {"quantization_config": _BLOCK_FP8},
}
