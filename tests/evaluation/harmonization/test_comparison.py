from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from benchmarks._harness import as_cohort, reference_tool
from bids_connharm import graph_metrics, make_harmonizer
from bids_connharm.assembly.functional import timeseries_to_fc
from bids_connharm.core.connectome import Connectome
from bids_connharm.core.edges import to_edges, to_matrices
from bids_connharm.core.errors import InputError, TrainingError
from bids_connharm.evaluation.harmonization.centring import inner_products
from bids_connharm.evaluation.harmonization.comparison import evaluate_harmonization
from bids_connharm.evaluation.harmonization.scores import PAIRED_SCORES
from bids_connharm.evaluation.harmonization.site_variance import SiteAnova
from bids_connharm.evaluation.harmonization.split_half import MAX_SCANS, split_in_halves
from bids_connharm.evaluation.harmonization.views import fc_views, normalized_clustering, presence
from bids_connharm.harmonization.base import Harmonizer
from bids_connharm.simulation.study import simulate_study


@dataclass(repr=False, eq=False)
class Shift(Harmonizer):
    """Moves site means together, and keeps the share ``kept`` of each person's deviation."""

    kept: float = 1.0

    def _fit(self, data):
        self.means_ = pd.DataFrame(data.edges).groupby(data.sites).mean().to_numpy(float)

    def _adjust(self, batch):
        return self.means_.mean(0) + self.kept * (batch.edges - self.means_[batch.sites])


class Idle(Shift):
    def _adjust(self, batch):
        return batch.edges.astype(float)


class Noisy(Shift):
    """Errs on the site means, by an amount that depends on the seed."""

    def _fit(self, data):
        super()._fit(data)
        rng = np.random.default_rng(self.seed)
        self.means_ = self.means_ + rng.normal(0, rng.uniform(0, 0.03), self.means_.shape)


class AgeLeak(Shift):
    """Writes each scan's age into its edges."""

    def _adjust(self, batch):
        return super()._adjust(batch) + 0.2 * batch.covariates[:, :1]


class Broken(Shift):
    def _fit(self, data):
        raise TrainingError("The loss diverged.")


def evaluated(cohort, modality="sc", **options):
    return evaluate_harmonization(cohort, {"combat": make_harmonizer(modality, "combat", **options)})


def values(table):
    return table.pivot(index="method", columns="score", values="value")


def outcome(tables):
    return tables["harmonization_verdict"]["outcome"].item()


@pytest.fixture(scope="module")
def retested():
    return simulate_study({"A": 40, "B": 40}, sessions=2, site_effect=2).cohort


@pytest.fixture(scope="module")
def compared(retested):
    methods = {
        "shrink": Shift("fc", kept=0.3),
        "shift": Shift("fc"),
        "idle": Idle("fc"),
        "broken": Broken("fc"),
    }
    calls = []
    return evaluate_harmonization(retested, methods, progress=lambda *call: calls.append(call)), calls


def test_shrinking_everyone_is_called_harm_though_it_removes_the_site_effect(compared):
    tables, _ = compared
    scores, text = values(tables["harmonization_scores"]), tables["harmonization_verdict"]["text"].item()

    assert scores.loc["shrink", "site_variance_left"] < 0.2
    assert scores.loc["shrink", "spread"] == pytest.approx(0.3, abs=0.05)
    assert outcome(tables) == "harmed"
    assert "shrink did harm" in text
    assert "shift left the least" in text


def test_a_method_that_does_nothing_scores_as_none(compared):
    scores = values(compared[0]["harmonization_scores"])

    assert_allclose(scores.loc["idle"], scores.loc["none"], atol=1e-3)


def test_methods_are_ranked_and_one_that_fails_is_named(compared):
    tables, calls = compared

    assert tables["harmonization_ranking"].set_index("score")["best"]["fidelity"].startswith("idle")
    assert "broken" not in set(tables["harmonization_scores"]["method"])
    assert tables["evaluation_notes"]["note"].str.contains("broken .* diverged").any()
    assert calls == [(done, 40) for done in range(1, 41)]


def test_a_true_lead_is_named_and_site_variance_is_ranked_once():
    cohort = simulate_study({"A": 30, "B": 30}, 12, site_effect=2).cohort

    tables = evaluate_harmonization(cohort, {"idle": Idle("fc"), "shift": Shift("fc")})
    ranking = tables["harmonization_ranking"].set_index("score")

    assert ranking.loc["site_share", "winner"] == "shift"
    assert ranking.loc["site_share", "lead_low"] > 0
    assert "site_variance_left" not in ranking.index


