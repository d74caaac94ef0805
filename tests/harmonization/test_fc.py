"""The default FC method, on correlations of simulated series with a known covariance."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.linalg import logm

from bids_connharm import Cohort, make_harmonizer, simulate_study
from bids_connharm.core.correlations import eigenpairs, unit_diagonal
from bids_connharm.core.edges import to_edges, to_matrices
from bids_connharm.evaluation.harmonization.views import fc_views
from bids_connharm.harmonization.bayes import geometry
from bids_connharm.harmonization.bayes.fc import BayesFC
from tests.harmonization._known_truth import ATLAS, rms, table

N_REGIONS = len(ATLAS)
LOADINGS = np.random.default_rng(0).normal(0.3, 0.5, (N_REGIONS, 4))


def scanned(volumes, n_each=40, smoothing=0.0, effect=0.0, seed=0):
    """Sites with these scan lengths. Site B mixes neighbouring regions; odd scans differ on edge 0."""
    rng, scans, matrices = np.random.default_rng(seed), table(**dict.fromkeys(volumes, n_each)), []
    for row, site in enumerate(scans["site"]):
        loadings = LOADINGS + rng.normal(0, 0.1, LOADINGS.shape)
        series = rng.normal(size=(volumes[site], 4)) @ loadings.T + rng.normal(
            size=(volumes[site], N_REGIONS)
        )
        series[:, :2] += effect * (row % 2) * rng.normal(size=(volumes[site], 1))
        series += smoothing * (site == "B") * np.roll(series, 1, axis=1)
        matrices.append(np.corrcoef(series.T))
    return Cohort(scans, ATLAS, {"fc": to_edges(np.array(matrices))})


def site_gaps(cohort):
    """The squared distance between the means of the two sites in each view, less what chance gives."""
    edges = cohort.edges["fc"]
    views = {"edges": edges} | fc_views(edges, to_edges(unit_diagonal(LOADINGS @ LOADINGS.T + np.eye(24))))
    gaps = {}
    for view, values in views.items():
        first, second = np.split(values, 2)
        chance = (first.var(0, ddof=1) + second.var(0, ddof=1)) / len(first)
        gaps[view] = ((first.mean(0) - second.mean(0)) ** 2 - chance).sum()
    return pd.Series(gaps)


@pytest.fixture(scope="module")
def short_and_long():
    """Site B has fewer volumes than regions, so its matrices are singular."""
    return [scanned({"A": 100, "B": 16}, 60, smoothing=0.4, seed=seed) for seed in (0, 1)]


@pytest.mark.parametrize("how", ["pooled", "A", "added"])
def test_scan_length_and_smoothing_leave_every_view_of_new_people(short_and_long, how):
    train, test = short_and_long
    model = make_harmonizer("fc", reference_site="A" if how == "A" else None)
    model = model.fit(train.take(slice(60))).add_sites(train) if how == "added" else model.fit(train)
    after = model.transform(test)

    assert (site_gaps(after) / site_gaps(test) < [0.15, 0.15, 0.15, 0.02]).all()
    assert np.linalg.eigvalsh(after.fc).min() > 0
    assert not after.scans["fc_notes"].any()
    if how != "pooled":
        assert_array_equal(after.fc[:60], test.fc[:60])


def test_shifting_edges_leaves_the_spectrum_of_such_sites(short_and_long):
    train, test = short_and_long
    after = make_harmonizer("fc", "linear").fit(train).transform(test)
    assert (site_gaps(after) / site_gaps(test))["spectrum"] > 0.3


def test_moving_to_a_reference_site_keeps_the_spread_and_an_effect():
    cohort, truth = (scanned({"A": 200, "B": 200}, 60, smoothing, effect=1) for smoothing in (0.2, 0))
    after = make_harmonizer("fc", reference_site="A").fit_transform(cohort)
    found, expected = (each.edges["fc"][60:] for each in (after, truth))

    assert rms(found.std(0)) == pytest.approx(rms(expected.std(0)), rel=0.05)
    assert np.mean(found[1::2, 0] - found[::2, 0]) == pytest.approx(
        np.mean(expected[1::2, 0] - expected[::2, 0]), rel=0.15
    )


def test_the_coordinates_are_the_matrix_logarithm_and_can_be_undone():
    edges = scanned({"A": 10}, 1).edges["fc"][0]
    matrix = geometry.regularized(edges, np.zeros((N_REGIONS, N_REGIONS)))
    model = BayesFC()
    model.steps_ = {}
    logarithm = geometry.from_cells(model._logarithm(matrix, 0))

    assert_allclose(logarithm, logm(to_matrices(edges, 1 + geometry.RIDGE)), atol=1e-5)
    assert_allclose(geometry.to_correlations(*eigenpairs(logarithm)), edges, atol=1e-4)


@pytest.mark.parametrize("n_regions", [10, 100, 600])
def test_a_singular_result_stays_semidefinite_when_it_is_rounded(n_regions):
    matrix = np.corrcoef(np.random.default_rng(0).normal(size=(n_regions, 5)))
    values, vectors = np.linalg.eigh(matrix + geometry.RIDGE * np.eye(n_regions))

    edges = geometry.to_correlations(np.log(values), vectors)

    assert_array_equal(edges, edges.round(6))
    assert np.linalg.eigvalsh(to_matrices(edges, 1))[0] > 0


def test_the_fits_logarithms_are_reused_once_and_change_no_number(short_and_long, monkeypatch):
    cohort, calls, logarithm = short_and_long[0], [], BayesFC._logarithm
    cohort = cohort.with_columns(fitted=np.arange(len(cohort)) % 3 > 0)
    model = BayesFC(fit_on={"fitted": True})
    monkeypatch.setattr(BayesFC, "_logarithm", lambda *given: calls.append(1) or logarithm(*given))

    together = model.fit_transform(cohort)

    assert len(calls) == len(cohort)
    assert_array_equal(together.edges["fc"], model.transform(cohort).edges["fc"])
    assert len(calls) == 2 * len(cohort)


def test_tied_eigenvalues_move_together():
    """All regions are alike in these scans, so that all but one eigenvalue are tied, and must stay alike."""
    scans, rng = table(A=10, B=10), np.random.default_rng(0)
    levels = rng.uniform(0.2, 0.3, 20) + np.repeat([0, 0.3], 10)
    cohort = Cohort(scans, ATLAS, {"fc": np.outer(levels, np.ones(ATLAS.n_edges))})
    after = make_harmonizer("fc").fit_transform(cohort).edges["fc"]
    assert np.ptp(after, axis=1).max() < 1e-3
    assert abs(after[10:].mean() - after[:10].mean()) < 0.02

    moved = geometry.keeping_ties(np.array([0, 0, 1.0]), np.array([-1, 2, 3.0]))
    assert_allclose(moved, [0.5, 0.5, 3])


def test_singular_scans_get_the_same_result_in_any_order_of_regions(short_and_long):
    cohort, order = short_and_long[0], np.random.default_rng(0).permutation(N_REGIONS)
    shuffled = cohort.aligned_to(replace(ATLAS, regions=tuple(np.array(ATLAS.regions)[order])))
    expected, found = (make_harmonizer("fc").fit_transform(each) for each in (cohort, shuffled))
    assert_allclose(found.aligned_to(ATLAS).fc, expected.fc, atol=1e-3)


@pytest.mark.parametrize("n_lacking", [20, 40])
def test_regions_that_a_site_lacks_hardly_change_its_other_edges(n_lacking):
    cohort = scanned({"A": 60, "B": 60}, smoothing=0.4)
    matrices = cohort.fc.copy()
    matrices[-n_lacking:, :4], matrices[-n_lacking:, :, :4] = np.nan, np.nan
    lacking = cohort.with_edges("fc", to_edges(matrices))
    models = [make_harmonizer("fc").fit(each) for each in (cohort, lacking)]
    expected, found = models[0].transform(cohort).edges["fc"], models[1].transform(lacking).edges["fc"]
    assert ["Missing cells" in model.methods_text() for model in models] == [False, True]

    assert_array_equal(np.isnan(found), np.isnan(lacking.edges["fc"]))
    others = ~np.isnan(found).any(0)
    assert rms((found - expected)[:, others]) < 0.25 * rms((expected - cohort.edges["fc"])[:, others])


def test_partial_correlations_are_harmonized_as_their_negation(short_and_long):
    cohort = short_and_long[0].take(slice(40, 80))
    partial = replace(cohort.with_edges("fc", -cohort.edges["fc"]), measures={"fc": "partial"})
    expected, found = (make_harmonizer("fc").fit_transform(each).edges["fc"] for each in (cohort, partial))
    assert_allclose(found, -expected, atol=1e-4)


def test_absolute_correlations_are_made_valid_at_their_level_and_each_scan_says_so():
    cohort = scanned({"A": 12, "B": 12}, 10)
    cohort = cohort.with_edges("fc", np.abs(cohort.edges["fc"]))
    after = make_harmonizer("fc").fit_transform(cohort)

    assert np.linalg.eigvalsh(cohort.fc)[:, 0].max() < -0.1
    assert np.linalg.eigvalsh(after.fc).min() > 0
    assert after.edges["fc"].mean() == pytest.approx(cohort.edges["fc"].mean(), rel=0.03)
    assert after.scans["fc_notes"].str.contains("made positive semidefinite").all()


@pytest.mark.parametrize(
    ("stage", "words"),
    [
        ("floor", "below 1"),
        ("scales", "mean absolute deviation"),
        ("spectrum", "eigenvalues of the result"),
        ("shrinkage", "James-Stein"),
        ("eigenbasis", "eigenbasis"),
    ],
)
def test_a_stage_changes_the_numbers_and_is_in_the_methods_text_unless_skipped(short_and_long, stage, words):
    cohort = short_and_long[0].take(slice(50, 70))
    whole, without = (make_harmonizer("fc", skip=skip).fit(cohort) for skip in ([], [stage]))
    assert rms(whole.transform(cohort).fc - without.transform(cohort).fc) > 1e-4
    assert words in whole.methods_text()
    assert words not in without.methods_text()


def test_the_order_of_the_rows_changes_nothing_though_only_some_people_are_sampled(monkeypatch):
    monkeypatch.setattr("bids_connharm.harmonization.bayes.estimates.MAX_SAMPLED_PEOPLE", 20)
    cohort = simulate_study({"A": 25, "B": 25}, 12).cohort
    shuffled = cohort.take(np.random.default_rng(0).permutation(len(cohort)))
    first, second = (make_harmonizer("fc").fit(scans).transform(cohort).fc for scans in (cohort, shuffled))

    assert np.abs(first - second).max() < 1e-4
