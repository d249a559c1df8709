"""Survey the splits that are worth comparing, by building them. This runs in a process of its own."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from vllm.config import ModelConfig
from vllm.config.engram import model_has_engram_layers
from vllm.logger import configure_logging_if_needed
from vllm.model_executor.model_loader.utils import get_model_architecture

from vllm_tppad import envs
from vllm_tppad.gpus import Gpu
from vllm_tppad.layout import families
from vllm_tppad.layout.model import ModelSizes
from vllm_tppad.layout.shares import Shares, as_text
from vllm_tppad.nogpu.dry import shortcuts
from vllm_tppad.patches.config.sizes import describe
from vllm_tppad.patches.expert_parallel import backend
from vllm_tppad.tools import serve_flags
from vllm_tppad.tools.errors import Failure
from vllm_tppad.tools.machine import MOST_GPUS
from vllm_tppad.tools.plan import dry_builds, on_disk, unequal
from vllm_tppad.tools.plan.capacity import Capacity
from vllm_tppad.tools.plan.splits import MOST_STAGES, Split, attention_heads, candidates, with_deepep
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
        new = [key for key in dict.fromkeys(map(_as_built, splits)) if key not in self.built | self.refused]
        built, refused = dry_builds.of_splits(self.arguments, new, self.gpu)
        self.refused |= refused
        for split, each in built.items():
            self.built[split] = on_disk.with_fixed_cache(each, self.gpu) if self.tables_on_disk else each

    def rows(self, splits: Iterable[Split]) -> list[Capacity]:
        """Of those that were built. Replicas are of interest only if they fit."""
        found = (replace(one, split=split) for split in splits if (one := self.built.get(_as_built(split))))
        rows = (Capacity(each, self.gpu, self.length) for each in found)
        return [row for row in rows if not row.built.split.is_replicas or row.fits]

    def errors(self, splits: Iterable[Split]) -> list[tuple[Split, str]]:
        errors = ((split, self.refused.get(_as_built(split))) for split in splits if not split.is_replicas)
        return [(split, error) for split, error in errors if error]


def _as_built(split: Split) -> Split:
    """Replicas are copies of one build, and where the ranks are placed changes none."""
    return replace(split, dp=1 if split.is_replicas else split.dp, ray=False, devices=())


def survey(flags: list[str], gpu: Gpu, gpus: int, shares: Shares = ()) -> Survey:
    """`shares` are the user's, for the GPUs in their order."""
    config = _prepare(flags)
    model = replace(describe(config), layers=config.get_total_num_hidden_layers())
    splits = _splits(config, model, serve_flags.names(flags), gpu, gpus)
    builds, has_tables = _Builds(flags, gpu, config.max_model_len), _has_tables(config)
    if has_tables and gpu.unified_memory and on_disk.FLAGS[0] not in serve_flags.names(flags):
        builds.make(splits[:1])
        if any(row.fullest.host and not row.fits for row in builds.rows(splits)):
            builds = _Builds(flags, gpu, config.max_model_len, tables_on_disk=True)
    if unequal.memory_differs(gpu):
        splits = _with_partitions(builds, splits, model.layers)
    if shares or unequal.memory_differs(gpu):
        splits[1:1] = _with_shares(builds, splits[0], shares, _has_same_cache(config, model, gpus))
    _build_within_reach(builds, splits)
    rows = builds.rows(splits)
    return Survey(
        model=model,
        length=config.max_model_len,
        auto_length=config.original_max_model_len == -1,
        built=tuple(row.built for row in rows),
        refused=tuple(builds.errors(splits)),
        larger=_on_more_gpus(builds, rows, gpus, config.get_num_experts()),
        has_tables=has_tables and any(row.fullest.host for row in rows),
    )


