"""The seams that every process gets. To keep registering quick, they import the rest when called."""

from collections.abc import Callable
from typing import Any

from vllm_tppad.patches.seams import Seams

seams = Seams()


@seams.wrap("vllm.config.model:ModelConfig.verify_with_parallel_config", "parallel_config")
def verify_model(original: Callable[..., None], self: Any, parallel_config: Any) -> None:
    from vllm_tppad.patches import config

    config.decide(self, parallel_config)
    original(self, parallel_config)


@seams.wrap("vllm.config.vllm:VllmConfig.__post_init__")
def verify_engine(original: Callable[..., None], self: Any) -> None:
    from vllm_tppad.patches import config

    with config.deciding_for(self):
        original(self)
    config.check_engine(self)


@seams.wrap("vllm.config.vllm:VllmConfig.compile_factors")
def key_compiled_graphs(original: Callable[..., Any], self: Any, *args: Any, **kwargs: Any) -> dict[str, Any]:
    """A graph that was compiled for other shapes, or without a correction, must not be found again."""
    from vllm_tppad import corrections
    from vllm_tppad.patches.stamp import layouts_of

    factors = original(self, *args, **kwargs)
    ours = [layout.checksum() for _, layout in layouts_of(self)] + sorted(corrections.noted)
    return factors | {"tppad": ours} if ours else factors
