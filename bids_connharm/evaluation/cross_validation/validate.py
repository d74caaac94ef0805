"""Cross-validating the whole chain, from harmonization to prediction."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from bids_connharm.core.cohort import Cohort, require_cohort
from bids_connharm.core.design import check_design
from bids_connharm.core.errors import InputError, TrainingError, listing
from bids_connharm.core.folds import person_ids
from bids_connharm.core.options import DEFAULT_CV
from bids_connharm.diagnosis.base import Classifier
from bids_connharm.diagnosis.baselines.covariates import CovariateModel
from bids_connharm.diagnosis.calibration import prediction_table
from bids_connharm.diagnosis.target import class_names, is_categorical, read_target
from bids_connharm.duplicates import link_duplicates
from bids_connharm.evaluation.cross_validation.confounds import confound_table, with_covariates
from bids_connharm.evaluation.cross_validation.explanations import explanation_tables
from bids_connharm.evaluation.cross_validation.fitting import Fold, OutOfFold, fit_classifier, harmonize_fold
from bids_connharm.evaluation.cross_validation.splits import BY_SITE, make_splits
from bids_connharm.evaluation.cross_validation.tables import performance_tables
from bids_connharm.harmonization.base import Harmonizer
from bids_connharm.harmonization.compatibility import require_compatible_sites

# The columns that identify a scan in the tables with a row for each scan.
SCAN_ID_COLUMNS = ("participant_id", "session_id", "task", "run", "site")


@dataclass(frozen=True)
class Validation:
    """The result of :func:`cross_validate`.

    Parameters
    ----------
    predictions : pandas.DataFrame
        The main classifier's out-of-fold predictions, a row for each scan of the cohort: ``predicted`` and,
        for classes, ``probability_<class>``. Decision scores are averaged over the repeats first.
    tables : dict of str to pandas.DataFrame
        The tables that the command writes to ``group/``, by name:

        - ``diagnosis_metrics`` and ``diagnosis_sites``: each model's metrics with 95% intervals, overall and
          at each site;
        - ``diagnosis_folds``: the metrics in each fold;
        - ``diagnosis_tests``: permutation tests against chance, and of the main classifier against each
          baseline;
        - ``diagnosis_classes``, ``diagnosis_roc``, ``diagnosis_confusion`` and ``diagnosis_calibration``,
          unless the target is continuous;
        - ``diagnosis_confounds``: whether the ``covariates`` baseline could check site, age, sex, motion and
          each further covariate, and if not, why;
        - ``diagnosis_predictions``: ``predictions`` with each scan's identifiers and label;
        - the main classifier's :meth:`~Classifier.explain` tables, averaged over folds, and their
          ``explanation_stability``.
    notes : list of str
        What was assumed or left out in any fold.
    """

    predictions: pd.DataFrame
    tables: dict[str, pd.DataFrame]
    notes: list[str]


def cross_validate(
    cohort: Cohort,
    harmonizers: Sequence[Harmonizer],
    classifiers: Mapping[str, Classifier],
    *,
    cv: str = DEFAULT_CV,
    seed: int = 0,
    progress: Callable[[int, int], None] | None = None,
) -> Validation:
    """Cross-validate harmonization and prediction together.

    Copies of the harmonizers and classifiers are fitted in each training fold, and the held-out scans reach
    them without their target. No person or family is split between folds. Copies and retests of a scan under
    other labels are found from the connectomes, and count as one person.

    Parameters
    ----------
    cohort : Cohort
        Scans that are not yet harmonized. Those without a label are predicted, but not trained on or scored.
    harmonizers : sequence of Harmonizer
        One for each modality that is to be harmonized; may be empty.
    classifiers : dict of str to Classifier
        Models of one target, under the names that the tables will use. The first is the main classifier, and
        the others are its baselines. A baseline that cannot be fitted is left out, with a note.
    cv : str, default "5x3"
        A number of stratified folds (``"10"``), folds and repeats (``"5x3"``), or ``"site"`` to leave out one
        site at a time.
    seed : int, default 0
        Seeds the folds, the bootstrap and the permutation tests. Each estimator has its own seed.
    progress : callable, optional
        Called after each fit of a classifier, with the number of fits done and their total.

    Returns
    -------
    Validation
        Out-of-fold predictions, tables of metrics and tests, and notes.

    Raises
    ------
    InputError
        If a class has too few unrelated people for the folds, the design cannot be harmonized, or the main
        classifier cannot be fitted.
    TrainingError
        If the training of a harmonizer or of the main classifier diverges.

    Examples
    --------
    >>> from bids_connharm import cross_validate, make_classifier, make_harmonizer, simulate_study
    >>> cohort = simulate_study({"A": 20, "B": 20}, n_regions=12).cohort
    >>> models = {name: make_classifier(name) for name in ("tangent", "covariates")}
    >>> validation = cross_validate(cohort, [make_harmonizer("fc")], models, cv="5")
    >>> list(validation.tables["diagnosis_metrics"])
    ['model', 'metric', 'value', 'low', 'high']
    """
    require_cohort(cohort)
    cohort = link_duplicates(cohort)
    folds = fit_folds(cohort, harmonizers, classifiers, cv, seed, progress)
    return score_folds(cohort, classifiers, folds, cv, seed)


def fit_folds(
    cohort: Cohort,
    harmonizers: Sequence[Harmonizer],
    classifiers: Mapping[str, Classifier],
    cv: str,
    seed: int,
    progress: Callable[[int, int], None] | None = None,
    part: slice = slice(None),
) -> dict[int, Fold]:
    """Fit all folds, or a ``part`` of them so that workers can share the job. Each is keyed by its index."""
    cohort = link_duplicates(cohort)
    target = _shared_target(cohort.scans, classifiers)
    main, column = next(iter(classifiers)), str(target.name)
    splits = list(enumerate(make_splits(cohort.scans, target, cv, seed).values()))[part]
    for harmonizer in harmonizers:
        # Unlike ``harmonizer.check``, this uses the classifiers' target, which the harmonizer may not know.
        check_design(
            cohort.scans,
            covariates=harmonizer.covariate_names,
            target=column,
            reference_site=harmonizer.reference_name,
            fit_on=harmonizer.fit_on,
        )
        require_compatible_sites(cohort, harmonizer.modality)
    cohort = cohort.with_columns(**{column: target})
    covariates = list(dict.fromkeys(name for each in harmonizers for name in each.covariate_names))
    classifiers = with_covariates(classifiers, covariates)
    folds, n_done = {}, 0
    for index, split in splits:
        train, test, notes = harmonize_fold(cohort, split, column, harmonizers, add_sites=cv == BY_SITE)
        fold = folds[index] = Fold(notes, covariates=covariates)
        for name, classifier in classifiers.items():
            try:
                model = fit_classifier(classifier, train, target)
                fold.decision_scores[name], fold.priors[name] = model.decision_scores(test), model.prior_
                if isinstance(model, CovariateModel):
                    fold.baseline_predictors = model.predictors
            except (InputError, TrainingError) as error:
                if name == main:
                    raise
                fold.notes.append(f"The baseline {name} was left out, since it failed in a fold. {error}")
            if name == main:
                fold.explanations = _with_cohort_rows(model.explain(test), held_out=split[1])
            n_done += 1
            if progress:
                progress(n_done, len(splits) * len(classifiers))
        del train, test  # before the next fold's are made
    return folds


def score_folds(
    cohort: Cohort, classifiers: Mapping[str, Classifier], folds: Mapping[int, Fold], cv: str, seed: int
) -> Validation:
    """Summarize all the folds of ``fit_folds``, which must have had the same arguments."""
    cohort = link_duplicates(cohort)
    target = _shared_target(cohort.scans, classifiers)
    main, column = next(iter(classifiers)), str(target.name)
    splits = make_splits(cohort.scans, target, cv, seed)
    ordered_folds = [folds[index] for index in range(len(splits))]
    notes = _target_notes(target) + _duplicate_notes(cohort.scans, target)
    explanations = defaultdict(list)
    for fold in ordered_folds:
        notes += fold.notes
        for title, table in fold.explanations.items():
            explanations[title].append(table)
    results = {
        name: OutOfFold.from_folds(name, splits, ordered_folds)
        for name in classifiers
        if all(name in fold.decision_scores for fold in ordered_folds)
    }
    notes += [
        f"{name} could not predict {result.n_unpredicted} scans, which lack the modality it needs; they are "
        "scored as guesses."
        for name, result in results.items()
        if result.n_unpredicted
    ]

    scans = cohort.scans.assign(**{column: target})
    scan_ids = scans.filter(SCAN_ID_COLUMNS)
    predictions = prediction_table(*results[main].mean_over_repeats(), class_names(target))
    tables = performance_tables(scans, target, results, pool_folds=cv == BY_SITE, seed=seed)
    tables["diagnosis_predictions"] = pd.concat([scan_ids, target.rename("actual"), predictions], axis=1)
    tables["diagnosis_confounds"] = confound_table(
        scans[target.notna()], column, ordered_folds[0].covariates, _baseline_predictors(ordered_folds)
    )
    tables |= explanation_tables(explanations, scan_ids, target)
    if tables["diagnosis_tests"]["p"].isna().any():
        notes.append(
            f"No fold holds out people of one site who differ in {column}, so the within-site score and the "
            "tests are undefined, and the pooled scores may reflect the site alone."
        )
    return Validation(predictions, tables, list(dict.fromkeys(notes)))


def _shared_target(scans: pd.DataFrame, classifiers: Mapping[str, Classifier]) -> pd.Series:
    """Read the target that all the classifiers predict, as the main one reads it."""
    columns = [classifier.target for classifier in classifiers.values()]
    if len(set(columns)) != 1:
        raise InputError(
            f"The classifiers must share one target, but they have: {listing(columns) or 'none'}. "
            "Give one or more classifiers with the same target."
        )
    main = next(iter(classifiers.values()))
    return read_target(scans, main.target, main.continuous).rename(main.target)


def _with_cohort_rows(tables: Mapping[str, pd.DataFrame], held_out: np.ndarray) -> dict[str, pd.DataFrame]:
    """Renumber the column ``scan``, where there is one, from rows of the held-out scans to the cohort's."""
    return {
        title: table.assign(scan=held_out[table["scan"]]) if "scan" in table else table
        for title, table in tables.items()
    }


