"""Each stage of the default SC method does its job, and can be switched off."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from bids_connharm import BayesSC, Cohort, InputError, Model, load_model, simulate_study
from bids_connharm.core.edges import edge_ends
from bids_connharm.harmonization.bayes.shrinkage import shrink_means
from tests.harmonization._known_truth import ATLAS, MEAN, cohort_of, noise, rms, table, values_of
from tests.harmonization._studies import study

WORDS = {
    "outliers": "median connectome",
    "pairing": "random intercept",
    "gain": "median scan",
    "shrinkage": "James-Stein",
    "scales": "mean absolute deviation",
    "damping": "2a / (1 + a^2)",
    "neighbours": "ridge regression",
    "spread": "reference site's spread",
    "presence": "prevalence",
}


@pytest.fixture(scope="module")
def travelling():
    cohort = simulate_study({"A": 12, "B": 12}, 12, travellers=6).cohort.only("sc")
    edges = cohort.edges["sc"].copy()
    edges[3] = edges[3, ::-1]  # an outlier
    cohort = cohort.with_edges("sc", edges)
    return cohort, BayesSC(reference_site="A").fit(cohort)


@pytest.mark.parametrize("stage", BayesSC.stages)
def test_a_skipped_stage_changes_the_result_and_leaves_the_methods_text(travelling, stage, tmp_path):
    cohort, whole = travelling
    Model(cohort.atlas, {"sc": BayesSC(reference_site="A", skip=[stage]).fit(cohort)}).save(tmp_path)
    without = load_model(tmp_path).harmonizers["sc"]
    assert (without.transform(cohort).sc != whole.transform(cohort).sc).any()
    assert WORDS[stage] in whole.methods_text()
    assert WORDS[stage] not in without.methods_text()


def test_the_methods_text_leaves_out_stages_that_had_nothing_to_do():
    text = BayesSC().fit(cohort_of(table(A=9, B=9), noise(np.random.default_rng(0), 18))).methods_text()
    assert {stage for stage, words in WORDS.items() if words in text} == {
        "gain",
        "shrinkage",
        "scales",
        "damping",
    }


def test_an_unknown_stage_is_refused():
    with pytest.raises(InputError, match=r"no stage dampening.*damping"):
        BayesSC(skip="dampening").fit(study())


def test_with_every_stage_skipped_the_sites_mean_roots_are_shifted():
    rng, scans = np.random.default_rng(0), table(A=8, B=5)
    values = noise(rng, 13) + np.repeat(noise(rng, 2), [8, 5], 0)
    expected = values - pd.DataFrame(values).groupby(scans["site"]).transform("mean") + values.mean(0)
    after = BayesSC(skip=BayesSC.stages).fit_transform(cohort_of(scans, values))
    assert_allclose(values_of(after), expected.clip((MEAN + values).min() - MEAN, axis=1), atol=1e-4)


def test_two_means_are_shrunk_by_the_james_stein_factor():
    means = np.random.default_rng(0).uniform(-1, 1, (2, 500))
    gap, sampling_variance = means[0] - means[1], 1 / 5 + 1 / 20
    shrunk = shrink_means(means, np.diag([1 / 5, 1 / 20]), np.ones(500))
    assert_allclose(shrunk[0] - shrunk[1], gap * (1 - sampling_variance / np.mean(gap**2)), atol=1e-5)
    assert_allclose([5, 20] @ shrunk, [5, 20] @ means, atol=1e-4)


def test_principal_axes_remove_the_noise_that_many_edges_share():
    rng = np.random.default_rng(0)
    truth, shared = 0.5 * noise(rng, 12), 2 * noise(rng, 1)
    people = noise(rng, 200) + rng.normal(size=(200, 1)) * shared
    means = truth + (noise(rng, 12) + rng.normal(size=(12, 1)) * shared) / 10**0.5
    plain, along_axes = (
        rms((shrink_means(means, np.eye(12) / 10, people.var(0), residuals) - truth).std(0))
        for residuals in (None, people)
    )
    assert along_axes < 0.85 * plain


# A reference site


def disagreeing_sites(travellers):
    """Site B finds a third to three times A's roots. Patients differ on a fifth of the edges."""
    rng, scans = np.random.default_rng(1), table(A=100, B=100)
    is_patient, pattern = np.arange(200) % 2 == 0, rng.choice([-1, 0, 1], ATLAS.n_edges, p=[0.1, 0.8, 0.1])
    if travellers:
        scans["participant_id"] = np.tile(scans["participant_id"][:100], 2)
    people = noise(rng, 200)[pd.factorize(scans["participant_id"])[0]]
    values = people + noise(rng, 200) / 2 + np.outer(is_patient, pattern)
    values[100:] = (MEAN + values[100:]) * 3 ** rng.uniform(-1, 1, ATLAS.n_edges) - MEAN
    return cohort_of(scans, values), is_patient[:100], pattern


