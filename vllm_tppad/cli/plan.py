"""`vllm-tppad plan`: compare the ways to run a model on some GPUs, and recommend one."""

import json
from dataclasses import replace
from functools import partial
from typing import Annotated

import typer

from vllm_tppad import envs
from vllm_tppad.cli import common, plan_report
from vllm_tppad.gpus import Gpu
from vllm_tppad.tools import machine, models
from vllm_tppad.tools.errors import Failure
from vllm_tppad.tools.plan import command, offloading
from vllm_tppad.tools.plan.choice import DEFAULT_CONTEXT, Comparison, Goal
from vllm_tppad.tools.plan.run import Question

MOST_REQUESTS = 1 << 16
MOST_HOST_GIB = 1 << 16


def plan(
    extra: typer.Context,
    name: common.ModelName,
    count: Annotated[
        int | None,
        typer.Option("--gpus", callback=machine.gpu_count, metavar="N", help="By default this machine's."),
    ] = None,
    gpu_name: common.GpuName = None,
    gpu_memory: common.GpuMemory = None,
    per_node: Annotated[
        int | None,
        typer.Option(
            "--gpus-per-node", callback=machine.gpu_count, metavar="N", help="By default 8; GB10 1."
        ),
    ] = None,
    pcie: Annotated[bool, typer.Option("--pcie", help="The GPUs are not joined by NVLink.")] = False,
    host_mib: Annotated[
        int | None,
        typer.Option(
            "--host-memory",
            parser=partial(common.mebibytes, option="--host-memory", most_gib=MOST_HOST_GIB),
            metavar="GIB",
            help="Each node's RAM, for KV offloading.",
        ),
    ] = None,
    length: Annotated[
        str | None,
        typer.Option(
            "--max-model-len",
            "--max_model_len",
            parser=common.max_model_len,
            metavar="N",
            help="As vLLM's: 32768, 32K or auto.",
        ),
    ] = None,
    context: Annotated[
        int | None,
        typer.Option(
            parser=partial(common.count, "--context"),
            metavar="N",
            help=f"Tokens in a request. By default --max-model-len, or else {DEFAULT_CONTEXT}.",
        ),
    ] = None,
    batch: Annotated[
        int, typer.Option(parser=partial(common.count, "--batch"), metavar="N", help="Requests at once.")
    ] = 8,
    goal: Annotated[
        Goal,
        typer.Option(
            "--for",
            case_sensitive=False,
            help="The quickest answers for --batch requests, the most tokens/s, or the longest context.",
        ),
    ] = "latency",
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, for scripts.")] = False,
    revision: common.Revision = None,
    verbose: common.Verbose = False,
) -> None:
    """Compare the ways to run a model on N GPUs, from the config alone.

    Any other flags are those of `vllm serve`, such as --dtype, --kv-cache-dtype and
    --gpu-memory-utilization. Exits with 0 if the model fits, 1 if it does not, and 2 if the
    question could not be answered.
    """
    gpu = machine.choose_gpu(gpu_name, gpu_memory)
    gpu = replace(gpu.on_pcie() if pcie else gpu, per_node=per_node or gpu.per_node)
    is_here = gpu_name is None and bool(machine.local_gpus())
    count = count or len(machine.local_gpus())
    if not count:
        raise Failure(
            "This machine has no GPU, so say how many to plan for: --gpus 3 --gpu H100, for example."
        )
    if batch > MOST_REQUESTS:
        raise Failure(f"--batch may be at most {MOST_REQUESTS:,}, not {batch:,}.")
    fast_all_reduce = envs.fast_all_reduce()
    flags = [*extra.args, *(["--revision", revision] if revision else [])]
    with models.resolve(name, revision) as model:
        question = Question(model, gpu, count, flags, length)
        survey = question.survey(verbose, common.progress)
    host_memory = host_mib << 20 if host_mib else _host_memory(gpu, count, is_here)
    context = question.context(survey, context)
    comparison = Comparison(survey, gpu, context, batch, goal, fast_all_reduce, host_memory)
    line = partial(command.line, question, comparison)
    if as_json:
        print(json.dumps(plan_report.data(name, count, comparison, line), indent=2), flush=True)
    else:
        plan_report.show(name, count, comparison, line, length_given=length is not None)
    if not comparison.best:
        raise Failure(f"It does not fit {count} x {gpu.name}.", code=1)


def _host_memory(gpu: Gpu, count: int, is_here: bool) -> int | None:
    import psutil

    return psutil.virtual_memory().total if is_here else offloading.assumed_host_memory(gpu, count)
