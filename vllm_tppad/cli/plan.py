"""`vllm-tppad plan`: compare the ways to run a model on some GPUs, and recommend one."""

import gc
import json
import shlex
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated

import typer

from vllm_tppad import gpus, nogpu
from vllm_tppad.cli import common, models
from vllm_tppad.cli.common import Failure

if TYPE_CHECKING:
    from vllm_tppad.plan.capacity import Capacity
    from vllm_tppad.plan.survey import Survey

DEFAULT_CONTEXT = 8192


def plan(
    extra: typer.Context,
    name: common.ModelName,
    count: Annotated[
        int | None,
        typer.Option("--gpus", callback=common.gpu_count, metavar="N", help="By default this machine's."),
    ] = None,
    gpu_name: common.GpuName = None,
    gpu_memory: common.GpuMemory = None,
    per_node: Annotated[
        int | None,
        typer.Option("--gpus-per-node", callback=common.gpu_count, metavar="N", help="By default 8; GB10 1."),
    ] = None,
    pcie: Annotated[bool, typer.Option("--pcie", help="The GPUs are not joined by NVLink.")] = False,
    length: Annotated[
        str | None,
        typer.Option(
            "--max-model-len", "--max_model_len", metavar="N", help="As vLLM's: 32768, 32K or auto."
        ),
    ] = None,
    context: Annotated[
        int | None,
        typer.Option(
            parser=common.tokens,
            metavar="N",
            help=f"Tokens in a request. By default --max-model-len, or else {DEFAULT_CONTEXT}.",
        ),
    ] = None,
    batch: Annotated[
        int, typer.Option(min=1, max=1 << 16, metavar="N", help="Requests at once, for the decode time.")
    ] = 8,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, for scripts.")] = False,
    revision: common.Revision = None,
    verbose: common.Verbose = False,
) -> None:
    """Compare the ways to run a model on N GPUs, from the config alone.

    Any other flags are those of `vllm serve`, such as --dtype, --kv-cache-dtype and
    --gpu-memory-utilization. Exits with 0 if the model fits, 1 if it does not, and 2 if the
    question could not be answered.
    """
    from vllm_tppad.cli import cache, report
    from vllm_tppad.plan.choice import Comparison

    gpu = common.choose_gpu(gpu_name, gpu_memory)
    gpu = replace(gpu.on_pcie() if pcie else gpu, per_node=per_node or gpu.per_node)
    if not (count := count or len(common.local_gpus())):
        raise Failure(
            "This machine has no GPU, so say how many to plan for: --gpus 3 --gpu H100, for example."
        )
    flags = [*extra.args, *(["--revision", revision] if revision else [])]
    asked = [] if length is None else ["--max-model-len", length.strip()]
    with models.resolve(name, revision) as model:

        def make() -> "Survey":
            with common.launch(None, verbose) as bare, common.progress() as step:
                step(f"Importing vLLM and building each layout on a dry {gpu.name}")
                arguments = [model.location, *flags, *asked]
                return bare.run(_survey, 1, arguments, gpu, count, env=nogpu.environment(gpu.name))[0]

        survey = make() if verbose else cache.cached(make, model, flags, asked, gpu, count)
    if not survey.built:
        raise common.will_not_start(survey.refused[0][1])
    if context and context > survey.length:
        raise Failure(f"--context {context:,} is more than the longest request allowed, {survey.length:,}.")
    fixed = bool(asked) and not survey.auto_length
    context = context or (survey.length if fixed else min(DEFAULT_CONTEXT, survey.length))
    comparison = Comparison(survey, gpu, context, batch)

    def command(row: "Capacity") -> str:
        shortened = asked if row.longest == survey.length else ["--max-model-len", "auto"]
        return shlex.join(["vllm", "serve", model.served, *_flags(row), *shortened, *flags])

    if as_json:
        print(json.dumps(report.data(name, count, comparison, command), indent=2), flush=True)
    else:
        report.show(name, count, comparison, command, bool(asked))
    if not comparison.best:
        raise Failure(f"It does not fit {count} x {gpu.name}.", code=1)


def _survey(flags: list[str], gpu: gpus.Gpu, count: int) -> "Survey":
    """In a process that is not warmed up, and so imports no more of vLLM than a build needs."""
    gc.disable()
    from vllm_tppad.cli import measure

    return measure.survey(flags, gpu, count)


def _flags(row: "Capacity") -> list[str]:
    """For the first node."""
    flags = []
    for name, value in (options := row.built.split.options(row.gpu.per_node)).items():
        flags += [f"--{name.replace('_', '-')}", *([] if value is True else [str(value)])]
    return flags + ["--node-rank", "0", "--master-addr", "FIRST_NODE"] * ("nnodes" in options)
