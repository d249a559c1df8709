"""Imported by a launcher's parent, so that its forks need not import a model's code again and again."""

import contextlib
import importlib

from vllm.model_executor.models.registry import ModelRegistry

_MODULES = {model.module_name for model in ModelRegistry.models.values()}
_MODULES |= {"vllm.v1.attention.backends.flashinfer", "vllm.v1.attention.backends.triton_attn"}
for _name in sorted(_MODULES):
    with contextlib.suppress(Exception):  # then the model's own build fails, and says why
        importlib.import_module(_name)
