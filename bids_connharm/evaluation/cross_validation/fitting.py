"""Fitting the harmonizers and classifiers in one fold, and gathering the held-out results of all folds."""

from collections.abc import Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Self

import numpy as np
import pandas as pd
from sklearn.base import clone

from bids_connharm.core.cohort import Cohort
from bids_connharm.core.covariates import matching
from bids_connharm.core.edges import blocks
from bids_connharm.core.errors import InputError, listing
from bids_connharm.core.folds import Split, person_ids
from bids_connharm.diagnosis.base import Classifier
from bids_connharm.diagnosis.target import class_names, is_categorical
from bids_connharm.evaluation.cross_validation.splits import NamedSplits
from bids_connharm.harmonization.base import Harmonizer

MIN_REFERENCE_PEOPLE = 2  # With fewer in a training fold, the reference site counts as held out.
MAX_DOUBLE_CELLS = 2**26  # Scans with more edges than this in all (512 MB) are held in single precision.


@dataclass
class Fold:
    """The results of one fold.

    Attributes
    ----------
    decision_scores, priors
        For each classifier that was fitted, its ``decision_scores`` of the held-out scans and ``prior_``.
    explanations
        The main classifier's ``explain`` tables, whose column ``scan`` holds rows of the whole cohort.
    covariates
        The columns that the harmonizers were given.
    baseline_predictors
        The columns that the covariates model used; None without one.
    """

    notes: list[str]
    decision_scores: dict[str, np.ndarray] = field(default_factory=dict)
    priors: dict[str, np.ndarray] = field(default_factory=dict)
    explanations: dict[str, pd.DataFrame] = field(default_factory=dict)
    covariates: list[str] = field(default_factory=list)
    baseline_predictors: list[str] | None = None


@dataclass(frozen=True)
class OutOfFold:
    """One classifier's results in all folds, with a row for each time that a scan was held out.

    Attributes
    ----------
    scan, repeat, fold
        The scan's row in the cohort, and the names of the repeat and the fold.
    decision_scores, prior
        Those of that fold's model, of shape (n_rows, n_outputs).
    """

    scan: np.ndarray
    repeat: np.ndarray
    fold: np.ndarray
    decision_scores: np.ndarray
    prior: np.ndarray

    @classmethod
    def from_folds(cls, name: str, splits: NamedSplits, folds: Sequence[Fold]) -> Self:
        """Gather the results of the classifier ``name``. The folds are in the order of ``splits``."""
        held_out = [test for _, test in splits.values()]
        sizes = [len(test) for test in held_out]
        repeats, fold_names = zip(*splits, strict=True)
        return cls(
            scan=np.concatenate(held_out),
            repeat=np.repeat(repeats, sizes),
            fold=np.repeat(fold_names, sizes),
            decision_scores=np.concatenate([fold.decision_scores[name] for fold in folds]),
            prior=np.repeat([fold.priors[name] for fold in folds], sizes, axis=0),
        )

    @property
    def n_unpredicted(self) -> int:
        """The number of scans without a prediction, because they lack the classifier's modalities."""
        return len(np.unique(self.scan[np.isnan(self.decision_scores[:, 0])]))

    def take(self, rows: np.ndarray) -> "OutOfFold":
        return OutOfFold(*(getattr(self, field.name)[rows] for field in fields(self)))

    def mean_over_repeats(self) -> tuple[np.ndarray, np.ndarray]:
        """Each scan's mean decision scores and mean prior."""
        decision_scores, prior = (
            pd.DataFrame(values).groupby(self.scan).mean().to_numpy()
            for values in (self.decision_scores, self.prior)
        )
        return decision_scores, prior


def harmonize_fold(
    cohort: Cohort, split: Split, target: str | None, harmonizers: Sequence[Harmonizer], add_sites: bool
) -> tuple[Cohort, Cohort, list[str]]:
    """Fit copies of the harmonizers on the training scans, and apply them to both sides of the split.

    Returns the training scans, the held-out scans without the column ``target``, and notes. A site that a
    harmonizer has not seen is added from its unlabelled held-out scans, if ``add_sites`` is set and the
    method can do so. Otherwise its scans are left as they are.
    """
    train, test = (_take_side(cohort, rows) for rows in split)
    test = replace(test, scans=test.scans.drop(columns=target or []))
    notes: list[str] = []
    for unfitted in harmonizers:
        harmonizer, modality = clone(unfitted), unfitted.modality.upper()
        with harmonizer._reusing_fit():
            try:
                _fit_harmonizer(harmonizer, train, notes)
            except InputError as error:
                notes.append(f"A fold's {modality} was not harmonized. {error.message}")
                continue
            train = _harmonize_known_sites(harmonizer, train)
        unknown_sites = sorted(set(test.scans["site"][_at_unknown_site(harmonizer, test)]))
        if unknown_sites and add_sites:
            notes.append(_add_held_out_site(harmonizer, test))
        elif unknown_sites:
            notes.append(
                f"Site {listing(unknown_sites)} had no one to fit on in some training folds; in those its "
                f"{modality} was not harmonized."
            )
        test = _harmonize_known_sites(harmonizer, test)
    return train, test, notes


