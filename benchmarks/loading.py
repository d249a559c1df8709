"""Load time and peak host memory a rank, against stock vLLM at the even sizes on either side.

It writes a checkpoint of Llama-3.1-8B's first layers to a temporary folder, and loads it on CPU ranks.
"""

import argparse
import os
from pathlib import Path
from statistics import median
from typing import Any

from harness import sizes

from vllm_tppad import nogpu
from vllm_tppad.cli import common
from vllm_tppad.tools import machine, text
from vllm_tppad.tools.bench import configs, stock

EVEN = (2, 4, 8)


def write(folder: Path) -> int:
    from harness import loader

    return loader.write_checkpoint(folder)


def load(measure: str, folder: Path) -> Any:
    """In each rank of a launcher's world: the function of `loader` with this name."""
    from harness import loader

    tp, rank = int(os.environ["WORLD_SIZE"]), int(os.environ["RANK"])
    return loader.in_turn(getattr(loader, measure), folder, tp, rank)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("-tp", type=int, choices=(3, 5, 6, 7), default=3)
    parser.add_argument("--layers", type=int, choices=range(1, 33), default=6, metavar="N")
    parser.add_argument("--repeats", type=int, choices=range(1, 100), default=3, metavar="N")
    args = parser.parse_args()
    below, above = max(tp for tp in EVEN if tp < args.tp), min(tp for tp in EVEN if tp > args.tp)
    switch = {below: stock.OFF, args.tp: stock.ON, above: stock.OFF}
    config = sizes.MODELS["Llama-3.1-8B"] | {"num_hidden_layers": args.layers}
    loads: dict[int, list[dict[str, float]]] = {tp: [] for tp in switch}
    with configs.saved(config) as folder, machine.launch(nogpu.CPU, False) as cpu, common.progress() as step:
        step("Writing the checkpoint")
        (total,) = cpu.run(write, 1, folder)
        step("Looking for copies")
        copies = {tp: max(cpu.run(load, tp, "largest_copy", folder, env=env)) for tp, env in switch.items()}
        for repeat in range(args.repeats):
            step(f"Loading, round {repeat + 1} of {args.repeats}")
            for tp, env in switch.items():
                loads[tp] += cpu.run(load, tp, "timed", folder, env=env)

    typical = {tp: {key: median(run[key] for run in runs) for key in runs[0]} for tp, runs in loads.items()}
    print(f"A checkpoint of {text.size(total)}, in the page cache. Medians over ranks and repeats.")
    common.print_table(
        ("Layout", "Weights", "Seconds", "Range", "Peak memory", "Largest copy"),
        (
            (
                f"{'tppad' if tp == args.tp else 'stock'} TP {tp}",
                text.size(typical[tp]["weights"]),
                f"{typical[tp]['seconds']:.2f}",
                " to ".join(f"{pick(run['seconds'] for run in runs):.2f}" for pick in (min, max)),
                text.size(typical[tp]["peak"]),
                f"{copies[tp]:,} B",
            )
            for tp, runs in loads.items()
        ),
    )
    share = (1 / args.tp - 1 / above) / (1 / below - 1 / above)
    for key, title in (("seconds", "Time"), ("peak", "Peak memory")):
        ours, low, high = (typical[tp][key] for tp in (args.tp, below, above))
        print(
            f"{title}: {ours / low:.2f}x TP {below}'s, {ours / high:.2f}x TP {above}'s, "
            f"{ours / (high + share * (low - high)):.2f}x stock interpolated to a rank of the same size."
        )


if __name__ == "__main__":
    main()
