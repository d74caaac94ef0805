"""The section of a person's report that gives their predictions, under the verdict on the model."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import pandas as pd

from bids_connharm.core.visits import natural_key
from bids_connharm.io.derivatives.subject import SCAN_COLUMNS
from bids_connharm.reports.context import StudyContext
from bids_connharm.reports.formatting import as_heading, format_count
from bids_connharm.reports.inputs import RunRecord
from bids_connharm.reports.page import Cell, Section, Statement, Table

_PROBABILITY = "probability_"
_SOURCE_CAPTIONS = {
    "out_of_fold": "From cross-validation, by models that never saw this person.",
    "model": "From a saved model, which is optimistic for the people that it was trained on.",
}
_UNKNOWN_CASE_MIX = (
    "The saved model does not know the case mix of this site, so it cannot tell the scanner's effect from "
    "that of the people. Calibrate it with --add-sites, on labelled scans from the site such as controls."
)
# A row of a person's predictions, without its missing values. pandas would take a third of the page's time.
_Row = dict[str, Any]


def own_prediction_section(
    participant_id: str, predictions: pd.DataFrame | None, run: RunRecord, context: StudyContext | None
) -> Section:
    rows = [] if predictions is None else _rows(predictions)
    elements: list[Statement | Table] = list(_withheld([row for row in rows if "predicted" not in row]))
    by_source: dict[str, list[_Row]] = {}
    for row in (row for row in rows if "predicted" in row):
        recorded = context.recorded_target(participant_id, *_scan(row)) if context else None
        by_source.setdefault(row.pop("source", ""), []).append(row | {"recorded": recorded})
    for source, asserted in by_source.items():
        verdict = _verdict(source, run, context)
        if verdict and verdict.level == "bad":
            headline = f"{verdict.headline} So no prediction is shown for this person."
            elements.append(replace(verdict, headline=headline))
        else:
            elements += filter(None, [verdict, _table(asserted, source, run.get("target") or "")])
    return Section("prediction", "Prediction", elements)


def _rows(predictions: pd.DataFrame) -> list[_Row]:
    rows = [
        {column: value for column, value in zip(predictions, values, strict=True) if pd.notna(value)}
        for values in predictions.to_numpy(object)
    ]
    return sorted(rows, key=lambda row: list(map(natural_key, _scan(row))))


def _scan(row: _Row) -> list[str]:
    return [str(row.get(column, "")) for column in SCAN_COLUMNS]


def _probabilities(row: _Row) -> dict[str, float]:
    return {name.removeprefix(_PROBABILITY): row[name] for name in row if name.startswith(_PROBABILITY)}


def _withheld(rows: list[_Row]) -> Iterator[Statement]:
    """Where no class is asserted, no probabilities are shown either, since they would suggest one."""
    if not rows:
        return
    reason = _UNKNOWN_CASE_MIX
    if not any(map(_probabilities, rows)):
        reason = f"The scan may lack the connectome that the model reads. If not: {reason}"
    yield Statement(
        "Prediction", "caution", f"Nothing is predicted for {format_count(len(rows), 'scan')}.", reason
    )


def _verdict(source: str, run: RunRecord, context: StudyContext | None) -> Statement | None:
    if source == "model" and run.get("saved_model_verdict"):
        return Statement(**run["saved_model_verdict"])
    # A saved model that is applied in its own output folder is the one that was cross-validated.
    return replace(context.verdict, topic="The model") if context and context.verdict else None


def _table(rows: list[_Row], source: str, target: str) -> Table:
    caption = f"{_SOURCE_CAPTIONS.get(source, '')} A prediction is not a clinical diagnosis.".strip()
    outranked = [row for row in rows if _is_outranked(row)]
    for row in outranked:
        row["predicted"] = Cell(row["predicted"], note="the likeliest, if classes were equally common")
    if outranked:
        caption += (
            " The predicted class is not always the most probable one: the probabilities allow for how "
            "common each class was in training, and the prediction gives a rare class an equal chance."
        )
    filled = dict.fromkeys(column for row in rows for column, value in row.items() if value is not None)
    columns = sorted(filled, key=lambda column: column not in SCAN_COLUMNS)
    cells = [[row.get(column) for column in columns] for row in rows]
    frame = pd.DataFrame(cells, columns=[_heading(column, target) for column in columns], dtype=object)
    return Table("", frame, caption)


def _is_outranked(row: _Row) -> bool:
    """Whether another class is more probable than the predicted one."""
    probabilities = _probabilities(row)
    return probabilities.get(str(row["predicted"]), 0) < max(probabilities.values(), default=0)


def _heading(column: str, target: str) -> str:
    if column.startswith(_PROBABILITY):
        return f"Probability of {column.removeprefix(_PROBABILITY)}"
    if column in ("predicted", "recorded"):
        return f"{as_heading(column)} {target}".strip()
    return "Session" if column == "session_id" else as_heading(column)
