"""The sizes of some well-known language models, as configs that vLLM can build without weights."""

import json
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

Config = dict[str, Any]


def decoder(
    model_type: str,
    name: str,
    layers: int,
    hidden: int,
    heads: tuple[int, int, int],
    mlp: int,
    vocabulary: int,
) -> Config:
    """`heads` are the query heads, the KV heads and a head's size."""
    return {
        "model_type": model_type,
        "architectures": [f"{name}ForCausalLM"],
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        **dict(zip(("num_attention_heads", "num_key_value_heads", "head_dim"), heads, strict=True)),
        "intermediate_size": mlp,
        "vocab_size": vocabulary,
        "max_position_embeddings": 131072,
        "dtype": "bfloat16",
    }


# Keys that are left out take transformers' defaults, such as the pattern of sliding, full and linear layers.
MODELS = {
    "Llama-3.1-8B": decoder("llama", "Llama", 32, 4096, (32, 8, 128), 14336, 128256),
    "Llama-3.1-70B": decoder("llama", "Llama", 80, 8192, (64, 8, 128), 28672, 128256),
    "Llama-3.1-405B": decoder("llama", "Llama", 126, 16384, (128, 8, 128), 53248, 128256),
    "Gemma-3-27B": decoder("gemma3_text", "Gemma3", 62, 5376, (32, 16, 128), 21504, 262208)
    | {"sliding_window": 1024},
    "gpt-oss-120b": decoder("gpt_oss", "GptOss", 36, 2880, (64, 8, 64), 2880, 201088)
    | {"sliding_window": 128, "num_local_experts": 128, "num_experts_per_tok": 4},
    "Qwen3.5-27B": decoder("qwen3_5_text", "Qwen3_5", 64, 5120, (24, 4, 256), 17408, 248320)
    | {"linear_num_key_heads": 16, "linear_num_value_heads": 48, "mamba_ssm_dtype": "float32"},
    "Qwen3-235B-A22B": decoder("qwen3_moe", "Qwen3Moe", 94, 4096, (64, 4, 128), 12288, 151936)
    | {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 1536},
}


@contextmanager
def saved(config: Config) -> Iterator[Path]:
    """A temporary folder with this config."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(config))
        yield Path(folder)
