"""An estimate of one decode step: the bytes that each layer's slowest rank reads, plus the all-reduces."""

import math
from statistics import NormalDist

from vllm_tppad.gpus import Gpu
from vllm_tppad.layout.layout import CUSTOM_ALL_REDUCE
from vllm_tppad.tools.plan.splits import Split
from vllm_tppad.tools.plan.survey import Built, Survey

# Assumed, not measured. NCCL takes a hop's seconds for each doubling of the ranks.
_HOP = {"NVLink": 8e-6, "PCIe": 12e-6, "network": 25e-6}
_CUSTOM = 6e-6  # vLLM's own all-reduce, over NVLink
_NETWORK_GBPS = 25


def seconds(survey: Survey, built: Built, gpu: Gpu, context: int, batch: int) -> float:
    """From one token of a request to the next, while `batch` requests of this context are served."""
    split = built.split
    together = _busiest(batch, 1 / split.pp, split.pp)  # a pipeline keeps the pace of its largest step
    chosen = experts_read(survey.experts, survey.top_k, together, split.tp * split.dp if split.ep else 1)
    weights = sum(stage.dense + stage.experts * chosen for stage in built.stages)
    cache = math.ceil(together / split.dp) * sum(group.bytes_read(context) for group in built.groups)
    link = gpu.interconnect if split.gpus <= gpu.per_node else "network"
    return (
        (weights + cache) / (gpu.memory_gbps * 1e9)
        + 2 * survey.model.layers * _all_reduce(split, gpu, together * survey.token_bytes)
        + (split.pp - 1) * _HOP[link]
    )


def experts_read(experts: int, top_k: int, tokens: float, ranks: int) -> float:
    """The share of its experts that the busiest rank reads, if tokens choose them at random."""
    if not (experts and top_k):
        return 1
    held, chance = math.ceil(experts / ranks), 1 - (1 - min(top_k / experts, 1)) ** tokens
    return _busiest(held, chance, ranks) / held


def _busiest(trials: int, chance: float, among: int) -> float:
    """The expected largest of several binomial counts, by Blom's approximation, if one is not zero."""
    spread = math.sqrt(trials * chance * (1 - chance))
    largest = trials * chance + spread * NormalDist().inv_cdf((among - 0.375) / (among + 0.25))
    return min(trials, max(1, largest))


def _all_reduce(split: Split, gpu: Gpu, size: float) -> float:
    """Data-parallel ranks gather and scatter tokens around the experts, which moves half as much."""
    ranks = split.tp * split.dp
    nodes = Split(ranks).nodes(gpu.per_node)
    if gpu.interconnect == "NVLink" and nodes == 1 and split.tp in CUSTOM_ALL_REDUCE[1:]:
        latency = _CUSTOM
    else:
        latency = _HOP[gpu.interconnect] * math.log2(ranks / nodes) + _HOP["network"] * math.log2(nodes)
    moved = size * (ranks - 1) / ranks * (2 if split.dp == 1 else 1)
    return latency + moved / ((gpu.interconnect_gbps if nodes == 1 else _NETWORK_GBPS) * 1e9)
