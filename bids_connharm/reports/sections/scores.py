"""The held-out scores of harmonization, which open the section on each modality."""

from collections.abc import Iterator

import pandas as pd

from bids_connharm.evaluation.harmonization.scores import UNHARMONIZED, VARIANCE_LEFT
from bids_connharm.reports.charts.canvas import (
    GREY,
    INK,
    PAGE_WIDTH,
    PALETTE,
    STAGE_COLOURS,
    colour_legend,
    colours_in_order,
)
from bids_connharm.reports.charts.plots import radar_plot
from bids_connharm.reports.charts.rows import before_after_plot
from bids_connharm.reports.formatting import as_heading, format_count
from bids_connharm.reports.inputs import ResultTables
from bids_connharm.reports.page import BulletList, Cell, Chart, Element, Table, score_cell

_BETTER_LABELS = {"lower": "lower", "higher": "higher", "one": "near 1"}
# The values of the column "method" that are bounds, and not harmonizers.
_BOUND_LABELS = {UNHARMONIZED: "Unharmonized", "strangers": "Different people", "retest": "Retest"}
_PAIRED_CAPTIONS = {
    "travellers": (
        "Held-out people's scans at one site against their own at another. Unharmonized scans are the "
        "lower bound, and retests within a site, where there are any, the upper. A method should "
        "beat the lower bound. These scores have no intervals, so a small difference may be chance."
    ),
    "retests": (
        "Held-out people's scans against their retests at the same site. The lower bound is unharmonized "
        "scans of different people, and the upper those of the same person. These pairs have no site effect, "
        "so they can show harm but not benefit: FA and ID should stay near the upper bound."
    ),
}
_BOLD_CAPTION = " Bold marks a method that clearly beat every other, over several splits."


def harmonization_scores(tables: ResultTables, modality: str) -> Iterator[Element]:
    ranking = tables.rows("harmonization_ranking", modality=modality)
    if "winner" not in ranking:  # Release 0.1.0 ranked methods without their uncertainty.
        ranking = pd.DataFrame()
    bold = {(row.score, row.winner) for row in ranking.itertuples() if pd.notna(row.winner)}
    scores = tables.rows("harmonization_scores", modality=modality)
    if len(scores):
        is_left = scores["score"].isin(VARIANCE_LEFT.values())
        yield _held_out_scores(scores[~is_left], bold)
        yield from _variance_left(scores[is_left & (scores["method"] != UNHARMONIZED)])
    notes = tables.rows("evaluation_notes", modality=modality)
    if len(notes):
        yield BulletList("", list(notes["note"]))
    yield from _site_distances(tables.rows("site_distances", modality=modality))
    yield from _paired_scores(tables.rows("paired_scores", modality=modality), bold)
    yield from _ranking(ranking)


def _held_out_scores(scores: pd.DataFrame, bold: set[tuple[str, str]]) -> Table:
    cells = [score_cell(row, (row["score"], row["method"]) in bold) for row in scores.to_dict("records")]
    caption = (
        "Scores on people whom the fit did not see, with 95% intervals. Shares of variance are estimated "
        "without bias, and so can fall below zero. They measure differences between the sites' means, and "
        "some always remain in new people. If a method removes individual differences too, spread, fidelity "
        "and the prediction of age and sex fall."
    )
    if any(cell.bold for cell in cells):
        caption += _BOLD_CAPTION
    return Table("Held-out scores", _by_method(scores, cells), caption, ["harmonization_scores"])


def _variance_left(scores: pd.DataFrame) -> Iterator[Table]:
    if scores.empty:
        return
    views = scores["label"].str.partition(": ")[2].replace("", "edges").map(as_heading)
    frame = _by_method(scores.assign(label=views), list(map(score_cell, scores.to_dict("records"))))
    caption = (
        "The variance between sites in held-out people, as a share of what it was before harmonization: 0 "
        "means that it is gone, and above 1 that it grew. Look at the row that your own analysis reads. A "
        "row is left out if the sites did not clearly differ in it to begin with."
    )
    frame = frame.drop(columns="Better").rename(columns={"Score": "In"})
    yield Table("Site variance left", frame, caption, ["harmonization_scores"])


def _site_distances(distances: pd.DataFrame) -> Iterator[Chart]:
    """Before and after the main method, which is the first in the table, with the furthest site on top."""
    if distances.empty or distances["site"].nunique() < 2:
        return
    before, after = (distances[distances["method"] == method] for method in distances["method"].unique()[:2])
    after = after.sort_values("value", ascending=False, kind="stable")
    rows = pd.concat([after.assign(stage="after"), before.assign(stage="before")])
    svg = before_after_plot(rows, "site", "Distance, in standard deviations between people", PAGE_WIDTH)
    caption = (
        "How far the mean edges of each site's held-out people lie from those of all other sites, less what "
        "chance would give, with 95% intervals. The site that is left furthest is on top. Small sites keep "
        "more, since their effect is estimated from few people; check that a finding holds without them."
    )
    title = "Each site's distance from the others"
    yield Chart(title, svg, caption, ["site_distances"], STAGE_COLOURS)


