"""Read off a built rank what a step waits for.

Each layer waits for its widest rank. The widths rotate, so this rank has that width in some like layer.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from dataclasses import replace
from typing import Any, TypeVar

import torch
from torch import nn
from vllm.config import ModelConfig, VllmConfig
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead, VocabParallelEmbedding
from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheGroup, KVCacheLayerConfig, MLAAttentionSpec

from vllm_tppad.layout import families
from vllm_tppad.patches.config.metadata import layout_of
from vllm_tppad.tools.timing.work import Attention, Matrices, Role, Work

Share = TypeVar("Share", Matrices, Attention)

_NOT_A_MATRIX = re.compile("scale|zero|bias|g_idx|conv")


def of_stage(model: nn.Module, config: VllmConfig) -> Work:
    """With the modules of one pipeline stage, and none of a draft or an encoder."""
    model_config = config.model_config
    modules = {name: m for name, m in model.named_modules() if not families.in_any_tower(name)}
    matrices = {name: _matrices(name, module, model_config) for name, module in modules.items()}
    attention: dict[str, Attention | None] = {}
    states = []
    for name, layer in modules.items():
        if isinstance(layer, AttentionLayerBase) and (cache := layer.get_kv_cache_config(config)):
            if isinstance(cache.spec, AttentionSpec):
                attention[name] = _attention(layer, cache, cache.spec, config)
            else:
                states.append(cache.spec.unpadded_page_size_bytes)
    return Work(
        layers=model_config.get_total_num_hidden_layers(),
        token_bytes=model_config.get_hidden_size() * model_config.dtype.itemsize,  # type: ignore[union-attr]
        vocabulary=model_config.get_vocab_size(),
        matrices=_widest(
            matrices, model_config, lambda each: (each.role, each.bits), lambda each: each.bytes
        ),
        attention=_widest(attention, model_config, lambda each: each.window, lambda each: each.heads),
        state_bytes=max(states, default=0) * len(states),
        experts=model_config.get_num_experts(),
        top_k=model_config.get_num_experts_per_tok(),
        bfloat16=model_config.dtype == torch.bfloat16,
        chunk=config.scheduler_config.max_num_batched_tokens,
    )


def of_pipeline(stages: Iterable[Work]) -> Work:
    whole, *later = stages
    for stage in later:
        added = ("matrices", "attention", "state_bytes")
        whole = replace(whole, **{name: getattr(whole, name) + getattr(stage, name) for name in added})
    return whole


def _widest(
    shares: dict[str, Share | None],
    config: ModelConfig,
    kind: Callable[[Share], Hashable],
    width: Callable[[Share], int],
) -> tuple[Share, ...]:
    layer_types, rotates = getattr(config.hf_text_config, "layer_types", None) or (), layout_of(config)
    alike: dict[Hashable, list[Share]] = defaultdict(list)
    for name, share in shares.items():
        if share:
            layer = next((int(part) for part in name.split(".") if part.isdigit()), len(layer_types))
            place = re.sub(r"\.\d+\.", ".", name), tuple(layer_types[layer : layer + 1]), kind(share)
            alike[place if rotates else share].append(share)
    return tuple(replace(max(layers, key=width), layers=len(layers)) for layers in alike.values())


def _matrices(name: str, module: nn.Module, config: ModelConfig) -> Matrices | None:
    """None for what has no matrix, and for tables, which are only looked up."""
    parameters = dict(module.named_parameters(recurse=False))
    matrices = [each for key, each in parameters.items() if each.ndim > 1 and not _NOT_A_MATRIX.search(key)]
    if not matrices or hasattr(module, "cpu_offload") or "conv" in name.rpartition(".")[2]:
        return None
    role: Role = "dense"
    if isinstance(module, VocabParallelEmbedding):
        if not isinstance(module, ParallelLMHead):
            return None
        role = "logits"
    elif "experts" in name and matrices[0].ndim > 2 and config.get_num_experts_per_tok():
        role = "experts"
    dtype = matrices[0].dtype
    # Bytes hold two FP4 weights. Words hold integers, which are widened to 16 bits.
    packed = {torch.uint8: 2, torch.int32: getattr(matrices[0], "packed_factor", 8)}.get(dtype, 1)
    return Matrices(
        role=role,
        layers=1,
        products=len(matrices),
        weights=int(sum(each.numel() for each in matrices) * packed),
        bytes=sum(each.nbytes for each in parameters.values()),
        bits=8 // packed if dtype.itemsize == 1 else 16,
    )


def _attention(layer: Any, cache: KVCacheLayerConfig, spec: AttentionSpec, config: VllmConfig) -> Attention:
    heads = getattr(layer, "num_heads", None) or getattr(layer, "n_local_heads", 0)
    params = cache.manager_config.params
    window = getattr(params, "sliding_window", None) or getattr(params, "attention_chunk_size", None)
    if not window and KVCacheGroup.from_layers({"": cache}).max_allocated_blocks_per_request(config) == 1:
        window = spec.block_size  # a ring, such as a compressor's state
    latent, expanded = bool(heads) and isinstance(spec, MLAAttentionSpec), None
    if latent and (chosen := getattr(config.model_config.hf_text_config, "index_topk", None)):
        window = window or int(chosen * spec.tokens_per_state)
    elif latent and hasattr(layer, "v_head_dim"):
        expanded = layer.qk_nope_head_dim + layer.qk_rope_head_dim + layer.v_head_dim
    return Attention(
        layers=1,
        heads=heads,
        key=spec.head_size,
        value=spec.head_size_v or getattr(layer, "kv_lora_rank", spec.head_size),
        token_bytes=spec.unpadded_page_size_bytes / spec.block_size,
        window=window,
        sharded=spec.dcp_sharded,
        expanded=expanded,
        latent=latent,
    )
