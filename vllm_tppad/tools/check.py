"""Whether `vllm serve` will start, found by building its ranks on the dry GPU."""

import functools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING

from vllm_tppad import gpus
from vllm_tppad.nogpu.dry import build
from vllm_tppad.nogpu.dry.build import Plan, Rank
from vllm_tppad.nogpu.launcher import Launcher
from vllm_tppad.patches.config.metadata import layout_of
from vllm_tppad.tools import machine, serve_flags
from vllm_tppad.tools.errors import Failure, one_line, will_not_start
from vllm_tppad.tools.plan.splits import Split
from vllm_tppad.tools.text import size

if TYPE_CHECKING:
    from vllm.config import VllmConfig


@dataclass(frozen=True)
class Deployment:
    """What the flags come to."""

    split: Split
    ranks: list[int]  # between them, these have every shape
    kv_bytes: int | None  # if the flags fix it


def check(dry: Launcher, gpu: gpus.Gpu, flags: list[str], step: machine.Step) -> tuple[Deployment, Plan]:
    """`flags` begin with the model. Raises `Failure` if it will not start."""
    step("Importing vLLM and checking the config")
    (arguments,) = dry.run(serve_flags.parse, 1, flags)
    configure = functools.partial(serve_flags.configure, arguments)
    with _verdict():
        (deployment,) = dry.run(lambda: _survey(configure()), 1)
    machine.gpu_count(deployment.split.gpus)
    ranks: list[Rank] = []
    with _verdict():
        step(f"Building one rank of each shape on a dry {gpu.name}")
        for rank in dry.map(lambda rank: build.build_here(configure(), rank), deployment.ranks, at_once=2):
            ranks.append(rank)
            step(f"Built rank {rank.rank} ({len(ranks)} of {len(deployment.ranks)})")
    weights = _check_memory(gpu, deployment, ranks)
    step("Planning the KV cache")
    with _verdict(f"With {size(weights)} of weights on each {gpu.name}: "):
        (plan,) = dry.run(lambda: _plan(configure(), ranks, gpu), 1)
    return deployment, plan


@contextmanager
def _verdict(preface: str = "") -> Iterator[None]:
    try:
        yield
    except ChildProcessError:
        raise
    except Exception as error:
        raise will_not_start(one_line(error), preface) from error


def _check_memory(gpu: gpus.Gpu, deployment: Deployment, ranks: Sequence[Rank]) -> int:
    """The largest rank's weights, if they fit."""
    weights = max(rank.weight_bytes + rank.host_bytes * gpu.unified_memory for rank in ranks)
    if weights + (deployment.kv_bytes or 0) + gpu.working_memory > gpu.memory:
        cache = f", {size(deployment.kv_bytes)} of KV cache" if deployment.kv_bytes else ""
        raise Failure(
            f"It will not start. At {deployment.split} a rank needs {size(weights)} of weights{cache} "
            f"and about {size(gpu.working_memory)} to work in, and one {gpu.name} has {size(gpu.memory)}.",
            code=1,
        )
    return weights


def _plan(config: "VllmConfig", ranks: Sequence[Rank], gpu: gpus.Gpu) -> Plan:
    """The dry GPU has its name's usual memory, so any difference is set aside too."""
    absent = (gpus.find(gpu.name).memory - gpu.memory) * config.cache_config.resolved_gpu_memory_utilization
    return build.plan_here(config, ranks, gpu.working_memory + int(absent))


def _survey(config: "VllmConfig") -> Deployment:
    parallel = config.parallel_config
    layout = layout_of(config.model_config)
    stages = range(0, parallel.world_size, parallel.world_size // parallel.pipeline_parallel_size)
    return Deployment(
        split=Split(
            parallel.tensor_parallel_size,
            parallel.pipeline_parallel_size,
            parallel.data_parallel_size,
            parallel.enable_expert_parallel,
        ),
        ranks=[first + rank for first in stages for rank in (layout.distinct_ranks() if layout else [0])],
        kv_bytes=config.cache_config.kv_cache_memory_bytes,
    )
