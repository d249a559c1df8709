from contextlib import nullcontext
from types import SimpleNamespace

import pytest

from vllm_tppad import cli
from vllm_tppad.tools import machine


@pytest.fixture
def command(launcher, monkeypatch, capsys, tmp_path_factory):
    """Runs `vllm-tppad ARGUMENTS` as on a machine with no GPU, on the session's launchers.

    `plan` asks for a launcher that is not warmed up, and gets the dry H100.
    """
    monkeypatch.setattr(
        machine, "launch", lambda platform, verbose: nullcontext(launcher((platform or "h100").lower()))
    )
    monkeypatch.setattr(machine, "local_gpus", list)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))

    def run(*arguments):
        capsys.readouterr()
        code = cli.main([str(argument) for argument in arguments])
        out, err = capsys.readouterr()
        errors = [line for line in err.splitlines() if not line.endswith("...")]  # not progress
        assert len(errors) == (code != 0), err
        return SimpleNamespace(code=code, out=out, err=err, error="".join(errors))

    return run
