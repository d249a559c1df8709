"""Routed experts that are split by width. The router, and which expert is which, never change."""

import functools
import inspect
from collections.abc import Callable
from fractions import Fraction
from typing import Any

import torch
from vllm.platforms import current_platform

from vllm_tppad.layout.formats import TRITON_FP8
from vllm_tppad.layout.spans import Span
from vllm_tppad.patches import tensors
from vllm_tppad.patches.scope import building
from vllm_tppad.patches.seams import Seams, arguments
from vllm_tppad.patches.shown import shown

seams = Seams()
MOE = "vllm.model_executor.layers.fused_moe"
_KNOWN_LOADERS = (
    "RoutedExperts.weight_loader",
    "GptOssRoutedExperts.weight_loader",
    "MoeWNA16Method.",
    "Mxfp4MoEMethod.",
)


def span_of(layer: Any) -> Span | None:
    """This rank's columns of each expert, unless stock vLLM splits them."""
    return getattr(layer.moe_config, "tppad", None)


@seams.wrap(f"{MOE}.config:FusedMoEConfig.__post_init__")
def resize(original: Callable[..., None], self: Any) -> None:
    build, ranks, width = building.get(), self.tp_size, int(self.intermediate_size)
    pads_itself = self.intermediate_size_per_partition_unpadded not in (None, width / ranks)
    if not build or ranks == 1 or pads_itself or self.intermediate_size_per_partition > 0:  # or is a copy
        return original(self)
    columns = build.layout.experts(width)
    spans = columns.spans(ranks, build.next_turn(("experts", width)))
    plain_and_even = columns.format.tile is None and columns.even(ranks)
    if not plain_and_even and any(span.built * ranks != width for span in spans):
        self.tppad = spans[self.tp_rank]
        self.intermediate_size = self.tppad.built * ranks
        self.intermediate_size_per_partition_unpadded = None
        # A rank with whole blocks could take a kernel that routes for itself, and break a near tie otherwise.
        if columns.slower_kernel(ranks) == TRITON_FP8 and current_platform.is_cuda_alike():
            self.moe_backend = "triton"
    original(self)


def _load(stacked: bool, original: Callable[..., None], self: Any, *args: Any, **kwargs: Any) -> None:
    if not (span := span_of(self)):
        return original(self, *args, **kwargs)
    call = arguments(original, self, *args, **kwargs)
    given, config = call.arguments, self.moe_config
    dim, loaded = given["shard_dim"], given["loaded_weight"]
    if loaded.ndim:
        length = given["expert_data"].shape[dim] // (config.w13_num_shards if stacked else 1)
        entries = Fraction(length, config.intermediate_size_per_partition)
        # Zeros in block FP8 take a scale of 1. Elsewhere the scale is 0, which cancels an integer's offset.
        block_scale = entries < 1 and getattr(self, "w2_weight", loaded).dtype == torch.float8_e4m3fn
        given["loaded_weight"] = tensors.take(loaded, dim, span.scaled(entries), int(block_scale))
        hidden = self._get_hidden_dim(dim, loaded.ndim)
        if hidden != dim and config.hidden_dim == config.hidden_dim_unpadded:  # vLLM accepts a short one
            tensors.check_length(loaded, hidden, given["expert_data"].shape[hidden])
    given["load_full"] = True
    original(*call.args, **call.kwargs)


@seams.wrap(f"{MOE}.routed_experts:RoutedExperts._load_w13", "expert_data", "shard_dim", "load_full")
def load_gate_or_up(original: Callable[..., None], self: Any, *args: Any, **kwargs: Any) -> None:
    _load(True, original, self, *args, **kwargs)


@seams.wrap(f"{MOE}.routed_experts:RoutedExperts._load_w2", "expert_data", "shard_dim", "load_full")
def load_down(original: Callable[..., None], self: Any, *args: Any, **kwargs: Any) -> None:
    _load(False, original, self, *args, **kwargs)


@seams.wrap(f"{MOE}.routed_experts:RoutedExperts.__init__")
def account(original: Callable[..., None], self: Any, *args: Any, **kwargs: Any) -> None:
    original(self, *args, **kwargs)
    if (build := building.get()) and span_of(self):
        for name, parameter in self.named_parameters(recurse=False):
            loader = getattr(parameter, "weight_loader", None)
            if (
                loader
                and parameter.ndim > 2
                and not inspect.unwrap(loader).__qualname__.startswith(_KNOWN_LOADERS)
            ):
                raise build.refuse(f"{self.layer_name}.{name} has a loader that assumes equal shards")


@seams.wrap("vllm.model_executor.layers.quantization.moe_wna16:MoeWNA16Method.get_weight_loader", "layer")
def load_zero_points(original: Callable[..., Any], layer: Any, weight_loader: Any) -> Callable[..., Any]:
    """This loader takes its own equal share of the zero points, so each share is made the rank's piece."""
    loader = original(layer, weight_loader)
    if not (span := span_of(layer)):
        return loader

    @functools.wraps(loader)
    def load(param: Any, loaded_weight: Any, weight_name: str, *args: Any, **kwargs: Any) -> Any:
        if "qzeros" not in weight_name or not layer.quant_config.has_zp:
            return loader(param, loaded_weight, weight_name, *args, **kwargs)
        zeros = loaded_weight.repeat_interleave(layer.group_size_div_factor, 0)  # groups x packed outputs
        dim, columns = (
            (0, layer.group_size) if "w2_" in weight_name else (1, 32 // layer.quant_config.weight_bits)
        )
        piece = tensors.take(zeros, dim, span.scaled(Fraction(1, columns)))
        with shown(layer, {"group_size_div_factor": 1}):
            return loader(
                param, torch.cat([piece] * layer.moe_config.tp_size, dim), weight_name, *args, **kwargs
            )

    return load
