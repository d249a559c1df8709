"""`vllm-tppad check`: whether `vllm serve` will start, found by building its ranks on the dry GPU."""

import functools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated

import typer

from vllm_tppad import gpus
from vllm_tppad.cli import common, models, serve_flags
from vllm_tppad.cli.common import Failure, one_line, size
from vllm_tppad.plan.splits import Split

if TYPE_CHECKING:
    from vllm.config import VllmConfig

    from vllm_tppad.nogpu.dry.build import Plan, Rank


@dataclass(frozen=True)
class Deployment:
    """What the flags come to."""

    split: Split
    ranks: list[int]  # between them, these have every shape
    layouts: list[str]  # the start-up lines of the model and its draft
    kv_bytes: int | None  # if the flags fix it


def check(
    context: typer.Context,
    name: common.ModelName,
    tp: Annotated[int | None, common.TP] = None,
    gpu_name: common.GpuName = None,
    gpu_memory: common.GpuMemory = None,
    revision: common.Revision = None,
    verbose: common.Verbose = False,
) -> None:
    """Say whether `vllm serve` will start, from the config alone and with no GPU.

    Any other flags are those of `vllm serve`. Exits with 0 if it will start, 1 if it will not,
    and 2 if the question could not be answered.
    """
    from vllm_tppad.nogpu.dry import build

    gpu = common.choose_gpu(gpu_name, gpu_memory)
    with (
        models.resolve(name, revision) as model,
        common.launch(gpu.name, verbose) as dry,
        common.progress() as step,
    ):
        flags = [model.location, *(["-tp", str(tp)] if tp else []), *context.args]
        flags += ["--revision", revision] if revision else []
        step("Importing vLLM and checking the config")
        (arguments,) = dry.run(serve_flags.parse, 1, flags)
        configure = functools.partial(serve_flags.configure, arguments)
        with _verdict():
            (deployment,) = dry.run(lambda: _survey(configure()), 1)
        common.gpu_count(deployment.split.gpus)
        ranks: list[Rank] = []
        with _verdict():
            step(f"Building one rank of each shape on a dry {gpu.name}")
            for rank in dry.map(
                lambda rank: build.build_here(configure(), rank), deployment.ranks, at_once=2
            ):
                ranks.append(rank)
                step(f"Built rank {rank.rank} ({len(ranks)} of {len(deployment.ranks)})")
        weights = _check_memory(gpu, deployment, ranks)
        step("Planning the KV cache")
        with _verdict(f"With {size(weights)} of weights on each {gpu.name}: "):
            (plan,) = dry.run(lambda: _plan(configure(), ranks, gpu), 1)

    print(f"{name} will start at {deployment.split} on {gpu.name}.")
    changes = [*deployment.layouts, *dict.fromkeys(change for rank in ranks for change in rank.corrections)]
    if changes and not deployment.layouts:
        print("It splits evenly, but it needs vllm-tppad:")
    print("\n".join(changes) or "Stock vLLM splits it evenly, so the plugin lays nothing out.")
    rows = ((r.rank, size(r.weight_bytes), size(r.host_bytes) if r.host_bytes else "-") for r in ranks)
    common.print_table(("Rank", "Weights", "On the host"), rows)
    for kind in ranks[0].kernels | ranks[-1].kernels:
        print(
            f"Kernels, {kind}: {', '.join(sorted({k for rank in ranks for k in rank.kernels.get(kind, [])}))}"
        )
    if plan.kv_tokens:
        print(
            f"KV cache: {plan.kv_tokens:,} tokens in {size(plan.kv_bytes)} a GPU; "
            f"a request may take {plan.max_model_len:,}."
        )
    if plan.kv_tokens and not deployment.kv_bytes:
        print(
            f"That is an estimate, with {size(gpu.working_memory)} set aside for activations and CUDA graphs."
        )


@contextmanager
def _verdict(preface: str = "") -> Iterator[None]:
    try:
        yield
    except ChildProcessError:
        raise
    except Exception as error:
        raise common.will_not_start(one_line(error), preface) from error


def _check_memory(gpu: gpus.Gpu, deployment: Deployment, ranks: Sequence["Rank"]) -> int:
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


def _plan(config: "VllmConfig", ranks: Sequence["Rank"], gpu: gpus.Gpu) -> "Plan":
    """The dry GPU has its name's usual memory, so any difference is set aside too."""
    from vllm_tppad.nogpu.dry import build

    absent = (gpus.find(gpu.name).memory - gpu.memory) * config.cache_config.resolved_gpu_memory_utilization
    return build.plan_here(config, ranks, gpu.working_memory + int(absent))


def _survey(config: "VllmConfig") -> Deployment:
    from vllm_tppad.patches.stamp import layouts_of

    parallel = config.parallel_config
    layout = common.layout_of(config.model_config)
    stages = range(0, parallel.world_size, parallel.world_size // parallel.pipeline_parallel_size)
    return Deployment(
        split=Split(
            parallel.tensor_parallel_size,
            parallel.pipeline_parallel_size,
            parallel.data_parallel_size,
            parallel.enable_expert_parallel,
        ),
        ranks=[first + rank for first in stages for rank in (layout.distinct_ranks() if layout else [0])],
        layouts=[each.summary() for _, each in layouts_of(config)],
        kv_bytes=config.cache_config.kv_cache_memory_bytes,
    )
