"""Options of vLLM that assume equal shards, and the axes that each cares about."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

from vllm_tppad.envs import SHARES
from vllm_tppad.errors import Refused
from vllm_tppad.layout import families, messages
from vllm_tppad.layout.layout import Layout
from vllm_tppad.layout.model import HEADS, LAYERS, Kind, lookup_in
from vllm_tppad.patches.config import options

if TYPE_CHECKING:
    from vllm.config import ParallelConfig, VllmConfig


class Conflict(NamedTuple):
    cause: str
    kinds: tuple[Kind, ...] | None  # None for any axis
    is_used: Callable[[VllmConfig], object]


CONFLICTS = (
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
    Conflict(
        "Context parallelism in MiniMax-M3's indexer assumes equal heads",
        ("attention",),
        lambda config: (
            config.attention_config.indexer_decode_cp or config.attention_config.minimax_m3_indexer_cp
        ),
    ),
)


def check_parallel_config(layout: Layout, parallel_config: ParallelConfig) -> None:
    """What can be told before vLLM's own checks, which would speak of head counts that the model lacks."""
    if layout.shares and layout.expert_parallel:
        cause = "Expert parallelism gives every rank as many experts, whatever its share"
        raise Refused(f"vllm-tppad: {cause}. Drop --enable-expert-parallel, or unset {SHARES}.")
    if layout.shares and layout.dcp > 1:
        cause = "Context parallelism gives every rank as many tokens, whatever its share"
        raise messages.dcp_refusal(layout, cause, f"unset {SHARES}")
    if parallel_config.prefill_context_parallel_size > 1:
        _refuse_if_uneven(layout, "Prefill context parallelism (-pcp) assumes equal heads", HEADS)
    if method := layout.model.quantization.unknown:
        _refuse_if_uneven(layout, f"It is not known where {method} quantization may be cut", LAYERS)


def check_options(layout: Layout, vllm_config: VllmConfig) -> None:
    if layout.dcp > 1 and layout.uneven(HEADS):
        _check_dcp_options(layout, vllm_config)
    for conflict in CONFLICTS:
        if conflict.is_used(vllm_config):
            _refuse_if_uneven(layout, conflict.cause, conflict.kinds)
    if cause := _transfer_conflict(vllm_config):
        _refuse_if_uneven(layout, cause, HEADS)
    load_format = vllm_config.load_config.load_format
    if load_format in options.REFUSED_LOAD_FORMATS:
        _refuse_if_uneven(layout, f"--load-format {load_format} holds shards that were cut for an even split")


def _check_dcp_options(layout: Layout, vllm_config: VllmConfig) -> None:
    from vllm import envs

    if vllm_config.kv_transfer_config and vllm_config.kv_transfer_config.kv_connector:
        cause = "KV connectors and KV offloading have not been shown exact with DCP and uneven heads"
        raise messages.dcp_refusal(layout, cause, "the connector")
    if vllm_config.parallel_config.use_ubatching:
        cause = "Microbatches have not been shown exact with DCP and uneven heads"
        raise messages.dcp_refusal(layout, cause, "--enable-dbo and --ubatch-size")
    if envs.VLLM_DCP_Q_REPLICATE and layout.uneven(["attention"]):
        raise messages.dcp_refusal(layout, "VLLM_DCP_Q_REPLICATE assumes equal heads", "unset it")


def _transfer_conflict(vllm_config: VllmConfig) -> str | None:
    """Why this way to move KV blocks is not known to be exact with uneven heads, and what to use instead."""
    transfer = vllm_config.kv_transfer_config
    if transfer is None or not transfer.kv_connector:
        return None
    settings = transfer.kv_connector_extra_config
    to_disk = 'TieringOffloadingSpec with a secondary tier of type "fs" offloads to disk'
    if lookup_in(vllm_config.model_config.hf_text_config.to_dict())(families.INDEXER):
        return "KV connectors and KV offloading have not been shown exact with sparse attention"
    if transfer.kv_connector not in options.OFFLOADING_CONNECTORS or transfer.kv_connector_module_path:
        return (
            f"KV connectors other than vLLM's own offloading, such as {transfer.kv_connector}, assume equal "
            "heads; --kv-offloading-size works, with the native backend"
        )
    if transfer.enable_kv_checksum:
        return "enable_kv_checksum numbers heads as if ranks had equal counts; offloading works without it"
    if settings.get("canonical_layout"):
        return "canonical_layout joins equal shards into one page; offloading works without it"
    if (spec := settings.get("spec_name", "CPUOffloadingSpec")) not in options.OFFLOADING_SPECS:
        return f"{spec} is not known to take layers of unequal sizes; {to_disk}"
    for tier in settings.get("secondary_tiers", ()):
        if tier.get("type") not in options.OFFLOADING_TIERS:
            return f"The {tier.get('type')} tier could hand out blocks of another layout; {to_disk}"
    return None


def _refuse_if_uneven(layout: Layout, cause: str, kinds: tuple[Kind, ...] | None = None) -> None:
    if layout.uneven(kinds):
        raise messages.refusal(layout, cause, kinds)
