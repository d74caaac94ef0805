"""The scans that a harmonization method is given, and which edges occur at their sites."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from bids_connharm.core.design import people_by_site
from bids_connharm.core.edges import Modality, blocks

# At a smaller site every edge counts as occurring, since the pattern of absent edges would be one person's.
MIN_PEOPLE_FOR_ABSENCE = 3


@dataclass(frozen=True, eq=False)
class Batch:
    """Scans of one modality, in the form in which a harmonization method receives them.

    Attributes
    ----------
    edges : ndarray of shape (n_scans, n_edges)
        Weights or correlations, with NaN for missing. Counts are in single precision. Methods must not
        modify this array.
    sites : ndarray of shape (n_scans,)
        The position of each scan's site in the harmonizer's ``modelled_sites_``.
    covariates : ndarray of shape (n_scans, n_terms)
        Standardized regressors, with no intercept. In ``transform`` there are only those of
        ``transform_columns``.
    scans : pandas.DataFrame
        The study table. It includes the target only while a harmonizer that protects it is being fitted.
    """

    edges: np.ndarray
    sites: np.ndarray
    covariates: np.ndarray
    scans: pd.DataFrame

    def __len__(self) -> int:
        return len(self.sites)

    def take(self, rows: slice | np.ndarray) -> "Batch":
        return Batch(self.edges[rows], self.sites[rows], self.covariates[rows], self.scans.iloc[rows])


def edge_occurrence(data: Batch, modality: Modality) -> tuple[np.ndarray, list[str]]:
    """Whether each edge occurs at each site, as shape (n_sites, n_edges), and notes on missing edges.

    An SC edge occurs if some scan has a positive weight on it, and an FC edge if some scan has a value.
    """
    by_site, notes = [], []
    for site, n_people in people_by_site(data.scans).items():
        rows = np.flatnonzero(data.scans["site"] == site)
        maxima, n_missing = _maxima_and_missing(data.edges, rows)
        occurs = maxima > 0 if modality == "sc" else ~np.isnan(maxima)
        by_site.append(occurs | (n_people < MIN_PEOPLE_FOR_ABSENCE))
        n_mostly_missing = (n_missing > len(rows) / 2).sum()
        if n_mostly_missing:
            notes.append(
                f"{n_mostly_missing} {modality.upper()} edges are missing in most scans of site {site}. "
                "Their site effects rest on the scans that have them, and on the site's other edges."
            )
    return np.array(by_site), notes


def _maxima_and_missing(edges: np.ndarray, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each edge's maximum over the scans ``rows`` (NaN if none has it), and in how many it is missing."""
    maxima, n_missing = np.full(edges.shape[1], np.nan), np.zeros(edges.shape[1], int)
    for part in blocks(len(rows), edges.shape[1], 2**19):
        block = edges[rows[part]]
        block_maxima = block.max(0)
        if np.isnan(block_maxima).any():  # Only blocks with missing cells take the slower path.
            block_maxima = np.fmax.reduce(block)
            n_missing += np.isnan(block).sum(0)
        maxima = np.fmax(maxima, block_maxima)
    return maxima, n_missing
