"""A random checkpoint for any class of vLLM, under the names that its own one-rank model gives."""

import json
import re
import tempfile
from pathlib import Path

from tests.checkpoints import files
from tests.checkpoints.tensors import random_tensor, random_tensors
from vllm_tppad.nogpu.dry import build

OPTIONS = {"max_model_len": 64, "enforce_eager": True, "distributed_executor_backend": "mp"}
_IN_RUNNER = re.compile(r"\.experts\.(_|gate|routed_(in|out)|shared)")  # which holds its block's layers too


def tensor_shapes(folder, unfuse, **options):
    """In a dry launcher's process. Checkpoints hold q, k and v, or gate and up, either apart or fused."""
    from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts

    from vllm_tppad.nogpu.dry import shortcuts, worker

    shortcuts.take()
    config = build.configure(folder, **OPTIONS, **options)
    build.cap_memory()
    with worker.built(config, device="cpu") as built:
        model = built.get_model()
    parts = {"qkv_proj": ["q_proj", "k_proj", "v_proj"], "gate_up_proj": ["gate_proj", "up_proj"]}
    for module in model.modules():
        parts |= getattr(module, "packed_modules_mapping", None) or {}
    shapes = {}
    names = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        if parameter not in names or _IN_RUNNER.search(names[parameter]):
            names[parameter] = name
    for parameter, name in names.items():
        prefix, _, leaf = name.rpartition(".")
        owner, (parent, _, fused) = model.get_submodule(prefix), prefix.rpartition(".")
        sizes, shape = getattr(owner, "output_partition_sizes", []), list(parameter.shape)
        if isinstance(owner, RoutedExperts) and leaf.startswith(("w13_", "w2_")):
            shapes |= _experts(owner, parent, leaf, shape)
        elif unfuse and len(sizes) > 1 and len(sizes) == len(parts.get(fused, ())):
            shapes |= {
                f"{parent}.{p}.{leaf}": [size, *shape[1:]]
                for p, size in zip(parts[fused], sizes, strict=True)
            }
        elif hasattr(owner, "org_vocab_size") and hasattr(owner, "shard_indices"):
            shapes[name] = [owner.org_vocab_size, *shape[1:]]
        elif re.search(r"conv\d?d?\.weight$", name) and len(shape) == 2:
            shapes[name] = [shape[0], 1, shape[1]]
        elif not re.search(r"\.(q|k|v|prob)_(scale|zero_point)$", name):
            shapes[_as_stored(name)] = shape
    return shapes


def _as_stored(name):
    # ModernBERT's and LoopCoder's loaders pass over any other name for these, and leave them unfilled.
    name = re.sub(r"^pooling\.", "head.", name)
    name = re.sub(r"(gate_projections\.\d+)\.gate_proj", r"\1", name)
    name = re.sub(r"(?<=\.experts\.)(routed_experts|router)\.", "", name)
    return re.sub(r"(?<=\.mixer\.|\.mamba\.)A$", "A_log", name)


def _experts(layer, prefix, leaf, shape):
    kind, _, suffix = leaf.partition("_")
    gated = [layer.ckpt_gate_proj_name, layer.ckpt_up_proj_name][: layer.moe_config.w13_num_shards]
    names = gated if kind == "w13" else [layer.ckpt_down_proj_name]
    hidden, width = layer.moe_config.hidden_dim_unpadded, layer.moe_config.intermediate_size
    rows_and_columns = [width, hidden] if kind == "w13" else [hidden, width]
    return {
        f"{prefix}.{expert}.{name}.{suffix}": rows_and_columns[: len(shape) - 1]
        for expert in range(shape[0])
        for name in names
    }


def write(folder, config, shapes=None):
    Path(folder, "config.json").write_text(json.dumps(config))
    return files.write(folder, config, random_tensors(shapes)) if shapes else folder


def write_with_transformers(folder):
    """For a class whose loader takes only the real checkpoints' names."""
    from transformers import AutoConfig, AutoModelForCausalLM

    build.cap_memory()
    model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder))
    for name, tensor in model.state_dict().items():
        if tensor.is_floating_point():
            tensor.copy_(random_tensor(name, tensor.shape))
    with tempfile.TemporaryDirectory() as saved:
        model.save_pretrained(saved)
        files.write(folder, json.loads(Path(folder, "config.json").read_text()), files.read(saved)[1])
