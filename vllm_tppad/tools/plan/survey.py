"""What the dry builds found. None of it depends on how much memory the GPU has."""

from dataclasses import dataclass

from vllm_tppad.layout.model import ModelSizes
from vllm_tppad.tools.plan.splits import Split


@dataclass(frozen=True)
class Stage:
    """The fullest rank of a pipeline stage, in bytes."""

    weights: int
    host: int
    block: int  # of the KV cache
    dense: int  # weights that every decode step reads, at each layer's widest rank
    experts: int  # the same, for routed experts if a step chose them all


@dataclass(frozen=True)
class CacheGroup:
    """Layers that share a block table. A request takes from `least` to `most` blocks as it grows."""

    block_size: int
    least: int
    most: int
    block_bytes: int  # through all stages, at each layer's widest rank
    window: int | None  # the tokens that a layer attends to, if not all

    def blocks(self, length: int) -> int:
        return min(self.most, self.least + (length - 1) // self.block_size)

    def bytes_read(self, length: int) -> int:
        """By one decode step. A recurrent state is one block."""
        tokens = 1 if self.least == self.most else min(length, self.window or length)
        return self.block_bytes * -(-tokens // self.block_size)


@dataclass(frozen=True)
class Built:
    split: Split
    plugin: bool  # whether it is laid out by the plugin, or else by stock vLLM
    stages: tuple[Stage, ...]
    groups: tuple[CacheGroup, ...]
    utilization: float  # vLLM's share of the GPU's memory
    kv_bytes: int | None  # if the flags fix it
    kept_whole: tuple[str, ...] = ()  # what is not split, and what that costs


@dataclass(frozen=True)
class Survey:
    model: ModelSizes
    length: int  # --max-model-len, or else the config's
    auto_length: bool  # whether vLLM is told to shorten it until it fits
    token_bytes: int  # of one hidden state
    experts: int
    top_k: int
    built: tuple[Built, ...] = ()
    refused: tuple[tuple[Split, str], ...] = ()  # with the error that `vllm serve` would give
    larger: Built | None = None  # if nothing fits: a TP over more GPUs that does
