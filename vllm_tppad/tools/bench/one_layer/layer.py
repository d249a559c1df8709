"""Time a decoder layer on one GPU at the slowest rank's shapes, for each layout and each candidate unit.

It needs only torch, and leaves out communication.
"""

from dataclasses import replace

from vllm_tppad.layout.spans import partition
from vllm_tppad.tools.bench import configs
from vllm_tppad.tools.bench.one_layer import shapes

COUNTS = [3, 5, 6, 7]  # of GPUs to lay out for
UNITS = (256, 128, 64, 32, 16, 8, 1)  # of MLP columns


def candidates(config: configs.Config, devices: int) -> dict[str, shapes.Shape]:
    layouts = shapes.of_layouts(config, devices)
    widths = {unit: partition(config["intermediate_size"], unit, devices)[0].padded_size for unit in UNITS}
    return layouts | {f"unit {unit}": replace(layouts["tppad"], columns=widths[unit]) for unit in UNITS}


def print_measured(config: configs.Config, counts: list[int], device: str, shrink: int) -> None:
    from vllm_tppad.tools.bench.one_layer.decoder_layer import STEPS, Timer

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


if __name__ == "__main__":  # as `gpu-report` runs it
    print_measured(configs.LLAMA_70B, COUNTS, "cuda", shrink=1)
