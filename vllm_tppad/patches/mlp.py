"""After a model is built: check that what lies between an MLP's projections treats each column alone.

Only then may ranks hold any run of its columns. What is not known to do so is refused.
"""

import inspect
from collections.abc import Callable, Iterator
from typing import Any

from torch import nn

from vllm_tppad.layout import elementwise
from vllm_tppad.patches.attention import names_in
from vllm_tppad.patches.scope import Build


def audit(build: Build, model: nn.Module) -> None:
    for name, module in model.named_modules():
        if type(module).__name__ in elementwise.MLPS or not any(map(_opens_mlp, module.children())):
            continue
        if unknown := sorted(set(_between_projections(module)) - elementwise.NAMES):
            raise build.refuse(
                f"it is not known whether {name} ({type(module).__name__}) treats each column alone, "
                f"since it uses {', '.join(unknown)}"
            )


def _opens_mlp(layer: nn.Module) -> bool:
    cut = vars(layer).get("tppad")
    return getattr(cut, "in_mlp", False)


def _between_projections(mlp: nn.Module) -> Iterator[str]:
    from vllm.model_executor.layers.linear import RowParallelLinear

    children = list(mlp.children())
    sums = [index for index, child in enumerate(children) if isinstance(child, RowParallelLinear)]
    if not sums:
        yield "another module's projection"
    elif isinstance(mlp, nn.Sequential | nn.ModuleList):
        first = next(index for index, child in enumerate(children) if _opens_mlp(child))
        for child in children[first : sums[-1]]:
            yield from _classes(child)
    else:
        yield from _used_by(mlp, mlp.forward)


def _used_by(mlp: nn.Module, method: Callable[..., Any]) -> Iterator[str]:
    """The names of whatever a method could mix columns with, or find its place among them by."""
    for name in names_in(method):
        if hasattr(nn.Module, name) or not hasattr(mlp, name):  # a global, or a tensor's method
            yield name
        elif isinstance(value := getattr(mlp, name), nn.Module):
            yield from _classes(value)
        elif inspect.ismethod(value) and value != method:
            yield from _used_by(mlp, value)
        elif not isinstance(value, bool | float | str | None):  # an integer may be a width
            yield getattr(value, "__name__", name)


def _classes(module: nn.Module) -> Iterator[str]:
    from vllm.model_executor.layers.linear import LinearBase

    return (type(each).__name__ for each in module.modules() if not isinstance(each, LinearBase | nn.Linear))
