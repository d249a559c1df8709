"""Whether an error in a dry start is one that real GPUs would give too."""

import dis
import re
from types import TracebackType

from vllm_tppad.errors import Refused
from vllm_tppad.nogpu.start import record
from vllm_tppad.nogpu.start.results import CannotTell, WouldFail

# What each package raises over shapes and options. The libraries raise others over their toolchain.
_CHECKS: dict[str, tuple[type[Exception], ...]] = {
    "vllm": (AssertionError, ValueError, RuntimeError, TypeError),
    "vllm_tppad": (Exception,),
    "transformers": (ValueError,),
    "flashinfer": (AssertionError, ValueError),
    "humming": (AssertionError, ValueError),
}
_TENSORS_DO_NOT_FIT = re.compile(r"shape|size|dimension|broadcast|reduction dim|scalar type|same dtype")


def judge(error: Exception) -> Exception:
    """The error, if it came of shapes and options alone. Otherwise `CannotTell`, with its words."""
    if isinstance(error, Refused | WouldFail | CannotTell):
        return error
    if isinstance(error.__cause__, Exception) and isinstance(cause := judge(error.__cause__), CannotTell):
        return cause
    if not (place := _innermost(error.__traceback__)):
        return CannotTell(repr(error))
    module, code = place.tb_frame.f_globals["__name__"], place.tb_frame.f_code
    if code in record.readers:
        return CannotTell(f"{module}.{code.co_name} depends on values that only a GPU computes: {error!r}")
    if dis.opname[code.co_code[place.tb_lasti]] in ("RAISE_VARARGS", "RERAISE"):
        if isinstance(error, _CHECKS.get(module.partition(".")[0], ())):
            return error
    elif isinstance(error, RuntimeError) and _TENSORS_DO_NOT_FIT.search(str(error)):
        return WouldFail(f"In {module}.{code.co_name}: {error}")
    return CannotTell(f"The dry GPU cannot run {module}.{code.co_name}: {error!r}")


def _innermost(traceback: TracebackType | None) -> TracebackType | None:
    """The last call that is neither torch's nor a stand-in's."""
    found = None
    while traceback:
        if not f"{traceback.tb_frame.f_globals.get('__name__')}.".startswith(("torch.", __package__)):
            found = traceback
        traceback = traceback.tb_next
    return found
