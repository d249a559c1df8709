"""Pad the vocabulary's tail until TP divides it. vLLM zeroes those rows and drops their logits."""

from collections.abc import Callable
from typing import Any

from vllm.distributed import get_tensor_model_parallel_world_size

from vllm_tppad.patches.seams import Seams, arguments

seams = Seams()


@seams.wrap(
    "vllm.model_executor.layers.vocab_parallel_embedding:VocabParallelEmbedding.__init__", "padding_size"
)
def pad(original: Callable[..., None], self: Any, *args: Any, **kwargs: Any) -> None:
    """vLLM also builds these after the model: a reranker's head, and a last stage's table for its draft."""
    call = arguments(original, self, *args, **kwargs)
    given = call.arguments
    if not given["disable_tp"] and given["parallel_group"] is None:
        size, multiple, tp = (
            given["num_embeddings"],
            given["padding_size"],
            get_tensor_model_parallel_world_size(),
        )
        if (size + -size % multiple) % tp:
            given["padding_size"] = multiple * tp
    original(*call.args, **call.kwargs)
