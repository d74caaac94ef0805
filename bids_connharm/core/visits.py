"""Time in a longitudinal study: which scans are from which visit, and who changed site between visits."""

import re

import numpy as np
import pandas as pd

VISIT_COLUMNS = ("visit", "session_id")  # The first that a study has tells a person's visits apart.
VISIT_NUMBER = "visit number"
MAX_VISIT_LABELS = 10  # With more labels, such as dates, visits are counted within each person instead.


def visit_column(scans: pd.DataFrame) -> str | None:
    return next((column for column in VISIT_COLUMNS if column in scans), None)


def followed_at_one_site(scans: pd.DataFrame) -> np.ndarray:
    """Mark the scans of people with several visits at that scan's site, whose change no scanner explains."""
    column = visit_column(scans)
    if column is None or scans["participant_id"].is_unique:
        return np.zeros(len(scans), bool)
    return (scans.groupby(["participant_id", "site"])[column].transform("nunique") > 1).to_numpy()


def changed_site(scans: pd.DataFrame) -> np.ndarray:
    """Mark the scans of people who were scanned at several sites, but never within one visit."""
    column = visit_column(scans)
    if column is None or scans["participant_id"].is_unique:
        return np.zeros(len(scans), bool)
    people = scans["participant_id"]
    sites_in_visit = scans.groupby(["participant_id", column])["site"].transform("nunique")
    at_several_sites = scans["site"].groupby(people).transform("nunique") > 1
    return (at_several_sites & (sites_in_visit.groupby(people).transform("max") == 1)).to_numpy()


def natural_key(label: str) -> str:
    """A key that sorts ses-2 before ses-10."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), label)


def natural_order(labels: pd.Series) -> np.ndarray:
    """The rank of each label among the distinct ones, by ``natural_key``."""
    return pd.factorize(labels.map(natural_key, na_action="ignore"), sort=True)[0]


def time_table(scans: pd.DataFrame) -> pd.DataFrame:
    """Each scan's person, its visit as a category, and the number of that visit among the person's."""
    column = visit_column(scans)
    labels = (scans[column] if column else pd.Series(np.nan, scans.index)).astype("str")
    order = pd.Series(natural_order(labels), scans.index).where(labels.notna())
    numbers = order.groupby(scans["participant_id"]).rank("dense")
    by_label = dict.fromkeys(VISIT_COLUMNS, labels.astype("category"))
    return scans[["participant_id"]].assign(**by_label, **{VISIT_NUMBER: numbers})


def time_covariate(scans: pd.DataFrame) -> str | None:
    """The column of ``time_table`` that stands for time; None if no one had several visits at one site."""
    followed = scans[followed_at_one_site(scans)]
    if followed.empty:
        return None
    column = visit_column(scans)
    return column if followed[column].nunique() <= MAX_VISIT_LABELS else VISIT_NUMBER
