"""Find one person who is filed under several labels, from copies, near copies and retests of a scan.

Two scans match if they are far closer to each other than each is to its *peers*: the other people's scans of
its site and, for FC, its task.
"""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import pandas as pd
from numba import njit
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from sklearn.utils.extmath import randomized_svd

from bids_connharm.core.cohort import Cohort
from bids_connharm.core.edges import CACHED_CELLS, Modality, blocks
from bids_connharm.core.folds import SAME_PERSON_COLUMN, person_ids
from bids_connharm.core.statistics import variance_stabilized

MAX_EDGES = 2000  # Scans are compared on a fixed sample of this many edges.
MIN_EDGES = 10  # On fewer, two people can be identical by chance.
MIN_EDGES_FOR_NEAR_MATCH = 40  # On fewer, only copies are looked for.
MIN_PREVALENCE = 0.25  # Edges that are absent or missing in more scans than this allows are not compared.
NEIGHBOUR_RANK = 15  # A scan's baseline is its distance to this nearest peer, which is past its own retests.
MAX_COMPONENTS = 20  # the principal components that are damped, since people share them
# Distances are 1 - r.
COPY_DISTANCE = 1e-5  # Scans this close are copies, whatever their baseline.
NEAR_COPY_RATIO = 0.25  # of the baseline, on the weights
RETEST_RATIO = 0.6  # of the baseline, on the fingerprints
RETEST_Z = 6.0  # Fisher's z of two fingerprints must also be this many standard errors above zero.
MAX_TYPICAL_RATIO = 1.5  # A typical scan is within this many times the median distance from its peers' mean.


def same_person_groups(cohort: Cohort) -> np.ndarray:
    """Tell which scans are of one person, by their labels and by their connectomes.

    Parameters
    ----------
    cohort : Cohort
        Unharmonized scans. If they have the column ``same_person_as``, it is trusted, and no connectomes are
        compared.

    Returns
    -------
    numpy.ndarray of int, shape (n_scans,)
        A code that one person's scans share with their copies, near copies and retests under other labels.
    """
    person, people = pd.factorize(person_ids(cohort.scans))
    if SAME_PERSON_COLUMN in cohort.scans:
        return person
    first, second = person[np.hstack([_matches(cohort, modality, person) for modality in cohort.edges])]
    ties = coo_array((np.ones(len(first)), (first, second)), (len(people), len(people)))
    return connected_components(ties, directed=False)[1][person]


def link_duplicates(cohort: Cohort) -> Cohort:
    """Record who is filed under several labels, so that they stay in one fold and count once.

    Parameters
    ----------
    cohort : Cohort
        Unharmonized scans.

    Returns
    -------
    Cohort
        The same scans with the column ``same_person_as``. It holds the person's first label in the rows of
        their later labels, and is missing elsewhere. If the column exists already, the result is ``cohort``
        itself, so a study is searched only once.
    """
    if SAME_PERSON_COLUMN in cohort.scans:
        return cohort
    people = cohort.scans["participant_id"]
    first_labels = people.groupby(same_person_groups(cohort)).transform("first")
    return cohort.with_columns(**{SAME_PERSON_COLUMN: first_labels.where(first_labels != people)})


def peer_groups(scans: pd.DataFrame, modality: Modality) -> np.ndarray:
    """A code for each scan, shared by those of one site and, for FC, one task."""
    columns = ["site", "task"] if modality == "fc" and "task" in scans else ["site"]
    codes = [pd.factorize(scans[column].array)[0] + 1 for column in columns]  # Missing has the code 0.
    return pd.factorize(np.ravel_multi_index(codes, [len(scans) + 1] * len(codes)))[0]


