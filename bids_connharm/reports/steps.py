"""The paragraphs of the methods text. Each sentence is written only if the run's tables show its step."""

from collections.abc import Iterator, Mapping
from pkgutil import resolve_name

import pandas as pd

from bids_connharm.core.correlations import definite_sign
from bids_connharm.core.options import FC_DENSITIES, SIMULATED_STUDY
from bids_connharm.diagnosis import describe_baselines
from bids_connharm.evaluation.cross_validation.splits import parse_cv
from bids_connharm.evaluation.harmonization.ranking import N_COMPARISON_SPLITS
from bids_connharm.evaluation.harmonization.scores import UNHARMONIZED, VIEW_SITE_SHARES, VIEWS
from bids_connharm.evaluation.harmonization.split_half import MAX_GRAPHS, MAX_SCANS
from bids_connharm.harmonization import DEFAULTS, HARMONIZERS
from bids_connharm.harmonization.validity import describe_repairs
from bids_connharm.io.exclusions import EXCLUDED
from bids_connharm.reports.findings import term_tests
from bids_connharm.reports.formatting import MODALITY_NAMES, format_count, with_and
from bids_connharm.reports.inputs import ResultTables, RunRecord, boolean_column, setting, string_column
from bids_connharm.reports.prediction_verdict import (
    COVARIATES_MODEL,
    predicted_at_several_sites,
    primary_metric,
)
from bids_connharm.reports.references import cited_keys

# The work to cite for an upstream tool. Its name is looked for in those that the input datasets give.
PIPELINE_REFERENCES = {
    "Connectome Mapper": "tourbier2022",
    "QSIRecon": "cieslak2021",
    "QSIPrep": "cieslak2021",
    "XCP-D": "mehta2024",
    "fMRIPrep": "esteban2019",
}
_PAIRS = {"travellers": "at different sites", "retests": "at one site"}
_OTHER_OUTCOMES = {"test_networks": "blocks of edges", "test_graph": "graph metrics"}


def describe_steps(
    tables: Mapping[str, pd.DataFrame], run: RunRecord, descriptions: Mapping[str, str]
) -> list[str]:
    """Paragraphs for ``run["methods"]``, on the steps whose results are in the tables.

    ``descriptions`` holds the fitted estimators' own methods text, under "sc", "fc" and "classifier".
    """
    results = ResultTables(tables)
    scans = results.rows("scans")
    paragraphs = [
        [*_origin(scans, run), *_quality_control(scans)],
        [*_saved_model(run), *_harmonization(scans, run, descriptions)],
        _evaluation(results, run),
        describe_tests(results),
        _prediction(results, run, descriptions),
    ]
    return list(filter(None, map(" ".join, paragraphs)))


def _origin(scans: pd.DataFrame, run: RunRecord) -> Iterator[str]:
    for modality, kind in MODALITY_NAMES.items():
        names = sorted(set(string_column(scans, f"{modality}_pipeline")) - {""})
        if names and run.get("study") == SIMULATED_STUDY:
            yield f"{kind} ({modality.upper()}) was simulated, and came from no real person."
        elif names:
            keys = {f"@{key}" for tool, key in PIPELINE_REFERENCES.items() for name in names if tool in name}
            citation = f" [{'; '.join(sorted(keys))}]" if keys else ""
            yield f"{kind} ({modality.upper()}) came from the output of {with_and(names)}{citation}."


def _quality_control(scans: pd.DataFrame) -> Iterator[str]:
    flagged, included = boolean_column(scans, "flagged"), boolean_column(scans, "included")
    consequence = ""
    if flagged.any():
        consequence = ", kept in the analysis" if included[flagged].all() else " for exclusion"
    faults = ["missing regions", "outliers within a site", "duplicates"]
    if string_column(scans, "sc_id").any():
        faults.insert(1, "disconnected regions")
    if string_column(scans, "fc_id").any() and string_column(scans, "mean_fd").any():
        faults.append("head motion")
    n_flagged = format_count(flagged.sum(), "scan")
    yield f"Automatic checks for {with_and(faults)} flagged {n_flagged}{consequence}."
    excluded = string_column(scans, "reason") == EXCLUDED
    if excluded.any():
        yield f"The investigators excluded {format_count(excluded.sum(), 'scan')} by name."
    failed = ~included & ~flagged & ~excluded
    if failed.any():
        yield f"A further {format_count(failed.sum(), 'scan')} could not be used."


