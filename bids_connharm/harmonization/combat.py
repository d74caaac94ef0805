"""ComBat: a location and a scale for each site and edge, shrunk by empirical Bayes."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from numba import njit

from bids_connharm.core.edges import blocks
from bids_connharm.core.state import COVARIATE_EDGES, EDGES, SITE_EDGES, State
from bids_connharm.harmonization.base import Harmonizer
from bids_connharm.harmonization.batch import Batch
from bids_connharm.harmonization.regression import (
    TINY,
    covariate_slopes,
    describe_linear_scale,
    from_linear_scale,
    reference_estimate,
    site_indicators,
    to_linear_scale,
)

TOLERANCE = 1e-4  # the relative change at which the empirical Bayes iteration stops, as in neuroCombat
MAX_STEPS = 1000  # of that iteration
ROUNDING_VARIANCE = 1e-24  # A variance below this share of the squared mean is rounding error, and is zeroed.

# Counts, means, and sums of squares about the means, each of shape (n_sites, n_edges).
Moments = tuple[np.ndarray, np.ndarray, np.ndarray]


@dataclass(repr=False, eq=False)
class ComBat(Harmonizer):
    """Parametric ComBat, ``"combat"``: a location and a scale for each site and edge.

    SC weights are modelled as they are, and FC as Fisher z. :meth:`~Harmonizer.adjust` gives the numbers of
    neuroCombat. Absent SC edges stay absent in :meth:`~Harmonizer.transform`.

    Parameters
    ----------
    modality, reference_site, covariates, target, fit_on, seed
        See :class:`Harmonizer`.

    Attributes
    ----------
    mean_, deviation_ : ndarray of shape (n_edges,)
        Each edge's mean and within-site standard deviation, pooled or at the reference site.
    slopes_ : ndarray of shape (n_terms, n_edges)
        The effects of the standardized covariates.
    offsets_, gains_ : ndarray of shape (n_modelled_sites, n_edges)
        The site effects. A residual is harmonized as ``(residual - offset) * gain``.

    See Also
    --------
    Harmonizer : The methods and fitted attributes that all harmonizers have.

    References
    ----------
    Johnson, W. E., Li, C. and Rabinovic, A. (2007). Adjusting batch effects in microarray expression data
    using empirical Bayes methods. *Biostatistics* 8, 118-127. https://doi.org/10.1093/biostatistics/kxj037

    Fortin, J.-P., Parker, D., Tunç, B. et al. (2017). Harmonization of multi-site diffusion tensor imaging
    data. *NeuroImage* 161, 149-170. https://doi.org/10.1016/j.neuroimage.2017.08.047
    """

    description = (
        "Each edge's location and scale at each site were estimated by parametric empirical Bayes and "
        "removed with ComBat [@johnson2007; @fortin2017]."
    )
    block_cells: ClassVar[int] = 2**19

    method_state = State(
        slopes=("slopes_", COVARIATE_EDGES),
        mean=("mean_", EDGES),
        varies=("varies_", EDGES),
        deviation=("deviation_", EDGES),
        offsets=("offsets_", SITE_EDGES),
        gains=("gains_", SITE_EDGES),
    )

    def _steps(self) -> Iterator[str]:
        yield self.description
        yield describe_linear_scale(self.modality)
        yield from self._covariate_steps()

    def _fit(self, data: Batch) -> None:
        membership, n_edges = site_indicators(data.sites), data.edges.shape[1]
        self.slopes_ = np.zeros((data.covariates.shape[1], n_edges))
        for part in blocks(n_edges, len(data), 2**23):
            values = to_linear_scale(data.edges[:, part], self.modality)
            self.slopes_[:, part] = covariate_slopes(data.covariates, membership, values)
        moments = self._moments(data)
        counts, means, squares = moments
        self.mean_ = reference_estimate(means, counts, self._reference_index)
        variance = reference_estimate(squares / counts.clip(1), counts, self._reference_index)
        self.varies_ = variance > 0
        self.deviation_ = np.sqrt(np.where(self.varies_, variance, 1))
        self.offsets_, self.gains_ = self._site_effects(moments)
        if self._reference_index is not None:
            self.offsets_[self._reference_index], self.gains_[self._reference_index] = 0, 1

    def _add_sites(self, data: Batch) -> None:
        offsets, gains = self._site_effects(self._moments(data))
        self.offsets_, self.gains_ = np.vstack([self.offsets_, offsets]), np.vstack([self.gains_, gains])

    def _adjust(self, batch: Batch) -> np.ndarray:
        return from_linear_scale(self._corrected(batch), self.modality)

    def _corrected(self, batch: Batch) -> np.ndarray:
        """The harmonized weights or Fisher z."""
        values = np.ascontiguousarray(to_linear_scale(batch.edges, self.modality))
        parameters = self.mean_, self.slopes_, self.offsets_, self.gains_
        return _correct(values, batch.sites, np.ascontiguousarray(batch.covariates), *parameters)

    def _moments(self, data: Batch) -> Moments:
        """Each site's moments of each edge, once the covariate effects are subtracted."""
        sites = np.unique(data.sites, return_inverse=True)[1]
        counts, means, squares = np.zeros((3, sites.max() + 1, data.edges.shape[1]))
        for rows in blocks(*data.edges.shape):
            values = np.ascontiguousarray(to_linear_scale(data.edges[rows], self.modality))
            covariates = np.ascontiguousarray(data.covariates[rows])
            _accumulate(values, sites[rows], covariates, self.slopes_, counts, means, squares)
        return counts, means, np.where(squares > ROUNDING_VARIANCE * counts * means**2, squares, 0)

    def _site_effects(self, moments: Moments) -> tuple[np.ndarray, np.ndarray]:
        """The offsets and gains of the sites with these moments."""
        posteriors = [
            _posterior(counts, (means - self.mean_) / self.deviation_, squares / self.deviation_**2)
            for counts, means, squares in zip(*moments, strict=True)
        ]
        locations, variances = np.stack(posteriors, axis=1)
        return locations * self.deviation_, variances**-0.5


