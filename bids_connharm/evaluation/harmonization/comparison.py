"""Compare harmonizers on people that they were not fitted on."""

from collections.abc import Callable, Iterator, Mapping

import numpy as np
import pandas as pd
from sklearn.base import clone

from bids_connharm.core.cohort import Cohort, require_cohort, require_columns
from bids_connharm.core.errors import InputError, TrainingError, listing
from bids_connharm.core.folds import person_ids
from bids_connharm.evaluation.harmonization.adjustment import Adjustment
from bids_connharm.evaluation.harmonization.held_out import HeldOutScores, SplitHalfScorer
from bids_connharm.evaluation.harmonization.ranking import N_COMPARISON_SPLITS, Ranking
from bids_connharm.evaluation.harmonization.scores import UNHARMONIZED
from bids_connharm.evaluation.harmonization.site_variance import site_effect_p_value
from bids_connharm.evaluation.harmonization.split_half import (
    MAX_GRAPHS,
    MAX_PAIRS,
    MAX_SCANS,
    SplitHalf,
    split_in_halves,
)
from bids_connharm.evaluation.harmonization.tables import held_out_table, paired_table, site_distance_table
from bids_connharm.evaluation.harmonization.verdict import SITE_EFFECT_ALPHA, harmful_methods, verdict_table
from bids_connharm.harmonization.base import Harmonizer
from bids_connharm.qc import link_duplicates


def evaluate_harmonization(
    cohort: Cohort,
    harmonizers: Mapping[str, Harmonizer],
    *,
    seed: int = 0,
    progress: Callable[[int, int], None] | None = None,
) -> dict[str, pd.DataFrame]:
    """Score harmonizers by split-half validation.

    People are split into two halves, stratified by site and target, with families kept together. Each
    harmonizer is fitted on one half and scored on the other, and then the reverse. The unharmonized scans are
    scored too, as the method ``"none"``. Several harmonizers are ranked on five such splits, and so are each
    fitted ten times. A person who is filed under several labels is used under the first alone.

    Parameters
    ----------
    cohort : Cohort
        The unharmonized scans.
    harmonizers : mapping of str to Harmonizer
        The harmonizers of one modality, by the names that the tables should give them. They are cloned, and
        so stay unfitted. The verdict is on the first, whose modality, reference site, covariates, target and
        ``fit_on`` define the split and the scores for all.
    seed : int, default=0
        Seeds the splits, the choice of scans in a large study, and the permutation test.
    progress : callable, optional
        Called after each fit with the number of fits done and their total.

    Returns
    -------
    dict of str to pandas.DataFrame
        The tables that the command writes to ``group/``, each with a column ``modality``. A table that would
        have no rows is left out.

        ``harmonization_verdict``
            One row. Its ``outcome`` is ``"helped"``, ``"partly"``, ``"harmed"``, ``"not_needed"`` or
            ``"unknown"``, ``text`` gives the reasons, and ``site_p`` tests for a site effect before
            harmonization.
        ``harmonization_scores``
            A row for each ``method`` and ``score``, with its ``value`` and, where there is one, its 95%
            interval from ``low`` to ``high``. Site variance is scored in the edges, and in what people
            compute from them: edge presence and graph metrics for SC, and the tangent space, partial
            correlations and the spectrum for FC.
        ``site_distances``
            A row for each ``method`` and ``site``: how far the site's edges lie from the other sites', in
            standard deviations between people, with its interval.
        ``paired_scores``
            The agreement between two scans of a person, if there are travelling subjects or retests.
        ``harmonization_ranking``
            If several harmonizers were scored, a row for each score. It names a ``winner`` only if one method
            beats every other by more than the uncertainty; ``best`` lists those that cannot be told apart.
        ``evaluation_notes``
            Which scans were scored, and which harmonizers could not be fitted on a half, and why.

    Raises
    ------
    InputError
        If no harmonizer is given, one is named ``"none"``, or the cohort lacks the modality or a column
        that the first harmonizer names.

    See Also
    --------
    make_harmonizer : Create a harmonizer by name.
    cross_validate : Score classifiers, with harmonization inside each fold.

    References
    ----------
    Henderson, C. R. (1953). Estimation of variance and covariance components. Biometrics, 9, 226-252.

    Nadeau, C., & Bengio, Y. (2003). Inference for the generalization error. Machine Learning, 52, 239-281.

    Patel, J., et al. (2025). Structural connectome harmonization using deep learning: The strength of graph
    neural networks. arXiv:2507.13992.

    Examples
    --------
    >>> from bids_connharm import evaluate_harmonization, make_harmonizer, simulate_study
    >>> cohort = simulate_study({"A": 40, "B": 40}, site_effect=2).cohort
    >>> tables = evaluate_harmonization(cohort, {"combat": make_harmonizer("fc", "combat")})
    >>> tables["harmonization_verdict"]["outcome"].item()
    'helped'
    """
    require_cohort(cohort)
    _check_harmonizers(harmonizers)
    main_method, main = next(iter(harmonizers.items()))
    is_repeat = _has_later_label(cohort)
    cohort = (cohort.take(~is_repeat) if is_repeat.any() else cohort).only(main.modality)
    require_columns(cohort.scans, list(main.fit_on or {}))
    adjustment = Adjustment(cohort.scans, main)
    n_splits = N_COMPARISON_SPLITS if len(harmonizers) > 1 else 1
    splits = [split_in_halves(cohort.scans, main, seed + repeat) for repeat in range(n_splits)]
    n_fits = sum(map(len, splits)) * len(harmonizers)

    rng = np.random.default_rng(seed)
    results: dict[str, list[HeldOutScores]] = {method: [] for method in (UNHARMONIZED, *harmonizers)}
    scored_splits, permuted_f, failures, n_done = [], [], [], 0
    for repeat, halves in enumerate(splits):
        for half, split in enumerate(halves):
            scorer = SplitHalfScorer(cohort, split, adjustment, main_method)
            failed = set()
            for method, harmonizer in harmonizers.items():
                try:
                    if main_method not in failed:  # Otherwise this half is dropped for every method.
                        fitted = _reseeded(harmonizer, 2 * repeat + half).fit(cohort.take(split.train))
                        results[method].append(scorer.score(method, fitted))
                except (InputError, TrainingError) as error:
                    failed.add(method)
                    failures.append(f"{method} could not be fitted on half of the people: {error.message}")
                n_done += 1
                if progress:
                    progress(n_done, n_fits)
            if main_method in failed:
                continue
            results[UNHARMONIZED].append(scorer.score(UNHARMONIZED, None))
            if repeat == 0:
                scored_splits.append(split)
                if scorer.edge_anova.estimable:
                    permuted_f.append(scorer.permuted_f(rng))

    # Methods can be compared only if they were scored on the same people.
    n_halves = len(results[UNHARMONIZED])
    complete = {
        method: halves for method, halves in results.items() if len(halves) == n_halves and scored_splits
    }
    # Only the ranking uses the further splits, so that a comparison leaves the main method's scores alone.
    first_split = {method: halves[: len(scored_splits)] for method, halves in complete.items()}
    ranking = Ranking(complete)
    site_p = site_effect_p_value(permuted_f)
    scores = held_out_table(first_split, site_effect=site_p < SITE_EFFECT_ALPHA)
    distances = site_distance_table(first_split)
    has_travellers = any(split.comparison_site for split in splits[0])
    paired = paired_table(first_split, "travellers" if has_travellers else "retests")
    notes = [*_notes_on_splits(cohort, scored_splits, adjustment.names), *dict.fromkeys(failures)]
    if is_repeat.any():
        notes.append(f"Scans left out because they match a person with another label: {is_repeat.sum()}.")
    if np.isnan(site_p):
        notes.append(
            "Site variance could not be estimated in a half of the study: it has too few people or sites, "
            "or the covariates determine the site."
        )
    tables = {
        "harmonization_verdict": verdict_table(scores, distances, main_method, site_p, ranking),
        "harmonization_scores": scores,
        "site_distances": distances,
        "paired_scores": paired,
        "harmonization_ranking": ranking.table(harmful_methods(scores)),
        "evaluation_notes": pd.DataFrame({"note": notes}),
    }
    return {
        name: table.assign(modality=main.modality)[["modality", *table.columns]]
        for name, table in tables.items()
        if len(table)
    }


