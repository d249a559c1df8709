"""How the time to lay out, build and plan a model grows with ten times the layers, on the dry H100."""

import argparse
import time
from itertools import pairwise

from harness import sizes, stock

from vllm_tppad.cli import common
from vllm_tppad.layout import Layout
from vllm_tppad.nogpu.dry import build

OPTIONS = {
    "max_model_len": 1024,
    "kv_cache_memory_bytes": 32 << 30,
    "enforce_eager": True,
    "distributed_executor_backend": "mp",
}


def arithmetic(layout: Layout) -> None:
    """Every rank's width along every axis in every layer."""
    layout.summary()
    layout.distinct_ranks()
    for axis in layout.uneven():
        for layer in range(layout.model.layers):
            layout.widths(axis, layer)


def stages(config: sizes.Config, tp: int) -> list[float]:
    """In a launcher's process: the CPU milliseconds of each stage, for rank 0."""
    from vllm_tppad.nogpu.dry.worker import built
    from vllm_tppad.patches.config import describe

    with sizes.saved(config) as folder:
        worker_config, engine_config = (build.configure(folder, tp, **OPTIONS) for _ in range(2))
        layout = Layout(describe(engine_config.model_config), tp)
        build.cap_memory()
        marks = [time.process_time()]
        arithmetic(layout)
        marks.append(time.process_time())
        with built(worker_config) as worker:
            marks.append(time.process_time())
            rank = build.describe(worker)
        build.plan_here(engine_config, [rank])
        marks.append(time.process_time())
    return [1000 * (stop - start) for start, stop in pairwise(marks)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=sizes.MODELS, default="Gemma-3-27B")
    config = sizes.MODELS[parser.parse_args().model]
    depths = config["num_hidden_layers"], 10 * config["num_hidden_layers"]
    rows = []
    with common.launch("h100", verbose=False) as dry, common.progress() as step:
        for name, tp, env in (("tppad", 3, stock.ON), ("tppad", 7, stock.ON), ("stock", 8, stock.OFF)):
            step(f"Timing {name} at TP {tp}")
            few, many = (
                dry.run(stages, 1, config | {"num_hidden_layers": n}, tp, env=env)[0] for n in depths
            )
            for stage, a, b in zip(("layout", "building a rank", "KV cache"), few, many, strict=True):
                if name == "tppad" or stage != "layout":
                    rows.append((f"{name} TP {tp}", stage, f"{a:,.1f}", f"{b:,.1f}", f"{b / a:.1f}x"))
    common.print_table(("", "Stage", *(f"{n} layers, ms" for n in depths), "Growth"), rows)


if __name__ == "__main__":
    main()
