"""Modules that are split by heads: attention, MLA, Mamba and delta nets.

Each is built as if the model had this rank's heads x TP, so vLLM's own code arrives at the local size.
"""

import copy
import inspect
import re
import sys
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any

from vllm_tppad.layout.families import BLOCKS, HIDDEN, KV, Block, Names, Q
from vllm_tppad.layout.formats import PLAIN
from vllm_tppad.layout.model import Kind
from vllm_tppad.layout.spans import Span
from vllm_tppad.patches import accounting
from vllm_tppad.patches.scope import Build, Cache, HeadScope, building
from vllm_tppad.patches.seams import Seams, arguments
from vllm_tppad.patches.shown import shown

seams = Seams()


class Sizes:
    """Finds a size among a constructor's arguments, or else on the config that it was given."""

    def __init__(self, given: dict[str, Any]) -> None:
        self.given = given
        self.config = given.get("config")
        if self.config is None and "vllm_config" in given:
            self.config = given["vllm_config"].model_config.hf_config.get_text_config()

    def locate(self, names: Names) -> tuple[Any, str, Any] | None:
        """The holder, the name and the value of the first of these that is set."""
        for source in (self.given, self.config):
            for name in names:
                *path, key = name.split(".")
                holder = _get(source, path[0]) if path else source
                if (value := _get(holder, key)) is not None:
                    return holder, key, value
        return None

    def __call__(self, names: Names) -> Any:
        return found[2] if (found := self.locate(names)) else None


def _get(holder: Any, name: str) -> Any:
    return holder.get(name) if isinstance(holder, Mapping) else getattr(holder, name, None)


def names_in(function: Callable[..., Any]) -> tuple[str, ...]:
    """The globals and attributes that a function uses."""
    return getattr(getattr(inspect.unwrap(function), "__code__", None), "co_names", ())


def _knows_its_rank(cls: type) -> bool:
    """Whether any method asks for the rank, or gathers from the others. Both assume equal heads."""
    unread = (base for base in cls.__mro__ if base.__name__ not in BLOCKS)
    methods = (each for base in unread for each in vars(base).values() if inspect.isfunction(each))
    return any(
        re.search("parallel_rank|tp_rank|rank_in_group|all_gather|all_to_all", name)
        for method in methods
        for name in names_in(method)
    )


def in_tower(prefix: str) -> bool:
    return re.search("visual|vision", prefix) is not None


def open_scope(build: Build, block: Block, sizes: Sizes, prefix: str, resized: bool) -> HeadScope:
    """Deal this module's heads. Layers take turns among their own kind, as the KV cache groups them."""
    kind: Kind = "vision" if in_tower(prefix) else "recurrent" if block.state else "attention"
    unquantised = sizes.given.get("quant_config", True) is None
    heads = block.heads(sizes, PLAIN if unquantised else build.layout.model.format(kind))
    index = next((int(part) for part in reversed(prefix.split(".")) if part.isdigit()), 0)
    types = sizes(("layer_types",)) or ()
    key = kind, heads, types[index] if index < len(types) else None
    shared = sizes(("num_kv_shared_layers",))
    if not build.heads_rotate:
        turn = 0
    elif shared and index >= sizes(("num_hidden_layers",)) - shared:  # reads the last cache of its kind
        turn = build.turns[key] - 1
    else:
        turn = build.next_turn(key)
    by_rank, width = heads.spans(build.layout.tp, turn), block.head_width(sizes)
    rows = {Q: width, KV: sizes(block.kv_rows) or width}
    return HeadScope(block, heads, rows, by_rank, build.rank, resized)


def show_heads(stack: ExitStack, scope: HeadScope, sizes: Sizes) -> None:
    block, real = scope.block, scope.heads.query * scope.rows[Q]
    places = [(sizes.locate(block.query), scope.seen(Q)), (sizes.locate(block.kv), scope.seen(KV))]
    if (wide := sizes.locate(block.wide)) and wide[2] == real:  # the class may derive a head's size from it
        places.append((wide, scope.seen(Q) * scope.rows[Q]))
        if wide[1] in HIDDEN:
            scope.hidden[scope.seen(Q) * scope.rows[Q]] = real
    for place, value in places:
        if place:
            stack.enter_context(shown(place[0], {place[1]: value}))


