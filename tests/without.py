"""Take a fix out, to show that its test can fail. Call these in a rank, before vLLM loads the plugin."""

import importlib


def without(name):
    """A function that removes the wrapper `module.function` of `vllm_tppad` from its module's seams."""

    def remove():
        module, _, function = f"vllm_tppad.{name}".rpartition(".")
        seams = importlib.import_module(module).seams
        kept = [seam for seam in seams if seam.wrapper.__name__ != function]
        assert len(kept) < len(seams), name
        seams[:] = kept

    return remove
