"""Split-half train and test indices, grouped by family. Every harmonizer is scored on the same ones."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from bids_connharm.core.covariates import is_continuous, matching
from bids_connharm.core.folds import grouped_folds
from bids_connharm.core.values import as_categories
from bids_connharm.harmonization.base import Harmonizer

# Limits on what is scored in each half, which keep the evaluation of a large study quick.
MAX_SCANS = 300  # for the scores on edges, their presence and the views of FC
MAX_GRAPHS = 100  # for graph metrics and validity
MAX_PAIRS = 100  # of travelling subjects, and again of retests


@dataclass(frozen=True)
class SplitHalf:
    """One half of the people to fit on and the other to score, as row positions in the cohort.

    A table of pairs has the columns ``first`` and ``second`` (two scans of one person), and ``site``, the
    site of the first scan.

    Attributes
    ----------
    train : numpy.ndarray
        The scans that the harmonizer is fitted on. None is of a held-out person or of their family.
    demographics_train : numpy.ndarray
        The training scans that the predictors of age and sex are fitted on.
    test : numpy.ndarray
        One scan of each held-out person or, if most people were scanned at several sites, one from each site.
    test_one_per_person : numpy.ndarray
        The first scan of each person in ``test``.
    travellers : pandas.DataFrame
        Held-out pairs from two sites. The second scan is from ``comparison_site``.
    retests : pandas.DataFrame
        Held-out pairs from one site.
    comparison_site : str or None
        The site whose scans travelling subjects are compared with: the reference site if they visited it,
        or else the site that most of them visited. None if the study has no travelling subjects.
    reference_site : str or None
        The harmonizer's reference site.
    """

    train: np.ndarray
    demographics_train: np.ndarray
    test: np.ndarray
    test_one_per_person: np.ndarray
    travellers: pd.DataFrame
    retests: pd.DataFrame
    comparison_site: str | None
    reference_site: str | None

    @property
    def graph_test(self) -> np.ndarray:
        """The test scans for the scores that need a whole matrix: graph metrics and validity."""
        return self.test[:MAX_GRAPHS]


def split_in_halves(scans: pd.DataFrame, harmonizer: Harmonizer, seed: int) -> list[SplitHalf]:
    """Hold out each half of the people in turn. A site with no training scan is left out of that split."""
    if harmonizer.modality == "sc":  # Only FC depends on the task.
        scans = scans.drop(columns="task", errors="ignore")
    can_be_fitted = matching(scans, harmonizer.fit_on)
    visited_several_sites = scans.groupby("participant_id")["site"].nunique() > 1
    # Stratify by every combination of being a traveller, matching fit_on, and the target's class.
    strata = 2 * can_be_fitted + scans["participant_id"].map(visited_several_sites).to_numpy()
    if harmonizer.target and not is_continuous(scans[harmonizer.target]):
        strata += 4 * pd.factorize(as_categories(scans[harmonizer.target]))[0]
    comparison_site = _comparison_site(scans, harmonizer.reference_name)

    splits = []
    for train, test in grouped_folds(scans, 2, seed, strata):
        fitted_sites = scans["site"].iloc[train[can_be_fitted[train]]]
        at_fitted_site = scans["site"].isin(fitted_sites).to_numpy()
        train, test = train[at_fitted_site[train]], test[at_fitted_site[test]]
        if not len(test):
            continue
        training, held_out = (scans.iloc[rows].sample(frac=1, random_state=seed) for rows in (train, test))
        if visited_several_sites.mean() > 0.5:
            scored = _scans_within_people(held_out, has_travellers=comparison_site is not None)
        else:
            scored = interleave_sites(held_out.drop_duplicates("participant_id")).head(MAX_SCANS)
        at_comparison_site = held_out["site"] == comparison_site
        splits.append(
            SplitHalf(
                train=train,
                demographics_train=interleave_sites(_one_per_site(training)).index[:MAX_SCANS].to_numpy(),
                test=scored.index.to_numpy(),
                test_one_per_person=scored.drop_duplicates("participant_id").index.to_numpy(),
                travellers=_pairs(held_out[~at_comparison_site], held_out[at_comparison_site], "visit"),
                retests=_pairs(held_out, held_out, "site"),
                comparison_site=comparison_site,
                reference_site=harmonizer.reference_name,
            )
        )
    return splits


def interleave_sites(scans: pd.DataFrame) -> pd.DataFrame:
    """Order the rows so that any ``head`` is a stratified sample: two of each site, then in proportion."""
    sites = scans.groupby("site")
    site = sites.ngroup().to_numpy()
    position_in_site = (sites.cumcount().to_numpy() - 1).clip(0) / np.bincount(site)[site]
    return scans.iloc[np.argsort(position_in_site, kind="stable")]


def _one_per_site(scans: pd.DataFrame) -> pd.DataFrame:
    """Each person's first row at each of their sites."""
    return scans.drop_duplicates(["participant_id", "site"])


def _scans_within_people(held_out: pd.DataFrame, has_travellers: bool) -> pd.DataFrame:
    """One scan from each of a person's sites.

    If people changed site only between visits, one from each visit too: those who stayed show what time does.
    """
    if has_travellers:
        scans = _one_per_site(held_out)
    else:
        scans = held_out.drop_duplicates(list(held_out.filter(["participant_id", "site", "visit"])))
    by_person = np.argsort(pd.factorize(scans["participant_id"])[0], kind="stable")
    return scans.iloc[by_person].head(MAX_SCANS)


def _comparison_site(scans: pd.DataFrame, reference_site: str | None) -> str | None:
    same_visit = list(scans.filter(["participant_id", "task", "visit"]))
    travelled = scans.groupby(same_visit, dropna=False)["site"].transform("nunique") > 1
    visited = _one_per_site(scans[travelled])["site"]
    if visited.empty:
        return None
    return reference_site if (visited == reference_site).any() else visited.mode().iloc[0]


def _pairs(first: pd.DataFrame, second: pd.DataFrame, same: str) -> pd.DataFrame:
    """One pair for each person and site in ``first``. Its scans agree in task and in the column ``same``."""
    keys = list(first.filter(["participant_id", "task", same]))
    pairs = (
        first[list({*keys, "site"})]
        .assign(first=first.index)
        .merge(second[keys].assign(second=second.index), on=keys)
    )
    pairs = pairs[pairs["first"] != pairs["second"]]
    return interleave_sites(_one_per_site(pairs))[["first", "second", "site"]].head(MAX_PAIRS)
