"""Run one check in a process of its own, and make its entry of the report."""

import json
import os
import shlex
import subprocess
import sys
import tempfile
import time
from typing import Any

from vllm_tppad import envs
from vllm_tppad.tools.bench.isolated import VARIABLES
from vllm_tppad.tools.gpu_report import private
from vllm_tppad.tools.gpu_report.checks import COMMAND, Check, Machine

PASSED, FAILED, ERROR, TIMED_OUT, SKIPPED = "passed", "failed", "error", "timed out", "skipped"
_LOG_LINES, _LINE_LENGTH = 150, 1000


def command(check: Check, here: Machine) -> str:
    """To run it again alone."""
    variables = (f"{name}={shlex.quote(value)}" for name, value in check.env.items())
    program = "python" if check.is_module else COMMAND
    return " ".join([*variables, shlex.join([program, *here.arguments(check)])])


def run(check: Check, here: Machine, timeout: int) -> dict[str, Any]:
    entry: dict[str, Any] = {"name": check.name, "command": command(check, here)}
    if reason := here.lacks(check):
        return entry | {"status": SKIPPED, "reason": reason}
    arguments = here.arguments(check)
    if not check.is_module:
        arguments = ["-m", "vllm_tppad.cli", *arguments, "--verbose"]
    started = time.monotonic()
    code, output, log = _python(arguments, check.env, timeout)
    entry |= {"seconds": round(time.monotonic() - started), "result": private.hide(_json_or_lines(output))}
    if code == 0:
        return entry | {"status": PASSED}
    lines = [line[:_LINE_LENGTH] for line in private.hide(log).splitlines()]
    if code is None:
        status, reason = TIMED_OUT, f"It had not finished after {timeout} s."
    else:
        # Python also exits with 1 after a traceback, but then there is no result.
        status = FAILED if code == 1 and isinstance(entry["result"], dict) else ERROR
        own = [line for line in lines if line.startswith(f"{COMMAND}: ")] or lines or [f"Exit code {code}."]
        reason = own[-1].removeprefix(f"{COMMAND}: ")
    return entry | {"status": status, "reason": reason, "log": lines[-_LOG_LINES:]}


def _python(arguments: list[str], env: dict[str, str], timeout: int) -> tuple[int | None, str, str]:
    """The exit code, or None after the timeout, with stdout and stderr.

    A launcher's ranks end when their caller does. Its temporary files would stay, so it gets a folder.
    """
    inherited = {name: value for name, value in os.environ.items() if name not in (*VARIABLES, envs.PLATFORM)}
    with (
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder,
        tempfile.TemporaryFile("a+", errors="replace") as output,
        tempfile.TemporaryFile("a+", errors="replace") as log,
    ):
        try:
            code: int | None = subprocess.run(
                [sys.executable, *arguments],
                env=inherited | env | {"TMPDIR": folder},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=log,
                timeout=timeout,
            ).returncode
        except subprocess.TimeoutExpired:
            code = None
        output.seek(0)
        log.seek(0)
        return code, output.read(), log.read()


def _json_or_lines(output: str) -> Any:
    try:
        return json.loads(output)
    except ValueError:
        return output.splitlines()
