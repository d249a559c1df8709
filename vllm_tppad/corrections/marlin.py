"""INT4 and INT8 experts on Marlin, where a rank is one quantisation group wide."""

from collections.abc import Callable
from typing import Any

from vllm_tppad.corrections import note
from vllm_tppad.patches.seams import Seams

MOE = "vllm.model_executor.layers.fused_moe"

seams = Seams()


@seams.wrap(f"{MOE}.oracle.int_wna16:marlin_moe_permute_scales", "s", "size_k", "size_n", "group_size")
def order_scales(original: Callable[..., Any], s: Any, size_k: int, size_n: int, group_size: int) -> Any:
    """Marlin reads scales in one order if a matrix has a single group, and in another if it has more.

    vLLM tells which by the rank's width, even for gate and up, whose groups run along the hidden size.
    """
    groups = s.size(1)
    return original(s, groups * group_size if group_size > 0 else size_k, size_n, group_size)


@seams.wrap(f"{MOE}.routed_experts:RoutedExperts.__init__")
def inspect_layer(original: Callable[..., None], self: Any, *args: Any, **kwargs: Any) -> None:
    original(self, *args, **kwargs)
    method, width = self.quant_method, self.moe_config.intermediate_size_per_partition
    backend = getattr(method, "wna16_moe_backend", None) or getattr(method, "wna16_backend", None)
    if backend is None or "MARLIN" not in backend.name:
        return
    holders = method, getattr(method, "quant_config", None)  # each format keeps it in one of the two
    group = next(filter(None, (getattr(holder, "group_size", None) for holder in holders)), None)
    if width == group < self.moe_config.hidden_dim:
        seams.install()  # raises if vLLM has moved the function
        note(f"Experts of {width} columns a rank get their scales in the order that Marlin reads.")
