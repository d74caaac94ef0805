"""A gamma regression with a log link for each edge, in which a site multiplies the weight."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from bids_connharm.core.state import COVARIATE_EDGES, EDGES, SITE_EDGES, State
from bids_connharm.harmonization.base import Harmonizer
from bids_connharm.harmonization.batch import Batch
from bids_connharm.harmonization.regression import (
    covariate_slopes,
    describe_support,
    edge_blocks,
    log_weights,
    reference_estimate,
    reference_support,
    shrink_unsupported,
    site_indicators,
    site_means,
    site_support,
    supports_slopes,
    within_site_grams,
)

TOLERANCE = 1e-5  # Newton's method stops at a step this small, which leaves an error of about its square.
MAX_STEPS = 100  # of Newton's method


@dataclass(repr=False, eq=False)
class GammaRegression(Harmonizer):
    """Gamma regression with a log link, ``"gamma"``: one positive factor for each site and edge.

    Each edge's positive weights are fitted by maximum likelihood on site and covariates, and the site's
    multiplicative effect is divided out. Absent edges stay absent.

    Parameters
    ----------
    modality : {"sc"}, default="sc"
        This method works on SC alone.
    reference_site, covariates, target, fit_on, seed
        See :class:`Harmonizer`.

    Attributes
    ----------
    factors_ : ndarray of shape (n_modelled_sites, n_edges)
        What each site's weights are multiplied by.
    slopes_ : ndarray of shape (n_terms, n_edges)
        The effects of the standardized covariates on the logarithm of the expected weight.
    reference_ : ndarray of shape (n_edges,)
        The logarithm of the expected positive weight, pooled or at the reference site.

    See Also
    --------
    Harmonizer : The methods and fitted attributes that all harmonizers have.

    References
    ----------
    Shen, R. S. et al. (2025). Big data, small bias: Harmonizing diffusion MRI-based structural connectomes
    to mitigate site-related bias in data integration. *Human Brain Mapping* 46(9), e70256.
    https://doi.org/10.1002/hbm.70256
    """

    description = (
        "Each edge's positive weights were modelled by a gamma regression with a log link, and each site's "
        "multiplicative effect was divided out [@shen2025]."
    )
    modalities = ("sc",)

    method_state = State(
        slopes=("slopes_", COVARIATE_EDGES),
        reference=("reference_", EDGES),
        reference_support=("reference_support_", EDGES),
        factors=("factors_", SITE_EDGES),
    )

    def _steps(self) -> Iterator[str]:
        yield self.description
        yield from self._covariate_steps()
        yield describe_support()

    def _fit(self, data: Batch) -> None:
        membership = site_indicators(data.sites)
        parts = [
            _slopes(data.covariates, membership, data.edges[:, part]) for part in edge_blocks(data.edges)
        ]
        self.slopes_ = np.hstack(parts)
        effects, counts, support = self._site_effects(data)
        self.reference_ = reference_estimate(effects, counts, self._reference_index)
        self.reference_support_ = reference_support(support, self._reference_index)
        self.factors_ = self._factors(effects, support)

    def _add_sites(self, data: Batch) -> None:
        effects, _, support = self._site_effects(data)
        self.factors_ = np.vstack([self.factors_, self._factors(effects, support)])

    def _adjust(self, batch: Batch) -> np.ndarray:
        return batch.edges * self.factors_[batch.sites]

    def _factors(self, effects: np.ndarray, support: np.ndarray) -> np.ndarray:
        return np.exp(shrink_unsupported(self.reference_ - effects, support, self.reference_support_))

    def _site_effects(self, data: Batch) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Each site's effect on each edge, the number of scans behind it, and its support.

        The effect is the logarithm of the mean positive weight, once covariate effects are divided out.
        """
        membership = site_indicators(data.sites)
        means, counts = np.empty((2, membership.shape[1], data.edges.shape[1]))
        for part in edge_blocks(data.edges):
            weights = data.edges[:, part] * np.exp(-data.covariates @ self.slopes_[:, part])
            means[:, part], counts[:, part] = site_means(membership, np.where(weights > 0, weights, np.nan))
        return np.log(np.where(counts > 0, means, 1)), counts, site_support(counts, membership.sum(0))


def _slopes(covariates: np.ndarray, membership: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """The covariate effects, by damped Newton steps on the profile log-likelihood, which is concave.

    The site effects are profiled out. The start is a least-squares fit to the log weights.
    """
    slopes = np.zeros((covariates.shape[1], weights.shape[1]))
    unconverged = np.flatnonzero(supports_slopes(covariates, membership, weights > 0))
    slopes[:, unconverged] = covariate_slopes(covariates, membership, log_weights(weights[:, unconverged]))
    for _ in range(MAX_STEPS):
        if not len(unconverged):
            break
        present = weights[:, unconverged] > 0
        ratios = np.where(present, weights[:, unconverged], 0) * np.exp(-covariates @ slopes[:, unconverged])
        # Each weight over its fitted mean. At the best site effects, these average 1 within each site.
        ratios *= membership @ (membership.T @ present / (membership.T @ ratios).clip(1e-300))
        gradient = (ratios - present).T @ covariates
        hessians = within_site_grams(covariates, membership, ratios)
        step = np.linalg.solve(hessians, gradient[..., None])[..., 0].T
        largest_change = np.abs(covariates).max(0) @ np.abs(step)  # a bound, for any scan's fitted log weight
        slopes[:, unconverged] += step / np.maximum(largest_change, 1)
        unconverged = unconverged[largest_change > TOLERANCE]
    return slopes
