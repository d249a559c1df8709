"""Gemma-3n keeps the gates that lie far above their mean."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from vllm_tppad.patches.config.metadata import model_type_of
from vllm_tppad.patches.corrections import note
from vllm_tppad.patching import Patches, bind_arguments

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.model_executor.models.gemma3n import Gemma3nMLP

patches = Patches()


def is_needed(vllm_config: VllmConfig) -> bool:
    is_split = vllm_config.parallel_config.tensor_parallel_size > 1
    return is_split and model_type_of(vllm_config).startswith("gemma3n")


@patches.wrap("vllm.model_executor.models.gemma3n:Gemma3nMLP.__init__", "intermediate_size")
def inspect_layer(original: Callable[..., None], self: Gemma3nMLP, *args: object, **kwargs: object) -> None:
    """vLLM takes that mean over one rank's columns. Remove when it takes it over all."""
    from vllm.model_executor.layers.activation import GeluAndMulSparse

    from vllm_tppad.runtime.norms import SparseGeluAcrossRanks

    original(self, *args, **kwargs)
    if isinstance(self.act_fn, GeluAndMulSparse) and self.down_proj.tp_size > 1:
        width = bind_arguments(original, self, *args, **kwargs).arguments["intermediate_size"]
        self.act_fn = SparseGeluAcrossRanks(self.act_fn, width)
        note("Gemma-3n's sparse GELU takes its mean and deviation over the columns of all ranks.")
