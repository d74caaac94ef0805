"""The coordinates in which the default FC method works: the logarithm of a correlation matrix plus a ridge.

Adding an offset there gives a positive definite matrix again, and changes weak directions in proportion to
their size. The work is in single precision, which nearly halves the time of an eigendecomposition.
"""

from itertools import combinations_with_replacement

import numpy as np
from scipy.linalg import eigh

from bids_connharm.core.correlations import eigenpairs, unit_diagonal
from bids_connharm.core.edges import count_regions, to_edges, to_matrices
from bids_connharm.harmonization.bayes.estimates import SiteEstimates
from bids_connharm.harmonization.bayes.shrinkage import shrink_means
from bids_connharm.harmonization.validity import as_correlation_matrix

RIDGE = 0.25  # added to every eigenvalue, so that a singular matrix has a logarithm
# This much of the study's mean is added to each scan, to order the directions in which the scan is singular.
MEAN_SHARE = 0.005
DECIMALS = 6  # of a result. Any further ones would be the rounding error of single precision.
TIE_TOLERANCE = 1e-4  # Log eigenvalues that are closer than this have no meaningful order.
BLOCK_LIMITS = (4, 16, 64)  # split the eigenvectors of the mean, from the strongest down, into four groups


def regularized(edges: np.ndarray, mean: np.ndarray) -> np.ndarray:
    """One scan as a positive definite matrix with no missing cell, given the study's ``mean`` matrix."""
    matrix = as_correlation_matrix(edges)
    if np.isnan(edges).any():
        matrix = _with_predicted_regions(matrix, np.isnan(to_matrices(edges).diagonal()), mean)
    matrix = (matrix + MEAN_SHARE * mean).astype(np.float32)
    np.einsum("ii->i", matrix)[...] += RIDGE
    return matrix


def _with_predicted_regions(matrix: np.ndarray, missing: np.ndarray, mean: np.ndarray) -> np.ndarray:
    """Fill in the ``missing`` regions by their regression on the others in the ``mean``.

    Left uncorrelated, they would make a site that lacks them seem to differ in the other regions too.
    """
    known = ~missing
    among_known = mean[np.ix_(known, known)]
    slopes = np.linalg.solve(among_known + RIDGE * np.eye(known.sum()), mean[np.ix_(known, missing)])
    loadings = np.eye(len(matrix))[known]
    loadings[:, missing] = slopes
    filled = loadings.T @ matrix[np.ix_(known, known)] @ loadings
    filled[np.ix_(missing, missing)] += mean[np.ix_(missing, missing)] - slopes.T @ among_known @ slopes
    return unit_diagonal(filled)


def eigenvalues(matrix: np.ndarray) -> np.ndarray:
    return eigh(matrix, eigvals_only=True, driver="evd", check_finite=False)


def keeping_ties(values: np.ndarray, moved: np.ndarray) -> np.ndarray:
    """Move tied eigenvalues together, or the result would depend on the solver's choice of eigenvectors."""
    tied = np.abs(values[:, None] - values) < TIE_TOLERANCE
    return (values + tied @ (moved - values) / tied.sum(1)).astype(np.float32)


def to_correlations(log_values: np.ndarray, vectors: np.ndarray) -> np.ndarray:
    """The edges of the correlation matrix that has these eigenpairs in log coordinates."""
    floor = 2 * np.sqrt(len(vectors)) * 10.0**-DECIMALS  # Rounding moves eigenvalues by about 0.3 of this.
    root = vectors * np.sqrt((np.exp(log_values.astype(float)) - RIDGE).clip(floor))
    root /= np.linalg.norm(root, axis=1, keepdims=True)
    return to_edges(root @ root.T).round(DECIMALS)


def to_cells(matrices: np.ndarray) -> np.ndarray:
    """The edges of symmetric matrices, followed by their diagonals."""
    return np.concatenate([to_edges(matrices), np.einsum("...ii->...i", matrices)], axis=-1)


def from_cells(cells: np.ndarray) -> np.ndarray:
    """Undo ``to_cells``."""
    n_regions = count_regions(cells.shape[-1]) - 1
    matrices = to_matrices(cells[..., :-n_regions])
    np.einsum("...ii->...i", matrices)[...] = cells[..., -n_regions:]
    return matrices


def averaged_with_eigenbasis(
    shrunk: np.ndarray, estimates: SiteEstimates, mean: np.ndarray, fixed_mean: np.ndarray | None
) -> np.ndarray:
    """Average the sites' ``shrunk`` mean cells with a second estimate, which errs in other ways.

    The eigenbasis spreads a large effect on one cell thinly, and so takes it for noise. It is not used for a
    cell that it moves further than sampling error could be expected to move any of so many.
    """
    second = _shrunk_in_eigenbasis(estimates, mean, fixed_mean)
    error_variance = np.outer(estimates.mean_covariance.diagonal(), estimates.within_variance)
    plausible = ((second - estimates.means) ** 2 <= 2 * np.log(shrunk.shape[1]) * error_variance).all(0)
    return np.where(plausible, (shrunk + second) / 2, shrunk)


def _shrunk_in_eigenbasis(
    estimates: SiteEstimates, mean: np.ndarray, fixed_mean: np.ndarray | None
) -> np.ndarray:
    """Shrink the sites' mean cells block by block, in the basis of the eigenvectors of the ``mean`` matrix.

    People and sites differ by other amounts in the strong, smooth patterns than in the weak ones.
    """
    basis = eigenpairs(mean)[1][:, ::-1].astype(np.float32)

    def rotated(cells: np.ndarray) -> np.ndarray:
        return to_cells(basis.T @ from_cells(cells) @ basis)

    means, fixed = rotated(estimates.means), None if fixed_mean is None else rotated(fixed_mean)
    variance = sum(rotated(residual) ** 2 for residual in estimates.residuals)
    variance *= estimates.within_variance.sum() / (np.square(estimates.residuals).sum() or 1)
    group = np.digitize(np.arange(len(mean)), BLOCK_LIMITS)
    for rows, columns in combinations_with_replacement(np.unique(group), 2):
        block = to_cells(np.outer(group == rows, group == columns))
        means[:, block] = shrink_means(
            means[:, block],
            estimates.mean_covariance,
            variance[block],
            fixed_mean=None if fixed is None else fixed[block],
        )
    return to_cells(basis @ from_cells(means) @ basis.T)
