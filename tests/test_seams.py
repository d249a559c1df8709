"""The contract with vLLM: every function and class that we wrap is where we expect it."""

import importlib
import pkgutil
import re
from pathlib import Path

import pytest

import vllm_tppad
from tests.checkpoints import tiny
from vllm_tppad.errors import SeamMoved
from vllm_tppad.layout import elementwise, families
from vllm_tppad.nogpu import engine
from vllm_tppad.patches import features
from vllm_tppad.patches.seams import Seams


def declared():
    for package in ("patches", "wide_ep", "corrections"):
        for module in pkgutil.iter_modules(importlib.import_module(f"vllm_tppad.{package}").__path__):
            if module.name != "seams":
                values = vars(importlib.import_module(f"vllm_tppad.{package}.{module.name}")).values()
                yield from (seam for value in values if isinstance(value, Seams) for seam in value)


SEAMS = {str(seam) for seam in declared()}


@pytest.fixture(scope="module")
def moved(dry):
    def find_all():
        from tests.wide_ep.stand_ins import install_deep_ep

        install_deep_ep()
        problems = {}
        for seam in declared():
            try:
                seam.find()
            except SeamMoved as error:
                problems[str(seam)] = f"{error} {error.__cause__!r}"
        return problems

    return dry.run(find_all, 1)[0]


@pytest.mark.parametrize("seam", sorted(SEAMS))
def test_a_seam_is_in_place(moved, seam):
    assert moved.get(seam) is None


def test_the_tables_name_classes_that_exist():
    roots = [Path(importlib.util.find_spec(name).origin).parent for name in ("vllm", "transformers")]
    folders = [roots[0] / "model_executor", roots[0] / "models", roots[1] / "models"]
    source = (path.read_text() for folder in folders for path in folder.rglob("*.py"))
    classes = {name for text in source for name in re.findall(r"^class (\w+)", text, re.MULTILINE)}
    assert {
        *families.BLOCKS,
        *families.BORROWERS,
        *families.NEEDLESS_CHECKS,
        *families.PACKED_MLPS,
        *elementwise.MLPS,
        *features.EQUAL_SHARD_CLASSES,
    } <= classes


def rename_an_argument():
    from vllm.v1.worker.gpu_worker import Worker

    original = Worker.initialize_from_config
    Worker.initialize_from_config = lambda self, plan: original(self, plan)


def test_after_a_seam_has_moved_only_a_model_that_needs_it_fails(cpu):
    assert engine.run(cpu, tiny("llama"), 2, prepare=rename_an_argument).tokens
    with pytest.raises(SeamMoved, match=r"Worker\.initialize_from_config.*no longer takes kv_cache_config"):
        engine.run(cpu, tiny("llama"), 3, prepare=rename_an_argument)


@pytest.mark.parametrize(
    ("value", "on"), [("", True), ("1", True), ("0", False), (" False ", False), ("off", False)]
)
def test_the_switch(monkeypatch, value, on):
    monkeypatch.setenv("VLLM_TPPAD", value)
    assert vllm_tppad.enabled() is on


def test_a_switch_that_is_neither(monkeypatch):
    monkeypatch.setenv("VLLM_TPPAD", "2")
    with pytest.raises(ValueError, match="neither on"):
        vllm_tppad.enabled()
