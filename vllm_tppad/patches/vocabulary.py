"""Pad the vocabulary's tail until TP divides it. vLLM zeroes those rows and drops their logits."""

from collections.abc import Callable
from typing import Any

from vllm_tppad.patches.scope import building
from vllm_tppad.patches.seams import Seams, arguments

seams = Seams()


@seams.wrap(
    "vllm.model_executor.layers.vocab_parallel_embedding:VocabParallelEmbedding.__init__", "padding_size"
)
def pad(original: Callable[..., None], self: Any, *args: Any, **kwargs: Any) -> None:
    call, build = arguments(original, self, *args, **kwargs), building.get()
    given = call.arguments
    if build and not given["disable_tp"] and given["parallel_group"] is None:
        size, multiple = given["num_embeddings"], given["padding_size"]
        if (size + -size % multiple) % build.layout.tp:
            given["padding_size"] = multiple * build.layout.tp
    original(*call.args, **call.kwargs)
