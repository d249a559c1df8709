"""DFlash's drafts project the context's keys and values for all their layers at once."""

from collections.abc import Callable
from typing import Any

import torch

from vllm_tppad.patches import tensors
from vllm_tppad.patches.seams import Seams

seams = Seams()


def needs_like_layers(model_class: type, model_config: Any) -> bool:
    """Whether a rank must have the same KV heads in every layer. MLA's latent has no heads."""
    return hasattr(model_class, "precompute_and_store_context_kv") and not model_config.use_mla


@seams.wrap(
    "vllm.model_executor.models.qwen3_dflash:DFlashQwen3Model._load_context_kv", "layer_idx", "weight"
)
def load_context_kv(
    original: Callable[..., None], self: Any, layer_idx: int, shard_id: str, param_name: str, weight: Any
) -> None:
    """In MXFP8 it keeps a copy of an equal share. So each share is made the rank's piece."""
    projection = self.layers[layer_idx].self_attn.qkv_proj
    if (cut := getattr(projection, "tppad", None)) and not cut.even:
        piece = tensors.take(weight, 0, cut.spans[projection.shard_ids.index(shard_id)])
        weight = torch.cat([piece] * projection.tp_size)
    original(self, layer_idx, shard_id, param_name, weight)
