"""The installed vLLM, as the source to compare with."""

from importlib import metadata, util
from pathlib import Path

from vllm_tppad.patching import versions
from vllm_tppad.tools.drift.source import Source
from vllm_tppad.tools.errors import Failure


def tested_source() -> Source:
    version, spec = metadata.version("vllm"), util.find_spec("vllm")
    if not versions.is_tested(version) or spec is None or spec.origin is None:
        raise Failure(
            f"The installed vLLM {version} is not one that was tested, so it cannot be compared with. "
            f"Pass --against with a wheel or a tree of vLLM {' or '.join(versions.TESTED)}."
        )
    return Source(Path(spec.origin).parent)
