"""Code the columns of a study table as regressors."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from bids_connharm.core.cohort import require_columns
from bids_connharm.core.column_checks import MAX_AGE, check_column
from bids_connharm.core.columns import AS_DESCRIBED, AS_WRITTEN, forms_of, role_of
from bids_connharm.core.errors import InputError, listing
from bids_connharm.core.folds import person_ids
from bids_connharm.core.state import VALUE, Array, ListOf, OneOf, State, Stateful
from bids_connharm.core.values import (
    as_categories,
    as_numbers,
    category_name,
    distinct_cells,
    is_numeric,
    note_missing_codes,
)

# How far past the fitted range a number is followed, as a share of that range.
EXTRAPOLATION = 0.1
# A spline needs this many distinct values, and has its knots at these quantiles.
MIN_VALUES_FOR_A_SPLINE = 20
KNOT_QUANTILES = (0.05, 0.35, 0.65, 0.95)
# Numbers with more distinct values than this are a score, not codes for classes.
MAX_NUMERIC_CLASSES = 5
MAX_DIAGNOSIS_CODES = 20
# Text with more categories than this, and than half the scans, is taken for free text and refused.
MAX_RARE_CATEGORIES = 5
# An effect that rests on very few people is their own connectome. So a category needs this many people,
# and up to this many at either end of a number's range are left out if they lie apart from the rest.
MIN_PEOPLE_WITH_VALUE = 3
MAX_ISOLATED_PEOPLE = 4
# Apart means this many standard deviations from the mean, with a gap of this share of that distance. A curve
# bends to a lone value more than a line does, so it tolerates less.
ISOLATED_Z = 3
ISOLATING_GAP, ISOLATING_GAP_OF_CURVE = 1 / 2, 1 / 4


def is_continuous(column: pd.Series) -> bool:
    """Whether a column is a score rather than classes: numbers, with more than five values.

    In a column called diagnosis or the like, up to twenty whole numbers are codes.
    """
    if not is_numeric(column):
        return False
    values = as_numbers(column).dropna().unique()
    are_codes = role_of(column.name) == "diagnosis" and (values % 1 == 0).all()
    return len(values) > (MAX_DIAGNOSIS_CODES if are_codes else MAX_NUMERIC_CLASSES)


def matching(scans: pd.DataFrame, values: Mapping[str, object] | None) -> np.ndarray:
    """A mask of the scans that have all these values, however they are spelled."""
    rows = np.ones(len(scans), bool)
    for name, value in (values or {}).items():
        require_columns(scans, [name])
        wanted = as_categories(pd.Series([value], name=name))
        forms = [scans[form].rename(name) for form in forms_of(name) if form in scans]
        rows &= np.any([as_categories(cells).isin(wanted) for cells in forms], axis=0)
    return rows


@dataclass
class NumberTerm(Stateful):
    """A numeric covariate, fitted from ``low`` to ``high``: a line or, with knots, a natural cubic spline."""

    name: str
    low: float
    high: float
    knots: list[float]

    state = State(
        name=("name", VALUE),
        low=("low", VALUE),
        high=("high", VALUE),
        knots=("knots", VALUE),
    )

    @property
    def columns(self) -> list[str]:
        return [self.name, *(f"{self.name} (curve {k})" for k in range(1, len(self.knots) - 1))]

    def cells(self, scans: pd.DataFrame) -> pd.Series:
        """The term's column, or its cells as written if it was fitted on codes or on ages not in years."""
        if self.name == "age" and self.high <= MAX_AGE:
            return scans[self.name]
        return scans.get(self.name + AS_WRITTEN, scans[self.name])

    def code(self, column: pd.Series, extrapolate: bool = True) -> np.ndarray:
        """The number, then the spline's truncated power basis; NaN where it is missing.

        A number outside the fitted range is followed a little way or, without ``extrapolate``, is missing.
        """
        numbers = as_numbers(column, (self.low, self.high)).to_numpy()
        if not extrapolate:
            numbers = np.where(self._is_outside(numbers), np.nan, numbers)
        margin = EXTRAPOLATION * (self.high - self.low)
        x = numbers.clip(self.low - margin, self.high + margin)[:, None]
        if not self.knots:
            return x
        knots = np.array(self.knots)
        cubes = (x - knots).clip(0) ** 3
        slopes = (cubes[:, :-1] - cubes[:, -1:]) / (knots[-1] - knots[:-1])
        return np.hstack([x, slopes[:, :-1] - slopes[:, -1:]])

    def remarks(self, column: pd.Series) -> np.ndarray:
        """For each scan, a note if its value is missing or out of range, or else empty text."""
        numbers = as_numbers(column, (self.low, self.high)).to_numpy()
        return np.select(
            [np.isnan(numbers), self._is_outside(numbers)],
            [
                f"{self.name} is missing or not a number, so the average was assumed",
                f"{self.name} is outside the fitted range, {self.low:g} to {self.high:g}",
            ],
            "",
        )

    def _is_outside(self, numbers: np.ndarray) -> np.ndarray:
        return (numbers < self.low) | (numbers > self.high)


