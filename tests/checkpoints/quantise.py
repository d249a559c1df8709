"""Quantised copies of a tiny checkpoint, each with a float32 twin that holds the same numbers."""

import functools
import re
from pathlib import Path

import torch

from tests.checkpoints.files import derive, read, seeded
from tests.checkpoints.formats import FORMATS, round_matrix

PROJECTION = re.compile(r".*\.layers\.\d+\..*(_proj(_with_mqa|_qkvz?|_z)?|\.w[123])")
FUSED_EXPERTS = re.compile(r".*\.experts\.(gate_up|down)_proj")


def quantised(folder, format, block=None):
    """`folder` in one of `FORMATS`. `block` is the (rows, columns) that share a scale: (1, 32) is groups of 32."""
    return _write(folder, format, block)[0]


def dequantised(folder, format, block=None):
    """An unquantised checkpoint of the weights that `quantised` stands for."""
    return _write(folder, format, block)[1]


@functools.cache
def _write(folder, name, block):
    format = FORMATS[name]
    block = block or format.block
    config, tensors = read(folder)
    if name != "mxfp4":
        tensors = dict(_one_matrix_an_expert(tensors))
    stored, floats, ignored = dict(tensors), dict(tensors), ["lm_head"]

    def quantise(module, weight):
        siblings = module.rpartition(".")[0]  # projections that vLLM fuses share NVFP4's outer scale
        outer = (1 + torch.rand((), generator=seeded(siblings))) / 1024
        rounded = round_matrix(weight, format.kind, block, seeded(module), outer)
        return format.store(rounded), rounded.weight

    for key, tensor in tensors.items():
        module = key.removesuffix(".weight")
        if FUSED_EXPERTS.fullmatch(key):  # [experts, inputs, outputs]
            parts, weight = quantise(key, stored.pop(key).mT.flatten(0, 1))
            stored |= {
                f"{key}_{suffix}": part.unflatten(0, (len(tensor), -1)) for suffix, part in parts.items()
            }
            floats[key] = weight.unflatten(0, (len(tensor), -1)).mT
            stored[f"{key}_bias"] = tensors[f"{key}_bias"].bfloat16()
            floats[f"{key}_bias"] = stored[f"{key}_bias"].float()
        elif name != "mxfp4" and PROJECTION.fullmatch(module) and "vis" not in module:
            parts, floats[key] = quantise(module, stored.pop(key))
            stored |= {f"{module}.{suffix}": part for suffix, part in parts.items()}
        elif tensor.ndim == 2 and module not in ignored:
            ignored.append(module)
    if len(stored) == len(tensors):
        raise ValueError(f"{name} quantises nothing in {Path(folder).name}")
    declared = config | {"quantization_config": format.declare(block, ignored)}
    return derive(folder, name, declared, stored), derive(folder, f"{name}-float", config, floats)


def _one_matrix_an_expert(tensors):
    """Llama-4's experts are fused on disk, and its quantised checkpoints take them apart."""
    for key, tensor in tensors.items():
        if not FUSED_EXPERTS.fullmatch(key):
            yield key, tensor
            continue
        experts, _, fused = key.rpartition(".")
        names = fused.split("_")[:-1]
        for expert, matrix in enumerate(tensor):
            for name, part in zip(names, matrix.T.chunk(len(names)), strict=True):
                yield f"{experts}.{expert}.{name}_proj.weight", part
