"""The algebra of correlation matrices."""

from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike
from scipy.linalg import eigh

PSD_TOLERANCE = 1e-6
MAX_CORRELATION = 1 - 1e-6


def pearson_matrix(timeseries: ArrayLike) -> np.ndarray:
    """Pearson matrix of shape (n_volumes, n_regions) series; a flat or missing region is missing."""
    series = np.asarray(timeseries, float)
    return np.corrcoef(np.where(np.ptp(series, axis=0) > 0, series, np.nan), rowvar=False)


def fisher_z(correlations: np.ndarray) -> np.ndarray:
    return np.arctanh(correlations.clip(-MAX_CORRELATION, MAX_CORRELATION))


def definite_sign(measure: str | None) -> int:
    """The factor that makes valid FC edges those of a correlation matrix.

    Negated partial correlations are a precision matrix scaled to a unit diagonal.
    """
    return -1 if measure == "partial" else 1


def eigenpairs(matrix: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Of one symmetric matrix. Unlike NumPy's, this keeps single precision, which takes half the time."""
    return eigh(matrix, driver="evd", check_finite=False)


def spectral(matrices: np.ndarray, function: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
    """Apply a function to the eigenvalues of symmetric matrices of shape (..., n_regions, n_regions)."""
    values, vectors = np.linalg.eigh(matrices)
    return (vectors * function(values)[..., None, :]) @ vectors.swapaxes(-1, -2)


def unit_diagonal(matrices: np.ndarray) -> np.ndarray:
    """Rescale covariances to correlations."""
    scale = np.sqrt(np.einsum("...ii->...i", matrices))
    return matrices / (scale[..., :, None] * scale[..., None, :])


def completed(matrices: np.ndarray) -> np.ndarray:
    """Correlation matrices in which missing regions are uncorrelated with the rest."""
    filled = np.nan_to_num(matrices)
    np.einsum("...ii->...i", filled)[...] = 1
    return filled
