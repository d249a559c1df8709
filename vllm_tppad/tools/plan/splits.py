"""The ways to split a model over GPUs that are worth comparing."""

from dataclasses import dataclass

from vllm_tppad.layout.layout import Layout
from vllm_tppad.layout.model import ModelSizes

MOST_STAGES = 8  # each is a build of its own


@dataclass(frozen=True)
class Split:
    tp: int
    pp: int = 1
    dp: int = 1
    ep: bool = False

    @property
    def gpus(self) -> int:
        return self.tp * self.pp * self.dp

    def nodes(self, per_node: int) -> int:
        """vLLM wants the same number of GPUs on each."""
        return next(n for n in range(-(-self.gpus // per_node), self.gpus + 1) if self.gpus % n == 0)

    def options(self, per_node: int) -> dict[str, int]:
        """The engine's arguments, where they differ from its defaults."""
        sizes = {
            "tensor_parallel_size": self.tp,
            "pipeline_parallel_size": self.pp,
            "data_parallel_size": self.dp,
            "nnodes": self.nodes(per_node),
        }
        return {name: n for name, n in sizes.items() if n > 1} | (
            {"enable_expert_parallel": True} if self.ep else {}
        )

    def __str__(self) -> str:
        sizes = [f"{name} {n}" for name, n in (("TP", self.tp), ("PP", self.pp), ("DP", self.dp)) if n > 1]
        name = " x ".join(sizes or ["TP 1"])
        return f"{name} + EP" if self.ep else name


def candidates(model: ModelSizes, experts: int, gpus: int, per_node: int) -> list[Split]:
    """TP over all the GPUs, stock's largest TP, a pipeline of stock's TP, and expert parallelism."""
    stock = [tp for tp in range(1, gpus + 1) if not Layout(model, tp).uneven()]
    stages = [tp for tp in stock if gpus % tp == 0 and 1 < gpus // tp <= min(model.layers, MOST_STAGES)]
    chosen = [tp for tp in stages if tp <= per_node][-1:] or stages[:1]  # a stage keeps to a node if it can
    splits = [Split(gpus), Split(stock[-1]), *(Split(tp, pp=gpus // tp) for tp in chosen)]
    if 1 < gpus <= experts:
        splits += [Split(gpus, ep=True), Split(1, dp=gpus, ep=True)]
    return list(dict.fromkeys(splits))