@pytest.mark.parametrize("seed", range(3))
def test_two_copies_of_a_method_that_differ_by_noise_have_no_winner(seed):
    cohort = simulate_study({"A": 30, "B": 30}, 12, site_effect=2, seed=seed).cohort

    tables = evaluate_harmonization(cohort, {"one": Noisy("fc", seed=0), "two": Noisy("fc", seed=50)})

    assert tables["harmonization_ranking"]["lead"].max() > 0
    assert tables["harmonization_ranking"]["winner"].isna().all()
    assert "cannot be told apart" in tables["harmonization_verdict"]["text"].item()


def test_comparing_methods_leaves_the_main_methods_scores_alone(retested, compared):
    alone = evaluate_harmonization(retested, {"shrink": Shift("fc", kept=0.3)})["harmonization_scores"]

    pd.testing.assert_frame_equal(alone, compared[0]["harmonization_scores"].head(len(alone)))


def test_a_method_that_does_nothing_is_not_said_to_help(retested):
    assert outcome(evaluate_harmonization(retested, {"idle": Idle("fc")})) == "unknown"


def with_effects(cohort, **effects):
    """Replace FC with noise, plus a random pattern for each effect, scaled by its size in each scan."""
    rng = np.random.default_rng(0)
    edges = rng.normal(0, 0.02, cohort.edges["fc"].shape)
    for sizes in effects.values():
        edges += np.outer(sizes, rng.normal(0, 0.02, edges.shape[1]))
    return cohort.only("fc").with_edges("fc", edges)


@pytest.mark.parametrize(
    ("method", "site_effect", "expected"),
    [(Shift, 0.4, "unknown"), (Shift, 3, "helped"), (Idle, 1, "unknown")],
)
def test_removing_case_mix_blindly_is_explained_and_hides_no_site_effect(method, site_effect, expected):
    cohort = simulate_study({"A": 80, "B": 80}, 12, patient_share={"A": 0.2, "B": 0.8}).cohort
    scans = cohort.scans
    cohort = with_effects(
        cohort, site=site_effect * (scans["site"] == "B"), disease=2.0 * (scans["diagnosis"] == "patient")
    )

    verdict = evaluate_harmonization(cohort, {"blind": method("fc", target="diagnosis")})
    verdict = verdict["harmonization_verdict"].iloc[0]

    assert verdict["site_effect"]
    assert verdict["outcome"] == expected
    assert ("differ in case mix" in verdict["text"]) == (method is Shift)


@pytest.mark.parametrize("n_movers", [30, 60])
@pytest.mark.parametrize("site_effect", [0, 2])
def test_change_over_time_is_not_taken_for_the_new_scanners_effect(n_movers, site_effect):
    cohort = simulate_study({"old": 80}, 12, sessions=2).cohort
    later = cohort.scans["visit"] == "2"
    moved = later & (pd.factorize(cohort.scans["participant_id"])[0] < n_movers)
    cohort = cohort.with_columns(site=np.where(moved, "new", "old"))
    cohort = with_effects(cohort, site=site_effect * moved, time=2.0 * later)

    tables = evaluate_harmonization(cohort, {"linear": make_harmonizer("fc", "linear", covariates="visit")})
    unadjusted = evaluate_harmonization(cohort, {"idle": Idle("fc")})

    assert outcome(tables) == ("helped" if site_effect else "not_needed")
    assert unadjusted["harmonization_verdict"]["site_effect"].item() == bool(site_effect)


def test_a_visit_label_that_one_site_alone_uses_does_not_hide_its_effect(retested):
    cohort = retested.with_columns(visit=retested.scans["visit"].mask(retested.scans["site"] == "B", "base"))

    assert outcome(evaluated(cohort, "fc")) == "helped"


def test_people_filed_twice_get_the_scores_of_people_filed_once():
    once = simulate_study({"A": 20, "B": 20}, site_effect=2).cohort
    twice = once.take(np.tile(np.arange(40), 2))
    twice = twice.with_columns(participant_id=twice.scans["participant_id"] + np.repeat(["", "b"], 40))

    pd.testing.assert_frame_equal(
        evaluated(twice)["harmonization_scores"], evaluated(once)["harmonization_scores"]
    )


