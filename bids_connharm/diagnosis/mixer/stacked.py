"""Applying the mixer of release 0.1.0, which stacked a ridge model for each of several views.

Saved models still hold it. It is no longer fitted.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from bids_connharm.core.cohort import Cohort
from bids_connharm.core.correlations import spectral
from bids_connharm.core.edges import MODALITIES, blocks, to_edges
from bids_connharm.core.state import VALUE, Array, DictOf, ListOf, Part, State, Stateful
from bids_connharm.diagnosis.features import positive_definite_fc, relative_log_weights
from bids_connharm.diagnosis.mixer.explanations import VarianceShares, variance_share_tables
from bids_connharm.diagnosis.mixer.wavelets import ConnectomeTemplate, Harmonics, profile_similarity
from bids_connharm.diagnosis.ridge import LinearHead

DESCRIPTION = (
    "The model was an adaptation of the scattering mixer [@dan2024]. Heat wavelets [@hammond2011] of each "
    "person's structural graph (without one, of the mean functional graph) gave several sets of features, "
    "with functional connectivity in the tangent space [@varoquaux2010]. A ridge model was fitted within "
    "sites to each set, and the models were stacked."
)
# The branch of the current mixer whose features are most like each view's.
NEAREST_BRANCH = {
    "function": "function",
    "scattered": "function",
    "structure": "structure",
    "coupling": "coupling",
}


@dataclass(frozen=True)
class BaseLearner(VarianceShares):
    """A linear head on one view. ``branch`` holds that view's name and its wavelet scale."""

    name: str
    branch: dict
    head: LinearHead

    state = State(
        VarianceShares.state, name=("name", VALUE), branch=("branch", VALUE), head=("head", Part(LinearHead))
    )


@dataclass(frozen=True)
class StackedHead(Stateful):
    """The base learners, and their weights for a scan with ``"sc"``, ``"fc"`` or ``"sc+fc"``."""

    learners: list[BaseLearner]
    stacking_weights: dict[str, np.ndarray]
    learner_shares: np.ndarray

    state = State(
        base_learners=("learners", ListOf(Part(BaseLearner), "n_learners")),
        stacking_weights=("stacking_weights", DictOf(Array("n_learners"))),
        learner_shares=("learner_shares", Array("n_learners")),
    )

    @property
    def weights(self) -> dict[str, np.ndarray]:
        """Approximate weights of the current mixer's branches, for it to start from."""
        weights: dict[str, np.ndarray] = {}
        stacking = self.stacking_weights[max(self.stacking_weights, key=len)]
        for learner, share in zip(self.learners, stacking, strict=True):
            branch = NEAREST_BRANCH.get(learner.branch["view"])
            if branch:
                weights[branch] = weights.get(branch, 0) + share * learner.head.weights
        return weights

    def scores(self, cohort: Cohort, template: ConnectomeTemplate, device: str) -> np.ndarray:
        stacking = np.zeros((len(cohort), len(self.learners)))
        for key in sorted(self.stacking_weights, key=len):
            has_all = np.all([cohort.has(modality) for modality in MODALITIES if modality in key], axis=0)
            stacking[has_all] = self.stacking_weights[key]
        scores = []
        for rows in blocks(len(cohort), cohort.atlas.n_edges):
            scans = cohort.take(rows)
            by_learner = [
                learner.head.scores(_view(scans, template, learner.branch["view"], learner.branch["scale"]))
                for learner in self.learners
            ]
            scores.append(np.einsum("lno,nl->no", by_learner, stacking[rows]))
        return np.vstack(scores)

    def coupling(self, cohort: Cohort, template: ConnectomeTemplate, device: str) -> np.ndarray:
        parts = (cohort.take(rows) for rows in blocks(len(cohort), cohort.atlas.n_edges))
        return np.vstack([_view(scans, template, "coupling", 0.5) for scans in parts])

    def tables(self, cohort: Cohort, outputs: Sequence) -> dict[str, pd.DataFrame]:
        names = [learner.name for learner in self.learners]
        return variance_share_tables(cohort, names, self.learner_shares, self.learners)


def _view(cohort: Cohort, template: ConnectomeTemplate, view: str, scale: float) -> np.ndarray:
    """The features of one view, of shape (n_scans, n_edges or n_regions)."""
    mean_kernel = Harmonics.from_graphs(template.graph[None]).heat_kernel(scale)

    def own_kernel() -> np.ndarray:
        return Harmonics.from_graphs(template.graphs(cohort)).heat_kernel(scale)

    def tangent(filtered: bool = False) -> np.ndarray:
        assert template.fc is not None
        mean, signals = positive_definite_fc(template.fc), template.signals(cohort)
        if filtered:
            kernel = own_kernel()
            mean, signals = mean_kernel @ mean @ mean_kernel, kernel @ signals @ kernel
        whitener = spectral(mean, lambda eigenvalues: eigenvalues**-0.5)
        return spectral(whitener @ signals @ whitener, np.log)

    match view:
        case "structure":
            return relative_log_weights(template.graphs(cohort) ** 2)
        case "wavelets":
            return np.log1p(to_edges(own_kernel()).clip(0) * len(cohort.atlas) / scale)
        case "coupling":
            return np.nan_to_num(profile_similarity(own_kernel() - mean_kernel, tangent()))
        case "smoothed":
            return to_edges(mean_kernel @ tangent() @ mean_kernel)
    return to_edges(tangent(filtered=view == "scattered"))
