"""Skip work that a build does only for the sake of running, which is half of a dry build's time."""

import sys
from unittest import mock

_NEEDLESS = (
    "torch.nn.Linear.reset_parameters",  # of the Transformers backend's meta tensors
    "vllm.model_executor.model_loader.utils.record_metadata_for_reloading",
)


def take() -> None:
    """For the rest of this process, which must build on the dry GPU and end soon."""
    mock.patch("vllm.model_executor.models.registry._run_in_subprocess", lambda inspect: inspect()).start()
    for target in _NEEDLESS:
        mock.patch(target, lambda _: None).start()
    mock.patch("vllm.model_executor.custom_op.CustomOp.maybe_compile", lambda _, fn, **__: fn).start()
    sys.modules.setdefault("vllm.tilelang_utils", mock.MagicMock())  # it parses its kernels on import
