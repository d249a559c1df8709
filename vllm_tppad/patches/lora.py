"""An adapter's matrices follow the spans of the layer that they adapt."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch

from vllm_tppad.errors import WrongSize
from vllm_tppad.layout.spans import Span
from vllm_tppad.patches import tensors
from vllm_tppad.patches.experts import span_of
from vllm_tppad.patches.linear import Cut
from vllm_tppad.patches.seams import Seams
from vllm_tppad.patches.shown import shown

seams = Seams()
COLUMN = "vllm.lora.layers.column_parallel_linear"
EXPERTS = "vllm.lora.layers.fused_moe"


def _cut(layer: Any) -> Cut | None:
    cut = getattr(layer.base_layer, "tppad", None)
    return cut if cut and not cut.even else None


def _take(name: str, matrix: torch.Tensor, dim: int, spans: Sequence[Span]) -> torch.Tensor:
    if not matrix.any():  # vLLM warms up with adapters of zeros, which have the rank's own sizes
        return matrix.narrow(dim, 0, 0)
    try:
        return torch.cat(tensors.take_each(matrix, dim, spans), dim)
    except WrongSize as error:
        raise WrongSize(f"The adapter's matrix for {name} {error}") from None


@seams.wrap(f"{COLUMN}:ColumnParallelLinearWithLoRA.slice_lora_b", "lora_b")
@seams.wrap(f"{COLUMN}:MergedColumnParallelLinearWithLoRA.slice_lora_b", "lora_b")
@seams.wrap(f"{COLUMN}:QKVParallelLinearWithLoRA.slice_lora_b", "lora_b")
def slice_outputs(original: Callable[..., Any], self: Any, lora_b: Any) -> Any:
    if not (cut := _cut(self)):
        return original(self, lora_b)
    name = self.base_layer.prefix
    if isinstance(lora_b, torch.Tensor):
        return _take(name, lora_b, 0, cut.spans)
    return [b if b is None else _take(name, b, 0, [span]) for b, span in zip(lora_b, cut.spans, strict=True)]


@seams.wrap("vllm.lora.layers.row_parallel_linear:RowParallelLinearWithLoRA.slice_lora_a", "lora_a")
def slice_inputs(original: Callable[..., Any], self: Any, lora_a: torch.Tensor) -> Any:
    cut = _cut(self)
    return _take(self.base_layer.prefix, lora_a, 1, cut.spans) if cut else original(self, lora_a)


@seams.wrap(f"{COLUMN}:MergedColumnParallelLinearWithLoRA.expand_packed_lora")
@seams.wrap(f"{COLUMN}:MergedColumnParallelLinearVariableSliceWithLoRA.set_lora")
def unstack(original: Callable[..., Any], self: Any, *args: Any, **kwargs: Any) -> Any:
    """These split a stacked matrix by the layer's sizes, which have to be the real ones."""
    if not (cut := _cut(self)):
        return original(self, *args, **kwargs)
    real = {"output_sizes": [span.total for span in cut.spans]}
    with shown(self, real), shown(self.base_layer, real):
        return original(self, *args, **kwargs)


@seams.wrap(f"{EXPERTS}:FusedMoEWithLoRA._slice_w2_a")
def slice_expert_inputs(original: Callable[..., Any], self: Any, matrix: torch.Tensor) -> Any:
    span = span_of(self)
    return _take("the experts' down projection", matrix, 2, [span]) if span else original(self, matrix)


@seams.wrap(f"{EXPERTS}:FusedMoEWithLoRA._slice_w13_b")
def slice_expert_outputs(original: Callable[..., Any], self: Any, matrix: torch.Tensor) -> Any:
    span = span_of(self)
    return _take("the experts' gate or up projection", matrix, 1, [span]) if span else original(self, matrix)


@seams.wrap(f"{EXPERTS}:FusedMoE3DWithLoRA._slice_w13_b")
def slice_stacked_expert_outputs(original: Callable[..., Any], self: Any, matrix: torch.Tensor) -> Any:
    if not (span := span_of(self)):
        return original(self, matrix)
    span = replace(span, built=self.intermediate_size_per_partition)  # as the kernel rounded it up
    interleaved = self._base_model == "GptOssForCausalLM"
    return _take(
        "the experts' gate and up projections", matrix, 1, [span.scaled(2)] if interleaved else [span] * 2
    )
