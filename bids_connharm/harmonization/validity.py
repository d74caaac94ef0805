"""Turning adjusted edges into valid connectomes."""

from collections.abc import Iterator

import numpy as np
import pandas as pd
from numba import njit
from scipy.linalg.lapack import dpotrf

from bids_connharm.core.correlations import completed, unit_diagonal
from bids_connharm.core.edges import count_regions, edge_ends, to_edges, to_matrices
from bids_connharm.core.errors import TrainingError

EIGENVALUE_FLOOR = 1e-5  # A repaired matrix stays semidefinite when it is rounded in a text file.
ROUNDING = 1e-10  # how far below zero floating-point error takes the eigenvalues of a singular matrix
INPUT_ROUNDING = 1e-3  # and how far rounding in a text file does
# The eigenvalue floors of the alternating projections that fill missing cells. They start high, so that
# the matrix can reach the interior of the semidefinite cone rather than only approach its boundary.
COMPLETION_FLOORS = np.geomspace(0.1, EIGENVALUE_FLOOR, 40)
DUAL_STEP = 1.5  # the step size on the dual of the nearest-correlation problem; any below 2 converges
NOT_FINITE = "The harmonizer gave values that are not finite. Try another method."
MADE_SEMIDEFINITE, SET_TO_ZERO = "made positive semidefinite", "negative weights set to zero"  # in notes


def empty_regions(edges: np.ndarray) -> np.ndarray:
    """Which regions have no connection, of shape (n_scans, n_regions). Missing regions count as empty."""
    return ~_connected_regions(np.ascontiguousarray(edges), count_regions(edges.shape[1]))


def edges_of(regions: np.ndarray) -> np.ndarray:
    """Which edges touch a marked region: from shape (..., n_regions) to (..., n_edges)."""
    first, second = edge_ends(regions.shape[-1])
    return regions[..., first] | regions[..., second]


def write_valid_sc(
    out: np.ndarray,
    adjusted: np.ndarray,
    original: np.ndarray,
    estimable: np.ndarray,
    factors: np.ndarray,
    allow_new_edges: bool,
) -> list[str]:
    """Fill ``out`` with non-negative weights, and return a note on each scan.

    A scan that had whole numbers is rounded. An edge that is not ``estimable`` gets its original weight times
    the scan's entry in ``factors``. Missing cells stay missing, and empty regions empty. Absent edges stay
    absent unless ``allow_new_edges``.
    """
    adjusted, original = np.ascontiguousarray(adjusted, float), np.ascontiguousarray(original)
    notes = []
    for row, empty in enumerate(empty_regions(original)):
        n_negative, n_not_finite = _valid_weights(
            out[row], adjusted[row], original[row], estimable[row], factors[row], allow_new_edges
        )
        if n_not_finite:
            raise TrainingError(NOT_FINITE)
        remarks = [f"{SET_TO_ZERO}: {n_negative}"] if n_negative else []
        if empty.any():
            out[row][edges_of(empty) & (original[row] == 0)] = 0
            remarks.append(f"empty or missing regions, left so: {empty.sum()}")
        n_filled, n_removed = _count_changes(original[row], out[row])
        if n_filled or n_removed:
            remarks.append(f"absent edges filled in: {n_filled}; present edges removed: {n_removed}")
        notes.append("; ".join(remarks))
    return notes


def write_valid_fc(out: np.ndarray, adjusted: np.ndarray, original: np.ndarray, sign: int) -> list[str]:
    """Fill ``out`` with positive semidefinite correlations; return a note on each scan.

    Only indefinite matrices are changed, and missing cells stay missing. ``sign`` is -1 for partial
    correlations, whose matrix is semidefinite only once the edges are negated, and otherwise 1.
    """
    missing = np.isnan(original)
    if not (np.isfinite(adjusted) | missing).all():
        raise TrainingError(NOT_FINITE)
    out[...] = np.where(missing, np.nan, adjusted.clip(-1, 1))
    notes = [""] * len(out)
    for row, edges in enumerate(out):
        matrix = _completion(to_matrices(sign * edges, 1.0))
        if not _is_semidefinite(matrix):
            change = sign * to_edges(_repaired(matrix)) - edges
            edges += change
            notes[row] = f"{MADE_SEMIDEFINITE}, changing r by up to {np.nanmax(np.abs(change)):.2g}"
        elif not _is_semidefinite(_completion(to_matrices(sign * original[row], 1.0)), INPUT_ROUNDING):
            notes[row] = f"indefinite on input, and {MADE_SEMIDEFINITE}"
    return notes


def as_correlation_matrix(edges: np.ndarray) -> np.ndarray:
    """One scan as a matrix that is complete and, up to rounding, positive semidefinite.

    A missing region is uncorrelated with the rest.
    """
    matrix = _completion(to_matrices(edges, 1.0))
    return matrix if _is_semidefinite(matrix, INPUT_ROUNDING) else _repaired(matrix)


