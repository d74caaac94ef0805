"""Log-Euclidean metric learning."""

from dataclasses import dataclass

import numpy as np
import torch
from scipy.spatial.distance import cdist

from bids_connharm.core.state import Array, State
from bids_connharm.diagnosis.baselines.lbfgs import minimize
from bids_connharm.diagnosis.baselines.riemannian import RiemannianClassifier, class_means, log_fc
from bids_connharm.diagnosis.target import TrainingLabels

N_PAIRS = 500  # of scans, drawn at random
# Pairs of one class should be this many standard deviations nearer than the average pair; others, further.
MARGIN = 0.5
N_ITERATIONS = 30


@dataclass(repr=False, eq=False)
class Leml(RiemannianClassifier):
    """Log-Euclidean metric learning (``"leml"``).

    The squared distance between two scans is tr(Q D D), where D is the difference between the matrix
    logarithms of their shrunk FC. Q is learned from random pairs of scans, so that those of one class are
    near and others far, while it stays close to the identity in LogDet divergence. A scan is assigned to the
    class with the nearest mean. It cannot predict a continuous target. See :class:`Classifier` for the
    parameters, the methods and the other attributes.

    Attributes
    ----------
    factor_ : numpy.ndarray of shape (n_regions, n_regions)
        The learned metric: Q is ``factor_.T @ factor_``.
    centres_ : numpy.ndarray of shape (n_classes, n_regions, n_regions)
        The mean logarithm in each of ``classes_``.

    References
    ----------
    Huang, Z., Wang, R., Shan, S., Li, X. and Chen, X. (2015). Log-Euclidean metric learning on symmetric
    positive definite manifold with application to image set classification. International Conference on
    Machine Learning.
    """

    description = (
        "A log-Euclidean metric [@huang2015] was learned on shrunk functional connectivity, and scans were "
        "assigned to the class with the nearest mean."
    )

    state = State(
        RiemannianClassifier.state,
        factor=("factor_", Array("n_regions", "n_regions")),
        centres=("centres_", Array("n_outputs", "n_regions", "n_regions")),
    )

    def _matrices(self, fc: np.ndarray) -> np.ndarray:
        return log_fc(fc)

    def _learn(self, matrices: np.ndarray, labels: TrainingLabels) -> None:
        rng = np.random.default_rng(self.seed)
        pairs = rng.choice(len(labels), (N_PAIRS, 2), p=labels.weights / labels.weights.sum())
        first, second = pairs[labels.groups[pairs[:, 0]] != labels.groups[pairs[:, 1]]].T
        alike = labels.codes[first] == labels.codes[second]
        squares = np.empty((len(alike), *matrices.shape[1:]))
        for square, one, other in zip(squares, first, second, strict=True):
            square[...] = np.linalg.matrix_power(matrices[one] - matrices[other], 2)
        self.factor_ = learn_metric(squares, alike)
        self.centres_ = class_means(matrices, labels)

    def _scores(self, matrices: np.ndarray) -> np.ndarray:
        scans, centres = ((self.factor_ @ logs).reshape(len(logs), -1) for logs in (matrices, self.centres_))
        return -cdist(scans, centres, "sqeuclidean")


def learn_metric(squares: np.ndarray, alike: np.ndarray) -> np.ndarray:
    """A factor of Q, from the squared differences of pairs of logarithms, and which pairs share a class.

    It minimizes the LogDet divergence of Q from the identity, plus that of each pair's distance from its
    bound where the bound is not met.
    """
    flat_squares, initial = torch.from_numpy(squares).flatten(1), np.einsum("pii->p", squares)
    bounds = torch.from_numpy(initial.mean() + np.where(alike, -MARGIN, MARGIN) * initial.std())
    is_upper_bound = torch.from_numpy(alike)

    def loss(factor: torch.Tensor) -> torch.Tensor:
        metric = factor.T @ factor
        ratios = flat_squares @ metric.flatten() / bounds
        slack = torch.where(is_upper_bound, ratios.clamp(min=1), ratios.clamp(1e-6, 1))
        return metric.trace() - metric.logdet() + (slack - slack.log() - 1).sum()

    identity = np.eye(squares.shape[1])
    return minimize(loss, identity, N_ITERATIONS) if (bounds > 0).all() else identity
