"""Which SC edges are present after harmonization, which is decided separately from their weights.

A root is the square root of a weight. An edge's prevalence is the share of people in whom it is present. The
scans of a site are ranked on each edge, and those above a threshold have the edge afterwards.
"""

import numpy as np
from numba import njit

from bids_connharm.core.edges import count_regions
from bids_connharm.harmonization.regression import TINY

# Zero counts as the lowest weight if the roots of intermittent edges are at most this share of those of
# consistent edges.
MAX_INTERMITTENT_RATIO = 0.8
TIE_BREAK = np.float32(1e-3)  # small enough to change only the order of weights that are all but equal


def zero_is_lowest(roots: np.ndarray) -> bool:
    """Whether an absent edge stands for a very low weight, as with streamline counts.

    That is so if the edges which only some scans have are weak when present. For mean anisotropy or length
    they are not: there, absence says nothing of the weight.
    """
    n_present = (roots > 0).sum(0)
    prevalence = n_present / (~np.isnan(roots)).sum(0).clip(1)
    mean_when_present = np.nansum(roots, 0, dtype=float) / n_present.clip(1)
    intermittency = prevalence * (1 - prevalence)
    if intermittency.sum() < 1:  # There are too few intermittent edges to tell.
        return True
    intermittent = np.average(mean_when_present, weights=intermittency)
    consistent = np.average(mean_when_present, weights=prevalence**2)
    return bool(intermittent <= MAX_INTERMITTENT_RATIO * consistent)


def strong_edges(prevalence: np.ndarray, means: np.ndarray) -> np.ndarray:
    """For each site, the edges that most scans have, with at least half the median root of such edges."""
    common = prevalence > 0.5
    if not common.any():
        return common
    return common & (means >= np.median(means[common]) / 2)


def region_strengths(edges: np.ndarray) -> np.ndarray:
    """Each region's mean root, of shape (n_scans, n_regions). It is zero for an empty or missing region."""
    return _region_strengths(np.ascontiguousarray(edges), count_regions(edges.shape[1]))


def presence_thresholds(
    edges: np.ndarray,
    strengths: np.ndarray,
    people: np.ndarray,
    prevalence: np.ndarray,
    reference_prevalence: np.ndarray,
) -> np.ndarray:
    """For each edge, the ``presence_score`` above which a site's scans have the reference's prevalence.

    It is positive where the lowest weights are dropped, and negative where absent edges are filled in.
    ``people`` are the rows of the site's scans in ``edges``, and in ``strengths``, which are in units of the
    site's gain.
    """
    excess = prevalence - reference_prevalence
    # The share of the present edges to drop or, if negative, of the absent ones to fill in.
    shares = excess / np.where(excess > 0, prevalence, 1 - prevalence).clip(TINY)
    thresholds, start = np.zeros(len(shares), np.float32), 0
    for region in range(strengths.shape[1] - 1):
        n_partners = strengths.shape[1] - 1 - region
        changing = np.flatnonzero(shares[start : start + n_partners])
        scores = _scores_by_edge(edges, strengths, people, region, start, changing)
        scores.sort()
        thresholds[start + changing] = _quantiles_from_zero(scores, shares[start + changing])
        start += n_partners
    return thresholds


@njit(cache=True, error_model="numpy", inline="always")
def presence_score(weight: float, strength: float, other_strength: float) -> np.float32:
    """About a present edge's weight, and from -1 to 0 for an absent one. Regions' strengths break ties."""
    one = np.float32(1)
    if_absent = -one / (one + np.sqrt(np.float32(strength * other_strength)))
    return np.float32(weight) * (one + TIE_BREAK * if_absent) if weight > 0 else if_absent


@njit(cache=True, nogil=True, fastmath={"reassoc"})
def _region_strengths(edges: np.ndarray, n_regions: int) -> np.ndarray:
    strengths = np.zeros((len(edges), n_regions), np.float32)
    for scan in range(len(edges)):
        start = 0
        for region in range(n_regions - 1):
            partners = strengths[scan, region + 1 :]
            weights, total = edges[scan, start : start + len(partners)], np.float32(0)
            for k in range(len(partners)):
                root = np.sqrt(np.float32(weights[k] if weights[k] > 0 else 0))
                partners[k] += root
                total += root
            strengths[scan, region] += total
            start += len(partners)
    return strengths / np.float32(n_regions)


@njit(cache=True, nogil=True)
def count_presence(
    edges: np.ndarray, strengths: np.ndarray, sites: np.ndarray, scan_weights: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """For each site and edge, in how many people it is present, and in how many it is observed at all."""
    n_present = np.zeros((sites.max() + 1, edges.shape[1]), np.float32)
    n_observed = np.zeros_like(n_present)
    for scan in range(len(edges)):
        start = 0
        for region in range(strengths.shape[1] - 1):
            partners = strengths[scan, region + 1 :]
            row = slice(start, start + len(partners))
            weights, present, observed = (
                edges[scan, row],
                n_present[sites[scan], row],
                n_observed[sites[scan], row],
            )
            count = np.float32(scan_weights[scan] * (strengths[scan, region] > 0))
            for k in range(len(partners)):
                present[k] += count * np.float32(weights[k] > 0)
                observed[k] += count * np.float32((weights[k] >= 0) & (partners[k] > 0))
            start += len(partners)
    return n_present, n_observed


@njit(cache=True, error_model="numpy")
def _scores_by_edge(
    edges: np.ndarray, strengths: np.ndarray, people: np.ndarray, region: int, start: int, chosen: np.ndarray
) -> np.ndarray:
    """The people's scores, infinite where missing, and the bounds -1 and 0, with a row for each edge.

    The edges are those ``chosen`` among a ``region``'s, which begin at ``start``.
    """
    scores = np.empty((len(people) + 2, strengths.shape[1] - 1 - region), np.float32)
    scores[-2], scores[-1] = -1, 0
    for person, row in enumerate(people):
        strength, partners, weights = strengths[row, region], strengths[row, region + 1 :], edges[row, start:]
        for k in range(len(partners)):
            score = presence_score(weights[k], strength, partners[k])
            observed = (weights[k] >= 0) & (strength > 0) & (partners[k] > 0)
            scores[person, k] = score if observed else np.float32(np.inf)
    by_edge = np.empty((len(chosen), len(scores)), np.float32)
    for k, edge in enumerate(chosen):
        for person in range(len(scores)):
            by_edge[k, person] = scores[person, np.uint64(edge)]
    return by_edge


@njit(cache=True)
def _quantiles_from_zero(scores: np.ndarray, shares: np.ndarray) -> np.ndarray:
    """In each sorted row, go from 0 past this share of the positive scores, or of the negative ones.

    A new scan is equally likely to fall in each gap between scores, so the share is one of the gaps.
    """
    quantiles = np.empty(len(scores), np.float32)
    for k, row in enumerate(scores):
        zero, end = np.searchsorted(row, 0), np.searchsorted(row, np.inf)
        position = max(zero + shares[k] * (end - zero if shares[k] > 0 else zero), 0)
        low, high = row[min(int(position), end - 1)], row[min(int(position) + 1, end - 1)]
        quantiles[k] = low + position % 1 * (high - low)
    return quantiles
