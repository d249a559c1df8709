"""DeepGEMM's real masked GEMM. This file needs only pytest, torch, DeepGEMM and one Hopper GPU."""

import pytest
import torch

from vllm_tppad.tools.gpu_report import masked_gemm

if not torch.cuda.is_available() or torch.cuda.get_device_capability()[0] != 9:
    pytest.skip("DeepGEMM's FP8 kernels with float32 scales need a Hopper GPU", allow_module_level=True)


@pytest.mark.parametrize("claim", masked_gemm.CLAIMS)
def test_the_kernel_does_as_assumed(claim):
    assert claim(masked_gemm.Gemm.real())
