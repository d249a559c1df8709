"""Gemma-3n keeps the gates that lie far above their mean. vLLM takes that mean over one rank's columns."""

from collections.abc import Callable
from typing import Any

from vllm_tppad.corrections import note
from vllm_tppad.patches.seams import Seams, arguments

seams = Seams()


@seams.wrap("vllm.model_executor.models.gemma3n:Gemma3nMLP.__init__", "intermediate_size")
def inspect_layer(original: Callable[..., None], self: Any, *args: Any, **kwargs: Any) -> None:
    from vllm.model_executor.layers.activation import GeluAndMulSparse

    from vllm_tppad.patches.norms import SparseGeluAcrossRanks

    original(self, *args, **kwargs)
    if isinstance(self.act_fn, GeluAndMulSparse) and self.down_proj.tp_size > 1:
        width = arguments(original, self, *args, **kwargs).arguments["intermediate_size"]
        self.act_fn = SparseGeluAcrossRanks(self.act_fn, width)
        note("Gemma-3n's sparse GELU takes its mean and deviation over the columns of all ranks.")
