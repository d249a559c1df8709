"""Steer vLLM to the kernels that run here.

Where a GPU's first choice has no stand-in, vLLM's own order of preference gives the next.
"""

from collections.abc import Callable
from typing import Any

from vllm_tppad.patching import Patches

LAYERS = "vllm.model_executor.layers"
# Beginnings of class names.
_LINEAR_KERNELS = ("Marlin", "CutlassFp8", "CutlassInt8", "Triton", "Emulation")
_EXPERT_KERNELS = ("MarlinExperts", "TritonExperts", "TritonWNA16Experts")

patches = Patches()


def install() -> None:
    from vllm.model_executor.layers.mamba.gdn import qwen_gdn_linear_attn as delta_net
    from vllm.v1.sample.ops import topk_topp_triton

    patches.install()
    topk_topp_triton.is_supported = lambda size: False  # its programs wait for each other
    # In bfloat16 the delta net has two compiled kernels, and Triton's for other GPUs.
    delta_net.gdn_prefill_conv_supported = lambda *args, **kwargs: False
    delta_net.fused_mtp_decode_impl = lambda: delta_net.fused_gdn_decode_post_conv_mtp_triton


@patches.wrap("vllm.model_executor.kernels.linear:_resolve_backend_kernels", "kernels")
def linear_kernels(original: Callable[..., list[type]], *args: Any, **kwargs: Any) -> list[type]:
    return [kernel for kernel in original(*args, **kwargs) if kernel.__name__.startswith(_LINEAR_KERNELS)]


@patches.wrap(f"{LAYERS}.fused_moe.modular_kernel:FusedMoEExperts.is_supported_config", "cls")
def expert_kernels(original: Callable[..., Any], cls: type, *args: Any, **kwargs: Any) -> Any:
    if not any(base.__name__ in _EXPERT_KERNELS for base in cls.__mro__):
        return False, "the simulated GPU has no stand-in for it"
    return original(cls, *args, **kwargs)


@patches.wrap(f"{LAYERS}.fused_moe.router.gate_linear:GateLinear.__init__")
def router_kernels(original: Callable[..., None], self: Any, *args: Any, **kwargs: Any) -> None:
    """The router is whole on every rank, and has a torch path."""
    original(self, *args, **kwargs)
    for name in vars(self):
        if name.startswith("allow_"):
            setattr(self, name, False)
