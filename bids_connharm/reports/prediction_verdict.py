"""The verdict's statement on how well the target was predicted, and on which confounds were checked."""

from collections.abc import Iterator, Mapping

import pandas as pd

from bids_connharm.reports.formatting import REPORTED_ALPHA, as_heading, format_p, with_and
from bids_connharm.reports.inputs import ResultTables, RunRecord, boolean_column, setting, string_column
from bids_connharm.reports.page import Statement, StatementLevel

COVARIATES_MODEL = "covariates"  # the baseline classifier that sees no connectome
CHANCE_LEVELS = {"auc": 0.5, "r": 0.0}


def primary_metric(tables: ResultTables) -> str:
    """The metric that predictions are assessed on: "auc" for classes, or "r" for a continuous target."""
    return "auc" if len(tables.rows("diagnosis_metrics", metric="auc")) else "r"


def predicted_at_several_sites(tables: ResultTables) -> bool:
    return string_column(tables.rows("diagnosis_sites"), "site").nunique() > 1


def prediction_statement(tables: ResultTables, run: RunRecord) -> Iterator[Statement]:
    """Assess the main classifier within sites. Across sites, it could score by recognizing the site."""
    target = run.get("target")
    if not target:
        return
    metric = primary_metric(tables)
    scores = tables.rows("diagnosis_metrics", metric=f"{metric}_within_site")
    if scores.empty and setting(run, "model"):
        recorded = run.get("saved_model_verdict")
        yield Statement(**recorded) if recorded else saved_model_statement(target, {})
        return
    if scores.empty:
        yield Statement(as_heading(target), "bad", f"No model of {target} was validated.")
        return
    main, baselines = scores.iloc[0], scores.iloc[1:].set_index("model")["value"].dropna()
    p = tables.rows("diagnosis_tests", model=main["model"]).set_index("against")["p"].dropna()
    # If no covariate varies within sites, the whole interval of the covariates model is at chance.
    interval = scores.loc[scores["model"] == COVARIATES_MODEL, ["low", "high"]]
    no_covariates = (interval == CHANCE_LEVELS[metric]).all(axis="columns").any()
    if no_covariates:
        p = p.drop(COVARIATES_MODEL, errors="ignore")
    pretrained = setting(run, "pretrained")

    confounds = tables.rows("diagnosis_confounds")
    checked, unchecked = _confound_names(confounds, target)
    baseline = f"{with_and(checked)} alone" if checked else "covariates alone"

    level: StatementLevel = "caution"
    if "chance" not in p:
        headline = f"The prediction of {target} could not be tested within sites."
    elif p["chance"] >= REPORTED_ALPHA:
        level, headline = "bad", f"Predicting {target} failed: it was not clearly better than chance."
    elif no_covariates:
        headline = f"Predicting {target} beat chance; confounds could not be checked."
    elif COVARIATES_MODEL not in p:
        headline = f"Predicting {target} beat chance, but {baseline} may explain that."
    elif main["value"] <= baselines[COVARIATES_MODEL]:
        level, headline = "bad", f"Predicting {target} failed: it was no better than with {baseline}."
    elif p[COVARIATES_MODEL] >= REPORTED_ALPHA:
        headline = f"Predicting {target} beat chance, but was not clearly better than {baseline}."
    elif pretrained:
        headline = f"Predicting {target} worked, if the pretrained model saw other people."
    else:
        level = "good" if checked and not unchecked else "caution"
        headline = f"Predicting {target} worked: it beat chance, and it beat {baseline}."
    if level != "bad" and COVARIATES_MODEL in p:
        if confounds.empty:
            headline += " Which confounds were checked was not recorded."
        elif unchecked:
            headline += f" Not checked: {with_and(unchecked)}."

    sentences = list(_prediction_results(tables, main, baselines, p))
    if checked:
        sentences.append(f"Confounds checked: {with_and(checked)}, and no other.")
    if no_covariates:
        sentences.append(
            "The covariates model had nothing that varies within sites, such as age, sex or motion."
        )
    if pretrained:
        sentences.append(
            "If the pretrained model saw any of these people or their relatives, the scores are inflated. "
            "That cannot be checked here."
        )
    yield Statement(as_heading(target), level, headline, " ".join(sentences), "diagnosis")


