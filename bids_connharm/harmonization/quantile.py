"""Distribution matching: each site's quantiles of each edge are moved onto the reference's."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from bids_connharm.core.state import COVARIATE_EDGES, EDGES, Array, State
from bids_connharm.harmonization.base import Harmonizer
from bids_connharm.harmonization.batch import Batch
from bids_connharm.harmonization.regression import (
    covariate_slopes,
    describe_linear_scale,
    describe_support,
    edge_blocks,
    log_weights,
    reference_estimate,
    reference_support,
    shrink_unsupported,
    site_indicators,
    site_support,
    to_linear_scale,
)

PROBABILITIES = np.linspace(0.05, 0.95, 10)  # of the quantiles that are matched


@dataclass(repr=False, eq=False)
class QuantileMatching(Harmonizer):
    """Quantile matching, ``"quantile"``: gives each edge the same distribution at every site.

    Log weights (SC) or Fisher z (FC), less the covariate effects, go through a monotone map that is linear
    between ten quantiles, from 5% to 95%. Absent edges stay absent. A site needs five people to be modelled.

    Parameters
    ----------
    modality, reference_site, covariates, target, fit_on, seed
        See :class:`Harmonizer`.

    Attributes
    ----------
    quantiles_, shifts_ : ndarray of shape (n_modelled_sites, 10, n_edges)
        Each site's quantiles, and what is added to a value at each.
    reference_ : ndarray of shape (10, n_edges)
        The quantiles of the reference site, or their average over sites.
    slopes_ : ndarray of shape (n_terms, n_edges)
        The effects of the standardized covariates.

    See Also
    --------
    Harmonizer : The methods and fitted attributes that all harmonizers have.

    References
    ----------
    Zhou, Z., Fischl, B. and Aganj, I. (2025). Harmonization of structural brain connectivity through
    distribution matching. *Human Brain Mapping* 46(9), e70257. https://doi.org/10.1002/hbm.70257
    """

    description = (
        "The distribution of each edge at each site was matched to a common one [@zhou2025], by a monotone "
        "map between ten empirical quantiles, from 5% to 95%."
    )
    min_people: ClassVar[int] = 5
    block_cells: ClassVar[int] = 2**17

    method_state = State(
        slopes=("slopes_", COVARIATE_EDGES),
        quantiles=("quantiles_", Array("n_sites", "n_quantiles", "n_edges")),
        reference=("reference_", Array("n_quantiles", "n_edges")),
        reference_support=("reference_support_", EDGES),
        shifts=("shifts_", Array("n_sites", "n_quantiles", "n_edges")),
    )

    def _steps(self) -> Iterator[str]:
        yield self.description
        yield (
            "Present weights were taken as logarithms."
            if self.modality == "sc"
            else describe_linear_scale("fc")
        )
        yield from self._covariate_steps()
        if self.modality == "sc" or not self.estimable_.all() or (self.reference_support_ < 1).any():
            yield describe_support()

    def _fit(self, data: Batch) -> None:
        membership = site_indicators(data.sites)
        parts = (self._values(data.edges[:, part]) for part in edge_blocks(data.edges))
        self.slopes_ = np.hstack([covariate_slopes(data.covariates, membership, values) for values in parts])
        self.quantiles_, counts, support = self._site_quantiles(data)
        self.reference_ = reference_estimate(self.quantiles_, counts[:, None], self._reference_index)
        self.reference_support_ = reference_support(support, self._reference_index)
        self.shifts_ = shrink_unsupported(self.reference_ - self.quantiles_, support, self.reference_support_)

    def _add_sites(self, data: Batch) -> None:
        quantiles, _, support = self._site_quantiles(data)
        self.quantiles_ = np.vstack([self.quantiles_, quantiles])
        shifts = shrink_unsupported(self.reference_ - quantiles, support, self.reference_support_)
        self.shifts_ = np.vstack([self.shifts_, shifts])

    def _adjust(self, batch: Batch) -> np.ndarray:
        values = self._values(batch.edges)
        residuals = values - batch.covariates @ self.slopes_
        for site in np.unique(batch.sites):
            rows = batch.sites == site
            values[rows] += _interpolate(residuals[rows], self.quantiles_[site], self.shifts_[site])
        return np.where(batch.edges == 0, 0, np.exp(values)) if self.modality == "sc" else np.tanh(values)

    def _values(self, edges: np.ndarray) -> np.ndarray:
        return log_weights(edges) if self.modality == "sc" else to_linear_scale(edges, "fc")

    def _site_quantiles(self, data: Batch) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Each site's quantiles of each edge, the number of scans behind them, and their support."""
        membership = site_indicators(data.sites)
        quantiles = np.empty((membership.shape[1], len(PROBABILITIES), data.edges.shape[1]))
        counts = np.empty((membership.shape[1], data.edges.shape[1]))
        for part in edge_blocks(data.edges):
            residuals = self._values(data.edges[:, part]) - data.covariates @ self.slopes_[:, part]
            counts[:, part] = membership.T @ ~np.isnan(residuals)
            quantiles[..., part] = [_quantiles(residuals[rows]) for rows in membership.T > 0]
        return quantiles, counts, site_support(counts, membership.sum(0))


def _quantiles(values: np.ndarray) -> np.ndarray:
    """``np.nanquantile`` of each column, without its slow loop over columns; zero if all are NaN."""
    ordered = np.sort(values, axis=0)
    position = PROBABILITIES[:, None] * ((~np.isnan(values)).sum(0) - 1).clip(0)
    below = np.take_along_axis(ordered, np.floor(position).astype(int), 0)
    above = np.take_along_axis(ordered, np.ceil(position).astype(int), 0)
    return np.nan_to_num(below + position % 1 * (above - below))


def _interpolate(values: np.ndarray, knots: np.ndarray, shifts: np.ndarray) -> np.ndarray:
    """``np.interp`` with knots for each column. A value on tied knots gets the midpoint of their shifts."""
    edge, last = np.arange(knots.shape[1]), len(knots) - 1
    n_below = np.sum([knot < values for knot in knots], axis=0, dtype=np.int8)
    n_at_or_below = np.sum([knot <= values for knot in knots], axis=0, dtype=np.int8)
    on_knot = n_at_or_below > n_below
    low = np.where(on_knot, n_below, n_below - 1).clip(0, last)
    high = np.where(on_knot, n_at_or_below - 1, n_below).clip(0, last)
    start, width = knots[low, edge], knots[high, edge] - knots[low, edge]
    share = np.divide(values - start, width, out=np.full(values.shape, 0.5), where=width > 0)
    return (1 - share) * shifts[low, edge] + share * shifts[high, edge]