def _matches(cohort: Cohort, modality: Modality, person: np.ndarray) -> np.ndarray:
    """The rows of the scans that match, of shape (2, n_pairs)."""
    rows, values = _comparable_edges(cohort, modality)
    if len(rows) < 2:
        return np.empty((2, 0), int)
    peers = peer_groups(cohort.scans, modality)[rows]
    if values.shape[1] < MIN_EDGES_FOR_NEAR_MATCH:
        return rows[_close_pairs(_unit_rows(values), peers, person[rows], ratio=0)]
    copies = _close_pairs(_unit_rows(values), peers, person[rows], NEAR_COPY_RATIO)
    beyond_chance = 1 - np.tanh(RETEST_Z / np.sqrt(values.shape[1]))
    retests = _close_pairs(_fingerprints(values, peers), peers, person[rows], RETEST_RATIO, beyond_chance)
    if retests.size:
        retests = retests[:, _is_typical(values, peers)[retests].all(0)]
    return rows[np.hstack([copies, retests])]


def _comparable_edges(cohort: Cohort, modality: Modality) -> tuple[np.ndarray, np.ndarray]:
    """The rows with enough edges to compare, and a sample of those edges, standardized within each scan."""
    edges, rows = cohort.edges[modality], cohort.distinct(modality)
    common = np.flatnonzero(_count_present(edges, rows) > MIN_PREVALENCE * len(rows))
    sample = np.sort(np.random.default_rng(0).permutation(common)[:MAX_EDGES])
    values = np.empty((len(rows), len(sample)), np.float32)
    for block in blocks(len(rows), len(sample), CACHED_CELLS):
        values[block] = variance_stabilized(np.array([edges[row][sample] for row in rows[block]]), modality)
    is_comparable = _standardize(values, max(MIN_EDGES, MIN_PREVALENCE * len(sample)))
    return rows[is_comparable], values[is_comparable]


