"""Build the fullest rank of every split on the dry GPU. This runs in a process of its own."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn
from vllm.config import ModelConfig, VllmConfig
from vllm.logger import configure_logging_if_needed
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead, VocabParallelEmbedding
from vllm.model_executor.model_loader.utils import get_model_architecture
from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheConfig, KVCacheGroup

from vllm_tppad.gpus import Gpu
from vllm_tppad.layout import families
from vllm_tppad.nogpu.dry import build, shortcuts, worker
from vllm_tppad.nogpu.dry.executor import Replay
from vllm_tppad.patches.config.metadata import layout_of
from vllm_tppad.patches.config.sizes import describe
from vllm_tppad.patches.records import shards_of
from vllm_tppad.patching import override_attrs
from vllm_tppad.tools import serve_flags
from vllm_tppad.tools.errors import Failure
from vllm_tppad.tools.machine import MOST_GPUS
from vllm_tppad.tools.plan.capacity import Capacity
from vllm_tppad.tools.plan.forks import forked
from vllm_tppad.tools.plan.splits import Split, candidates
from vllm_tppad.tools.plan.survey import Built, CacheGroup, Stage, Survey

# Arguments that plan chooses or computes itself.
_OURS = (*Split(2, 2, 2, ep=True).options(per_node=1), "num_gpu_blocks_override")


class Rank(NamedTuple):
    built: build.Rank
    dense: int
    experts: int
    unslotted: int  # attention layers beyond the cache's slots, where some are idle on a rank


def survey(flags: list[str], gpu: Gpu, gpus: int) -> Survey:
    shortcuts.take()
    arguments = serve_flags.parse(flags)
    given = serve_flags.load(arguments)
    for name in _OURS:
        if getattr(given, name) != getattr(type(given), name):
            raise Failure(f"plan chooses --{name.replace('_', '-')} itself. To try your own, use check.")
    configure_logging_if_needed(given.create_logging_config())  # once, for all the forks
    config = given.create_model_config()
    get_model_architecture(config)  # imports the model's code, likewise
    model = replace(describe(config), layers=config.get_total_num_hidden_layers())
    splits = candidates(model, config.get_num_experts(), gpus, gpu.per_node)
    built, refused = _measure(arguments, [split for split in splits if split.pp == 1], gpu)
    if built and not any(Capacity(each, gpu, config.max_model_len).within_reach(gpus) for each in built):
        splits = [split for split in splits if split.pp == 1]  # a pipeline takes the longest to build
    pipelines, failed = _measure(arguments, [split for split in splits if split.pp > 1], gpu)
    dtype: torch.dtype = config.dtype
    found = Survey(
        model=model,
        length=config.max_model_len,
        auto_length=config.original_max_model_len == -1,
        token_bytes=config.get_hidden_size() * dtype.itemsize,
        experts=config.get_num_experts(),
        top_k=config.get_num_experts_per_tok(),
        built=tuple(sorted(built + pipelines, key=lambda each: splits.index(each.split))),
        refused=refused + failed,
    )
    rows = [Capacity(each, gpu, found.length) for each in found.built]
    if not rows or any(row.fits for row in rows):
        return found
    counts = min(row.more_gpus(gpu.per_node) for row in rows)
    # Narrow experts are padded, so the second try keeps them whole.
    tries = [Split(tp, ep=tp > counts[0] and tp <= found.experts) for tp in counts if gpus < tp <= MOST_GPUS]
    larger, _ = _measure(arguments, tries, gpu)
    return replace(found, larger=next((b for b in larger if Capacity(b, gpu, found.length).fits), None))


def _measure(
    arguments: bytes, splits: Sequence[Split], gpu: Gpu
) -> tuple[tuple[Built, ...], tuple[tuple[Split, str], ...]]:
    """The splits that start, and the others with their errors."""

    def config(split: Split) -> VllmConfig:
        return serve_flags.configure(arguments, **split.options(gpu.per_node))

    def build_stage(split: Split, stage: int) -> Rank:
        return _build(config(split), stage * split.tp)

    def plan_cache(split: Split) -> Built:
        return _plan(config(split), split, [ranks[split, stage] for stage in range(split.pp)])

    stages = sorted(((split, stage) for split in splits for stage in range(split.pp)), key=lambda s: s[0].pp)
    ranks, failed = forked({key: partial(build_stage, *key) for key in stages})
    errors = {split: error for (split, _), error in failed.items()}
    built, unplanned = forked({split: partial(plan_cache, split) for split in splits if split not in errors})
    errors |= unplanned
    return tuple(built[s] for s in splits if s in built), tuple((s, errors[s]) for s in splits if s in errors)


def _build(config: VllmConfig, rank: int) -> Rank:
    build.cap_memory()
    with worker.built(config, rank) as built:
        described, layers = build.describe(built), config.compilation_config.static_forward_context
        unslotted = 0
        for name, layer in layers.items():
            shards = shards_of(layer)
            if shards and shards.caches and name not in described.kv_heads:
                unslotted += any(cache.idle for cache in shards.caches)
        return Rank(described, *_read_in_decode(built.get_model(), config.model_config), unslotted)


def _read_in_decode(model: nn.Module, config: ModelConfig) -> tuple[int, int]:
    """The bytes of dense weights and of routed experts. Tables are only looked up, and encoders are idle.

    Each layer waits for its widest rank. The widths rotate, so this rank has that width in some like layer.
    """
    text = config.hf_text_config
    kinds, tied = getattr(text, "layer_types", None) or (), getattr(text, "tie_word_embeddings", False)
    sizes: dict[tuple[bool, str, Any], list[int]] = defaultdict(list)
    for name, parameter in model.named_parameters():
        module = model.get_submodule(name.rpartition(".")[0])
        table = isinstance(module, VocabParallelEmbedding) and not (
            tied or isinstance(module, ParallelLMHead)
        )
        if not (table or hasattr(module, "cpu_offload") or families.in_any_tower(name)):
            layer = next((int(part) for part in name.split(".") if part.isdigit()), len(kinds))
            routed = "experts" in name and parameter.ndim > 2
            sizes[routed, re.sub(r"\.\d+\.", ".", name), tuple(kinds[layer : layer + 1])].append(
                parameter.nbytes
            )
    totals = [0, 0]
    for (routed, *_), layers in sizes.items():
        totals[routed] += max(layers) * len(layers) if layout_of(config) else sum(layers)
    return totals[False], totals[True]


class _Unlimited(Replay):
    """Keeps the engine's plan for a cache that is always large enough."""

    def determine_available_memory(self) -> list[int]:
        return [1 << 50] * len(self.ranks)

    def initialize_from_config(self, kv_cache_configs: list[KVCacheConfig]) -> None:
        self.plan = kv_cache_configs[0]


