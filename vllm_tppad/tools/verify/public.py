"""The engine's options as they may be published. Text may be a secret, unless its name says what it is."""

import dataclasses
import enum
import pickle
import re
from typing import Any

HIDDEN = "(hidden)"
_A_CHOICE = re.compile(r"(^|_)(backend|dtype|format|impl|layout|method|mode|policy|quantization|connector)$")
_A_SECRET = re.compile(r"(^|_)(token|key|secret|password)$", re.I)


def options(pickled: bytes) -> dict[str, Any]:
    """In a launcher's process, since some values are vLLM's objects."""
    return _public("", pickle.loads(pickled))


def _public(name: str, value: Any) -> Any:
    if _A_SECRET.search(name):
        return HIDDEN
    if isinstance(value, enum.Enum):
        return value.name
    if dataclasses.is_dataclass(value):
        value = _changed(value)
    if isinstance(value, dict):
        return {str(key): _public(str(key), each) for key, each in value.items()}
    if isinstance(value, list | tuple | set):
        return [_public(name, each) for each in value]
    if isinstance(value, str):
        return value if _A_CHOICE.search(name) else HIDDEN
    return value if isinstance(value, int | float | None) else HIDDEN


def _changed(config: Any) -> dict[str, Any]:
    """The fields of one of vLLM's configs that do not have their default."""
    changed = {}
    for field in dataclasses.fields(config):
        default = field.default if field.default_factory is dataclasses.MISSING else field.default_factory()
        value = getattr(config, field.name, None)
        if field.init and value is not None and value != default:
            changed[field.name] = value
    return changed