def _paired_scores(paired: pd.DataFrame, bold: set[tuple[str, str]]) -> Iterator[Element]:
    if paired.empty:
        return
    is_retest = paired["method"] == "retest"
    if paired["value"][is_retest & (paired["score"] == "MAE")].isna().all():  # The study has no retests.
        paired = paired[~is_retest]
    # Both tables have a score called spread, and only the held-out one is ranked.
    cells = [
        Cell(
            row.value,
            format="#.3g" if abs(row.value) < 99 else ",.0f",
            bold=(row.score, row.method) in bold and row.score != "spread",
        )
        for row in paired.itertuples()
    ]
    abbreviations = (paired["score"] + ": ").where(paired["score"] != "spread", "")
    frame = _by_method(paired.assign(label=abbreviations + paired["label"]), cells)
    title = f"Scores on {format_count(int(paired['n_pairs'].iloc[0]), 'pair')} of scans of one person"
    kind = paired["pairs"].iloc[0]
    caption = (
        f"{_PAIRED_CAPTIONS[kind]} Shrinking everyone toward the mean also lowers the errors, so check that "
        "spread stays near 1."
    )
    if kind == "retests":
        yield Table(title, frame, caption, ["paired_scores"], collapsed=True)
        return
    if any(cell.bold for cell in cells):
        caption += _BOLD_CAPTION
    yield Table(title, frame, caption, ["paired_scores"])
    yield from _radar(paired)


def _ranking(ranking: pd.DataFrame) -> Iterator[Table]:
    if ranking.empty:
        return
    rows = [
        {
            "Score": row.label,
            "Clearly best": Cell(_BOUND_LABELS.get(row.winner, row.winner), bold=pd.notna(row.winner)),
            "Cannot be told apart": row.best if pd.isna(row.winner) else None,
            "Lead of the first over the second": Cell(
                row.lead, format="z.3g", note=f"{row.lead_low:z.2g} to {row.lead_high:z.2g}"
            ),
        }
        for row in ranking.itertuples()
    ]
    caption = (
        "Every method was refitted and scored on the same halves of several splits. The 95% intervals "
        "hold for all scores and pairs of methods at once. Methods that cannot be told apart may still "
        "differ, and the scores overlap, so do not count wins. A lead under 0.1% of the score is a tie. The "
        "method called none is no harmonization."
    )
    yield Table("Can the methods be told apart?", pd.DataFrame(rows), caption, ["harmonization_ranking"])


def _by_method(scores: pd.DataFrame, cells: list[Cell]) -> pd.DataFrame:
    """Arrange ``cells``, one for each row of ``scores``, with scores in rows and methods in columns."""
    methods = scores["method"].replace(_BOUND_LABELS)
    rows: dict[str, dict[str, object]] = {}
    for label, better, method, cell in zip(scores["label"], scores["better"], methods, cells, strict=True):
        row = rows.setdefault(label, {"Score": label, "Better": _BETTER_LABELS[better]})
        row[method] = cell
    return pd.DataFrame(rows.values(), columns=["Score", "Better", *methods.unique()])


def _radar(paired: pd.DataFrame) -> Iterator[Chart]:
    labels = dict(zip(paired["score"], paired["label"], strict=True))
    scaled = paired.pivot(index="score", columns="method", values="scaled")
    scaled = scaled.loc[paired["score"].unique(), paired["method"].unique()].drop("spread", errors="ignore")
    scaled = scaled.dropna(how="all").rename(index=labels, columns=_BOUND_LABELS)
    if len(scaled) < 3:
        return
    # The table's scaling includes the retest bound, even where that is not shown.
    spans = scaled.max(axis="columns") - scaled.min(axis="columns")
    stretched = scaled.sub(scaled.min(axis="columns"), axis="index").div(spans, axis="index")
    scaled = stretched.fillna(1).where(scaled.notna())
    bounds = {_BOUND_LABELS[UNHARMONIZED]: GREY, _BOUND_LABELS["retest"]: INK}
    methods = [method for method in scaled if method not in bounds]
    colours = colours_in_order(methods, [colour for colour in PALETTE if colour != INK])
    colours |= {name: colour for name, colour in bounds.items() if name in scaled}
    caption = (
        "Each score runs from its worst value in the table, on the inner ring, to its best, on the outer; "
        "the bounds are dashed. The scaling stretches every difference to the full width, even one that is "
        "chance, so the plot shows no winner. A line inside the unharmonized one scored worse than it."
    )
    svg = radar_plot(scaled[list(colours)], colours, set(bounds))
    yield Chart("The paired scores at a glance", svg, caption, ["paired_scores"], colour_legend(colours))