def saved_model_statement(
    target: str, validation: Mapping[str, pd.DataFrame], pretrained: bool = False
) -> Statement:
    """Assess a saved classifier by the tables of its own cross-validation, if it holds them."""
    if not validation:
        headline = (
            f"The saved model holds no validation scores, so how well it predicts {target} is unknown here."
        )
        detail = (
            "Models of release 0.1.0 have none: see the report of the run that fitted it, or fit it again. "
            "Nor has a model that was saved from Python without them."
        )
        return Statement("Saved model", "caution", headline, detail)
    [then] = prediction_statement(
        ResultTables(validation), {"target": target, "settings": {"pretrained": pretrained}}
    )
    headline = f"In the study that it was fitted on, {then.headline[0].lower()}{then.headline[1:]}"
    detail = f"{then.detail} It was not validated on these scans, and may do worse on them."
    return Statement(
        "Saved model", "neutral" if then.level == "good" else then.level, headline, detail.strip()
    )


def _confound_names(confounds: pd.DataFrame, target: str) -> tuple[list[str], list[str]]:
    """The confounds that were checked, and those that were not.

    The target is no confound of itself, and nor is a single site.
    """
    names, is_checked = string_column(confounds, "confound"), boolean_column(confounds, "checked")
    is_confound = (names != "site") & (string_column(confounds, "columns") != target)
    return list(names[is_checked]), list(names[is_confound & ~is_checked])


def _prediction_results(
    tables: ResultTables, main: pd.Series, baselines: pd.Series, p: pd.Series
) -> Iterator[str]:
    """Sentences on the main model's row of scores, given the baselines' scores and its p against each."""
    metric, several_sites, model = primary_metric(tables), predicted_at_several_sites(tables), main["model"]
    if "chance" in p:
        people = "held-out people, compared within sites" if several_sites else "held-out people"
        metric_name = "an AUC" if metric == "auc" else "a correlation"
        yield (
            f"On {people}, {model} reached {metric_name} of {main['value']:.2f} (95% interval "
            f"{main['low']:.2f} to {main['high']:.2f}; {format_p(p['chance'])} against chance)."
        )
    if COVARIATES_MODEL in p:
        yield (
            f"Covariates alone reached {baselines[COVARIATES_MODEL]:.2f} "
            f"({format_p(p[COVARIATES_MODEL])} for the difference)."
        )
    pooled = tables.rows("diagnosis_metrics", metric=metric).set_index("model")["value"].dropna()
    if several_sites and model in pooled:
        reached = f"{model} reached {pooled[model]:.2f}"
        if COVARIATES_MODEL in pooled.drop(model):
            reached += f" and covariates alone {pooled[COVARIATES_MODEL]:.2f}"
        yield (
            f"With sites pooled, {reached}; where sites differ in case mix, that can mislead even after "
            "harmonization."
        )
    yield from _higher_baselines(main, baselines, p)


def _higher_baselines(main: pd.Series, baselines: pd.Series, p: pd.Series) -> Iterator[str]:
    """Name a baseline as better only if its lead is significant, after Bonferroni's correction."""
    baselines = baselines.drop(COVARIATES_MODEL, errors="ignore")
    for name, value in baselines[baselines.round(2) > round(main["value"], 2)].items():
        corrected_p = p.get(name, 1) * len(baselines)
        if corrected_p < REPORTED_ALPHA:
            yield f"The baseline {name} scored higher, at {value:.2f} ({format_p(corrected_p)}, corrected)."
        else:
            yield f"The baseline {name}, at {value:.2f}, cannot be told apart from {main['model']}."