def test_retests_alone_are_bounded_by_different_people_and_the_same_person(compared):
    paired = values(compared[0]["paired_scores"])

    assert paired.loc["strangers", "MAE"] > paired.loc["retest", "MAE"]
    chance = 1 / 20
    assert paired.loc["strangers", "FA"] < 2 * chance < paired.loc["retest", "FA"]


@pytest.mark.parametrize("modality", ["sc", "fc"])
def test_combat_helps_the_edges_and_gives_the_same_numbers_again(retested, modality):
    tables = evaluated(retested, modality, covariates=["age", "sex"])
    again = evaluated(retested, modality, covariates=["age", "sex"])

    assert values(tables["harmonization_scores"]).loc["combat", "site_variance_left"] < 0.5
    # ComBat cannot make an absent edge present, and the verdict says so.
    assert outcome(tables) == {"sc": "partly", "fc": "helped"}[modality]
    assert ("edge presence" in tables["harmonization_verdict"]["text"].item()) == (modality == "sc")
    pd.testing.assert_frame_equal(tables["harmonization_scores"], again["harmonization_scores"])


def test_a_single_covariate_and_a_numeric_reference_site_are_accepted_as_by_fit():
    cohort = simulate_study({"1": 12, "2": 12}, n_regions=8, travellers=6, site_effect=2).cohort

    loose = evaluated(cohort, covariates="age", reference_site=1)
    strict = evaluated(cohort, covariates=["age"], reference_site="1")

    assert outcome(loose) != "unknown"
    for name, table in strict.items():
        pd.testing.assert_frame_equal(loose[name], table)


@pytest.mark.parametrize(
    ("harmonizers", "message"),
    [
        ({}, "one or more harmonizers by name"),
        (Shift("fc"), "one or more harmonizers by name"),
        ({"none": Shift("fc")}, "another name"),
        ({"shift": Shift("fc", target="height")}, "height"),
    ],
)
def test_harmonizers_that_cannot_be_evaluated_are_refused(retested, harmonizers, message):
    with pytest.raises(InputError, match=message):
        evaluate_harmonization(retested, harmonizers)


def test_without_a_site_effect_the_noise_that_harmonizing_adds_is_shown():
    cohort = simulate_study(dict.fromkeys("ABCDEF", 10), site_effect=0).cohort

    tables = evaluate_harmonization(cohort, {"shift": Shift("fc")})

    # Offsets from five people add a fifth of the within-site variance; pooling the halves would hide it.
    assert values(tables["harmonization_scores"]).loc["shift", "site_share"] == pytest.approx(1 / 6, abs=0.07)
    assert outcome(tables) == "not_needed"


def test_writing_age_into_the_scans_does_not_raise_its_prediction(retested):
    methods = {"leaky": AgeLeak("fc", covariates=["age"]), "shift": Shift("fc", covariates=["age"])}

    ages = values(evaluate_harmonization(retested, methods)["harmonization_scores"])["age_prediction"]

    assert ages["leaky"] == pytest.approx(ages["shift"])


@pytest.mark.parametrize("reference_site", ["B", None])
def test_travellers_give_every_score_between_its_bounds(reference_site):
    cohort = simulate_study({"A": 12, "B": 12}, travellers=24, sessions=2, site_effect=2).cohort

    table = evaluated(cohort, reference_site=reference_site)["paired_scores"]

    assert list(table["score"].unique()) == list(PAIRED_SCORES)
    assert list(table["role"].unique()) == ["lower_bound", "method", "upper_bound"]
    assert values(table)["MAE"].sort_values().index.tolist() == ["retest", "combat", "none"]
    assert table.query("score == 'MAE'")["scaled"].iloc[[0, 2]].tolist() == [0, 1]


def test_ten_people_at_three_sites_are_enough():
    cohort = simulate_study({"A": 4, "B": 3, "C": 3}, travellers=10, site_effect=2).cohort
    cohort = cohort.take(cohort.scans.groupby("participant_id")["site"].transform("nunique") == 3)

    tables = evaluated(cohort, covariates=["age", "sex"], reference_site="A")

    assert tables["harmonization_verdict"]["site_effect"].item()
    assert tables["paired_scores"].query("score == 'MAE'")["n_pairs"].tolist() == [20, 20]


