"""Paged attention and MLA in plain torch, with the signatures of vLLM's CPU kernels."""

from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from vllm import _cpu_ops
from vllm.v1.attention.backends.cpu_attn import CPUAttentionBackend
from vllm.v1.kv_cache_layout import KVCacheLayout


def install() -> None:
    _cpu_ops.cpu_attn_get_scheduler_metadata = lambda **sizes: None
    _cpu_ops.cpu_attn_reshape_and_cache = write_cache
    _cpu_ops.cpu_attention_with_kv_cache = paged_attention
    _cpu_ops.mla_decode_kvcache_cpu = latent_attention
    torch.ops._C.compute_slot_mapping_kernel_impl = map_slots
    # Like the GPU kernels, these stride over whole blocks.
    CPUAttentionBackend.supported_kv_cache_layouts = staticmethod(
        lambda: (KVCacheLayout.LBHNC, KVCacheLayout.BLHNC)
    )


def map_slots(starts: Tensor, positions: Tensor, block_table: Tensor, slots: Tensor, block_size: int) -> None:
    """Where each token of an encoder-only layer goes in its temporary cache."""
    request = torch.repeat_interleave(starts.diff().long())
    position = positions[: len(request)]
    slots[: len(request)] = block_table[request, position // block_size] * block_size + position % block_size


def write_cache(
    key: Tensor, value: Tensor, key_cache: Tensor, value_cache: Tensor, slots: Tensor, isa: str, **scales: Any
) -> None:
    """Caches are [block, head, offset, width]. A negative slot marks padding."""
    if key_cache.dtype != key.dtype:
        raise NotImplementedError("CPU ranks keep the KV cache in the model's dtype.")
    (tokens,) = torch.where(slots >= 0)
    where = slots[tokens] // key_cache.size(2), slice(None), slots[tokens] % key_cache.size(2)
    key_cache[where], value_cache[where] = key[tokens], value[tokens]


def _read(cache: Tensor, blocks: Tensor, length: int) -> Tensor:
    """One request's [head, position, width], in float32."""
    position = torch.arange(length)
    return cache[blocks[position // cache.size(2)], :, position % cache.size(2)].transpose(0, 1).float()


def paged_attention(
    *,
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    output: Tensor,
    query_start_loc: Tensor,
    seq_lens: Tensor,
    block_table: Tensor,
    scale: float,
    causal: bool,
    dynamic_causal: Tensor | None,
    sliding_window: int,
    softcap: float,
    alibi_slopes: Tensor | None,
    s_aux: Tensor | None,
    **scheduling: Any,
) -> None:
    by_group = key_cache.size(1), -1  # query heads as [KV head, head of its group]
    for request, (start, stop) in enumerate(pairwise(query_start_loc.tolist())):
        length = int(seq_lens[request])
        keys, values = (_read(cache, block_table[request], length) for cache in (key_cache, value_cache))
        scores = scale * torch.einsum(
            "qghw,gkw->ghqk", query[start:stop].unflatten(1, by_group).float(), keys
        )
        age = torch.arange(length - (stop - start), length).unsqueeze(1) - torch.arange(length)
        if softcap:
            scores = (scores / softcap).tanh() * softcap
        if alibi_slopes is not None:
            scores = scores - alibi_slopes.view(*by_group, 1, 1) * age
        visible = age.abs() < sliding_window if sliding_window > 0 else torch.ones_like(age, dtype=torch.bool)
        if causal if dynamic_causal is None else dynamic_causal[request]:
            visible &= age >= 0
        scores = scores.where(visible, -torch.inf)
        total = scores.logsumexp(-1, keepdim=True)
        if s_aux is not None:  # a sink takes weight and adds no value
            total = total.logaddexp(s_aux.float().view(*by_group, 1, 1))
        output[start:stop] = torch.einsum("ghqk,gkw->qghw", (scores - total).exp(), values).flatten(1, 2)


def latent_attention(
    output: Tensor, query: Tensor, cache: Tensor, scale: float, block_table: Tensor, seq_lens: Tensor
) -> None:
    """MLA's decode step: all heads read one latent, whose first columns are also the value."""
    cache = cache.view(len(cache), 1, *cache.shape[-2:])
    for request, length in enumerate(seq_lens.tolist()):
        (latents,) = _read(cache, block_table[request], length)
        scores = scale * query[request].float() @ latents.T
        output[request] = scores.softmax(-1) @ latents[:, : output.size(-1)]
