"""Linears that compute a few more rows than their model reads. Importing this file imports vLLM's."""

import torch
from vllm.model_executor.layers.linear import MergedColumnParallelLinear, ReplicatedLinear


class WholeBlocksLinear(ReplicatedLinear):
    """Holds each block of scales that has one of the rank's rows. `own_rows` says where those are."""

    own_rows: torch.Tensor

    def forward(self, x: torch.Tensor) -> tuple[torch.Tensor, None]:
        return super().forward(x)[0].index_select(-1, self.own_rows), None


class AlignedLinear(MergedColumnParallelLinear):
    """Ends in `padding_size` rows of zeros, so that each token's output starts at an aligned address."""

    def forward(self, input_: torch.Tensor) -> tuple[torch.Tensor, None]:
        return super().forward(input_)[0][..., : -self.padding_size], None
