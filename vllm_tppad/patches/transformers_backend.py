"""Models that vLLM builds from transformers' own classes, whose linears it then replaces one by one.

Their attention infers its head count from the tensors, so only the replacements need to know the layout.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from vllm_tppad.layout import families
from vllm_tppad.layout.model import attention_block
from vllm_tppad.patches import accounting, attention
from vllm_tppad.patches.scope import building
from vllm_tppad.patches.seams import Seams
from vllm_tppad.patches.shown import shown

seams = Seams()
BACKEND = "vllm.model_executor.models.transformers"
BASE = f"{BACKEND}.base:Base"
_HEAD_COUNTS = {*families.ATTENTION.query, *families.ATTENTION.kv}


@seams.wrap(f"{BASE}.recursive_replace", "root", "prefix")
def find_heads(original: Callable[..., None], self: Any, root: Any, prefix: str) -> None:
    from vllm.model_executor.models.transformers.fusers.attention import AttentionFuser

    if build := building.get():
        for name, module in root.named_modules(prefix=prefix):
            if type(module).__name__ in families.PACKED_MLPS:
                build.packed.add(name)
            elif hasattr(module, "config") and AttentionFuser.match(None, module):
                sizes = attention.Sizes(
                    {"config": module.config, "head_dim": getattr(module, "head_dim", None)}
                )
                block = replace(attention_block(sizes), norms=families.QK_NORMS)
                scope = build.by_prefix[name] = attention.open_scope(build, block, sizes, name, resized=False)
                counts = _HEAD_COUNTS.intersection(attention.names_in(module.forward))
                if counts and not scope.even and hasattr(module, "q_proj"):  # vLLM rewrites a packed QKV's
                    raise build.refuse(f"{type(module).__name__} reshapes by the whole model's head count")
    original(self, root, prefix)


@seams.wrap(f"{BACKEND}.fusers.glu:GLUFuser.validate", "vllm_config")
def fuse_any_width(original: Callable[..., bool], self: Any, module: Any, vllm_config: Any) -> bool:
    """vLLM leaves gate and up unfused if TP does not divide them, and then a shared expert is not split."""
    with shown(vllm_config.parallel_config, {"tensor_parallel_size": 1} if building.get() else {}):
        return original(self, module, vllm_config)


@seams.wrap(f"{BASE}._create_attention_instances", "prefix")
def settle_heads(original: Callable[..., None], self: Any, prefix: str = "") -> None:
    if not (build := building.get()):
        return original(self, prefix)
    scopes = {name: scope for name, scope in build.by_prefix.items() if not scope.even}
    for name, scope in scopes.items():
        cuts = [vars(layer).get("tppad") for layer in self.get_submodule(name).modules()]
        if {cut.side for cut in cuts if cut} != {"output_dim", "input_dim"}:
            raise build.refuse(f"vLLM does not split the projections of {name} by heads")
        if (sinks := getattr(self.get_submodule(name), "sinks", None)) is not None:
            sinks.data = sinks.new_empty(scope.span(families.Q).built)
        build.by_prefix[f"{prefix}.{name}"] = scope  # vLLM's attention layers have the model's prefix too
    original(self, prefix)
    for name, scope in scopes.items():
        accounting.settle(build, scope, self.get_submodule(name), name)
    build.by_prefix.clear()
