"""`vllm-tppad check`: whether `vllm serve` will start, found by building its ranks on the dry GPU."""

import argparse
import functools
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, NoReturn

import typer

from vllm_tppad import gpus
from vllm_tppad.cli import common, models
from vllm_tppad.cli.common import Failure, one_line, size

if TYPE_CHECKING:
    from vllm.config import VllmConfig

    from vllm_tppad.nogpu.dry.build import Rank

DEFAULT_GPU = "H100"
_NEEDS_A_DEVICE = re.compile(
    r"meta tensor|Meta kernel|'Meta' backend|NVIDIA driver|CUDA GPUs|allocate memory", re.I
)


@dataclass(frozen=True)
class Deployment:
    """What the flags come to."""

    tp: int
    pp: int
    dp: int
    ranks: list[int]  # between them, these have every shape
    layout: str | None
    kv_bytes: int | None  # if the flags fix it

    def __str__(self) -> str:
        return " x ".join(
            [f"TP {self.tp}", *(f"{name} {n}" for name, n in (("PP", self.pp), ("DP", self.dp)) if n > 1)]
        )


def check(
    context: typer.Context,
    name: common.ModelName,
    tp: Annotated[int | None, common.TP] = None,
    gpu_name: Annotated[
        str | None,
        typer.Option("--gpu", metavar="NAME", help=f"By default this machine's, or else {DEFAULT_GPU}."),
    ] = None,
    revision: common.Revision = None,
    verbose: common.Verbose = False,
) -> None:
    """Say whether `vllm serve` will start, from the config alone and with no GPU.

    Any other flags are those of `vllm serve`. Exits with 0 if it will start, 1 if it will not,
    and 2 if the question could not be answered.
    """
    from vllm_tppad.nogpu.dry import build

    if gpu_name is None:
        gpu_name = next((name for name, _ in common.local_gpus()), DEFAULT_GPU)
    gpu = gpus.find(gpu_name)
    with (
        models.resolve(name, revision) as model,
        common.launch(gpu.name, verbose) as dry,
        common.progress() as step,
    ):
        flags = [model.location, *(["-tp", str(tp)] if tp else []), *context.args]
        flags += ["--revision", revision] if revision else []
        step("Importing vLLM and checking the config")
        (arguments,) = dry.run(_parse, 1, flags)
        configure = functools.partial(_configure, arguments)
        with _verdict():
            (deployment,) = dry.run(lambda: _survey(configure()), 1)
        common.gpu_count(deployment.tp * deployment.pp * deployment.dp)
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
            (plan,) = dry.run(lambda: build.plan_here(configure(), ranks, gpu.working_memory), 1)

    print(f"{name} will start at {deployment} on {gpu.name}.")
    print(deployment.layout or "Stock vLLM splits it evenly, so the plugin lays nothing out.")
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
    """An error in here is the one that `vllm serve` would give, unless it comes from having no device."""
    try:
        yield
    except ChildProcessError:
        raise
    except Exception as error:
        if isinstance(error, MemoryError) or _NEEDS_A_DEVICE.search(str(error)):
            raise Failure(f"Cannot tell without a GPU. {one_line(error)}") from error
        raise Failure(f"It will not start. {preface}{one_line(error)}", code=1) from error


def _check_memory(gpu: gpus.Gpu, deployment: Deployment, ranks: Sequence["Rank"]) -> int:
    """The largest rank's weights, if they fit."""
    weights = max(rank.weight_bytes + rank.host_bytes * gpu.unified_memory for rank in ranks)
    if weights + (deployment.kv_bytes or 0) + gpu.working_memory > gpu.memory:
        cache = f", {size(deployment.kv_bytes)} of KV cache" if deployment.kv_bytes else ""
        raise Failure(
            f"It will not start. At {deployment} a rank needs {size(weights)} of weights{cache} "
            f"and about {size(gpu.working_memory)} to work in, and one {gpu.name} has {size(gpu.memory)}.",
            code=1,
        )
    return weights


def _parse(flags: list[str]) -> bytes:
    """In a rank: the engine's arguments, pickled so that the caller need not import vLLM."""
    import cloudpickle
    from vllm.engine.arg_utils import AsyncEngineArgs
    from vllm.entrypoints.common.cli_args import make_arg_parser, validate_parsed_serve_args
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    class Parser(FlexibleArgumentParser):
        def error(self, message: str) -> NoReturn:
            raise argparse.ArgumentError(None, f"vllm serve: {message}")

    parsed = make_arg_parser(Parser()).parse_args(flags)
    validate_parsed_serve_args(parsed)
    parsed.model, parsed.skip_tokenizer_init = parsed.model_tag, True
    return cloudpickle.dumps(AsyncEngineArgs.from_cli_args(parsed))


def _configure(arguments: bytes) -> "VllmConfig":
    import pickle

    from vllm.plugins import load_general_plugins
    from vllm.usage.usage_lib import UsageContext

    load_general_plugins()
    return pickle.loads(arguments).create_engine_config(UsageContext.OPENAI_API_SERVER)


def _survey(config: "VllmConfig") -> Deployment:
    parallel = config.parallel_config
    layout = common.layout_of(config.model_config)
    stages = range(0, parallel.world_size, parallel.world_size // parallel.pipeline_parallel_size)
    return Deployment(
        tp=parallel.tensor_parallel_size,
        pp=parallel.pipeline_parallel_size,
        dp=parallel.data_parallel_size,
        ranks=[first + rank for first in stages for rank in (layout.distinct_ranks() if layout else [0])],
        layout=layout.summary() if layout else None,
        kv_bytes=config.cache_config.kv_cache_memory_bytes,
    )
