from contextlib import nullcontext
from types import SimpleNamespace

import pytest

from vllm_tppad import cli


@pytest.fixture
def command(launcher, monkeypatch, capsys):
    """Runs `vllm-tppad ARGUMENTS` as on a machine with no GPU, on the session's launchers."""
    monkeypatch.setattr(
        cli.common, "launch", lambda platform, verbose: nullcontext(launcher(platform.lower()))
    )
    monkeypatch.setattr(cli.common, "local_gpus", list)

    def run(*arguments):
        capsys.readouterr()
        code = cli.main([str(argument) for argument in arguments])
        out, err = capsys.readouterr()
        errors = [line for line in err.splitlines() if not line.endswith("...")]  # not progress
        assert len(errors) == (code != 0), err
        return SimpleNamespace(code=code, out=out, error="".join(errors))

    return run
