"""After a model is built: check that what lies between an MLP's projections treats each column alone.

Only then may ranks hold any run of its columns. What is not known to do so is refused.
"""

import inspect
from collections.abc import Callable, Iterator

from torch import nn

from vllm_tppad.layout import elementwise
from vllm_tppad.patches.layers.context import BuildContext
from vllm_tppad.patches.layers.inspection import names_in
from vllm_tppad.patches.records import linear_shards


def check(context: BuildContext, model: nn.Module) -> None:
    for name, module in model.named_modules():
        if type(module).__name__ in elementwise.MLPS or not any(map(_opens_mlp, module.children())):
            continue
        if unknown := sorted(set(_between_projections(module)) - elementwise.NAMES):
            raise context.refusal(
                f"It is not known whether {name} ({type(module).__name__}) treats each column alone, "
                f"since it uses {', '.join(unknown)}"
            )


def _opens_mlp(layer: nn.Module) -> bool:
    shards = linear_shards(layer)
    return shards is not None and shards.in_mlp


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


def _used_by(mlp: nn.Module, method: Callable[..., object]) -> Iterator[str]:
    """The names of whatever a method could mix columns with, or find its place among them by."""
    for name in names_in(method):
        if hasattr(nn.Module, name) or not hasattr(mlp, name):  # a global, or a tensor's method
            yield name
            continue
        value = getattr(mlp, name)
        if isinstance(value, nn.Module):
            yield from _classes(value)
        elif inspect.ismethod(value) and value != method:
            yield from _used_by(mlp, value)
        elif inspect.isroutine(value):
            yield value.__name__
        elif not isinstance(value, bool | float | str | None):  # an integer may be a width
            yield name


def _classes(module: nn.Module) -> Iterator[str]:
    from vllm.model_executor.layers.linear import LinearBase

    return (type(each).__name__ for each in module.modules() if not isinstance(each, LinearBase | nn.Linear))
