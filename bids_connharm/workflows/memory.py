"""How much memory a run needs, judged before any work is done, and how many workers then fit."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from itertools import islice
from math import ceil, inf
from typing import Self

from bids_connharm.config import Settings
from bids_connharm.core.connectome import Connectome
from bids_connharm.core.edges import MODALITIES, Modality
from bids_connharm.core.errors import InputError, ScanError
from bids_connharm.evaluation.cross_validation.fitting import MAX_DOUBLE_CELLS
from bids_connharm.evaluation.harmonization.split_half import MAX_SCANS
from bids_connharm.io.derivatives.relmat import relmat_name
from bids_connharm.io.layout.sources import Source
from bids_connharm.io.readers import ASSEMBLERS, TRACKING_READER, read_connectome
from bids_connharm.workflows.base import LIBRARIES_GB
from bids_connharm.workflows.engine.resources import available_memory_gb, count_workers, workers_gb
from bids_connharm.workflows.plan.base import Plan

N_SOURCES_TRIED = 5  # To learn the size of the atlas.
SINGLE, DOUBLE = 4, 8  # bytes
HELD_OUT_COPIES = 5  # of the scans on which harmonization is scored, with their views
SCAN_BYTES = 50_000  # Each scan's rows in tables, and copies of the samples of its edges that QC compares.


@dataclass(frozen=True)
class MemoryNeeds:
    """What the most demanding step on a run's matrices needs, with the default methods.

    Attributes
    ----------
    step_gb
        The need of the worker that runs it, with its libraries.
    work
        What takes the memory, for a message.
    """

    step_gb: float = LIBRARIES_GB
    work: str = "any run"

    @classmethod
    @lru_cache(maxsize=1)  # Reading a connectome can mean assembling it from images.
    def of(cls, plan: Plan) -> Self:
        modalities = MODALITIES if plan.settings.is_group else ()
        examples = [one for one in (_typical_connectome(plan, kind) for kind in modalities) if one]
        if not examples:
            return cls()
        ids = "source_id" if plan.settings.selection.keep_runs else "average_id"
        n_scans = plan.scans.groupby("modality")[ids].nunique().max()
        n_bytes = max(_bytes_by_step(plan, n_scans, examples)) + n_scans * SCAN_BYTES
        return cls(LIBRARIES_GB + n_bytes / 2**30, f"{n_scans:,} scans of {len(examples[0].atlas)} regions")

    def count_workers(self, settings: Settings) -> int:
        """The workers for which there are both CPUs and memory.

        The large steps take most of the time, so as many of them as fit come first. Each further worker
        keeps its libraries, even when it is idle.
        """
        n_large, rest_gb = divmod(workers_gb(settings), self.step_gb)
        return min(count_workers(settings), int(n_large + rest_gb // LIBRARIES_GB)) if n_large > 0 else 1


def require_memory(plan: Plan) -> float:
    """Refuse a run whose steps do not fit even one at a time. Return the GB that the largest needs."""
    settings, needs = plan.settings, MemoryNeeds.of(plan)
    tracked = (relmat_name(one.id, "assembled") for one in plan.sources if one.reader == TRACKING_READER)
    if LIBRARIES_GB + plan.tracking_gb > needs.step_gb and not all(map(plan.output.has, tracked)):
        needs = MemoryNeeds(LIBRARIES_GB + plan.tracking_gb, "tractography")
    # A plugin's steps run on machines that are not known here.
    limit = settings.mem_gb or (inf if settings.use_plugin else available_memory_gb())
    if needs.step_gb > limit:
        given = "--mem allows" if settings.mem_gb else "this machine or job has"
        raise InputError(
            f"About {needs.step_gb:.1f} GB of memory are needed for {needs.work}, but {given} "
            f"{limit:.1f} GB. Run it where there is more, with --mem {ceil(needs.step_gb)}G or above."
        )
    return needs.step_gb


def _typical_connectome(plan: Plan, modality: Modality) -> Connectome | None:
    """The middle in size of the first few, so that one stray file does not speak for the study."""
    sources = [source for source in plan.sources if source.modality == modality][:N_SOURCES_TRIED]
    takes_long = any(source.reader in ASSEMBLERS for source in sources)
    found = sorted(islice(_readable(sources), 1 if takes_long else None), key=lambda one: len(one.atlas))
    return found[(len(found) - 1) // 2] if found else None


def _readable(sources: list[Source]) -> Iterator[Connectome]:
    for source in sources:
        with contextlib.suppress(ScanError):
            yield read_connectome(source)


def _bytes_by_step(plan: Plan, n_scans: int, examples: list[Connectome]) -> Iterator[float]:
    """Count the copies of the edges that each large step of this run holds, apart from mapped files."""
    n_edges = examples[0].atlas.n_edges
    n_cells = n_scans * n_edges
    # Pooling holds the cohort, and copies it to leave scans out.
    yield n_cells * sum(one.edges.itemsize for one in examples) * (2 if plan.settings.exclude_flagged else 1)
    for one in (one for one in examples if one.modality in plan.harmonized_modalities and not plan.model_dir):
        # Scoring fits on a copy of half of the scans, and on FC's logarithms.
        half = n_cells / 2 * (one.edges.itemsize + SINGLE * (one.modality == "fc"))
        yield half + min(n_scans / 2, MAX_SCANS) * n_edges * HELD_OUT_COPIES * DOUBLE
    if plan.analysis.target or "folds" in plan.settings.export:
        # A fold holds its scans and their features. A small one holds them twice, in double precision.
        small = min(n_cells, MAX_DOUBLE_CELLS) * (2 * DOUBLE + SINGLE)
        yield len(examples) * max(n_cells * 2 * SINGLE, small)
