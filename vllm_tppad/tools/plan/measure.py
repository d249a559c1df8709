"""Survey the splits that are worth comparing, by building them. This runs in a process of its own."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from vllm.config import ModelConfig
from vllm.config.engram import model_has_engram_layers
from vllm.logger import configure_logging_if_needed
from vllm.model_executor.model_loader.utils import get_model_architecture

from vllm_tppad.gpus import Gpu
from vllm_tppad.layout import families
from vllm_tppad.layout.model import ModelSizes
from vllm_tppad.nogpu.dry import shortcuts
from vllm_tppad.patches.config.sizes import describe
from vllm_tppad.patches.expert_parallel import backend
from vllm_tppad.tools import serve_flags
from vllm_tppad.tools.errors import Failure
from vllm_tppad.tools.machine import MOST_GPUS
from vllm_tppad.tools.plan import dry_builds, on_disk
from vllm_tppad.tools.plan.capacity import Capacity
from vllm_tppad.tools.plan.splits import Split, candidates, with_deepep
from vllm_tppad.tools.plan.survey import Built, Survey

# Arguments that plan chooses or computes itself.
_OURS = (*Split(2, 2, 2, ep=True, dcp=2).options(per_node=1), "num_gpu_blocks_override")


class _Builds:
    """Those of one set of flags, each made once."""

    def __init__(self, flags: list[str], gpu: Gpu, length: int, tables_on_disk: bool = False) -> None:
        self.arguments = serve_flags.parse([*flags, *on_disk.FLAGS] if tables_on_disk else flags)
        self.gpu, self.length, self.tables_on_disk = gpu, length, tables_on_disk
        self.built: dict[Split, Built] = {}
        self.refused: dict[Split, str] = {}

    def make(self, splits: Iterable[Split]) -> None:
        new = [split for split in dict.fromkeys(splits) if split not in self.built | self.refused]
        built, refused = dry_builds.of_splits(self.arguments, new, self.gpu)
        self.refused |= refused
        for split, each in built.items():
            self.built[split] = on_disk.with_fixed_cache(each, self.gpu) if self.tables_on_disk else each

    def rows(self, splits: Iterable[Split]) -> list[Capacity]:
        return [Capacity(self.built[split], self.gpu, self.length) for split in splits if split in self.built]


def survey(flags: list[str], gpu: Gpu, gpus: int) -> Survey:
    config = _prepare(flags)
    model = replace(describe(config), layers=config.get_total_num_hidden_layers())
    splits = _splits(config, model, serve_flags.names(flags), gpu, gpus)
    builds, has_tables = _Builds(flags, gpu, config.max_model_len), _has_tables(config)
    if has_tables and gpu.unified_memory and on_disk.FLAGS[0] not in serve_flags.names(flags):
        builds.make(splits[:1])
        if any(row.fullest.host and not row.fits for row in builds.rows(splits)):
            builds = _Builds(flags, gpu, config.max_model_len, tables_on_disk=True)
    _build_within_reach(builds, splits)
    rows = builds.rows(splits)
    return Survey(
        model=model,
        length=config.max_model_len,
        auto_length=config.original_max_model_len == -1,
        built=tuple(row.built for row in rows),
        refused=tuple((split, builds.refused[split]) for split in splits if split in builds.refused),
        larger=_on_more_gpus(builds, rows, gpus, config.get_num_experts()),
        has_tables=has_tables and any(row.fullest.host for row in rows),
    )


def builds(flags: list[str], gpu: Gpu, splits: Sequence[Split]) -> tuple[Built, ...]:
    """Just these splits, all of which must start."""
    _prepare(flags)
    built, refused = dry_builds.of_splits(serve_flags.parse(flags), splits, gpu)
    if refused:
        raise Failure(" ".join(f"{split}: {error}" for split, error in refused.items()))
    return tuple(built[split] for split in splits)


def _prepare(flags: list[str]) -> ModelConfig:
    """Does once what each fork would."""
    shortcuts.take()
    given = serve_flags.load(serve_flags.parse(flags))
    for name in _OURS:
        if getattr(given, name) != getattr(type(given), name):
            raise Failure(f"plan chooses {serve_flags.flag_of(name)} itself. To try your own, use check.")
    configure_logging_if_needed(given.create_logging_config())
    config = given.create_model_config()
    get_model_architecture(config)  # imports the model's code
    return config


def _splits(config: ModelConfig, model: ModelSizes, given: set[str], gpu: Gpu, gpus: int) -> list[Split]:
    """Without those that would choose a backend which the user has chosen."""
    splits = candidates(model, config.get_num_experts(), gpus, gpu.per_node, config.use_mla)
    if gpu.multicast and not ("--all2all-backend" in given or backend.requested()):
        splits += with_deepep(splits, gpu.per_node)
    if "--distributed-executor-backend" in given:
        splits = [split for split in splits if not split.ray]
    return splits


def _has_tables(config: ModelConfig) -> bool:
    return model_has_engram_layers(config) and config.hf_config.model_type.startswith(families.TABLES_ON_DISK)


def _build_within_reach(builds: _Builds, splits: list[Split]) -> None:
    """Pipelines, DCP and replicas are built only if they might fit. Replicas are copies of one build."""
    replicas = [split for split in splits if split.dp > 1 and not split.ep]
    builds.make(split for split in splits if split.pp == split.dcp == 1 and split not in replicas)
    first = builds.rows(splits)
    later = [split for split in splits if split.pp * split.dcp > 1] + [Split(each.tp) for each in replicas]
    builds.make(split for split in later if not first or any(row.within_reach(split.gpus) for row in first))
    for split in replicas:
        for one in builds.rows([Split(split.tp)]):
            if one.fits:
                builds.built[split] = replace(one.built, split=split)


def _on_more_gpus(builds: _Builds, rows: list[Capacity], gpus: int, experts: int) -> Built | None:
    """If none of the rows fits, a TP that does."""
    if not rows or any(row.fits for row in rows):
        return None
    counts = min(row.more_gpus(builds.gpu.per_node) for row in rows)
    # Narrow experts are padded, so the second try keeps them whole.
    tries = [Split(tp, ep=tp > counts[0] and tp <= experts) for tp in counts if gpus < tp <= MOST_GPUS]
    builds.make(tries)
    return next((row.built for row in builds.rows(tries) if row.fits), None)