@njit(cache=True)
def _count_present(edges: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """For each edge, in how many of the ``rows`` it is neither absent nor missing."""
    counts = np.zeros(edges.shape[1], np.int32)
    for row in rows:
        for edge in range(len(counts)):
            counts[edge] += abs(edges[row, edge]) > 0
    return counts


@njit(cache=True, fastmath={"reassoc"})
def _standardize(values: np.ndarray, min_present: float) -> np.ndarray:
    """Standardize in place, and mark, the rows that vary and have enough edges present."""
    is_comparable = np.zeros(len(values), np.bool_)
    for row in range(len(values)):
        scan, n_present, n_known, total, squares = values[row], 0, 0, 0.0, 0.0
        for k in range(len(scan)):
            n_present += abs(scan[k]) > 0
            n_known += not np.isnan(scan[k])
            total += 0 if np.isnan(scan[k]) else scan[k]
        mean = np.float32(total / max(n_known, 1))
        for k in range(len(scan)):
            scan[k] -= mean
            squares += 0 if np.isnan(scan[k]) else np.float64(scan[k]) ** 2
        if n_present >= min_present and squares > 0:
            scan /= np.float32(np.sqrt(squares / (n_known - 1)))
            is_comparable[row] = True
    return is_comparable


def _unit_rows(values: np.ndarray) -> np.ndarray:
    """Rows of length one, so that their products are correlations. Missing values become zero."""
    values = np.where(np.isnan(values), 0, values)
    lengths = np.sqrt(np.vecdot(values, values))[:, None]
    values /= np.where(lengths > 10 * np.finfo(values.dtype).eps, lengths, 1)
    return values


def _fingerprints(values: np.ndarray, peers: np.ndarray) -> np.ndarray:
    """What is individual in each scan: its edges' ranks among its peers, with the shared components damped.

    Ranks remove the site's effect, and bound that of a failed scan. The largest principal components, such as
    those of age, motion or disease, are scaled down to the size of the next one.
    """
    ranks = _unit_rows(_by_group(_centred_ranks, values, peers))
    n_components = min(MAX_COMPONENTS, min(ranks.shape) // 8)
    scores, sizes, components = randomized_svd(ranks, n_components + 1, random_state=0)
    ranks -= (scores * (sizes - sizes[-1])) @ components
    return _unit_rows(ranks)


def _centred_ranks(values: np.ndarray) -> np.ndarray:
    """Each value's rank in its column, less the mean rank. Ties share a rank, and missing values get zero."""
    columns = values.T.copy()
    for block in blocks(len(columns), len(values), CACHED_CELLS):
        columns[block] = _ranks_from_order(columns[block], columns[block].argsort())
    return columns.T


@njit(cache=True)
def _ranks_from_order(columns: np.ndarray, orders: np.ndarray) -> np.ndarray:
    """Centred ranks from NumPy's ``argsort``, which is several times faster than pandas' or SciPy's ranks."""
    ranks = np.zeros_like(columns)
    for k in range(len(columns)):
        column, order = columns[k], orders[k]
        n_known, start = len(column) - np.isnan(column).sum(), 0
        for end in range(1, n_known + 1):
            if end == n_known or column[order[end]] != column[order[start]]:
                for tied in range(start, end):
                    ranks[k, order[tied]] = (start + end - n_known) / 2
                start = end
    return ranks


def _is_typical(values: np.ndarray, peers: np.ndarray) -> np.ndarray:
    """Mark the scans that resemble their peers. Two that failed alike, or share a rare disease, do not."""
    means = _by_group(
        lambda rows: np.nansum(rows, 0, float) / (~np.isnan(rows)).sum(0).clip(1), values, peers
    )
    distances = 1 - np.vecdot(_unit_rows(values), _unit_rows(means))
    return distances <= MAX_TYPICAL_RATIO * _by_group(np.median, distances, peers)


def _by_group(function: Callable[[np.ndarray], Any], values: np.ndarray, peers: np.ndarray) -> np.ndarray:
    """Replace the rows of each group by a function of them."""
    result = np.empty_like(values)
    for group in np.unique(peers):
        result[peers == group] = function(values[peers == group])
    return result


def _close_pairs(
    vectors: np.ndarray, peers: np.ndarray, person: np.ndarray, ratio: float, max_distance: float = np.inf
) -> np.ndarray:
    """The pairs of different people, of shape (2, n_pairs), that are within ``ratio`` of both baselines."""
    baselines, candidates = np.zeros(len(vectors)), []
    for rows, distances in _distances(vectors):
        is_other = person[rows, None] != person
        baselines[rows] = _baselines(distances, is_other, peers[rows, None] == peers)
        is_near = is_other & (distances < np.maximum(ratio * baselines[rows, None], COPY_DISTANCE))
        for row in np.flatnonzero(is_near.any(1)):
            nearest = np.flatnonzero(is_near[row])[:NEIGHBOUR_RANK]
            candidates += [(rows[row], other, distances[row, other]) for other in nearest]
    table = np.reshape(candidates, (-1, 3))
    pairs, distances = table[:, :2].T.astype(int), table[:, 2]
    # Unusual scans are far from everyone else, so no baseline may pass the median one.
    limits = ratio * np.minimum(baselines[pairs].min(0), np.median(baselines))
    return pairs[:, distances < np.maximum(limits, COPY_DISTANCE).clip(max=max_distance)]


def _distances(vectors: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """A few rows at a time, and their distances to every row."""
    rows = np.arange(len(vectors))
    # The blocks are large, since a product is symmetric, and takes half the time, if one block holds all.
    for block in blocks(len(rows), len(rows), 2**23):
        products = vectors[block] @ vectors.T
        for part in blocks(len(products), len(rows), CACHED_CELLS):
            yield rows[block][part], 1 - products[part]


def _baselines(distances: np.ndarray, is_other: np.ndarray, in_group: np.ndarray) -> np.ndarray:
    """The distance to a near peer: at most a quarter of the peers are nearer. A lone scan uses every scan."""
    is_peer = is_other & in_group
    is_lone = ~is_peer.any(1)
    is_peer[is_lone] = is_other[is_lone]
    n_peers = is_peer.sum(1, np.int32)
    ranked = np.sort(np.where(is_peer, distances, np.inf))
    return np.where(n_peers, ranked[np.arange(len(ranked)), np.minimum(NEIGHBOUR_RANK - 1, n_peers // 4)], 0)
