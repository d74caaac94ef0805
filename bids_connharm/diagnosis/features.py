"""Transforms of SC and FC that the classifiers share. Missing edges are imputed with the training mean."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.linalg.lapack import dpotrf

from bids_connharm.core.correlations import PSD_TOLERANCE, eigenpairs, spectral
from bids_connharm.core.edges import blocks, to_edges, to_matrices
from bids_connharm.core.state import EDGES, VALUE, Array, State, Stateful

# The weight of the identity in shrunk FC, and so the least eigenvalue that a valid matrix can then have.
FC_SHRINKAGE = 0.5


def mean_edges(edges: np.ndarray) -> np.ndarray:
    """Each edge's mean over the scans that have it; zero if none does."""
    total, count = np.zeros((2, edges.shape[1]))
    for rows in blocks(*edges.shape):
        total += np.nansum(edges[rows], axis=0, dtype=float)
        count += np.isfinite(edges[rows]).sum(0)
    return total / np.maximum(count, 1)


def total_variance(features: np.ndarray) -> float:
    """The sum of the columns' variances, with no copy of all the features."""
    return float(sum(features[:, part].var(0).sum() for part in blocks(*features.shape[::-1])))


def impute_edges(edges: np.ndarray, mean: np.ndarray) -> np.ndarray:
    return np.where(np.isnan(edges), mean, edges)


def shrink_to_identity(fc: np.ndarray) -> np.ndarray:
    """Turn FC edges, of which none is missing, into matrices that are shrunk toward the identity."""
    return to_matrices((1 - FC_SHRINKAGE) * fc, 1.0)


def positive_definite_fc(fc: np.ndarray) -> np.ndarray:
    """Like ``shrink_to_identity``, but any negative eigenvalues of the FC are first set to zero."""
    matrices = shrink_to_identity(fc).astype(float, copy=False)
    floor = (FC_SHRINKAGE - PSD_TOLERANCE) * np.eye(matrices.shape[-1])
    for matrix in matrices.reshape(-1, *floor.shape):
        _, is_indefinite = dpotrf(matrix - floor)  # A Cholesky factor costs far less than the eigenvalues.
        if is_indefinite:
            matrix[...] = spectral(matrix, lambda eigenvalues: eigenvalues.clip(FC_SHRINKAGE))
    return matrices


def relative_log_weights(sc: np.ndarray) -> np.ndarray:
    """log(1 + w / m) of SC edges, where m is the geometric mean of that scan's positive weights."""
    weights = np.empty(sc.shape, np.float32)
    for rows in blocks(*sc.shape):
        block = sc[rows].astype(float)
        present = block > 0
        mean_log = np.log(np.where(present, block, 1)).sum(1) / np.maximum(present.sum(1), 1)
        weights[rows] = np.log1p(block / np.exp(mean_log)[:, None])
    return weights


@dataclass(frozen=True)
class TangentSpace(Stateful):
    """Tangent-space features of FC: the matrix logarithm of shrunk FC, whitened by the training mean.

    Attributes
    ----------
    mean
        The mean FC edges of the training scans.
    whitener
        The inverse square root of that mean, once shrunk.
    floor
        The least eigenvalue allowed after whitening. Only indefinite FC falls below it.
    """

    mean: np.ndarray
    whitener: np.ndarray
    floor: float

    state = State(
        mean=("mean", EDGES),
        whitener=("whitener", Array("n_regions", "n_regions")),
        floor=("floor", VALUE),
    )

    @classmethod
    def fit(cls, fc: np.ndarray) -> Self:
        """Learn from FC edges of shape (n_scans, n_edges)."""
        mean = mean_edges(fc)
        whitener = spectral(
            shrink_to_identity(mean), lambda eigenvalues: eigenvalues.clip(FC_SHRINKAGE) ** -0.5
        )
        floor = FC_SHRINKAGE * np.linalg.eigvalsh(whitener)[0] ** 2
        return cls(mean, whitener, float(floor))

    def transform(self, fc: np.ndarray) -> np.ndarray:
        """Upper triangles of the tangent matrices, of shape (n_scans, n_edges), in single precision."""
        features, whitener = np.empty(fc.shape, np.float32), self.whitener.astype(np.float32)
        for row, edges in enumerate(fc):
            matrix = shrink_to_identity(impute_edges(edges, self.mean).astype(np.float32))
            values, vectors = eigenpairs(whitener @ matrix @ whitener)
            features[row] = to_edges((vectors * np.log(values.clip(self.floor))) @ vectors.T)
        return features


@dataclass(frozen=True)
class LogWeights(Stateful):
    """Features of SC: its ``relative_log_weights``, minus their training mean."""

    mean: np.ndarray

    state = State(
        mean=("mean", EDGES),
    )

    @classmethod
    def fit(cls, sc: np.ndarray) -> Self:
        return cls(mean_edges(relative_log_weights(sc)))

    def transform(self, sc: np.ndarray) -> np.ndarray:
        features = relative_log_weights(sc)
        features -= self.mean
        return np.nan_to_num(features, copy=False)
