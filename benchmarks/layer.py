"""Time a decoder layer on one GPU at the slowest rank's shapes, for each layout and each candidate unit.

It needs only torch, and leaves out communication.
"""

import argparse
from dataclasses import replace

from harness import shapes, sizes

from vllm_tppad.layout.spans import partition

UNITS = (256, 128, 64, 32, 16, 8, 1)  # of MLP columns
DENSE = [name for name, config in sizes.MODELS.items() if config["model_type"] == "llama"]


def candidates(config: sizes.Config, devices: int) -> dict[str, shapes.Shape]:
    layouts = shapes.of_layouts(config, devices)
    widths = {unit: partition(config["intermediate_size"], unit, devices)[0].padded_size for unit in UNITS}
    return layouts | {f"unit {unit}": replace(layouts["tppad"], columns=widths[unit]) for unit in UNITS}


def print_measured(config: sizes.Config, counts: list[int], device: str, shrink: int) -> None:
    from harness.decoder_layer import STEPS, Timer

    timer = Timer(config, device, shrink)
    print(f"Measured on {timer.device_name}: milliseconds a layer, and in brackets that over tppad's.")
    if shrink > 1:
        print(
            f"The hidden size and the lengths are divided by {shrink}: this only shows that the script runs."
        )
    for devices in counts:
        named = candidates(config, devices)
        times = {shape: timer.milliseconds(shape) for shape in dict.fromkeys(named.values())}
        print(f"\n{devices} GPUs".ljust(52), *(f"{step:>18}" for step in STEPS))
        for name, shape in named.items():
            pairs = zip(times[shape], times[named["tppad"]], strict=True)
            print(f"{name:<12} {shape!s:<38}", *(f"{own:>11.3f} ({own / ours:.2f})" for own, ours in pairs))


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", choices=DENSE, default="Llama-3.1-70B")
    parser.add_argument(
        "--gpus", type=int, nargs="+", default=[3, 5, 6, 7], metavar="N", help="to lay out for"
    )
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda")
    parser.add_argument(
        "--shrink", type=int, metavar="N", help="divide sizes by this; by default 64 on the CPU"
    )
    args = parser.parse_args(arguments)
    shrink = {"cuda": 1, "cpu": 64}[args.device] if args.shrink is None else args.shrink
    if min(args.gpus) < 2 or not 1 <= shrink <= 1024:
        parser.error("--gpus must be at least 2, and --shrink from 1 to 1024.")
    print_measured(sizes.MODELS[args.model], args.gpus, args.device, shrink)


if __name__ == "__main__":
    main()
