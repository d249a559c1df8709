"""Kimi-K3's experts work in a latent space. In a large step, each rank projects a share of it back up.

vLLM gives each `hidden // tp` channels, so the last `hidden % tp` would lose the routed experts.
"""

from collections.abc import Callable
from typing import Any

from vllm_tppad.corrections import note
from vllm_tppad.layout.spans import deal
from vllm_tppad.patches.seams import Seams, wrap_own

_ALIGNMENT = 8  # a GEMM off multiples of 8 loses its tensor cores

seams = Seams()


@seams.wrap("vllm.models.kimi_k3.nvidia.latent_moe_runner:LatentMoERunner.__init__")
def inspect_layer(original: Callable[..., None], self: Any, *args: Any, **kwargs: Any) -> None:
    from vllm.distributed import get_tensor_model_parallel_rank

    original(self, *args, **kwargs)
    if (transform := self.routed_output_transform) is None:
        return
    hidden, ranks = transform.up_proj.output_size, self.moe_config.tp_size
    if hidden % ranks:
        span = deal(hidden, _ALIGNMENT, ranks)[get_tensor_model_parallel_rank()]
        self.tppad_channels = slice(span.start, span.start + span.size)
        wrap_own(self, "_shard_up_proj_tail", project_own_channels)
        note(f"Kimi-K3's latent experts reach all {hidden} channels, which {ranks} ranks do not divide.")


def project_own_channels(
    original: object, self: Any, routed: Any, shared: Any, trunc_size: int | None
) -> Any:
    """Each rank adds its channels to its term of the shared experts' sum."""
    from vllm.distributed import tensor_model_parallel_all_reduce

    transform, channels = self.routed_output_transform, self.tppad_channels
    if transform.norm is None:
        latent = tensor_model_parallel_all_reduce(routed)
    else:
        latent = self.allreduce_norm_latent_out(routed, transform.norm)
    shared[:, channels].addmm_(latent, transform.up_proj.weight[channels].T)
    return self._maybe_reduce_final_output(shared, trunc_size, output_is_reduced=False)
