"""Whether `vllm serve` will start, found by starting its engine on the dry GPU."""

import functools
import re
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from vllm_tppad import gpus
from vllm_tppad.errors import Refused
from vllm_tppad.nogpu.launcher import Launcher
from vllm_tppad.nogpu.start.results import CannotTell, Started, Weights, WouldFail
from vllm_tppad.tools import buffers, machine, serve_flags
from vllm_tppad.tools.errors import Failure, one_line, will_not_start
from vllm_tppad.tools.plan.splits import Split
from vllm_tppad.tools.text import size

if TYPE_CHECKING:
    from vllm.config import VllmConfig

_ABOUT_THE_SPLIT = re.compile("divisible|parallel size", re.I)  # in the errors of vLLM itself
_POSITIVE = ("num_hidden_layers", "num_attention_heads", "num_key_value_heads", "hidden_size", "vocab_size")


@dataclass(frozen=True)
class Deployment:
    """What the flags come to."""

    split: Split
    kv_bytes: int | None  # if the flags fix it
    buffers: int  # DeepEP's, on each GPU


class BadSplit(Failure):
    """It will not start, and at another size or without some flag it might."""


class TooLarge(Failure):
    """A rank does not fit its GPU."""


def check(dry: Launcher, gpu: gpus.Gpu, flags: list[str], step: machine.Step) -> tuple[Deployment, Started]:
    """`flags` begin with the model. Raises `Failure` if it will not start, or if that cannot be told."""
    step("Importing vLLM and checking the config")
    try:
        return dry.watch(functools.partial(_start, gpu, flags), step)
    except (Failure, ChildProcessError):
        raise
    except CannotTell as error:
        raise Failure(f"Cannot tell without a GPU. {one_line(error)}") from error
    except Exception as error:
        failure = will_not_start(one_line(error))
        about_the_split = isinstance(error, Refused | WouldFail) or _ABOUT_THE_SPLIT.search(str(error))
        raise (
            BadSplit(str(failure), code=1) if about_the_split and failure.code == 1 else failure
        ) from error


def _start(gpu: gpus.Gpu, flags: list[str]) -> tuple[Deployment, Started]:
    """In the launcher's process."""
    from vllm_tppad.nogpu.start import engine

    try:
        arguments = serve_flags.parse(flags)
    except Exception as error:
        raise Failure(one_line(error)) from error
    engine.prepare()
    config = serve_flags.configure(arguments)
    deployment = _deployment(config)
    machine.gpu_count(deployment.split.gpus)
    _check_possible(config.model_config.hf_text_config.to_dict())
    with_tokenizer = functools.partial(serve_flags.configure, arguments, skip_tokenizer_init=False)
    return deployment, engine.start(
        config, with_tokenizer, functools.partial(_kv_bytes, gpu, deployment, config)
    )


def _deployment(config: "VllmConfig") -> Deployment:
    parallel = config.parallel_config
    split = Split(
        parallel.tensor_parallel_size,
        parallel.pipeline_parallel_size,
        parallel.data_parallel_size,
        parallel.enable_expert_parallel,
        parallel.decode_context_parallel_size,
    )
    return Deployment(split, config.cache_config.kv_cache_memory_bytes, buffers.of_deepep(config))


def _check_possible(config: dict[str, Any]) -> None:
    """vLLM builds such a model, and some of its kernels would not complain."""
    for key in _POSITIVE:
        if (
            isinstance(config.get(key), int)
            and config[key] < 1
            and not config.get("model_type", "").endswith("mamba")
        ):
            raise ValueError(f"The config is impossible: its {key} is {config[key]}.")
    heads, kv_heads = config.get("num_attention_heads"), config.get("num_key_value_heads")
    if isinstance(heads, int) and isinstance(kv_heads, int) and heads % kv_heads:
        raise ValueError(
            f"The config is impossible: {heads} attention heads cannot share {kv_heads} KV heads."
        )


def _kv_bytes(gpu: gpus.Gpu, deployment: Deployment, config: "VllmConfig", weights: list[Weights]) -> int:
    """What is left for a rank's cache, if its weights fit."""
    needed = max(each.on_gpu + each.on_host * gpu.unified_memory for each in weights)
    working = gpu.working_memory + deployment.buffers
    if needed + (deployment.kv_bytes or 0) + working > gpu.memory:
        cache = f", {size(deployment.kv_bytes)} of KV cache" if deployment.kv_bytes else ""
        raise TooLarge(
            f"It will not start. At {deployment.split} a rank needs {size(needed)} of weights{cache} "
            f"and about {size(working)} to work in, and one {gpu.name} has {size(gpu.memory)}.",
            code=1,
        )
    share = int(gpu.memory * config.cache_config.resolved_gpu_memory_utilization)
    return deployment.kv_bytes or share - working - needed