def _baseline_predictors(folds: Sequence[Fold]) -> list[str] | None:
    """The columns that the covariates model used in every fold; None unless it was fitted in all."""
    fitted = [fold.baseline_predictors for fold in folds if fold.baseline_predictors is not None]
    if len(fitted) < len(folds):
        return None
    return [column for column in fitted[0] if all(column in predictors for predictors in fitted)]


def _duplicate_notes(scans: pd.DataFrame, target: pd.Series) -> list[str]:
    """Say who is filed under several labels, and whose labels disagree on the target."""
    linked, conflicting = [], []
    for _, rows in scans.assign(**{str(target.name): target}).groupby(person_ids(scans)):
        if rows["participant_id"].nunique() > 1:
            linked.append(" = ".join(rows["participant_id"].unique()))
            values = rows.dropna(subset=target.name).groupby("participant_id")[target.name]
            if len({frozenset(own) for _, own in values}) > 1:
                conflicting.append(linked[-1])
    notes = []
    if linked:
        notes.append(
            "These people seem to be filed under several labels, going by their connectomes: "
            f"{listing(linked)}. Each was kept in one fold, and counts as one person."
        )
    if conflicting:
        notes.append(
            f"The labels of {len(conflicting)} of these people disagree on {target.name}: "
            f"{listing(conflicting)}. Each scan kept its own value. Unless {target.name} changed between "
            "visits, a file or a row of the study table is wrong: correct it and run again."
        )
    return notes


def _target_notes(target: pd.Series) -> list[str]:
    kind = f"the classes {listing(class_names(target))}" if is_categorical(target) else "a continuous score"
    notes = [f"The target {target.name} was read as {kind}."]
    n_unlabelled = target.isna().sum()
    if n_unlabelled:
        notes.append(
            f"{n_unlabelled} scans have no {target.name}. They were predicted, but not trained on or scored."
        )
    return notes
