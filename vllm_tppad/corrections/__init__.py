"""Where stock vLLM starts on several GPUs and then computes wrongly or crashes, whatever the layout.

Each correction decides as its layer is built whether the layer needs it, and says so with `note`.
Other layers run none of this code.
"""

import importlib

from vllm_tppad.patches.seams import Seams, logger

_MODULES = ("deepseek_v41", "gemma3n", "kimi_k3", "marlin", "sparse_mla")

noted: list[str] = []  # what the plugin has changed in this process, apart from laying a model out


def note(change: str) -> None:
    """For the log, `plan`, `check`, `verify` and the compile cache's key."""
    if change not in noted:
        noted.append(change)
        logger().info("vllm-tppad: %s", change)


def seams() -> Seams:
    return Seams(seam for name in _MODULES for seam in importlib.import_module(f"{__name__}.{name}").seams)
