"""Decide whether a model needs a layout, when vLLM holds its config against the GPU count."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace
from typing import Any

from vllm_tppad import patches
from vllm_tppad.layout import Layout, model
from vllm_tppad.layout.columns import Columns
from vllm_tppad.layout.formats import Quantisation
from vllm_tppad.layout.kernels import Kernels
from vllm_tppad.patches import checkpoint, features
from vllm_tppad.patches.seams import logger
from vllm_tppad.patches.stamp import KEY, Stamp, layout_of, layouts_of

_engine: ContextVar[Any] = ContextVar("engine", default=None)  # the `VllmConfig` that is being checked


def describe(model_config: Any) -> model.Model:
    """The real sizes of a `ModelConfig`'s model, whether or not it has a layout."""
    arch = _real_architecture(model_config)
    text, towers = model_config.hf_text_config.to_dict(), model_config.multimodal_config
    vision: Any = getattr(model_config.hf_config, "vision_config", None)
    split_tower = hasattr(vision, "to_dict") and towers and towers.mm_encoder_tp_mode != "data"
    quantised = arch.quantization_config
    fp4_experts = bool(quantised) and (text.get("expert_dtype") or quantised.get("expert_dtype")) == "fp4"
    quantisation = Quantisation.read(
        model_config.quantization, _as_parsed(model_config, quantised), fp4_experts
    )
    described = model.read(
        text,
        dict.fromkeys(_head_counts(layer) for layer in _layers(arch)),
        quantisation,
        vision.to_dict() if split_tower else None,
        _kernels(model_config),
    )
    if model_config.runner_type != "draft":
        return described
    joining = model.Axis("draft", Columns(arch.hidden_size), f"the draft's {arch.hidden_size} hidden columns")
    return replace(described, axes=(*described.axes, joining))


@contextmanager
def deciding_for(vllm_config: Any) -> Iterator[None]:
    """vLLM checks a model against the parallel config alone, and a draft before there is an engine."""
    token = _engine.set(vllm_config)
    try:
        if draft := _draft_of(vllm_config):
            speculative = vllm_config.speculative_config
            decide(draft, speculative.target_parallel_config)
            if layout := layout_of(draft):  # vLLM builds a draft on the target's ranks, whatever it is told
                speculative.draft_tensor_parallel_size = layout.tp
                speculative.draft_parallel_config.tensor_parallel_size = layout.tp
        yield
    finally:
        _engine.reset(token)


def decide(model_config: Any, parallel: Any) -> None:
    """Drafts and a multimodal model's parts come here too, and one config may come several times."""
    checkpoint.check_declared(model_config)
    if layout_of(model_config):
        model_config.model_arch_config = _real_architecture(model_config)
        delattr(model_config.hf_config, KEY)
    engine = _engine.get()
    if engine and model_config is _draft_of(engine):
        parallel = engine.speculative_config.target_parallel_config
    tp = parallel.tensor_parallel_size
    dp = parallel.data_parallel_size * parallel.prefill_context_parallel_size if model_config.is_moe else 1
    if tp * dp == 1:
        return
    layout = Layout(describe(model_config), tp, dp, parallel.enable_expert_parallel)
    if layout.uneven():
        patches.activate()
        features.check_model(layout, parallel)
        setattr(model_config.hf_config, KEY, Stamp(layout))
        model_config.model_arch_config = _widest_architecture(model_config, layout)


def check_engine(vllm_config: Any) -> None:
    """Once the engine's whole config is settled: refuse what assumes equal shards, and say what is uneven."""
    for config, layout in layouts_of(vllm_config):
        features.check_engine(layout, vllm_config)
        # Autotuning is collective, and hangs when ranks with other shapes pick other kernels.
        if layout.shapes_differ():
            vllm_config.kernel_config.enable_flashinfer_autotune = False
        if layout.uneven(["attention"]):  # it exchanges heads between ranks, in equal counts
            vllm_config.attention_config.sparse_mla_shard_q = False
        if not getattr(config, "tppad_announced", False):  # copies of the config are checked again
            config.tppad_announced = True
            logger().info("vllm-tppad: %s", layout.summary())


def _draft_of(vllm_config: Any) -> Any:
    """Methods that have no model of their own, such as n-grams, name the target as their draft."""
    speculative = vllm_config.speculative_config
    if speculative and speculative.draft_model_config is not speculative.target_model_config:
        return speculative.draft_model_config
    return None


def _kernels(model_config: Any) -> Kernels:
    from vllm import envs
    from vllm.platforms import current_platform

    capability = current_platform.get_device_capability() if current_platform.is_cuda() else None
    switches = "VLLM_USE_DEEP_GEMM", "VLLM_MOE_USE_DEEP_GEMM"
    forced = any(map(envs.is_set, switches)) and all(getattr(envs, name) for name in switches)
    kernels = Kernels(capability and tuple(capability), deep_gemm_forced=forced)
    if (engine := _engine.get()) is None:
        return kernels
    own_backend = model_config is _draft_of(engine) and engine.speculative_config.moe_backend
    return replace(
        kernels,
        moe_backend=own_backend or engine.kernel_config.moe_backend,
        lora=engine.lora_config is not None,
    )


def _as_parsed(model_config: Any, declared: dict[str, Any] | None) -> dict[str, Any] | None:
    """compressed-tensors has several spellings for a size. Its parser, which vLLM uses too, gives one."""
    if not declared or model_config.quantization != "compressed-tensors":
        return declared
    from compressed_tensors.quantization import QuantizationArgs

    groups = {
        name: {
            part: QuantizationArgs.model_validate(group[part]).model_dump()
            for part in ("weights", "input_activations")
            if group.get(part)
        }
        for name, group in declared.get("config_groups", {}).items()
    }
    return declared | {"config_groups": groups}


def _head_counts(arch: Any) -> tuple[int, int, int]:
    return arch.total_num_attention_heads, arch.total_num_kv_heads, arch.head_size


def _layers(arch: Any) -> list[Any]:
    return [arch[layer] for layer in range(len(arch.per_layer_overrides or [None]))]


def _real_architecture(model_config: Any) -> Any:
    if not layout_of(model_config):
        return model_config.model_arch_config
    real = model_config.get_model_arch_config()
    arch = copy.copy(model_config.model_arch_config)
    arch.total_num_attention_heads, arch.total_num_kv_heads, _ = _head_counts(real)
    arch.per_layer_overrides = real.per_layer_overrides
    return arch


def _widest_architecture(model_config: Any, layout: Layout) -> Any:
    """vLLM checks and sizes buffers by heads / TP, so it gets the widest rank's heads x TP."""
    arch, text = model_config.model_arch_config, model_config.hf_text_config.to_dict()
    if not layout.uneven(["attention"]):
        return arch
    layers = [copy.copy(layer) for layer in _layers(arch)]
    for layer in layers:
        heads = model.attention_heads(text, _head_counts(layer), layout.model.format("attention"))
        widest = heads.spans(layout.tp, 0)[0]
        layer.total_num_attention_heads = widest.query.built * layout.tp
        if not model_config.use_mla:  # a latent cache has no heads to split
            layer.total_num_kv_heads = widest.kv.built * layout.tp
    return type(arch).from_layers(layers) if arch.per_layer_overrides else layers[0]
