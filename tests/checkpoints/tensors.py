"""Random tensors, and tables of their names and shapes."""

import math
import zlib

import torch


def seeded(name):
    return torch.Generator().manual_seed(zlib.crc32(name.encode()))


def random_tensor(name, shape):
    """Values that depend on the name alone, and keep activations near 1 so that every weight matters."""
    noise = torch.randn(tuple(shape), generator=seeded(name))
    if name.endswith(("sink", "sinks")):
        return 2 + noise
    if name.endswith("A_log"):  # a recurrent state should outlast a few tokens
        return noise - 2
    if name.endswith("bias"):
        return 0.2 * noise
    if len(shape) < 2:
        return 1 + 0.2 * noise
    return noise / math.sqrt(math.prod(shape[1:]) if len(shape) > 3 else shape[-1])


def random_tensors(shapes):
    return {name: random_tensor(name, shape) for name, shape in shapes.items()}


def under(prefix, table):
    return {f"{prefix}.{name}": value for name, value in table.items()}


def linear(name, rows, columns):
    return {f"{name}.weight": (rows, columns), f"{name}.bias": (rows,)}