def _saved_model(run: RunRecord) -> Iterator[str]:
    if setting(run, "model"):
        yield (
            "A saved model was extended to new sites and applied, with its estimates for earlier sites "
            "unchanged. The account of its fit includes the study that it was first fitted on."
        )


def _harmonization(scans: pd.DataFrame, run: RunRecord, descriptions: Mapping[str, str]) -> Iterator[str]:
    if not run["harmonizers"]:
        yield "The connectomes were not harmonized."
        return
    if run["reference_site"]:
        yield f"The reference was site {run['reference_site']}, whose scans were not moved."
    elif not setting(run, "target_protocol"):
        sites = "the saved model's first sites" if setting(run, "model") else "the sites"
        yield f"The reference was the pooled average of {sites}."
    measures = run.get("measures", {})
    for modality in measures or run["harmonizers"]:
        if modality not in run["harmonizers"]:
            yield f"{modality.upper()} was not harmonized."
            continue
        method, measure = run["harmonizers"][modality], measures.get(modality)
        yield f"{modality.upper()} was harmonized with the {method} method. {descriptions[modality]}"
        yield from describe_repairs(string_column(scans, f"{modality}_notes"), definite_sign(measure))
        if modality == "sc" and "sc_total" in scans and (scans["sc_total"] % 1 == 0).any():
            yield "Scans that held whole numbers were rounded to whole numbers again."


def _evaluation(tables: ResultTables, run: RunRecord) -> Iterator[str]:
    scores = tables.rows("harmonization_scores")
    if len(scores):
        views = [VIEWS[view] for view, score in VIEW_SITE_SHARES.items() if score in set(scores["score"])]
        yield (
            "Harmonization was evaluated by fitting it to each half of the people and measuring, in the "
            f"other half, the variance left between sites in {with_and(['the edges', *views])}, and the "
            "individual differences kept. The baseline was the same scans unharmonized."
        )
        if boolean_column(tables.rows("scans"), "included").sum() > 2 * MAX_GRAPHS:
            for_graphs = f" ({MAX_GRAPHS} for graph metrics)" if "sc" in set(scores["modality"]) else ""
            yield f"At most {MAX_SCANS} scans of each half were scored{for_graphs}."
        used = [UNHARMONIZED, *run["harmonizers"].values()]
        compared = [_cited(method) for method in scores["method"].unique() if method not in used]
        if compared:
            yield f"These methods were scored in the same way: {with_and(compared)}."
    if len(tables.rows("harmonization_ranking")):
        yield (
            f"Methods were compared on the same halves of {N_COMPARISON_SPLITS} random splits, by paired t "
            "intervals corrected for the reuse of people and for the number of comparisons."
        )
    pairs = set(string_column(tables.rows("paired_scores"), "pairs"))
    if pairs:
        where = " or ".join(_PAIRS[kind] for kind in sorted(pairs))
        yield (
            f"A person's scans {where} were compared on edge error, identifiability and related scores "
            "[@patel2025]."
        )
    if len(tables.rows("graph_global")):
        yield "Weighted graph metrics of SC [@rubinov2010] took the inverse of a weight as its length."
    if len(tables.rows("reliability")):
        yield "Test-retest reliability was each edge's one-way intraclass correlation within a site."


def _cited(method: str) -> str:
    """A harmonizer's name, with the works that it comes from. The defaults are this package's own."""
    keys = [] if method in DEFAULTS.values() else cited_keys(resolve_name(HARMONIZERS[method]).description)
    return f"{method} [@{'; @'.join(keys)}]" if keys else method


