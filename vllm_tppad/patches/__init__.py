"""Wrappers around vLLM's functions, one file for each seam."""

import functools
import importlib

from vllm_tppad.patches.seams import Seams

# Every uneven model needs the first kind. The second kind wraps code that only some models import.
_CORE = (
    "build",
    "attention",
    "linear",
    "loading",
    "experts",
    "vocabulary",
    "kv_cache",
    "kv_pool",
    "block_size",
    "peers",
)
_OCCASIONAL = ("transformers_backend", "lora", "norms", "quirks", "sparse_mla", "drafts")


def register() -> None:
    """Hook vLLM's configuration. Everything else is wrapped only once a model turns out to need it."""
    from vllm_tppad import corrections, wide_ep

    _seams("entry").install_on_import()
    corrections.seams().install_on_import()
    wide_ep.register()


@functools.cache
def activate() -> None:
    """This process has met an uneven model: wrap the rest of vLLM as it is imported."""
    for name in (*_CORE, *_OCCASIONAL):
        _seams(name).install_on_import()
    _seams("build").install()  # everything below hangs on this one


def require() -> None:
    """An uneven model is about to be built: raise if a seam that it needs has moved."""
    from vllm_tppad import corrections

    corrections.seams().install_imported()
    for name in _CORE:
        _seams(name).install()
    for name in _OCCASIONAL:
        _seams(name).install_imported()


def _seams(name: str) -> Seams:
    return importlib.import_module(f"{__name__}.{name}").seams
