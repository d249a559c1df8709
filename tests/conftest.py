"""Warm launchers, each started by the first test that needs it."""

import functools
from contextlib import ExitStack

import pytest

from vllm_tppad.nogpu.launcher import Launcher


@pytest.fixture(scope="session")
def launcher():
    """`launcher("gb10")` is the session's launcher for that platform."""
    with ExitStack() as launchers:
        yield functools.cache(lambda platform: launchers.enter_context(Launcher(platform)))


@pytest.fixture(scope="session")
def cpu(launcher):
    return launcher("cpu")


@pytest.fixture(scope="session")
def dry(launcher):
    return launcher("h100")
