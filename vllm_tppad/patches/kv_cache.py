"""The workers' side of the KV cache. The engine wants every worker to report the same cache for a layer.

So a worker reports slots: for each kind of layer, the sizes, widest first, that any rank's layers fit into,
under the layers' names in order. When the plan comes back, it puts its own layers in those slots.
The layers that a rank sits out take no slot if they borrow a cache. The others hold only zeros and share one.
"""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from itertools import zip_longest
from operator import attrgetter
from typing import Any

from vllm_tppad.patches.kv_pool import regrouped
from vllm_tppad.patches.scope import Cache
from vllm_tppad.patches.seams import Seams
from vllm_tppad.patches.shown import shown

seams = Seams()
WORKER = "vllm.v1.worker.gpu_worker:Worker"


@dataclass
class Tenancy:
    """How a worker's layers fill the slots that it reported."""

    tenants: dict[str, tuple[str, Any] | None] = field(default_factory=dict)  # by slot: a layer and its spec
    lodgers: dict[str, str] = field(default_factory=dict)  # layers of zeros, and whose slot each shares


@seams.wrap(f"{WORKER}.get_kv_cache_layer_configs")
def report(original: Callable[..., dict[str, Any]], self: Any) -> dict[str, Any]:
    from vllm.distributed import get_tensor_model_parallel_rank, get_tensor_model_parallel_world_size

    own, layers = original(self), self.vllm_config.compilation_config.static_forward_context
    uneven = {name: layer.tppad_cache for name, layer in layers.items() if hasattr(layer, "tppad_cache")}
    caches = {name: each for name, each in uneven.items() if name in own or any(c.borrowed for c in each)}
    if not caches:
        return own

    def configs_with(sizes: Mapping[str, Cache]) -> dict[str, Any]:
        with ExitStack() as stack:
            for name, cache in sizes.items():
                stack.enter_context(
                    shown(layers[name], {**cache.sizes, "kv_sharing_target_layer_name": None})
                )
            return original(self)

    rank, ranks = get_tensor_model_parallel_rank(), range(get_tensor_model_parallel_world_size())
    slots: dict[str, Cache] = {}
    self.tppad_tenancy = tenancy = Tenancy()
    widest = configs_with({name: _widest(by_rank) for name, by_rank in caches.items()})
    for names in _kinds({name: widest[name] for name in caches}):
        queues = [_queue({name: caches[name][each] for name in names}) for each in ranks]
        for slot, nth in zip(names, zip_longest(*queues), strict=False):
            slots[slot] = _widest([caches[name][each] for each, name in enumerate(nth) if name])
            tenancy.tenants[slot] = nth[rank] and (nth[rank], own[nth[rank]].spec)
        queue = queues[rank]
        tenancy.lodgers |= {name: queue[-1] for name in names if name in own and name not in queue}
    return {
        name: config for name, config in configs_with(slots).items() if name in slots or name not in caches
    }


def _widest(caches: list[Cache]) -> Cache:
    return max(caches, key=attrgetter("width"))


def _kinds(configs: Mapping[str, Any]) -> list[list[str]]:
    """Layers that can take each other's place."""
    kinds: list[list[str]] = []
    for name, config in configs.items():
        alike = (k for k in kinds if (configs[k[0]], configs[k[0]].is_draft) == (config, config.is_draft))
        if not (kind := next(alike, [])):
            kinds.append(kind)
        kind.append(name)
    return kinds


def _queue(caches: Mapping[str, Cache]) -> list[str]:
    """The layers of one rank that need a slot, widest first."""
    real = [name for name, cache in caches.items() if not cache.slotless]
    zeros = [name for name, cache in caches.items() if cache.zeros]
    return sorted(real, key=lambda name: caches[name].width, reverse=True) + zeros[:1]


@seams.wrap(f"{WORKER}.initialize_from_config", "kv_cache_config")
def move_in(original: Callable[..., None], self: Any, kv_cache_config: Any) -> None:
    from vllm.v1.core.kv_cache_config_builder import get_kv_cache_config_builder

    if not (tenancy := getattr(self, "tppad_tenancy", None)):
        return original(self, kv_cache_config)
    groups, everywhere = (
        [regrouped(group, tenancy.tenants) for group in planned]
        for planned in (kv_cache_config.kv_cache_groups, kv_cache_config.global_kv_cache_groups)
    )
    builder = get_kv_cache_config_builder(self.vllm_config)
    placed = builder.get_kv_cache_config_from_groups(self.vllm_config, groups, kv_cache_config.num_blocks)
    for lodger, host in tenancy.lodgers.items():
        for group in (*placed.kv_cache_groups, *everywhere):
            if host in group.kv_cache_specs:
                group.kv_cache_specs[lodger] = group.kv_cache_specs[host]
        tensor = next(tensor for tensor in placed.kv_cache_tensors if host in tensor.layers)
        offset = tensor.offset + tensor.layers.index(host) * tensor.layer_stride
        placed.kv_cache_tensors.append(replace(tensor, layers=[lodger], offset=offset))
    own = {"kv_cache_tensors": placed.kv_cache_tensors, "kv_cache_groups": placed.kv_cache_groups}
    original(self, replace(kv_cache_config, **own, global_kv_cache_groups=tuple(everywhere)))
