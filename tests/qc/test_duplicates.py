import numpy as np
import pandas as pd
import pytest

from benchmarks._harness import as_cohort, reference_tool
from bids_connharm import Cohort, simulate_study
from bids_connharm.core.folds import grouped_folds, person_ids, person_weights
from bids_connharm.duplicates import _centred_ranks
from bids_connharm.qc import link_duplicates, same_person_groups, scan_qc

N_PEOPLE = 40
COPIES = {
    "exact": lambda edges, rng: edges,
    "rescaled": lambda edges, rng: 0.5 * edges,
    "rounded": lambda edges, rng: (0.1 * edges).round(2) * 10,
    "noisy": lambda edges, rng: edges * rng.normal(1, 0.05, edges.shape),
}


@pytest.fixture(scope="module")
def study():
    return simulate_study({"A": 20, "B": 20}, n_regions=30).cohort


def relabelled(cohort):
    return cohort.with_columns(participant_id=[f"sub-{row}" for row in range(len(cohort))])


def filed_twice(cohort):
    return relabelled(cohort.take(np.tile(np.arange(len(cohort)), 2)))


@pytest.mark.parametrize("modality", ["sc", "fc"])
@pytest.mark.parametrize("copy", COPIES)
def test_everyone_filed_twice_is_linked_to_their_own_copy(study, modality, copy):
    edges = study.edges[modality]
    both = np.vstack([edges, COPIES[copy](edges, np.random.default_rng(0))])

    groups = same_person_groups(filed_twice(study).only(modality).with_edges(modality, both))

    np.testing.assert_array_equal(groups, np.tile(np.arange(N_PEOPLE), 2))


def test_linked_scans_share_a_fold_count_once_and_leave_one_unflagged(study):
    cohort = link_duplicates(filed_twice(study))
    flags = scan_qc(cohort)["flags"]

    assert link_duplicates(cohort) is cohort
    assert person_ids(cohort.scans).nunique() == person_weights(cohort.scans).sum() == N_PEOPLE
    for train, test in grouped_folds(cohort.scans, 5, seed=0):
        assert not set(train % N_PEOPLE) & set(test % N_PEOPLE)
    assert not flags[:N_PEOPLE].str.contains("two labels").any()
    assert all(f"those of sub-{row}:" in flags[N_PEOPLE + row] for row in range(N_PEOPLE))


def test_a_noisy_copy_filed_at_another_site_is_linked(study):
    cohort = relabelled(study.take([*range(N_PEOPLE), 0])).only("sc")
    edges = COPIES["noisy"](cohort.edges["sc"], np.random.default_rng(0))
    cohort = cohort.with_edges("sc", edges).with_columns(site=[*study.scans["site"], "B"])

    assert link_duplicates(cohort).scans["same_person_as"].dropna().to_dict() == {N_PEOPLE: "sub-0"}


def test_retests_under_new_labels_are_linked():
    cohort = simulate_study({"A": 20, "B": 20}, n_regions=30, sessions=2).cohort

    groups = same_person_groups(relabelled(cohort))

    np.testing.assert_array_equal(groups, pd.factorize(cohort.scans["participant_id"])[0])


@pytest.mark.parametrize("n_regions", [4, 8, 20, 40])
@pytest.mark.parametrize("patient_share", [0.07, 0.5])
def test_a_strong_disease_or_site_effect_links_no_one(n_regions, patient_share):
    people = {"A": 30, "B": 15, "C": 2, "D": 1}
    simulation = simulate_study(
        people, n_regions, site_effect=3, disease_effect=8, patient_share=patient_share
    )

    assert link_duplicates(simulation.cohort).scans["same_person_as"].isna().all()


def test_empty_scans_are_not_copies_of_each_other(study):
    sc = study.sc
    sc[:2], sc[2:4] = 0, np.nan
    cohort = Cohort.from_arrays(study.scans, study.atlas, sc=sc)

    assert link_duplicates(cohort).scans["same_person_as"].isna().all()


def test_the_users_own_column_is_trusted(study):
    cohort = filed_twice(study).with_columns(same_person_as=np.nan)

    assert len(set(same_person_groups(cohort))) == 2 * N_PEOPLE


@pytest.mark.usefixtures("reference_dir")
def test_most_real_retests_are_linked_and_no_two_people():
    cohort = as_cohort(reference_tool("study").load("neurodata_retest"))

    people = cohort.scans["participant_id"].groupby(same_person_groups(relabelled(cohort)))

    assert people.nunique().max() == 1
    assert (people.transform("size") > 1).mean() > 0.75


def test_ranks_are_those_of_pandas_with_ties_and_missing_values():
    values = np.random.default_rng(0).choice([np.nan, *range(8)], (30, 50)).astype(np.float32)
    values[:, 0] = np.nan
    ranks = pd.DataFrame(values).rank()
    np.testing.assert_array_equal(_centred_ranks(values), (ranks - ranks.mean()).fillna(0))
