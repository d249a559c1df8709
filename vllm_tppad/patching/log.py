"""The plugin logs through vLLM's handlers, so `VLLM_LOGGING_LEVEL` applies to it."""

import logging

logger = logging.getLogger("vllm.tppad")