def fit_classifier(classifier: Classifier, train: Cohort, target: pd.Series) -> Classifier:
    """Fit a copy. ``target`` is that of the whole cohort, whose kind and classes every fold must share."""
    model = clone(classifier).set_params(continuous=not is_categorical(target)).fit(train)
    absent = sorted(set(class_names(target)) - set(model.classes_))
    if absent:
        raise InputError(
            f"No training scan with {target.name} {listing(absent)} has the "
            f"{' or '.join(model.modalities).upper()} that {model.name} needs. Try another classifier."
        )
    return model


def _fit_harmonizer(harmonizer: Harmonizer, train: Cohort, notes: list[str]) -> None:
    """Fit on the sites that have someone to fit on in this fold, and add to ``notes``."""
    scans = train.scans
    eligible = scans[train.has(harmonizer.modality) & matching(scans, harmonizer.fit_on)]
    reference = harmonizer.reference_name
    reference_people = person_ids(eligible)[eligible["site"] == reference]
    if reference is not None and reference_people.nunique() < MIN_REFERENCE_PEOPLE:
        harmonizer.set_params(reference_site=None)
        notes.append(f"Where the reference site {reference} was held out, sites were moved to their average.")
    harmonizer.fit(train.take(scans["site"].isin(eligible["site"])))


def _add_held_out_site(harmonizer: Harmonizer, test: Cohort) -> str:
    """Add the held-out site to the harmonizer if that is possible. Return a note on what was done."""
    modality = harmonizer.modality.upper()
    not_harmonized = f"The {modality} of a held-out site was not harmonized"
    if harmonizer.fit_on:
        return f"{not_harmonized}: choosing scans there for --fit-on could reveal their labels."
    try:
        harmonizer.add_sites(test)
    except InputError:
        return f"{not_harmonized}: the harmonizer could not add that site from unlabelled scans."
    return (
        f"The {modality} harmonizer learned each held-out site from that site's unlabelled scans. This also "
        "removes any shift that is due to the site's case mix, so pooled scores and probabilities suffer "
        "where case mixes differ. Read the within-site score."
    )


def _at_unknown_site(harmonizer: Harmonizer, cohort: Cohort) -> np.ndarray:
    """Which scans have the harmonizer's modality, but come from a site that it has not seen."""
    return cohort.has(harmonizer.modality) & ~cohort.scans["site"].isin(harmonizer.sites_).to_numpy()


def _harmonize_known_sites(harmonizer: Harmonizer, cohort: Cohort) -> Cohort:
    """A large cohort is changed in place, since ``_take_side`` made it a copy."""
    modality, known = harmonizer.modality, np.flatnonzero(~_at_unknown_site(harmonizer, cohort))
    if len(known) == len(cohort) and not _is_large(cohort):
        return harmonizer.transform(cohort)
    edges = cohort.edges[modality] if _is_large(cohort) else cohort.edges[modality].astype(float)
    for block in blocks(len(known), cohort.atlas.n_edges, MAX_DOUBLE_CELLS // 16):
        edges[known[block]] = harmonizer.transform(cohort.take(known[block])).edges[modality]
    return cohort.with_edges(modality, edges)


def _is_large(cohort: Cohort) -> bool:
    return len(cohort) * cohort.atlas.n_edges > MAX_DOUBLE_CELLS


def _take_side(cohort: Cohort, rows: np.ndarray) -> Cohort:
    """One side of a split. A large one is copied straight into single precision."""
    side = replace(cohort, edges={}).take(rows)
    if not _is_large(side):
        return cohort.take(rows)
    for modality, values in cohort.edges.items():
        edges = np.empty((len(rows), values.shape[1]), np.float32)
        for block in blocks(*edges.shape):
            edges[block] = values[rows[block]]
        side = side.with_edges(modality, edges)
    return side
