"""The two seams that every process gets. To keep registering quick, they import the rest when called."""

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

    original(self)
    config.check_engine(self)
