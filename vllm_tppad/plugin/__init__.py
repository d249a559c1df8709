"""Which patches there are, and when each is installed."""

from vllm_tppad.patches.expert_parallel import backend
from vllm_tppad.patching import versions
from vllm_tppad.plugin import features, hooks


def register() -> None:
    """The patches for uneven layouts follow only once a model turns out to need one."""
    backend.declare_variable()
    if versions.may_patch():
        hooks.patches.install_on_import()
        for feature in features.with_any_layout():
            feature.patches.install_on_import()
    else:
        from vllm_tppad.plugin import untested

        untested.patches.install_on_import()
