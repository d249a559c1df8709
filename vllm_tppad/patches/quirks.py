"""Models that cut, pad or multiply their weights themselves, past the layers' own code."""

import re
from collections.abc import Callable, Iterable, Iterator
from fractions import Fraction
from typing import Any

import torch

from vllm_tppad.errors import WrongSize
from vllm_tppad.patches import tensors
from vllm_tppad.patches.experts import span_of
from vllm_tppad.patches.scope import building
from vllm_tppad.patches.seams import Seams

seams = Seams()
GPT_OSS = "vllm.model_executor.models.gpt_oss"
Weights = Iterable[tuple[str, torch.Tensor]]


@seams.wrap(f"{GPT_OSS}:GptOssModel.load_weights", "weights")
def unstack_experts(original: Callable[..., Any], self: Any, weights: Weights) -> Any:
    """gpt-oss slices a stack of experts itself, but passes single experts to the layer."""

    def singly() -> Iterator[tuple[str, torch.Tensor]]:
        for name, stack in weights:
            found = re.fullmatch(r"(.*\.mlp\.experts)\.(?:routed_experts\.)?(w13_\w+|w2_\w+)", name)
            yield from (
                ((f"{found[1]}.{e}.{found[2]}", t) for e, t in enumerate(stack)) if found else [(name, stack)]
            )

    uneven = any(hasattr(module, "moe_config") and span_of(module) for module in self.modules())
    return original(self, singly() if uneven else weights)


@seams.wrap(f"{GPT_OSS}:GptOssRoutedExperts._narrow_for_rank", "loaded_weight", "dim")
def narrow_expert(original: Callable[..., Any], self: Any, loaded_weight: torch.Tensor, dim: int) -> Any:
    if not (span := span_of(self)) or loaded_weight.shape[dim] == 1:
        return original(self, loaded_weight, dim)
    entries = Fraction(loaded_weight.shape[dim], span.total)
    if entries not in (2, 1, Fraction(1, 2), Fraction(1, 8), Fraction(1, 16), Fraction(1, 32)):
        raise WrongSize(f"has shape {tuple(loaded_weight.shape)}, but an expert has {span.total} columns")
    return tensors.take(loaded_weight, dim % loaded_weight.ndim, span.scaled(entries))


@seams.wrap(
    "vllm.models.kimi_k3.nvidia.model:FusedMoEFactory", "intermediate_size", "intermediate_size_unpadded"
)
def unpad_experts(original: Callable[..., Any], **given: Any) -> Any:
    """Kimi-K3 pads its experts to 256 columns a rank, and asserts that TP divides their real width."""
    if building.get() and (real := given.get("intermediate_size_unpadded")):
        given.update(intermediate_size=real, intermediate_size_unpadded=None)
    return original(**given)


@seams.wrap("vllm.model_executor.kernels.linear.cute_dsl.gemm_rs_ar:GemmRsAr.can_run", "linear")
def keep_plain_all_reduce(original: Callable[..., bool], self: Any, linear: Any) -> bool:
    """Kimi-K3 and DeepSeek-V4.1 fuse a product with its sum if the rank's width suits. Ranks must agree."""
    cut = getattr(linear, "tppad", None)
    return (not cut or cut.even) and original(self, linear)
