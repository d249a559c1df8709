"""A layer that a rank sits out reads the cache of the rank's first layer, and needs none of its own.

Its output projection is all zeros, so what it reads is lost. That is vLLM's own sharing of caches between
layers, which some models and backends write past. Any that is not listed keeps a scratch cache of zeros.
"""

from dataclasses import replace
from typing import Any

import torch
from torch import nn

from vllm_tppad.layout import families

BACKENDS = frozenset({"FLASH_ATTN", "FLASHINFER", "TRITON_ATTN", "CPU_ATTN"})


def borrow_caches(model: nn.Module, rank: int) -> None:
    """For a model that runs all of its layers on every token, which a draft need not."""
    first: dict[Any, str] = {}
    for module in model.modules():
        if type(module).__name__ not in families.BORROWERS or not _can_borrow(module):
            continue
        layer = module.attn
        kind = layer.attn_backend, layer.head_size, layer.sliding_window, layer.kv_cache_dtype
        host = first.setdefault(kind, layer.layer_name)
        later = host != layer.layer_name
        layer.tppad_cache = [replace(c, zeros=False, borrowed=c.zeros and later) for c in layer.tppad_cache]
        if layer.tppad_cache[rank].borrowed:
            layer.kv_sharing_target_layer_name = layer.impl.kv_sharing_target_layer_name = host


def _can_borrow(module: Any) -> bool:
    layer = module.attn
    sits_out = any(cache.zeros for cache in getattr(layer, "tppad_cache", ()))
    cached = layer.attn_type == "decoder" and layer.attn_backend.get_name() in BACKENDS
    return sits_out and cached and _zeros_are_zero(module.o_proj)


def _zeros_are_zero(linear: nn.Module) -> bool:
    """Packed integers have an offset. Only scales that are split with the columns cancel it."""
    parameters = list(linear.parameters())
    packed = any(p.dtype == torch.int32 for p in parameters)
    return not packed or any(p.is_floating_point() and hasattr(p, "input_dim") for p in parameters)
