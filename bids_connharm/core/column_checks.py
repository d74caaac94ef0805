"""Refuse a covariate or a target whose values cannot mean what they would be read as."""

from itertools import combinations

import numpy as np
import pandas as pd

from bids_connharm.core.columns import role_of
from bids_connharm.core.errors import InputError, listing
from bids_connharm.core.values import (
    MIN_VALUES_TO_JUDGE,
    as_categories,
    as_numbers,
    is_code,
    is_far_outside,
    is_numeric,
)

# No person is older than this in years, and no group has a higher median than that.
MAX_AGE = 125
MAX_MEDIAN_AGE = 100
MIN_AGES_FOR_A_MEDIAN = 3
# Ages in another unit are at least this many times those of the youngest site.
MIN_UNIT_RATIO = 3
# Stray values are at least this large, and at most this many different ones in this share of the scans.
MIN_STRAY_MAGNITUDE = 50
MAX_STRAY_VALUES = 3
MAX_STRAY_SHARE = 0.2
# Values that span more interquartile ranges than this have a long tail, in which no value is stray.
MAX_SPAN_IN_IQRS = 5


def check_column(scans: pd.DataFrame, name: str) -> None:
    """Raise ``InputError`` for ages in mixed units, for codes that disagree, and for stray values."""
    column = scans[name]
    groupings = [scans[group] for group in ("dataset", "site") if group in scans and group != name]
    if role_of(name) == "age":
        for groups in groupings:
            _check_age_units(as_numbers(column), groups)
    if role_of(name) == "sex":
        _check_sex_codes(column)
    for groups in groupings:
        if role_of(name) == "sex" or (role_of(name) == "diagnosis" and groups.name == "dataset"):
            _check_shared_codes(column, groups)
    if is_numeric(column):
        _check_stray_values(as_numbers(column).dropna())


def _check_age_units(ages: pd.Series, groups: pd.Series) -> None:
    if not ages.max() > MAX_MEDIAN_AGE:
        return
    summary = ages.groupby(groups).agg(["count", "min", "median", "max"]).dropna()
    medians = summary["median"]
    too_old = (medians > MAX_MEDIAN_AGE) & (summary["count"] >= MIN_AGES_FOR_A_MEDIAN)
    in_other_unit = medians.index[too_old & (medians > MIN_UNIT_RATIO * medians.min())]
    if len(in_other_unit) and medians.min() <= MAX_MEDIAN_AGE:
        raise InputError(
            f"Column {ages.name} seems to be in months or days at {groups.name} {listing(in_other_unit)}, "
            "and in years elsewhere. Write all ages in years, or give the Units of each dataset in its "
            "participants.json.",
            summary.round(1).to_string(),
        )


def _check_sex_codes(column: pd.Series) -> None:
    values = set(as_categories(column).dropna().unique())
    if any(map(is_code, values)) and values & {"male", "female"}:
        raise InputError(
            f"Column {column.name} holds both codes and words ({listing(sorted(values))}), and nothing says "
            "which is which. Recode it as M and F, or give the codes' Levels in participants.json."
        )


def _check_shared_codes(column: pd.Series, groups: pd.Series) -> None:
    values = {group: set(cells.unique()) for group, cells in as_categories(column).dropna().groupby(groups)}
    for (first, ours), (second, theirs) in combinations(values.items(), 2):
        if _codings_differ(ours, theirs):
            raise InputError(
                f"Column {column.name} is coded as {listing(sorted(ours))} in {groups.name} {first}, but as "
                f"{listing(sorted(theirs))} in {second}. Recode it with the same words everywhere, or give "
                "the codes' Levels, in the same words, in each participants.json."
            )


def _codings_differ(ours: set[str], theirs: set[str]) -> bool:
    """Whether one set is codes and the other words, or they share no value, or count from 0 and from 1."""
    if all(map(is_code, ours)) != all(map(is_code, theirs)) and not ours & theirs:
        return True
    if min(len(ours), len(theirs)) < 2:
        return False
    return not ours & theirs or {frozenset(ours), frozenset(theirs)} == {frozenset("01"), frozenset("12")}


def _check_stray_values(numbers: pd.Series) -> None:
    stray = _stray_values(numbers.to_numpy())
    if role_of(numbers.name) == "age":
        stray = [age for age in stray if not 0 <= age <= MAX_AGE]
    if stray:
        others = numbers[~numbers.isin(stray)]
        raise InputError(
            f"Column {numbers.name} holds {listing(f'{value:g}' for value in stray)}, far outside its other "
            f"values, {others.min():g} to {others.max():g}. Write n/a if it means missing, or correct it. If "
            "it is real, transform the column, for example to its logarithm."
        )


def _stray_values(numbers: np.ndarray) -> list[float]:
    """The few values that lie far outside all the others, unless those have a long tail themselves."""
    if len(numbers) < MIN_VALUES_TO_JUDGE:
        return []
    distinct = pd.unique(numbers)
    outermost_first = distinct[np.argsort(-np.abs(distinct - np.median(numbers)))]
    for n_stray in range(MAX_STRAY_VALUES, 0, -1):
        outer, inner = outermost_first[:n_stray], outermost_first[n_stray:]
        n_inner = (numbers[:, None] != outer).all(1).sum()
        if len(inner) < 2 or n_inner < max(MIN_VALUES_TO_JUDGE, (1 - MAX_STRAY_SHARE) * len(numbers)):
            continue
        are_far = all(
            abs(value) >= MIN_STRAY_MAGNITUDE and is_far_outside(value, inner.min(), inner.max())
            for value in outer
        )
        if are_far and np.ptp(inner) <= MAX_SPAN_IN_IQRS * np.ptp(np.quantile(inner, [0.25, 0.75])):
            return sorted(outer)
    return []