def _posterior(counts: np.ndarray, means: np.ndarray, squares: np.ndarray) -> np.ndarray:
    """One site's standardized locations and variances, under priors estimated from all its edges.

    To give neuroCombat's numbers, this copies its starting values, its stopping rule, and its unit variance
    for an edge that is zero everywhere. An edge never observed at the site gets the priors' means.
    """
    uninformative = (counts < 2) | ((squares == 0) & (means == 0))
    variances = np.where(uninformative, 1, squares / (counts - 1).clip(1))
    # A normal prior on the locations, and an inverse gamma prior on the variances, by the method of moments.
    location_mean, location_variance = _mean_and_variance(means[counts > 0], 0.0)
    variance_mean, variance_variance = _mean_and_variance(variances[counts > 1], 1.0)
    shape = 2 + variance_mean**2 / variance_variance
    locations = means
    for _ in range(MAX_STEPS):
        old = np.stack([locations, variances])
        data_weight = location_variance * counts
        locations = (data_weight * means + variances * location_mean) / (data_weight + variances)
        scatter = squares + counts * (means - locations) ** 2
        variances = (scatter / 2 + variance_mean * (shape - 1)) / (counts / 2 + shape - 1)
        new = np.stack([locations, variances])
        if ((np.abs(new - old) <= TOLERANCE * old) | (old <= 0)).all():
            break
    return new


def _mean_and_variance(estimates: np.ndarray, default: float) -> tuple[float, float]:
    """The moments of a prior. They stay finite with fewer than two edges, or with no variation."""
    mean = estimates.mean() if estimates.any() else default
    variance = max(estimates.var(ddof=1), TINY) if len(estimates) > 1 else 1.0
    return mean, variance


@njit(cache=True)
def _add_effects(out: np.ndarray, covariates: np.ndarray, slopes: np.ndarray) -> None:
    """Add one scan's covariate effects to ``out``."""
    for term in range(len(covariates)):
        value, slope = covariates[term], slopes[term]
        for k in range(len(out)):
            out[k] += value * slope[k]


@njit(cache=True, error_model="numpy")
def _accumulate(
    values: np.ndarray,
    sites: np.ndarray,
    covariates: np.ndarray,
    slopes: np.ndarray,
    counts: np.ndarray,
    means: np.ndarray,
    squares: np.ndarray,
) -> None:
    """Update the moments in place by Welford's algorithm, skipping missing cells."""
    effects = np.empty(values.shape[1])
    for scan, site in enumerate(sites):
        effects[:] = 0
        _add_effects(effects, covariates[scan], slopes)
        row, count, mean, square = values[scan], counts[site], means[site], squares[site]
        for k in range(len(row)):
            step = row[k] - effects[k] - mean[k]
            known = step == step  # false for NaN
            step = step if known else 0.0
            count[k] += known
            mean_step = step / max(count[k], 1.0)
            mean[k] += mean_step
            square[k] += step * (step - mean_step)


@njit(cache=True)
def _correct(
    values: np.ndarray,
    sites: np.ndarray,
    covariates: np.ndarray,
    mean: np.ndarray,
    slopes: np.ndarray,
    offsets: np.ndarray,
    gains: np.ndarray,
) -> np.ndarray:
    """Each scan's expected value, plus its residual with the site's offset and gain applied."""
    corrected = np.empty(values.shape)
    for scan, site in enumerate(sites):
        row, out, offset, gain = values[scan], corrected[scan], offsets[site], gains[site]
        for k in range(len(row)):
            out[k] = mean[k]
        _add_effects(out, covariates[scan], slopes)
        for k in range(len(row)):
            out[k] += (row[k] - out[k] - offset[k]) * gain[k]
    return corrected
