"""GLM-5.3-Flash has a KDA projection with one row for each head, and decode kernels for equal shards."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from vllm_tppad.layout.model import LANGUAGE_LAYERS
from vllm_tppad.patches.config.metadata import layouts_of, model_type_of
from vllm_tppad.patches.kernels.aligned_rows import aligned
from vllm_tppad.patches.records import building
from vllm_tppad.patching import Patches

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.models.glm5next.common.kda import Glm5NextLinearAttention

patches = Patches()


def is_needed(vllm_config: VllmConfig) -> bool:
    return model_type_of(vllm_config).startswith("glm5_next") and bool(layouts_of(vllm_config))


@patches.wrap("vllm.models.glm5next.common.kda:Glm5NextLinearAttention.__init__")
def align_projection(
    original: Callable[..., None], self: Glm5NextLinearAttention, *args: object, **kwargs: object
) -> None:
    """vLLM assumes that a rank's heads are a multiple of 8. Remove when it pads these rows itself."""
    original(self, *args, **kwargs)
    self.in_proj_qkvbfg_a = aligned(self.in_proj_qkvbfg_a)


@patches.wrap("vllm.models.glm5next.nvidia.specialized_decode.runtime:_unsupported_deployment")
def pass_over_specialized_decode(original: Callable[..., list[str]], vllm_config: VllmConfig) -> list[str]:
    """vLLM takes it unasked at TP 4 and 8, and assumes an even split. Remove when it asks the layers."""
    context = building.get()
    is_uneven = context is not None and context.layout.uneven(LANGUAGE_LAYERS)
    return original(vllm_config) + (["unequal shards"] if is_uneven else [])
