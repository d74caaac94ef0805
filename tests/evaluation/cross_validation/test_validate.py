from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.stats import binomtest

from bids_connharm.core.errors import InputError
from bids_connharm.diagnosis import make_classifier
from bids_connharm.diagnosis.baselines.linear import ScRidge
from bids_connharm.diagnosis.target import read_target
from bids_connharm.evaluation.cross_validation import fitting
from bids_connharm.evaluation.cross_validation.fitting import harmonize_fold
from bids_connharm.evaluation.cross_validation.splits import check_target, make_splits
from bids_connharm.evaluation.cross_validation.validate import cross_validate
from bids_connharm.harmonization import make_harmonizer
from bids_connharm.simulation.study import simulate_study


def study(people=None, **options):
    return simulate_study(people or {"A": 20, "B": 20, "C": 20}, n_regions=12, **options).cohort


def validate(cohort, names=("tangent-sc",), cv="5", target="diagnosis", harmonize=True, **options):
    harmonizers = [make_harmonizer(kind, target=target, **options) for kind in cohort.edges if harmonize]
    models = {name: make_classifier(name, target=target) for name in names}
    return cross_validate(cohort, harmonizers, models, cv=cv)


def score(result, metric, model="tangent-sc"):
    return result.tables["diagnosis_metrics"].set_index(["model", "metric"])["value"][model, metric]


@pytest.fixture(scope="module")
def cohort():
    return study(disease_effect=8)


def test_a_real_effect_beats_chance_and_the_covariates_and_the_tables_agree(cohort):
    result = validate(cohort, ["tangent-sc", "covariates"], cv="5x2")
    tables = {
        name: table.query("model == 'tangent-sc'")
        for name, table in result.tables.items()
        if "model" in table
    }
    roc = tables["diagnosis_roc"].query("`class` == 'patient'")
    confusion = tables["diagnosis_confusion"].pivot(index="actual", columns="predicted", values="people")

    assert score(result, "auc") > 0.9
    assert tables["diagnosis_tests"].set_index("against")["p"].lt(0.01).to_dict() == {
        "chance": True,
        "covariates": True,
    }
    assert tables["diagnosis_metrics"].eval("low <= value <= high").all()
    assert_allclose(
        np.trapezoid(roc["true_positive_rate"], roc["false_positive_rate"]), score(result, "auc"), atol=0.01
    )
    assert_allclose(confusion.sum(axis=1), 30)
    assert_allclose(np.trace(confusion) / 60, score(result, "accuracy"))
    assert_allclose(tables["diagnosis_calibration"].groupby("class")["people"].sum(), 60)
    assert (result.predictions["predicted"] == cohort.scans["diagnosis"]).mean() > 0.8


def test_shuffled_labels_give_chance_even_with_repeated_scans():
    cohort = study({"A": 20, "B": 20}, disease_effect=4, sessions=2)
    rng, labels = np.random.default_rng(0), cohort.scans["diagnosis"].to_numpy()[::2]
    shuffled = (cohort.with_columns(diagnosis=rng.permutation(labels).repeat(2)) for _ in range(12))
    results = [validate(each, ["mixer"]) for each in shuffled]

    assert np.mean([score(result, "auc", "mixer") for result in results]) == pytest.approx(0.5, abs=0.1)
    assert np.median([result.tables["diagnosis_tests"]["p"][0] for result in results]) > 0.2


@pytest.mark.parametrize("harmonize", [False, True])
def test_a_diagnosis_that_only_follows_the_site_gives_chance(harmonize):
    cohort = study({"A": 150, "B": 150}, site_effect=2, disease_effect=0, patient_share={"A": 0.2, "B": 0.8})
    models = ["mixer", "tangent-sc", "covariates"]
    result = validate(cohort, models, harmonize=harmonize)

    assert score(result, "auc", "covariates") > 0.72
    for model in models:
        assert score(result, "auc_within_site", model) == pytest.approx(0.5, abs=0.12)
    for model in models[:2]:
        assert score(result, "auc", model) == pytest.approx(0.5, abs=0.12)
    assert result.tables["diagnosis_tests"]["p"].min() > 0.05


def test_a_perfect_result_on_few_patients_is_not_certain():
    cohort = study({"A": 30}, patient_share=0.2, sessions=2)
    cohort = cohort.with_columns(marker=cohort.scans["diagnosis"])
    tables = cross_validate(cohort, [], {"oracle": make_classifier("covariates", columns=["marker"])}).tables
    of_6, of_24 = (binomtest(n, n).proportion_ci().low for n in (6, 24))

    assert_allclose(tables["diagnosis_sites"][["value", "low", "high"]], [[1, of_6, 1]])
    assert_allclose(tables["diagnosis_classes"].query("metric == 'recall'")["low"], [of_24, of_6])
    assert_allclose(tables["diagnosis_tests"]["low"], of_6 - 0.5)


