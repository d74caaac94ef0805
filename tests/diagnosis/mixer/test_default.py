import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from scipy.linalg import expm, logm, sqrtm
from scipy.sparse.csgraph import laplacian
from sklearn.linear_model import Ridge
from sklearn.metrics import roc_auc_score

from bids_connharm import Cohort, cross_validate, load_model, make_classifier, simulate_study
from bids_connharm.core import device
from bids_connharm.core.edges import to_edges, to_matrices
from bids_connharm.diagnosis import ridge
from bids_connharm.diagnosis.mixer import head
from bids_connharm.diagnosis.mixer.branches import BRANCHES, FeatureExtractor, cayley_tangent


@pytest.fixture(scope="module")
def cohort():
    return simulate_study({"A": 100}, n_regions=14, disease_effect=3, density=0.6).cohort


@pytest.fixture(scope="module")
def model(cohort):
    return make_classifier("mixer", device="cpu").fit(cohort.take(slice(60)))


def features(model, cohort, branch):
    return FeatureExtractor(model.template_, model.head_.level_range, "cpu").features(cohort, [branch])


def test_fc_is_read_through_the_persons_own_heat_kernel(model, cohort):
    def filtered(graph, fc):
        kernel = expm(-0.5 * laplacian(graph, normed=True))
        return kernel @ (fc + np.eye(14)) @ kernel

    scan, template = cohort.take([70]), model.template_
    whitener = np.linalg.inv(sqrtm(filtered(to_matrices(template.graph), to_matrices(template.fc, 1))))
    whitened = whitener @ filtered(np.sqrt(scan.sc[0]), scan.fc[0]) @ whitener
    expected = to_edges(2 * (whitened - np.eye(14)) @ np.linalg.inv(whitened + np.eye(14)))
    with_another_sc = scan.with_edges("sc", cohort.edges["sc"][[71]])

    assert_allclose(features(model, scan, "function")[0], expected, atol=1e-4)
    assert np.abs(features(model, with_another_sc, "function")[0] - expected).max() > 0.01


def test_the_cayley_transform_is_the_logarithm_near_the_reference():
    noise = np.random.default_rng(0).normal(0, 0.01, (6, 6))
    matrix, identity = np.eye(6) + noise + noise.T, np.eye(6)

    assert_allclose(cayley_tangent(matrix, identity, identity), logm(matrix), atol=3e-5)


def test_tensors_give_the_features_of_arrays(model, cohort, monkeypatch):
    monkeypatch.setattr(device, "resolve_device", lambda *_: torch.device("cpu"))  # It stands in for a GPU.
    branches = list(BRANCHES)
    on_arrays, on_tensors = (
        FeatureExtractor(model.template_, model.head_.level_range, name) for name in ("cpu", "cuda")
    )

    assert isinstance(on_tensors.reference, torch.Tensor)
    assert_allclose(on_tensors.features(cohort, branches), on_arrays.features(cohort, branches), atol=1e-5)


def test_the_head_is_one_ridge_on_sc_and_fc_with_equal_variance(cohort, monkeypatch):
    monkeypatch.setattr(head, "MIN_STANDARD_ERRORS", 1e9)
    model = make_classifier("mixer").fit(cohort)  # It has 50 people in each class.
    parts = [features(model, cohort, branch).astype(float) for branch in ("structure", "function")]
    design = np.hstack([part / np.sqrt(2 * part.var(0).sum()) for part in parts])
    expected = Ridge(alpha=0.5).fit(design, cohort.scans["diagnosis"] == "patient").predict(design) - 0.5

    assert_allclose(model.decision_function(cohort), 2 * model.slope_ * expected, atol=1e-3)


def test_an_effect_that_needs_sc_and_fc_together_is_found():
    """A large nuisance moves both modalities alike, and the disease moves them apart."""
    rng = np.random.default_rng(0)
    cohort = simulate_study({"A": 200}, n_regions=10, disease_effect=0).cohort
    disease, nuisance = (cohort.scans["diagnosis"] == "patient").to_numpy(), rng.normal(0, 3, 200)
    sc = (10 + 0.3 * np.outer(nuisance + disease, rng.normal(size=45)) + rng.normal(0, 0.2, (200, 45))) ** 2
    fc = 0.01 * np.outer(nuisance - disease, rng.normal(size=45)) + rng.normal(0, 0.007, (200, 45))
    cohort = Cohort.from_arrays(cohort.scans, cohort.regions, to_matrices(sc), to_matrices(fc, 1))

    def auc(scans):
        scores = (
            make_classifier("mixer").fit(scans.take(slice(80))).decision_function(scans.take(slice(80, None)))
        )
        return roc_auc_score(disease[80:], scores)

    assert max(auc(cohort.only("sc")), auc(cohort.only("fc"))) < 0.7
    assert auc(cohort) > 0.95