def _has_later_label(cohort: Cohort) -> np.ndarray:
    """Mark the scans of a person who is filed under several labels, except those under the first."""
    scans = link_duplicates(cohort).scans
    return (person_ids(scans) != scans["participant_id"]).to_numpy()


def _reseeded(harmonizer: Harmonizer, n_earlier_fits: int) -> Harmonizer:
    """An unfitted copy with a seed of its own, so that a lucky seed counts as noise and not as a lead."""
    return clone(harmonizer).set_params(seed=harmonizer.seed + n_earlier_fits)


def _check_harmonizers(harmonizers: Mapping[str, Harmonizer]) -> None:
    if not isinstance(harmonizers, Mapping) or not harmonizers:
        raise InputError(
            f"Expected one or more harmonizers by name, but got {harmonizers!r}. Pass a dictionary, such as "
            '{"combat": make_harmonizer("sc", "combat")}.'
        )
    if UNHARMONIZED in harmonizers:
        raise InputError(
            f'A harmonizer is named "{UNHARMONIZED}", which the tables use for the unharmonized scans. '
            "Give it another name."
        )


def _notes_on_splits(cohort: Cohort, splits: list[SplitHalf], adjusted_for: list[str]) -> Iterator[str]:
    """Sentences on which scans were scored, and how."""
    if not splits:
        return
    scored = cohort.scans.iloc[np.concatenate([split.test for split in splits])]
    n_people = scored["participant_id"].nunique()
    yield (
        f"Each method was fitted on half of the people and scored on the others ({len(scored)} scans of "
        f"{n_people} people). The harmonized files come from a fit on everyone."
    )
    if n_people < len(scored):
        yield "As most people were scanned at several sites, site variance was estimated within people."
    elif adjusted_for:
        yield f"Site variance leaves out what these columns explain: {listing(adjusted_for)}."
    if max(len(split.test) for split in splits) >= min(MAX_GRAPHS, MAX_PAIRS):
        yield (
            f"Each half was scored on at most {MAX_SCANS} scans ({MAX_GRAPHS} for graph metrics and "
            f"validity) and {MAX_PAIRS} pairs of scans, drawn at random from each site."
        )
    left_out = sorted(set(cohort.sites) - set(scored["site"]))
    if left_out:
        yield f"Site {listing(left_out)} has too few people to hold any out, and was not scored."
    site = splits[0].comparison_site
    if site:
        note = f"Travelling subjects' scans are compared with their own scans from {site}."
        if site != splits[0].reference_site:
            note += " It is not a reference site, so its scans are harmonized too."
        yield note