def describe_repairs(notes: pd.Series, sign: int) -> Iterator[str]:
    """The methods text on the repairs that these notes of ``write_valid_sc`` or ``write_valid_fc`` record."""
    negated = ", with the edges of partial correlations negated," if sign < 0 else ""
    sentences = {
        MADE_SEMIDEFINITE: f"Indefinite matrices were replaced{negated} by nearby correlation matrices",
        SET_TO_ZERO: "Negative weights were set to zero",
    }
    for note, sentence in sentences.items():
        n_scans = notes.str.contains(note, regex=False).sum()
        if n_scans:
            yield f"{sentence} ({n_scans} of the scans)."


def _is_semidefinite(matrix: np.ndarray, tolerance: float = ROUNDING) -> bool:
    """Whether a Cholesky factorization succeeds, which is faster than finding the eigenvalues."""
    shifted = matrix.astype(float)
    np.einsum("ii->i", shifted)[...] += tolerance
    return dpotrf(shifted.T, clean=False, overwrite_a=True)[1] == 0


def _floored_root(matrix: np.ndarray, floor: float) -> np.ndarray:
    """A factor whose product with its transpose is the matrix with no eigenvalue below ``floor``."""
    values, vectors = np.linalg.eigh(matrix)
    vectors *= np.sqrt(values.clip(floor))
    return vectors


def _repaired(matrix: np.ndarray) -> np.ndarray:
    """Approximate the nearest correlation matrix, with only two eigendecompositions.

    Flooring the eigenvalues raises the diagonal, and rescaling it would weaken every correlation. Lowering
    the diagonal first, by one step on the dual of the nearest-correlation problem, makes up for that.
    """
    excess = np.square(_floored_root(matrix, EIGENVALUE_FLOOR)).sum(1) - 1
    root = _floored_root(matrix - DUAL_STEP * np.diag(excess), EIGENVALUE_FLOOR)
    return unit_diagonal(root @ root.T)


def _completion(matrix: np.ndarray) -> np.ndarray:
    """Fill missing cells by alternating projections, so that the matrix needs the least repair."""
    if not np.isnan(matrix).any():
        return matrix
    known = ~np.isnan(matrix.diagonal())
    missing = np.isnan(matrix) & np.outer(known, known)  # apart from regions that are missing altogether
    matrix = completed(matrix)
    for floor in COMPLETION_FLOORS:
        if not missing.any() or _is_semidefinite(matrix):
            break
        root = _floored_root(matrix, floor)
        matrix[missing] = (root @ root.T)[missing]
    return matrix


@njit(cache=True)
def _connected_regions(edges: np.ndarray, n_regions: int) -> np.ndarray:
    """Mark each scan's regions that have a positive edge, without building its matrix."""
    connected = np.zeros((len(edges), n_regions), np.bool_)
    for scan in range(len(edges)):
        start = 0
        for region in range(n_regions - 1):
            partners = connected[scan, region + 1 :]
            weights = edges[scan, start : start + len(partners)]
            found = False
            for k in range(len(partners)):
                partners[k] |= weights[k] > 0
                found |= weights[k] > 0
            connected[scan, region] |= found
            start += len(partners)
    return connected


@njit(cache=True)
def _valid_weights(
    out: np.ndarray,
    adjusted: np.ndarray,
    original: np.ndarray,
    estimable: np.ndarray,
    factor: float,
    allow_new_edges: bool,
) -> tuple[int, int]:
    """Write one scan's valid weights, and count the negative and the non-finite results.

    The loops have no ``if`` statements, so that the compiler can vectorize them.
    """
    n_fractional = n_negative = n_not_finite = 0
    for k in range(len(original)):
        n_fractional += original[k] > np.floor(original[k])
    for k in range(len(original)):
        before, proposed = original[k], adjusted[k]
        weight = proposed if estimable[k] else before * factor
        weight = weight if (before > 0) | allow_new_edges else 0.0
        n_negative += (weight < 0) & (before > 0)
        n_not_finite += (not abs(weight) < np.inf) & (before >= 0)
        weight = weight if weight > 0 else 0.0
        weight = weight if n_fractional else np.rint(weight)
        out[k] = weight if before >= 0 else np.nan
    return n_negative, n_not_finite


@njit(cache=True)
def _count_changes(before: np.ndarray, after: np.ndarray) -> tuple[int, int]:
    """How many of a scan's edges became present, and how many absent."""
    n_filled = n_removed = 0
    for k in range(len(before)):
        n_filled += (before[k] == 0) & (after[k] > 0)
        n_removed += (before[k] > 0) & (after[k] == 0)
    return n_filled, n_removed
