"""Falcon-H1 scales parts of a projection's output, and finds them by dividing the model's sizes by TP."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from vllm_tppad.patches.config.metadata import layouts_of, model_type_of
from vllm_tppad.patching import Patches, override_attrs

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.model_executor.models.falcon_h1 import FalconH1MLP, FalconH1SSMDecoderLayer

FALCON = "vllm.model_executor.models.falcon_h1"

patches = Patches()


def is_needed(vllm_config: VllmConfig) -> bool:
    return model_type_of(vllm_config) == "falcon_h1" and bool(layouts_of(vllm_config))


@patches.wrap(f"{FALCON}:FalconH1MLP.__init__")
def find_gate(original: Callable[..., None], self: FalconH1MLP, *args: object, **kwargs: object) -> None:
    """It scales the first `intermediate_size // tp_size` columns. Remove when it asks its projection."""
    original(self, *args, **kwargs)
    self.intermediate_size = self.gate_up_proj.output_sizes[0]


@patches.wrap(f"{FALCON}:FalconH1SSMDecoderLayer._init_mup_vector")
def find_mixer_parts(original: Callable[..., None], self: FalconH1SSMDecoderLayer) -> None:
    """It takes the heads from the config. Remove when it asks its mixer, as it does for the groups."""
    with (
        override_attrs(self, {"d_ssm": self.mamba.intermediate_size}),
        override_attrs(self.config, {"mamba_n_heads": self.mamba.num_heads}),
    ):
        original(self)
