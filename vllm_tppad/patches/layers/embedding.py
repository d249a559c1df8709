"""Pad the vocabulary's tail until TP divides it. vLLM zeroes those rows and drops their logits."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from vllm_tppad.patching import Patches, bind_arguments

if TYPE_CHECKING:
    from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding

EMBEDDING = "vllm.model_executor.layers.vocab_parallel_embedding:VocabParallelEmbedding"

patches = Patches()


@patches.wrap(f"{EMBEDDING}.__init__", "num_embeddings", "padding_size", "disable_tp", "parallel_group")
def pad(original: Callable[..., None], self: VocabParallelEmbedding, *args: object, **kwargs: object) -> None:
    """vLLM assumes that TP divides a multiple of 64. Remove when it pads to a multiple of TP too.

    It also builds these after the model: a reranker's head, and a last stage's table for its draft.
    """
    from vllm.distributed import get_tensor_model_parallel_world_size

    call = bind_arguments(original, self, *args, **kwargs)
    arguments = call.arguments
    if not arguments["disable_tp"]:
        group = arguments["parallel_group"]  # an n-gram table has its own
        tp = group.world_size if group else get_tensor_model_parallel_world_size()
        size, multiple = arguments["num_embeddings"], arguments["padding_size"]
        padded_size = size + -size % multiple
        if padded_size % tp:
            arguments["padding_size"] = multiple * tp
    original(*call.args, **call.kwargs)
