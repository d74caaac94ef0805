import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from pyriemann.classification import MDM
from pyriemann.geometry.base import invsqrtm, logm
from sklearn.base import clone
from sklearn.metrics import r2_score, roc_auc_score

from bids_connharm.core.cohort import Cohort
from bids_connharm.core.edges import to_edges
from bids_connharm.core.errors import InputError, TrainingError
from bids_connharm.diagnosis import make_classifier
from bids_connharm.diagnosis.baselines.brainnetcnn import EdgeToEdge
from bids_connharm.diagnosis.features import TangentSpace
from bids_connharm.harmonization import make_harmonizer
from bids_connharm.model import Model, load_model
from bids_connharm.simulation.study import simulate_study

NETWORKS = ["deepo2p", "spdnet", "gcn", "gat", "gin", "graph-transformer", "brainnetcnn"]
BASELINES = ["tangent", "tangent-sc", "sc-linear", "mdm", "cdl", "leml", "spdml", "rsr", *NETWORKS]


def quick(name, **options):
    settings = {"epochs": 8, "learning_rate": 0.01, "device": "cpu"} if name in NETWORKS else {}
    return make_classifier(name, **settings | options)


@pytest.fixture(scope="module")
def train_test():
    cohort = simulate_study({"A": 100}, n_regions=12, disease_effect=5).cohort
    return cohort.take(slice(60)), cohort.take(slice(60, None))


@pytest.mark.parametrize("name", BASELINES)
def test_a_baseline_learns_and_predicts_alike_alone_and_once_saved(name, train_test, tmp_path):
    train, test = train_test
    model = quick(name).fit(train)
    probabilities = model.predict_proba(test)
    Model(train.atlas, classifier=model).save(tmp_path)

    assert roc_auc_score(test.scans["diagnosis"], probabilities["patient"]) > 0.8
    assert_allclose(model.predict_proba(test.take([7])), probabilities.iloc[[7]], atol=1e-5)
    assert_allclose(load_model(tmp_path).predict_proba(test), probabilities, atol=1e-9)
    assert "sub-0" not in (tmp_path / "model.json").read_text()


@pytest.mark.parametrize("name", BASELINES)
def test_missing_parcels_isolated_regions_and_indefinite_fc_still_get_a_prediction(name, train_test):
    cohort = train_test[0].take(slice(20))
    sc, fc = cohort.sc, np.abs(cohort.fc) ** 0.3
    fc[:, 0, 1] = fc[:, 1, 0] = -0.9
    assert np.linalg.eigvalsh(fc).min() < -0.1
    fc[:3, 4] = fc[:3, :, 4] = sc[5, 2] = sc[5, :, 2] = np.nan
    sc[:, 7] = sc[:, :, 7] = 0
    awkward = Cohort.from_arrays(cohort.scans, cohort.regions, sc=sc, fc=fc)

    model = quick(name, **{"epochs": 1} if name in NETWORKS else {}).fit(awkward)

    assert_allclose(model.predict_proba(awkward).sum(axis=1), 1)


def test_the_scale_of_sc_and_the_order_of_regions_change_no_prediction(train_test):
    train, test = train_test
    model = quick("tangent-sc").fit(train)
    sc, fc = (matrices[:, ::-1, ::-1] for matrices in (1000 * test.sc, test.fc))
    changed = Cohort.from_arrays(test.scans, test.regions[::-1], sc=sc, fc=fc)

    assert_allclose(model.predict_proba(changed), model.predict_proba(test), atol=1e-5)


def test_a_scan_without_the_needed_modality_gets_no_prediction(train_test):
    train, test = train_test
    fc = test.edges["fc"].copy()
    fc[0] = np.nan
    partial = test.with_edges("fc", fc)
    both = quick("tangent-sc").fit(train)

    assert quick("tangent").fit(train).predictions(partial).isna().all(axis=1).tolist()[:2] == [True, False]
    assert_allclose(both.predict_proba(test.take([0]).only("sc")), both.predict_proba(partial)[:1])
    with pytest.raises(InputError, match="classifier tangent needs FC"):
        quick("tangent").fit(train.only("sc"))


def test_unlabelled_scans_are_not_trained_on(train_test):
    train, test = train_test
    blanked = train.with_columns(diagnosis=train.scans["diagnosis"].mask(train.scans.index >= 40, "n/a"))
    model = quick("tangent").fit(blanked)

    assert_array_equal(model.predict_proba(test), clone(model).fit(train.take(slice(40))).predict_proba(test))
    assert "20 of 60 scans" in model.notes_[0]