@dataclass
class CategoryTerm(Stateful):
    """A categorical covariate, coded as an indicator for each level but the first."""

    name: str
    levels: list[str]

    state = State(
        name=("name", VALUE),
        levels=("levels", VALUE),
    )

    @property
    def columns(self) -> list[str]:
        return [f"{self.name}={level}" for level in self.levels[1:]]

    def cells(self, scans: pd.DataFrame) -> pd.Series:
        """Each scan's value, as a code or as its meaning, whichever is one of the levels."""
        cells = scans[self.name]
        for form in forms_of(self.name):
            if form != self.name and form in scans:
                cells = cells.astype("str").where(
                    self._level_positions(cells) >= 0, scans[form].astype("str")
                )
        return cells

    def code(self, column: pd.Series, extrapolate: bool = True) -> np.ndarray:
        """The indicators; NaN where the value is none of the levels, since those cannot be extrapolated."""
        level = self._level_positions(column)[:, None]
        return np.where(level < 0, np.nan, level == np.arange(1, len(self.levels)))

    def remarks(self, column: pd.Series) -> np.ndarray:
        """For each scan, a note if its value is none of the levels, or else empty text."""
        remark = f"{self.name} is missing or none of {listing(self.levels)}, so the average was assumed"
        return np.where(self._level_positions(column) < 0, remark, "")

    def _level_positions(self, column: pd.Series) -> np.ndarray:
        """Each scan's level, or -1. Each cell is read on its own, so that no scan depends on the others."""
        levels = {category_name(level, self.name): k for k, level in enumerate(self.levels)}
        codes, cells = distinct_cells(column)
        return np.array([*(levels.get(category_name(cell, self.name), -1) for cell in cells), -1])[codes]


