"""The engine's side of the KV cache, for models that mix kinds of layers: sliding, full or recurrent.

vLLM gives each kind its own groups of layers, lays the groups over one pool and pads every page to the
largest, which would undo the rotation. Here the pool is cut into strips instead: the first as wide as the
widest layer of any group, the second as wide as the second widest of any group, and so on.
Blocks that pack their layers side by side need no strips.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import replace
from itertools import zip_longest
from operator import attrgetter
from typing import Any

from vllm_tppad.layout.columns import TOLERANCE
from vllm_tppad.patches.seams import Seams
from vllm_tppad.patches.stamp import layouts_of

seams = Seams()
BUILDER = "vllm.v1.core.kv_cache_planning:DefaultKVCacheConfigBuilder"


def regrouped(group: Any, tenants: Mapping[str, tuple[str, Any] | None]) -> Any:
    """The group with some of its layers replaced by (name, spec), at the group's block size, or dropped."""
    specs = {}
    for slot, planned in group.kv_cache_specs.items():
        if not (tenant := tenants.get(slot, (slot, planned))):
            continue
        name, spec = tenant
        if not _paged(spec):
            spec = replace(spec, block_size=planned.block_size, page_size_padded=planned.page_size_padded)
        elif spec.block_size != planned.block_size:
            spec = replace(spec, block_size=planned.block_size, page_size_padded=None)
        specs[name] = spec
    return replace(group, kv_cache_specs=specs)


@seams.wrap(f"{BUILDER}.get_kv_cache_groups", "vllm_config", "layer_configs")
def group(
    original: Callable[..., list[Any]], self: Any, vllm_config: Any, layer_configs: dict[str, Any]
) -> list[Any]:
    """Group the layers as if each were the widest of its kind, then give them their own sizes back."""
    if not layouts_of(vllm_config):
        return original(self, vllm_config, layer_configs)
    kinds: dict[Any, dict[str, Any]] = defaultdict(dict)
    for name, config in layer_configs.items():
        kinds[config.manager_cls, _kind(config.spec)][name] = config.spec
    widened = dict(layer_configs)
    for specs in kinds.values():
        widest = max(specs.values(), key=attrgetter("unpadded_page_size_bytes"))
        widened |= {name: replace(layer_configs[name], spec=widest) for name in specs}
    if widened == layer_configs:
        return original(self, vllm_config, layer_configs)
    own = {name: (name, config.spec) for name, config in layer_configs.items()}
    groups = [regrouped(each, own) for each in original(self, vllm_config, widened)]
    if vllm_config.cache_config.get_resolved_kv_cache_layout().is_block_outermost:
        for specs in kinds.values():
            if all(map(_recurrent, specs.values())):
                groups = _repacked(groups, specs)
    return groups


def _kind(spec: Any) -> Any:
    """What a spec is, apart from its heads."""
    if _paged(spec):
        return replace(spec, num_kv_heads=1, max_tp_shards=None)
    return (spec.mamba_type, spec.dtypes, spec.tp_replicated) if _recurrent(spec) else spec


def _repacked(groups: list[Any], states: dict[str, Any]) -> list[Any]:
    """Deal recurrent states of one kind into the fewest groups that fit a block. Each costs a request one."""
    old: list[Any] = []
    others: list[Any] = []
    for each in groups:
        (old if each.kv_cache_specs.keys() <= states.keys() else others).append(each)
    if not (old and others):
        return groups
    specs = {name: spec for each in old for name, spec in each.kv_cache_specs.items()}
    names = [name for name in states if name in specs]
    room = TOLERANCE * max(each.page_size_bytes for each in others)  # a block grows to its fullest group
    for count in range(1, len(names) + 1):
        dealt = [replace(old[0], kv_cache_specs={n: specs[n] for n in names[i::count]}) for i in range(count)]
        if max(each.page_size_bytes for each in dealt) <= room:
            break
    return others + dealt


@seams.wrap(f"{BUILDER}.get_kv_cache_config_from_groups", "vllm_config", "kv_cache_groups", "num_blocks")
def place(
    original: Callable[..., Any], self: Any, vllm_config: Any, kv_cache_groups: list[Any], num_blocks: int
) -> Any:
    specs = [spec for each in kv_cache_groups for spec in each.kv_cache_specs.values()]
    overlaid = layouts_of(vllm_config) and len(kv_cache_groups) > 1
    mixed = overlaid and len({spec.page_size_bytes for spec in specs}) > 1
    if not (mixed and vllm_config.cache_config.get_resolved_kv_cache_layout().is_layer_compact):
        return original(self, vllm_config, kv_cache_groups, num_blocks)
    groups = _padded_to_strips(kv_cache_groups, specs)
    tensors, size = [], 0
    for page in sorted({spec.page_size_bytes for each in groups for spec in each.kv_cache_specs.values()}):
        strips = [
            each.for_layers(
                {name for name, spec in each.kv_cache_specs.items() if spec.page_size_bytes == page}
            )
            for each in groups
        ]
        config = original(self, vllm_config, strips, num_blocks)
        tensors += [replace(tensor, offset=size + tensor.offset) for tensor in config.kv_cache_tensors]
        size += config.kv_cache_tensors[0].size
    return replace(config, kv_cache_groups=groups, kv_cache_tensors=[replace(t, size=size) for t in tensors])


def _padded_to_strips(groups: list[Any], specs: list[Any]) -> list[Any]:
    pages = {spec.page_size_bytes for spec in specs if _paged(spec)}

    def need(spec: Any) -> int:
        """A recurrent state takes the smallest page of keys and values that holds it."""
        if _paged(spec):
            return int(spec.page_size_bytes)
        return min((p for p in pages if p >= spec.unpadded_page_size_bytes), default=spec.page_size_bytes)

    ordered = [sorted(each.kv_cache_specs.items(), key=lambda item: -need(item[1])) for each in groups]
    strips = [max(need(spec) for _, spec in filter(None, layers)) for layers in zip_longest(*ordered)]
    return [
        replace(
            each,
            kv_cache_specs=each.kv_cache_specs
            | {
                name: replace(spec, page_size_padded=strip)
                for (name, spec), strip in zip(layers, strips, strict=False)
                if spec.page_size_bytes != strip
            },
        )
        for each, layers in zip(groups, ordered, strict=True)
    ]


def _paged(spec: Any) -> bool:
    return hasattr(spec, "num_kv_heads")


def _recurrent(spec: Any) -> bool:
    return hasattr(spec, "mamba_type")
