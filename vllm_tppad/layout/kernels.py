"""What the kernel that will run allows, which depends on the GPU and on vLLM's options.

Serving, the start-up line, `plan` and `check` all get an expert's format from here.
"""

from dataclasses import dataclass, replace

from vllm_tppad.contracts.attention import SPARSE_HEAD_COUNTS
from vllm_tppad.contracts.experts import HOPPER_MXFP4_COLUMNS, NVFP4_COLUMNS
from vllm_tppad.layout.quantization import PLAIN_EXPERTS_SM100, TRITON_FP8, Format, Quantization

_FP8_CAPABILITY = (8, 9)  # below it, FP8 experts run on Marlin
_SWIZZLING_BACKENDS = ("cutlass", "flashinfer_cutlass")


@dataclass(frozen=True)
class Kernels:
    """What vLLM chooses an expert kernel by."""

    capability: tuple[int, int] | None = None  # None if the platform is not CUDA
    moe_backend: str = "auto"
    deep_gemm_forced: bool = False  # setting its variable to 1 rules out every other FP8 kernel
    lora: bool = False

    def experts(self, quantization: Quantization, gated: bool) -> Format:
        """The checkpoint's format of experts, with what their kernel adds to it."""
        format, major = quantization.experts, self.capability[0] if self.capability else 0
        if quantization.method is None:
            return PLAIN_EXPERTS_SM100 if major == 10 else format
        if format.refined_by == TRITON_FP8:
            return self._fp8(format)
        if format.refined_by and self.moe_backend not in ("auto", "triton", "humming"):
            return replace(format, refined_by=None, refined_after="dropping --moe-backend")
        if quantization.method in ("mxfp4", "gpt_oss_mxfp4") and major == 9:
            return replace(format, least=HOPPER_MXFP4_COLUMNS)
        if quantization.nvfp4_activations and gated and major >= 10:
            # On a B200 vLLM prefers TRT-LLM's kernel, which pads for itself.
            swizzled = self.moe_backend in _SWIZZLING_BACKENDS or (self.moe_backend == "auto" and major > 10)
            return replace(format, least=NVFP4_COLUMNS, multiple=NVFP4_COLUMNS if swizzled else 1)
        return format

    def _fp8(self, format: Format) -> Format:
        """Only Triton's kernel takes a block that has been cut."""
        has_fp8 = self.capability is None or self.capability >= _FP8_CAPABILITY
        whole_blocks = replace(format, refined_by=None)
        if self.moe_backend not in ("auto", "triton"):
            way_out = "dropping --moe-backend" if has_fp8 else None
            return replace(whole_blocks, refined_after=way_out, stock_pads=not self.lora)
        if not has_fp8:
            return whole_blocks
        if self.moe_backend == "auto" and self.deep_gemm_forced:
            return replace(
                whole_blocks, refined_after="unsetting VLLM_USE_DEEP_GEMM and VLLM_MOE_USE_DEEP_GEMM"
            )
        return format


def sparse_heads(heads: int) -> int:
    """The head count to pad to for the sparse-attention kernels that are compiled for a few counts only."""
    return next((count for count in SPARSE_HEAD_COUNTS if count >= heads), heads)
