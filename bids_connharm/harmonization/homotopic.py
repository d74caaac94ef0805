"""Homotopic regions and edges, which correspond across the hemispheres. They show if a site swaps them.

A pairing is an array that holds the position of each region's or edge's homotopic partner. One without a
partner holds its own position.
"""

import re

import numpy as np
from scipy.linalg import eigh
from scipy.optimize import linear_sum_assignment

from bids_connharm.core.atlas import Atlas
from bids_connharm.core.edges import edge_ends, to_matrices

OPPOSITE_SIDE = {"lh": "rh", "rh": "lh", "left": "right", "right": "left", "l": "r", "r": "l"}
SIDE_IN_NAME = re.compile(rf"(?<![a-z0-9])({'|'.join(OPPOSITE_SIDE)})(?![a-z0-9])")
# A pairing's symmetry is the correlation between homotopic edges of the mean connectome.
MIN_SYMMETRY = 0.6  # Below this, a pairing is not used.
SUFFICIENT_SYMMETRY = 0.9  # If the pairing by name reaches this, no better one is sought.
MIN_REGIONS_TO_MATCH = 20  # Among fewer, graph matching finds some pairing that fits by chance.
INVERSE_TEMPERATURES = np.geomspace(1, 30, 16)  # the annealing schedule of graduated assignment
SINKHORN_STEPS = 10


def homotopic_edges(atlas: Atlas, mean: np.ndarray, match_graph: bool) -> np.ndarray:
    """Pair each edge with its homotopic edge. None is paired if the ``mean`` connectome is not symmetric.

    Regions are paired by name. With ``match_graph``, which suits SC, they are also paired by their
    connections where the names fit poorly, and the more symmetric pairing is used.
    """
    pairing = _edge_pairing(_pair_by_name(atlas))
    symmetry = _symmetry(mean, pairing)
    if match_graph and symmetry < SUFFICIENT_SYMMETRY:
        matched = _edge_pairing(_pair_by_graph_matching(to_matrices(mean.clip(0))))
        matched_symmetry = _symmetry(mean, matched)
        if matched_symmetry > symmetry:
            pairing, symmetry = matched, matched_symmetry
    return pairing if symmetry >= MIN_SYMMETRY else np.arange(len(mean))


def _edge_pairing(region_pairing: np.ndarray) -> np.ndarray:
    first, second = edge_ends(len(region_pairing))
    return to_matrices(np.arange(len(first)))[region_pairing[first], region_pairing[second]]


def _symmetry(mean: np.ndarray, pairing: np.ndarray) -> float:
    """The correlation between homotopic edges."""
    paired = pairing != np.arange(len(pairing))
    if not paired.any() or not np.ptp(mean[paired]):
        return 0.0
    return float(np.corrcoef(mean[paired], mean[pairing[paired]])[0, 1])


def _pair_by_name(atlas: Atlas) -> np.ndarray:
    """Pair the regions whose names differ only in the hemisphere."""
    positions = {region.casefold(): position for position, region in enumerate(atlas.regions)}
    if len(positions) < len(atlas):  # Some names differ only in letter case.
        return np.arange(len(atlas))
    opposites = [SIDE_IN_NAME.sub(lambda side: OPPOSITE_SIDE[side[0]], name) for name in positions]
    return np.array([positions.get(name, position) for position, name in enumerate(opposites)])


def _pair_by_graph_matching(roots: np.ndarray) -> np.ndarray:
    """Pair the regions of the two hemispheres by graduated assignment, given a matrix of root weights."""
    pairing, connected = np.arange(len(roots)), np.flatnonzero(roots.any(1))
    if len(connected) < MIN_REGIONS_TO_MATCH:
        return pairing
    side = _spectral_bisection(roots[np.ix_(connected, connected)].astype(float) ** 2)
    one, other = connected[side], connected[~side]
    within_one, within_other = roots[np.ix_(one, one)], roots[np.ix_(other, other)]
    across = roots[np.ix_(one, other)]
    match = np.ones_like(across)  # a soft assignment, which hardens as the temperature falls
    for beta in INVERSE_TEMPERATURES.astype(roots.dtype):
        gradient = within_one @ match @ within_other + across @ match.T @ across
        match = soft_assignment(gradient, beta)
    rows, columns = linear_sum_assignment(gradient, maximize=True)
    pairing[one[rows]], pairing[other[columns]] = other[columns], one[rows]
    return pairing


def soft_assignment(gradient: np.ndarray, beta: float) -> np.ndarray:
    """Graduated assignment's step at the inverse temperature ``beta``. ``gradient`` is centred in place."""
    gradient -= gradient.mean(0)
    gradient -= gradient.mean(1, keepdims=True)
    logits = beta * (gradient - gradient.max(1, keepdims=True)) / (gradient.std() or 1)
    match = np.exp(logits.clip(-30))
    # The rows sum to one. The columns share the same total, or the factors would drift and overflow.
    row_factors, column_sum = np.ones(len(match), match.dtype), len(match) / match.shape[1]
    for _ in range(SINKHORN_STEPS):
        column_factors = column_sum / (row_factors @ match)
        row_factors = 1 / (match @ column_factors)
    match *= column_factors
    match *= row_factors[:, None]
    return match


def _spectral_bisection(weights: np.ndarray) -> np.ndarray:
    """Mark one half of a graph, by the sign of its Fiedler vector. In SC the halves are the hemispheres."""
    weights = weights + 1e-3 * weights.mean()  # makes the graph connected
    root_degrees = np.sqrt(weights.sum(1))
    second_largest = len(weights) - 2
    _, vectors = eigh(weights / np.outer(root_degrees, root_degrees), subset_by_index=[second_largest] * 2)
    fiedler = vectors[:, 0]
    return fiedler * fiedler[np.abs(fiedler).argmax()] > 0  # whatever sign the eigenvector came with
