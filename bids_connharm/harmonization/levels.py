"""Each site's overall level: it reveals failed scans, and is corrected where a method cannot be applied."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from numba import njit

from bids_connharm.core.correlations import fisher_z
from bids_connharm.core.edges import Modality
from bids_connharm.core.state import VALUE, State, Stateful

# An SC scan has failed if its total weight is this many times above or below its site's median.
FAILED_SCAN_RATIO = 5


def overall_levels(edges: np.ndarray, modality: Modality) -> np.ndarray:
    """For each scan, the logarithm of its mean weight (SC), or the Fisher z of its mean correlation (FC).

    A scan with no streamlines has the level minus infinity.
    """
    means = _observed_means(edges)
    with np.errstate(divide="ignore"):
        return np.log(means) if modality == "sc" else fisher_z(means)


@njit(cache=True, fastmath={"reassoc"})
def _observed_means(edges: np.ndarray) -> np.ndarray:
    """Each scan's mean over the edges that it has, in one pass and in double precision."""
    means = np.full(len(edges), np.nan)
    for row in range(len(edges)):
        total, n_observed = 0.0, 0
        for edge in range(edges.shape[1]):
            value = np.float64(edges[row, edge])
            total += 0.0 if np.isnan(value) else value
            n_observed += not np.isnan(value)
        if n_observed:
            means[row] = total / n_observed
    return means


def shift_levels(edges: np.ndarray, shifts: np.ndarray, modality: Modality) -> np.ndarray:
    """Add a shift to the overall level of each scan of ``edges``, of shape (n_scans, n_edges)."""
    if modality == "sc":
        return edges * np.exp(shifts)[:, None]
    return np.tanh(fisher_z(edges.astype(float)) + shifts[:, None])


@dataclass
class SiteLevels(Stateful):
    """The overall levels of the sites and of the reference.

    Attributes
    ----------
    medians, sizes
        For each site, the median level of its scans, and their number.
    reference
        The level that sites are moved to.
    variance
        The variance of the scans' levels within sites.
    """

    modality: Modality
    medians: dict[str, float]
    sizes: dict[str, int]
    reference: float = 0.0
    variance: float = 0.0

    state = State(
        modality=("modality", VALUE),
        medians=("medians", VALUE),
        sizes=("sizes", VALUE),
        reference=("reference", VALUE),
        variance=("variance", VALUE),
    )

    def add_sites(self, levels: np.ndarray, sites: pd.Series) -> None:
        finite = np.isfinite(levels)
        by_site = pd.Series(levels[finite]).groupby(sites.to_numpy()[finite])
        # Take the upper median: of two scans that disagree, the weaker is the more likely to have failed.
        self.medians |= by_site.quantile(0.5, interpolation="higher").to_dict()
        self.sizes |= by_site.size().to_dict()

    def set_reference(self, levels: np.ndarray, sites: pd.Series, reference_site: str | None) -> None:
        """Set the reference level, pooled or a site's, and the within-site variance of these scans."""
        medians = sites.map(self.medians).to_numpy(float)
        self.reference = float(medians.mean()) if reference_site is None else self.medians[reference_site]
        self.variance = float(np.mean((levels - medians) ** 2))

    def shifts(self, sites: pd.Series) -> np.ndarray:
        """Each scan's shift to the reference level, shrunk by the positive-part James-Stein rule."""
        gaps = np.nan_to_num(self.reference - sites.map(self.medians).to_numpy(float))
        sampling_variance = self.variance / sites.map(self.sizes).to_numpy(float)
        return gaps - np.divide(sampling_variance, gaps, out=gaps.copy(), where=gaps**2 > sampling_variance)

    def failure_notes(self, levels: np.ndarray, sites: pd.Series) -> np.ndarray:
        """A note for each SC scan whose total weight is far from its site's, and empty text for the rest."""
        ratios = np.exp(levels - np.nan_to_num(sites.map(self.medians).to_numpy(float)))
        failed = (self.modality == "sc") & ((ratios > FAILED_SCAN_RATIO) | (ratios < 1 / FAILED_SCAN_RATIO))
        text = [f"total weight is {ratio:.0%} of its site's median, as in a failed scan" for ratio in ratios]
        return np.where(failed, text, "")
