"""Wide expert parallelism on DeepEP and DeepGEMM."""


def register() -> None:
    """Hook each of vLLM's modules as it is imported. A hook does nothing until a model needs it."""
    from vllm_tppad.wide_ep import backend, kernels, limits, spares, stacked, views

    backend.declare_variable()
    for module in (backend, kernels, limits, spares, stacked, views):
        module.seams.install_on_import()
