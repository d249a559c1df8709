"""Triton reads a kernel from its file."""

import triton
import triton.language as tl


@triton.jit
def clear(x, WIDTH: tl.constexpr):
    tl.store(x + tl.arange(0, WIDTH), 0.0)
