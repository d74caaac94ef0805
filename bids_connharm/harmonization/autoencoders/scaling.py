"""The scale on which the networks see weights, and the site statistics that standardize their input."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
import torch
from scipy.ndimage import uniform_filter1d
from torch import Tensor, nn

from bids_connharm.core.edges import blocks, edge_ends
from bids_connharm.core.errors import InputError
from bids_connharm.core.folds import person_weights
from bids_connharm.core.state import SITE_EDGES, VALUE, Array, State, Stateful
from bids_connharm.harmonization.autoencoders.recipes import Recipe
from bids_connharm.harmonization.batch import Batch
from bids_connharm.harmonization.regression import TINY, covariate_slopes, edge_blocks, site_indicators
from bids_connharm.harmonization.validity import edges_of, empty_regions

# Each transform of the weights, and its inverse.
SCALES: dict[str, tuple[Callable, Callable]] = {
    "counts": (np.positive, np.positive),
    "log": (np.log1p, np.expm1),
    "roots": (np.sqrt, np.square),
}
TYPICAL_COUNT = 20  # Weights that are not counts are rescaled to have this median.
SPREAD_PRIOR_N = 20  # the weight, in people, of the prior that an edge has the spread of similar edges
# The next two are shares of the mean edge.
EDGE_FLOOR = 0.1  # added to an edge's value or spread where that is a divisor
MIN_SPREAD = 0.02  # added to every edge's standard deviation


class NetworkInput(NamedTuple):
    """Scans in the form that a network takes. All but ``sites`` have shape (n_scans, n_edges).

    Attributes
    ----------
    values
        The weights on the network's scale. Where not ``known``, the site's means.
    known
        False for missing edges, and for the edges of empty regions.
    deviations
        The standardized deviations from what site and covariates predict.
    effects
        The effects of the covariates.
    sites
        Each scan's site, counted from 0.
    """

    values: Tensor
    known: Tensor
    deviations: Tensor
    effects: Tensor
    sites: Tensor

    def mixed(self, others: "NetworkInput", replaced: Tensor) -> "NetworkInput":
        """These scans, with the ``replaced`` edges taken from other scans of the same sites."""
        return self._replace(
            values=torch.where(replaced, others.values, self.values),
            known=torch.where(replaced, others.known, self.known),
            deviations=torch.where(replaced, others.deviations, self.deviations),
        )


@dataclass
class Scaling(Stateful):
    """The statistics of the training scans that standardize a network's input and restore its output.

    Attributes
    ----------
    scale
        The name of the transform, in ``SCALES``.
    unit
        The weight that counts as one streamline.
    min_weight
        The smallest weight in a scan of the reference, at the 10th percentile over its scans. A harmonized
        weight below half of this becomes zero.
    reference
        Each site's share in the reference: 1 for a reference site, or else its share of the people.
    levels
        Each site's mean edge on the network's scale. The arrays below are in units of it.
    means, spreads, n_people
        Shape (n_sites, n_edges): the mean, the shrunk standard deviation, and the people behind them.
    slopes
        Shape (n_terms, n_edges): the effects of the covariates.
    """

    scale: str
    unit: float
    min_weight: float
    reference: np.ndarray
    levels: np.ndarray
    means: np.ndarray
    spreads: np.ndarray
    n_people: np.ndarray
    slopes: np.ndarray

    state = State(
        scale=("scale", VALUE),
        unit=("unit", VALUE),
        min_weight=("min_weight", VALUE),
        reference=("reference", Array("n_sites")),
        levels=("levels", Array("n_sites")),
        means=("means", SITE_EDGES),
        spreads=("spreads", SITE_EDGES),
        n_people=("n_people", SITE_EDGES),
        slopes=("slopes", Array(None, "n_edges")),
    )

    @classmethod
    def from_scans(cls, data: Batch, recipe: Recipe, reference_index: int | None) -> Self:
        membership = site_indicators(data.sites)
        by_site = membership.T * person_weights(data.scans)  # each scan's weight, in the row of its site
        if reference_index is None:
            reference = by_site.sum(1) / by_site.sum()
        else:
            reference = np.eye(len(by_site))[reference_index]
        unit, min_weight = _unit_and_min_weight(data.edges, reference[data.sites] > 0)
        forward, scan_blocks = SCALES[recipe.scale][0], list(blocks(*data.edges.shape))
        empty = np.concatenate([empty_regions(data.edges[rows]) for rows in scan_blocks])
        levels = np.ones(len(by_site))
        if recipe.site_layer:
            scan_means = [
                np.nanmean(forward(data.edges[rows].astype(float) / unit), 1) for rows in scan_blocks
            ]
            levels = by_site @ np.concatenate(scan_means) / by_site.sum(1)
        covariates = data.covariates if recipe.deviations else data.covariates[:, :0]
        first, second = edge_ends(empty.shape[1])
        statistics = []
        for part in edge_blocks(data.edges):
            values = forward(data.edges[:, part].astype(float) / unit) / levels[data.sites, None]
            values[empty[:, first[part]] | empty[:, second[part]]] = np.nan
            slopes = covariate_slopes(covariates, membership, values)
            statistics.append((*_moments(values - covariates @ slopes, by_site, data.sites), slopes))
        means, variances, n_people, slopes = (np.hstack(pieces) for pieces in zip(*statistics, strict=True))
        spreads = np.array([_shrunk_spread(*site) for site in zip(means, variances, n_people, strict=True)])
        arrays = (array.astype(np.float32) for array in (reference, levels, means, spreads, n_people, slopes))
        return cls(recipe.scale, unit, min_weight, *arrays)

    def to_values(self, batch: Batch) -> np.ndarray:
        """Convert weights to the network's scale. The edges of empty regions become NaN."""
        values = SCALES[self.scale][0](batch.edges / self.unit).astype(np.float32)
        empty = empty_regions(batch.edges)
        if empty.any():
            values[edges_of(empty)] = np.nan
        return values / self.levels[batch.sites, None]

    def to_weights(self, values: np.ndarray) -> np.ndarray:
        """Convert values on the network's scale to weights at the reference."""
        scaled = values.astype(float).clip(0) * float(self.reference @ self.levels)
        weights = SCALES[self.scale][1](scaled) * self.unit
        return np.where(weights < self.min_weight / 2, 0, weights)

    def reliability(self) -> np.ndarray:
        """For each site and edge, the share of its squared gap to the reference that is not noise."""
        shares, inverse_n = self.reference[:, None], 1 / self.n_people.clip(1e-3)
        # The sampling variance of a site's mean minus the reference's, which may include that site.
        noise = (1 - 2 * shares) * inverse_n + (shares**2 * inverse_n).sum(0)
        variances = (self.spreads**2 + self.reference @ self.spreads**2).sum(1) / 2
        squared_gaps = ((self.means - self.reference @ self.means) ** 2).sum(1) / variances
        signal = (squared_gaps - np.median(noise, 1)).clip(0)[:, None]
        return signal / (signal + noise).clip(TINY)


