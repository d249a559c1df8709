"""What the commands share: arguments, errors, progress and the machine's GPUs."""

import os
import re
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated

import typer

from vllm_tppad import gpus

if TYPE_CHECKING:
    from vllm.config import ModelConfig

    from vllm_tppad.layout import Layout
    from vllm_tppad.nogpu.launcher import Launcher

MOST_GPUS = 1024
DEFAULT_GPU = "H100"
_NEEDS_A_DEVICE = re.compile(
    r"meta tensor|Meta kernel|'Meta' backend|NVIDIA driver|CUDA GPUs|allocate memory|^MemoryError", re.I
)


class Failure(Exception):
    """Ends a command with this message and exit code."""

    def __init__(self, message: str, code: int = 2) -> None:
        super().__init__(message)
        self.code = code


def will_not_start(error: str, preface: str = "") -> Failure:
    """A dry build's error is the one that `vllm serve` would give, unless it comes from having no device."""
    if _NEEDS_A_DEVICE.search(error):
        return Failure(f"Cannot tell without a GPU. {error}")
    return Failure(f"It will not start. {preface}{error}", code=1)


def gpu_count(count: int | None) -> int | None:
    if count is not None and not 1 <= count <= MOST_GPUS:
        raise Failure(f"The number of GPUs must be from 1 to {MOST_GPUS}, not {count}.")
    return count


def mebibytes(text: str) -> int:
    """A GPU's memory as people write it. Makers mean GiB by GB."""
    found = re.fullmatch(r"\s*(\d+(?:\.\d+)?)\s*(?:([gm])(?:i?b)?)?\s*", text, re.I)
    count = float(found[1]) * (1 if found[2] in ("m", "M") else 1024) if found else 0
    if not 1 << 10 <= count <= 1 << 22:
        raise Failure(f"--gpu-memory takes 1 to 4096 GiB, written as 24, 79.6GiB or 81559MiB, not {text!r}.")
    return int(count)


def tokens(text: str) -> int:
    """A length as vLLM reads one: k is 1000, and K is 1024."""
    units = {"": 1, "k": 10**3, "K": 1 << 10, "m": 10**6, "M": 1 << 20}
    if not (found := re.fullmatch(r"\s*([1-9]\d{0,11})([kKmM]?)\s*", text)):
        raise Failure(f"--context takes a number of tokens such as 8192, 8K or 128k, not {text!r}.")
    return int(found[1]) * units[found[2]]


ModelName = Annotated[str, typer.Argument(metavar="MODEL", help="A hub id, a folder or a config.json.")]
Revision = Annotated[str | None, typer.Option(help="A branch, tag or commit on the hub.")]
Verbose = Annotated[bool, typer.Option("--verbose", help="Show vLLM's log, and a traceback with an error.")]
GpuName = Annotated[
    str | None,
    typer.Option("--gpu", metavar="NAME", help=f"By default this machine's, or else {DEFAULT_GPU}."),
]
GpuMemory = Annotated[
    int | None,
    typer.Option("--gpu-memory", parser=mebibytes, metavar="GIB", help="If not the usual for that GPU."),
]
TP = typer.Option(
    "-tp", "--tensor-parallel-size", callback=gpu_count, metavar="N", help="How many GPUs share each layer."
)


def one_line(error: BaseException) -> str:
    """The error's message. For a bare assertion in a rank, the assertion."""
    if hasattr(error, "format_message"):  # a usage error
        message = error.format_message()
    elif isinstance(error, KeyError) or not str(error):
        statement = re.findall(r'File ".*\n +(.+)', str(error.__cause__))[-1:]
        message = " in ".join([repr(error), *statement])
    else:
        message = re.sub(r"\[type=\w+, input_value=.*|For further information visit \S+", "", str(error))
    return " ".join(message.split())


def local_gpus() -> list[tuple[str, int | None]]:
    """The name and bytes of memory of each GPU that CUDA would use; None for unified memory."""
    import pynvml

    def describe(handle: object) -> tuple[str, int | None]:
        try:
            return pynvml.nvmlDeviceGetName(handle), pynvml.nvmlDeviceGetMemoryInfo(handle).total
        except pynvml.NVMLError_NotSupported:
            return pynvml.nvmlDeviceGetName(handle), None

    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError:  # no driver
        return []
    handles = {str(i): pynvml.nvmlDeviceGetHandleByIndex(i) for i in range(pynvml.nvmlDeviceGetCount())}
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(handles)).replace(" ", "").split(",")
    handles |= {pynvml.nvmlDeviceGetUUID(handle): handle for handle in handles.values()}
    return [describe(handles[name]) for name in visible if name in handles]


def choose_gpu(name: str | None, memory_mib: int | None) -> gpus.Gpu:
    """The GPU that the options name, or else the smallest of this machine's."""
    if name is None and (local := local_gpus()):
        name, memory = min(local, key=lambda found: found[1] or 0)
        if not (gpu := gpus.nearest(name, memory)):
            known = ", ".join(gpu.name for gpu in gpus.GPUS)
            raise Failure(
                f"This machine's {name} is unknown. Pass --gpu-memory and the nearest --gpu: {known}."
            )
    else:
        gpu = gpus.find(DEFAULT_GPU if name is None else name)
    return replace(gpu, memory_mib=memory_mib or gpu.memory_mib)


def layout_of(model_config: "ModelConfig") -> "Layout | None":
    """In a rank: the plugin's layout, or None where stock vLLM runs the model."""
    from vllm_tppad.patches import config

    return config.layout_of(model_config)


@contextmanager
def launch(platform: str | None, verbose: bool) -> Iterator["Launcher"]:
    """A launcher whose ranks are heard only if `verbose`, or if one dies."""
    from vllm_tppad.nogpu.launcher import Launcher

    if verbose:
        os.environ.setdefault("VLLM_LOGGING_LEVEL", "INFO")
    with tempfile.TemporaryFile("a+") as log, Launcher(platform, None if verbose else log) as launcher:
        try:
            yield launcher
        except ChildProcessError as error:
            log.seek(0)
            raise Failure(" Its last output: ".join([str(error), *log.readlines()[-1:]])) from error


@contextmanager
def progress() -> Iterator[Callable[[str], None]]:
    """Yields a function that names the current step: on a spinner in a terminal, else on a line of stderr."""
    from rich.console import Console
    from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

    console = Console(stderr=True)
    if not console.is_terminal:
        yield lambda step: console.out(f"{step}...", highlight=False)
        return
    columns = SpinnerColumn(), TextColumn("{task.description}", markup=False), TimeElapsedColumn()
    with Progress(*columns, console=console, transient=True, redirect_stdout=False) as spinner:
        task = spinner.add_task("", total=None)
        yield lambda step: spinner.update(task, description=step)


def print_table(header: Iterable[str], rows: Iterable[Iterable[object]]) -> None:
    from rich import box
    from rich.console import Console
    from rich.table import Column, Table

    columns = (Column(title, justify="right", overflow="fold") for title in header)
    table = Table(*columns, box=box.SIMPLE_HEAD, padding=(0, 0, 0, 1), pad_edge=False)
    for row in rows:
        table.add_row(*map(str, row))
    Console(markup=False, highlight=False).print(table)


def size(count: float) -> str:
    """A number of bytes."""
    return f"{count / 2**30:,.2f} GiB" if count >= 2**30 else f"{count / 2**20:.1f} MiB"