def describe_tests(tables: ResultTables) -> Iterator[str]:
    models = tables.rows("test_models")
    models = models[string_column(models, "kind") != ""]
    if models.empty:
        return
    for test in (test for test in term_tests(tables) if test.model.name in models.index):
        stage = "harmonized" if test.model["stage"] == "after" else "unharmonized"
        values = "square root" if test.modality == "sc" else "Fisher z"
        within = " with an intercept for each person" if test.is_within_people else ""
        yield (
            f"The effect of {test.term} on the {values} of each {stage} {test.modality.upper()} edge was "
            f"tested in {int(test.model['n_people'])} people by a linear model{within}{test.allowances}."
        )
    n_permutations, threshold = models[["n_permutations", "nbs_threshold"]].iloc[0]
    variance, within_sites, each_site = "", "", ""
    if (models["n_sites"] > 1).any():
        variance, within_sites = "took each site's own variance, ", " within sites"
        each_site = ", and at each site on its own"
    yield (
        f"P values were two-sided, {variance}were raised where a saddlepoint approximation showed a heavier "
        "tail, and were corrected for the false discovery rate [@benjamini1995]. Family-wise p values came "
        f"from {n_permutations:.0f} permutations{within_sites} by Smith's method [@winkler2014], for the "
        f"largest statistic, the network-based statistic at a t of {threshold:g} or its equivalent in F "
        "[@zalesky2010], and its threshold-free form with E = 0.5 and H = 2 [@baggio2018]."
    )
    if (models["n_families"] < models["n_scans"]).any():
        yield "People and families were moved whole, and differences within them had their signs flipped."
    outcomes = [words for name, words in _OTHER_OUTCOMES.items() if len(tables.rows(name))]
    if outcomes:
        yield f"The same models were fitted to {with_and(outcomes)}{each_site}."
    if len(tables.rows("test_graph", modality="fc")):
        densities = with_and([f"{density:.0%}" for density in FC_DENSITIES])
        yield (
            f"Weighted graph metrics of FC [@rubinov2010] were averaged over graphs of the strongest "
            f"{densities} of edges, without negative correlations."
        )


def _prediction(tables: ResultTables, run: RunRecord, descriptions: Mapping[str, str]) -> Iterator[str]:
    scores = tables.rows("diagnosis_metrics")
    if setting(run, "model") and "classifier" in descriptions:
        yield f"The saved model predicted {run['target']}. {descriptions['classifier']}"
        yield "Its predictions were not validated on these scans."
    if scores.empty:
        return
    main, *baselines = scores["model"].unique()
    yield f"The target was {run['target']}. {descriptions.get('classifier', '')}".strip()
    if setting(run, "pretrained"):
        is_ridge = main == "mixer"
        yield (
            "A saved model's scores were further features."
            if is_ridge
            else "Training started from a saved model."
        )
    if baselines:
        noun = "baselines" if len(baselines) > 1 else "baseline"
        yield f"The model {main} was compared on the same folds with the {noun} {with_and(baselines)}."
    for name in baselines:
        yield _baseline(tables, name)
    yield from _cross_validation(tables, run)


def _baseline(tables: ResultTables, name: str) -> str:
    if name != COVARIATES_MODEL:
        return (
            describe_baselines([name])
            or f"The model {name} was adapted from the scattering mixer [@dan2024]."
        )
    confounds = tables.rows("diagnosis_confounds")
    checked = list(string_column(confounds, "confound")[boolean_column(confounds, "checked")])
    if not checked:
        return f"The model {name}, a ridge model without connectomes, could check no confound."
    return f"The model {name}, a ridge model without connectomes, checked {with_and(checked)} as confounds."


def _cross_validation(tables: ResultTables, run: RunRecord) -> Iterator[str]:
    scheme, several_sites = parse_cv(run["cv"]), predicted_at_several_sites(tables)
    has_classes, design = primary_metric(tables) == "auc", "leaving out one site at a time"
    if scheme:
        n_folds, n_repeats = scheme
        design = f"{n_folds}-fold cross-validation"
        strata = [name for name, varies in (("classes", has_classes), ("sites", several_sites)) if varies]
        if strata:
            design += f" balanced over {with_and(strata)}"
        if n_repeats > 1:
            design += f", repeated {n_repeats} times"
    steps = "harmonization, tuning and calibration" if run["harmonizers"] else "tuning and calibration"
    yield (
        f"Predictions were evaluated by {design}. No person or family spanned folds, and {steps} were "
        "repeated within each training fold. Intervals are from a bootstrap over people or families."
    )
    if "p" in tables.rows("diagnosis_tests").dropna(axis="columns", how="all"):
        score, within = "AUC" if has_classes else "correlation", " within sites" if several_sites else ""
        yield (
            f"The {score}{within} was tested against chance by shuffling labels{within}, and between models "
            "by swapping their predictions; models were not refitted, so the variance of each resampling was "
            "doubled to allow for the dependence between folds."
        )
