"""The section on the connections, regions and frequencies that the model uses, and on SC-FC coupling."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import pandas as pd

from bids_connharm.core.edges import to_matrices
from bids_connharm.reports.charts import plots
from bids_connharm.reports.charts.brain import glass_brain_plot
from bids_connharm.reports.charts.canvas import colour_legend, colours_by_frequency
from bids_connharm.reports.charts.coupling import frequency_coupling_plot, region_profile_plot
from bids_connharm.reports.charts.edges import region_groups
from bids_connharm.reports.charts.heatmaps import DIVERGING, ColourScale
from bids_connharm.reports.charts.matrices import MatrixAxis, MatrixPanel, matrix_grid
from bids_connharm.reports.charts.rows import bar_plot
from bids_connharm.reports.inputs import ResultTables, atlas_axis
from bids_connharm.reports.page import (
    Cell,
    Chart,
    Element,
    Section,
    Statement,
    Table,
)

N_TOP_ROWS = 10  # in the tables of connections and of regions
MAX_EDGE_MAPS = 12  # The others are only in the table's file.
MIN_FOLD_AGREEMENT = 0.5  # the mean rank correlation between folds, below which the report warns
_HARMONICS = "Harmonics are the Laplacian eigenvectors of the graph of SC or, without SC, of the mean FC."


def explanation_section(tables: ResultTables, verdict: Statement | None) -> Section:
    """``verdict`` is the statement on the model, which the section repeats."""
    prediction_failed = verdict is not None and verdict.level == "bad"
    regions, branches, edges = map(tables.rows, ("region_attention", "branch_attention", "edge_pattern"))
    # Only the default mixer has branches. Its tables hold shares of variance, and a network's its weights.
    quantity = "Share of variance" if len(branches) else "Attention"
    elements: list[Element] = [
        *(() if prediction_failed else _top_connections(edges)),
        *_edge_maps(edges, atlas_axis(tables)),
        *_region_map(regions, tables.rows("regions"), quantity),
        *_top_regions(regions, quantity),
        *_branches(branches),
        *_frequencies(tables.rows("frequency_attention"), quantity),
        *_regional_coupling(tables.rows("regional_coupling_by_class"), tables.rows("regions")),
        *_cross_frequency_coupling(
            tables.rows("cross_frequency_coupling_by_class"), len(tables.rows("regions"))
        ),
    ]
    if elements:
        repeated = [replace(verdict, detail="")] if verdict else []
        elements[:0] = [*repeated, _reliability(tables.rows("explanation_stability"), prediction_failed)]
    return Section("explanation", "What the model uses", elements, "Explanation")


def _reliability(stability: pd.DataFrame, prediction_failed: bool) -> Statement:
    by_table = stability.set_index("table")["rank_correlation"].dropna() if len(stability) else {}
    detail = "This section describes the model. It tests nothing, and is no evidence of a cause."
    for table, rows in {"edge_pattern": "connections", "region_attention": "regions"}.items():
        if table in by_table:
            detail += f" Between folds, the ranks of the {rows} correlate at {by_table[table]:.2f}."
    detail += " Folds share most of their training people, so they partly agree even on noise."
    if prediction_failed:
        return Statement("Explanation", "bad", "The model failed, so what it uses may be noise.", detail)
    if by_table.get("region_attention", np.nan) < MIN_FOLD_AGREEMENT:
        return Statement("Explanation", "caution", "The folds disagree on which regions matter.", detail)
    return Statement("Explanation", "neutral", "Treat these as hypotheses to test.", detail)


def _top_connections(edges: pd.DataFrame) -> Iterator[Table]:
    if edges.empty:
        return
    for modality, rows in edges.groupby("modality", sort=False):
        top = rows.loc[rows["value"].abs().nlargest(N_TOP_ROWS).index]
        frame = pd.DataFrame(
            {
                "Connection": top["region_1"].astype(str) + " \N{EN DASH} " + top["region_2"].astype(str),
                "Direction": np.where(top["value"] > 0, "higher with ", "lower with ")
                + top["outcome"].astype(str),
                "Correlation with the score": [Cell(value, format="+.2f") for value in top["value"]],
                "SD over folds": [Cell(value, format=".2f") for value in top["sd"]],
                "Folds with this sign": _fold_shares(top["sign_share"]),
                "Folds with it in the top tenth": _fold_shares(top["top_share"]),
            }
        )
        caption = (
            "Each connection's correlation with the model's score, within sites, in the training people. "
            "These are the largest of many, so their size and stability are overstated: in noise too, the "
            "top rows keep their sign in every fold. Covariates and motion are not allowed for."
        )
        title = f"{str(modality).upper()} connections that most follow the score"
        yield Table(title, frame, caption, ["edge_pattern"])


def _edge_maps(edges: pd.DataFrame, regions: MatrixAxis) -> Iterator[Chart]:
    if edges.empty:
        return
    limit = float(f"{edges['value'].abs().max():.2g}") or 1.0
    scale = ColourScale(DIVERGING, -limit, limit, "correlation")
    panels = [
        MatrixPanel(f"{str(modality).upper()}, {outcome}", to_matrices(rows["value"].to_numpy(float)), scale)
        for (modality, outcome), rows in edges.groupby(["modality", "outcome"], sort=False)
    ]
    caption = (
        f"Each connection's correlation with the model's score, with the regions {regions.order_name}. Red "
        "ones are higher with the named outcome, and blue ones lower. A cross is a region whose connections "
        "change together; an even speckle may be noise."
    )
    if len(panels) > MAX_EDGE_MAPS:
        caption += f" The first {MAX_EDGE_MAPS} of {len(panels)} maps are drawn."
    svg = matrix_grid(panels[:MAX_EDGE_MAPS], 3, regions)
    yield Chart("Connections and the score", svg, caption, ["edge_pattern"])


def _fold_shares(shares: pd.Series) -> list[Cell]:
    return [Cell(share, shade=share, format=".0%") for share in shares]


def _region_map(shares: pd.DataFrame, regions: pd.DataFrame, quantity: str) -> Iterator[Chart]:
    if shares.empty or "x" not in regions:
        return
    located = shares.merge(regions, left_on="region", right_on="name").dropna(subset="x")
    if located.empty:
        return
    svg = glass_brain_plot(located, located["value"], quantity)
    caption = (
        "Larger and darker regions count for more in the model's scores. This is not tested, and a region "
        "that counts for little may still differ between people."
    )
    yield Chart(f"{quantity} by region", svg, caption, ["region_attention"])


def _top_regions(shares: pd.DataFrame, quantity: str) -> Iterator[Table]:
    if shares.empty:
        return
    top = shares.nlargest(N_TOP_ROWS, "value")
    frame = pd.DataFrame(
        {
            "Region": top["region"],
            quantity: [Cell(share, format=".2%") for share in top["value"]],
            "SD over folds": [Cell(share, format=".2%") for share in top["sd"]],
            "Folds with it in the top tenth": _fold_shares(top["top_share"]),
        }
    )
    caption = (
        f"An equal share is {1 / len(shares):.2%}. A region that few folds rank highly is probably noise."
    )
    yield Table("Regions that count most", frame, caption, ["region_attention"])


def _branches(shares: pd.DataFrame) -> Iterator[Chart]:
    if len(shares) < 2:
        return
    svg = bar_plot(shares, "branch", "Share of variance", reference=1 / len(shares))
    caption = (
        "How much of the variance of the model's scores comes from each set of features; the dashed line is "
        "an equal share. Whiskers are the SD over folds: where they are as long as the bars, the folds "
        "disagree on which to use."
    )
    yield Chart("Share of variance by branch", svg, caption, ["branch_attention"])


def _frequencies(shares: pd.DataFrame, quantity: str) -> Iterator[Chart]:
    if shares.empty:
        return
    caption = (
        f"{_HARMONICS} The band is the SD over folds. Where "
        "it covers the dashed line, which is an equal share, the model shows no preference."
    )
    svg = plots.frequency_attention_plot(shares, quantity)
    yield Chart(f"{quantity} by frequency", svg, caption, ["frequency_attention"])


def _regional_coupling(coupling: pd.DataFrame, regions: pd.DataFrame) -> Iterator[Chart]:
    if coupling.empty:
        return
    colours = colours_by_frequency(coupling["class"])
    caption = (
        "How closely each region's FC follows its SC, averaged over held-out people. Values near zero "
        "throughout suggest that SC and FC were not made with the same regions."
    )
    groups = region_groups(regions).set_axis(regions["name"])
    svg = region_profile_plot(coupling.assign(group=coupling["region"].map(groups)), colours, "Coupling (r)")
    legend = colour_legend(colours) if len(colours) > 1 else {}
    yield Chart("Coupling of structure and function", svg, caption, ["regional_coupling_by_class"], legend)


def _cross_frequency_coupling(coupling: pd.DataFrame, n_regions: int) -> Iterator[Chart]:
    if coupling.empty or not (coupling["value"] > 0).any():
        return
    matrices = {
        str(name): cells.pivot(index="frequency", columns="other_frequency", values="value")
        for name, cells in coupling.groupby("class")
    }
    caption = (
        "How much FC links two bands of harmonics, from the lowest spatial frequency at the top left, "
        "averaged over held-out people. FC that follows the graph is concentrated on the diagonal."
    )
    if len(matrices) > 1:
        caption += " No difference between classes is tested."
    svg = frequency_coupling_plot(matrices, n_regions)
    yield Chart("Coupling between frequencies", svg, caption, ["cross_frequency_coupling_by_class"])
