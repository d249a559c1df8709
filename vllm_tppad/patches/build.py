"""Open a `Build` around an uneven model's constructor, and find its classes that are split by heads."""

import inspect
import sys
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

from vllm_tppad import patches
from vllm_tppad.layout import families
from vllm_tppad.patches import attention, drafts, features, mlp, sitting_out
from vllm_tppad.patches.scope import Build, building
from vllm_tppad.patches.seams import Seams, arguments, wrap_once
from vllm_tppad.patches.shown import shown
from vllm_tppad.patches.stamp import layout_of

seams = Seams()

_MODEL_CODE = ("vllm.model_executor.models.", "vllm.models.", "vllm.model_executor.layers.mamba.")
# Of the class that vLLM looked up last, which is the one that it constructs next.
_config: ContextVar[Any] = ContextVar("model_config", default=None)


@seams.wrap("vllm.model_executor.model_loader.utils:get_model_architecture", "model_config")
def prepare(original: Callable[..., tuple[type, str]], model_config: Any) -> tuple[type, str]:
    """`initialize_model` cannot be the seam: its callers import it by name, some before plugins load."""
    model_class, name = original(model_config)
    _config.set(model_config)
    if layout := layout_of(model_config):
        wrap_once(model_class, "__init__", construct)
    if layout or building.get():  # a multimodal model's parts are imported as it is built
        patches.require()
        for cls in _classes(model_class):
            if block := _block(cls):
                wrap_once(cls, "__init__", attention.construct, block)
            if key := families.NEEDLESS_CHECKS.get(cls.__name__):
                wrap_once(cls, "__init__", _skip_check, key)
    return model_class, name


def construct(original: Callable[..., None], self: Any, *args: Any, **kwargs: Any) -> None:
    from vllm.config import get_current_vllm_config
    from vllm.distributed import get_tensor_model_parallel_rank

    if building.get() or not (layout := layout_of(model_config := _config.get())):
        return original(self, *args, **kwargs)
    build = Build(
        layout, get_tensor_model_parallel_rank(), not drafts.needs_like_layers(type(self), model_config)
    )
    features.check_class(layout, type(self))
    token = building.set(build)
    try:
        original(self, *args, **kwargs)
    except AssertionError as error:  # vLLM's own checks of divisibility, in a class that we do not know
        where = inspect.trace(context=1)[-1]
        reason = str(error) or "".join(where.code_context or "").strip()
        raise build.refuse(f"{type(self).__name__} has a part that cannot be laid out ({reason})") from error
    finally:
        building.reset(token)
    for prefix, _ in build.open.values():
        raise build.refuse(f"no projection sums the pieces of {prefix}")
    for cls in dict.fromkeys(type(module) for module in self.modules()):
        features.check_class(layout, cls)
    mlp.audit(build, self)
    vllm_config = get_current_vllm_config()
    _check_shared_caches(build, self, vllm_config.compilation_config.static_forward_context)
    # Fast prefill would skip the prompt in a last layer that borrows.
    if model_config.runner_type != "draft" and not vllm_config.cache_config.kv_sharing_fast_prefill:
        sitting_out.borrow_caches(self, build.rank)


def _classes(model_class: type) -> Iterator[type]:
    own = {base.__module__ for base in model_class.__mro__}
    for name, module in list(sys.modules.items()):
        if name in own or name.startswith(_MODEL_CODE):
            classes = (value for value in vars(module).values() if isinstance(value, type))
            yield from (cls for cls in classes if cls.__module__ == name and "__init__" in vars(cls))


def _block(cls: type) -> families.Block | None:
    names = attention.names_in(vars(cls)["__init__"])
    attends = any(name == "attn" or name.endswith("Attention") for name in names)
    derived = families.ATTENTION if attends and "QKVParallelLinear" in names else None
    return families.BLOCKS.get(cls.__name__, derived)


class _Divisible(int):
    def __mod__(self, other: int) -> int:
        return 0


def _skip_check(key: str, original: Callable[..., None], self: Any, *args: Any, **kwargs: Any) -> None:
    vllm_config = arguments(original, self, *args, **kwargs).arguments.get("vllm_config")
    if not (building.get() and vllm_config):
        return original(self, *args, **kwargs)
    config = vllm_config.model_config.hf_text_config
    with shown(config, {key: _Divisible(getattr(config, key))}):
        original(self, *args, **kwargs)


def _check_shared_caches(build: Build, model: Any, layers: dict[Any, Any]) -> None:
    for layer in model.modules():
        if target := layers.get(getattr(layer, "kv_sharing_target_layer_name", None)):
            own, other = (attention.kv_spans(each) for each in (layer, target))
            if own != other:
                raise build.refuse(f"{layer.layer_name} reads the KV cache of a layer with other heads")
