"""Unquantised routed experts in plain torch."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from vllm.model_executor.layers.fused_moe.activation import ApplyMoEActivationConfig, MoEActivation
from vllm.model_executor.layers.fused_moe.experts.cpu_moe import CPUUnquantizedExperts
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": lambda x: functional.gelu(x, approximate="tanh"),
    "relu2": lambda x: x.relu() ** 2,
}


def install() -> None:
    CPUUnquantizedExperts.apply = apply
    CPUUnquantizedExperts.process_weights_after_loading = lambda self, layer: None  # no packing, no padding
    CPUUnquantizedExperts._supports_grouped_gemm = staticmethod(lambda moe_config: (True, None))
    MoERunner._select_forward = _opaque_forward


def _opaque_forward(runner: MoERunner) -> Callable[..., Any]:
    """The custom op that GPUs go through, since dynamo cannot trace a loop over the chosen experts."""
    return torch.ops.vllm.moe_forward if runner._shared_experts is None else torch.ops.vllm.moe_forward_shared


def activate(x: Tensor, activation: MoEActivation, limit: float | None = None) -> Tensor:
    """What lies between an expert's two products. `limit` clamps the gate and its partner."""
    if activation is MoEActivation.SWIGLUOAI:
        gate, up = x.unflatten(-1, (-1, 2)).clamp(max=7).unbind(-1)
        return gate * (1.702 * gate).sigmoid() * (up.clamp(min=-7) + 1)
    function = _ACTIVATIONS[activation.value.removesuffix("_no_mul")]
    if not activation.is_gated:
        return function(x)
    gate, up = x.chunk(2, -1)
    if limit is not None:
        gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
    return function(gate) * up


def apply(
    self: CPUUnquantizedExperts,
    output: Tensor,
    hidden_states: Tensor,
    w1: Tensor,
    w2: Tensor,
    topk_weights: Tensor,
    topk_ids: Tensor,
    activation: MoEActivation,
    expert_map: Tensor | None,
    apply_router_weight_on_input: bool,
    **workspaces: Any,
) -> None:
    limit = ApplyMoEActivationConfig.from_configs(self.moe_config, self.quant_config).clamp_limit
    chosen = topk_ids if expert_map is None else expert_map[topk_ids]
    results = hidden_states.new_zeros(*chosen.shape, w2.size(1))  # [token, choice, hidden]
    for expert in set(chosen.flatten().tolist()) - {-1}:
        tokens, choices = torch.where(chosen == expert)
        x = functional.linear(hidden_states[tokens], w1[expert], _row(self.w1_bias, expert))
        x = activate(x, activation, limit)
        results[tokens, choices] = functional.linear(x, w2[expert], _row(self.w2_bias, expert))
    output.copy_((results if apply_router_weight_on_input else results * topk_weights.unsqueeze(-1)).sum(1))


def _row(biases: Tensor | None, expert: int) -> Tensor | None:
    return None if biases is None else biases[expert]
