import pandas as pd
from numpy.testing import assert_allclose

from bids_connharm.evaluation.cross_validation.explanations import explanation_tables


def test_stability_is_the_rank_agreement_of_the_folds():
    orders = ([3, 2, 1], [30, 20, 10], [1, 2, 3])
    folds = [pd.DataFrame({"region": ["z", "y", "x"], "value": order}) for order in orders]
    tables = explanation_tables({"attention": folds}, pd.DataFrame(), pd.Series())

    assert tables["attention"]["region"].tolist() == ["z", "y", "x"]
    assert_allclose(tables["attention"][["value", "top_share"]].T, [[34 / 3, 8, 14 / 3], [2 / 3, 0, 1 / 3]])
    assert_allclose(tables["explanation_stability"]["rank_correlation"], -1 / 3)


def test_a_signed_map_is_ranked_by_magnitude_within_its_modality():
    keys = pd.DataFrame(
        {"modality": ["sc", "sc", "fc", "fc"], "outcome": "patient", "region_1": list("abab")}
    )
    folds = [keys.assign(value=values) for values in ([-9, 1, 0.1, 0.2], [-8, -2, 0.3, 0.2])]
    table = explanation_tables({"edge_pattern": folds}, pd.DataFrame(), pd.Series())["edge_pattern"]

    assert_allclose(table[["top_share", "sign_share"]].T, [[1, 0, 0.5, 0.5], [1, 0.5, 1, 1]])


def test_folds_are_matched_by_key_when_their_rows_differ():
    folds = [
        pd.DataFrame({"modality": "fc", "outcome": "patient", "region_1": list(regions), "value": values})
        for regions, values in (("zy", [4.0, -1.0]), ("xyz", [1.0, -3.0, 6.0]))
    ]
    table = explanation_tables({"edge_pattern": folds}, pd.DataFrame(), pd.Series())["edge_pattern"]

    assert table["region_1"].tolist() == ["z", "y", "x"]
    assert_allclose(table[["value", "top_share", "sign_share"]].T, [[5, -2, 1], [1, 0, 0], [1, 1, 0.5]])
