import pytest

from vllm_tppad.nogpu import engine

SPLITTING = (
    "pipeline_parallel_size",
    "data_parallel_size",
    "enable_expert_parallel",
    "distributed_executor_backend",
)


@pytest.fixture(scope="session")
def one_rank(cpu):
    """A model's result on one rank, with the plugin off."""
    results = {}

    def run(model, **options):
        options = {name: value for name, value in options.items() if name not in SPLITTING}
        if (key := repr((model, options))) not in results:
            results[key] = engine.run(cpu, model, 1, env={"VLLM_TPPAD": "0"}, **options)
        return results[key]

    return run


@pytest.fixture
def exact(cpu, one_rank):
    """Asserts that `tp` ranks give one rank's tokens and log-probabilities, and returns both results."""

    def check(model, tp, **options):
        whole, split = one_rank(model, **options), engine.run(cpu, model, tp, **options)
        assert engine.difference(whole, split) < 1e-4
        return whole, split

    return check
