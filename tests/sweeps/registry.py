"""A config for each architecture in vLLM's registry: its config class's default sizes, and a few layers."""

import json
import re
from pathlib import Path

from tests.sizes import GLM_AIR, LLAMA_70B, R1
from vllm_tppad.tools.errors import Failure
from vllm_tppad.tools.verify.checkpoint import first_layers

DRAFT = "draft"  # in the place of a model type
LAYERS = 4  # enough to reach the experts of models that begin with three dense layers
# What vLLM's classes commonly read, and default configs leave out.
EXTRA_KEYS = {
    "head_dim": 128,
    "num_experts": 8,
    "num_local_experts": 8,
    "num_shared_experts": 1,
    "num_experts_per_tok": 2,
    "norm_topk_prob": True,
    "layer_norm_epsilon": 1e-5,
    "bias": False,
    "use_bias": False,
    "use_qkv_bias": False,
}


def model_types(mark_drafts=False):
    """In a launcher's process: each architecture's model type, or None if no config class is known for it."""
    from transformers import CONFIG_MAPPING
    from transformers.models.auto import modeling_auto
    from vllm.model_executor.models.registry import _SPECULATIVE_DECODING_MODELS, _VLLM_MODELS
    from vllm.transformers_utils.config import _CONFIG_REGISTRY

    known = {_key(name): name for name in (*CONFIG_MAPPING.keys(), *_CONFIG_REGISTRY)}
    declared = {}
    for table, mapping in vars(modeling_auto).items():
        for model_type, classes in mapping.items() if re.fullmatch("MODEL_.*_NAMES", table) else ():
            for name in [classes] if isinstance(classes, str) else classes:
                declared.setdefault(name, model_type)
    if mark_drafts:
        declared |= dict.fromkeys(_SPECULATIVE_DECODING_MODELS, DRAFT)
    return {
        name: declared.get(name) or known.get(_key(re.sub("(For[A-Z]|Model$|LMHead).*", "", name)))
        for name in sorted(_VLLM_MODELS)
    }


def default_config(architecture, model_type):
    """In a launcher's process."""
    from transformers import CONFIG_MAPPING
    from vllm.transformers_utils.config import _CONFIG_REGISTRY

    classes = _CONFIG_REGISTRY if model_type in _CONFIG_REGISTRY else CONFIG_MAPPING
    config = json.loads(classes[model_type]().to_json_string(use_diff=False))
    return config | {"architectures": [architecture], "model_type": model_type, "dtype": "bfloat16"}


def candidates(architecture, model_type):
    """In a launcher's process: configs to try in turn. Many classes have remote code, or no sizes."""
    generic = [each | EXTRA_KEYS | {"architectures": [architecture]} for each in (LLAMA_70B, GLM_AIR, R1)]
    generic = [
        {key: value for key, value in each.items() if key != "quantization_config"} for each in generic
    ]
    try:
        own = default_config(architecture, model_type)
    except Exception:  # it has no config class, or one that needs arguments
        return generic
    return [own, EXTRA_KEYS | {key: value for key, value in own.items() if value is not None}, *generic]


def read_folder(configs):
    """Real configs, one folder each, by the folder's name."""
    return {
        path.parent.name: json.loads(path.read_text()) for path in sorted(Path(configs).glob("*/config.json"))
    }


def shortened(config):
    config = {key: value for key, value in config.items() if key != "auto_map"}
    text = config.get("text_config") or config
    if {"per_layer_config", "indexer_types", "num_kv_shared_layers"} & text.keys():  # they refer to the depth
        return config
    try:
        return first_layers(config, LAYERS)
    except (Failure, TypeError):  # it states its depth otherwise, or is no deeper
        return config


def _key(name):
    return re.sub(r"[\W_]", "", name.lower())
