"""Applies the default harmonizers that release 0.1.0 fitted, which ``model_format_1`` converts.

They read each scan's own covariates. A site that is added to one is estimated by today's stages, against the
stored reference; for FC, on the edges alone.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np

from bids_connharm.core.cohort import Cohort
from bids_connharm.core.correlations import fisher_z
from bids_connharm.core.edges import Modality, edge_ends, to_matrices
from bids_connharm.core.errors import InputError
from bids_connharm.core.state import (
    COVARIATE_EDGES,
    EDGES,
    VALUE,
    Array,
    ListOf,
    Maybe,
    OneOf,
    Part,
    State,
    Stateful,
)
from bids_connharm.harmonization import make_harmonizer
from bids_connharm.harmonization.base import Harmonizer
from bids_connharm.harmonization.batch import Batch
from bids_connharm.harmonization.bayes.base import BayesHarmonizer
from bids_connharm.harmonization.bayes.location_scale import LocationScale, Options
from bids_connharm.harmonization.bayes.neighbours import HubRegression
from bids_connharm.harmonization.bayes.roots import root_residuals
from bids_connharm.harmonization.bayes.sc import BayesSC
from bids_connharm.harmonization.regression import TINY

STRENGTH_FLOOR = 0.1  # added to each region's strength in a ratio, as a share of the mean strength


@dataclass(frozen=True)
class RegionalGain(Stateful):
    """Predicts an edge from the strengths of its two regions.

    Attributes
    ----------
    strengths
        The site's mean strength of each region.
    weights
        What is added to each edge if the strength of one of its regions doubles.
    """

    strengths: np.ndarray
    weights: np.ndarray

    state = State(
        strengths=("strengths", Array("n_regions")),
        weights=("weights", EDGES),
    )

    def __call__(self, residuals: np.ndarray) -> np.ndarray:
        first, second = edge_ends(len(self.strengths))
        excess = to_matrices(residuals).sum(-1)
        gains = (excess / (self.strengths + STRENGTH_FLOOR * self.strengths.mean() + TINY)).clip(-1, 1)
        # The whole brain's excess is in both regions of an edge, and must count only once.
        gains -= excess.sum(1, keepdims=True) / (2 * self.strengths.sum() + TINY)
        return (gains.take(first, 1) + gains.take(second, 1)) * self.weights


class Released(BayesHarmonizer):
    """What the released SC and FC methods share. The first ``n_released_sites_`` were fitted by 0.1.0."""

    location_scale_: LocationScale
    scan_effects_: np.ndarray
    n_released_sites_: int

    method_state = State(
        location_scale=("location_scale_", Part(LocationScale)),
        scan_effects=("scan_effects_", COVARIATE_EDGES),
        n_released_sites=("n_released_sites_", VALUE),
    )

    @property
    def transform_columns(self) -> list[str]:
        return [term.name for term in self.coder_.terms_]

    def fit(self, cohort: Cohort, y: object = None) -> Self:
        raise InputError("A harmonizer of release 0.1.0 cannot be refitted. Fit a sklearn.base.clone of it.")

    def __sklearn_clone__(self) -> Harmonizer:
        return make_harmonizer(**self.get_params(deep=False))

    def _steps(self) -> Iterator[str]:
        yield self.description
        if self.kept_columns:
            yield f"The effects of {', '.join(self.kept_columns)} were kept."
        added = self.modelled_sites_[self.n_released_sites_ :]
        if added:
            yield f"Site {', '.join(added)} was estimated later, by a newer version, against that reference."


class ReleasedSC(Released, BayesSC):
    """``bayes-sc`` of release 0.1.0. Its thresholds are roots, and below them an edge gets its fill."""

    fills_: list[np.ndarray]
    neighbours_: list[RegionalGain | HubRegression | None]

    description = (
        "With the method of release 0.1.0, site differences in the location and scale of each edge's "
        "square-root weight were estimated by weighted regression, shrunk by empirical Bayes, and removed. "
        "Individual deviations were damped on edges where a site's mean lay far from the reference mean, and "
        "the presence of each edge was matched by rank."
    )
    method_state = State(
        BayesSC.method_state | Released.method_state,
        fills=("fills_", ListOf(EDGES)),
        neighbours=(
            "neighbours_",
            ListOf(Maybe(OneOf(regional_gain=RegionalGain, hub_regression=HubRegression))),
        ),
    )

    def _adjust(self, batch: Batch) -> np.ndarray:
        adjusted, model = np.empty(batch.edges.shape), self.location_scale_
        is_added = batch.sites >= self.n_released_sites_
        adjusted[is_added] = super()._adjust(batch.take(is_added))
        for row in np.flatnonzero(~is_added):
            site, effects = batch.sites[row], batch.covariates[row] @ self.scan_effects_
            gain, mean, neighbours = (
                self.maps_[site].gain,
                model.means[site] + effects,
                self.neighbours_[site],
            )
            roots = np.sqrt(batch.edges[row], dtype=float) / gain
            moved = model.reference_mean + effects + model.slopes[site] * (roots - mean)
            if neighbours:
                moved += neighbours(root_residuals(batch.edges[[row]], gain, mean, self.zero_is_lowest_))[0]
            moved = moved.clip(self.min_root_ / self.reference_gain_)
            present = roots > self.maps_[site].threshold
            adjusted[row] = (self.reference_gain_ * np.where(present, moved, self.fills_[site])) ** 2
        return adjusted


@dataclass(repr=False, eq=False)
class ReleasedFC(Released):
    """``bayes-fc`` of release 0.1.0, a location-scale model of Fisher z."""

    modality: Modality = "fc"

    description = (
        "With the method of release 0.1.0, site differences in the location and scale of each edge's Fisher "
        "z were estimated by weighted regression, shrunk by empirical Bayes, and removed."
    )
    method_state = State(BayesHarmonizer.method_state | Released.method_state)

    def _add_site(self, data: Batch) -> None:
        def get_edges(part: slice | np.ndarray) -> np.ndarray:
            return fisher_z(data.edges[:, part].astype(np.float32))

        design = self._added_design(data, get_edges)
        estimates = design.estimate(get_edges, self.atlas_.n_edges, self.location_scale_.effects)
        self.location_scale_.add_site(estimates, design, Options())

    def _adjust(self, batch: Batch) -> np.ndarray:
        effects = (batch.sites < self.n_released_sites_)[:, None] * (batch.covariates @ self.scan_effects_)
        return np.tanh(
            self.location_scale_.apply(fisher_z(batch.edges.astype(float)) - effects, batch.sites) + effects
        )