def builds(flags: list[str], gpu: Gpu, splits: Sequence[Split]) -> tuple[Built, ...]:
    """Just these splits, all of which must start, with any shares that the variable gives."""
    _prepare(flags)
    wanted = {split: replace(split, shares=split.shares or envs.shares()) for split in splits}
    built, refused = dry_builds.of_splits(serve_flags.parse(flags), list(wanted.values()), gpu)
    if refused:
        raise Failure(" ".join(f"{split}: {error}" for split, error in refused.items()))
    return tuple(replace(built[wanted[split]], split=split) for split in splits)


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
    if gpu.is_mixed and gpus > gpu.per_node:  # fewer ranks would be on other GPUs than the first
        splits = [split for split in splits if split.gpus == gpus]
    return [unequal.placed(split, gpu) for split in splits]


def _with_partitions(builds: _Builds, splits: list[Split], layers: int) -> list[Split]:
    """Each pipeline gets the layers that suit its GPUs, found from a build of its TP with all layers."""
    gpus = splits[0].gpus
    longest = [unequal.placed(Split(1, pp=gpus), builds.gpu)] if gpus <= min(layers, MOST_STAGES) else []
    splits = list(dict.fromkeys(splits + longest))
    builds.make(Split(split.tp) if split.pp > 1 else split for split in splits if split.dcp == 1)

    def partitioned(split: Split) -> Split:
        whole = builds.built.get(Split(split.tp)) if split.pp > 1 else None
        if not (whole and whole.footprint):
            return split
        row = Capacity(replace(whole, split=split), builds.gpu, builds.length)
        stages = (range(first, first + split.tp) for first in range(0, split.gpus, split.tp))
        rooms = [row.room_on(split.cards(row.cards, ranks)) for ranks in stages]
        return replace(split, partition=unequal.best_partition(rooms, whole.footprint))

    return list(map(partitioned, splits))


def _with_shares(builds: _Builds, equal: Split, given: Shares, same_cache: bool) -> list[Split]:
    """TP over all the GPUs, with the user's shares or else the best. Those follow from the equal build."""
    builds.make([equal])
    if given:
        shares = as_text(tuple(given[index] for index in equal.devices) or given)
    elif (rows := builds.rows([equal])) and (footprint := rows[0].built.footprint):
        rooms = [rows[0].room_on(card) for card in rows[0].cards.cards]
        shares = unequal.best_shares(rooms, rows[0].taken, footprint.divided, same_cache)
    else:
        return []
    split = replace(equal, shares=shares)
    if builds.gpu.is_mixed and not unequal.leader(builds.gpu.cards):
        builds.refused[_as_built(split)] = unequal.NO_ORDER
    return [split]


def _has_same_cache(config: ModelConfig, model: ModelSizes, tp: int) -> bool:
    """On every rank, whatever its share."""
    return config.use_mla or any(each.kv < each.copies(tp) == tp for each in attention_heads(model))


def _has_tables(config: ModelConfig) -> bool:
    return model_has_engram_layers(config) and config.hf_config.model_type.startswith(families.TABLES_ON_DISK)


def _build_within_reach(builds: _Builds, splits: list[Split]) -> None:
    """Pipelines, DCP and replicas are built only if they might fit."""
    later = [s for s in splits if s.is_replicas or (s.pp * s.dcp > 1 and not s.partition)]
    builds.make(split for split in splits if split not in later)
    first = builds.rows(split for split in splits if split not in later)
    builds.make(s for s in later if not first or any(row.within_reach(_as_built(s).gpus) for row in first))


def _on_more_gpus(builds: _Builds, rows: list[Capacity], gpus: int, experts: int) -> Built | None:
    """If none of the rows fits, a TP that does. A list has no more GPUs."""
    if builds.gpu.is_mixed or not rows or any(row.fits for row in rows):
        return None
    counts = min(row.more_gpus(builds.gpu.per_node) for row in rows)
    # Narrow experts are padded, so the second try keeps them whole.
    tries = [Split(tp, ep=tp > counts[0] and tp <= experts) for tp in counts if gpus < tp <= MOST_GPUS]
    builds.make(tries)
    return next((row.built for row in builds.rows(tries) if row.fits), None)
