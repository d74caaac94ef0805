"""Ridge models on tangent-space FC, on log SC, or on both."""

from dataclasses import dataclass

import numpy as np

from bids_connharm.core.cohort import Cohort
from bids_connharm.core.state import VALUE, ListOf, OneOf, Part, State
from bids_connharm.diagnosis.base import Classifier
from bids_connharm.diagnosis.features import LogWeights, TangentSpace, total_variance
from bids_connharm.diagnosis.ridge import LinearHead
from bids_connharm.diagnosis.site_offsets import HeldOutScores
from bids_connharm.diagnosis.target import TrainingLabels


@dataclass(repr=False, eq=False)
class TangentScRidge(Classifier):
    """Ridge regression on tangent-space FC and log SC (``"tangent-sc"``).

    The features are those of :class:`ScRidge` and :class:`TangentRidge`, scaled to the same total variance.
    The model is fitted within sites, and its penalty is chosen by leaving out one person or family at a
    time. See :class:`Classifier` for the parameters, the methods and the other attributes.

    Attributes
    ----------
    head_ : object
        The linear model. ``head_.weights`` has shape (n_features, n_outputs), with the edges of each of
        ``modalities_`` in turn.
    scales_ : list of float
        What the features of each modality are divided by.

    References
    ----------
    Varoquaux, G., Baronnet, F., Kleinschmidt, A., Fillard, P. and Thirion, B. (2010). Detection of brain
    functional-connectivity difference in post-stroke patients using group-level covariance modeling. MICCAI,
    200-208. https://doi.org/10.1007/978-3-642-15705-9_25
    """

    description = (
        "A ridge model was fitted to tangent-space functional connectivity [@varoquaux2010] and log "
        "structural weights, with its penalty chosen by leaving out one training person or family at a time."
    )

    state = State(
        Classifier.state,
        maps=("maps_", ListOf(OneOf(tangent_space=TangentSpace, log_weights=LogWeights), "n_modalities")),
        scales=("scales_", ListOf(VALUE, "n_modalities")),
        head=("head_", Part(LinearHead)),
    )

    def _fit(self, cohort: Cohort, labels: TrainingLabels) -> HeldOutScores:
        self.maps_ = [
            TangentSpace.fit(edges) if modality == "fc" else LogWeights.fit(edges)
            for modality, edges in cohort.edges.items()
        ]
        by_modality = self._features_by_modality(cohort)
        self.scales_ = [total_variance(features) ** 0.5 or 1.0 for features in by_modality]
        features = self._scale_and_join(by_modality)
        self.head_, solution = LinearHead.fit(features, labels)
        return HeldOutScores(solution.held_out, self.head_.scores(features), labels)

    def _raw_scores(self, cohort: Cohort) -> np.ndarray:
        features = self._scale_and_join(self._features_by_modality(cohort))
        return self.head_.scores(features)

    def _features_by_modality(self, cohort: Cohort) -> list[np.ndarray]:
        pairs = zip(self.maps_, cohort.edges.values(), strict=True)
        return [feature_map.transform(edges) for feature_map, edges in pairs]

    def _scale_and_join(self, by_modality: list[np.ndarray]) -> np.ndarray:
        """Scales in place, and does not copy a single modality, to save memory."""
        for features, scale in zip(by_modality, self.scales_, strict=True):
            features /= scale
        return by_modality[0] if len(by_modality) == 1 else np.hstack(by_modality)


@dataclass(repr=False, eq=False)
class TangentRidge(TangentScRidge):
    """Ridge regression on tangent-space FC (``"tangent"``).

    FC is shrunk halfway to the identity and whitened by the training mean. The upper triangle of its matrix
    logarithm gives the features. See :class:`TangentScRidge` for the fit and its attributes, and
    :class:`Classifier` for the parameters and methods.

    References
    ----------
    Varoquaux, G., Baronnet, F., Kleinschmidt, A., Fillard, P. and Thirion, B. (2010). Detection of brain
    functional-connectivity difference in post-stroke patients using group-level covariance modeling. MICCAI,
    200-208. https://doi.org/10.1007/978-3-642-15705-9_25
    """

    description = "A ridge model was fitted to tangent-space functional connectivity [@varoquaux2010]."
    modalities = ("fc",)


@dataclass(repr=False, eq=False)
class ScRidge(TangentScRidge):
    """Ridge regression on log SC (``"sc-linear"``).

    An edge of weight w gives the feature log(1 + w / m), where m is the geometric mean of that scan's
    positive weights, so the unit of SC does not matter. See :class:`TangentScRidge` for the fit and its
    attributes, and :class:`Classifier` for the parameters and methods.
    """

    description = "A ridge model was fitted to log structural weights."
    modalities = ("sc",)
