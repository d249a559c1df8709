"""In a launcher's simulated GPUs: time a worker's loading and metadata, with DCP's small kernels in torch."""

import functools
import time
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from vllm.v1.attention.ops import dcp
from vllm.v1.worker.gpu.model_states import default
from vllm.v1.worker.gpu_worker import Worker

_seconds: dict[str, list[float]] = defaultdict(list)  # each worker has its own copy


def install() -> None:
    """Before the workers fork. Triton's interpreter would spend all the time in DCP's two small kernels."""
    dcp._dcp_a2a_pack_send, dcp._dcp_a2a_unpack_combine = _pack, _unpack
    default.build_attn_metadata = _timed("metadata", default.build_attn_metadata)
    Worker.load_model = _timed("load", Worker.load_model)


def take_seconds(worker: Worker) -> dict[str, list[float]]:
    """Of each call since the last time."""
    taken = dict(_seconds)
    _seconds.clear()
    return taken


def _timed(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def timed(*args: Any, **kwargs: Any) -> Any:
        start = time.thread_time()
        result = function(*args, **kwargs)
        _seconds[name].append(time.thread_time() - start)
        return result

    return timed


def _pack(out: Any, lse: Any, send: Any, lengths: Any, starts: Any, world_size: int, **sizes: Any) -> None:
    dcp.mask_dcp_empty_shards_(lse := lse.clone(), lengths, starts)
    send.copy_(torch.cat([out, lse.unsqueeze(-1)], -1).unflatten(1, (world_size, -1)).transpose(0, 1))


def _unpack(received: Any, out: Any, lse: Any, return_lse: bool, **sizes: Any) -> None:
    joined, joined_lse = dcp._lse_weighted_combine(received[..., :-1], received[..., -1], True)
    out.copy_(joined)
    if return_lse:
        lse.copy_(joined_lse)
