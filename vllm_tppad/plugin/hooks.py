"""The patches that every process gets. To keep registering quick, they import the rest when called."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING

from vllm_tppad.patches import corrections, records
from vllm_tppad.patches.config.metadata import layout_of, layouts_of
from vllm_tppad.patching import Patches, logger, override_attrs, versions
from vllm_tppad.patching.patch import installed_patches
from vllm_tppad.plugin import features

if TYPE_CHECKING:
    from torch import nn
    from vllm.config import ModelConfig, ParallelConfig, VllmConfig
    from vllm.model_executor.model_loader.base_loader import BaseModelLoader
    from vllm.v1.worker.worker_base import WorkerWrapperBase

VERIFY_MODEL = "vllm.config.model:ModelConfig.verify_with_parallel_config"
VERIFY_ENGINE = "vllm.config.vllm:VllmConfig.__post_init__"

patches = Patches()


@functools.cache
def install_corrections() -> None:
    """This process has made a config, or has been sent one."""
    for feature in features.with_any_layout():
        feature.patches.install_on_import()


@functools.cache
def install_layout_patches() -> None:
    """This process has met an uneven layout. Pickled layouts call this too, before any plugin is loaded."""
    from vllm_tppad.patches.layers import model

    if not versions.may_patch():
        raise versions.refusal("an uneven layout")
    for feature in features.with_uneven_layouts():
        feature.patches.install_on_import()
    # Without these two, nothing would notice that the others are missing.
    patches.install()
    model.patches.install()


@patches.wrap(VERIFY_MODEL, "parallel_config")
def decide_layout(original: Callable[..., None], self: ModelConfig, parallel_config: ParallelConfig) -> None:
    """vLLM refuses heads that TP does not divide. Remove when it lays such models out itself."""
    from vllm_tppad.patches.config import decide

    decide.decide(self, parallel_config, install_layout_patches)
    layout = layout_of(self)
    if not (layout and layout.uneven(["attention"])):
        return original(self, parallel_config)
    with override_attrs(parallel_config, {"decode_context_parallel_size": 1}):  # its limits are not ours
        original(self, parallel_config)


@patches.wrap(VERIFY_ENGINE)
def adjust_options(original: Callable[..., None], self: VllmConfig) -> None:
    """vLLM assumes that every option works on every model's shards. Remove when `decide_layout` goes."""
    from vllm_tppad.patches.config import autotune, decide, shares

    install_corrections()
    autotune.note_default(self)
    shares.settle(self)
    with decide.deciding_for(self):
        decide.decide_for_draft(self, install_layout_patches)
        original(self)
    decide.adjust_options(self)


@patches.wrap("vllm.v1.worker.worker_base:WorkerWrapperBase.init_device")
def require_patches(original: Callable[..., None], self: WorkerWrapperBase) -> None:
    """After this a worker has its device, and has built nothing. Remove when no other patch is left."""
    from vllm_tppad.patches.config import shares

    install_corrections()
    original(self)
    _require(self.vllm_config)
    if self.global_rank == 0:
        shares.suggest(self.vllm_config.parallel_config)


@patches.wrap(
    "vllm.model_executor.model_loader.base_loader:BaseModelLoader.create_model", "vllm_config", "model_config"
)
def catch_missed_axes(
    original: Callable[..., nn.Module],
    self: BaseModelLoader,
    vllm_config: VllmConfig,
    model_config: ModelConfig,
    prefix: str = "",
) -> nn.Module:
    """vLLM checks most sizes only as it builds a layer. Remove when `decide_layout` goes."""
    construct = functools.partial(original, self, vllm_config, model_config, prefix)
    if layout_of(model_config) or vllm_config.parallel_config.tensor_parallel_size == 1:
        return construct()
    from vllm_tppad.patches.config import decide
    from vllm_tppad.patches.whole import late

    def lay_out() -> None:
        decide.decide_in_worker(model_config, vllm_config, install_layout_patches)
        _require(vllm_config)

    return late.create(construct, lay_out, vllm_config)


def _require(vllm_config: VllmConfig) -> None:
    for feature in features.needed_by(vllm_config):
        logger.debug("Requiring the patches for %s", feature.name)
        feature.patches.install()
    # Some were installed before this process had set up its log.
    logger.debug("Patched so far: %s", ", ".join(map(str, installed_patches)))


@patches.wrap("vllm.config.vllm:VllmConfig.compile_factors")
def key_compiled_graphs(
    original: Callable[..., dict[str, object]], self: VllmConfig, *args: object, **kwargs: object
) -> dict[str, object]:
    """vLLM assumes that the config and the rank settle a graph's shapes. Remove when plugins can add keys."""
    from vllm_tppad.layout.layout import checksum

    factors = original(self, *args, **kwargs)
    # A part of a multimodal model is compiled under a config of its own, so each plan that was built counts.
    ours = [
        *(checksum(layout) for layout in layouts_of(self)),
        *(plan.checksum() for plan in records.plans),
        *sorted(corrections.noted),
    ]
    return factors | {"tppad": ours} if ours else factors
