"""Give every rank the same number of experts, where the all-to-all backend needs it.

Spares take the ids after the last real expert. The router has no logit for them, so no token arrives.
Each is loaded as a copy of a real expert: quantised layers take maxima across their experts and check that
scales agree, and a copy disturbs neither, as zeros or unwritten memory would.
"""

from collections.abc import Callable
from typing import Any

from vllm_tppad.corrections import note
from vllm_tppad.errors import Refused
from vllm_tppad.patches.seams import Seams
from vllm_tppad.wide_ep import deepep
from vllm_tppad.wide_ep.ranks import ep_size, needs_equal_counts

MOE = "vllm.model_executor.layers.fused_moe"
LOADER = "vllm.model_executor.model_loader.default_loader"

seams = Seams()


def has_spares(layer: Any) -> bool:
    """Whether this `RoutedExperts` has slots that are neither real experts nor EPLB's replicas."""
    moe = layer.moe_config
    return moe.num_experts > moe.num_logical_experts and not moe.moe_parallel_config.enable_eplb


def expert_layers(model: Any) -> list[Any]:
    from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts

    return [module for module in model.modules() if isinstance(module, RoutedExperts)]


def local_experts(layer: Any) -> dict[int, int]:
    """This rank's slots, in order, and the real expert that fills each."""
    moe, is_local = layer.moe_config, layer.expert_map_manager.is_local_expert
    return {slot: slot % moe.num_logical_experts for slot in range(moe.num_experts) if is_local(slot)}


@seams.wrap(f"{MOE}.layer:determine_expert_counts")
def add_spares(original: Callable[..., Any], *args: Any, **kwargs: Any) -> tuple[int, int, int]:
    from vllm.config import get_current_vllm_config_or_none

    slots, experts, fused_shared = original(*args, **kwargs)
    config = get_current_vllm_config_or_none()
    if config is None or not needs_equal_counts(parallel := config.parallel_config):
        return slots, experts, fused_shared
    ranks = ep_size(parallel)
    if spares := deepep.spare_experts(slots, ranks):
        if obstacle := obstacle_to_spares(config, fused_shared):
            raise Refused(
                f"{parallel.all2all_backend} needs equal expert counts, {slots} experts do not divide among "
                f"{ranks} ranks, and spares cannot be added to a layer with {obstacle}. Use a rank count "
                f"that divides {slots}, or pass --all2all-backend allgather_reducescatter."
            )
        each = (slots + spares) // ranks
        note(
            f"Added {spares} spare experts, which no token reaches, "
            f"so that each of {ranks} ranks holds {each}."
        )
    return slots + spares, experts, fused_shared


def obstacle_to_spares(config: Any, fused_shared: int) -> str | None:
    """What else in this layer counts on the number of its slots."""
    from vllm.model_executor.layers.fused_moe.expert_substitution import get_expert_substitution_spec

    if config.parallel_config.enable_eplb:  # vLLM evens out the layers that it balances with replicas
        return "--enable-eplb"
    if config.lora_config is not None:
        return "--enable-lora"
    if fused_shared:
        return "fused shared experts"
    if config.model_config is not None and get_expert_substitution_spec(config.model_config) is not None:
        return "substituted experts"
    return None


def load_copies(load: Callable[[int], Any], layer: Any, expert_id: int, return_success: bool) -> bool | None:
    """Load an expert and its spares, once each: online quantisation counts the elements that arrive.

    Some of vLLM's loaders take the spares for replicas and offer them too. Those offers are declined.
    """
    moe = layer.moe_config
    real = expert_id < moe.num_logical_experts
    slots = deepep.copies(expert_id, moe.num_logical_experts, moe.num_experts) if real else ()
    loaded = [load(slot) for slot in slots]
    return any(loaded) if return_success else None


@seams.wrap(f"{MOE}.routed_experts:RoutedExperts.weight_loader", "expert_id", "return_success")
def load_expert(
    original: Callable[..., Any],
    self: Any,
    param: Any,
    loaded_weight: Any,
    weight_name: str,
    shard_id: str,
    expert_id: int,
    return_success: bool = False,
) -> bool | None:
    def load(slot: int) -> bool | None:
        return original(self, param, loaded_weight, weight_name, shard_id, slot, return_success)

    # A tensor with no expert id, or with three axes, holds all of this rank's slots: see `stacked`.
    if not has_spares(self) or expert_id is None or loaded_weight.ndim == 3:
        return load(expert_id)
    return load_copies(load, self, expert_id, return_success)


@seams.wrap(f"{LOADER}:DefaultModelLoader._init_ep_weight_filter", "model")
def filter_weights(original: Callable[..., None], self: Any, model: Any, *args: Any, **kwargs: Any) -> None:
    """`--enable-ep-weight-filter` works out a rank's experts from the config, which shows no spares."""
    original(self, model, *args, **kwargs)
    if self.local_expert_ids is not None and any(map(has_spares, layers := expert_layers(model))):
        self.local_expert_ids = {expert for layer in layers for expert in local_experts(layer).values()}
