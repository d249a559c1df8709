"""A survey's builds, each made once."""

from collections.abc import Iterable
from dataclasses import replace

from vllm_tppad.gpus import Gpu
from vllm_tppad.tools.plan import on_disk
from vllm_tppad.tools.plan.building import dry_builds
from vllm_tppad.tools.plan.capacity import Capacity
from vllm_tppad.tools.plan.splits import Split
from vllm_tppad.tools.plan.survey import Built


class Builds:
    """Those of one set of flags. `arguments` are from `serve_flags.parse`."""

    def __init__(self, arguments: bytes, gpu: Gpu, length: int, tables_on_disk: bool = False) -> None:
        self.arguments = arguments
        self.gpu, self.length, self.tables_on_disk = gpu, length, tables_on_disk
        self.built: dict[Split, Built] = {}
        self.refused: dict[Split, str] = {}

    def make(self, splits: Iterable[Split]) -> None:
        new = [key for key in dict.fromkeys(map(as_built, splits)) if key not in self.built | self.refused]
        built, refused = dry_builds.of_splits(self.arguments, new, self.gpu)
        self.refused |= refused
        for split, each in built.items():
            self.built[split] = on_disk.with_fixed_cache(each, self.gpu) if self.tables_on_disk else each

    def rows(self, splits: Iterable[Split]) -> list[Capacity]:
        """Of those that were built. Replicas are of interest only if they fit."""
        found = (replace(one, split=split) for split in splits if (one := self.built.get(as_built(split))))
        rows = (Capacity(each, self.gpu, self.length) for each in found)
        return [row for row in rows if not row.built.split.is_replicas or row.fits]

    def errors(self, splits: Iterable[Split]) -> list[tuple[Split, str]]:
        errors = ((split, self.refused.get(as_built(split))) for split in splits if not split.is_replicas)
        return [(split, error) for split, error in errors if error]


def as_built(split: Split) -> Split:
    """Replicas are copies of one build, and where the ranks are placed changes none."""
    return replace(split, dp=1 if split.is_replicas else split.dp, ray=False, devices=())
