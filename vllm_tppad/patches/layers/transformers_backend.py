"""Models that vLLM builds from transformers' own classes, whose linears it then replaces one by one.

Their attention infers its head count from the tensors, so only the replacements need to know the layout.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING

from vllm_tppad.layout import families
from vllm_tppad.layout.model import attention_spec
from vllm_tppad.patches.config.metadata import layout_of, model_class_of, models_of
from vllm_tppad.patches.layers import attention, audit_heads, inspection
from vllm_tppad.patches.layers.context import BuildContext
from vllm_tppad.patches.records import building, linear_shards
from vllm_tppad.patching import Patches, override_attrs

if TYPE_CHECKING:
    from torch import nn
    from vllm.config import ModelConfig, VllmConfig
    from vllm.model_executor.models.transformers.base import Base
    from vllm.model_executor.models.transformers.fusers.glu import GLUFuser

BACKEND = "vllm.model_executor.models.transformers"
_HEAD_COUNTS = {*families.ATTENTION.query, *families.ATTENTION.kv}

patches = Patches()


def is_needed(vllm_config: VllmConfig) -> bool:
    return any(layout_of(config) and _uses_backend(config) for config in models_of(vllm_config))


def _uses_backend(model_config: ModelConfig) -> bool:
    """The registry also maps some architectures of its own to the backend's classes."""
    return any(base.__name__.startswith("Transformers") for base in model_class_of(model_config).__mro__)


@patches.wrap(f"{BACKEND}.base:Base.recursive_replace", "root", "prefix")
def find_heads(original: Callable[..., None], self: Base, root: nn.Module, prefix: str) -> None:
    """vLLM splits each linear alone, with no word of heads. Remove when it splits attention as a whole."""
    from vllm.model_executor.models.transformers.fusers.attention import AttentionFuser

    if context := building.get():
        for name, module in root.named_modules(prefix=prefix):
            if type(module).__name__ in families.PACKED_MLPS:
                context.packed_mlps.add(name)
            elif "config" in vars(module) and AttentionFuser.match(None, module):
                _partition_heads(context, module, name)
    original(self, root, prefix)


def _partition_heads(context: BuildContext, built: nn.Module, name: str) -> None:
    sizes = attention.ConstructorSizes({"config": built.config, "head_dim": vars(built).get("head_dim")})
    spec = replace(attention_spec(sizes.get), norms=families.QK_NORMS)
    module = attention.partition_heads(context, spec, sizes, name, resized=False)
    context.transformers_modules[name] = module
    reads_head_count = not _HEAD_COUNTS.isdisjoint(inspection.names_in(built.forward))
    has_packed_qkv = "q_proj" not in dict(built.named_children())  # then vLLM rewrites the head count
    if reads_head_count and not has_packed_qkv and not module.even:
        raise context.refusal(f"{type(built).__name__} reshapes by the whole model's head count")


@patches.wrap(f"{BACKEND}.fusers.glu:GLUFuser.validate", "vllm_config")
def fuse_any_width(
    original: Callable[..., bool], self: GLUFuser, module: nn.Module, vllm_config: VllmConfig
) -> bool:
    """vLLM leaves gate and up unfused if TP does not divide them, and then a shared expert is not split.

    Remove when linears take each rank's size.
    """
    if building.get() is None:
        return original(self, module, vllm_config)
    with override_attrs(vllm_config.parallel_config, {"tensor_parallel_size": 1}):
        return original(self, module, vllm_config)


@patches.wrap(f"{BACKEND}.base:Base._create_attention_instances", "prefix")
def audit_attention(original: Callable[..., None], self: Base, prefix: str = "") -> None:
    """vLLM assumes here that it has split every attention module equally. Remove when `find_heads` goes."""
    context = building.get()
    if context is None:
        return original(self, prefix)
    uneven = {name: module for name, module in context.transformers_modules.items() if not module.even}
    for name, module in uneven.items():
        built = self.get_submodule(name)
        split_dims = {shards.dim for layer in built.modules() if (shards := linear_shards(layer))}
        if split_dims != {"output_dim", "input_dim"}:
            raise context.refusal(f"vLLM does not split the projections of {name} by heads")
        sinks = dict(built.named_parameters(recurse=False)).get("sinks")
        if sinks is not None:
            sinks.data = sinks.new_empty(module.span(families.Q).padded_size)
        context.transformers_modules[f"{prefix}.{name}"] = module  # as vLLM names its attention layers
    original(self, prefix)
    for name, module in uneven.items():
        audit_heads.audit_parameters(context, module, self.get_submodule(name), name)
    context.transformers_modules.clear()
