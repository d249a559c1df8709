"""Project Kimi-K3's latent experts back up, with ranks that take unequal shares of the channels."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
from vllm.distributed import tensor_model_parallel_all_reduce

if TYPE_CHECKING:
    from vllm.models.kimi_k3.nvidia.latent_moe_runner import LatentMoERunner


def project_own_channels(
    channels: slice,
    original: object,
    self: LatentMoERunner,
    routed: torch.Tensor,
    shared: torch.Tensor,
    trunc_size: int | None,
) -> torch.Tensor:
    """Each rank adds its channels to its term of the shared experts' sum."""
    transform = self.routed_output_transform
    assert transform is not None
    if transform.norm is None:
        latent = tensor_model_parallel_all_reduce(routed)
    else:
        latent = self.allreduce_norm_latent_out(routed, transform.norm)
    shared[:, channels].addmm_(latent, transform.up_proj.weight[channels].T)
    return self._maybe_reduce_final_output(shared, trunc_size, output_is_reduced=False)
