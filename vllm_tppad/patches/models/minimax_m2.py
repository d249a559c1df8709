"""MiniMax-M2 normalises its queries and keys over the heads of all ranks, in one fused call."""

from __future__ import annotations

from typing import TYPE_CHECKING

from vllm_tppad.patches.config.metadata import layouts_of, model_type_of
from vllm_tppad.patching import Patches
from vllm_tppad.runtime import norms

if TYPE_CHECKING:
    from vllm.config import VllmConfig

NORM = "vllm.model_executor.layers.minimax_rms_norm.rms_norm_tp:MiniMaxText01RMSNormTP"

patches = Patches()
patches.wrap(f"{NORM}.forward_qkv", "qkv")(norms.normalise_qk)


def is_needed(vllm_config: VllmConfig) -> bool:
    return model_type_of(vllm_config).startswith("minimax") and bool(layouts_of(vllm_config))
