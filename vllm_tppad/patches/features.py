"""Features and classes of vLLM that assume equal shards, and the axes that each cares about."""

from collections.abc import Callable
from typing import Any, NamedTuple

from vllm_tppad.layout import Layout
from vllm_tppad.layout.model import Kind

HEADS: tuple[Kind, ...] = ("attention", "recurrent")
LAYERS: tuple[Kind, ...] = (*HEADS, "mlp", "shared", "experts", "vision")

# These copy a rank's parameters as they were saved, past the loaders.
PRESHARDED = (
    "sharded_state",
    "runai_streamer_sharded",
    "tensorizer",
    "ipc_cache",
    "model_share",
    "modelexpress",
)

# Classes that divide a size by TP in their loaders or their forward pass, and the axes concerned.
EQUAL_SHARD_CLASSES: dict[str, tuple[Kind, ...]] = {
    "BailingMoeV3KimiDeltaAttention": HEADS,
    "FalconH1SSMDecoderLayer": ("recurrent",),
    "FourierRotaryEmbedding": HEADS,
    "K2HorizonModel": HEADS,
    "MiMoV2Attention": HEADS,
    "MiniCPMMoE": LAYERS,
    "Moondream3TextMoE": LAYERS,
    "NomicMoE": LAYERS,
}
# Families with kernels and collectives of their own for equal shards. None has been shown exact on others.
_FAMILIES = """
    dots3_note ergo flint glm5next hy_v4 hy_v4_flash inkling inkling2 minimax_m3 muse_spark nemotron_shortcut
    step5
"""
EQUAL_SHARD_PACKAGES = tuple(f"vllm.models.{name}." for name in _FAMILIES.split())


class Conflict(NamedTuple):
    cause: str
    kinds: tuple[Kind, ...] | None
    used: Callable[[Any], object]  # of a VllmConfig


CONFLICTS = (
    Conflict(
        "KV connectors and KV offloading (--kv-transfer-config, --kv-offloading-size) assume equal heads",
        HEADS,
        lambda config: config.kv_transfer_config and config.kv_transfer_config.kv_connector,
    ),
    Conflict(
        "HiSparse offloading assumes equal heads",
        HEADS,
        lambda config: config.attention_config.hisparse_config,
    ),
    Conflict(
        "--use-replayssm assumes equal heads",
        ("recurrent",),
        lambda config: config.cache_config.use_replayssm,
    ),
    Conflict(
        "--fully-sharded-loras assumes equal shards",
        LAYERS,
        lambda config: config.lora_config and config.lora_config.fully_sharded_loras,
    ),
    Conflict(
        "--monokernel is written for equal shards",
        None,
        lambda config: config.kernel_config.monokernel,
    ),
    *(
        Conflict(
            f"--load-format {name} holds shards that were cut for an even split",
            None,
            lambda config, name=name: config.load_config.load_format == name,  # type: ignore[misc]
        )
        for name in PRESHARDED
    ),
)


def check_model(layout: Layout, parallel_config: Any) -> None:
    """What can be told before vLLM's own checks, which would speak of head counts that the model lacks."""
    sizes = parallel_config.decode_context_parallel_size, parallel_config.prefill_context_parallel_size
    if max(sizes) > 1:
        _refuse(layout, "context parallelism assumes equal heads", HEADS)
    if not layout.model.quantisation.known:
        method = layout.model.quantisation.method
        _refuse(layout, f"it is not known where {method} quantisation may be cut", LAYERS)


def check_engine(layout: Layout, vllm_config: Any) -> None:
    for conflict in CONFLICTS:
        if conflict.used(vllm_config):
            _refuse(layout, conflict.cause, conflict.kinds)


def check_class(layout: Layout, cls: type) -> None:
    for base in cls.__mro__:
        if base.__module__.startswith(EQUAL_SHARD_PACKAGES):
            _refuse(layout, f"vLLM's own code for {base.__name__} assumes equal shards", None)
        elif kinds := EQUAL_SHARD_CLASSES.get(base.__name__):
            _refuse(layout, f"{base.__name__} cuts its tensors into equal shards itself", kinds)


def _refuse(layout: Layout, cause: str, kinds: tuple[Kind, ...] | None) -> None:
    if layout.uneven(kinds):
        raise layout.refusal(cause, kinds)
