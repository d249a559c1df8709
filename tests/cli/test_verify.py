import json
import shutil
from pathlib import Path

import pytest
from safetensors import safe_open

from tests.checkpoints import quantized, tiny
from tests.cli.shift import shift_columns, shift_heads
from tests.sizes import LLAMA_70B
from tests.sweeps.families import WIDE_HEADS
from tests.test_nogpu import saved
from vllm_tppad.tools.errors import Failure
from vllm_tppad.tools.verify import compare, footprint
from vllm_tppad.tools.verify.checkpoint import first_layers


def test_an_uneven_size_matches(command):
    ran = command("verify", tiny("llama"), "-tp", 3)
    assert ran.code == 0
    assert "float32 on CPU ranks" in ran.out and "does not divide" in ran.out and "The same greedy" in ran.out
    rows = [line.split()[:2] for line in ran.out.splitlines() if "MiB  " in line and "Rank" not in line]
    assert rows == [["1", "0"], ["3", "0"], ["3", "1"], ["3", "2"]]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "tp", "flags"),
    [
        ("qwen3_moe", 3, ["--enable-expert-parallel", "--attention-backend", "FLASH_ATTN"]),
        ("qwen3_moe", 2, ["-dp", 2]),
        ("llama", 2, ["-dcp", 2]),
        ("llama", 3, ["--speculative-config", '{"method": "ngram", "num_speculative_tokens": 2}']),
    ],
    ids=["experts and a backend", "data parallelism", "context parallelism", "a draft"],
)
def test_a_simulated_gpu_takes_the_flags_of_vllm_serve(command, family, tp, flags):
    model = tiny(family, num_hidden_layers=2, **({"num_key_value_heads": 1} if "-dcp" in flags else {}))
    ran = command("verify", model, "-tp", tp, "--simulate", "h100", *flags)
    assert ran.code == 0 and "float32 on simulated H100 GPUs" in ran.out and "The same greedy" in ran.out
    assert ran.out.count("MiB  ") == 1 + tp * (2 if "-dp" in flags else 1)


@pytest.mark.slow
def test_a_flag_reaches_the_engine(command):
    ran = command(
        "verify", tiny("llama"), "-tp", 3, "--simulate", "H100", "--attention-backend", "FLASHINFER"
    )
    assert ran.code == 2 and "FLASHINFER" in ran.error and "head_size" in ran.error


@pytest.mark.parametrize(
    ("flags", "error"),
    [
        (["--simulate", "H1000"], "Unknown GPU"),
        (["--simulate", "H100", "--cpu"], "Choose one"),
        (["--nope"], "--nope"),
    ],
)
def test_wrong_arguments(command, flags, error):
    ran = command("verify", tiny("llama"), "-tp", 3, *flags)
    assert ran.code == 2 and error in ran.error


@pytest.mark.slow
def test_quantized_activations_are_judged_by_their_own_noise(command, monkeypatch):
    model = quantized(tiny("llama", **WIDE_HEADS, head_dim=128), "ct_fp8_channel")
    ran = command("verify", model, "-tp", 3, "--simulate", "H100")
    assert ran.code == 0 and "Rounding alone" in ran.out
    monkeypatch.setattr(compare, "run", shifted_by(shift_columns))
    assert command("verify", model, "-tp", 3, "--simulate", "H100").code == 1


def shifted_by(shift):
    def run(*args):
        shift()
        return compare.run(*args)  # the rank's own, which is not patched

    return run


@pytest.mark.slow
def test_low_precision_matches_within_its_rounding_noise(command):
    ran = command("verify", tiny("llama"), "-tp", 3, "--against-tp", 2, "--dtype", "bfloat16")
    assert ran.code == 0 and "Rounding alone" in ran.out and "TP 3 matches TP 2" in ran.out


@pytest.mark.slow_after_first
@pytest.mark.parametrize(
    "shift, dtype", [(shift_columns, "float32"), (shift_columns, "bfloat16"), (shift_heads, "bfloat16")]
)
def test_a_span_shifted_by_one_unit_is_a_mismatch(command, monkeypatch, shift, dtype):
    monkeypatch.setattr(compare, "run", shifted_by(shift))
    ran = command("verify", tiny("llama"), "-tp", 3, "--dtype", dtype)
    assert ran.code == 1 and "Mismatch" in ran.error


@pytest.mark.slow
@pytest.mark.parametrize("family", ["gemma3", "mixtral"])
def test_the_first_layers_run_and_the_checkpoint_is_unchanged(command, family):
    folder = Path(tiny(family))
    before = {file: file.read_bytes() for file in folder.iterdir()}
    ran = command("verify", folder, "-tp", 2, "--layers", 2)
    assert ran.code == 0 and "the first 2 layers" in ran.out
    assert {file: file.read_bytes() for file in folder.iterdir()} == before


@pytest.mark.slow
def test_the_first_layers_need_only_their_own_files(command, tmp_path):
    shutil.copy(f"{tiny('qwen3')}/config.json", tmp_path)
    with safe_open(
        shutil.copy(f"{tiny('qwen3')}/model.safetensors", tmp_path / "a.safetensors"), "np"
    ) as tensors:
        names = tensors.keys()
    files = {name: "absent.safetensors" if ".layers.3." in name else "a.safetensors" for name in names}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    assert command("verify", tmp_path, "-tp", 3, "--layers", 3).code == 0
    assert "absent.safetensors is missing" in command("verify", tmp_path, "-tp", 3).error


def test_per_layer_settings_are_cut_with_the_layers():
    text = {"num_hidden_layers": 3, "layer_types": ["a", "b", "c"], "hybrid_pattern": "M*-", "eos": [1, 2, 3]}
    cut = {"num_hidden_layers": 2, "layer_types": ["a", "b"], "hybrid_pattern": "M*", "eos": [1, 2, 3]}
    assert first_layers({"text_config": text}, 2) == {"text_config": cut}
    with pytest.raises(Failure, match="more than the model's 3"):
        first_layers(text, 4)


def test_a_model_too_large_for_the_machine_is_refused_before_its_weights_are_needed(command, tmp_path):
    ran = command("verify", saved(tmp_path, LLAMA_70B | {"intermediate_size": 2**20}), "-tp", 3)
    assert ran.code == 2 and "Too large for this machine" in ran.error and "--layers" in ran.error


def test_a_model_too_large_for_one_gpu_fits_against_two():
    needs = footprint.Footprint("bfloat16", None, weights=131 << 30, host_memory=0)
    needs.require_gpus(2, 80 << 30)
    with pytest.raises(Failure, match="--against-tp"):
        needs.require_gpus(1, 80 << 30)


def test_a_config_without_weights(command, tmp_path):
    ran = command(
        "verify",
        saved(tmp_path, LLAMA_70B | {"vocab_size": 256, "intermediate_size": 256}),
        "-tp",
        2,
        "--layers",
        1,
    )
    assert ran.code == 2 and "needs its weights" in ran.error