@dataclass(repr=False, eq=False)
class CovariateCoder(Stateful):
    """Codes the columns ``names`` as regressors with mean 0 and variance 1 over the fitted scans.

    A missing or unknown value is coded as 0, the average. So that no one's own connectome becomes an effect,
    a rare category counts as unknown, and an isolated number lies outside the fitted range. Numbers named in
    ``smooth`` get a natural cubic spline with three degrees of freedom, if they have enough distinct values.
    """

    names: Sequence[str] = ()
    smooth: Sequence[str] = ()

    state = State(
        names=("names", VALUE),
        smooth=("smooth", VALUE),
        notes=("notes_", VALUE),
        terms=("terms_", ListOf(OneOf(number=NumberTerm, category=CategoryTerm))),
        columns=("columns_", ListOf(VALUE, "n_columns")),
        centre=("centre_", Array("n_columns")),
        spread=("scale_", Array("n_columns")),
    )

    def fit(self, scans: pd.DataFrame) -> "CovariateCoder":
        """Learn each column's coding. ``notes_`` lists what was left out or assumed."""
        require_columns(scans, self.names)
        self.notes_: list[str] = []
        people = person_ids(scans) if "participant_id" in scans else scans.index.to_series()
        terms = (self._fit_term(self._read_column(scans, name), people) for name in dict.fromkeys(self.names))
        self.terms_ = [term for term in terms if term]
        self.columns_ = [column for term in self.terms_ for column in term.columns]
        coded = self._code(scans, extrapolate=False)
        self.centre_, self.scale_ = np.nanmean(coded, 0), np.nanstd(coded, 0)
        for remarks in self.remarks(scans):
            for remark, count in Counter(remarks[remarks != ""]).most_common():
                self.notes_.append(f"In {count} of {len(scans)} scans, {remark}.")
        return self

    def transform(self, scans: pd.DataFrame, extrapolate: bool = True) -> np.ndarray:
        """Regressors of shape (n_scans, len(columns_)). To estimate effects, do not ``extrapolate``."""
        require_columns(scans, [term.name for term in self.terms_])
        return np.nan_to_num((self._code(scans, extrapolate) - self.centre_) / self.scale_)

    def remarks(self, scans: pd.DataFrame) -> list[np.ndarray]:
        """For each covariate that ``scans`` has, a note on what is assumed of each scan, or empty text."""
        return [term.remarks(term.cells(scans)) for term in self.terms_ if term.name in scans]

    def _code(self, scans: pd.DataFrame, extrapolate: bool) -> np.ndarray:
        coded = (term.code(term.cells(scans), extrapolate) for term in self.terms_)
        return np.hstack([np.empty((len(scans), 0)), *coded])

    def _read_column(self, scans: pd.DataFrame, name: str) -> pd.Series:
        """A checked column. Codes give way to their meanings, which another study may code differently."""
        check_column(scans, name)
        self.notes_ += note_missing_codes(scans[name])
        if name + AS_DESCRIBED in scans:
            return scans[name + AS_DESCRIBED].rename(name).astype("category")
        return scans[name]

    def _fit_term(self, column: pd.Series, people: pd.Series) -> NumberTerm | CategoryTerm | None:
        name, numeric = str(column.name), is_numeric(column)
        values = (as_numbers(column) if numeric else as_categories(column)).dropna()
        n_values = values.nunique()
        if not numeric and n_values > max(len(values) / 2, MAX_RARE_CATEGORIES):
            raise InputError(
                f"Column {name} is text with {n_values} different values in {len(values)} scans, too "
                "many to estimate. Give it as numbers or as a few categories, or leave it out."
            )
        if not pd.api.types.is_numeric_dtype(column):
            self._note_reinterpreted(column[values.index], values)
        if not numeric or n_values == 2:
            n_people_with_value = people[values.index].groupby(values).transform("nunique")
            values = values[n_people_with_value >= MIN_PEOPLE_WITH_VALUE]
        else:
            values = _without_isolated(values, people[values.index], curved=name in self.smooth)
        if values.nunique() < 2:
            exception = ", but for a few people" if n_values > 1 else ""
            self.notes_.append(
                f"Column {name} does not vary among the fitted scans{exception}, and was left out."
            )
            return None
        if not numeric:
            return CategoryTerm(name, sorted(set(values)))
        knots = []
        if name in self.smooth and values.nunique() >= MIN_VALUES_FOR_A_SPLINE:
            knots = np.unique(np.quantile(values, KNOT_QUANTILES)).tolist()
        return NumberTerm(name, float(values.min()), float(values.max()), knots if len(knots) > 2 else [])

    def _note_reinterpreted(self, written: pd.Series, read: pd.Series) -> None:
        """Note the cells that were not taken literally, such as ``89+`` or one of several spellings."""
        written = written.astype(str)
        if pd.api.types.is_numeric_dtype(read):
            changed = written.str.strip().str.endswith("+")
            if written.str.contains(",").any():  # Not listed, since a saved model holds these notes.
                self.notes_.append(f"In column {written.name}, commas were read as decimal points.")
        else:
            changed = written.groupby(read).transform("nunique") > 1
        if changed.any():
            pairs = zip(written[changed], read[changed], strict=True)
            readings = sorted({f"'{text}' as {value}" for text, value in pairs})
            self.notes_.append(f"In column {written.name}, these values were read: {listing(readings, 8)}.")


def _without_isolated(values: pd.Series, people: pd.Series, curved: bool) -> pd.Series:
    """Leave out the values of the few people who lie apart from the rest, at either end."""
    min_gap = ISOLATING_GAP_OF_CURVE if curved else ISOLATING_GAP
    numbers, person = values.to_numpy(), pd.factorize(people.array, use_na_sentinel=False)[0]
    kept = np.ones(len(numbers), bool)
    for signed in (numbers, -numbers):
        highest = np.full(len(numbers), -np.inf)
        np.maximum.at(highest, person[kept], signed[kept])
        ranked = np.sort(highest[highest > -np.inf])
        for n_apart in range(min(MAX_ISOLATED_PEOPLE, len(ranked) // 5), 0, -1):
            rest, nearest = ranked[:-n_apart], ranked[-n_apart]
            distance = nearest - rest.mean()
            if distance > ISOLATED_Z * rest.std() and nearest - rest[-1] > min_gap * distance:
                kept &= signed <= rest[-1]
                break
    return values[kept]