class Standardizer(nn.Module):
    """Holds a ``Scaling`` on the network's device, and turns a ``Batch`` into a ``NetworkInput``."""

    means: Tensor
    spreads: Tensor
    slopes: Tensor
    reliability: Tensor
    reference: Tensor  # each site's share in the reference, weighted by its level
    centre: Tensor  # each edge's mean over all sites
    width: Tensor  # each edge's standard deviation over all sites

    def __init__(self, scaling: Scaling) -> None:
        super().__init__()
        self.scaling = scaling
        means, spreads = scaling.means, scaling.spreads
        arrays = {
            "means": means,
            "spreads": spreads,
            "slopes": scaling.slopes,
            "reliability": scaling.reliability(),
            "reference": scaling.reference * scaling.levels / (scaling.reference @ scaling.levels),
            "centre": means.mean(0),
            "width": np.sqrt(means.var(0) + (spreads**2).mean(0)) + EDGE_FLOOR,
        }
        for name, array in arrays.items():
            self.register_buffer(name, torch.tensor(array, dtype=torch.float32), persistent=False)

    def forward(self, batch: Batch) -> NetworkInput:
        device = self.means.device
        values = torch.from_numpy(self.scaling.to_values(batch)).to(device)
        sites = torch.tensor(batch.sites, device=device)
        covariates = batch.covariates[:, : len(self.slopes)]
        effects = torch.tensor(covariates, dtype=torch.float32, device=device) @ self.slopes
        expected, known = self.means.index_select(0, sites) + effects, ~values.isnan()
        deviations = ((values - expected) / self.spreads.index_select(0, sites)).nan_to_num_(0)
        if not known.all():
            values = values.where(known, expected.relu())
        return NetworkInput(values, known, deviations, effects, sites)


def _unit_and_min_weight(edges: np.ndarray, in_reference: np.ndarray) -> tuple[float, float]:
    """The ``unit`` and ``min_weight`` of a ``Scaling``. The unit is 1 if the weights are whole numbers."""
    medians, minima, whole_numbers = [], [], True
    for scan in edges:
        present = scan[scan > 0]
        if not len(present):
            raise InputError("Some scans have no SC edge at all. Leave them out of the fit.")
        medians.append(np.median(present))
        minima.append(present.min())
        whole_numbers = whole_numbers and np.array_equal(present, present.round())
    unit = 1.0 if whole_numbers else float(np.median(medians)) / TYPICAL_COUNT
    return unit, float(np.quantile(np.array(minima)[in_reference], 0.1))


def _moments(values: np.ndarray, by_site: np.ndarray, sites: np.ndarray) -> tuple[np.ndarray, ...]:
    """Each site's means, variances and numbers of people. An edge that it lacks gets the pooled mean."""
    known = ~np.isnan(values)
    n_people, sums = by_site @ known, by_site @ np.where(known, values, 0)
    pooled = sums.sum(0) / n_people.sum(0).clip(1e-9)
    means = np.where(n_people > 0, sums / n_people.clip(1e-9), pooled)
    squares = by_site @ np.where(known, values - means[sites], 0) ** 2
    return means, squares / (n_people - 1).clip(1), n_people


def _shrunk_spread(means: np.ndarray, variances: np.ndarray, n_people: np.ndarray) -> np.ndarray:
    """One site's standard deviations, each shrunk toward a moving average over edges of similar mean."""
    spreads, order = np.sqrt(variances), np.argsort(means, kind="stable")
    dof, window = (n_people - 1).clip(0), max(9, len(means) // 50)
    trend = np.empty_like(spreads)
    trend[order] = uniform_filter1d((dof * spreads)[order], window) / uniform_filter1d(
        dof[order] + 1e-9, window
    )
    shrunk = (dof * spreads + SPREAD_PRIOR_N * trend) / (dof + SPREAD_PRIOR_N)
    return shrunk + MIN_SPREAD * means.clip(0).mean()
