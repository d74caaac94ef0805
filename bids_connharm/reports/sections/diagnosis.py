"""The section on how well the target was predicted in held-out people.

``main`` names the model that the run saves, which comes first in every table. The others are its baselines.
"""

from collections.abc import Iterator
from dataclasses import replace

import pandas as pd

from bids_connharm.core.values import CONTROL_NAMES
from bids_connharm.reports.charts import plots
from bids_connharm.reports.charts.canvas import colour_legend, colours_in_order
from bids_connharm.reports.charts.rows import forest_plot
from bids_connharm.reports.formatting import as_heading, format_p
from bids_connharm.reports.inputs import (
    ResultTables,
    RunRecord,
    boolean_column,
    naturally_sorted,
    string_column,
)
from bids_connharm.reports.page import BulletList, Cell, Chart, Element, Section, Statement, Table, score_cell
from bids_connharm.reports.prediction_verdict import CHANCE_LEVELS, predicted_at_several_sites, primary_metric

_METRIC_LABELS = {
    "auc": "AUC",
    "auc_within_site": "AUC within sites",
    "f1": "F1",
    "brier": "Brier score",
    "r": "Correlation",
    "r_within_site": "Correlation within sites",
    "r2": "R\N{SUPERSCRIPT TWO}",
    "mae": "Mean absolute error",
}


def diagnosis_section(
    tables: ResultTables, run: RunRecord, site_colours: dict[str, str], verdict: Statement | None
) -> Section:
    """``verdict`` is the statement on the model, which the section repeats."""
    elements: list[Element] = []
    scores = tables.rows("diagnosis_metrics")
    if len(scores):
        main = scores["model"].iloc[0]
        elements = [
            *([replace(verdict, detail="")] if verdict else []),
            *_models(tables, scores, main),
            _confounds(tables.rows("diagnosis_confounds")),
            *_roc_and_calibration(tables, main),
            *_confusion(tables.rows("diagnosis_confusion", model=main)),
            *_predicted_against_actual(tables, run["target"], site_colours),
            *_scores_by_site(tables, main),
            *_detailed_scores(tables, scores, main),
        ]
    return Section("diagnosis", f"Predicting {run.get('target')}", elements, "Prediction")


def metric_label(metric: str) -> str:
    return _METRIC_LABELS.get(metric) or as_heading(metric)


def _models(tables: ResultTables, scores: pd.DataFrame, main: str) -> Iterator[Element]:
    metric = primary_metric(tables)
    names = [f"{metric}_within_site", metric] if predicted_at_several_sites(tables) else [metric]
    chance = dict.fromkeys(names, CHANCE_LEVELS[metric])
    classes = tables.rows("diagnosis_classes")
    if len(classes):
        chance["balanced_accuracy"] = 1 / classes["class"].nunique()
    shown = {name: scores[scores["metric"] == name] for name in chance}
    panels = {metric_label(name): (shown[name], chance[name]) for name in chance}
    caption = (
        "Out-of-fold scores with 95% intervals; whatever is learned was learned anew "
        "inside each training fold. The dashed line is chance. A model has failed if it does no better "
        "than that, or than the model called covariates, which sees no connectome."
    )
    yield Chart("Models", forest_plot(panels, "model", main), caption, ["diagnosis_metrics"])

    p_against_chance, leads = {}, {}
    for test in tables.rows("diagnosis_tests").dropna(subset="p").itertuples():
        if test.against == "chance":
            p_against_chance[test.model] = format_p(test.p)
        else:
            leads[test.against] = Cell(test.difference, format="z.3f", note=format_p(test.p))
    frame = _metrics_in_columns(pd.concat(shown.values()), "model")
    frame["Against chance"] = frame["Model"].map(p_against_chance)
    frame[f"Lead of {main}"] = frame["Model"].map(leads)
    caption = (
        "The permutation tests and the lead refer to the first score in the table. The p values are not "
        "corrected for the number of models."
    )
    yield Table("", frame, caption, ["diagnosis_metrics", "diagnosis_tests"])


def _confounds(confounds: pd.DataFrame) -> Element:
    title = "Which confounds were checked"
    if confounds.empty:
        return BulletList(title, ["This run did not record them."])
    frame = pd.DataFrame(
        {
            "Confound": confounds["confound"].map(as_heading),
            "Columns": confounds["columns"],
            "Checked": boolean_column(confounds, "checked"),
            "Why not": string_column(confounds, "reason"),
        }
    )
    caption = (
        "The model called covariates is given the checked columns. A model that beats it may still rely on a "
        "confound that was not checked, or that its column measures poorly."
    )
    return Table(title, frame, caption, ["diagnosis_confounds"])


