"""Homotopic regions are found by name, or from the connectome."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from bids_connharm.core.atlas import Atlas
from bids_connharm.core.edges import edge_ends, to_edges, to_matrices
from bids_connharm.harmonization.homotopic import homotopic_edges, soft_assignment
from tests.harmonization._known_truth import ATLAS, MEAN, noise

HOMOTOPIC = np.r_[12:24, :12]


def swapped(edges, order=HOMOTOPIC):
    """The edges with the hemispheres swapped, or with the regions in another ``order``."""
    return to_edges(to_matrices(edges)[..., order, :][..., order])


def symmetric_brain(rng):
    """Mean roots of two identical hemispheres, with weak edges between them."""
    first, second = edge_ends(len(ATLAS))
    roots = rng.uniform(5, 20, ATLAS.n_edges) * np.where(first // 12 == second // 12, 1, 0.4)
    return roots + swapped(roots)


@pytest.mark.parametrize("seed", range(3))
def test_homotopic_regions_are_found_in_the_connectome_in_any_order(seed):
    rng = np.random.default_rng(seed)
    order, mean = rng.permutation(24), symmetric_brain(rng) + noise(rng, 1)[0]
    pairing = homotopic_edges(
        Atlas("unnamed", tuple(map(str, order))), swapped(mean, order), match_graph=True
    )
    assert_array_equal(swapped(mean, order)[pairing], swapped(swapped(mean), order))


def test_names_give_no_pairs_if_the_connectome_is_not_symmetric():
    assert_array_equal(homotopic_edges(ATLAS, MEAN, match_graph=True), np.arange(ATLAS.n_edges))


@pytest.mark.parametrize(
    ("left", "right"),
    [
        ("ctx-lh-{}", "ctx-rh-{}"),
        ("Left {}", "Right {}"),
        ("{}_L", "{}_R"),
        ("7Networks_LH_{}", "7Networks_RH_{}"),
    ],
)
def test_homotopic_regions_are_found_by_name(left, right):
    names = (left.format("A9l"), "Brain-Stem", right.format("V1"), left.format("V1"), right.format("A9l"))
    expected = swapped(np.arange(10), [4, 1, 3, 2, 0])
    mean = np.arange(10.0) ** 2 + expected**2
    assert_array_equal(homotopic_edges(Atlas("named", names), mean, match_graph=False), expected)


@pytest.mark.parametrize("shape", [(2, 2000), (2000, 2), (50, 50)])
def test_soft_assignment_does_not_overflow_when_the_sides_differ_in_size(shape):
    gradient = np.random.default_rng(0).normal(size=shape).astype(np.float32)
    np.testing.assert_allclose(soft_assignment(gradient, 30).sum(1), 1, rtol=1e-4)
