"""A layer that is idle on a rank shares the cache of the rank's first layer, and needs none of its own.

Its output projection is all zeros, so what it reads is lost. That is vLLM's own sharing of caches between
layers, which some models and backends write past. Any that is not listed keeps a scratch cache of zeros.
"""

from collections.abc import Hashable
from dataclasses import replace

import torch
from torch import nn

from vllm_tppad.layout import families
from vllm_tppad.patches.records import shards_of

BACKENDS = frozenset({"FLASH_ATTN", "FLASHINFER", "TRITON_ATTN", "CPU_ATTN"})


def share_caches(model: nn.Module, rank: int) -> None:
    """For a model that runs all of its layers on every token, which a draft need not."""
    first_of_kind: dict[Hashable, str] = {}
    for module in model.modules():
        if type(module).__name__ not in families.SHARE_CACHE_WHEN_IDLE:
            continue
        layer, shards = module.attn, shards_of(module.attn)
        if not (
            shards and shards.caches and any(cache.idle for cache in shards.caches) and _can_share(module)
        ):
            continue
        kind = layer.attn_backend, layer.head_size, layer.sliding_window, layer.kv_cache_dtype
        target = first_of_kind.setdefault(kind, layer.layer_name)
        if target == layer.layer_name:  # the others read it, so it keeps a slot of its own on every rank
            shards.caches = [replace(cache, idle=False) for cache in shards.caches]
        else:
            shards.caches = [replace(cache, shared=cache.idle) for cache in shards.caches]
        if shards.caches[rank].shared:
            layer.kv_sharing_target_layer_name = layer.impl.kv_sharing_target_layer_name = target


def _can_share(module: nn.Module) -> bool:
    layer = module.attn
    is_plain = layer.attn_type == "decoder" and layer.attn_backend.get_name() in BACKENDS
    return is_plain and _zeros_are_zero(module.o_proj)


def _zeros_are_zero(linear: nn.Module) -> bool:
    """Packed integers have an offset. Only scales that are split with the columns cancel it."""
    parameters = list(linear.parameters())
    is_packed = any(parameter.dtype == torch.int32 for parameter in parameters)
    has_split_scales = any(each.is_floating_point() and hasattr(each, "input_dim") for each in parameters)
    return not is_packed or has_split_scales
