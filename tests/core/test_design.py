import numpy as np
import pandas as pd
import pytest

from bids_connharm.core.design import check_design
from bids_connharm.core.errors import InputError


def table(**columns):
    """Twelve people at each of three sites, balanced unless a column is given."""
    return pd.DataFrame(
        {
            "participant_id": [f"sub-{k}" for k in range(36)],
            "site": np.repeat(["A", "B", "C"], 12),
            "age": np.resize(np.arange(20.0, 68, 4), 36),
            "sex": np.resize(["F", "M"], 36),
            "diagnosis": np.resize(["control", "control", "patient", "patient"], 36),
        }
        | columns
    )


def by_site(*values):
    return np.concatenate([np.resize(value, 12) for value in values])


def test_a_balanced_study_has_no_findings():
    assert check_design(table(), covariates=["age", "sex"], target="diagnosis", reference_site="B") == []


def test_one_site_has_nothing_to_harmonize():
    [finding] = check_design(table(site="A"), covariates=["age"], target="diagnosis")
    assert (finding.level, "nothing to harmonize" in finding.message) == ("info", True)


def test_small_sites_are_counted_in_people():
    scans = table(participant_id=[*range(24), *[24, 25, 26] * 4])
    small, reference = check_design(scans, reference_site="C")
    assert "C (3)" in small.message
    assert "reference site C is small" in reference.message


@pytest.mark.parametrize(
    ("columns", "options", "message"),
    [
        ({}, {"covariates": ["agee"]}, "no column agee.*age, sex"),
        ({}, {"reference_site": "D"}, "no site D.*A, B, C"),
        ({"site": [*"A" * 35, "B"]}, {"reference_site": "B"}, "larger site, such as A"),
        ({"site": list(map(str, range(36)))}, {}, "No site"),
        ({}, {"fit_on": {"diagnosis": "healthy"}}, "(?s)Site A, B, C has no scan.*control +patient"),
        ({"sex": by_site("F", "F", "M")}, {"covariates": ["sex"]}, "(?s)sex is confounded.*C +0 +12"),
        ({"tesla": by_site(1.5, 3, 3)}, {"covariates": ["tesla"]}, "tesla is confounded"),
        ({"months": table()["age"] * 12}, {"covariates": ["age", "months"]}, "determine the others"),
        ({}, {"covariates": ["participant_id"]}, "36 different values"),
        ({"diagnosis": by_site("a", "a", "b")}, {"target": "diagnosis"}, "(?s)--target none.*A +12 +0"),
        ({"diagnosis": by_site(["a", "b"], ["a", "b"], "c")}, {"target": "diagnosis"}, "confounded"),
        ({"diagnosis": by_site(["a", None], "a", "b")}, {"target": "diagnosis"}, "confounded"),
        (
            {"site": np.repeat(list("ABCDEF"), 6), "score": np.arange(36) // 6},
            {"target": "score"},
            "confounded",
        ),
    ],
)
def test_what_cannot_be_estimated_is_refused_with_the_reason(columns, options, message):
    with pytest.raises(InputError, match=message):
        check_design(table(**columns), **options)


def test_a_site_of_patients_alone_is_allowed_beside_mixed_sites():
    scans = table(diagnosis=by_site(["control", "patient"], ["control", "patient"], "patient"))
    [finding] = check_design(scans, target="diagnosis")
    assert finding.level == "warning"
    assert "Site C has a single diagnosis" in finding.message
    assert "its effect is understated" in finding.detail
    assert "do not predict it" in check_design(scans, target="diagnosis", protect=True)[0].detail


def test_classes_that_meet_only_through_a_third_can_be_estimated():
    scans = table(diagnosis=by_site(["a", "b"], ["b", "c"], ["b", "c"]))
    assert [finding.level for finding in check_design(scans, target="diagnosis")] == ["warning"]


@pytest.mark.parametrize(("gap", "level"), [(25, "warning"), (100, "critical")])
@pytest.mark.parametrize("role", [{"covariates": ["score"]}, {"target": "score"}])
def test_a_number_that_differs_by_site_is_reported_with_its_share(gap, level, role):
    scans = table(score=table()["age"] + by_site(0, 0, gap))
    share = scans.groupby("site")["score"].transform("mean").var() / scans["score"].var()
    [finding] = check_design(scans, **role)
    assert finding.level == level
    assert f"{share:.0%} of the variance in score" in finding.message
    assert "mean" in finding.message


def two_visits(sites, **columns):
    people = np.tile(np.arange(12), 2).astype(str)
    return pd.DataFrame(
        {"participant_id": people, "site": sites, "session_id": np.repeat(["1", "2"], 12)} | columns
    )


@pytest.mark.parametrize("columns", [{}, {"visit": np.repeat([1, 2], 12)}])
def test_a_scanner_upgrade_between_visits_is_critical_and_not_refused(columns):
    [finding] = check_design(two_visits(np.repeat(["old", "new"], 12), **columns))
    assert finding.level == "critical"
    assert "confounded with visit" in finding.message


def test_travellers_and_counterbalanced_visits_are_not_confounded():
    assert check_design(two_visits(np.repeat(["A", "B"], 12), visit=1)) == []
    assert check_design(two_visits([*"AB" * 6, *"BA" * 6], visit=np.repeat([1, 2], 12))) == []
    assert check_design(two_visits([*"AAB" * 8], visit=np.repeat([1, 2], 12)))[0].message.startswith("Small")


def test_people_who_changed_site_but_have_only_one_known_visit_show_no_order():
    scans = pd.DataFrame({"participant_id": list("aabb"), "site": list("ABAB"), "visit": ["1", None] * 2})
    assert not any("visit" in finding.message for finding in check_design(scans))