def test_coupling_is_left_out_where_it_does_not_help(model):
    assert not model.head_.weights["coupling"].any()


def test_a_scans_scores_depend_on_that_scan_alone(model, cohort):
    edges = {modality: values[60:70].astype(float) for modality, values in cohort.edges.items()}
    edges["sc"][1], edges["fc"][2], edges["sc"][3], edges["fc"][4] = np.nan, np.nan, 0, -1
    scans = cohort.take(slice(60, 70)).with_edges("sc", edges["sc"]).with_edges("fc", edges["fc"])
    alone = np.vstack([model.decision_scores(scans.take([row])) for row in range(10)])

    assert np.isfinite(alone).all()
    assert_allclose(model.decision_scores(scans), alone, atol=1e-4)


def test_sc_in_another_unit_is_read_at_the_typical_level(model, cohort):
    test = cohort.take(slice(60, None))
    sc = test.edges["sc"].astype(float)
    typical = sc * (model.head_.level_range[1] / np.sqrt(sc).mean(1, keepdims=True)) ** 2

    for factor in (1e-3, 1e3):
        scores = model.decision_scores(test.with_edges("sc", factor * sc))
        assert_allclose(scores, model.decision_scores(test.with_edges("sc", typical)), atol=1e-4)


def test_a_study_that_is_solved_by_iteration_gives_nearly_the_same_model(model, cohort, monkeypatch):
    monkeypatch.setattr(ridge, "MAX_EXACT_SCANS", 1)
    iterated, test = make_classifier("mixer").fit(cohort.take(slice(60))), cohort.take(slice(60, None))

    assert np.corrcoef(iterated.decision_function(test), model.decision_function(test))[0, 1] > 0.97
    assert iterated.slope_ == pytest.approx(model.slope_, rel=0.5)


def test_planted_connections_are_named_with_their_direction_and_not_confused_with_site():
    sites = {"A": 60, "B": 60}
    cohort = simulate_study(
        sites, 12, disease_effect=0, density=0.9, patient_share={"A": 0.3, "B": 0.7}
    ).cohort
    sc, fc, is_patient = (
        cohort.sc.astype(float),
        0.5 * cohort.fc,
        (cohort.scans["diagnosis"] == "patient").to_numpy(),
    )
    for first, second in [(1, 2), (2, 1)]:
        sc[is_patient, first, second] *= 0.3
        fc[is_patient, first + 4, second + 8] += 0.15
        fc[is_patient, second + 8, first + 4] += 0.15
    scans = cohort.scans.replace({"diagnosis": {"patient": "autism"}})  # which sorts before control
    planted = Cohort.from_arrays(scans, cohort.regions, sc, fc + np.eye(12) / 2)

    table = cross_validate(planted, [], {"mixer": make_classifier("mixer")}, cv="3").tables["edge_pattern"]

    names = cohort.regions
    for modality, sign, pairs in [("sc", -1, [(1, 2)]), ("fc", 1, [(5, 10), (6, 9)])]:
        rows = table[table["modality"] == modality]
        top = rows.loc[rows["value"].abs().nlargest(len(pairs)).index]
        assert set(zip(top["region_1"], top["region_2"], strict=True)) == {
            (names[i], names[j]) for i, j in pairs
        }
        assert (np.sign(top["value"]) == sign).all()
        assert (top[["sign_share", "top_share"]] == 1).all(axis=None)
    assert set(table["outcome"]) == {"autism"}


def test_the_edge_pattern_is_the_correlation_with_the_score(cohort):
    model = make_classifier("mixer", target="age").fit(cohort)
    table = model.explain(cohort.take([0]))["edge_pattern"].query("modality == 'fc'")

    assert set(table["outcome"]) == {"age"}
    assert_allclose(
        table["value"], np.corrcoef(model.predict(cohort), cohort.edges["fc"].T)[0, 1:], atol=1e-4
    )


def test_a_released_mixer_is_explained_and_can_be_built_on(reference_dir):
    released = load_model(reference_dir / "released/format_1/mixer").classifier
    cohort = simulate_study({"A": 20}, n_regions=12).cohort
    tuned = make_classifier("mixer", pretrained=released).fit(cohort)

    assert {"region_attention", "branch_attention", "individual_coupling"} <= set(released.explain(cohort))
    assert "stacked" in released.description
    assert (
        np.abs(
            tuned.decision_scores(cohort) - make_classifier("mixer").fit(cohort).decision_scores(cohort)
        ).max()
        > 0.01
    )


@pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
def test_cuda_gives_the_scores_of_the_cpu(model, cohort):
    on_cuda = make_classifier("mixer", device="cuda").fit(cohort.take(slice(60)))

    assert_allclose(on_cuda.decision_scores(cohort), model.decision_scores(cohort), atol=1e-2)
