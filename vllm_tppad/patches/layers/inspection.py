"""Read off a class's code what it does, for the classes that no table names."""

import inspect
import re
import sys
from collections.abc import Callable, Iterator

from vllm_tppad.layout import families
from vllm_tppad.layout.families import HeadModuleSpec

_MODEL_CODE = ("vllm.model_executor.models.", "vllm.models.", "vllm.model_executor.layers.mamba.")
_RANK_OR_EXCHANGE = re.compile("parallel_rank|tp_rank|rank_in_group|all_gather|all_to_all")


def names_in(function: Callable[..., object]) -> tuple[str, ...]:
    """The globals and attributes that a function uses. A compiled function shows none."""
    function = inspect.unwrap(function)
    if inspect.ismethod(function):
        function = function.__func__
    return function.__code__.co_names if inspect.isfunction(function) else ()


def imported_classes(model_class: type) -> Iterator[type]:
    """The classes with a constructor of their own that this model could be made of."""
    own_modules = {base.__module__ for base in model_class.__mro__}
    for name, module in list(sys.modules.items()):
        if name not in own_modules and not name.startswith(_MODEL_CODE):
            continue
        for value in list(vars(module).values()):
            if isinstance(value, type) and value.__module__ == name and "__init__" in vars(value):
                yield value


def head_module_spec(cls: type) -> HeadModuleSpec | None:
    """How a class is split by heads, if it is."""
    if cls.__name__ in families.HEAD_MODULES:
        return families.HEAD_MODULES[cls.__name__]
    names = names_in(vars(cls)["__init__"])
    attends = any(name == "attn" or name.endswith("Attention") for name in names)
    return families.ATTENTION if attends and "QKVParallelLinear" in names else None


def knows_its_rank(cls: type) -> bool:
    """Whether any method asks for the rank, or gathers from the others. Both assume equal heads."""
    for base in cls.__mro__:
        if base.__name__ in families.HEAD_MODULES:  # it has been read
            continue
        for method in filter(inspect.isfunction, vars(base).values()):
            if any(_RANK_OR_EXCHANGE.search(name) for name in names_in(method)):
                return True
    return False
