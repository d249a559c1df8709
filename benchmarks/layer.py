"""Time a decoder layer on one GPU at the slowest rank's shapes, for each layout and each candidate unit.

It needs only torch, and leaves out communication.
"""

import argparse

from harness import sizes

from vllm_tppad.tools.bench.one_layer import layer

DENSE = [name for name, config in sizes.MODELS.items() if config["model_type"] == "llama"]


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", choices=DENSE, default="Llama-3.1-70B")
    parser.add_argument(
        "--gpus", type=int, nargs="+", default=layer.COUNTS, metavar="N", help="to lay out for"
    )
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda")
    parser.add_argument(
        "--shrink", type=int, metavar="N", help="divide sizes by this; by default 64 on the CPU"
    )
    args = parser.parse_args(arguments)
    shrink = {"cuda": 1, "cpu": 64}[args.device] if args.shrink is None else args.shrink
    if min(args.gpus) < 2 or not 1 <= shrink <= 1024:
        parser.error("--gpus must be at least 2, and --shrink from 1 to 1024.")
    layer.print_measured(sizes.MODELS[args.model], args.gpus, args.device, shrink)


if __name__ == "__main__":
    main()
