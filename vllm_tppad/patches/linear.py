"""Size vLLM's parallel linears for this rank, and record on each what it holds of the checkpoint."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Any

from vllm_tppad.layout.columns import Columns
from vllm_tppad.layout.families import KV, Q
from vllm_tppad.layout.formats import PLAIN
from vllm_tppad.layout.spans import Span
from vllm_tppad.patches.attention import in_tower
from vllm_tppad.patches.scope import Build, HeadScope, building
from vllm_tppad.patches.seams import Seams, arguments

seams = Seams()
LINEAR = "vllm.model_executor.layers.linear"
Given = dict[str, Any]  # a constructor's arguments


@dataclass
class Cut:
    """A linear's `tppad`: one span for each part that is stacked along its split side."""

    spans: tuple[Span, ...]
    side: str  # "output_dim" or "input_dim", as its parameters name the dimension
    even: bool = False  # stock vLLM loads it, and we only check the tensors' sizes
    in_mlp: bool = False  # its spans are an MLP's columns, and not heads
    copies: int = 1  # of its pieces, in a layer that is whole on every rank and is sliced as it runs
    loaded: set[int] = field(default_factory=set)


def _constructor(name: str, *parameters: str) -> Callable[[Callable[[Build, Any, Given], Cut | None]], Any]:
    def declare(resize: Callable[[Build, Any, Given], Cut | None]) -> Any:
        @seams.wrap(f"{LINEAR}:{name}.__init__", "prefix", "disable_tp", *parameters)
        def construct(original: Callable[..., None], self: Any, *args: Any, **kwargs: Any) -> None:
            if not (build := building.get()) or "tppad" in vars(self):  # a subclass has been here
                return original(self, *args, **kwargs)
            call = arguments(original, self, *args, **kwargs)
            self.tppad = resize(build, self, call.arguments)
            original(*call.args, **call.kwargs)

        return resize

    return declare


