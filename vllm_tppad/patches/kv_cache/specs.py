"""Edit vLLM's descriptions of caches, for the engine and for workers."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple, TypeGuard

if TYPE_CHECKING:
    from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheGroup, KVCacheSpec, MambaSpec


class NamedSpec(NamedTuple):
    name: str
    spec: KVCacheSpec


def holds_tokens(spec: KVCacheSpec) -> TypeGuard[AttentionSpec]:
    from vllm.v1.kv_cache_interface import AttentionSpec

    return isinstance(spec, AttentionSpec)


def holds_state(spec: KVCacheSpec) -> TypeGuard[MambaSpec]:
    from vllm.v1.kv_cache_interface import MambaSpec

    return isinstance(spec, MambaSpec)


def with_layers(group: KVCacheGroup, replacements: Mapping[str, NamedSpec | None]) -> KVCacheGroup:
    """The group with some of its layers replaced by others at the group's block size, or dropped for None."""
    specs = {}
    for planned_name, planned in group.kv_cache_specs.items():
        replacement = replacements.get(planned_name, NamedSpec(planned_name, planned))
        if replacement is None:
            continue
        name, spec = replacement
        if not holds_tokens(spec):
            spec = replace(spec, block_size=planned.block_size, page_size_padded=planned.page_size_padded)
        elif spec.block_size != planned.block_size:
            spec = replace(spec, block_size=planned.block_size, page_size_padded=None)
        specs[name] = spec
    return replace(group, kv_cache_specs=specs)
