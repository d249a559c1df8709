"""Sparse attention, in which each token lists the keys that it reads: FlashMLA's kernels, and V4.1's own."""

from collections.abc import Iterator
from types import ModuleType

import torch
from torch import Tensor

from vllm_tppad.nogpu.sim.kernels.deepseek import records
from vllm_tppad.nogpu.sim.kernels.ops import check, check_shape, op
from vllm_tppad.nogpu.stand_ins.attention import Scoring, attend

Source = tuple[Tensor | None, Tensor | None, Tensor | None]  # a cache, each token's slots, and their count


def register(extension: ModuleType) -> None:
    """Once FlashMLA's extension has defined its ops."""
    op("_flashmla_C::sparse_prefill_fwd")(prefill)
    op("_flashmla_C::sparse_decode_fwd", tuning="tile_scheduler_metadata num_splits")(decode)


def prefill(
    q: Tensor,
    kv: Tensor,
    indices: Tensor,
    sm_scale: float,
    d_v: int,
    attn_sink: Tensor | None,
    topk_length: Tensor | None,
    out_: Tensor | None,
) -> list[Tensor]:
    """Over keys that are not quantized. vLLM never reads the second result, each head's largest score."""
    check(kv.shape[1:] == (1, q.size(2)), "one KV head, as wide as the queries")
    out = q.new_empty(*q.shape[:2], d_v) if out_ is None else out_
    check(q.size(1) < 64 or out.is_contiguous(), "a contiguous output for 64 heads or more")
    keys = (kv[slots[slots < len(kv)], 0] for slots in _listed(indices, topk_length, len(q)))
    lse = _attend(out, q, keys, sm_scale, attn_sink)
    return [out, torch.full_like(lse, torch.nan), lse]


def decode(
    q: Tensor,
    kv: Tensor,
    indices: Tensor,
    topk_length: Tensor | None,
    attn_sink: Tensor | None,
    extra_kv: Tensor | None,
    extra_indices: Tensor | None,
    extra_topk_length: Tensor | None,
    d_v: int,
    sm_scale: float,
    out_: Tensor | None,
) -> tuple[Tensor, Tensor, None, None]:
    """Queries are [request, token, head, width], and a length holds for all of a request's tokens."""
    out = q.new_empty(*q.shape[:3], d_v) if out_ is None else out_
    check(out.is_contiguous(), "a contiguous output")
    lengths, extra_lengths = (
        None if each is None else each.repeat_interleave(q.size(1))
        for each in (topk_length, extra_topk_length)
    )
    queries = q.flatten(0, 1)
    keys = _cached(len(queries), (kv, indices, lengths), (extra_kv, extra_indices, extra_lengths))
    lse = _attend(out.flatten(0, 1), queries, keys, sm_scale, attn_sink)
    return out, lse.unflatten(0, q.shape[:2]).mT, None, None


def decode_unpadded(
    q: Tensor,
    swa_cache: Tensor,
    swa_indices: Tensor,
    swa_lens: Tensor,
    compressed_cache: Tensor | None,
    compressed_indices: Tensor | None,
    compressed_lens: Tensor | None,
    sink: Tensor,
    scale: float,
    positions: Tensor | None,
    cos_sin_cache: Tensor | None,
    out: Tensor,
    v4_records: bool = False,
) -> None:
    """DeepSeek-V4.1's `sparse_mla`, in CuTe, which takes any count of heads."""
    if not v4_records or positions is not None or cos_sin_cache is not None:
        raise NotImplementedError("The simulated GPU has DeepSeek-V4.1's attention only as Hopper calls it.")
    check(q.stride()[1:] == out.stride()[1:] == (records.HEAD, 1), "a token's heads in one row")
    window, compressed = (
        (swa_cache, swa_indices, swa_lens),
        (compressed_cache, compressed_indices, compressed_lens),
    )
    _attend(out, q, _cached(len(q), window, compressed), scale, sink)


def _listed(indices: Tensor, lengths: Tensor | None, tokens: int) -> Iterator[Tensor]:
    """Each token's slots. A negative one is a gap."""
    check(indices.dtype == torch.int32, "indices in int32")
    check(indices.numel() == tokens * indices.size(-1), "a list of keys for each token")
    check_shape("topk_length", lengths, tokens)
    for token, row in enumerate(indices.reshape(tokens, -1)):
        slots = row if lengths is None else row[: int(lengths[token])]
        yield slots[slots >= 0]


def _cached(tokens: int, *sources: Source) -> Iterator[Tensor]:
    """Each token's keys, from all the caches that are given."""
    by_source = [
        [records.read(cache, slots) for slots in _listed(indices, lengths, tokens)]
        for cache, indices, lengths in sources
        if cache is not None and indices is not None
    ]
    return (torch.cat(parts) for parts in zip(*by_source, strict=True))


def _attend(out: Tensor, q: Tensor, keys: Iterator[Tensor], scale: float, sinks: Tensor | None) -> Tensor:
    """A key's first 512 channels are its value. Returns the log-sum-exp, which leaves the sinks out."""
    check_shape("out", out, *q.shape[:2], records.HEAD)
    check_shape("attn_sink", sinks, q.size(1))
    lse = torch.empty(q.shape[:2], dtype=torch.float32)
    for token, own in enumerate(each.unsqueeze(1) for each in keys):
        mixed, total = attend(q[token : token + 1], own, own[..., : records.HEAD], Scoring(scale))
        lse[token] = total.squeeze(1)
        kept = 1 if sinks is None else (total - sinks.unsqueeze(1)).sigmoid().nan_to_num()
        out[token] = mixed[0] * kept
    return lse
