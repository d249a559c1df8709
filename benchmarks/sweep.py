"""Dry-start every model of some folders: at every TP size on H100, and at TP 3 and 6 on three other GPUs.

    python benchmarks/sweep.py [--fetch] CONFIGS... results.jsonl [--table docs/support.md]

Each of CONFIGS holds one folder a model, with a config.json. Cells already in the results are skipped.
"""

import argparse
import json
import os
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any

import support_table
from shallow import shallow_copy

from vllm_tppad import gpus
from vllm_tppad.nogpu.launcher import Launcher
from vllm_tppad.tools.check import check
from vllm_tppad.tools.errors import Failure

SIZES = {"H100": (2, 3, 4, 5, 6, 7, 8, 12, 16, 24, 32), "RTX 3090": (3, 6), "GB10": (3, 6), "B200": (3, 6)}
FLAGS = ["--max-model-len", "4096", "--max-num-seqs", "64", "--distributed-executor-backend", "mp"]
# What most starts import. Here they are imported once for all.
IMPORTS = """humming.ops humming.schema quack.compile_utils vllm.vllm_flash_attn.cute.interface
vllm.compilation.backends vllm.model_executor.layers.mamba.mamba_mixer2 vllm.v1.attention.backends.flashinfer
vllm.v1.attention.backends.flex_attention vllm.v1.attention.backends.triton_attn
vllm.v1.attention.backends.turboquant_attn vllm.model_executor.models.qwen3_next
vllm.model_executor.models.qwen3_vl vllm.model_executor.models.deepseek_v2 vllm_tppad.nogpu.start.engine"""


def start(launcher: Launcher, gpu: gpus.Gpu, model: Path, tp: int) -> dict[str, object]:
    """The GPU gets memory enough for any model, since `plan` answers whether one fits."""
    own_flags = model / "flags.json"
    flags = [
        str(model),
        "-tp",
        str(tp),
        *FLAGS,
        *(json.loads(own_flags.read_bytes()) if own_flags.exists() else []),
    ]
    try:
        _, started = check(launcher, replace(gpu, memory_mib=1 << 20), flags, lambda step: None)
    except Failure as failure:
        return {"result": "no" if failure.code == 1 else "not checked", "error": str(failure)[:600]}
    except ChildProcessError as error:
        return {"result": "not checked", "error": str(error)}
    return {"result": "yes", "kernels": sorted(started.kernels)}


def fetch(configs: Path) -> None:
    from huggingface_hub import snapshot_download

    for hub_id in Path(__file__).with_name("models.txt").read_text().split():
        folder = configs / hub_id.replace("/", "--")
        if not (folder / "config.json").exists():
            snapshot_download(
                hub_id, allow_patterns=["config.json", "hf_quant_config.json"], local_dir=folder
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("configs", type=Path, nargs="+")
    parser.add_argument("results", type=Path, help="JSON lines, appended to")
    parser.add_argument("--fetch", action="store_true", help="first download the configs of models.txt")
    parser.add_argument("--gpu", nargs="+", choices=SIZES, default=SIZES)
    parser.add_argument("--tp", type=int, nargs="+", help="in the place of each GPU's sizes")
    parser.add_argument("--only", default="*", help="a glob over the models' folder names")
    parser.add_argument("--retry", action="store_true", help="run the cells that did not start again")
    parser.add_argument("--jobs", type=int, default=2, help="cells at once")
    parser.add_argument("--table", type=Path, help="a Markdown page whose table of starts to replace")
    args = parser.parse_args()
    if args.fetch:
        fetch(args.configs[0])
    args.results.touch()
    rows = map(json.loads, args.results.read_text().splitlines())
    cells = {(row["model"], row["gpu"], row["tp"]): row for row in rows}
    done = {cell for cell, row in cells.items() if not (args.retry and "error" in row)}
    models = [path.parent for each in args.configs for path in sorted(each.glob(f"{args.only}/config.json"))]
    for name in args.gpu:
        todo = [(m, tp) for m in models for tp in args.tp or SIZES[name] if (m.name, name, tp) not in done]
        for row in sweep(gpus.find(name), todo, args.jobs) if todo else ():
            cells[row["model"], name, row["tp"]] = row
            print(row["model"], name, row["tp"], row["result"], row.get("error", ""), flush=True)
            with args.results.open("a") as results:
                print(json.dumps(row), file=results)
    if args.table:
        support_table.write_starts(args.table, models, SIZES, cells)


def sweep(gpu: gpus.Gpu, cells: list[tuple[Path, int]], jobs: int) -> Iterator[dict[str, Any]]:
    with (
        open(os.devnull, "w") as quiet,
        tempfile.TemporaryDirectory() as folder,
        Launcher(gpu.name, quiet, IMPORTS.split()) as launcher,
        ThreadPoolExecutor(jobs) as pool,
    ):
        copies = {model: shallow_copy(model, Path(folder)) for model in {model for model, _ in cells}}
        results = pool.map(lambda cell: start(launcher, gpu, copies[cell[0]], cell[1]), cells)
        for (model, tp), result in zip(cells, results, strict=True):
            yield {"model": model.name, "gpu": gpu.name, "tp": tp, **result}


if __name__ == "__main__":
    main()
