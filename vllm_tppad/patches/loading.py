"""Load a resized linear: narrow the checkpoint's tensor to the rank's span, then let vLLM load it as rank 0.

A parameter's own length tells how many entries it has for each column, so the one rule serves weights,
biases, scales and packed words in every format.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from fractions import Fraction
from typing import Any

import torch

from vllm_tppad.errors import WrongSize
from vllm_tppad.patches import tensors
from vllm_tppad.patches.linear import LINEAR, Cut
from vllm_tppad.patches.seams import Seams
from vllm_tppad.patches.shown import shown
from vllm_tppad.patches.stamp import layout_of

seams = Seams()
LOADERS = "vllm.model_executor.model_loader"


def load(
    original: Callable[..., None], self: Any, param: Any, loaded_weight: Any, *args: Any, **kwargs: Any
) -> None:
    from vllm.model_executor.parameter import BlockQuantScaleParameter

    cut: Cut | None = getattr(self, "tppad", None)
    dim = getattr(param, cut.side, None) if cut else None
    if not cut or dim is None:
        return original(self, param, loaded_weight, *args, **kwargs)
    stacked = getattr(self, "shard_ids", None)
    shard = next(iter((*args, *kwargs.values())), None)
    parts = _parts(cut, stacked, shard)
    local = sum(self.output_partition_sizes) if cut.side == "output_dim" else self.input_size_per_partition
    entries = Fraction(param.shape[dim], local)
    if cut.even:
        if entries == 1:
            tensors.check_length(loaded_weight, dim, sum(cut.spans[part].total for part in parts))
        with shown(self, {"tppad": None}):  # it comes back here with each part of a fused tensor
            return original(self, param, loaded_weight, *args, **kwargs)
    # Zero weights take a scale of 1 in a block format, whose scales may have to be powers of two.
    fill = int(isinstance(param, BlockQuantScaleParameter))
    pieces = tensors.take_each(loaded_weight, dim, [cut.spans[part].scaled(entries) for part in parts], fill)
    if cut.copies > 1:
        pieces = [torch.cat([piece] * cut.copies, dim) for piece in pieces]
    with ExitStack() as stack:
        for holder in (self, param):
            stack.enter_context(shown(holder, {"tp_rank": 0} if hasattr(holder, "tp_rank") else {}))
        if stacked:
            for part, piece in zip(parts, pieces, strict=True):
                original(self, param, piece, stacked[part])
        else:
            original(self, param, torch.cat(pieces, dim) if len(pieces) > 1 else pieces[0])
    cut.loaded.update(parts)


for _layer in ("Column", "MergedColumn", "QKV", "Row"):
    for _loader in ("weight_loader", "weight_loader_v2"):
        seams.wrap(f"{LINEAR}:{_layer}ParallelLinear.{_loader}", "param", "loaded_weight")(load)


def _parts(cut: Cut, stacked: tuple[Any, ...] | None, shard: Any) -> list[int]:
    """Which of the layer's stacked parts a tensor holds."""
    if not stacked or shard is None:
        return list(range(len(cut.spans)))
    return [stacked.index(each) for each in (shard if isinstance(shard, tuple) else [shard])]


@seams.wrap(f"{LOADERS}.default_loader:DefaultModelLoader.get_all_weights")
def note_names(
    original: Callable[..., Any], self: Any, *args: Any, **kwargs: Any
) -> Iterator[tuple[str, Any]]:
    """A layer knows only its own name for a parameter, and an error should give the checkpoint's."""
    for name, tensor in original(self, *args, **kwargs):
        self.tppad_reading = name
        yield name, tensor
    self.tppad_reading = None


@seams.wrap(f"{LOADERS}.base_loader:BaseModelLoader.load_model", "vllm_config", "model_config")
def check_loaded(
    original: Callable[..., Any], self: Any, vllm_config: Any, model_config: Any, *args: Any, **kwargs: Any
) -> Any:
    from vllm.model_executor.model_loader.dummy_loader import DummyModelLoader

    if not layout_of(model_config) or isinstance(self, DummyModelLoader):
        return original(self, vllm_config, model_config, *args, **kwargs)
    try:
        model = original(self, vllm_config, model_config, *args, **kwargs)
    except (WrongSize, AssertionError) as error:
        if not (name := getattr(self, "tppad_reading", None)) and isinstance(error, AssertionError):
            raise
        problem = error if isinstance(error, WrongSize) else f"does not fit its parameter. {error}"
        raise WrongSize(
            f"The checkpoint's tensor {name or '(not named by this loader)'} {problem}"
        ) from error
    for name, layer in model.named_modules():
        cut = vars(layer).get("tppad")
        if isinstance(cut, Cut) and not cut.even and len(cut.loaded) < len(cut.spans):
            raise WrongSize(f"Part of {name} is missing from the checkpoint, or bypassed the layer's loader.")
    return model
