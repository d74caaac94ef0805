"""The model that moves the mean and the spread of each edge from a site to the reference."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Self

import numpy as np

from bids_connharm.core.state import Array, State, Stateful
from bids_connharm.harmonization.bayes.estimates import Design, SiteEstimates
from bids_connharm.harmonization.bayes.shrinkage import scale_factors, shrink_means
from bids_connharm.harmonization.regression import TINY


@dataclass(frozen=True)
class Options:
    """How a ``LocationScale`` is estimated.

    Attributes
    ----------
    skip
        The stages that are switched off, of which ``"shrinkage"`` (of the means) and ``"scales"`` count here.
    floor
        What is added to both spreads of a ratio, as a share of the reference's mean spread.
    """

    skip: Collection[str] = ()
    floor: float = 0.0


@dataclass
class LocationScale(Stateful):
    """Maps a value to ``reference_mean + kept + slope * (value - mean - kept)``.

    The features may be edges or anything else. ``kept`` is the effect of the site's mean terms, so a scan's
    own covariates are never read.

    Attributes
    ----------
    effects
        Shape (n_terms, n_features): what is kept of the effects of the terms.
    reference_mean, reference_deviation, reference_n_people
        The reference's mean, its mean absolute deviation, and the effective number of people behind them.
    site_terms
        Shape (n_sites, n_terms): each site's mean of the terms.
    means, slopes
        Shape (n_sites, n_features): each site's shrunk mean, and the factor on deviations from it.
    """

    effects: np.ndarray
    reference_mean: np.ndarray
    reference_deviation: np.ndarray
    reference_n_people: np.ndarray
    site_terms: np.ndarray
    means: np.ndarray
    slopes: np.ndarray

    state = State(
        effects=("effects", Array("n_terms", "n_features")),
        reference_mean=("reference_mean", Array("n_features")),
        reference_deviation=("reference_deviation", Array("n_features")),
        reference_n_people=("reference_n_people", Array("n_features")),
        site_terms=("site_terms", Array("n_sites", "n_terms")),
        means=("means", Array("n_sites", "n_features")),
        slopes=("slopes", Array("n_sites", "n_features")),
    )

    @classmethod
    def fit(
        cls, estimates: SiteEstimates, design: Design, in_reference: np.ndarray, options: Options
    ) -> Self:
        """Estimate all sites, and their reference.

        ``in_reference``, of shape (n_sites, 1 or n_features), is the weight in the reference of each of a
        site's people.
        """
        means = _site_means(estimates, options)
        n_people = estimates.n_people * (in_reference > 0)
        weights = ((estimates.n_people + TINY) * in_reference).astype(np.float32)
        mean, deviation = (np.average(values, 0, weights) for values in (means, estimates.deviations))
        model = cls(estimates.effects, mean, deviation, n_people.sum(0), design.site_terms, means, means[:0])
        model.slopes = model._slopes(estimates, in_reference.max(1) > 0, options)
        return model

    def add_site(self, estimates: SiteEstimates, design: Design, options: Options) -> None:
        """Append one site, whose ``estimates`` were made with this model's ``effects``."""
        self.site_terms = np.vstack([self.site_terms, design.site_terms])
        self.means = np.vstack([self.means, _site_means(estimates, options, self.reference_mean)])
        self.slopes = np.vstack([self.slopes, self._slopes(estimates, np.array([False]), options)])

    def kept_effects(self, site: int) -> np.ndarray:
        return self.site_terms[site] @ self.effects

    def apply(self, values: np.ndarray, sites: np.ndarray) -> np.ndarray:
        """Move ``values``, of shape (n_scans, n_features), from their ``sites`` to the reference."""
        moved = np.empty_like(values)
        for site in np.unique(sites):
            moved[sites == site] = self.move(values[sites == site], site)
        return moved

    def move(self, values: np.ndarray, site: int) -> np.ndarray:
        """Move ``values``, of shape (..., n_features), from one site to the reference."""
        kept = self.kept_effects(site).astype(values.dtype)
        moved = self.reference_mean + kept + self.slopes[site] * (values - self.means[site] - kept)
        return moved.astype(values.dtype, copy=False)

    def _slopes(self, estimates: SiteEstimates, in_reference: np.ndarray, options: Options) -> np.ndarray:
        if "scales" in options.skip:
            return np.ones_like(estimates.means)
        reference = self.reference_deviation
        noise, floor = 1 / (self.reference_n_people - 1).clip(TINY), options.floor * reference.mean()
        sites = zip(estimates.deviations, (estimates.n_people - 1).clip(0), in_reference, strict=True)
        return np.array(
            [
                scale_factors(deviation, dof, reference, -noise if is_part else noise, floor)
                for deviation, dof, is_part in sites
            ]
        )


def _site_means(
    estimates: SiteEstimates, options: Options, fixed_mean: np.ndarray | None = None
) -> np.ndarray:
    if "shrinkage" in options.skip:
        return estimates.means
    covariance, variance = estimates.mean_covariance, estimates.within_variance
    return shrink_means(estimates.means, covariance, variance, estimates.residuals, fixed_mean)
