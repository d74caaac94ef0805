"""How much memory a run needs, judged before any work is done, and how many workers then fit."""

import contextlib
from dataclasses import dataclass
from functools import lru_cache
from math import ceil
from typing import Self

from bids_connharm.config import Settings
from bids_connharm.core.connectome import Connectome
from bids_connharm.core.edges import MODALITIES, Modality
from bids_connharm.core.errors import InputError, ScanError
from bids_connharm.evaluation.cross_validation.fitting import MAX_DOUBLE_CELLS
from bids_connharm.evaluation.harmonization.split_half import MAX_SCANS
from bids_connharm.io.readers import read_connectome
from bids_connharm.workflows.base import LIBRARIES_GB
from bids_connharm.workflows.engine.resources import available_memory_gb, count_workers, workers_gb
from bids_connharm.workflows.plan.base import Plan

MAX_SOURCES_TRIED = 5  # In looking for a readable connectome, to learn the size of the atlas.
SINGLE, DOUBLE = 4, 8  # bytes
HELD_OUT_COPIES = 8  # of the scans on which harmonization is scored, with their views
SCAN_BYTES = 50_000  # Each scan's rows in tables, and copies of the samples of its edges that QC compares.


@dataclass(frozen=True)
class MemoryNeeds:
    """What the most demanding step of a run needs with the default methods.

    Attributes
    ----------
    step_gb
        The need of the worker that runs it, with its libraries.
    work
        What takes the memory, for a message.
    """

    step_gb: float
    work: str

    @classmethod
    @lru_cache(maxsize=1)  # Reading a connectome can mean assembling it from images.
    def of(cls, plan: Plan) -> Self:
        if not plan.settings.is_group:
            return cls(LIBRARIES_GB + plan.tracking_gb, "tractography" if plan.tracking_gb else "any run")
        examples = [one for one in (_first_readable(plan, kind) for kind in MODALITIES) if one]
        if not examples:
            return cls(LIBRARIES_GB, "any run")
        ids = "source_id" if plan.settings.selection.keep_runs else "average_id"
        n_scans = plan.scans.groupby("modality")[ids].nunique().max()
        n_bytes = _largest_step_bytes(plan, n_scans, examples)
        return cls(LIBRARIES_GB + n_bytes / 2**30, f"{n_scans:,} scans of {len(examples[0].atlas)} regions")

    def require(self, settings: Settings) -> None:
        """Refuse a run whose steps do not fit even one at a time."""
        if settings.use_plugin and not settings.mem_gb:  # The steps run on machines that are not known here.
            return
        limit = settings.mem_gb or available_memory_gb()
        if self.step_gb > limit:
            given = "--mem allows" if settings.mem_gb else "this machine or job has"
            raise InputError(
                f"About {self.step_gb:.1f} GB of memory are needed for {self.work}, but {given} "
                f"{limit:.1f} GB. Run it where there is more, with --mem {ceil(self.step_gb)}G or above."
            )

    def count_workers(self, settings: Settings) -> int:
        """The workers for which there are both CPUs and memory.

        nipype limits the large steps that run at once. Each other worker keeps its libraries, even if idle.
        """
        n_large, rest_gb = divmod(workers_gb(settings), self.step_gb)
        return min(count_workers(settings), int(n_large + rest_gb // LIBRARIES_GB)) if n_large > 0 else 1


def _first_readable(plan: Plan, modality: Modality) -> Connectome | None:
    for source in [source for source in plan.sources if source.modality == modality][:MAX_SOURCES_TRIED]:
        with contextlib.suppress(ScanError):
            return read_connectome(source)
    return None


def _largest_step_bytes(plan: Plan, n_scans: int, examples: list[Connectome]) -> float:
    """Count the copies of the edges that each step holds. Mapped files are not among them."""
    n_edges, n_modalities = examples[0].atlas.n_edges, len(examples)
    n_cells, widths = n_scans * n_edges, [one.edges.itemsize for one in examples]
    pooling = n_cells * sum(widths) * (2 if plan.settings.exclude_flagged else 1)
    # Scoring fits on a copy of half of the scans, and on FC's logarithms.
    half = n_cells / 2 * max(one.edges.itemsize + SINGLE * (one.modality == "fc") for one in examples)
    scoring = half + min(n_scans / 2, MAX_SCANS) * n_edges * HELD_OUT_COPIES * DOUBLE
    # A fold holds its scans and their features. A small one holds them twice, in double precision.
    folds = n_modalities * max(n_cells * 2 * SINGLE, min(n_cells, MAX_DOUBLE_CELLS) * (2 * DOUBLE + SINGLE))
    has_folds = plan.target or "folds" in plan.settings.export
    return max(pooling, scoring, folds if has_folds else 0) + n_scans * SCAN_BYTES
