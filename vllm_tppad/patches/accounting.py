"""After a module that is split by heads is built: give each of its tensors an axis, or refuse the model."""

import functools
import inspect
from collections.abc import Callable
from fractions import Fraction

import torch
from torch import nn

from vllm_tppad.layout.families import Axes, Q
from vllm_tppad.layout.spans import Span
from vllm_tppad.patches import norms, tensors
from vllm_tppad.patches.scope import Build, Cache, HeadScope

# A quantisation method may convert a tensor first, but then passes it on to the linear's loader.
_FORWARDING = (
    "vllm.model_executor.layers.linear",
    "vllm.model_executor.layers.quantization.",
    "vllm.models.kimi_k3.",
)


def settle(build: Build, scope: HeadScope, module: nn.Module, prefix: str) -> None:
    from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
    from vllm.model_executor.layers.linear import LinearBase

    if scope.even:
        return
    replacements = norms.across_ranks(scope, module)
    for name in replacements:
        delattr(module, name)
    for name, parameter in module.named_parameters():
        owner = module.get_submodule(name.rpartition(".")[0])
        if axes := scope.block.parameters.get(name):
            _cut_before_loading(parameter, _spans(scope, axes, owner, parameter), len(scope.by_rank))
        elif not (
            _loaded_by(owner, parameter) if isinstance(owner, LinearBase) else _whole(scope, parameter)
        ):
            raise build.refuse(f"it is not known how {prefix}.{name} follows the heads")
    for name, norm in replacements.items():
        setattr(module, name, norm)
    for layer in module.modules():
        if isinstance(layer, AttentionLayerBase) and not scope.block.state:
            layer.tppad_heads = scope.span(Q).built
        if getattr(getattr(layer, "attn_backend", None), "name", None) == "FLASHINFER":
            raise build.refuse("--mm-encoder-attn-backend FLASHINFER assumes equal heads")
    if state := scope.block.state:
        per_head = {name: Fraction(getattr(module, name), scope.span(a).built) for name, a in state.items()}
        module.tppad_cache = [
            Cache({name: int(per_head[name] * getattr(spans, axis).built) for name, axis in state.items()})
            for spans in scope.by_rank
        ]


def _loaded_by(linear: nn.Module, parameter: nn.Parameter) -> bool:
    """Whether a linear's parameter comes through the linear's own loader, if that has to cut it."""
    loader = inspect.unwrap(getattr(parameter, "weight_loader", linear.weight_loader))
    return not getattr(linear, "tppad", None) or getattr(loader, "__module__", "").startswith(_FORWARDING)


def _whole(scope: HeadScope, parameter: nn.Parameter) -> bool:
    """Whether every rank holds all of a parameter. One with its own loader cuts itself up."""
    from vllm.model_executor.model_loader.weight_utils import default_weight_loader

    if parameter.ndim == 0:
        return True
    plain = getattr(parameter, "weight_loader", default_weight_loader) is default_weight_loader
    return plain and (scope.block.audited or parameter.numel() in (1, scope.rows[Q]))


def _spans(scope: HeadScope, axes: Axes, owner: nn.Module, parameter: nn.Parameter) -> list[Span]:
    if cut := getattr(owner, "tppad", None):  # a linear's parameter, with a loader of the model's own
        cut.loaded.update(range(len(cut.spans)))
        return list(cut.spans)
    span = scope.span(axes[0] or Q)
    padded = parameter.shape[0] == getattr(owner, "padded_heads", None)  # DeepSeek-V4's sinks
    return [span if padded else span.scaled(Fraction(parameter.shape[0], span.built))]


def _cut_before_loading(parameter: nn.Parameter, spans: list[Span], tp: int) -> None:
    """These loaders take an even share of a small tensor, so each share is made the rank's piece."""
    original: Callable[..., None] = parameter.weight_loader

    @functools.wraps(original)
    def load(param: nn.Parameter, loaded_weight: torch.Tensor, *part: int) -> None:
        tensor = loaded_weight.flatten() if param.ndim == 1 else loaded_weight
        pieces = tensors.take_each(tensor, 0, [spans[index] for index in part] or spans)
        original(param, torch.cat([piece for piece in pieces for _ in range(tp)]), *part)

    parameter.weight_loader = load
