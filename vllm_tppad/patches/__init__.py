"""Wrappers around vLLM's functions, one file for each seam."""


def register() -> None:
    """Hook vLLM's configuration. Everything else is wrapped only once a model turns out to need it."""
    from vllm_tppad import wide_ep

    wide_ep.register()
