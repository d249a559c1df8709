"""Run one workload through the real engine on each way to use N devices.

    tppad         our TP N
    zero-padded   stock vLLM at TP N, on a temporary copy of the checkpoint padded with zeros
    stock-tp      the largest TP up to N that stock vLLM accepts
    stock-pp      stock vLLM's fastest TP x PP on all N

It uses GPUs if there are enough, else CPU ranks. Exits with 1 if a layout's outputs differ.
"""

import argparse
import json
import pickle
import sys
import tempfile
from pathlib import Path
from typing import Any

from harness import report, workload
from harness.cluster import Cluster
from harness.contest import Contest, Row

from vllm_tppad import nogpu
from vllm_tppad.cli import common
from vllm_tppad.layout.model import ModelSizes
from vllm_tppad.tools import errors, machine, models, text
from vllm_tppad.tools.verify import footprint
from vllm_tppad.tools.verify.checkpoint import Checkpoint

CPU_KV_TOKENS = 384  # a CPU rank's cache is what this many tokens of the whole model take
GPU_OPTIONS = {"enforce_eager": False, "max_num_batched_tokens": None, "block_size": None}  # vLLM's defaults


def parse(arguments: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    add = parser.add_argument
    add("model", metavar="MODEL", help="a hub id or a folder")
    add("--gpus", type=int, required=True, metavar="N")
    add("--json", type=Path, metavar="FILE", help="write the rows here")
    add("--repeats", type=int, default=3, metavar="N")
    add("--dtype", help="by default float32 on CPU ranks, the model's own on GPUs")
    add("--layers", type=int, metavar="N", help="fetch and run only the first N layers")
    add("--kv-cache-memory-bytes", type=int, metavar="N", help="give each device's cache exactly this")
    add("--cpu", action="store_true", help="use CPU ranks even if there are enough GPUs")
    add("--trust-remote-code", action="store_true")
    add("--revision")
    add("--verbose", action="store_true", help="show vLLM's log, and a traceback with an error")
    add = parser.add_argument_group("expert parallelism; run the same command on every node").add_argument
    add("--all2all", nargs="+", metavar="BACKEND", help="compare these backends instead of the layouts")
    add("--nnodes", type=int, default=1, metavar="N")
    add("--node-rank", type=int, default=0, metavar="N")
    add("--master-addr", metavar="ADDRESS", help="of node 0")
    add("--master-port", type=int, default=29500, metavar="PORT", help="the first of one for each run")
    args = parser.parse_args(arguments)
    for flag in ("repeats", "layers", "kv_cache_memory_bytes", "nnodes"):
        if vars(args)[flag] is not None and vars(args)[flag] < 1:
            parser.error(f"--{flag.replace('_', '-')} must be at least 1.")
    if not 2 <= args.gpus <= machine.MOST_GPUS:
        parser.error(f"--gpus must be from 2 to {machine.MOST_GPUS}.")
    if args.nnodes > 1 and not (args.all2all and args.master_addr):
        parser.error("--nnodes needs --all2all and --master-addr.")
    if args.gpus % args.nnodes or not 0 <= args.node_rank < args.nnodes:
        parser.error("--nnodes must divide --gpus, and --node-rank must be from 0 to one below it.")
    if args.json and (args.json.is_dir() or not args.json.parent.is_dir()):
        parser.error(f"--json {args.json} is not a file in a folder that exists.")
    return args


def survey(folder: Path, options: dict[str, Any]) -> tuple[ModelSizes, int, int]:
    """In a launcher's process: the model's axes, its context, and the KV bytes of a token on one rank."""
    from vllm_tppad.nogpu.dry.build import configure
    from vllm_tppad.patches.config.sizes import describe

    config = configure(folder, **options).model_config
    values = (
        2 * config.get_total_num_hidden_layers() * config.get_total_num_kv_heads() * config.get_head_size()
    )
    return describe(config), config.max_model_len, values * config.dtype.itemsize


def run(args: argparse.Namespace) -> list[Row]:
    here, found = args.gpus // args.nnodes, [] if args.cpu else machine.local_gpus()
    on_gpus = len(found) >= here
    if args.all2all and not (on_gpus or args.cpu):  # on CPU ranks, vLLM uses one backend whichever is named
        raise errors.Failure(f"--all2all needs {here} GPUs on this machine, and it has {len(found)}.")
    device = found[0][0] if on_gpus else "CPU ranks"
    options: dict[str, Any] = {
        "dtype": (args.dtype or ("auto" if on_gpus else "float32")).strip().lower(),
        "trust_remote_code": args.trust_remote_code,
        "language_model_only": True,
        "skip_tokenizer_init": True,
    }
    with (
        models.resolve(args.model, args.revision) as model,
        machine.launch(None if on_gpus else nogpu.CPU, args.verbose) as launcher,
        tempfile.TemporaryDirectory() as folder,
    ):
        checkpoint = Checkpoint(model, args.layers, Path(folder))
        with common.progress() as step:
            step("Importing vLLM and sizing the model")
            ((axes, context, token_bytes),) = launcher.run(survey, 1, checkpoint.folder, options)
            if not on_gpus:
                (needs,) = launcher.run(footprint.measure, 1, checkpoint.folder, 1, pickle.dumps(options))
                needs.require_host(here)
        if args.all2all and not any(axis.kind == "experts" for axis in axes.axes):
            raise errors.Failure(f"--all2all needs a mixture of experts, and {args.model} has none.")
        checkpoint.fetch_weights()
        kv_bytes = args.kv_cache_memory_bytes or (None if on_gpus else CPU_KV_TOKENS * token_bytes)
        options |= checkpoint.options | {"kv_cache_memory_bytes": kv_bytes} | (GPU_OPTIONS if on_gpus else {})
        memory = f"{text.size(kv_bytes)} of KV cache" if kv_bytes else "vLLM's default share of its memory"
        print(f"Running {args.model} on {args.gpus} {device} (GPUs here: {len(found)}), each with {memory}.")
        requests = (workload.ON_GPUS if on_gpus else workload.ON_CPUS).within(context)
        with common.progress() as step:
            contest = Contest(launcher, checkpoint, args.gpus, options, requests, args.repeats, step)
            cluster = Cluster(args.nnodes, args.node_rank, args.master_addr, args.master_port)
            rows = contest.backends(args.all2all, cluster) if args.all2all else contest.layouts(axes)
    if contest.first:
        each = " on each rank" if args.all2all else ""
        print(f"Requests{each}. KV-limited: {contest.first.overflow}. Short: {requests.short}.")
    return [row | {"model": args.model, "gpus": args.gpus, "device": device} for row in rows]


def main(arguments: list[str] | None = None) -> int:
    args = parse(arguments)
    try:
        rows = run(args)
    except Exception as error:
        if args.verbose:
            raise
        print(f"throughput.py: {errors.one_line(error)}", file=sys.stderr)
        return 2
    if args.json:
        args.json.write_text(json.dumps(rows, indent=2) + "\n")
    report.show(rows)
    agreed = [row["agrees"] for row in rows if "error" not in row]
    return int(not all(agreed)) if agreed else 2


if __name__ == "__main__":
    sys.exit(main())
