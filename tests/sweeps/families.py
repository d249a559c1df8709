"""Compare three simulated GPUs with one, for every family and format that docs/support.md calls exact.

    python -m tests.sweeps.families [PATTERN]

Routed experts get a step of 300 tokens, since some of vLLM's paths begin above 256.
"""

import functools
import os
import re
import signal
import sys
from contextlib import ExitStack
from statistics import fmean

from tests.checkpoints import FORMATS, families, image_prompt, quantized, tiny
from tests.checkpoints.unlisted import UNLISTED, saved
from vllm_tppad.nogpu import engine
from vllm_tppad.nogpu.launcher import Launcher

TOLERANCE = 1e-4
TIMEOUT = 900  # seconds for each comparison
LONG_STEP = {
    "prompts": [[(7 * i + 2) % 401 + 3 for i in range(300)]],
    "max_model_len": 512,
    "max_num_batched_tokens": 512,
}
SPARSE = ("deepseek_v32", "glm_moe_dsa")  # their kernels have no stand-in
TOWERS = ("qwen2_5_vl", "qwen3_vl", "qwen3_5_vl", "gemma3_vl", "llama4_vl", "internvl")
WIDE_HEADS = {"num_hidden_layers": 2, "hidden_size": 512, "num_attention_heads": 4}  # a block each
SMOL_VLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
ENCODERS = ("sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2")
REAL = {
    "HuggingFaceTB/SmolLM2-135M-Instruct": 2,
    "openai-community/gpt2": 5,
}


def in_format(format):
    model = tiny("gpt_oss", num_hidden_layers=2) if format == "mxfp4" else tiny("qwen2_moe", **WIDE_HEADS)
    return quantized(model, format)


def difference(launcher, model, tp=3, **options):
    """The largest difference from one rank, and what it may be."""
    whole = engine.run(launcher, model, 1, max_tokens=3, env={"VLLM_TPPAD": "0"}, **options)
    return engine.difference(whole, engine.run(launcher, model, tp, max_tokens=3, **options)), TOLERANCE


def difference_beside_stock(launcher, model, tp=3, **options):
    """The mean difference from one rank, and the largest that stock vLLM shows between even sizes."""

    def scores(tp, switch):
        return engine.run(
            launcher, model, tp, max_tokens=1, env={"VLLM_TPPAD": switch}, **options
        ).prompt_logprobs

    one, two, four = (scores(even, "0") for even in (1, 2, 4))
    stock = max(fmean(engine.gaps(*pair)) for pair in ((one, two), (one, four), (two, four)))
    return fmean(engine.gaps(one, scores(tp, "1"))), stock


def pooled(launcher, model, tp):
    """Embeddings, or a reranker's scores."""

    def numbers(tp):
        llm = engine.start(model, tensor_parallel_size=tp, runner="pooling", kv_cache_memory_bytes=None)
        texts = ["Paris is the capital of France.", "A heron stands in the river."]
        if "cross-encoder" in model:
            return [each.outputs.score for each in llm.score("Where is Paris?", texts, use_tqdm=False)]
        return [x for each in llm.embed(texts, use_tqdm=False) for x in each.outputs.embedding]

    return max(engine.gaps(launcher.run(numbers, 1, 1), launcher.run(numbers, 1, tp))), TOLERANCE


def red_square():
    """Options with which SmolVLM is asked for a colour."""
    from PIL import Image

    prompt = {
        "prompt": "<|im_start|>User:<image>What colour is this?<end_of_utterance>\nAssistant:",
        "multi_modal_data": {"image": Image.new("RGB", (64, 64), "red")},
    }
    return {
        "prompts": [prompt],
        "mm_processor_kwargs": {"do_image_splitting": False},
        "limit_mm_per_prompt": {"image": 1},
    }


def cases():
    """Each name, platform, comparison, model or its maker, and options."""
    for family, settings in families.FAMILIES.items():
        if family not in SPARSE:
            options = LONG_STEP if any("expert" in key for key in settings) else {}
            yield family, "sim-h100", difference, functools.partial(tiny, family), options
    for family in TOWERS:
        options = {"prompts": [image_prompt(family)], "trust_remote_code": family == "internvl"}
        yield family, "sim-h100", difference, functools.partial(tiny, family), options
    yield "cohere", "sim-h100", difference, lambda: tiny("cohere2", model_type="cohere", use_qk_norm=True), {}
    for family, sizes in UNLISTED.items():
        yield family, "sim-h100", difference, functools.partial(saved, family, **sizes), {}
    for model, tp in REAL.items():
        yield model, "sim-h100", difference, model, {"tp": tp, "prompts": ["The capital of France is"]}
    yield SMOL_VLM, "sim-h100", difference, SMOL_VLM, {"tp": 5, **red_square()}
    for model in ENCODERS:
        yield model, "sim-h100", pooled, model, {"tp": 5}
    yield (
        "kimi_k25",
        "sim-h100",
        difference,
        lambda: tiny("kimi_k25"),
        LONG_STEP | {"language_model_only": True},
    )
    for format in FORMATS:
        for platform in ("sim-h100", "sim-3090"):
            rounds = "w8a8" in format or ("fp8" in format and platform == "sim-h100")
            comparison = difference_beside_stock if rounds else difference
            yield format, platform, comparison, functools.partial(in_format, format), LONG_STEP


def main(pattern=""):
    failed = 0
    with ExitStack() as stack:
        quiet = stack.enter_context(open(os.devnull, "w"))
        launcher = functools.cache(lambda platform: stack.enter_context(Launcher(platform, quiet)))
        for name, platform, comparison, make, options in cases():
            if re.search(pattern, name):
                signal.alarm(TIMEOUT)
                found, allowed = comparison(launcher(platform), make() if callable(make) else make, **options)
                failed += not found <= allowed
                verdict = "<=" if found <= allowed else "OVER"
                print(f"{name:38} {platform:9} {found:.1e} {verdict} {allowed:.1e}", flush=True)
    raise SystemExit(bool(failed))


if __name__ == "__main__":
    main(*sys.argv[1:])
