"""`vllm-tppad drift`, on copies of the installed vLLM and on the release before it."""

import importlib.util
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

INSTALLED = Path(importlib.util.find_spec("vllm").origin).parent


def edited_tree(folder, edits):
    """A checkout whose files are links to the installed ones, apart from those that are edited or deleted."""
    shutil.copytree(
        INSTALLED, folder / "vllm", copy_function=lambda source, link: Path(link).symlink_to(source)
    )
    for name, edit in edits.items():
        (folder / "vllm" / name).unlink()
        if edit:
            text = (INSTALLED / name).read_text()
            assert edit[0] in text, name
            (folder / "vllm" / name).write_text(text.replace(*edit))
    return folder


def test_the_installed_vllm_has_not_drifted_and_all_its_options_are_listed(command):
    assert command("drift", INSTALLED).code == 0


def test_each_kind_of_change_is_listed(command, tmp_path):
    edits = {
        "v1/worker/worker_base.py": ("self.worker.init_device()", "self.worker.init_device(0)"),
        "model_executor/layers/linear.py": ("# Special case", "# A comment changes nothing"),
        "model_executor/models/gemma3n.py": None,
        "config/cache.py": ("kv_sharing_fast_prefill", "fast_prefill"),
        "config/parallel.py": ("    enable_hc_sp: bool", "    enable_head_exchange: bool"),
        "model_executor/model_loader/__init__.py": ('"npcache": ', '"presliced": '),
        "distributed/kv_transfer/kv_connector/factory.py": ('"NixlPushConnector"', '"NewConnector"'),
    }
    ran = command("drift", edited_tree(tmp_path / "a tree", edits), "--against", INSTALLED)
    assert ran.code == 1
    assert [
        line.strip() for line in ran.out.splitlines() if line.startswith("  ") and "Gemma3nMLP." not in line
    ] == [
        "vllm.v1.worker.worker_base:WorkerWrapperBase.init_device",
        "vllm.model_executor.models.gemma3n:Gemma3nMLP",
        "CacheConfig.kv_sharing_fast_prefill",
        "load format presliced",
        "connector NewConnector",
        "parallel option enable_head_exchange",
    ]
    assert "are gone (1):\n  vllm.model_executor.models.gemma3n:Gemma3nMLP.__init__" in ran.out


def test_something_that_is_not_vllm(command, tmp_path):
    (tmp_path / "notes.whl").write_text("not a wheel")
    for path in (tmp_path, tmp_path / "notes.whl", tmp_path / "absent"):
        ran = command("drift", path)
        assert ran.code == 2 and "is not a wheel or a source tree of vLLM" in ran.error


@pytest.mark.slow
def test_the_wheel_of_0_35(command, tmp_path):
    download = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", "vllm==0.35.0"]
    subprocess.run([*download, "--dest", tmp_path], check=True)
    ran = command("drift", *tmp_path.glob("*.whl"))
    assert ran.code == 1
    assert {
        "KVCacheConfig.global_kv_cache_groups",
        "KVCacheGroup.for_layers",
        "MambaSpec.unpadded_page_size_bytes",
        "vllm.config.vllm:VllmConfig.__post_init__",
    } <= set(ran.out.split())
