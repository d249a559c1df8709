"""Before any weight loads, make sure that every rank has this plugin, on, with the same layout.

With `--nnodes` each node reads the config for itself, so nothing else would notice.
"""

import itertools
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import vllm_tppad
from vllm_tppad import layout
from vllm_tppad.errors import Refused
from vllm_tppad.patches.seams import Seams
from vllm_tppad.patches.stamp import layouts_of

seams = Seams()
PATIENCE = timedelta(seconds=60)  # the ranks have just met to form their groups
_engines = itertools.count()  # one world may start several


@seams.wrap("vllm.v1.worker.worker_base:WorkerWrapperBase.init_device")
def compare_versions(original: Callable[..., None], self: Any) -> None:
    from torch import distributed

    original(self)
    elastic = self.vllm_config.parallel_config.enable_elastic_ep  # its ranks start at different times
    if not layouts_of(self.vllm_config) or elastic or distributed.get_backend() == "fake":
        return
    store, key = distributed.distributed_c10d._get_default_store(), f"tppad/{next(_engines)}"
    checksums = ", ".join(each.checksum() for _, each in layouts_of(self.vllm_config))
    own = f"version {layout.VERSION} ({checksums})"
    store.set(f"{key}/{distributed.get_rank()}", own)
    for rank in range(distributed.get_world_size()):
        try:
            store.wait([f"{key}/{rank}"], PATIENCE)
        except distributed.DistStoreError as error:
            raise Refused(
                f"This model needs vllm-tppad on every node, and rank {rank} does not answer for it. "
                f"Install it there, and check {vllm_tppad.SWITCH} and VLLM_PLUGINS."
            ) from error
        if (theirs := store.get(f"{key}/{rank}").decode()) != own:
            raise Refused(
                f"Rank {rank}'s vllm-tppad has layout {theirs}, and this one {own}. "
                "Give every node the same release, model, options and kind of GPU."
            )