def _plan(config: VllmConfig, split: Split, ranks: Sequence[Rank]) -> Built:
    executor = _Unlimited(config, [rank.built for rank in ranks], reserve=0)
    executor.plan_cache()
    slots = sum(heads > 0 for rank in ranks for heads in rank.built.kv_heads.values())
    layers_a_slot = 1 + sum(rank.unslotted for rank in ranks) / max(slots, 1)
    groups = (group for group in executor.plan.global_kv_cache_groups if not group.host_resident)
    return Built(
        split=split,
        plugin=any(rank.built.layouts or rank.built.corrections for rank in ranks),
        kept_whole=tuple(dict.fromkeys(line for rank in ranks for line in rank.built.kept_whole)),
        stages=tuple(
            Stage(rank.weight_bytes, rank.host_bytes, stage.bytes_per_block, dense, experts)
            for (rank, dense, experts, _), stage in zip(ranks, executor.plan.pipeline_stages, strict=True)
        ),
        groups=tuple(_group(group, config, layers_a_slot) for group in groups),
        utilization=config.cache_config.resolved_gpu_memory_utilization,
        kv_bytes=config.cache_config.kv_cache_memory_bytes,
    )


def _group(group: KVCacheGroup, config: VllmConfig, layers_a_slot: float) -> CacheGroup:
    with override_attrs(config.model_config, {"max_model_len": 1}):
        least = group.max_allocated_blocks_per_request(config)
    specs = group.kv_cache_specs.values()
    if heads := [spec.num_kv_heads for spec in specs if isinstance(spec, AttentionSpec)]:
        most = max(heads)
        head_bytes = (
            s.page_size_bytes // (s.num_kv_heads if isinstance(s, AttentionSpec) else most) for s in specs
        )
        read = layers_a_slot * most * sum(head_bytes)
    else:
        read = len(specs) * max((spec.unpadded_page_size_bytes for spec in specs), default=0)
    params = group.manager_config.params
    return CacheGroup(
        block_size=group.block_size,
        least=least,
        most=group.max_allocated_blocks_per_request(config),
        block_bytes=round(read),
        window=getattr(params, "sliding_window", None) or getattr(params, "attention_chunk_size", None),
    )
