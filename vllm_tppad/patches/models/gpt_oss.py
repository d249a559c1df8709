"""gpt-oss stores a layer's experts in one tensor, and slices it past the layer's own loader."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator
from fractions import Fraction
from typing import TYPE_CHECKING

from vllm_tppad.errors import Refused, WrongSize
from vllm_tppad.patches import slicing
from vllm_tppad.patches.config.metadata import layouts_of, model_type_of
from vllm_tppad.patches.corrections import note
from vllm_tppad.patches.expert_parallel import spares
from vllm_tppad.patches.expert_parallel.ranks import has_unequal_counts
from vllm_tppad.patches.records import expert_columns
from vllm_tppad.patching import Patches

if TYPE_CHECKING:
    from torch import Tensor, nn
    from vllm.config import VllmConfig
    from vllm.model_executor.models.gpt_oss import GptOssModel, GptOssRoutedExperts

    Weights = Iterable[tuple[str, Tensor]]

GPT_OSS = "vllm.model_executor.models.gpt_oss"
# In a tensor along an expert's columns: gate and up interleaved, a weight, packed values, or scales.
_ENTRIES_PER_COLUMN = (2, 1, Fraction(1, 2), Fraction(1, 8), Fraction(1, 16), Fraction(1, 32))

patches = Patches()


def is_needed(vllm_config: VllmConfig) -> bool:
    if model_type_of(vllm_config) != "gpt_oss":
        return False
    return bool(layouts_of(vllm_config)) or has_unequal_counts(vllm_config)


@patches.wrap(f"{GPT_OSS}:GptOssModel.load_weights", "weights")
def unstack_experts(original: Callable[..., set[str]], self: GptOssModel, weights: Weights) -> set[str]:
    """It takes equal shares of a stack of experts, but passes single experts to the layer.

    Remove when it passes stacks on too.
    """
    if any(expert_columns(layer.moe_config) for layer in spares.expert_layers(self)):
        weights = _one_expert_at_a_time(weights)
    return original(self, weights)


def _one_expert_at_a_time(weights: Weights) -> Iterator[tuple[str, Tensor]]:
    for name, tensor in weights:
        if stack := re.fullmatch(r"(.*\.mlp\.experts)\.(?:routed_experts\.)?(w13_\w+|w2_\w+)", name):
            for expert_id, expert in enumerate(tensor):
                yield f"{stack[1]}.{expert_id}.{stack[2]}", expert
        else:
            yield name, tensor


@patches.wrap(f"{GPT_OSS}:GptOssRoutedExperts._narrow_for_rank", "loaded_weight", "dim")
def narrow_expert(
    original: Callable[..., Tensor], self: GptOssRoutedExperts, loaded_weight: Tensor, dim: int
) -> Tensor:
    """It takes an equal share of an expert's columns. Remove when it asks the layer for its offset."""
    span = expert_columns(self.moe_config)
    if span is None or loaded_weight.shape[dim] == 1:
        return original(self, loaded_weight, dim)
    entries_per_column = Fraction(loaded_weight.shape[dim], span.total)
    if entries_per_column not in _ENTRIES_PER_COLUMN:
        raise WrongSize(f"has shape {tuple(loaded_weight.shape)}, but an expert has {span.total} columns")
    return slicing.take(loaded_weight, dim % loaded_weight.ndim, span.scaled(entries_per_column))


@patches.wrap(f"{GPT_OSS}:GptOssModel._load_weights_mxfp4", "ep_rank_end", "ep_rank_start", "weights")
@patches.wrap(f"{GPT_OSS}:GptOssModel._load_weights_other", "ep_rank_end", "ep_rank_start", "weights")
def load_own_experts(
    original: Callable[..., set[str]],
    self: GptOssModel,
    ep_rank_end: int,
    ep_rank_start: int,
    weights: Weights,
    *args: object,
) -> set[str]:
    """It takes `experts // ranks` experts, whatever the rank holds. Remove when it reads the expert map."""
    if (layer := spares.layer_with_unequal_counts(self)) is None:
        return original(self, ep_rank_end, ep_rank_start, weights, *args)
    experts = list(spares.local_experts(layer).values())

    def own_experts_first() -> Iterator[tuple[str, Tensor]]:
        for name, tensor in weights:
            if re.search(r"\.mlp\.experts\.\D", name):  # a stack, and not one numbered expert
                tensor = spares.restack(tensor, len(tensor), enumerate(experts))
            yield name, tensor

    return original(self, len(experts), 0, own_experts_first(), *args)


@patches.wrap(f"{GPT_OSS}:GptOssModel.__init__")
def inspect_model(original: Callable[..., None], self: GptOssModel, *args: object, **kwargs: object) -> None:
    """Says when `load_own_experts` changes what is loaded. Remove when that goes."""
    original(self, *args, **kwargs)
    if spares.layer_with_unequal_counts(self) is not None:
        note("Each rank loads its own experts of gpt-oss, although the ranks do not divide them.")


@patches.wrap(f"{GPT_OSS}:GptOssModel._load_weights_quark")
def refuse_quark(
    original: Callable[..., set[str]], self: GptOssModel, *args: object, **kwargs: object
) -> set[str]:
    """This loader assumes equal counts of experts too. Remove when it reads the expert map."""
    if (layer := spares.layer_with_unequal_counts(self)) is not None:
        experts, ranks = layer.moe_config.num_logical_experts, layer.moe_config.ep_size
        raise Refused(
            f"A Quark checkpoint of gpt-oss loads only on a number of expert-parallel ranks that divides its "
            f"{experts} experts, and there are {ranks}. Change the rank count."
        )
    return original(self, *args, **kwargs)


@patches.wrap(f"{GPT_OSS}:GptOssRoutedExperts.weight_loader", "expert_id", "return_success")
def load_spares_too(
    original: Callable[..., bool | None],
    self: GptOssRoutedExperts,
    param: nn.Parameter,
    loaded_weight: Tensor,
    weight_name: str,
    shard_id: str | None,
    expert_id: int,
    return_success: bool = False,
) -> bool | None:
    """Checkpoints with one tensor an expert have their own loader too. Remove when spare experts go."""

    def load(slot: int) -> bool | None:
        return original(self, param, loaded_weight, weight_name, shard_id, slot, return_success)

    if spares.has_spares(self) and shard_id in ("gpt_oss_w13", "gpt_oss_w2"):
        return spares.load_copies(load, self, expert_id, return_success)
    return load(expert_id)
