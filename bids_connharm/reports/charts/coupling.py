"""Charts of how FC follows the graph: by region, and between frequencies."""

from collections.abc import Mapping
from math import ceil

import numpy as np
import pandas as pd
from markupsafe import Markup
from matplotlib.colors import LinearSegmentedColormap, LogNorm

from bids_connharm.reports.charts.canvas import (
    GREY,
    PAGE_WIDTH,
    labelled_row_panels,
    panel_grid,
    to_svg,
)
from bids_connharm.reports.charts.heatmaps import SEQUENTIAL
from bids_connharm.reports.charts.plots import Colours
from bids_connharm.reports.charts.svg import Drawing, in_rows
from bids_connharm.reports.formatting import shortened

MAX_NAMED_REGIONS, REGIONS_PER_COLUMN = 120, 60


def region_profile_plot(table: pd.DataFrame, colours: Colours, label: str) -> Markup:
    """Points for each class, from a table of class, region, group and value.

    Regions are sorted by group, and get a row each. If they are too many to name, each group gets a row.
    """
    regions = table.drop_duplicates("region").sort_values("group", kind="stable")
    if len(regions) > MAX_NAMED_REGIONS:
        return _group_profile_plot(table, colours, label)
    n_columns = ceil(len(regions) / REGIONS_PER_COLUMN)
    limits = np.array([min(table["value"].min(), 0), table["value"].max()])
    drawings = []
    for part in np.array_split(np.arange(len(regions)), n_columns):
        names, groups = (regions[column].iloc[part].astype(str) for column in ("region", "group"))
        figure, (axes,) = labelled_row_panels([label], list(names), 0.16, PAGE_WIDTH / max(n_columns, 2))
        shown = table.assign(row=pd.Index(names).get_indexer(table["region"].astype(str))).query("row >= 0")
        for name, rows in shown.groupby("class"):
            axes.plot(rows["value"], rows["row"], "o", color=colours[name], ms=4, mew=0, alpha=0.8)
        for group, rows in groups.reset_index().groupby("group").indices.items():
            axes.axhline(rows[0] - 0.5, color=GREY, lw=0.5)
            across = axes.get_yaxis_transform()
            axes.text(1, rows[0], group, ha="right", va="center", size=7, color=GREY, transform=across)
        axes.set_xlim(limits + np.array([-0.04, 0.3]) * (np.ptp(limits) or 1))
        drawings.append(Drawing.of(to_svg(figure)))
    return in_rows(drawings, np.inf).svg


def _group_profile_plot(table: pd.DataFrame, colours: Colours, label: str) -> Markup:
    rows, groups = pd.factorize(table["group"], sort=True)
    figure, (axes,) = labelled_row_panels([f"{label}, a point for each region"], list(groups), 0.4)
    heights = rows + 0.7 * ((pd.factorize(table["class"], sort=True)[0] + 0.5) / len(colours) - 0.5)
    axes.scatter(table["value"], heights, 12, table["class"].map(colours), lw=0, alpha=0.6)
    return to_svg(figure)


def frequency_coupling_plot(matrices: Mapping[str, pd.DataFrame], n_harmonics: int) -> Markup:
    """A panel for each matrix, whose rows and columns are labelled with the first harmonic of a band."""
    width = min(PAGE_WIDTH, 1.3 + 2.9 * len(matrices))
    figure, panels = panel_grid(
        list(map(shortened, matrices)), 2.1, width=width, left=0.85, below=0.8, right=1
    )
    values = np.array(list(matrices.values()))
    scale = LogNorm(values[values > 0].min(), np.nanmax(values))
    for axes, matrix in zip(panels, matrices.values(), strict=True):
        image = axes.pcolormesh(matrix, norm=scale, cmap=LinearSegmentedColormap.from_list("", SEQUENTIAL))
        ends = zip(matrix.index, [*(matrix.index[1:] - 1), n_harmonics], strict=True)
        bands = [f"{first}\N{EN DASH}{last}" if last > first else str(first) for first, last in ends]
        axes.set_xticks(np.arange(len(bands)) + 0.5, bands, rotation=90)
        axes.set_yticks(np.arange(len(bands)) + 0.5, bands)
        axes.set(xlabel="Harmonics", ylim=(len(bands), 0))
        axes.spines[:].set_visible(False)
    panels[0].set_ylabel("Harmonics")
    box = panels[0].get_position()
    bar_axes = figure.add_axes((1 - 0.85 / width, box.y0, 0.12 / width, box.height))
    bar = figure.colorbar(image, bar_axes, format="%g", label="Absolute covariance")
    bar.outline.set_visible(False)
    return to_svg(figure)
