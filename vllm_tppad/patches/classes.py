"""Look vLLM's classes up in the tables, and walk the modules that a model's own code defines."""

from __future__ import annotations

import sys
from collections.abc import Iterator

from torch import nn

from vllm_tppad.layout import families, known
from vllm_tppad.layout.families import HeadModuleSpec

_WITH_HEADS = ("vllm.model_executor.models.", "vllm.models.", "vllm.model_executor.layers.mamba.")


def paths_of(cls: type) -> list[str]:
    """The dotted paths of a class, and of the modules among its bases."""
    return [f"{base.__module__}.{base.__name__}" for base in cls.__mro__ if issubclass(base, nn.Module)]


def is_known(cls: type) -> bool:
    return all(map(known.is_known, paths_of(cls)))


def is_in_tree(cls: type) -> bool:
    return all(map(known.is_in_tree, paths_of(cls)))


def assumes_equal_shards(cls: type) -> bool:
    return any(map(known.assumes_equal_shards, paths_of(cls)))


def imported() -> Iterator[type]:
    """The known classes of vLLM's models that are imported, and have a constructor of their own."""
    for name, module in list(sys.modules.items()):
        if not name.startswith(_WITH_HEADS):
            continue
        for value in list(vars(module).values()):
            is_defined_here = isinstance(value, type) and value.__module__ == name
            if (
                is_defined_here
                and issubclass(value, nn.Module)
                and "__init__" in vars(value)
                and is_known(value)
            ):
                yield value


def head_module_spec(cls: type) -> HeadModuleSpec | None:
    """How a known class is split by heads, if it is."""
    for base in cls.__mro__:
        if base.__name__ in families.HEAD_MODULES:
            return families.HEAD_MODULES[base.__name__]
    return families.ATTENTION if cls.__name__.endswith("Attention") else None


def parts(module: nn.Module) -> Iterator[nn.Module]:
    """A module's children, with the contents of plain containers in their place."""
    for child in module.children():
        if type(child) in (nn.ModuleDict, nn.ModuleList, nn.Sequential):
            yield from parts(child)
        else:
            yield child
