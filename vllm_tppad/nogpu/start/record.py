"""What one rank launches and exchanges, and where it reads a value that no kernel has computed."""

import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from types import CodeType
from typing import Any

import torch

from vllm_tppad import contracts
from vllm_tppad.nogpu.dry.platform import GPU
from vllm_tppad.nogpu.start.results import Collective, WouldFail

NO_LAYER = "the model runner"

kernels: set[str] = set()
collectives: list[Collective] = []  # since the engine's last call
readers: set[CodeType] = set()  # the functions that were given a made-up value
layer_names: dict[torch.nn.Module, str] = {}
_checked_calls: list[str] = []


def launch(kernel: str, arguments: Mapping[str, Any]) -> None:
    """Raises `WouldFail` if the kernel would not take these arguments."""
    if kernel in contracts.TABLE or not _checked_calls:
        kernels.add(kernel)
    if demand := contracts.broken(kernel, arguments, GPU.capability):
        raise WouldFail(f"In {current_layer()}: {demand}")


@contextmanager
def checked_call(function: str, arguments: Mapping[str, Any]) -> Iterator[None]:
    """A library's function that has a contract, which also stands for the kernels that it launches."""
    launch(function, arguments)
    _checked_calls.append(function)
    try:
        yield
    finally:
        _checked_calls.pop()


def collective(name: str, ranks: int, *operands: object) -> None:
    shown = [
        f"{operand.dtype} {list(operand.shape)}" if isinstance(operand, torch.Tensor) else str(operand)
        for operand in operands
    ]
    collectives.append(Collective(f"{name}({', '.join(shown)}) among {ranks} ranks", current_layer()))


def read() -> None:
    frame = sys._getframe(1)
    while frame.f_back and frame.f_globals["__name__"].startswith(("torch.", __package__)):
        frame = frame.f_back
    readers.add(frame.f_code)


def current_layer() -> str:
    """The innermost of the model's layers that is running."""
    frame = sys._getframe(1)
    while frame.f_back:
        if frame.f_code.co_name == "_call_impl" and (name := layer_names.get(frame.f_locals["self"])):
            return name
        frame = frame.f_back
    return NO_LAYER
