"""GLM-5.3-Flash's KDA stacks one row for each head among projections of 128 rows a head."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from vllm_tppad.patches.config.metadata import layouts_of, model_type_of
from vllm_tppad.patches.records import uneven_linear_shards
from vllm_tppad.patching import Patches

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.models.glm5next.common.kda import Glm5NextLinearAttention

_ALIGNMENT = 8  # a GEMM off multiples of 8 loses its tensor cores

patches = Patches()


def is_needed(vllm_config: VllmConfig) -> bool:
    return model_type_of(vllm_config).startswith("glm5_next") and bool(layouts_of(vllm_config))


@patches.wrap("vllm.models.glm5next.common.kda:Glm5NextLinearAttention.__init__")
def align_projection(
    original: Callable[..., None], self: Glm5NextLinearAttention, *args: object, **kwargs: object
) -> None:
    """vLLM assumes that a rank's heads are a multiple of 8. Remove when it pads these rows itself."""
    from vllm.config import get_current_vllm_config
    from vllm.model_executor.layers.linear import UnquantizedLinearMethod

    from vllm_tppad.runtime.linears import AlignedLinear

    original(self, *args, **kwargs)
    stock = self.in_proj_qkvbfg_a
    padding = -stock.output_size_per_partition % _ALIGNMENT
    is_plain = type(stock.quant_method) is UnquantizedLinearMethod
    has_adapters = get_current_vllm_config().lora_config is not None  # whose layers would return the zeros
    if padding and is_plain and uneven_linear_shards(stock) and not has_adapters:
        self.in_proj_qkvbfg_a = AlignedLinear(
            stock.input_size, stock.output_sizes, bias=False, prefix=stock.prefix, padding_size=padding
        )
