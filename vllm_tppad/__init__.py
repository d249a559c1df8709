"""Serve a model with vLLM on any number of GPUs. These are the entry points that vLLM calls."""

import os

SWITCH = "VLLM_TPPAD"
PLATFORM = "VLLM_TPPAD_PLATFORM"


def enabled() -> bool:
    """Whether `VLLM_TPPAD` leaves the plugin on."""
    value = os.environ.get(SWITCH, "").strip().lower()
    if value not in ("", "1", "true", "yes", "on", "0", "false", "no", "off"):
        raise ValueError(f"{SWITCH}={value!r} is neither on (1) nor off (0).")
    return value not in ("0", "false", "no", "off")


def register() -> None:
    """Called by vLLM in each of its processes."""
    from vllm import envs

    for name in (SWITCH, PLATFORM):  # or vLLM reports them as unknown
        envs.environment_variables.setdefault(name, lambda name=name: os.environ.get(name))
    if enabled():
        from vllm_tppad import patches

        patches.register()


def platform() -> str | None:
    """The no-GPU platform that `VLLM_TPPAD_PLATFORM` asks for, if any."""
    if not (name := os.environ.get(PLATFORM, "").strip()):
        return None
    from vllm_tppad import nogpu

    return nogpu.platform_class(name)
