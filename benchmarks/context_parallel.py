"""What DCP gains and costs, beside the same TP without it and zero-padding.

`capacity` is planned for full-size models on the dry H100. `timing` runs small models on three simulated
H100s, with more requests than their cache holds. Its steps are what GPUs would take, and its seconds are not.
"""

import argparse
import functools
import random
import time
from collections import defaultdict
from pathlib import Path
from statistics import median

import kv_capacity
from harness import sizes
from loading import write

from vllm_tppad.cli import common
from vllm_tppad.nogpu import engine
from vllm_tppad.tools import machine, text
from vllm_tppad.tools.bench import configs, stock
from vllm_tppad.tools.bench.zero_padded import padding

_R1 = sizes.CHECKPOINTS["DeepSeek-R1 FP8"]
_GLM_5 = configs.decoder("glm_moe_dsa", "GlmMoeDsa", 78, 6144, (64, 64, 64), 12288, 154880)
FULL_SIZE = {
    "DeepSeek-R1": (_R1, 6, (3, 6)),
    "GLM-5": (_R1 | _GLM_5, 6, (3, 6)),
    "Qwen3.5-122B": (
        configs.decoder("qwen3_5_moe_text", "Qwen3_5Moe", 48, 3072, (32, 2, 256), 1024, 248320)
        | {"linear_num_key_heads": 16, "linear_num_value_heads": 64, "mamba_ssm_dtype": "float32"}
        | {"num_experts": 256, "moe_intermediate_size": 1024, "shared_expert_intermediate_size": 1024},
        6,
        (3, 6),
    ),
    "Llama-3.1-70B": (sizes.MODELS["Llama-3.1-70B"], 7, (7,)),
}
SMALL = {
    "MLA": configs.decoder("deepseek_v3", "DeepseekV3", 4, 512, (16, 16, 64), 2048, 2048)
    | {"first_k_dense_replace": 4, "q_lora_rank": 256},
    "1 KV head": configs.decoder("qwen3", "Qwen3", 4, 512, (16, 1, 64), 2048, 2048),
}
TP, BLOCK, NEW_TOKENS, REQUESTS, FIT_WITHOUT_DCP = 3, 16, 8, 12, 2


def planned(config: configs.Config, tp: int, dcp: int) -> kv_capacity.Planned:
    options = kv_capacity.OPTIONS | {"decode_context_parallel_size": dcp}
    return kv_capacity.plan(config, tp, [32768], options)[0]


def capacity() -> None:
    rows = []
    with machine.launch("h100", verbose=False) as dry:
        for name, (config, tp, dcps) in FULL_SIZE.items():
            alone, *shared = dry.map(functools.partial(planned, config, tp), [1, *dcps], at_once=2)
            for dcp, each in zip(dcps, shared, strict=True):
                gain, more = each.kv_tokens / alone.kv_tokens, each.weight_bytes - alone.weight_bytes
                rows.append((name, tp, dcp, f"{each.kv_tokens:,}", f"{gain:.2f}x", text.size(more)))
    common.print_table(("Model", "TP", "DCP", "KV tokens", "Over no DCP", "More weights on rank 0"), rows)


def run(folder: Path, dcp: int, context: int) -> dict[str, float]:
    """In a launcher's process."""
    from harness.simulated_dcp import install, take_seconds

    install()
    start = time.perf_counter()
    llm = engine.start(
        folder,
        tensor_parallel_size=TP,
        decode_context_parallel_size=dcp,
        skip_tokenizer_init=True,
        enable_prefix_caching=False,
        block_size=BLOCK,
        max_model_len=context,
        max_num_seqs=REQUESTS,
        max_num_batched_tokens=4096,
        num_gpu_blocks_override=FIT_WITHOUT_DCP * context // BLOCK + 1,  # of equal bytes in every layout
    )
    started = time.perf_counter()
    loading = max(each["load"][0] for each in llm.collective_rpc(take_seconds))
    choose = random.Random(0).choices
    prompts = [choose(range(2048), k=context - NEW_TOKENS) for _ in range(REQUESTS)]
    engine.generate(llm, prompts, NEW_TOKENS, prompt_logprobs=False)
    seconds = time.perf_counter() - started
    metadata = llm.collective_rpc(take_seconds)[0]["metadata"]
    return {
        "Start, s": started - start,
        "Loading, s": loading,
        "Metadata, ms": 1000 * median(metadata),
        "Steps": len(metadata),
        "Tokens/s": REQUESTS * NEW_TOKENS / seconds,
    }


def timing(contexts: list[int], repeats: int) -> None:
    results = defaultdict(list)
    with machine.launch("sim-h100", verbose=False) as sim, common.progress() as step:
        for name, config in SMALL.items():
            with (
                configs.saved(config) as ours,
                configs.saved(config | padding.padded_sizes(config, TP)) as padded,
            ):
                for folder in (ours, padded):
                    sim.run(write, 1, folder)
                layouts = {"zero-padded": (padded, 1, stock.OFF), "tppad": (ours, 1, stock.ON)}
                layouts["tppad, DCP"] = (ours, TP, stock.ON)
                for context in contexts * repeats:
                    for layout, (folder, dcp, env) in layouts.items():
                        step(f"{name}, {context} tokens, {layout}")
                        results[name, context, layout] += sim.run(run, 1, folder, dcp, context, env=env)
    figures = list(next(iter(results.values()))[0])
    rows = [
        (*key, *(f"{median(each[figure] for each in runs):.3g}" for figure in figures))
        for key, runs in results.items()
    ]
    common.print_table(("Model", "Context", "Layout", *figures), rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("what", choices=("capacity", "timing"))
    parser.add_argument("--contexts", type=int, nargs="+", default=[48, 480], help="multiples of 48 tokens")
    parser.add_argument("--repeats", type=int, choices=range(1, 100), default=3, metavar="N")
    args = parser.parse_args()
    if args.what == "capacity":
        capacity()
    else:
        timing(args.contexts, args.repeats)


if __name__ == "__main__":
    main()
