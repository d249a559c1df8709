"""Our KV tokens over those of zero-padding and of an even split, as the engine plans them on the dry H100.

Every rank gets the same bytes of cache. An even split holds N times what stock vLLM does on one rank.
"""

import argparse
from typing import Any

from harness import padding, sizes, stock

from vllm_tppad.cli import common
from vllm_tppad.nogpu.dry import build
from vllm_tppad.nogpu.launcher import Launcher
from vllm_tppad.tools import machine

DEFAULT_MODELS = ("Llama-3.1-70B", "Gemma-3-27B", "gpt-oss-120b", "Qwen3.5-27B", "Qwen3-235B-A22B")
OPTIONS = {"kv_cache_memory_bytes": 32 << 30, "enforce_eager": True, "distributed_executor_backend": "mp"}


def kv_tokens(config: sizes.Config, tp: int, options: dict[str, Any]) -> int:
    """In a launcher's process. Rank 0 is enough, since the engine demands the same answer of every rank."""
    with sizes.saved(config) as folder:
        rank = build.build_here(build.configure(folder, tp, **options), 0)
        return build.plan_here(build.configure(folder, tp, **options), [rank]).kv_tokens


def compare(dry: Launcher, config: sizes.Config, tps: list[int], context: int) -> list[tuple[int, int, int]]:
    """For each size: the KV tokens of our layout, of zero-padding and of an even split."""
    options = OPTIONS | {"max_model_len": context}

    def ours(tp: int) -> int:
        return kv_tokens(config, tp, options)

    def zero_padded(tp: int) -> int:
        return kv_tokens(config, tp, options | {"hf_overrides": padding.padded_sizes(config, tp)})

    whole, *padded = dry.map(zero_padded, [1, *tps], at_once=2, env=stock.OFF)
    laid_out = dry.map(ours, tps, at_once=2, env=stock.ON)
    return list(zip(laid_out, padded, (whole * tp for tp in tps), strict=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--models", nargs="+", choices=sizes.MODELS, default=DEFAULT_MODELS)
    parser.add_argument("--tp", type=int, nargs="+", default=[3, 5, 6, 7])
    parser.add_argument("--context", type=int, default=32768, help="tokens a request")
    args = parser.parse_args()
    rows = []
    with machine.launch("h100", verbose=False) as dry, common.progress() as step:
        for name in args.models:
            step(f"Planning {name}")
            planned = compare(dry, sizes.MODELS[name], args.tp, args.context)
            for tp, (ours, padded, even) in zip(args.tp, planned, strict=True):
                rows.append((name, tp, f"{ours:,}", f"{ours / padded:.3f}x", f"{ours / even:.3f}x"))
    common.print_table(("Model", "TP", "KV tokens", "Over zero-padded", "Over even"), rows)


if __name__ == "__main__":
    main()
