"""Ray's executor. Its workers are new processes, which get the layout in a pickled config."""

import os
import tempfile
from contextlib import contextmanager
from unittest import mock

import pytest

from tests.checkpoints import tiny
from vllm_tppad.nogpu import engine

# Despite its name, the first keeps a node to the loopback address on Linux too.
LOOPBACK = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}


@contextmanager
def local_cluster(gpus):
    """One node on the loopback address, which asks nothing of any other host."""
    import ray
    from ray._private import node, ray_constants

    with (
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder,
        mock.patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False),  # vLLM has imported Ray already
        # Even with the dashboard and usage statistics off, this server looks for a cloud's metadata service.
        mock.patch.object(node.Node, "start_api_server"),
        mock.patch.dict(os.environ, CUDA_VISIBLE_DEVICES=",".join(map(str, range(gpus)))),
    ):
        ray.init(
            "local",
            num_cpus=0,
            num_gpus=gpus,
            resources={"TPU": 0},  # it would ask that service about those too
            object_store_memory=100 << 20,
            include_dashboard=False,
            _temp_dir=folder,
        )
        try:
            assert ray.util.get_node_ip_address() == "127.0.0.1"
            yield
        finally:
            ray.shutdown()


def describe(worker):
    import ray

    layers = worker.vllm_config.compilation_config.static_forward_context.values()
    return ray.get_runtime_context().get_actor_id(), [layer.num_kv_heads for layer in layers]


@pytest.mark.slow
def test_two_actors_with_three_kv_heads_equal_one_rank(sim, one_rank):
    model = tiny("qwen3", num_attention_heads=6, num_key_value_heads=3, num_hidden_layers=2)

    def session():
        with local_cluster(gpus=2):
            options = {"distributed_executor_backend": "ray", "skip_tokenizer_init": True}
            llm = engine.start(model, tensor_parallel_size=2, **options)
            try:
                return engine.generate(llm), llm.collective_rpc(describe)
            finally:
                llm.llm_engine.engine_core.shutdown()

    ((result, workers),) = sim.run(session, 1, env=LOOPBACK)
    actors, kv_heads = zip(*workers, strict=True)
    assert len(set(actors) - {None}) == 2 and kv_heads == ([2, 1], [1, 2])
    assert engine.difference(one_rank(model), result) < 1e-4