@pytest.mark.parametrize("travellers", [False, True])
def test_a_reference_site_keeps_the_others_spread_and_effects_unless_it_is_predicted(travellers):
    cohort, is_patient, pattern = disagreeing_sites(travellers)

    def kept(**options):
        at_a, at_b = np.split(values_of(BayesSC(reference_site="A", **options).fit_transform(cohort)), 2)
        effects = [(each[is_patient].mean(0) - each[~is_patient].mean(0)) @ pattern for each in (at_a, at_b)]
        return at_b.std(0).mean() / at_a.std(0).mean(), effects[1] / effects[0]

    assert kept() == pytest.approx((1, 1), abs=0.1 if travellers else 0.06)
    assert kept(predict_reference=True)[0] < 0.88


def test_predicting_needs_a_reference_site():
    (finding,) = BayesSC(predict_reference=True).check(table(A=20, B=20))
    assert "no reference site to predict" in finding.message


# Presence


@pytest.mark.parametrize("reference_site", ["A", "B", None])
def test_new_people_get_the_references_density_and_keep_their_differences_in_it(reference_site):
    rng, scans = np.random.default_rng(2), table(A=160, B=160)
    first, second = edge_ends(len(ATLAS))
    regions = rng.lognormal(0, 0.2, (320, len(ATLAS))) * rng.lognormal(0, 0.25, (320, 1))
    rates = rng.lognormal(0, 1.5, ATLAS.n_edges) * regions[:, first] * regions[:, second]
    counts = rng.poisson(rates * np.repeat([1, 4], 160)[:, None]).astype(np.float32)
    cohort, new = Cohort(scans, ATLAS, {"sc": counts}), np.arange(320) % 2 == 0
    model = BayesSC(reference_site=reference_site).fit(cohort.take(~new))
    before, after = (
        (edges > 0).mean(1).reshape(2, -1)
        for edges in (counts[new], model.transform(cohort.take(new)).edges["sc"])
    )
    assert np.ptp(before.mean(1)) > 0.2
    assert np.ptp(after.mean(1)) < 0.05
    assert min(np.corrcoef(*site)[0, 1] for site in zip(before, after, strict=True)) > 0.9
    assert (after.std(1) > 0.8 * before.std(1)).all()


def test_without_the_presence_stage_no_edge_is_filled_or_removed():
    cohort = study({"A": 20, "B": 20}, strength={"B": 4}, typical=0.7)
    assert_array_equal(BayesSC(skip=["presence"]).fit_transform(cohort).sc > 0, cohort.sc > 0)


@pytest.mark.parametrize("unit", [1e-7, 0.937, 1e4 / 3])
def test_weights_that_are_not_counts_get_seven_digits(travelling, unit):
    cohort = travelling[0].with_edges("sc", travelling[0].edges["sc"].astype(float) * unit)

    model = BayesSC().fit(cohort)
    weights = model.transform(cohort).edges["sc"][:, model.estimable_.all(0)].ravel()

    assert weights.tolist() == [float(f"{weight:.7g}") for weight in weights]
    assert weights.tolist() != [float(f"{weight:.6g}") for weight in weights]
