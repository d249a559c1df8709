"""In a launcher's CPU ranks: write a large random checkpoint, and watch vLLM's loader read it."""

import resource
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import psutil
import torch
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForCausalLM
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.model_executor.model_loader import get_model, get_model_loader
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1.worker.gpu_worker import init_worker_distributed_environment

from vllm_tppad.nogpu.dry.build import configure

Result = TypeVar("Result")


def write_checkpoint(folder: Path) -> int:
    """Weights for the folder's config, in one file. Returns their bytes."""
    with torch.device("meta"):
        parameters = dict(
            AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder)).named_parameters()
        )
    row = torch.randn(max(max(p.shape) for p in parameters.values()), dtype=torch.bfloat16)
    tensors = {name: row[: p.shape[-1]].expand(p.shape).clone() for name, p in parameters.items()}
    save_file(tensors, folder / "model.safetensors")
    return sum(tensor.nbytes for tensor in tensors.values())


def timed(config: VllmConfig) -> dict[str, float]:
    """Construct and load. The peak includes the rank's weights and the checkpoint's pages that it maps."""
    before, started = psutil.Process().memory_info().rss, time.perf_counter()
    model = get_model(vllm_config=config)
    return {
        "seconds": time.perf_counter() - started,
        "peak": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 - before,
        "weights": sum(parameter.nbytes for parameter in model.parameters()),
    }


def largest_copy(config: VllmConfig) -> int:
    """The bytes of the largest tensor that is allocated while the weights are read."""
    loader = get_model_loader(config.load_config)
    with set_default_torch_dtype(config.model_config.dtype):
        model = loader.create_model(config, config.model_config)
    with torch.profiler.profile(profile_memory=True) as profile:
        loader.load_weights(model, config.model_config)
    operations = (
        event for event in profile.events() if event.name.startswith("aten::")
    )  # not mapping a file
    return max(event.self_cpu_memory_usage for event in operations)


def in_turn(measure: Callable[[VllmConfig], Result], folder: Path, tp: int, rank: int) -> Result:
    """One rank measures while the others wait, so that more ranks than cores do not slow it."""
    config = configure(
        folder, tp, max_model_len=256, enforce_eager=True, distributed_executor_backend="external_launcher"
    )
    results: list[Any] = []
    with set_current_vllm_config(config):
        init_worker_distributed_environment(config, rank=rank, local_rank=rank, backend="gloo")
        for turn in range(tp):
            torch.distributed.barrier()
            if turn == rank:
                results.append(measure(config))
        torch.distributed.barrier()
    return results[0]
