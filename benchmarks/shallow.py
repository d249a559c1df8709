"""A model cut to the first layers that between them are of every kind."""

import json
from pathlib import Path
from typing import Any

from vllm_tppad.tools.models import link

# The first layer of another kind comes after this many.
_PERIODS = (
    "first_k_dense_replace",
    "full_attention_interval",
    "sliding_window_pattern",
    "interleave_moe_layer_step",
    "index_topk_freq",
)
_DEFAULT_PERIODS = {"gemma3_text": 5, "llama4_text": 3}
# These name layers by their numbers, so depth changes what is built.
_NUMBERED = (
    "engram_layer_ids",
    "linear_attn_config",
    "num_kv_shared_layers",
    "moe_layers_enum",
    "sparse_attention_config",
)


def cut(config: dict[str, Any]) -> dict[str, Any]:
    for part in ("text_config", "llm_config", "thinker_config"):
        if isinstance(config.get(part), dict):
            return config | {part: cut(config[part])}
    total = config.get("num_hidden_layers")
    if not total or any(config.get(key) for key in _NUMBERED):
        return config
    by_layer = {
        key: value
        for key, value in config.items()
        if (isinstance(value, list) or (key.endswith("pattern") and isinstance(value, str)))
        and total <= len(value) <= total + 3  # with a draft's layers
    }
    kinds = list(zip(*by_layer.values(), strict=False))[:total]
    periods = [config[key] for key in _PERIODS if isinstance(config.get(key), int)]
    last = max(1, _DEFAULT_PERIODS.get(config.get("model_type"), 0), *periods, *map(kinds.index, kinds))
    layers = min(total, last + 1)
    return (
        config
        | {key: value[:layers] + value[total:] for key, value in by_layer.items()}
        | {"num_hidden_layers": layers}
    )


def shallow_copy(model: Path, parent: Path) -> Path:
    folder = parent / model.name
    folder.mkdir(exist_ok=True)
    link(model, folder, cut(json.loads((model / "config.json").read_bytes())))
    return folder
