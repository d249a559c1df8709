"""Carry a layout on the model's config, to every process that builds the model."""

import pickle
from typing import Any

import vllm_tppad
from vllm_tppad import layout as layouts
from vllm_tppad import patches
from vllm_tppad.errors import Refused
from vllm_tppad.layout import Layout

KEY = "tppad"


class Stamp(dict[str, Any]):
    """JSON to vLLM, which prints and hashes the config.

    Unpickling calls into this package, so a worker without it fails instead of building another model.
    """

    def __init__(self, layout: Layout) -> None:
        uneven = [axis.name for axis in layout.uneven()]
        super().__init__(version=layouts.VERSION, tp=layout.tp, uneven=uneven)
        self.layout = layout

    def __deepcopy__(self, memo: dict[int, Any]) -> "Stamp":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return receive, (self["version"], pickle.dumps(self.layout))


def receive(version: int, layout: bytes) -> Stamp:
    """Every layout version must keep this name and signature, to tell the others off."""
    if not vllm_tppad.enabled():
        raise Refused(f"This model needs vllm-tppad, which {vllm_tppad.SWITCH} turns off on this worker.")
    if version != layouts.VERSION:
        raise Refused(
            f"This worker's vllm-tppad has layout version {layouts.VERSION} and the server's has {version}. "
            "Install the same release on every node."
        )
    patches.activate()
    return Stamp(pickle.loads(layout))


def layout_of(model_config: Any) -> Layout | None:
    """The model's layout, or None if stock vLLM runs it."""
    stamp = vars(model_config.hf_config).get(KEY) if model_config else None
    return stamp.layout if isinstance(stamp, Stamp) else None


def layouts_of(vllm_config: Any) -> list[tuple[Any, Layout]]:
    """The `ModelConfig` and the layout of an engine's target and of its draft, where they have one."""
    draft = vllm_config.speculative_config and vllm_config.speculative_config.draft_model_config
    return [(config, layout) for config in (vllm_config.model_config, draft) if (layout := layout_of(config))]
