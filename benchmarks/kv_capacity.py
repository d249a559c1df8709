"""Our KV tokens over those of zero-padding and of an even split, as the engine plans them on the dry GPU.

Every rank gets the same bytes of cache. An even split holds N times what stock vLLM does on one rank.
The two limits are computed, as if no block had room to spare: with whole heads, and with fewer KV heads than
ranks repeated as the layout repeats them.
"""

import argparse
import math
from collections import Counter
from typing import Any, NamedTuple

from harness import sizes

from vllm_tppad.cli import common
from vllm_tppad.nogpu.dry import build
from vllm_tppad.nogpu.launcher import Launcher
from vllm_tppad.tools import machine
from vllm_tppad.tools.bench import configs, stock
from vllm_tppad.tools.bench.zero_padded import padding

DEFAULT_MODELS = ("Llama-3.1-70B", "Gemma-3-27B", "gpt-oss-120b", "Qwen3.5-27B", "Qwen3-235B-A22B")
OPTIONS = {"kv_cache_memory_bytes": 32 << 30, "enforce_eager": True, "distributed_executor_backend": "mp"}
COLUMNS = ("Model", "Context", "TP", "KV tokens", "Over zero-padded", "Over even", "Whole heads", "Repeated")


class Kind(NamedTuple):
    """Layers with the same cache."""

    layers: int
    heads: int  # KV heads, or groups of a recurrent state
    repeats: bool  # whether a head is repeated where there are more ranks
    request_bytes: float  # in one layer


class Planned(NamedTuple):
    kv_tokens: int
    kinds: list[Kind]
    weight_bytes: int  # of rank 0


def plan(config: configs.Config, tp: int, contexts: list[int], options: dict[str, Any]) -> list[Planned]:
    """In a launcher's process. Rank 0 is enough, since the engine demands the same answer of every rank."""
    with configs.saved(config) as folder:
        rank = build.build_here(build.configure(folder, tp, max_model_len=max(contexts), **options), 0)
        engines = (build.configure(folder, tp, max_model_len=context, **options) for context in contexts)
        return [
            Planned(build.plan_here(each, [rank]).kv_tokens, _kinds(config, each, rank), rank.weight_bytes)
            for each in engines
        ]


def _kinds(config: configs.Config, vllm_config: Any, rank: build.Rank) -> list[Kind]:
    from vllm.v1.kv_cache_interface import MambaSpec

    kinds = []
    for layer, count in Counter(rank.kv_layer_configs.values()).items():
        spec, is_state = layer.spec, isinstance(layer.spec, MambaSpec)
        block_size = spec.block_size if is_state else 1
        blocks = layer.manager_cls.max_allocated_blocks_per_request(
            layer.manager_config, block_size, False, vllm_config
        )
        heads = (config.get("linear_num_key_heads") or config["n_groups"]) if is_state else spec.num_kv_heads
        size = blocks * spec.unpadded_page_size_bytes * block_size / spec.block_size
        kinds.append(Kind(count, heads, not is_state, size))
    return kinds


def limit(kinds: list[Kind], tp: int, repeated: bool) -> float:
    """A request's bytes in an even split, over those on the fullest rank."""
    fullest = 0.0
    for kind in kinds:
        copies = max(1, tp // kind.heads) if repeated and kind.repeats else 1
        fullest += math.ceil(kind.layers * kind.heads * copies / tp) * kind.request_bytes / kind.heads
    return sum(kind.layers * kind.request_bytes for kind in kinds) / tp / fullest


def compare(dry: Launcher, name: str, tps: list[int], contexts: list[int], **options: Any) -> list[tuple]:
    """A row for each context and size."""
    config, options = sizes.MODELS[name], OPTIONS | options

    def ours(tp: int) -> list[Planned]:
        return plan(config, tp, contexts, options)

    def zero_padded(tp: int) -> list[Planned]:
        padded = padding.padded_sizes(config, tp)
        if config["model_type"] == "gemma4_text":  # it works out each layer's sizes as it is read
            return plan(config | padded, tp, contexts, options)
        return plan(config, tp, contexts, options | {"hf_overrides": padded})  # past transformers' checks

    whole, *padded = dry.map(zero_padded, [1, *tps], at_once=2, env=stock.OFF)
    laid_out = list(dry.map(ours, tps, at_once=2, env=stock.ON))
    rows = []
    for index, (context, one) in enumerate(zip(contexts, whole, strict=True)):
        for tp, own, other in zip(tps, laid_out, padded, strict=True):
            tokens = own[index].kv_tokens
            shares = tokens / (tp * one.kv_tokens), limit(one.kinds, tp, False), limit(one.kinds, tp, True)
            gain = tokens / other[index].kv_tokens
            rows.append(
                (name, context, tp, f"{tokens:,}", f"{gain:.2f}x", *(f"{each:.1%}" for each in shares))
            )
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--models", nargs="+", choices=sizes.MODELS, default=DEFAULT_MODELS)
    parser.add_argument("--tp", type=int, nargs="+", default=[3, 5, 6, 7])
    parser.add_argument("--context", type=int, nargs="+", default=[32768], help="tokens a request")
    parser.add_argument("--gpu", default="h100")
    parser.add_argument("--attention-backend", help="as for vLLM")
    args = parser.parse_args()
    rows = []
    with machine.launch(args.gpu, verbose=False) as dry, common.progress() as step:
        for name in args.models:
            step(f"Planning {name}")
            rows += compare(dry, name, args.tp, args.context, attention_backend=args.attention_backend)
    common.print_table(COLUMNS, rows)


if __name__ == "__main__":
    main()
