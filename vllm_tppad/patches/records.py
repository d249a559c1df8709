"""Where a worker keeps its shard plans, and how a layer's record in one is found."""

from __future__ import annotations

from contextvars import ContextVar
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from vllm.model_executor.layers.fused_moe.config import FusedMoEConfig

    from vllm_tppad.layout.layout import Layout
    from vllm_tppad.layout.shard_plan import LayerShards, LinearShards, ShardPlan
    from vllm_tppad.layout.spans import Span
    from vllm_tppad.patches.layers.context import BuildContext

_ATTRIBUTE = "tppad_shards"  # the only one that we add to vLLM's layers

plans: list[ShardPlan] = []  # of this process's model and its draft, once they are built
building: ContextVar[BuildContext | None] = ContextVar("building", default=None)


def keep(plan: ShardPlan) -> None:
    """For the life of the process, or until the same model is built again."""
    plans[:] = [*(other for other in plans if other.layout != plan.layout), plan]


def plan_of(layout: Layout) -> ShardPlan | None:
    return next((plan for plan in plans if plan.layout == layout), None)


def record(plan: ShardPlan, layer: object, name: str) -> LayerShards:
    """The layer's record, which is added to the plan if it has none yet."""
    if _ATTRIBUTE not in vars(layer):
        vars(layer)[_ATTRIBUTE] = plan.add_layer(name)
    return vars(layer)[_ATTRIBUTE]


def shards_of(layer: object) -> LayerShards | None:
    """None for a layer that the plugin had no part in."""
    return vars(layer).get(_ATTRIBUTE)


def linear_shards(layer: object) -> LinearShards | None:
    """None unless it is a linear that is split over the ranks."""
    shards = shards_of(layer)
    return shards.linear if shards else None


def uneven_linear_shards(layer: object) -> LinearShards | None:
    shards = linear_shards(layer)
    return shards if shards and not shards.even else None


def expert_columns(moe_config: FusedMoEConfig) -> Span | None:
    """This rank's columns of each expert, unless stock vLLM splits them."""
    shards = shards_of(moe_config)
    return shards.expert_columns if shards else None
