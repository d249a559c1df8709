"""The releases of vLLM that the patches were tested with."""

from vllm_tppad import envs
from vllm_tppad.errors import Refused

TESTED = ("0.36.0",)


def installed() -> str:
    from vllm import __version__

    return str(__version__)


def is_tested(version: str) -> bool:
    """A local suffix, such as `+cu129`, names another build of the same source."""
    return version.partition("+")[0] in TESTED


def may_patch() -> bool:
    return is_tested(installed()) or envs.untested_vllm_allowed()


def refusal(need: str) -> Refused:
    """The error for a model that needs the plugin, for this reason, on an untested vLLM."""
    return Refused(
        f"vllm-tppad was not tested with vLLM {installed()}, and this model needs it for {need}. "
        f"Upgrade vllm-tppad, or use vLLM {' or '.join(TESTED)}. To try anyway, set {envs.ALLOW_UNTESTED}=1 "
        "and check the outputs with `vllm-tppad verify MODEL -tp N`."
    )
