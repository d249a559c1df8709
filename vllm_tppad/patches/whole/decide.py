"""Decide which classes of a model to keep whole, before it is constructed."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from vllm_tppad.layout import known
from vllm_tppad.patches import classes
from vllm_tppad.patches.corrections import note
from vllm_tppad.patches.whole import probe
from vllm_tppad.patches.whole.choice import Choice

if TYPE_CHECKING:
    from torch import nn
    from vllm.config import ModelConfig, VllmConfig

    from vllm_tppad.layout.layout import Layout


def whole_classes(
    model_class: type[nn.Module],
    construct: Callable[[nn.Module], None],
    model_config: ModelConfig,
    layout: Layout,
    vllm_config: VllmConfig,
) -> set[type]:
    if layout.uneven() and _is_known_throughout(model_class, model_config):
        return set()
    choice = Choice(probe.run(model_class, construct, vllm_config), layout)
    multimodal = model_config.multimodal_config
    # The attribute is optional. In that mode a tower is whole too, but the ranks share out the images.
    if choice.has_tower and multimodal and getattr(model_class, "supports_encoder_tp_data", False):
        multimodal.mm_encoder_tp_mode = "data"
        note(f"The tower runs in --mm-encoder-tp-mode data, since {layout} cannot split it.")
        choice = Choice(probe.run(model_class, construct, vllm_config), layout)
    return choice.classes


def _is_known_throughout(model_class: type, model_config: ModelConfig) -> bool:
    """On the Transformers backend, the config's class says whose code will be built."""
    from vllm.model_executor.models.transformers.base import Base

    if not classes.is_known(model_class):
        return False
    config, path = model_config.hf_config, type(model_config.hf_config).__module__
    has_own_code = model_config.trust_remote_code and "auto_map" in vars(config)
    is_listed = known.is_of_transformers(path) and known.is_known(path) and not has_own_code
    return is_listed or not issubclass(model_class, Base)
