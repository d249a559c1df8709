"""The large families, at sizes that Triton's interpreter gets through.

Each prompt is longer than the window, and has more keys than the indexer keeps and than its candidates hold.
"""

from tests.checkpoints import tiny

BY_CHANCE = {"rejection_sample_method": "synthetic"}  # so that a wrong draft shows in the tokens
MTP = BY_CHANCE | {"method": "mtp", "num_speculative_tokens": 1, "synthetic_acceptance_rates": [0.9]}
DSPARK = BY_CHANCE | {
    "method": "dspark",
    "num_speculative_tokens": 5,
    "synthetic_acceptance_rates": [0.9, 0.8, 0.7, 0.6, 0.5],
}

_V32 = {"num_hidden_layers": 2, "index_n_heads": 4, "index_topk": 128}  # vLLM takes multiples of 128
_V4 = {"o_groups": 4, "sliding_window": 16, "index_n_heads": 4, "index_topk": 4, "n_routed_experts": 4}
SIZES = {
    "deepseek_v32": _V32,
    "glm_moe_dsa": _V32 | {"indexer_types": ["full", "shared"]},
    "deepseek_v4": _V4
    | {"num_hidden_layers": 3, "num_attention_heads": 8, "compress_ratios": [0, 4, 128, 0]},
    # On three ranks a layer has 8 heads, which Hopper's kernels take as they are, or 4, which are padded.
    "deepseek_v41": _V4
    | {
        "hidden_size": 512,  # the least that the TileLang kernels take
        "num_hidden_layers": 4,
        "compress_ratios": [0, 2, 1, 1, 0, 0],
        "kv_source_layer_ids": [1, 2],
        "index_source_layer_ids": [1, 2, 3],
        "candidate_source_layer_id": 2,
        "candidate_topk_blocks": 2,
        "dspark_target_layer_ids": [2, 3],
    },
    "kimi_k3": {"linear_attn_config": {"num_heads": 4}},
}
_OPTIONS = {
    "deepseek_v32": (140, {"block_size": 64}),
    "glm_moe_dsa": (140, {"block_size": 64}),
    "deepseek_v4": (22, {"block_size": 256}),
    "deepseek_v41": (20, {"block_size": None, "language_model_only": True}),
    "kimi_k3": (12, {}),
}


def small(family, **sizes):
    return tiny(family, **SIZES[family] | sizes)


def options(family, *lengths, **others):
    """For the engine, with a prompt of each length."""
    usual, own = _OPTIONS[family]
    prompts = [[(7 * i + length) % 401 + 3 for i in range(length)] for length in lengths or [usual]]
    return own | {"prompts": prompts, "max_tokens": 3} | others