@pytest.mark.parametrize("options", [{}, {"fit_on": {"diagnosis": "control"}}])
def test_tiny_sites_do_not_stop_the_scoring(options):
    cohort = simulate_study({"A": 30, "B": 20, "C": 5, "D": 1}, site_effect=2).cohort
    cohort = cohort.with_columns(
        diagnosis=cohort.scans["diagnosis"].mask(cohort.scans["site"] == "D", "control")
    )

    tables = evaluated(cohort, **options)

    assert outcome(tables) in ("helped", "partly")
    assert tables["evaluation_notes"]["note"].str.startswith("Site D has too few").any()


@pytest.mark.parametrize("people", [{"A": 2, "B": 2}, {"A": 1, "B": 1}, {"A": 8}])
def test_a_study_that_cannot_be_scored_says_so(people):
    assert outcome(evaluated(simulate_study(people).cohort)) == "unknown"


@pytest.mark.parametrize("modality", ["sc", "fc"])
def test_every_score_is_given_despite_missing_regions(retested, modality):
    edges = retested.edges[modality].astype(float)
    edges[::7, :19] = np.nan

    tables, whole = evaluated(retested.with_edges(modality, edges), modality), evaluated(retested, modality)

    assert outcome(tables) == outcome(whole)
    for name in ("harmonization_scores", "paired_scores"):
        assert tables[name]["score"].tolist() == whole[name]["score"].tolist()


