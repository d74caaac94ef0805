"""Regression on site and covariates for all edges at once, each edge on the scans that have it.

Throughout, ``membership`` is the matrix of shape (n_scans, n_sites) that ``site_indicators`` gives.
"""

from collections.abc import Iterator

import numpy as np

from bids_connharm.core.correlations import fisher_z
from bids_connharm.core.edges import Modality, blocks

TINY = 1e-12  # keeps denominators and variances above zero
RIDGE = 1e-12  # for each scan; makes singular systems solvable, and is too small to change the others
FULL_SUPPORT_N = 5  # An estimate for one edge is used in full if it rests on this many scans.


def to_linear_scale(edges: np.ndarray, modality: Modality) -> np.ndarray:
    """SC weights as they are (the same array, not a copy), or correlations as Fisher z."""
    return edges if modality == "sc" else fisher_z(edges.astype(float, copy=False))


def describe_linear_scale(modality: Modality) -> str:
    return "Weights were not transformed." if modality == "sc" else "Correlations were taken as Fisher z."


def from_linear_scale(values: np.ndarray, modality: Modality) -> np.ndarray:
    return values if modality == "sc" else np.tanh(values)


def log_weights(edges: np.ndarray) -> np.ndarray:
    """Logarithms in double precision, with NaN for absent edges."""
    return np.log(np.where(edges > 0, edges, np.nan), dtype=float)


def edge_blocks(edges: np.ndarray) -> Iterator[slice]:
    """Blocks of edges small enough that several copies of one, over all scans, fit in memory."""
    return blocks(edges.shape[1], len(edges), 2**20)


def site_indicators(sites: np.ndarray) -> np.ndarray:
    """One-hot codes of shape (n_scans, n_sites), for the sites that occur, in sorted order."""
    return (sites[:, None] == np.unique(sites)).astype(float)


def least_squares(design: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Coefficients of shape (n_terms, n_edges); those of minimum norm if the observed scans allow several."""
    pseudoinverse = np.linalg.pinv(design)
    coefficients = np.zeros((design.shape[1], values.shape[1]))
    for part in blocks(values.shape[1], len(values), 2**17):
        coefficients[:, part] = pseudoinverse @ values[:, part].astype(float)
    # An edge with missing cells came out as NaN, and needs normal equations of its own.
    incomplete = np.flatnonzero(np.isnan(coefficients).any(0))
    for part in blocks(len(incomplete), max(len(design), design.shape[1] ** 2)):
        block = values[:, incomplete[part]]
        grams = weighted_grams(design, ~np.isnan(block)) + RIDGE * len(design) * np.eye(design.shape[1])
        products = np.nan_to_num(block).T @ design
        coefficients[:, incomplete[part]] = np.linalg.solve(grams, products[..., None])[..., 0].T
    return coefficients


def weighted_grams(design: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """X' W X for each column of ``weights``, of shape (n_edges, n_terms, n_terms)."""
    n_terms = design.shape[1]
    products = (design[:, :, None] * design[:, None, :]).reshape(len(design), n_terms**2)
    return (weights.T @ products).reshape(weights.shape[1], n_terms, n_terms)


def within_site_grams(covariates: np.ndarray, membership: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """``weighted_grams`` of the covariates, centred on each site's weighted means."""
    grams = weighted_grams(covariates, weights)
    for rows in membership.T > 0:
        sums, total = weights[rows].T @ covariates[rows], weights[rows].sum(0).clip(1e-300)
        grams -= sums[:, :, None] * sums[:, None, :] / total[:, None, None]
    return grams


def supports_slopes(covariates: np.ndarray, membership: np.ndarray, observed: np.ndarray) -> np.ndarray:
    """Mark the edges that are observed in enough scans for stable estimates of their covariate effects.

    The smallest eigenvalue of an edge's information matrix must reach that of five typical scans, or half
    of the whole study's.
    """
    if not covariates.shape[1]:
        return np.zeros(observed.shape[1], bool)
    weights = np.column_stack([observed, np.ones(len(observed))])  # The last column is the whole study.
    information = np.linalg.eigvalsh(within_site_grams(covariates, membership, weights))[:, 0]
    return information[:-1] >= max(min(FULL_SUPPORT_N, information[-1] / 2), 1e-6)


def covariate_slopes(covariates: np.ndarray, membership: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Least-squares slopes within sites, of shape (n_terms, n_edges); zero for edges observed too rarely."""
    if not covariates.shape[1]:
        return np.zeros((0, values.shape[1]))
    slopes = least_squares(np.hstack([covariates, membership]), values)[: covariates.shape[1]]
    incomplete = np.flatnonzero(np.isnan(np.einsum("se->e", values)))
    for part in blocks(len(incomplete), len(values)):
        edges = incomplete[part]
        slopes[:, edges] *= supports_slopes(covariates, membership, ~np.isnan(values[:, edges]))
    return slopes


def site_means(membership: np.ndarray, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each site's mean of each edge, zero if never observed, and the number of scans behind it."""
    missing = np.isnan(values)
    counts = np.repeat(membership.sum(0)[:, None], values.shape[1], axis=1)
    if missing.any():
        values, counts = np.where(missing, 0, values), membership.T @ ~missing
    return membership.T @ values / counts.clip(1), counts


def reference_estimate(estimates: np.ndarray, counts: np.ndarray, reference_index: int | None) -> np.ndarray:
    """The reference site's estimates, or their average over sites (the first axis) weighted by ``counts``."""
    if reference_index is not None:
        return estimates[reference_index].copy()
    return (counts * estimates).sum(0) / counts.sum(0).clip(1)


def site_support(counts: np.ndarray, site_sizes: np.ndarray) -> np.ndarray:
    """How well each site's estimate of each edge is supported, from 0 to 1.

    Support is full if the edge is observed in five scans, or in all scans of a smaller site.
    """
    return (counts / np.minimum(site_sizes, FULL_SUPPORT_N)[:, None]).clip(max=1)


def reference_support(support: np.ndarray, reference_index: int | None) -> np.ndarray:
    """The support of a ``reference_estimate``: the reference site's, or the best of any site."""
    return support.max(0) if reference_index is None else support[reference_index].copy()


def describe_support() -> str:
    """The methods text of ``shrink_unsupported``."""
    return (
        f"The correction of any edge that was observed in fewer than {FULL_SUPPORT_N} of a site's scans was "
        "shrunk toward the site's median correction."
    )


def shrink_unsupported(corrections: np.ndarray, support: np.ndarray, of_reference: np.ndarray) -> np.ndarray:
    """Shrink corrections, of shape (n_sites, ..., n_edges), toward the median of their site's.

    An edge keeps its own correction in proportion to its ``support`` at the site or to that
    ``of_reference``, whichever is lower. The median is taken over the site's best supported edges.
    """
    by_site = []
    for correction, weight in zip(corrections, np.minimum(support, of_reference), strict=True):
        is_shrunk = weight.any() and weight.min() < 1
        median = np.median(correction[..., weight == weight.max()]) if is_shrunk else 0
        by_site.append(weight * correction + (1 - weight) * median)
    return np.array(by_site)
