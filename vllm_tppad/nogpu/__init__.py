"""Two vLLM platforms for a machine with no GPU: CPU ranks, which compute, and the dry GPU, which builds."""

import os

from vllm_tppad import PLATFORM, gpus

CPU = "cpu"

_CPU_DEFAULTS = {
    "OMP_NUM_THREADS": "1",  # ranks often outnumber cores
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_CPU_CI_ENV": "1",  # no warm-up run, and dynamo without a C++ compiler
}


def environment(name: str) -> dict[str, str]:
    """The variables that a process on this platform needs before it imports Triton."""
    hidden = {"CUDA_VISIBLE_DEVICES": ""}  # with this, vLLM also keeps Triton although no driver is active
    if name.lower() != CPU:
        return {**hidden, PLATFORM: gpus.find(name).name}
    defaults = {key: os.environ.get(key, value) for key, value in _CPU_DEFAULTS.items()}
    return {**defaults, **hidden, PLATFORM: CPU, "TRITON_INTERPRET": "1"}


def platform_class(name: str) -> str:
    """Prepare this process for `cpu` or a GPU's name, and return the class for vLLM to import."""
    try:
        os.environ.update(environment(name))
    except ValueError as error:  # vLLM would log an Exception and carry on with another platform
        raise SystemExit(f"{PLATFORM} takes 'cpu' or a GPU's name. {error}") from None
    if name.lower() == CPU:
        return "vllm_tppad.nogpu.cpu.platform.CpuRanks"
    return "vllm_tppad.nogpu.dry.platform.DryGpu"
