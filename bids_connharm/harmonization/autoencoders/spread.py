"""Keeps a network from lowering its error by moving everyone toward the mean."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import numpy as np
from torch import Tensor

from bids_connharm.core.edges import blocks
from bids_connharm.core.state import SITE_EDGES, Array, State, Stateful
from bids_connharm.harmonization.autoencoders.scaling import NetworkInput, Standardizer
from bids_connharm.harmonization.autoencoders.validation import EVALUATION_BATCH_SIZE
from bids_connharm.harmonization.batch import Batch

MAX_PEOPLE = 128  # of each site, on whom the spread is measured


@dataclass(frozen=True)
class Stretch(Stateful):
    """Multiplies harmonized scans' deviations from their site's ``centres`` by its entry in ``factors``."""

    centres: np.ndarray
    factors: np.ndarray

    state = State(centres=("centres", SITE_EDGES), factors=("factors", Array("n_sites")))

    @classmethod
    def fit(
        cls,
        data: Batch,
        standardizer: Standardizer,
        move: Callable[[NetworkInput], Tensor],
        min_spread: float,
    ) -> Self:
        """Find the least factors, from 1 up, that leave each site ``min_spread`` of the reference's."""
        reference = standardizer.reference.numpy()
        reference_mean = (reference @ standardizer.scaling.means).clip(0)
        is_first = ~data.scans.duplicated(["site", "participant_id"]).to_numpy()

        def spread(values: np.ndarray, known: np.ndarray) -> float:
            """The median scan's absolute deviation in weights, which is that in roots times the mean root."""
            deviations = np.abs(values - values.mean(0)) * known
            return np.median(deviations @ reference_mean) / np.sqrt(1 - 1 / len(values))

        centres, before, after = [], [], []
        for site in range(len(reference)):
            rows = np.flatnonzero(is_first & (data.sites == site))
            rows = rows[:: len(rows) // MAX_PEOPLE + 1]
            parts = []
            for part in blocks(len(rows), 1, EVALUATION_BATCH_SIZE):
                scans = standardizer(data.take(rows[part]))
                parts.append([scans.values, move(scans), scans.effects, scans.known])
            values, moved, effects, known = (np.vstack(pieces) for pieces in zip(*parts, strict=True))
            centres.append((moved - effects).mean(0))
            before.append(spread(values - effects, known))
            after.append(spread(moved.clip(0) - effects, known))
        wanted = np.full(len(after), min_spread * reference @ before)
        factors = np.divide(wanted, after, out=np.ones(len(after)), where=np.array(after) > 0)
        return cls(np.array(centres), factors.clip(1))

    def __call__(self, moved: np.ndarray, effects: np.ndarray, site: int) -> np.ndarray:
        return moved + (self.factors[site] - 1) * (moved - effects - self.centres[site])
