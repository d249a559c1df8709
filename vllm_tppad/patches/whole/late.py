"""Lay a model out after all, if its config looked even and stock vLLM then fails to divide a size.

A config may call a size anything, or leave it to the model's code. Stock vLLM's errors are the same on every
rank, and a model that it builds never comes here.
"""

from __future__ import annotations

import gc
import re
import traceback
from collections.abc import Callable
from typing import TYPE_CHECKING

from torch import nn

from vllm_tppad.errors import Refused
from vllm_tppad.patches.whole.traces import Snapshot

if TYPE_CHECKING:
    from vllm.config import VllmConfig

_DIVISION = re.compile(r"%|divi|multiple", re.I)
_ABOUT_SIZES = re.compile(r"%|divi|multiple|heads|size|shape|dim|parallel|rank|\btp", re.I)


def complaint_about_sizes(error: Exception) -> str | None:
    """If the error may be one of vLLM's checks of divisibility: its message, or else its statement."""
    if isinstance(error, ValueError):
        return str(error) if _DIVISION.search(str(error)) and not isinstance(error, Refused) else None
    statement = traceback.extract_tb(error.__traceback__)[-1].line or ""
    if str(error) and not _ABOUT_SIZES.search(f"{error} {statement}"):
        return None
    return str(error) or statement


def create(
    construct: Callable[[], nn.Module], lay_out: Callable[[], None], vllm_config: VllmConfig
) -> nn.Module:
    snapshot = Snapshot(vllm_config)
    try:
        return construct()
    except (AssertionError, ValueError) as error:
        if complaint_about_sizes(error) is None:
            raise
        _free_parameters(error)
    snapshot.restore()
    gc.collect()
    lay_out()
    return construct()


def _free_parameters(error: Exception) -> None:
    """torch.compile keeps the finished parts of the half-built model alive."""
    for frame, _ in traceback.walk_tb(error.__traceback__):
        module = frame.f_locals.get("self")
        if (
            frame.f_code.co_name == "__init__"
            and isinstance(module, nn.Module)
            and "_modules" in vars(module)
        ):
            for parameter in module.parameters():
                parameter.data = parameter.data.new_empty(0)
