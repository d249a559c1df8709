"""Open vLLM's gates against float32, in which a correct split is within 1e-4 of one rank."""

import ast
import inspect
import pkgutil
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from vllm_tppad.nogpu.stand_ins import float32
from vllm_tppad.patching import Patches, bind_arguments

MARLIN = "vllm.model_executor.layers.quantization.utils.marlin_utils"
_ASSERT_16_BITS = (
    "vllm._custom_ops:cutlass_scaled_mm",
    "vllm.model_executor.layers.fused_moe.experts.marlin_moe:fused_marlin_moe",
    "vllm.third_party.flash_linear_attention.ops.chunk:chunk_gated_delta_rule",
    "vllm.v1.attention.backends.flashinfer:FlashInferImpl.maybe_quant_query",
)

patches = Patches()


def install() -> None:
    from vllm.v1.attention.backend import AttentionBackend
    from vllm.v1.attention.backends import flash_attn, flashinfer
    from vllm.v1.attention.backends.mla import flashattn_mla, triton_mla
    from vllm.v1.attention.backends.mla.prefill.base import MLAPrefillBackend

    patches.install()
    float32.patches.install()
    for backend in (
        AttentionBackend,
        flash_attn.FlashAttentionBackend,
        flashattn_mla.FlashAttnMLABackend,
        flashinfer.FlashInferBackend,
        MLAPrefillBackend,
        triton_mla.TritonMLABackend,
    ):
        backend.supported_dtypes = float32.DTYPES
    for target in _ASSERT_16_BITS:
        _drop_dtype_assertions(inspect.unwrap(pkgutil.resolve_name(target)))


def _drop_dtype_assertions(function: Any) -> None:
    """Compile the function again without them. Its other assertions stay."""
    file = function.__code__.co_filename
    source = ast.parse(Path(file).read_text())
    (tree,) = (
        node
        for node in ast.walk(source)
        if isinstance(node, ast.FunctionDef) and node.name == function.__name__
    )
    for node in ast.walk(tree):
        if isinstance(node, ast.Assert) and re.search(r"torch\.(bfloat16|float32)", ast.unparse(node.test)):
            node.test = ast.copy_location(ast.Constant(True), node)
    constants = compile(ast.Module([tree], []), file, "exec").co_consts
    (function.__code__,) = (code for code in constants if inspect.iscode(code))


# Marlin's small floats lack an exponent bias that depends on the dtype. Float32 has bfloat16's exponent.


@patches.wrap(f"{MARLIN}_fp8:fp8_fused_exponent_bias_into_scales")
def fp8_exponent(original: Callable[..., torch.Tensor], scales: torch.Tensor) -> torch.Tensor:
    if scales.dtype != torch.float32:
        return original(scales)
    return scales * original(torch.ones(1, dtype=torch.bfloat16))


@patches.wrap(f"{MARLIN}_fp4:nvfp4_marlin_process_global_scale", "a_dtype")
def fp4_exponent(original: Callable[..., torch.Tensor], *args: Any, **kwargs: Any) -> torch.Tensor:
    call = bind_arguments(original, *args, **kwargs)
    if call.arguments["a_dtype"] == torch.float32:
        call.arguments["a_dtype"] = torch.bfloat16
    return original(*call.args, **call.kwargs)