def test_no_one_scored_is_fitted_on_nor_their_family_and_large_studies_are_capped():
    person = np.arange(4000) // 2
    scans = pd.DataFrame({"participant_id": person, "family_id": person // 3, "site": (person % 50 == 0) * 1})

    for split in split_in_halves(scans, Shift(), seed=0):
        scored = np.concatenate([split.test, split.retests["first"], split.retests["second"]])
        assert not set(scans["family_id"][scored]) & set(scans["family_id"][split.train])
        assert set(split.demographics_train) <= set(split.train)
        assert len(split.test) == MAX_SCANS
        assert scans["site"][split.test].mean() == pytest.approx(1 / 50, abs=0.01)


@pytest.mark.parametrize("travelled", [False, True])
def test_site_variance_is_unbiased_beside_a_confounded_covariate(travelled):
    rng, site = np.random.default_rng(0), np.arange(24) % 3
    person = np.arange(24) // 3 if travelled else np.arange(24)
    age = (person if travelled else site + rng.normal(size=24))[:, None]
    offsets, slopes, own = (rng.normal(0, sd, (n, 20000)) for sd, n in ((0.5, 3), (1, 1), (1, 24)))
    data = offsets[site] + age * slopes + own[person] + rng.normal(size=(24, 20000))
    design = SiteAnova(pd.DataFrame({"participant_id": person, "site": site}), age)

    assert design.variances(inner_products(data)).between[0] / 20000 == pytest.approx(0.25, abs=0.02)


@pytest.fixture(scope="module")
def trackers(reference_dir):
    return as_cohort(reference_tool("study").load("bnu1_trackers"))


def test_paired_scores_agree_with_the_reference_scorer(trackers):
    harmonizer, expected, sizes = make_harmonizer("sc", "combat", reference_site="probCSD"), [], []
    for split in split_in_halves(trackers.scans, harmonizer, seed=0):
        harmonized = harmonizer.fit(trackers.take(split.train)).transform(trackers).sc
        for _, pairs in split.travellers.groupby("site"):
            first, second = (trackers.scans.iloc[pairs[scan]] for scan in ("first", "second"))
            assert first["visit"].tolist() == second["visit"].tolist()
            truth = trackers.matrices("sc", second.index)
            expected.append(reference_tool("scorecard").compare(harmonized[first.index], truth))
            sizes.append(len(pairs))

    found = values(evaluated(trackers, reference_site="probCSD")["paired_scores"]).loc["combat"]

    assert sum(sizes) == 2 * 57
    assert_allclose(found[list(expected[0])], np.average(pd.DataFrame(expected), 0, sizes), rtol=1e-12)


def test_site_variance_agrees_with_the_reference_scorer(trackers):
    scans = trackers.scans.sample(frac=1, random_state=0).drop_duplicates("participant_id")
    roots = np.sqrt(trackers.edges["sc"][scans.index], dtype=float)

    between = SiteAnova(scans, np.empty((len(scans), 0))).variances(inner_products(roots)).between[0]

    assert between == pytest.approx(reference_tool("scorecard").site_variance(roots, scans["site"]))


def test_the_views_agree_with_the_reference_scorer(trackers):
    scorecard, edges = reference_tool("scorecard"), trackers.edges["sc"][:5]
    expected, metrics = scorecard.sc_views(to_matrices(edges)), graph_metrics(to_matrices(edges))
    assert_allclose(presence(edges), expected["presence"])
    assert_allclose(metrics["strength"], expected["strength"], rtol=1e-5)
    assert_allclose(normalized_clustering(metrics["clustering"], edges), expected["clustering"], rtol=1e-4)

    series = np.random.default_rng(0).normal(size=(6, 20, 12))  # fewer volumes than regions
    matrices = np.array([np.corrcoef(one) for one in series])
    matrices[0, 3], matrices[0, :, 3] = np.nan, np.nan
    mean = np.nanmean(matrices, 0)
    expected, found = scorecard.fc_views(matrices, mean), fc_views(to_edges(matrices), to_edges(mean))
    for view, sign in {"tangent": 1, "partial": -1, "spectrum": 1}.items():
        assert_allclose(sign * found[view], expected[view], atol=1e-3)


def test_success_is_not_claimed_if_the_site_remains_in_a_view():
    cohort = simulate_study({"A": 30, "B": 30}, 12, site_effect=2).cohort.only("fc")
    rng, volumes = np.random.default_rng(0), cohort.scans["site"].map({"A": 15, "B": 300})
    series = [rng.multivariate_normal(np.zeros(12), *each) for each in zip(cohort.fc, volumes, strict=True)]
    cohort = cohort.with_edges("fc", to_edges(np.array([np.corrcoef(one.T) for one in series])))

    tables = evaluate_harmonization(cohort, {"shift": Shift("fc")})
    left = values(tables["harmonization_scores"]).loc["shift"]

    assert left["site_variance_left"] < 0.5 < left["site_variance_left_spectrum"]
    assert outcome(tables) == "partly"
    assert "the spectrum (" in tables["harmonization_verdict"]["text"].item()


def test_each_sites_distance_is_its_known_offset_whatever_its_noise_and_the_furthest_is_named():
    cohort = simulate_study({"A": 40, "B": 40, "C": 10, "D": 10}, 30).cohort
    sites = cohort.scans["site"]
    edges = with_effects(cohort, site=1.0 * (sites == "D")).edges["fc"]
    edges[sites == "C"] *= 2
    deviation = np.sqrt(0.9 + 0.1 * 2**2)

    tables = evaluate_harmonization(cohort.only("fc").with_edges("fc", edges), {"idle": Idle("fc")})
    found = tables["site_distances"].query("method == 'idle'").set_index("site")["value"]

    assert_allclose(found * deviation, [1 / 6, 1 / 6, 1 / 9, 1], atol=0.15)
    assert f" and D after ({found['D']:.2f})." in tables["harmonization_verdict"]["text"].item()


def test_partial_correlations_are_valid_if_their_negation_is_semidefinite():
    cohort = simulate_study(people={"A": 8, "B": 8}, n_regions=6).cohort.only("fc")
    series = np.random.default_rng(0).normal(size=(len(cohort), 300, 6))
    matrices = np.array(
        [timeseries_to_fc(one - 0.9 * one.mean(1, keepdims=True), "partial") for one in series]
    )
    assert np.linalg.eigvalsh(matrices)[:, 0].max() < -0.5
    read = [Connectome.from_matrix(matrix, "fc", cohort.atlas, "partial") for matrix in matrices]
    assert not any(one.notes for one in read)

    cohort = replace(cohort, edges={"fc": np.array([one.edges for one in read])}, measures={"fc": "partial"})
    assert_allclose(Idle("fc").fit_transform(cohort).fc, matrices)
    scores = evaluate_harmonization(cohort, {"idle": Idle("fc")})["harmonization_scores"]
    assert scores.loc[scores["score"] == "valid", "value"].tolist() == [1, 1]
    impossible = cohort.with_edges("fc", -cohort.edges["fc"])
    assert np.linalg.eigvalsh(to_matrices(-Idle("fc").fit_transform(impossible).edges["fc"], 1.0)).min() > 0