def test_the_unit_of_sc_hardly_changes_the_default_chain(cohort):
    """Harmonized counts are rounded to whole numbers, which is all that differs."""
    scaled = cohort.with_edges("sc", 1000 * cohort.edges["sc"])
    before, after = (validate(each, ["mixer"], cv="3").predictions for each in (cohort, scaled))

    assert_array_equal(before["predicted"], after["predicted"])
    assert_allclose(before["probability_patient"], after["probability_patient"], atol=0.02)


def test_a_model_that_knows_nothing_scores_exactly_one_half():
    cohort = study({"A": 23}, patient_share=0.4)
    models = {"blind": make_classifier("covariates", columns=())}
    result = cross_validate(cohort, [], models, cv="5x2")

    assert [score(result, name, "blind") for name in ("auc", "balanced_accuracy")] == pytest.approx(
        [0.5, 0.5]
    )
    assert result.tables["diagnosis_tests"]["p"][0] == 1


@pytest.mark.parametrize("options", [{}, {"fit_on": {"diagnosis": "control"}}])
def test_changing_held_out_labels_changes_no_prediction_of_that_fold(cohort, options):
    at_c, labels = cohort.scans["site"] == "C", cohort.scans["diagnosis"]
    changed = cohort.with_columns(
        diagnosis=labels.mask(at_c, np.where(labels.index % 4, "patient", "control"))
    )
    before, after = (validate(each, cv="site", **options).predictions for each in (cohort, changed))

    assert_array_equal(before[at_c], after[at_c])
    assert not before[~at_c].equals(after[~at_c])


def test_a_held_out_scan_does_not_affect_its_fold_and_arrives_without_its_target(cohort):
    split = np.flatnonzero(np.arange(60) % 5), np.arange(0, 60, 5)
    sc = cohort.edges["sc"].copy()
    sc[0] *= 3
    harmonizers = [make_harmonizer("sc", target="diagnosis")]
    (train, test, _), (same_train, other_test, _) = (
        harmonize_fold(each, split, "diagnosis", harmonizers, add_sites=False)
        for each in (cohort, cohort.with_edges("sc", sc))
    )

    assert "diagnosis" not in test.scans
    assert not np.array_equal(test.edges["sc"], cohort.edges["sc"][split[1]])
    assert_array_equal(train.edges["sc"], same_train.edges["sc"])
    assert_array_equal(test.edges["sc"][1:], other_test.edges["sc"][1:])


@pytest.mark.parametrize("cv", ["4x2", "site"])
def test_no_person_or_family_spans_folds_and_each_scan_is_held_out_once_a_repeat(cv):
    scans = study(sessions=2, travellers=3).scans
    number = pd.factorize(scans["participant_id"])[0]
    scans["family_id"] = pd.Series(number % 25).where(number < 35)
    splits = make_splits(scans, read_target(scans, "diagnosis"), cv, seed=0)

    for train, test in splits.values():
        for column in ("participant_id", "family_id"):
            assert not set(scans[column][train].dropna()) & set(scans[column][test])
    times_held_out = np.bincount(np.concatenate([test for _, test in splits.values()]))
    assert_array_equal(times_held_out, np.full(len(scans), 1 if cv == "site" else 2))


@pytest.mark.parametrize("cv", ["5", "site"])
def test_a_one_person_site_and_unlabelled_people_are_predicted(cv):
    cohort = study({"A": 20, "B": 20, "C": 12, "D": 1}, disease_effect=4)
    unlabelled = cohort.scans.index < 6
    result = validate(
        cohort.with_columns(diagnosis=cohort.scans["diagnosis"].mask(unlabelled)), cv=cv, reference_site="B"
    )
    notes = " ".join(result.notes)

    assert result.predictions.notna().all(axis=None)
    assert result.tables["diagnosis_sites"]["n_people"].tolist() == [14, 20, 12, 1]
    assert "6 scans have no diagnosis" in notes
    assert ("reference site B was held out" if cv == "site" else "Site D had no one to fit on") in notes


def test_tasks_are_recognized_in_people_never_seen():
    cohort = study({"A": 20}, tasks=("rest", "motor", "memory"))
    result = validate(cohort, ["tangent", "sc-linear"], target="task", harmonize=False)

    assert score(result, "auc", "tangent") > 0.7
    assert score(result, "auc", "sc-linear") == pytest.approx(0.5, abs=0.05)
    assert result.tables["diagnosis_tests"]["p"][0] < 0.01


