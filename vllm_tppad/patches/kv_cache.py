"""The workers' side of the KV cache. The engine wants every worker to report the same cache for a layer.

So a worker reports slots: for each kind of layer, the sizes, widest first, that any rank's layers fit into,
under the layers' names in order. When the plan comes back, it puts its own layers in those slots.
"""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

from vllm_tppad.patches.kv_pool import regrouped
from vllm_tppad.patches.seams import Seams
from vllm_tppad.patches.shown import shown

seams = Seams()
WORKER = "vllm.v1.worker.gpu_worker:Worker"
Shape = Mapping[str, int]  # the attributes of a layer that size its cache


@seams.wrap(f"{WORKER}.get_kv_cache_layer_configs")
def report(original: Callable[..., dict[str, Any]], self: Any) -> dict[str, Any]:
    from vllm.distributed import get_tensor_model_parallel_rank

    own, layers = original(self), self.vllm_config.compilation_config.static_forward_context
    by_rank = {name: shapes for name in own if (shapes := getattr(layers.get(name), "tppad_cache", None))}
    if not by_rank:
        return own

    def configs_at(shapes: Mapping[str, Shape]) -> dict[str, Any]:
        with ExitStack() as stack:
            for name, shape in shapes.items():
                stack.enter_context(shown(layers[name], shape))
            return original(self)

    widest = configs_at({name: max(shapes, key=_size) for name, shapes in by_rank.items()})
    kinds: list[tuple[Any, list[str]]] = []
    for name in by_rank:
        kind = widest[name], widest[name].is_draft
        if not (names := next((names for other, names in kinds if other == kind), None)):
            kinds.append((kind, names := []))
        names.append(name)
    rank, slots, self.tppad_tenants = get_tensor_model_parallel_rank(), {}, {}
    for _, names in kinds:
        each_rank = zip(*(by_rank[name] for name in names), strict=True)
        nth_widest = zip(*(sorted(shapes, key=_size, reverse=True) for shapes in each_rank), strict=True)
        tenants = sorted(names, key=lambda name: _size(by_rank[name][rank]), reverse=True)
        for slot, shapes, tenant in zip(names, nth_widest, tenants, strict=True):
            slots[slot] = max(shapes, key=_size)
            self.tppad_tenants[slot] = tenant, own[tenant].spec
    return configs_at(slots)


@seams.wrap(f"{WORKER}.initialize_from_config", "kv_cache_config")
def move_in(original: Callable[..., None], self: Any, kv_cache_config: Any) -> None:
    from vllm.v1.core.kv_cache_config_builder import get_kv_cache_config_builder

    if tenants := getattr(self, "tppad_tenants", None):

        def own(groups: Any) -> list[Any]:
            return [regrouped(group, tenants) for group in groups]

        builder = get_kv_cache_config_builder(self.vllm_config)
        placed = builder.get_kv_cache_config_from_groups(
            self.vllm_config, own(kv_cache_config.kv_cache_groups), kv_cache_config.num_blocks
        )
        kv_cache_config = replace(
            kv_cache_config,
            kv_cache_tensors=placed.kv_cache_tensors,
            kv_cache_groups=placed.kv_cache_groups,
            global_kv_cache_groups=tuple(own(kv_cache_config.global_kv_cache_groups)),
        )
    original(self, kv_cache_config)


def _size(shape: Shape) -> tuple[int, ...]:
    return tuple(shape.values())
