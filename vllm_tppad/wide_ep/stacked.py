"""Models that cut a rank's experts out of one stacked tensor themselves, bypassing the expert loader."""

from collections.abc import Callable, Iterable
from typing import Any

from vllm_tppad.errors import Refused
from vllm_tppad.patches.seams import Seams
from vllm_tppad.wide_ep.spares import expert_layers, has_spares, load_copies, local_experts

GPT_OSS = "vllm.model_executor.models.gpt_oss"
RANGE = ("ep_rank_end", "ep_rank_start", "weights")

seams = Seams()


def unevenly_split(model: Any) -> Any:
    """One of the model's `RoutedExperts`, if the ranks do not divide its real experts."""
    layers = expert_layers(model)
    return next((it for it in layers if it.moe_config.num_logical_experts % it.moe_config.ep_size), None)


def restack(stack: Any, length: int, places: Iterable[tuple[int, int]]) -> Any:
    """A stack with each expert in its given row. The loader reads no other row, so none is written."""
    moved = stack.new_empty(length, *stack.shape[1:])
    for row, expert in places:
        moved[row] = stack[expert]
    return moved


@seams.wrap(f"{GPT_OSS}:GptOssModel._load_weights_mxfp4", *RANGE)
@seams.wrap(f"{GPT_OSS}:GptOssModel._load_weights_other", *RANGE)
def load_gpt_oss(
    original: Callable[..., Any],
    self: Any,
    ep_rank_end: int,
    ep_rank_start: int,
    weights: Iterable[tuple[str, Any]],
    *args: Any,
) -> Any:
    """gpt-oss takes `experts // ranks` experts, whatever the rank holds. Hand it the right ones."""
    if (layer := unevenly_split(self)) is None:
        return original(self, ep_rank_end, ep_rank_start, weights, *args)
    experts = list(local_experts(layer).values())

    def ours_first(name: str, weight: Any) -> Any:
        _, found, rest = name.partition(".mlp.experts.")
        stacked = found and not rest[0].isdigit()
        return restack(weight, len(weight), enumerate(experts)) if stacked else weight

    ours = ((name, ours_first(name, weight)) for name, weight in weights)
    return original(self, len(experts), 0, ours, *args)


@seams.wrap(f"{GPT_OSS}:GptOssModel._load_weights_quark")
def refuse_quark(original: Callable[..., Any], self: Any, *args: Any, **kwargs: Any) -> Any:
    if (layer := unevenly_split(self)) is not None:
        raise Refused(
            f"A Quark checkpoint of gpt-oss loads only on a number of expert-parallel ranks that divides its "
            f"{layer.moe_config.num_logical_experts} experts, and there are {layer.moe_config.ep_size}."
        )
    return original(self, *args, **kwargs)


@seams.wrap(f"{GPT_OSS}:GptOssRoutedExperts.weight_loader", "expert_id", "return_success")
def load_gpt_oss_expert(
    original: Callable[..., Any],
    self: Any,
    param: Any,
    loaded_weight: Any,
    weight_name: str,
    shard_id: str | None,
    expert_id: int,
    return_success: bool = False,
) -> bool | None:
    """Its checkpoints with one tensor an expert have their own loader too."""

    def load(slot: int) -> bool | None:
        return original(self, param, loaded_weight, weight_name, shard_id, slot, return_success)

    if has_spares(self) and shard_id in ("gpt_oss_w13", "gpt_oss_w2"):
        return load_copies(load, self, expert_id, return_success)
    return load(expert_id)


@seams.wrap("vllm.model_executor.models.llama4:Llama4Model.load_moe_expert_weights", "loaded_weight")
def load_llama4(
    original: Callable[..., Any], self: Any, name: str, loaded_weight: Any, *args: Any, **kwargs: Any
) -> Any:
    """Llama 4 indexes the stack by slot, and the spares' slots lie past its end."""
    if loaded_weight.ndim == 3 and (layer := unevenly_split(self)) is not None and has_spares(layer):
        loaded_weight = restack(loaded_weight, layer.moe_config.num_experts, local_experts(layer).items())
    return original(self, name, loaded_weight, *args, **kwargs)
