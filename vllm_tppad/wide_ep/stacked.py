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

    def is_stacked(name: str) -> bool:
        _, found, rest = name.partition(".mlp.experts.")
        return bool(found) and not rest[0].isdigit()

    ours = ((name, weight[experts] if is_stacked(name) else weight) for name, weight in weights)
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
    """Llama 4 indexes the stack by slot. It reads only this rank's rows, so only those are written."""
    if loaded_weight.ndim == 3 and (layer := unevenly_split(self)) is not None and has_spares(layer):
        by_slot = loaded_weight.new_empty(layer.moe_config.num_experts, *loaded_weight.shape[1:])
        for slot, expert in local_experts(layer).items():
            by_slot[slot] = loaded_weight[expert]
        loaded_weight = by_slot
    return original(self, name, loaded_weight, *args, **kwargs)