@_constructor("QKVParallelLinear", "hidden_size", "total_num_heads", "total_num_kv_heads", "v_head_size")
def resize_qkv(build: Build, layer: Any, given: Given) -> Cut | None:
    prefix, tp = given["prefix"], build.layout.tp
    scope = build.scope_of(prefix) or build.finished.get(prefix.rpartition(".")[0])  # EAGLE-3 replaces one
    query, kv = given["total_num_heads"], given["total_num_kv_heads"] or given["total_num_heads"]
    head, value = given["head_size"], given["v_head_size"] or given["head_size"]
    if not scope or scope.even:
        if not given["disable_tp"] and (query % tp or (kv % tp and tp % kv)):
            raise build.refuse(f"{prefix} belongs to a class whose head counts cannot be found")
        return _unchanged(layer, given, [query * head, kv * head, kv * value], "output_dim")
    if given["disable_tp"] or query % scope.seen(Q) or kv != scope.seen(KV):
        raise build.refuse(f"{prefix} does not take its head counts from the usual names")
    queries, keys = scope.span(Q).scaled(query // scope.seen(Q)), scope.span(KV)  # a gate doubles them
    given["hidden_size"] = scope.hidden.get(given["hidden_size"], given["hidden_size"])
    given["total_num_heads"], given["total_num_kv_heads"] = queries.built * tp, keys.built * tp
    if build.inside:  # BERT keeps the output projection in another class
        outputs = scope.span(Q).scaled(value)
        build.open[outputs.total] = prefix, outputs
    return Cut((queries.scaled(head), keys.scaled(head), keys.scaled(value)), "output_dim")


@_constructor("MergedColumnParallelLinear", "input_size", "output_sizes", "gather_output")
def resize_merged(build: Build, layer: Any, given: Given) -> Cut | None:
    if (cut := _outputs(build, layer, given, given["output_sizes"])) and not cut.even:
        given["output_sizes"] = [span.built * build.layout.tp for span in cut.spans]
    return cut


@_constructor("ColumnParallelLinear", "input_size", "output_size", "gather_output", "tp_size")
def resize_column(build: Build, layer: Any, given: Given) -> Cut | None:
    sizes = [given["output_size"]]
    if given["prefix"].rpartition(".")[0] in build.packed:  # stock gathers these; local halves work as well
        sizes = [given["output_size"] // 2] * 2
        if not _columns(build, given, sizes[0]).even(build.layout.tp):
            given["gather_output"] = False
    if (cut := _outputs(build, layer, given, sizes)) and not cut.even:
        if given["tp_size"] or hasattr(layer, "output_sizes"):
            raise build.refuse(f"{given['prefix']} is a {type(layer).__name__}, which splits itself")
        given["output_size"] = sum(span.built for span in cut.spans) * build.layout.tp
    return cut


@_constructor("RowParallelLinear", "input_size", "output_size", "input_is_parallel")
def resize_row(build: Build, layer: Any, given: Given) -> Cut | None:
    prefix, size, scope = given["prefix"], given["input_size"], build.scope_of(given["prefix"])
    if given["disable_tp"]:
        return None
    if scope and not scope.even:
        (span,) = _along_heads(build, scope, given, [size])
        given["output_size"] = scope.hidden.get(given["output_size"], given["output_size"])
        build.open.pop(span.total, None)
    elif size in build.open:
        _, span = build.open.pop(size)
        build.next_turn(size)
        if not (given["input_is_parallel"] or prefix.rpartition(".")[0] in build.packed):
            raise build.refuse(f"{prefix} splits its input into equal parts")
        given["input_is_parallel"] = True
    elif size % build.layout.tp == 0:
        return _unchanged(layer, given, [size], "input_dim")
    elif given["input_is_parallel"]:
        raise build.refuse(f"it is not known which projection feeds {prefix}")
    else:  # every rank has the whole input
        given["disable_tp"] = True
        return None
    given["input_size"] = span.built * build.layout.tp
    return Cut((span,), "input_dim")


def _outputs(build: Build, layer: Any, given: Given, sizes: Sequence[int]) -> Cut | None:
    prefix, tp, scope = given["prefix"], build.layout.tp, build.scope_of(given["prefix"])
    if scope and not scope.even:
        given["input_size"] = scope.hidden.get(given["input_size"], given["input_size"])
        if given["disable_tp"] and _leaf(prefix) not in scope.block.linears:
            return None
        spans = _along_heads(build, scope, given, sizes)
        return Cut(spans, "output_dim", copies=tp if given["disable_tp"] else 1)
    if given["disable_tp"]:
        return None
    divisible, columns = not any(size % tp for size in sizes), _columns(build, given, sizes[0])
    if given["gather_output"]:  # every rank gets the whole output, so it can as well compute it
        given["disable_tp"] = not divisible or any(size // tp % columns.format.rows for size in sizes)
        return None
    mlp = not scope and not re.search("attn|attention", prefix) and len(sizes) <= 2 and len(set(sizes)) == 1
    if divisible and (not mlp or columns.even(tp)):
        return _unchanged(layer, given, sizes, "output_dim")
    if not mlp:
        raise build.refuse(f"{prefix} is neither part of an MLP nor of a known kind of attention")
    span = columns.spans(tp, build.turns[columns.total])[build.rank]
    _, span = build.open.setdefault(columns.total, (prefix, span))
    return Cut((span,) * len(sizes), "output_dim", in_mlp=True)


def _along_heads(build: Build, scope: HeadScope, given: Given, sizes: Sequence[int]) -> tuple[Span, ...]:
    roles, prefix = scope.block.linears, given["prefix"]
    choices = roles.get(_leaf(prefix), roles.get("*", ((Q,) * len(sizes),)))
    axes = next((axes for axes in choices if len(axes) == len(sizes)), None)
    if axes is None and len(sizes) == 1 and choices:  # stacked parts that vLLM declares as one
        axes, rows = choices[0], scope.rows
        sizes = [scope.seen(axis or Q) * rows[axis or Q] for axis in axes]
    whole_input = given.get("gather_output") or not given.get("input_is_parallel", True)
    if (
        not axes
        or whole_input
        or any(a and size % scope.seen(a) for a, size in zip(axes, sizes, strict=True))
    ):
        raise build.refuse(f"it is not known how {prefix} follows the heads")
    return tuple(
        scope.span(axis).scaled(Fraction(size, scope.seen(axis)))
        if axis
        else Span.whole(size // build.layout.tp)
        for axis, size in zip(axes, sizes, strict=True)
    )


def _columns(build: Build, given: Given, width: int) -> Columns:
    prefix = given["prefix"]
    format = build.layout.model.format(
        "vision" if in_tower(prefix) else "shared" if "shared" in prefix else "mlp"
    )
    plain = given["quant_config"] is None or (in_tower(prefix) and width % format.block)
    return Columns(width, PLAIN if plain else format)


def _unchanged(layer: Any, given: Given, sizes: Sequence[int], side: str) -> Cut | None:
    stock = type(layer).__module__ == LINEAR and type(layer).__name__.endswith("ParallelLinear")
    return Cut(tuple(map(Span.whole, sizes)), side, even=True) if stock and not given["disable_tp"] else None


def _leaf(prefix: str) -> str:
    return prefix.rpartition(".")[2]
