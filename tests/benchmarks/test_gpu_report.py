"""`gpu-report`, with small programs in the place of the checks that need a GPU."""

import json
import socket
from pathlib import Path

import psutil
import pytest
import typer

from tests.wide_ep import stand_ins
from vllm_tppad import cli, gpus
from vllm_tppad.tools import machine
from vllm_tppad.tools.gpu_report import checks, masked_gemm, private
from vllm_tppad.tools.gpu_report.checks import Check, Machine

PROGRAMS = {
    "hangs": "import os, time; print(os.getpid(), flush=True); time.sleep(60)",
    "crashes": "import os; raise RuntimeError(os.environ['HF_TOKEN'])",
    "differs": "import sys; print('{}'); sys.exit('vllm-tppad: Mismatch.')",
    "passes": "import json, os; print(json.dumps([n for n in os.environ if 'TPPAD' in n]))",
}


@pytest.fixture
def report(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)

    def run(count, *arguments):
        monkeypatch.setattr(machine, "local_gpus", lambda: [("NVIDIA L4", 24 << 30)] * count)
        monkeypatch.setattr(machine, "describe", lambda: {"gpus": count})  # it would ask the driver
        code = cli.main(["gpu-report", *arguments])
        return code, json.loads(Path("tppad-gpu-report.json").read_text())

    return run


def test_it_goes_on_after_each_kind_of_failure_and_keeps_secrets(report, monkeypatch):
    for name, source in PROGRAMS.items():
        Path(f"{name}.py").write_text(source)
    own = [Check(name, f"-m {name}", 1, env={"VLLM_TPPAD_ALL_REDUCE": "1"}) for name in PROGRAMS]
    monkeypatch.setattr(checks, "all_checks", lambda here: [*own, Check("large", "-m passes", 2)])
    monkeypatch.setenv("HF_TOKEN", "a-made-up-secret")
    monkeypatch.setenv("VLLM_TPPAD", "0")
    code, written = report(1, "--timeout", "2")
    hangs, crashes, differs, passes, _ = entries = written["checks"]
    assert [entry["status"] for entry in entries] == ["timed out", "error", "failed", "passed", "skipped"]
    assert code == 1 and written["finished"] and not psutil.pid_exists(hangs["result"])
    assert (crashes["reason"], differs["reason"]) == ("RuntimeError: (hidden)", "Mismatch.")
    assert passes["result"] == ["VLLM_TPPAD_ALL_REDUCE"] and "made-up" not in json.dumps(written)


def test_with_no_gpu_everything_is_skipped_and_that_is_no_pass(report):
    code, written = report(0)
    assert code == 2 and all("this machine has 0" in entry["reason"] for entry in written["checks"])


def test_each_machine_gets_the_checks_that_it_can_run():
    def lines(count, name):
        here = Machine(count, gpus.find(name))
        return {each.name: here.arguments(each) for each in checks.all_checks(here) if not here.lacks(each)}

    one, two, eight = lines(1, "RTX 4090"), lines(2, "H100 PCIe"), lines(8, "H100")
    assert all("--share-gpu" in words for words in one.values() if words[0] == "verify")
    assert {"tp3", "dcp", "shares"} <= one.keys() and not {"bench", "masked-gemm"} & one.keys()
    assert "--share-gpu" not in two["tp2"] and "--share-gpu" in two["tp3"] and "masked-gemm" in two
    assert "multicast" not in lines(4, "A100") and "7" in eight["multicast"]
    commands = typer.main.get_command(cli.app).commands
    for command, *words in (*one.values(), *eight.values()):
        if command != "-m":
            commands[command].make_context(command, words)  # raises if they do not parse


def test_what_names_the_user_is_hidden_and_versions_are_not():
    text = (
        f"{Path.home()}/a on {socket.gethostname()} 10.1.2.3 https://u:p@corp.example/x?sig=1 cuda-12.9.1.4"
    )
    hidden = "~/a on (hidden) (hidden) https://(hidden)/x?(hidden) cuda-12.9.1.4"
    assert private.hide({"log": [text], "seconds": 3}) == {"log": [hidden], "seconds": 3}


def test_the_claims_about_the_masked_gemm_can_fail():
    def keeps_to_its_rows(a, b, output, counts, rows):
        products = a[0].float() @ b[0].float().mT
        output.view(products.shape)[counts > 0] = products[counts > 0].to(output.dtype)

    def swaps_experts(a, b, *rest):
        stand_ins.masked_gemm(a, (b[0].float().flip(0).to(b[0].dtype), b[1]), *rest)

    def verdicts(kernel):
        gemm = masked_gemm.Gemm(kernel, "cpu", experts=2, n=128, k=128)
        return [claim(gemm) for claim in masked_gemm.CLAIMS if "graph" not in claim.__name__]

    assert verdicts(stand_ins.masked_gemm) == [True, True, True]
    assert verdicts(keeps_to_its_rows) == [True, False, False]
    assert verdicts(swaps_experts) == [False, True, False]