def _roc_and_calibration(tables: ResultTables, main: str) -> Iterator[Chart]:
    roc, bins = tables.rows("diagnosis_roc"), tables.rows("diagnosis_calibration", model=main)
    if roc.empty or bins.empty:
        return
    classes = list(roc["class"].unique())
    if len(classes) <= 2:
        cases = [name for name in classes if name.lower() not in CONTROL_NAMES]
        positive = (cases or classes)[-1]
        roc, bins = roc[roc["class"] == positive], bins[bins["class"] == positive]
        by = "model"
        caption = f"Every model's ROC curve, and the calibration of {main}, with {positive} as positive."
    else:
        roc = roc[roc["model"] == main]
        by = "class"
        caption = f"Each class against the rest, by {main}."
    caption += (
        " A ROC curve on the diagonal is at chance. Calibration points, sized by their number of people, "
        "should lie on the diagonal: a flatter line means overconfident probabilities."
    )
    colours = colours_in_order(list(roc[by].unique()))
    svg = plots.roc_and_calibration_plot(roc, bins, by, colours)
    sources = ["diagnosis_roc", "diagnosis_calibration"]
    yield Chart("Discrimination and calibration", svg, caption, sources, colour_legend(colours))


def _confusion(cells: pd.DataFrame) -> Iterator[Table]:
    if cells.empty:
        return
    people = cells.pivot(index="actual", columns="predicted", values="people").fillna(0)
    rows = [
        [actual, *(Cell(n, format=",.1f", shade=n / row.sum(), note=f"{n / row.sum():.0%}") for n in row)]
        for actual, row in people[people.sum(axis="columns") > 0].iterrows()
    ]
    caption = (
        "People, averaged over repeats, and their share of the row. The diagonal should be the darkest; "
        "one dark column means that the model gives nearly everyone the same answer."
    )
    frame = pd.DataFrame(rows, columns=["Actual", *(f"Predicted {name}" for name in people.columns)])
    yield Table("Confusion", frame, caption, ["diagnosis_confusion"])


def _predicted_against_actual(tables: ResultTables, target: str, colours: dict[str, str]) -> Iterator[Chart]:
    if primary_metric(tables) != "r" or tables.rows("diagnosis_predictions").empty:
        return
    predictions = tables.rows("diagnosis_predictions").astype({"actual": float, "predicted": float})
    caption = (
        "Out-of-fold predictions should follow the dashed line. If the points show no slope, the model "
        "predicts little; if they show none within each colour, it may predict only the site."
    )
    predictions = predictions.dropna(subset=["actual", "predicted"])
    caption += plots.sampling_note(predictions)
    svg = plots.prediction_plot(predictions, target, colours)
    yield Chart("Predictions", svg, caption, ["diagnosis_predictions"], colour_legend(colours))


def _scores_by_site(tables: ResultTables, main: str) -> Iterator[Chart]:
    if not predicted_at_several_sites(tables):
        return
    metric, sites = (
        primary_metric(tables),
        naturally_sorted(tables.rows("diagnosis_sites", model=main), "site"),
    )
    sites = sites.assign(site=sites["site"] + sites["n_people"].map(" ({:,})".format))
    caption = (
        "The number of people is in brackets; a site where the target does not vary has no score. Small "
        "sites scatter widely. A large site at chance, beside others well above it, may be one where the "
        "model fails."
    )
    svg = forest_plot({metric_label(metric): (sites, CHANCE_LEVELS[metric])}, "site")
    yield Chart(f"{main} by site", svg, caption, ["diagnosis_sites"])


def _detailed_scores(tables: ResultTables, scores: pd.DataFrame, main: str) -> Iterator[Table]:
    frame = _metrics_in_columns(scores, "model").set_index("Model").T.rename_axis("Score").reset_index()
    yield Table("All scores", frame, sources=["diagnosis_metrics"], collapsed=True)
    classes = tables.rows("diagnosis_classes", model=main)
    if len(classes):
        frame = _metrics_in_columns(classes, "class")
        frame.insert(1, "People", frame["Class"].map(classes.groupby("class")["n_people"].first()))
        yield Table("By class", frame, sources=["diagnosis_classes"], collapsed=True)
    metric = primary_metric(tables)
    folds = tables.rows("diagnosis_folds", metric=metric)
    if len(folds):
        frame = folds.set_index(["repeat", "fold", "n_scans", "model"])["value"].unstack(sort=False)
        frame = frame.rename_axis(["Repeat", "Fold", "Scans"]).reset_index()
        yield Table(f"{metric_label(metric)} by fold", frame, sources=["diagnosis_folds"], collapsed=True)


def _metrics_in_columns(scores: pd.DataFrame, by: str) -> pd.DataFrame:
    """Scores with their intervals, in a row for each value of ``by`` and a column for each metric."""
    rows: dict[str, dict[str, object]] = {}
    for score in scores.to_dict("records"):
        row = rows.setdefault(score[by], {as_heading(by): score[by]})
        row[metric_label(score["metric"])] = score_cell(score)
    return pd.DataFrame(rows.values())
