"""Between-site variance, summed over features, with its jackknife interval and permutation test.

Everything is computed from the scans' inner products, so the cost does not grow with the number of edges.
"""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy.linalg import orth

from bids_connharm.core.edges import CACHED_CELLS, blocks

JACKKNIFE_GROUPS = 20  # groups of people, each left out in turn
SITE_PERMUTATIONS = 999
Z_95 = 1.96  # the half-width of a 95% interval, in standard errors


@dataclass(frozen=True)
class VarianceComponents:
    """Variance between and within sites. Each array holds the estimate, then its jackknife replicates."""

    between: np.ndarray
    within: np.ndarray
    n_people: int


class SiteAnova:
    """An analysis of variance by site, adjusted for ``covariates`` of shape (n_scans, n_terms).

    If anyone has several scans, an intercept for each person replaces the covariates, so that sites are
    compared within people. They are then adjusted only for ``time``, the terms that code the visit.
    """

    def __init__(self, scans: pd.DataFrame, covariates: np.ndarray, time: np.ndarray | None = None) -> None:
        sites = pd.get_dummies(scans["site"]).to_numpy(float)
        # People are numbered site by site, which spreads each site over the jackknife groups.
        people = pd.Index(scans.sort_values("site", kind="stable")["participant_id"].unique())
        person = people.get_indexer(scans["participant_id"])
        self.n_people = len(people)
        if self.n_people < len(scans):
            nuisance = np.eye(self.n_people)[person]
            if time is not None:
                nuisance = np.hstack([nuisance, time])
        else:
            nuisance = np.column_stack([np.ones(len(scans)), covariates])
        group = person % JACKKNIFE_GROUPS
        self._full = _Projections(np.ones(len(scans), bool), sites, nuisance)
        self._jackknife = [_Projections(group != left_out, sites, nuisance) for left_out in np.unique(group)]
        self.estimable = self._full.estimable
        self._members = pd.get_dummies(scans["site"])

    def variances(self, products: np.ndarray) -> VarianceComponents:
        """Estimate by Henderson's method III, which is unbiased and so can give a negative variance."""
        between, within = np.transpose([part.variances(products) for part in (self._full, *self._jackknife)])
        return VarianceComponents(between, within, self.n_people)

    def site_distances(self, products: np.ndarray) -> dict[str, VarianceComponents]:
        """For each site, the squared distance of its mean from that of all other scans, as ``between``."""
        parts, members = (self._full, *self._jackknife), self._members.to_numpy(float)
        squares = np.transpose([part.squared_distances(products, members) for part in parts])
        within = self.variances(products).within
        return {
            site: VarianceComponents(between, within, int(n_people))
            for (site, n_people), between in zip(self._members.sum().items(), squares, strict=True)
        }

    def permuted_f(self, products: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """The observed pseudo-F of site, then its values with the nuisance model's residuals permuted."""
        full, n_scans = self._full, len(products)
        residual_maker = np.eye(n_scans) - full.nuisance @ full.nuisance.T
        residuals = residual_maker @ products @ residual_maker
        basis, n_nuisance = np.hstack([full.nuisance, full.sites]), full.nuisance.shape[1]
        orders = np.tile(np.arange(n_scans), (1 + SITE_PERMUTATIONS, 1))
        rng.permuted(orders[1:], axis=1, out=orders[1:])
        squares = np.empty((len(orders), basis.shape[1]))
        for block in blocks(len(orders), basis.size, CACHED_CELLS):
            side_by_side = basis[orders[block].T].reshape(n_scans, -1)
            squares[block] = _sums_of_squares(residuals, side_by_side).reshape(-1, basis.shape[1])
        with np.errstate(divide="ignore", invalid="ignore"):
            ratio = squares[:, n_nuisance:].sum(1) / (residuals.trace() - squares.sum(1))
        return ratio * full.residual_df / full.sites.shape[1]


class _Projections:
    """Orthonormal bases of the model's terms, on the scans that the mask ``included`` selects.

    ``nuisance`` spans the covariates, ``sites`` what site adds to them, and ``site_means`` site alone.
    """

    def __init__(self, included: np.ndarray, sites: np.ndarray, nuisance: np.ndarray) -> None:
        self.included = included
        self.nuisance = orth(nuisance * included[:, None], rcond=1e-8)
        sites = sites[:, sites[included].any(0)] * included[:, None]
        self.site_means = sites / np.sqrt(sites.sum(0))
        adjusted_sites = sites - self.nuisance @ (self.nuisance.T @ sites)
        vectors, singular_values, _ = np.linalg.svd(adjusted_sites, full_matrices=False)
        self.sites = vectors[:, singular_values > 1e-6]
        # The coefficient of the between-site variance in the expected sum of squares of site.
        self.site_coefficient = (singular_values**2).sum()
        self.residual_df = included.sum() - self.nuisance.shape[1] - self.sites.shape[1]
        self.estimable = bool(self.residual_df > 0 and self.sites.shape[1] > 0)

    def variances(self, products: np.ndarray) -> tuple[float, float]:
        """The variance between sites and that within them."""
        if not self.estimable:
            return np.nan, np.nan
        total = products.diagonal()[self.included].sum()
        by_site, by_nuisance, by_site_means = (
            _sums_of_squares(products, basis).sum() for basis in (self.sites, self.nuisance, self.site_means)
        )
        expected_by_chance = self.sites.shape[1] * (total - by_nuisance - by_site) / self.residual_df
        within = (total - by_site_means) / (self.included.sum() - self.site_means.shape[1])
        return (by_site - expected_by_chance) / self.site_coefficient, within

    def squared_distances(self, products: np.ndarray, members: np.ndarray) -> np.ndarray:
        """The squared effect of being at each site, less its sampling error, and so without bias.

        The error comes from each scan's own residual (HC2), since a noisy site would otherwise seem far off.
        """
        indicators = members * self.included[:, None]
        contrasts = indicators - self.nuisance @ (self.nuisance.T @ indicators)
        sizes = np.square(contrasts).sum(0)
        basis = np.hstack([self.nuisance, self.sites])
        fitted = products @ basis
        residual_squares = products.diagonal() - ((2 * fitted - basis @ (basis.T @ fitted)) * basis).sum(1)
        residual_df = self.included * (1 - np.square(basis).sum(1))
        with np.errstate(divide="ignore", invalid="ignore"):
            pooled = residual_squares[self.included].sum() / self.residual_df  # for a scan alone at its site
            noise = np.where(residual_df > 1e-6, residual_squares / residual_df, pooled)
            squares = (_sums_of_squares(products, contrasts) - noise @ np.square(contrasts)) / sizes**2
        return np.where(self.estimable & (sizes > 1e-6), squares, np.nan)


def _sums_of_squares(products: np.ndarray, basis: np.ndarray) -> np.ndarray:
    """The sum of squares that each basis vector explains."""
    return np.einsum("ij,ij->j", basis, products @ basis)


def site_effect_p_value(permuted_f: list[np.ndarray]) -> float:
    """Test the sum of the pseudo-F statistics that ``SiteAnova.permuted_f`` gave for each half."""
    if not permuted_f:
        return np.nan
    statistics = np.sum(permuted_f, axis=0)
    observed = statistics[0]
    if np.isnan(observed):
        return np.nan
    return float((statistics >= observed * (1 - 1e-9)).mean())  # Rounding error must not break a tie.


def pooled_ratio(numerators: list[np.ndarray], denominators: list[np.ndarray]) -> tuple[float, float, float]:
    """The ratio of two estimates that are summed over the halves, and the ends of its 95% interval.

    Each array holds one half's estimate, then its jackknife replicates. The halves are not independent,
    since each trained the other's model, so their standard errors are added as if fully correlated.
    """
    total = sum(values[0] for values in denominators)
    if np.isnan(total) or total <= 0:
        return np.nan, np.nan, np.nan
    ratio = sum(values[0] for values in numerators) / total
    replicates = [(top - ratio * bottom)[1:] for top, bottom in zip(numerators, denominators, strict=True)]
    margin = Z_95 * sum(np.sqrt((len(values) - 1) * values.var()) for values in replicates) / total
    return ratio, ratio - margin, ratio + margin
