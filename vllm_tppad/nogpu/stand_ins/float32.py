"""Let quantized models run in float32, in which a correct split is within 1e-4 of one rank."""

from collections.abc import Callable
from typing import Any

import torch

from vllm_tppad.patching import Patches

DTYPES = [torch.float32, torch.bfloat16, torch.float16]

patches = Patches()


@patches.wrap("vllm.model_executor.model_loader.weight_utils:get_quant_config")
def allow_in_quantization(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    config = original(*args, **kwargs)
    type(config).get_supported_act_dtypes = staticmethod(lambda: DTYPES)
    return config
