"""CovBat: ComBat, then a location and a scale for each site along the principal axes of the residuals."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from bids_connharm.core.edges import blocks
from bids_connharm.core.errors import InputError
from bids_connharm.core.state import EDGES, Array, State
from bids_connharm.harmonization.batch import Batch
from bids_connharm.harmonization.combat import ComBat, Moments
from bids_connharm.harmonization.regression import from_linear_scale, reference_estimate, site_indicators

# The principal axes take cubic time in the number of scans, and the model stores nearly one for each scan.
MAX_SCANS_FOR_AXES = 1000
NEGLIGIBLE_VARIANCE = 1e-10  # A variance below this share of the one it is compared with counts as zero.


@dataclass(repr=False, eq=False)
class CovBat(ComBat):
    """CovBat, ``"covbat"``: ComBat, and then a correction of site differences in covariance.

    The principal component scores of ComBat's standardized residuals are given the same mean and variance
    at every site. A site needs five people to be modelled.

    Parameters
    ----------
    modality, reference_site, covariates, target, fit_on, seed
        See :class:`Harmonizer`.
    variance_kept : float, default=0.95
        The share of the residuals' variance that the corrected components hold, above 0 and up to 1.

    Attributes
    ----------
    axes_ : ndarray of shape (n_components, n_edges)
        The principal axes, from at most 1,000 scans. An axis can resemble an outlying scan, so share a
        saved model with the same care as the data.
    score_mean_, score_variance_ : ndarray of shape (n_components,)
        The mean and variance of the scores, pooled or at the reference site.
    score_offsets_, score_gains_ : ndarray of shape (n_modelled_sites, n_components)
        Each site's mean score, and the factor on its scores' deviations from that mean.

    See Also
    --------
    Harmonizer : The methods and fitted attributes that all harmonizers have.
    ComBat : The first step, whose fitted attributes this class has too.

    References
    ----------
    Chen, A. A., Beer, J. C., Tustison, N. J. et al. (2022). Mitigating site effects in covariance for
    machine learning in neuroimaging data. *Human Brain Mapping* 43, 1179-1195.
    https://doi.org/10.1002/hbm.25688
    """

    variance_kept: float = 0.95

    description = (
        "Site effects in the means, variances and covariances of edges were removed with CovBat [@chen2022], "
        "which follows ComBat [@johnson2007] with a correction of principal component scores."
    )
    min_people: ClassVar[int] = 5  # more than for ComBat, since the scores' variances are not shrunk
    block_cells: ClassVar[int] = 2**22

    method_state = State(
        ComBat.method_state,
        centre=("centre_", EDGES),
        spread=("spread_", EDGES),
        axes=("axes_", Array("n_components", "n_edges")),
        score_mean=("score_mean_", Array("n_components")),
        score_variance=("score_variance_", Array("n_components")),
        score_offsets=("score_offsets_", Array("n_sites", "n_components")),
        score_gains=("score_gains_", Array("n_sites", "n_components")),
    )

    def _steps(self) -> Iterator[str]:
        yield from super()._steps()
        yield (
            f"The first {len(self.axes_)} components were corrected, which held {self.variance_kept:.0%} of "
            f"the standardized residuals' variance in up to {MAX_SCANS_FOR_AXES:,} scans."
        )

    def _fit(self, data: Batch) -> None:
        if not 0 < self.variance_kept <= 1:
            raise InputError(f"variance_kept is {self.variance_kept}; give a share above 0 and up to 1.")
        super()._fit(data)
        self._find_axes(data)
        counts, means, squares = self._score_moments(data)
        self.score_mean_ = reference_estimate(means, counts, self._reference_index)
        self.score_variance_ = reference_estimate(squares / counts, counts, self._reference_index)
        self.score_offsets_, self.score_gains_ = means, self._score_gains(squares / (counts - 1))

    def _add_sites(self, data: Batch) -> None:
        super()._add_sites(data)
        counts, means, squares = self._score_moments(data)
        self.score_offsets_ = np.vstack([self.score_offsets_, means])
        self.score_gains_ = np.vstack([self.score_gains_, self._score_gains(squares / (counts - 1))])

    def _adjust(self, batch: Batch) -> np.ndarray:
        scores = self._scores(batch)
        offsets, gains = self.score_offsets_[batch.sites], self.score_gains_[batch.sites]
        harmonized = self.score_mean_ + (scores - offsets) * gains
        change = (harmonized - scores) @ self.axes_ * self.spread_
        return from_linear_scale(self._corrected(batch) + change, self.modality)

    def _find_axes(self, data: Batch) -> None:
        """Principal component analysis, by way of the Gram matrix, since there are fewer scans than edges."""
        if len(data) > MAX_SCANS_FOR_AXES:
            data = data.take(np.random.default_rng(self.seed).permutation(len(data))[:MAX_SCANS_FOR_AXES])
            self.notes_.append(f"CovBat's principal axes are those of {len(data)} scans drawn at random.")
        residuals = self._residuals(data)
        self.centre_, self.spread_ = residuals.mean(0), residuals.std(0)
        standardized = self._standardize(residuals)
        variances, vectors = np.linalg.eigh(standardized @ standardized.T)
        variances, vectors = variances[::-1], vectors[:, ::-1]
        variance_before = np.cumsum(variances) - variances
        kept = variance_before < self.variance_kept * variances.sum()
        kept &= variances > NEGLIGIBLE_VARIANCE * variances[0]
        self.axes_ = (vectors[:, kept] / np.sqrt(variances[kept])).T @ standardized

    def _residuals(self, batch: Batch) -> np.ndarray:
        """The residuals after ComBat; zero for missing cells and constant edges."""
        residuals = self._corrected(batch)
        residuals -= self.mean_ + batch.covariates @ self.slopes_
        residuals[np.isnan(residuals) | ~self.varies_] = 0
        return residuals

    def _standardize(self, residuals: np.ndarray) -> np.ndarray:
        return (residuals - self.centre_) / np.where(self.spread_ > 0, self.spread_, np.inf)

    def _scores(self, batch: Batch) -> np.ndarray:
        return self._standardize(self._residuals(batch)) @ self.axes_.T

    def _score_moments(self, data: Batch) -> Moments:
        """Each site's number of scans, and the means and sums of squares of its scores."""
        parts = blocks(len(data), self.atlas_.n_edges, self.block_cells)
        scores = np.vstack([self._scores(data.take(rows)) for rows in parts])
        membership = site_indicators(data.sites)
        counts = membership.sum(0)[:, None]
        means = membership.T @ scores / counts
        return counts, means, membership.T @ (scores - membership @ means) ** 2

    def _score_gains(self, variances: np.ndarray) -> np.ndarray:
        varies = variances > NEGLIGIBLE_VARIANCE * self.score_variance_
        return np.sqrt(np.divide(self.score_variance_, variances, out=np.ones_like(variances), where=varies))
