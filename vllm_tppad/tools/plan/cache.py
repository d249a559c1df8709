"""Keep a survey on disk, since importing vLLM and building take seconds and the rest takes none."""

import contextlib
import hashlib
import json
import os
import pickle
from collections.abc import Callable, Iterable
from importlib import metadata
from pathlib import Path

import vllm_tppad
from vllm_tppad.tools.models import CONFIG, ModelSource
from vllm_tppad.tools.plan.survey import Survey


def cached(make: Callable[[], Survey], model: ModelSource, *inputs: object) -> Survey:
    """A survey is made again after any change to the model's files, vLLM's variables or the code."""
    beside = [] if model.on_hub else [f for f in Path(model.location).iterdir() if f.name != CONFIG]
    key = (
        inputs,
        json.dumps(model.config, sort_keys=True),
        model.location if model.on_hub else _stamps(f for f in beside if f.suffix in (".json", ".py")),
        sorted((name, value) for name, value in os.environ.items() if name.startswith("VLLM_")),
        metadata.version("vllm"),
        _stamps(Path(vllm_tppad.__file__).parent.rglob("*.py")),
    )
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "vllm-tppad")
    file = folder / f"{hashlib.sha256(repr(key).encode()).hexdigest()}.pickle"
    with contextlib.suppress(OSError, EOFError, pickle.UnpicklingError):  # absent, or half written
        return pickle.loads(file.read_bytes())
    survey = make()
    with contextlib.suppress(OSError):  # a read-only home only costs time
        if survey.built:
            folder.mkdir(0o700, parents=True, exist_ok=True)
            file.write_bytes(pickle.dumps(survey))
    return survey


def _stamps(files: Iterable[Path]) -> list[tuple[str, int]]:
    return sorted((file.name, file.stat().st_mtime_ns) for file in files if file.exists())
