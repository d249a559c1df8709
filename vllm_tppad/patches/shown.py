"""Show vLLM other values than the real ones for a while."""

from collections.abc import Iterator, Mapping, MutableMapping
from contextlib import contextmanager
from typing import Any


@contextmanager
def shown(holder: Any, values: Mapping[str, Any]) -> Iterator[None]:
    """Replace an object's attributes, or a mapping's items, and put the real ones back afterwards."""
    keyed = isinstance(holder, MutableMapping)
    real = {name: holder[name] if keyed else getattr(holder, name) for name in values}

    def assign(values: Mapping[str, Any]) -> None:
        for name, value in values.items():
            holder.__setitem__(name, value) if keyed else setattr(holder, name, value)

    assign(values)
    try:
        yield
    finally:
        assign(real)
