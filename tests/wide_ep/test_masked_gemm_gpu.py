"""DeepGEMM's real masked GEMM. This file needs only pytest, torch, DeepGEMM and one Hopper GPU."""

import importlib
import importlib.util

import pytest
import torch

if not torch.cuda.is_available() or torch.cuda.get_device_capability()[0] != 9:
    pytest.skip("DeepGEMM's FP8 kernels with float32 scales need a Hopper GPU", allow_module_level=True)
deep_gemm = pytest.importorskip(
    "deep_gemm" if importlib.util.find_spec("deep_gemm") else "vllm.third_party.deep_gemm"
)

EXPERTS, N, K = 16, 4096, 7168  # DeepSeek-R1's gate and up projections, on one of 16 ranks


def operands(rows):
    """Arguments before and after the output, for experts that are all full, and the product."""
    generator = torch.Generator("cuda").manual_seed(0)
    a, b = (
        torch.randn(EXPERTS, length, K, device="cuda", generator=generator).to(torch.float8_e4m3fn)
        for length in (rows, N)
    )
    a_scales, b_scales = (torch.ones(EXPERTS, length, K // 128, device="cuda") for length in (rows, N // 128))
    counts = torch.full((EXPERTS,), rows, dtype=torch.int32, device="cuda")
    return [(a, a_scales), (b, b_scales)], [counts, rows], a.float() @ b.float().mT


def multiply(before, output, after):
    deep_gemm.m_grouped_fp8_gemm_nt_masked(*before, output, *after)


def wrong_rows(output, expected):
    """For each expert and row. Another expert's weights give an error near 1.4."""
    return ~((output.float() - expected).norm(dim=-1) < 0.05 * expected.norm(dim=-1))


def test_a_flat_output_fails_and_its_view_works_in_a_cuda_graph():
    before, after, expected = operands(384)
    flat = torch.zeros(expected.numel(), dtype=torch.bfloat16, device="cuda")
    with pytest.raises((RuntimeError, AssertionError)):
        multiply(before, flat, after)

    multiply(before, flat.view(expected.shape), after)  # compiles the kernel
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        multiply(before, flat.view(expected.shape), after)
    flat.zero_()
    graph.replay()
    assert not wrong_rows(flat.view(expected.shape), expected).any()


def test_an_output_of_another_size_fails():
    before, after, _ = operands(384)
    with pytest.raises((RuntimeError, AssertionError)):
        multiply(before, torch.empty(EXPERTS, 256, N, dtype=torch.bfloat16, device="cuda"), after)


def test_384_rows_are_exact():
    before, after, expected = operands(384)
    multiply(before, output := torch.zeros_like(expected, dtype=torch.bfloat16), after)
    assert not wrong_rows(output, expected).any()


def test_300_rows_spill_into_the_next_expert():
    """With every other expert empty, the spill shows whichever block finishes last."""
    before, after, expected = operands(300)
    after[0][1::2] = 0
    multiply(before, output := torch.full_like(expected, torch.nan, dtype=torch.bfloat16), after)
    assert not wrong_rows(output, expected)[::2].any()
    assert not output[1::2, :20].isnan().any(), "This DeepGEMM keeps within an expert's rows."
    assert output[1::2, 84:].isnan().all()  # tiles of 64 rows end at 320, and tiles of 128 at 384
