"""The contract with vLLM: everything that we wrap is where we expect it, and nothing goes missing unseen."""

import ast
import importlib
import logging
import pkgutil
import re
import sys
from pathlib import Path

import pytest

import vllm_tppad
from tests.checkpoints import tiny
from vllm_tppad import envs
from vllm_tppad.errors import PatchTargetMissing
from vllm_tppad.layout import families, known
from vllm_tppad.nogpu import engine
from vllm_tppad.patching import Patches
from vllm_tppad.plugin import untested
from vllm_tppad.tools.drift.uses import all_patches

PACKAGE = Path(vllm_tppad.__file__).parent
PATCHES = [*all_patches(), *untested.patches]


def test_every_patch_is_listed_once():
    names = [
        module.name for module in pkgutil.walk_packages([str(PACKAGE / "patches")], "vllm_tppad.patches.")
    ]
    values = [value for name in names for value in vars(importlib.import_module(name)).values()]
    declared = [patch for value in values if isinstance(value, Patches) for patch in value]
    listed = [patch for patch in PATCHES if not patch.wrapper.__module__.startswith("vllm_tppad.plugin")]
    assert len(declared) > 70 and sorted(map(id, declared)) == sorted(map(id, listed))


def test_every_patch_says_when_it_can_go():
    silent = [str(patch) for patch in PATCHES if not re.search(r"Remove\s+when", patch.wrapper.__doc__ or "")]
    assert silent == []


def test_every_target_is_in_place(dry):
    def problems():
        from tests.wide_ep.stand_ins import install_deep_ep

        install_deep_ep()
        found = []
        for patch in all_patches():
            try:
                patch.find_target()
            except PatchTargetMissing as error:
                found.append(f"{error} {error.__cause__!r}")
        return found

    assert dry.run(problems, 1) == [[]]


def test_the_tables_name_classes_that_exist():
    roots = [Path(importlib.util.find_spec(name).origin).parent for name in ("vllm", "transformers")]
    folders = [roots[0] / "model_executor", roots[0] / "models", roots[1] / "models"]
    source = (path.read_text() for folder in folders for path in folder.rglob("*.py"))
    classes = {name for text in source for name in re.findall(r"^class (\w+)", text, re.MULTILINE)}
    assert {
        *families.HEAD_MODULES,
        *families.SHARE_CACHE_WHEN_IDLE,
        *families.NEEDLESS_CHECKS,
        *families.PACKED_MLPS,
        *families.INTERLEAVED_GATE_AND_UP,
    } <= classes
    for path in known.SPLIT + known.EQUAL_SHARDS:
        parent, _, last = path.rpartition(".")
        file = roots[0].parent / (parent if last[0].isupper() else path).replace(".", "/")
        assert file.is_dir() or file.with_suffix(".py").exists(), path
        assert not last[0].isupper() or f"class {last}(" in file.with_suffix(".py").read_text(), path


class Base:
    def greet(self):
        return "base"


class Derived(Base):
    pass


def test_a_patch_on_an_inherited_method_sees_a_later_patch_on_its_base():
    patches = Patches()
    patches.wrap(f"{__name__}:Derived.greet")(lambda original, self: f"outer {original(self)}")
    patches.wrap(f"{__name__}:Base.greet")(lambda original, self: f"inner {original(self)}")
    patches.install()
    patches.install()
    assert Derived().greet() == "outer inner base"


def rename_an_argument():
    from vllm.v1.worker.gpu_worker import Worker

    original = Worker.initialize_from_config
    Worker.initialize_from_config = lambda self, plan: original(self, plan)


def test_after_a_signature_has_changed_only_a_model_that_needs_it_fails(cpu):
    assert engine.run(cpu, tiny("llama"), 2, prepare=rename_an_argument).tokens
    with pytest.raises(PatchTargetMissing, match=r"initialize_from_config no longer takes kv_cache_config"):
        engine.run(cpu, tiny("llama"), 3, prepare=rename_an_argument)


