"""Hand the masked GEMM's output and the low-latency combine's input to their kernels in the exact shape.

Only shapes are read, on the host, inside vLLM's opaque MoE op. A CUDA graph records nothing of this.
"""

import math
from collections.abc import Callable
from typing import Any

from vllm_tppad.patches.seams import Seams

MOE = "vllm.model_executor.layers.fused_moe"
LOW_LATENCY = f"{MOE}.prepare_finalize.deepep_ll:DeepEPLLPrepareAndFinalize"

seams = Seams()


def in_shape(tensor: Any, shape: tuple[int, int, int], what: str) -> Any:
    """The tensor itself if it has this shape, or a view of it if it is this shape flattened."""
    if tensor.shape == shape:
        return tensor
    experts, rows, hidden = shape
    flattened = ((math.prod(shape),), (experts * rows, hidden), (experts, rows * hidden))
    if tensor.shape not in flattened or not tensor.is_contiguous():
        raise ValueError(
            f"{what} must have the shape {shape} (local experts, ranks x tokens, hidden size), or be that "
            f"shape flattened and contiguous, but it has the shape {tuple(tensor.shape)}."
        )
    return tensor.view(shape)


@seams.wrap(f"{MOE}.experts.batched_deep_gemm_moe:BatchedDeepGemmExperts.apply", "output", "hidden_states")
def masked_gemm(
    original: Callable[..., Any], self: Any, output: Any, hidden_states: Any, *args: Any, **kwargs: Any
) -> Any:
    output = in_shape(output, tuple(hidden_states.shape), "The masked GEMM's output")
    return original(self, output, hidden_states, *args, **kwargs)


@seams.wrap(f"{LOW_LATENCY}.prepare_async", "a1", "topk_weights", "topk_ids", "num_experts")
def dispatch(
    original: Callable[..., Any],
    self: Any,
    a1: Any,
    topk_weights: Any,
    topk_ids: Any,
    num_experts: int,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """The combine must return what was dispatched, and only the dispatch is told the number of experts."""
    ranks = self.num_dispatchers()
    self.dispatched_shape = (num_experts // ranks, ranks * self.max_tokens_per_rank, a1.size(1))
    return original(self, a1, topk_weights, topk_ids, num_experts, *args, **kwargs)


@seams.wrap(f"{LOW_LATENCY}._finalize", "output", "fused_expert_output")
def combine(
    original: Callable[..., Any], self: Any, output: Any, fused_expert_output: Any, *args: Any, **kwargs: Any
) -> Any:
    shaped = in_shape(fused_expert_output, self.dispatched_shape, "The low-latency combine's input")
    return original(self, output, shaped, *args, **kwargs)