def construct(block: Block, original: Callable[..., None], self: Any, *args: Any, **kwargs: Any) -> None:
    from vllm.model_executor.models.vision import is_vit_use_data_parallel

    call, build = arguments(original, self, *args, **kwargs), building.get()
    sizes, names = Sizes(call.arguments), names_in(original)
    whole = "is_vit_use_data_parallel" in names and is_vit_use_data_parallel()
    if not build or build.inside or whole or not (sizes(block.query) and sizes(block.width + block.wide)):
        return original(self, *args, **kwargs)
    prefix = call.arguments.get("prefix") or type(self).__name__
    scope = open_scope(build, block, sizes, prefix, resized=True)
    if not (scope.even or block.audited) and _knows_its_rank(type(self)):
        raise build.refuse(f"{type(self).__name__} works out for itself which heads a rank has")
    if block.slopes:
        scope.slopes = getattr(sys.modules[original.__module__], block.slopes)(scope.heads.query).tolist()
    with ExitStack() as stack:
        stack.enter_context(shown(build, {"inside": scope}))
        if not scope.even:
            show_heads(stack, scope, sizes)
        original(*call.args, **call.kwargs)
    for name in HIDDEN:
        if (size := vars(self).get(name)) in scope.hidden:
            setattr(self, name, scope.hidden[size])
    accounting.settle(build, scope, self, prefix)
    scope.hidden.clear()
    build.finished[prefix] = scope


@seams.wrap("vllm.model_executor.layers.attention.attention:Attention.__init__", "num_heads", "alibi_slopes")
@seams.wrap("vllm.model_executor.layers.attention.mla_attention:MLAAttention.__init__", "num_heads", "prefix")
def size_kernel(original: Callable[..., None], self: Any, *args: Any, **kwargs: Any) -> None:
    """The Transformers backend takes these counts from the model, which has only the widest rank's."""
    call, build = arguments(original, self, *args, **kwargs), building.get()
    given = call.arguments
    scope = build and build.scope_of(given["prefix"])
    if not (build and scope) or scope.even:
        return original(self, *args, **kwargs)
    query, kv = scope.span(Q), scope.span(KV)
    counts = {"num_heads": query.built} | ({"num_kv_heads": kv.built} if "num_kv_heads" in given else {})
    if scope.resized and any((given[name] or given["num_heads"]) != n for name, n in counts.items()):
        raise build.refuse(f"{given['prefix']} does not take its head counts from the usual names")
    if given.get("alibi_slopes") is not None:
        if not scope.slopes:
            raise build.refuse(f"the ALiBi slopes of {given['prefix']} assume equal heads")
        own = scope.slopes[query.start : query.start + query.size]
        given["alibi_slopes"] = own + [0.0] * (query.built - query.size)
    given.update(counts)
    original(*call.args, **call.kwargs)
    if "num_kv_heads" in counts:
        self.tppad_kv = [spans.kv for spans in scope.by_rank]
        self.tppad_cache = [Cache({"num_kv_heads": kv.built}, zeros=not kv.size) for kv in self.tppad_kv]


def kv_spans(layer: Any) -> list[Span] | None:
    """Each rank's KV heads in an attention layer, unless they are even."""
    return getattr(layer, "tppad_kv", None)


@seams.wrap("vllm.v1.worker.utils:AttentionGroup.create_metadata_builders", "vllm_config")
def size_metadata(
    original: Callable[..., None], self: Any, vllm_config: Any, *args: Any, **kwargs: Any
) -> None:
    """Some backends ask the model for its heads, not the layers that they serve. A group's layers agree."""
    model_config, tp = vllm_config.model_config, vllm_config.parallel_config.tensor_parallel_size
    layer = vllm_config.compilation_config.static_forward_context.get(self.layer_names[0])
    arch = model_config.model_arch_config
    if getattr(layer, "tppad_heads", None):
        arch = copy.copy(arch)
        arch.total_num_attention_heads = layer.tppad_heads * tp
        if kv_spans(layer):
            arch.total_num_kv_heads = layer.num_kv_heads * tp
    with shown(model_config, {"model_arch_config": arch}):
        original(self, vllm_config, *args, **kwargs)
