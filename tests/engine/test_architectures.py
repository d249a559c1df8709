"""The sweep over vLLM's registry, on one architecture. It must also be able to find a wrong one."""

import pytest

from tests.cli.shift import shift_columns
from tests.sweeps import architectures
from tests.sweeps.architectures import Sweep

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def one_size(monkeypatch):
    monkeypatch.setattr(architectures, "SIZES_BY_HEADS", {(8, 4): (3,)})


def test_a_classifier_is_exact(launcher):
    row = Sweep(launcher, ["cpu"], []).run("BertForSequenceClassification", "bert")
    assert row["verdict"] == "exact"


def test_a_rank_with_the_wrong_columns_is_found(launcher, monkeypatch):
    answer = architectures.answer

    def shifted(folder, tp):
        shift_columns()
        return answer(folder, tp)

    monkeypatch.setattr(architectures, "answer", shifted)
    assert Sweep(launcher, ["cpu"], []).run("Qwen3ForCausalLM", "qwen3")["verdict"] == "wrong"
