"""Write a family's tiny model with transformers, which saves it under the real checkpoints' names."""

import functools
import itertools
import json

import torch

from tests.checkpoints.families import FAMILIES
from tests.checkpoints.files import new_folder, seeded


def tiny(family, **overrides):
    """The folder of a seeded float32 checkpoint. Callers share it, so they must not change it."""
    return _write(family, json.dumps(FAMILIES[family] | overrides, sort_keys=True))


def random_tensor(name, shape, fan_in=None):
    """Values that depend on the name alone, and keep activations near 1 so that every weight matters."""
    noise = torch.randn(shape, generator=seeded(name))
    if name.endswith("sinks"):
        return 2 + noise
    if name.endswith("A_log"):  # a recurrent state should outlast a few tokens
        return noise - 2
    if name.endswith("bias"):
        return 0.2 * noise
    if len(shape) < 2:
        return 1 + 0.2 * noise
    return noise / (fan_in or shape[-1]) ** 0.5


@functools.cache
def _write(family, settings):
    from transformers import AutoConfig, AutoModelForCausalLM

    settings = {"model_type": family, **json.loads(settings)}
    if pattern := settings.get("layer_types"):
        settings["layer_types"] = list(
            itertools.islice(itertools.cycle(pattern), settings["num_hidden_layers"])
        )
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**settings), dtype=torch.float32)
    for name, tensor in model.state_dict().items():
        if tensor.is_floating_point():
            tensor.copy_(random_tensor(name, tensor.shape))
    folder = new_folder(family)
    model.save_pretrained(folder)
    return folder
