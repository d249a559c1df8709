"""The two collectives of data-parallel experts that vLLM's CPU communicator lacks, over gloo."""

import torch
from torch import distributed
from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator


def all_gatherv(self, tensors, dim=0, sizes=None):
    if isinstance(tensors, list):
        return [all_gatherv(self, tensor, dim) for tensor in tensors]
    pieces = [None] * self.world_size
    distributed.all_gather_object(pieces, tensors.clone(), self.device_group)
    return torch.cat(pieces, dim)


def reduce_scatterv(self, tensor, dim=-1, sizes=None):
    total = self.all_reduce(tensor.clone())
    return (total.split(sizes, dim) if sizes else total.chunk(self.world_size, dim))[self.rank_in_group]


def install():
    CpuCommunicator.all_gatherv, CpuCommunicator.reduce_scatterv = all_gatherv, reduce_scatterv
