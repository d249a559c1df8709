"""Where `verify` runs, and how it sets up the engine there."""

from dataclasses import dataclass
from typing import Any, Literal

from vllm_tppad import gpus, nogpu
from vllm_tppad.nogpu import engine
from vllm_tppad.tools import machine
from vllm_tppad.tools.errors import Failure
from vllm_tppad.tools.verify import cases, shared_gpu
from vllm_tppad.tools.verify.footprint import GPU_SHARE, Footprint

Kind = Literal["gpus", "shared gpu", "simulated gpus", "cpu ranks"]

_HOST_MODEL_LEN = 2048  # room for an image


@dataclass(frozen=True)
class Venue:
    kind: Kind
    platform: str | None  # None for this machine's real GPUs
    description: str
    lengths: cases.Lengths

    def settings(self, needs: Footprint, tp: int, against_tp: int) -> dict[str, Any]:
        """For `vllm.LLM`, where the user's flags say nothing. Fails if the model is too large."""
        if self.platform:
            needs.require_host(max(needs.ranks, against_tp))
            length = min(needs.max_model_len, _HOST_MODEL_LEN)
            return {
                "block_size": engine.DEFAULTS["block_size"] if self.platform == nogpu.CPU else None,
                "kv_cache_memory_bytes": needs.kv_bytes,
                "max_model_len": length,
                "skip_mm_profiling": True,
            } | ({} if needs.chunks_any_prompt else {"max_num_batched_tokens": needs.max_num_batched_tokens})
        found = machine.local_gpus()
        _, memory = min(found, key=lambda gpu: gpu[1] or 0)
        as_served = {
            "block_size": None,
            "kv_cache_memory_bytes": None,  # a size would turn the extensible cache off
            "max_model_len": -1,  # the model's own, or what fits
            "max_num_batched_tokens": needs.max_num_batched_tokens,  # `vllm.LLM` has other defaults
            "max_num_seqs": needs.max_num_seqs,
            "gpu_memory_utilization": GPU_SHARE,  # scoring a prompt takes room for its logits
        }
        if self.kind == "shared gpu":
            kv_bytes = needs.kv_bytes_on_one_gpu(max(needs.ranks, against_tp), found[0][1])
            tokens = shared_gpu.BATCHED_TOKENS if needs.chunks_any_prompt else needs.max_num_batched_tokens
            batch = {"max_num_seqs": shared_gpu.SEQUENCES, "max_num_batched_tokens": tokens}
            return as_served | batch | {"kv_cache_memory_bytes": kv_bytes}
        if needs.ranks > len(found):
            raise Failure(
                f"These flags need {needs.ranks} GPUs, and there are {len(found)}. "
                "Pass --share-gpu, --simulate or --cpu."
            )
        needs.require_gpus(min(tp, against_tp), memory)
        return as_served


def choose(cpu: bool, simulate: str | None, share_gpu: bool, ranks: int) -> Venue:
    if cpu + (simulate is not None) + share_gpu > 1:
        raise Failure("--cpu, --simulate and --share-gpu are three ways to run on fewer GPUs. Choose one.")
    if simulate is not None:
        name = gpus.find(simulate).name
        return Venue(
            "simulated gpus", nogpu.SIMULATED + name, f"simulated {name} GPUs", cases.ON_SIMULATED_GPUS
        )
    if cpu:
        return Venue("cpu ranks", nogpu.CPU, "CPU ranks", cases.ON_CPU_RANKS)
    found = machine.local_gpus()
    if share_gpu and not found:
        raise Failure("--share-gpu needs a GPU, and none was found. Pass --simulate or --cpu.")
    if share_gpu:
        return Venue("shared gpu", None, f"one {found[0][0]}, which the ranks share", cases.ON_GPUS)
    if len(found) < ranks:
        hint = "; --share-gpu would use one" if found else ""
        return Venue("cpu ranks", nogpu.CPU, f"CPU ranks (GPUs here: {len(found)}{hint})", cases.ON_CPU_RANKS)
    return Venue("gpus", None, f"{found[0][0]} GPUs", cases.ON_GPUS)
