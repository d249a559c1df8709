"""ModelOpt's Llama 4 checkpoints keep the block scales of an expert's gate and up in one tensor."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from vllm_tppad.patches.config.metadata import model_type_of
from vllm_tppad.patches.corrections import note
from vllm_tppad.patches.records import expert_columns
from vllm_tppad.patching import Patches

if TYPE_CHECKING:
    from torch import Tensor, nn
    from vllm.config import VllmConfig
    from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts

EXPERTS = "vllm.model_executor.layers.fused_moe.routed_experts:RoutedExperts"

patches = Patches()


def is_needed(vllm_config: VllmConfig) -> bool:
    is_modelopt = (vllm_config.model_config.quantization or "").startswith("modelopt")
    return is_modelopt and model_type_of(vllm_config).startswith("llama4")


@patches.wrap(f"{EXPERTS}.weight_loader", "param", "loaded_weight", "weight_name", "shard_id", "expert_id")
def load_gate_then_up(
    original: Callable[..., bool | None],
    self: RoutedExperts,
    param: nn.Parameter,
    loaded_weight: Tensor,
    weight_name: str,
    shard_id: str,
    *args: object,
    **kwargs: object,
) -> bool | None:
    """vLLM gives a rank one run of that tensor's rows, where it needs a run of each half.

    Remove when it splits the tensor into gate and up first.
    """
    if not (weight_name.endswith("w13_weight_scale") and _holds_both(self, loaded_weight)):
        return original(self, param, loaded_weight, weight_name, shard_id, *args, **kwargs)
    note("Each rank gets its own columns of the experts' combined gate and up scales.")
    gate, up = loaded_weight.chunk(2, dim=-2)
    original(self, param, gate, weight_name, "w1", *args, **kwargs)
    return original(self, param, up, weight_name, "w3", *args, **kwargs)


def _holds_both(layer: RoutedExperts, scales: Tensor) -> bool:
    """Of experts that are split by width."""
    config = layer.moe_config
    if (
        config.tp_size == 1
        or not config.is_act_and_mul
        or "ModelOpt" not in type(layer.quant_method).__name__
    ):
        return False
    span = expert_columns(config)
    return scales.ndim > 1 and scales.shape[-2] == 2 * (span.total if span else config.intermediate_size)
