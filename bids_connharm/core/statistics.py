"""The statistics that both scan QC and the evaluation of harmonization use."""

import numpy as np
from numba import njit

from bids_connharm.core.correlations import fisher_z
from bids_connharm.core.edges import Modality


def variance_stabilized(edges: np.ndarray, modality: Modality) -> np.ndarray:
    """Square roots of SC or Fisher z of FC, so that the strongest edges do not dominate a sum over edges."""
    return np.sqrt(edges, dtype=float) if modality == "sc" else fisher_z(edges.astype(float, copy=False))


def pearson_r(first: np.ndarray, second: np.ndarray) -> float:
    """The correlation over the entries that neither vector is missing; NaN if either is constant there."""
    if first.shape != second.shape:
        raise ValueError(f"Vectors of shapes {first.shape} and {second.shape} have no correlation.")
    return _pearson_r(np.ascontiguousarray(first, float), np.ascontiguousarray(second, float))


@njit(cache=True, fastmath={"reassoc"})  # Sums are vectorized only if their order is free.
def _pearson_r(first: np.ndarray, second: np.ndarray) -> float:
    known = ~np.isnan(first + second)
    n_known = known.sum()
    if n_known < 2:
        return np.nan
    some = known.argmax()
    sum_x = sum_y = 0.0
    x_varies = y_varies = False
    for k in range(len(known)):
        x, y = first[k], second[k]
        sum_x += x if known[k] else 0.0
        sum_y += y if known[k] else 0.0
        x_varies |= known[k] & (x != first[some])
        y_varies |= known[k] & (y != second[some])
    xx = yy = xy = 0.0
    for k in range(len(known)):
        x, y = first[k] - sum_x / n_known, second[k] - sum_y / n_known
        x, y = (x, y) if known[k] else (0.0, 0.0)
        xx, yy, xy = xx + x * x, yy + y * y, xy + x * y
    return xy / np.sqrt(xx * yy) if x_varies and y_varies and xx * yy else np.nan


def cosine_similarity(first: np.ndarray, second: np.ndarray) -> float:
    """The cosine of the angle between two flattened arrays, which is Pearson's r if both are centred."""
    norms = np.sqrt(np.vdot(first, first) * np.vdot(second, second))
    return float(np.vdot(first, second) / norms) if norms else np.nan
