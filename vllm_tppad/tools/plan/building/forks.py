"""Make calls in forks of this process, which keep what it has imported and take their changes with them."""

import multiprocessing
import os
import traceback
from collections.abc import Callable, Mapping
from multiprocessing.connection import Connection, wait
from typing import Any, TypeVar

from vllm_tppad.nogpu.launcher import RankTraceback
from vllm_tppad.nogpu.parent import portable
from vllm_tppad.tools.errors import one_line

Key = TypeVar("Key")
Result = TypeVar("Result")

_AT_ONCE = min(4, len(os.sched_getaffinity(0)))


def forked(calls: Mapping[Key, Callable[[], Result]]) -> tuple[dict[Key, Result], dict[Key, str]]:
    """The results, and for each call that raised an error, that error in one line."""
    waiting, running = list(calls), dict[Any, Key]()
    results: dict[Key, Result] = {}
    errors: dict[Key, str] = {}
    while waiting or running:
        while waiting and len(running) < _AT_ONCE:
            ours, theirs = multiprocessing.Pipe()
            running[ours] = key = waiting.pop(0)
            with theirs:
                multiprocessing.get_context("fork").Process(target=_answer, args=(calls[key], theirs)).start()
        pipe: Any = wait(running)[0]
        try:
            failed, value = pipe.recv()
        except EOFError:
            raise ChildProcessError("A build died: it crashed, or the machine ran out of memory.") from None
        key = running.pop(pipe)
        if failed:
            errors[key] = value
        else:
            results[key] = value
    return results, errors


def _answer(call: Callable[[], Any], pipe: Connection) -> None:
    try:
        pipe.send((False, call()))
    except Exception as error:
        traceback.print_exc()  # heard with --verbose
        plain = portable(error)
        plain.__cause__ = RankTraceback(traceback.format_exc())
        pipe.send((True, one_line(plain)))
    os._exit(0)  # without waiting for the threads that vLLM started
