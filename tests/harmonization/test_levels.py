"""The overall level of a scan."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from bids_connharm.harmonization.levels import overall_levels


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(("modality", "scale"), [("sc", np.log), ("fc", np.arctanh)])
def test_the_level_is_that_of_the_mean_of_the_observed_edges(dtype, modality, scale):
    edges = np.random.default_rng(0).random((4, 1035)).astype(dtype)
    edges[1, ::3], edges[2, 1:] = np.nan, np.nan

    assert_allclose(overall_levels(edges, modality), scale(np.nanmean(edges, 1, float)), rtol=1e-12)


def test_a_scan_without_streamlines_differs_from_one_that_is_missing():
    edges = np.array([[0, 0, 0], [np.nan] * 3])

    assert_allclose(overall_levels(edges, "sc"), [-np.inf, np.nan])
