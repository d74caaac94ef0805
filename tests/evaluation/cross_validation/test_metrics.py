from itertools import product

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.stats import norm
from sklearn import metrics

from bids_connharm.evaluation.cross_validation.metrics import (
    HeldOutPredictions,
    stratified_auc,
    stratified_correlation,
)
from bids_connharm.evaluation.cross_validation.resampling import (
    LabelledScans,
    bootstrap_interval,
    p_against_chance,
    p_between_models,
)


def predictions_of(decision_scores):
    together = np.zeros(len(decision_scores), int)
    return HeldOutPredictions.with_guesses(
        decision_scores, np.full(decision_scores.shape, 1 / decision_scores.shape[1]), together, together
    )


def scans_of(truth, people=None, groups=None, sites=None):
    rows = np.arange(len(truth))
    people = rows if people is None else people
    sites = np.zeros(len(truth), int) if sites is None else sites
    return LabelledScans(
        truth, np.ones(len(truth)), people if groups is None else groups, people, sites, rows, seed=0
    )


def two_columns(scores):
    return np.column_stack([np.zeros(len(scores)), scores])


@pytest.mark.parametrize("n_classes", [2, 4])
def test_class_metrics_equal_those_of_scikit_learn(n_classes):
    rng = np.random.default_rng(0)
    truth, weights = rng.integers(n_classes, size=200), rng.random(200)
    predictions = predictions_of(rng.normal(size=(200, n_classes)) + np.eye(n_classes)[truth])
    probabilities, predicted, weighted = (
        predictions.probabilities,
        predictions.decision_scores.argmax(1),
        {"sample_weight": weights},
    )
    precision, recall, f1, _ = metrics.precision_recall_fscore_support(
        truth, predicted, average="macro", **weighted
    )
    expected = {
        "auc": metrics.roc_auc_score(np.eye(n_classes)[truth], probabilities, **weighted),
        "balanced_accuracy": metrics.balanced_accuracy_score(truth, predicted, **weighted),
        "accuracy": metrics.accuracy_score(truth, predicted, **weighted),
        "brier": metrics.brier_score_loss(truth, probabilities, scale_by_half=True, **weighted),
        "precision": precision,
        "recall": recall,
        "f1": f1,
    }

    ours = predictions.overall_metrics(truth, weights[None])

    assert {name: ours[name][0] for name in expected} == pytest.approx(expected)


def test_at_one_site_both_aucs_agree_even_in_a_draw_that_lacks_a_class():
    truth = np.arange(30) % 3
    model = predictions_of(np.random.default_rng(0).normal(size=(30, 3)) + np.eye(3)[truth])

    scores = model.overall_metrics(truth, np.array([truth >= 0, truth > 0], float))

    assert_allclose(scores["auc"], scores["auc_within_site"], equal_nan=False)


def test_auc_within_strata_equals_counting_pairs():
    rng = np.random.default_rng(0)
    scores, strata, positive, weights = *rng.integers(4, size=(2, 40)), rng.random(40) < 0.4, rng.random(40)
    pairs = [
        (i, j)
        for i, j in product(range(40), repeat=2)
        if positive[i] > positive[j] and strata[i] == strata[j]
    ]
    wins = [(np.sign(scores[i] - scores[j]) + 1) / 2 for i, j in pairs]

    expected = np.average(wins, weights=[weights[i] * weights[j] for i, j in pairs])

    assert_allclose(stratified_auc(scores, positive, weights[None], strata), expected)


def test_correlation_within_strata_ignores_their_means():
    rng = np.random.default_rng(0)
    strata = np.arange(60) % 3
    values = pd.DataFrame(rng.normal(size=(60, 2)) + 10 * strata[:, None])
    centred = values - values.groupby(strata).transform("mean")

    assert_allclose(
        stratified_correlation(*values.to_numpy().T, np.ones((1, 60)), strata), centred.corr()[0][1]
    )


def test_intervals_count_people_not_scans_and_double_the_variance():
    rng = np.random.default_rng(0)
    truth = np.arange(200) % 2
    scores = rng.normal(truth)

    def accuracy_interval(copies):
        people = np.arange(200).repeat(copies)
        predictions, scans = (
            predictions_of(two_columns(scores[people] - 0.5)),
            scans_of(truth[people], people),
        )
        return bootstrap_interval(
            np.concatenate(
                [predictions.overall_metrics(truth[people], w)["accuracy"] for w in scans.bootstrap_weights()]
            )
        )

    accuracy = np.mean((scores > 0.5) == truth)
    binomial = norm.interval(0.95, accuracy, np.sqrt(2 * accuracy * (1 - accuracy) / 200))
    assert_allclose(accuracy_interval(1), binomial, atol=0.01)
    assert_allclose(accuracy_interval(4), accuracy_interval(1))


def test_permutations_keep_labels_within_a_site_and_together_within_a_person_and_family():
    people = np.repeat(np.arange(24), np.arange(24) // 8 + 1)
    groups, sites = people // 2, people // 2 % 2
    permutations = next(scans_of(people, people, groups, sites).label_permutations())[:50]

    for donors in permutations:
        assert_array_equal(np.sort(donors), np.arange(len(people)))
        assert_array_equal(sites[donors], sites)
        for unit in (people, groups):
            assert_array_equal(unit[donors] == unit[donors, None], unit == unit[:, None])
    assert set(people[permutations[:, 0]]) == {0, 1, 4, 5}


def test_the_test_against_chance_is_mann_whitney_with_twice_the_variance():
    truth = np.arange(200) % 2
    scores = np.random.default_rng(1).normal(0.3 * truth)
    z = (metrics.roc_auc_score(truth, scores) - 0.5) / np.sqrt(201 / (12 * 100 * 100))

    [p] = p_against_chance([predictions_of(two_columns(scores))], scans_of(truth))

    assert p == pytest.approx(norm.sf(z / np.sqrt(2)), abs=0.015)


def test_models_differ_by_their_ranking_and_not_by_their_confidence():
    rng = np.random.default_rng(0)
    truth = np.arange(100) % 2
    scores, scans = rng.normal(2 * truth), scans_of(truth)
    good, more_confident, noise = (
        predictions_of(two_columns(s)) for s in (scores, 3 * scores, rng.normal(size=100))
    )

    assert p_between_models(good, more_confident, scans) == 1
    assert p_between_models(good, noise, scans) == p_between_models(noise, good, scans) < 0.01