def test_a_continuous_target_is_validated_and_a_baseline_that_cannot_run_is_named(cohort):
    iq = 100 - 30 * (cohort.scans["diagnosis"] == "patient") + np.random.default_rng(0).normal(0, 3, 60)
    result = validate(cohort.with_columns(iq=iq), ["tangent-sc", "mdm"], target="iq")

    assert score(result, "r_within_site") > 0.6
    assert_allclose(score(result, "mae"), (result.predictions["predicted"] - iq).abs().mean())
    assert any("baseline mdm was left out" in note for note in result.notes)


@pytest.mark.parametrize(
    ("labels", "cv", "message"),
    [
        (["a"] * 57 + ["b"] * 3, "5x3", r"b \(3\).*--cv 3"),
        (["a"] * 60, "5", "fewer than two values"),
        (["a"] * 50 + ["b"] * 10, "site", "With site C held out, no one with diagnosis b"),
        (["a", "b"] * 30, "1", "not a scheme"),
        (["a", "b"] * 30, "5x0", "not a scheme"),
    ],
)
def test_a_target_that_cannot_be_validated_is_refused_with_the_reason(cohort, labels, cv, message):
    with pytest.raises(InputError, match=message):
        check_target(cohort.scans.assign(diagnosis=labels), "diagnosis", cv)


@pytest.mark.parametrize(
    ("short", "full"),
    [
        ({"covariates": "age"}, {"covariates": ["age"]}),
        ({"covariates": None}, {"covariates": []}),
        ({"reference_site": 1}, {"reference_site": "1"}),
    ],
)
def test_harmonizer_options_are_accepted_in_every_form_that_fit_accepts(short, full):
    cohort = study({"1": 15, "2": 15}).only("sc")
    found, expected = (validate(cohort, ["sc-linear"], cv="3", **options) for options in (short, full))

    pd.testing.assert_frame_equal(found.predictions, expected.predictions)
    assert found.notes == ["The target diagnosis was read as the classes control, patient."]


@pytest.mark.parametrize(("targets", "found"), [([], "none"), (["age", "sex"], "age, sex")])
def test_classifiers_without_one_shared_target_are_refused(cohort, targets, found):
    with pytest.raises(InputError, match=f"share one target, but they have: {found}"):
        cross_validate(cohort, [], {target: make_classifier(target=target) for target in targets})


@pytest.mark.parametrize("covariates", [["diagnosis"], "diagnosis"])
def test_the_target_as_a_harmonizer_covariate_is_refused(cohort, covariates):
    harmonizer = make_harmonizer("sc", "combat", covariates=covariates)
    with pytest.raises(InputError, match="cannot be a covariate"):
        cross_validate(cohort, [harmonizer], {"tangent": make_classifier("tangent")})


@dataclass(repr=False, eq=False)
class AgeExplainer(ScRidge):
    description: ClassVar[str] = "Explains each scan by its age."

    def _explain(self, cohort):
        return {"ages": pd.DataFrame({"scan": range(len(cohort)), "value": cohort.scans["age"]})}


def test_explanations_of_single_scans_keep_their_scan_and_progress_ends_at_its_total(cohort):
    calls = []
    result = cross_validate(
        cohort, [], {"main": AgeExplainer()}, cv="3x2", progress=lambda *call: calls.append(call)
    )

    assert_array_equal(
        result.tables["ages"][["participant_id", "value"]], cohort.scans[["participant_id", "age"]]
    )
    by_class = result.tables["ages_by_class"].set_index("class")
    assert_allclose(by_class["value"], cohort.scans.groupby("diagnosis")["age"].mean())
    assert by_class["n_people"].to_dict() == {"control": 30, "patient": 30}
    assert calls == [(done, 6) for done in range(1, 7)]


def test_a_large_study_is_harmonized_alike_in_blocks_and_single_precision(monkeypatch):
    cohort = simulate_study({"A": 12, "B": 12}, n_regions=8).cohort
    arguments = (
        cohort,
        (np.arange(2, 22), np.array([0, 1, 22, 23])),
        "diagnosis",
        [make_harmonizer("fc")],
        False,
    )
    expected, _, _ = fitting.harmonize_fold(*arguments)
    monkeypatch.setattr(fitting, "MAX_DOUBLE_CELLS", 500)
    before = cohort.edges["fc"].copy()
    train, _, _ = fitting.harmonize_fold(*arguments)

    np.testing.assert_array_equal(cohort.edges["fc"], before)
    assert train.edges["fc"].dtype == np.float32
    assert_allclose(train.edges["fc"], expected.edges["fc"], atol=1e-5)
