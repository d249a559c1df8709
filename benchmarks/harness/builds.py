"""Build well-known models on the dry GPU, as `vllm-tppad plan` does."""

from collections.abc import Iterable

from harness import sizes
from vllm_tppad import gpus
from vllm_tppad.cli import common
from vllm_tppad.nogpu.launcher import Launcher
from vllm_tppad.tools import machine
from vllm_tppad.tools.bench import configs
from vllm_tppad.tools.plan.splits import Split
from vllm_tppad.tools.plan.survey import Built

Key = tuple[str, str, Split]  # the names of a GPU and of a checkpoint, and how it is split


def of_all(keys: Iterable[Key]) -> dict[Key, Built]:
    wanted: dict[str, dict[str, list[Split]]] = {}
    for gpu, model, split in dict.fromkeys(keys):
        wanted.setdefault(gpu, {}).setdefault(model, []).append(split)
    found = {}
    with common.progress() as step:
        for gpu, models in wanted.items():
            with machine.launch(gpu, verbose=False) as dry:
                for model, splits in models.items():
                    step(f"Building {model} on a dry {gpu}")
                    found |= of_model(dry, gpu, model, splits)
    return found


def of_model(dry: Launcher, gpu: str, model: str, splits: list[Split]) -> dict[Key, Built]:
    with configs.saved(sizes.CHECKPOINTS[model]) as folder:
        (built,) = dry.run(_build, 1, [str(folder)], gpus.find(gpu), splits)
    return {(gpu, model, each.split): each for each in built}


def _build(flags: list[str], gpu: gpus.Gpu, splits: list[Split]) -> tuple[Built, ...]:
    from vllm_tppad.tools.plan.building import measure

    return measure.builds(flags, gpu, splits)
