"""What a `ParallelConfig` says about the expert-parallel ranks."""

from typing import Any

# The others find an expert's rank by division. FlashInfer's one-sided exchange need not, but the
# kernels that run behind it do.
ANY_SPLIT = ("allgather_reducescatter", "passthrough")


def ep_size(parallel: Any) -> int:
    if not parallel.enable_expert_parallel:
        return 1
    return (
        parallel.data_parallel_size * parallel.prefill_context_parallel_size * parallel.tensor_parallel_size
    )


def all2all_in_use(parallel: Any) -> str | None:
    """The backend that carries tokens to their experts, if they travel at all."""
    return parallel.all2all_backend if parallel.enable_expert_parallel and parallel.use_all2all else None


def needs_equal_counts(parallel: Any) -> bool:
    return all2all_in_use(parallel) not in (None, *ANY_SPLIT)
