import numpy as np
import pytest

from bids_connharm.core.statistics import pearson_r


def test_pearson_r_is_numpys_on_the_entries_that_both_have():
    first, second = np.random.default_rng(0).normal(1000, 1, (2, 101))
    first[0] = second[50] = np.nan
    expected = np.corrcoef(np.delete([first, second], [0, 50], axis=1))[0, 1]
    assert pearson_r(first, second) == pytest.approx(expected, rel=1e-12)


@pytest.mark.parametrize("first", [[0.1, 0.1, 0.1, 5], [np.nan, np.nan, 1, 2], [np.nan] * 4])
def test_pearson_r_is_missing_if_a_vector_is_constant_where_both_are_known(first):
    vectors = np.array([first, [1, 2, 4, np.nan]])
    assert np.isnan(pearson_r(*vectors))
    assert np.isnan(pearson_r(*vectors[::-1]))
