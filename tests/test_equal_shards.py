"""Each place in vLLM that may assume equal shards has been read, and a new one fails the tests."""

import re

import pytest

from tests.sweeps import equal_shards, verdicts

REVIEWED = equal_shards.REVIEWED.read_text().splitlines()
PATTERNS = [*verdicts.HANDLED, *verdicts.WHOLE, *verdicts.REFUSED, *verdicts.HARMLESS]


@pytest.mark.slow
def test_vllm_has_no_new_one():
    assert sorted(set(equal_shards.scan()) - set(REVIEWED)) == []


def test_each_has_a_verdict_and_each_verdict_a_place():
    deciding = {line: next((each for each in PATTERNS if re.match(each, line)), None) for line in REVIEWED}
    assert [line for line, pattern in deciding.items() if pattern is None] == []
    assert set(deciding.values()) == set(PATTERNS)


@pytest.mark.parametrize(
    ("code", "found"),
    [
        ("x[:, : self.intermediate_size // self.tp_size]", True),
        ("get_tensor_model_parallel_rank() * shard", True),
        ("w.chunk(get_tensor_model_parallel_world_size())", True),
        ("self.ep_rank * self.local_experts", True),
        ("group.all_gather(q, dim=1)", True),
        ("dist.all_to_all_single(a, b)", True),
        ("ParallelLMHead(size, hidden)", True),
        ("group.all_gather(tokens, dim=0)", False),
        ("x // 2", False),
    ],
)
def test_the_search_finds(code, found):
    source = f"class Layer:\n def forward(self):\n  {code}\n def __init__(self):\n  {code}"
    assert equal_shards.hits("models/new.py", source) == ["models/new.py Layer.forward 1"] * found
