"""The KV cache under pressure, and the shapes that it takes, against one rank."""

import functools

import pytest

from tests.checkpoints import quantized, tiny
from vllm_tppad.nogpu import engine

SHARED = [(7 * i) % 200 + 3 for i in range(140)]
PROMPTS = [SHARED[: 70 + 20 * n] + [n + 3] * n for n in range(4)]
SPARE_RANK = {"num_key_value_heads": 2, "num_hidden_layers": 9}
SPARE_RANK["layer_types"] = ["linear_attention", "linear_attention", "full_attention"]


def inspect(worker):
    """The layout's name, and how many layers share a cache. Also grows the pool as only a GPU does."""
    from vllm.v1.core.kv_cache_config_builder import get_kv_cache_config_builder
    from vllm.v1.worker.extensible_kv_cache import ExtensibleKVCache, pad_kv_cache_segments

    runner, config = worker.model_runner, worker.vllm_config
    layout, builder = config.cache_config.get_resolved_kv_cache_layout(), get_kv_cache_config_builder(config)
    groups = builder.get_kv_cache_groups(config, runner.get_kv_cache_layer_configs())
    for_profiling = builder.get_kv_cache_config_from_groups(config, groups, 8)
    for pool in (for_profiling, runner.kv_cache_config):
        tensors = pad_kv_cache_segments(pool, layout, 1 << 21).kv_cache_tensors
        growing = ExtensibleKVCache.__new__(ExtensibleKVCache)
        growing.size, growing.capacity_blocks = tensors[0].size, pool.num_blocks
        _, strides = growing._segments(tensors, layout)
        assert sum(strides) <= runner.kv_cache_config.pipeline_stages[0].bytes_per_block
    layers = config.compilation_config.static_forward_context.values()
    return layout.name, sum(bool(getattr(layer, "kv_sharing_target_layer_name", None)) for layer in layers)


@pytest.fixture(scope="module")
def crowded(cpu):
    """Chunked prefill of more tokens than the cache holds, so that blocks pass between kinds of layers."""

    def twice(model, tp):
        from vllm import SamplingParams

        llm = engine.start(
            model,
            tensor_parallel_size=tp,
            skip_tokenizer_init=True,
            max_num_batched_tokens=48,
            enable_prefix_caching=True,
            num_gpu_blocks_override=20,
        )
        results = [engine.generate(llm, PROMPTS, 3, prompt_logprobs=False) for _ in range(2)]
        (again,) = llm.generate(
            {"prompt_token_ids": PROMPTS[-1]}, SamplingParams(max_tokens=1), use_tqdm=False
        )
        assert again.num_cached_tokens > 0
        return results, llm.collective_rpc(inspect)

    @functools.cache
    def whole(model):
        return cpu.run(twice, 1, model, 1)[0][0]

    def check(model, env=None):
        results, ranks = cpu.run(twice, 1, model, 3, env=env)[0]
        assert max(map(engine.difference, whole(model), results)) < 1e-4
        return ranks

    return check


@pytest.mark.parametrize("family", ["llama", "gemma3"])
def test_a_batch_with_chunked_prefill_and_prefix_caching(crowded, family):
    assert crowded(tiny(family)) == [("LBHNC", 0)] * 3


@pytest.mark.slow_after_first
@pytest.mark.parametrize("asked", [None, "LBHNC"])
@pytest.mark.parametrize(("sizes", "shared"), [({}, 0), (SPARE_RANK, 2)], ids=["rotating", "idle"])
@pytest.mark.exhaustive_after(3)
def test_a_hybrid_packs_its_blocks_unless_told_otherwise(crowded, sizes, shared, asked):
    layouts, counts = zip(
        *crowded(tiny("qwen3_5", **sizes), asked and {"VLLM_KV_CACHE_LAYOUT": asked}), strict=True
    )
    assert set(layouts) == {asked or "BLHNC"}
    assert sum(counts) == shared


@pytest.mark.slow_after_first
@pytest.mark.parametrize("family", ["qwen3", "gemma3"])
def test_spare_ranks_are_idle_in_turn(exact, family):
    """Two KV heads on three ranks. Repeating one would give twice one rank's cache."""
    whole, split = exact(tiny(family, num_hidden_layers=12, num_key_value_heads=2), 3, max_tokens=3)
    assert split.kv_tokens > 2.3 * whole.kv_tokens


@pytest.mark.slow_after_first
@pytest.mark.parametrize("family", ["nemotron_h", "granitemoehybrid"])
def test_mamba_hybrids_share_caches_too(exact, family):
    exact(tiny(family, num_key_value_heads=2), 3, max_tokens=3)


@pytest.mark.slow
@pytest.mark.parametrize("block", [(1, 32), (1, None)], ids=["groups", "channels"])
def test_an_idle_rank_adds_nothing_in_an_integer_format(exact, block):
    """With one scale a channel, weights of zero bits stand for a negative number."""
    exact(quantized(tiny("qwen3_5", num_key_value_heads=2), "ct_w8a16", block), 3, max_tokens=3)


@pytest.mark.slow
def test_a_hybrid_with_pipeline_parallelism(exact):
    exact(
        tiny("qwen3_5", **SPARE_RANK | {"num_hidden_layers": 12}), 3, pipeline_parallel_size=2, max_tokens=3
    )
