"""Write a model with transformers, which saves it under the real checkpoints' names."""

import itertools

import torch

from tests.checkpoints.tensors import random_tensor


def config(settings):
    from transformers import AutoConfig

    if pattern := settings.get("layer_types"):
        layers = itertools.islice(itertools.cycle(pattern), settings["num_hidden_layers"])
        settings = settings | {"layer_types": list(layers)}
    return AutoConfig.for_model(**settings)


def save(folder, settings, auto_class="AutoModelForCausalLM"):
    import transformers

    model = getattr(transformers, auto_class).from_config(config(settings), dtype=torch.float32)
    for name, tensor in model.state_dict().items():
        if tensor.is_floating_point():
            tensor.copy_(random_tensor(name, tensor.shape))
    model.save_pretrained(folder)
