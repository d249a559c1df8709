"""What the plugin has changed in this process, apart from laying a model out.

Stock vLLM starts on several GPUs in some cases that it then computes wrongly, or crashes in. A patch for one
of those decides as a layer is built whether the layer needs it, and says so with `note`.
"""

from vllm_tppad.patching import logger

noted: list[str] = []


def note(change: str) -> None:
    """For the log, `plan`, `check`, `verify` and the compile cache's key."""
    if change not in noted:
        noted.append(change)
        logger.info("vllm-tppad: %s", change)