@pytest.mark.parametrize("name", ["tangent-sc", "gcn"])
def test_a_continuous_target_is_predicted_in_its_own_units(name, train_test):
    rng = np.random.default_rng(0)
    train, test = (
        part.with_columns(iq=100 - 30 * (part.scans["diagnosis"] == "patient") + rng.normal(0, 3, len(part)))
        for part in train_test
    )
    model = quick(name, target="iq").fit(train)

    assert r2_score(test.scans["iq"], model.predict(test)) > 0.5
    with pytest.raises(InputError, match="continuous"):
        model.predict_proba(test)


def test_tangent_vectors_and_minimum_distance_agree_with_pyriemann(train_test):
    train, test = train_test
    seen, unseen = ((part.fc + np.eye(12)) / 2 for part in train_test)
    whitener = invsqrtm(seen.mean(0))
    vectors = TangentSpace.fit(train.edges["fc"]).transform(test.edges["fc"])

    assert_allclose(vectors, to_edges(logm(whitener @ unseen @ whitener)), atol=1e-6)
    expected = MDM().fit(seen, train.scans["diagnosis"].to_numpy(str)).predict(unseen)
    assert_array_equal(quick("mdm").fit(train).predict(test), expected)


def test_edge_to_edge_equals_its_two_convolutions():
    torch.manual_seed(0)
    layer, image = EdgeToEdge(5 * 2, 3), torch.randn(4, 2, 5, 5)
    rows, columns = (part.weight.view(3, 5, 2).transpose(1, 2) for part in (layer.rows, layer.columns))
    convolve = torch.nn.functional.conv2d
    expected = convolve(image, rows[:, :, None], layer.rows.bias)
    expected = expected + convolve(image, columns[..., None], layer.columns.bias)

    torch.testing.assert_close(layer(image.movedim(1, -1)), expected.movedim(1, -1))


def test_a_network_depends_on_its_seed_alone_and_leaves_the_global_one(train_test):
    train, test = train_test
    state = torch.get_rng_state()
    first, again, other = (quick("gcn", seed=seed).fit(train).predict_proba(test) for seed in (0, 0, 1))

    assert_array_equal(first, again)
    assert not np.allclose(first, other)
    assert torch.equal(state, torch.get_rng_state())


def test_early_stopping_keeps_the_best_epoch(train_test):
    train, test = train_test
    train = train.with_columns(diagnosis=np.arange(len(train)) % 2)
    stopped = quick("brainnetcnn", epochs=10_000, patience=3).fit(train)
    cut_there = quick("brainnetcnn", epochs=stopped.best_epoch_).fit(train)

    assert_array_equal(stopped.predict_proba(test), cut_there.predict_proba(test))


def test_a_diverging_network_gives_no_model(train_test):
    with pytest.raises(TrainingError, match=r"of gcn diverged.*learning_rate"):
        quick("gcn", learning_rate=1e30).fit(train_test[0])


def test_unknown_names_and_options_are_refused_with_the_choices():
    with pytest.raises(InputError, match="tangent-sc"):
        make_classifier("svm")
    with pytest.raises(InputError, match=r"no option depth.*width"):
        make_classifier("gcn", depth=3)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
@pytest.mark.parametrize("name", NETWORKS)
def test_a_network_trained_on_cuda_predicts_alike_on_the_cpu(name, train_test):
    train, test = train_test
    model = quick(name, device="cuda").fit(train)
    on_cuda = model.predict_proba(test)

    assert roc_auc_score(test.scans["diagnosis"], on_cuda["patient"]) > 0.8
    assert_allclose(model.set_params(device="cpu").predict_proba(test), on_cuda, atol=1e-3)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
@pytest.mark.parametrize("name", [*NETWORKS, "mixer", "mixer-paper"])
def test_one_seed_gives_the_same_numbers_twice_on_cuda(name, train_test):
    train, test = train_test
    state = torch.cuda.get_rng_state()
    first, second = (quick(name, device="cuda").fit(train).predict_proba(test) for _ in range(2))

    assert_array_equal(first, second)
    assert torch.equal(torch.cuda.get_rng_state(), state)
    assert not torch.are_deterministic_algorithms_enabled()


def test_bare_arrays_are_refused_with_the_way_to_make_a_cohort(train_test):
    train = train_test[0]
    model, harmonizer = quick("tangent").fit(train), make_harmonizer("fc").fit(train)
    for method in (model.predict, model.fit, harmonizer.transform, harmonizer.fit):
        with pytest.raises(InputError, match=r"got ndarray.*Cohort\.from_arrays"):
            method(train.fc)