def moved(name):
    """As if vLLM had moved the modules that a file of ours patches: nothing imports them by these names."""

    def move():
        for patch in importlib.import_module(f"vllm_tppad.patches.{name}").patches:
            patch.module += "_moved"

    return move


@pytest.mark.slow_after_first
@pytest.mark.parametrize(
    ("name", "family", "tp", "options"),
    [
        ("weights.lora", "llama", 3, {"enable_lora": True, "dtype": "bfloat16"}),
        ("layers.transformers_backend", "qwen3", 3, {"model_impl": "transformers"}),
        ("kv_cache.block_size", "qwen3_5", 3, {}),
        ("models.gpt_oss", "gpt_oss", 3, {}),
        ("models.minimax_m2", "minimax_m2", 3, {}),
        ("expert_parallel.kernels", "qwen3_moe", 3, {"enable_expert_parallel": True}),
    ],
)
def test_a_feature_requires_its_patches_although_their_module_is_never_imported(
    cpu, name, family, tp, options
):
    with pytest.raises(PatchTargetMissing, match=r"_moved:.* is gone"):
        engine.run(cpu, tiny(family), tp, prepare=moved(name), **options)


def test_a_model_runs_without_the_patches_of_features_that_it_lacks(cpu, one_rank):
    def move_all():
        for name in (
            "weights.lora",
            "weights.marlin",
            "models.gpt_oss",
            "models.gemma3n",
            "kv_cache.block_size",
        ):
            moved(name)()

    assert (
        engine.difference(one_rank(tiny("qwen3")), engine.run(cpu, tiny("qwen3"), 3, prepare=move_all)) < 1e-4
    )


def test_registering_imports_nothing_of_vllm_and_logs_each_patch(cpu):
    def register():
        records = []
        logger, handler = logging.getLogger("vllm.tppad"), logging.Handler()
        handler.emit = records.append
        logger.setLevel(logging.DEBUG)
        logger.addHandler(handler)
        before = set(sys.modules)
        vllm_tppad.register()
        return set(sys.modules) - before, [record.getMessage() for record in records]

    ((imported, log),) = cpu.run(register, 1)
    assert "vllm_tppad.plugin.hooks" in imported and "vllm_tppad.layout.families" not in imported
    assert [name for name in imported if name.startswith("vllm.")] == []
    assert (
        "Patched vllm.config.vllm:VllmConfig.__post_init__ with vllm_tppad.plugin.hooks.adjust_options" in log
    )


def test_what_registering_imports_takes_no_model_code_from_vllm():
    """The launcher has most of vLLM imported already, so this reads the top-level imports instead."""
    for folder in ("patches", "plugin", "patching"):
        for file in (PACKAGE / folder).rglob("*.py"):
            imports = [node for node in ast.parse(file.read_text()).body if isinstance(node, ast.ImportFrom)]
            assert [node.module for node in imports if node.module.startswith("vllm.")] == [], file


def test_the_folders_stay_small():
    counts = {
        folder: len(list(folder.glob("*.py"))) for folder in {file.parent for file in PACKAGE.rglob("*.py")}
    }
    assert {folder: count for folder, count in counts.items() if count > 15} == {}
    assert max(len(file.read_text().splitlines()) for file in (PACKAGE / "cli").glob("*.py")) < 300


@pytest.mark.parametrize(
    ("value", "on"), [("", True), ("1", True), ("0", False), (" False ", False), ('"off"', False)]
)
def test_the_switch(monkeypatch, value, on):
    monkeypatch.setenv("VLLM_TPPAD", value)
    assert envs.enabled() is on


def test_a_switch_that_is_neither(monkeypatch):
    monkeypatch.setenv("VLLM_TPPAD", "2")
    with pytest.raises(ValueError, match="neither on"):
        envs.enabled()
