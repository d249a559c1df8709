"""What the commands share: arguments, errors, progress and the machine's GPUs."""

import os
import re
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Annotated

import typer

if TYPE_CHECKING:
    from vllm.config import ModelConfig

    from vllm_tppad.layout import Layout
    from vllm_tppad.nogpu.launcher import Launcher

MOST_GPUS = 1024


class Failure(Exception):
    """Ends a command with this message and exit code."""

    def __init__(self, message: str, code: int = 2) -> None:
        super().__init__(message)
        self.code = code


def gpu_count(count: int | None) -> int | None:
    if count is not None and not 1 <= count <= MOST_GPUS:
        raise Failure(f"The number of GPUs must be from 1 to {MOST_GPUS}, not {count}.")
    return count


ModelName = Annotated[str, typer.Argument(metavar="MODEL", help="A hub id, a folder or a config.json.")]
Revision = Annotated[str | None, typer.Option(help="A branch, tag or commit on the hub.")]
Verbose = Annotated[bool, typer.Option("--verbose", help="Show vLLM's log, and a traceback with an error.")]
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

    table = Table(*(Column(title, justify="right") for title in header), box=box.SIMPLE_HEAD)
    for row in rows:
        table.add_row(*map(str, row))
    Console(markup=False, highlight=False).print(table)


def size(count: float) -> str:
    """A number of bytes."""
    return f"{count / 2**30:,.2f} GiB" if count >= 2**30 else f"{count / 2**20:.1f} MiB"
