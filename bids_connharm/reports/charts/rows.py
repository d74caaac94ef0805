"""Charts with a row for each site or model, which stay readable however many there are."""

from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd
from markupsafe import Markup, escape
from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection
from scipy.ndimage import gaussian_filter1d

from bids_connharm.core.visits import natural_key
from bids_connharm.reports.charts.canvas import (
    BLUE,
    GREY,
    INK,
    PAGE_WIDTH,
    STAGE_COLOURS,
    VERMILION,
    labelled_row_panels,
    set_log_scale,
    to_svg,
)
from bids_connharm.reports.formatting import subject_link

MAX_POINTS = 1200  # in one panel; browsers slow down beyond some tens of thousands in a page


def strip_plot(scans: pd.DataFrame, titles: Mapping[str, str], flagged: pd.Series) -> Markup:
    """A panel for each column in ``titles``, with a point for each scan and a bar at each site's median.

    The points are written as SVG directly, so that each can link to its person's report.
    """
    rows, sites = _site_rows(scans)
    heights = rows + np.random.default_rng(0).uniform(-0.3, 0.3, len(scans))
    figure, panels = labelled_row_panels(list(titles.values()), list(sites), 0.24)
    people, is_flagged = scans["participant_id"].to_numpy(), flagged.to_numpy()
    circles = []
    for axes, column in zip(panels, titles, strict=True):
        values = scans[column].to_numpy(float)
        medians = pd.Series(values).groupby(rows).median().dropna()
        axes.vlines(medians, medians.index - 0.42, medians.index + 0.42, INK, lw=1.2)
        _fit_axis(axes, values)
        shown = _points_to_draw(values, rows, is_flagged)
        points = axes.transData.transform(np.column_stack([values, heights])[shown])
        circles += [
            _linked_circle(people[scan], x, figure.bbox.height - y, is_flagged[scan])
            for scan, (x, y) in zip(shown, points, strict=True)
        ]
    return to_svg(figure, f'<g class="points" fill="{BLUE}" fill-opacity=".4">{"".join(circles)}</g>')


def _site_rows(table: pd.DataFrame) -> tuple[np.ndarray, pd.Index]:
    """The row of the chart for each of the table's, and the sites in natural order."""
    sites = pd.Index(sorted(table["site"].unique(), key=natural_key))
    return sites.get_indexer(table["site"]), sites


def _points_to_draw(values: np.ndarray, sites: np.ndarray, flagged: np.ndarray) -> np.ndarray:
    """The positions of at most ``MAX_POINTS`` scans, with the flagged ones last so that they are on top.

    Each site's three lowest and highest values are chosen first, then flagged scans, then others at random.
    """
    known = np.flatnonzero(np.isfinite(values))
    by_site = pd.Series(values[known]).groupby(sites[known])
    extreme = np.minimum(by_site.rank(method="first"), by_site.rank(method="first", ascending=False)) <= 3
    order = np.lexsort((np.random.default_rng(0).random(len(known)), ~flagged[known], ~extreme))
    chosen = known[order[:MAX_POINTS]]
    return chosen[np.argsort(flagged[chosen], kind="stable")]


def _linked_circle(person: str, x: float, y: float, flagged: bool) -> str:
    style = (
        f'r="3.2" fill="{VERMILION}" fill-opacity="1" stroke="#fff" stroke-width=".6"' if flagged else 'r="2"'
    )
    circle = f'<circle cx="{x:.1f}" cy="{y:.1f}" {style}/>'
    return f'<a href="{subject_link(person)}"><title>{escape(person)}</title>{circle}</a>'


def box_plot(summaries: Mapping[str, pd.DataFrame], log_scale: Sequence[str] = ()) -> Markup:
    """A panel for each table of site, stage, q05, q25, median, q75 and q95. ``log_scale`` lists titles."""
    sites = pd.Index(
        sorted({site for table in summaries.values() for site in table["site"]}, key=natural_key)
    )
    figure, panels = labelled_row_panels(list(summaries), list(sites), 0.27)
    for axes, (title, table) in zip(panels, summaries.items(), strict=True):
        if title in log_scale:
            set_log_scale(axes, "x")
        shift = 0.18 if table["stage"].nunique() > 1 else 0
        for stage, part in table.groupby("stage"):
            offset = -shift if stage == "before" else shift
            y, colour = sites.get_indexer(part["site"]) + offset, STAGE_COLOURS[stage]
            axes.hlines(y, part["q05"], part["q95"], colour, lw=1)
            axes.hlines(y, part["q25"], part["q75"], colour, lw=4)
            axes.plot(part["median"], y, "o", ms=4.5, mfc="white", mec=colour, mew=1.2)
    return to_svg(figure)


def violin_plot(table: pd.DataFrame, titles: Mapping[str, str]) -> Markup:
    """For each column in ``titles``, each site's distribution: before above its line, and after below."""
    rows, sites = _site_rows(table)
    figure, panels = labelled_row_panels(list(titles.values()), list(sites), 0.34)
    heights = np.where(table["stage"] == "before", -0.46, 0.46)  # The y axis points down.
    colours = table["stage"].map(STAGE_COLOURS).to_numpy()
    if table["stage"].nunique() == 1:
        rows, heights = rows + 0.46, 2 * heights  # With one stage, a violin fills its row.
    groups = table.groupby([rows, heights]).indices.values()
    for axes, column in zip(panels, titles, strict=True):
        values = table[column].to_numpy(float)
        # Each violin shows the scans of one site and stage, without their outliers.
        violins = [scans[_within_fences(values[scans])] for scans in groups]
        violins = [scans for scans in violins if len(scans)]
        first = [scans[0] for scans in violins]
        outlines = [
            _half_violin(values[scans]) * [1, height] + [0, row]
            for scans, height, row in zip(violins, heights[first], rows[first], strict=True)
        ]
        axes.add_collection(PolyCollection(outlines, color=colours[first], lw=0.6, alpha=0.75))
        medians = [np.median(values[scans]) for scans in violins]
        axes.vlines(medians, rows[first], rows[first] + heights[first], INK, lw=0.8)
        inliers = np.concatenate(violins)
        low, high = _fit_axis(axes, values[inliers])
        outliers = np.setdiff1d(np.flatnonzero(np.isfinite(values)), inliers)
        dots = pd.DataFrame({"x": values.clip(low, high), "y": rows + heights / 2, "colour": colours})
        for colour, part in dots.iloc[outliers].drop_duplicates().groupby("colour"):
            axes.plot(part["x"], part["y"], "o", color=colour, ms=2.8, mew=0, clip_on=False)
    return to_svg(figure)


def _within_fences(values: np.ndarray) -> np.ndarray:
    """Which values lie within Tukey's outer fences. One outlier would otherwise stretch the whole axis."""
    known = np.isfinite(values)
    if not known.any():
        return known
    low, high = np.quantile(values[known], [0.25, 0.75])
    return (values >= low - 3 * (high - low)) & (values <= high + 3 * (high - low))


def _fit_axis(axes: Axes, values: np.ndarray) -> tuple[float, float]:
    low, high = np.nanmin(values), np.nanmax(values)
    margin = 0.05 * (high - low or abs(high) or 1)
    return axes.set_xlim(low - margin, high + margin)


def _half_violin(values: np.ndarray, bins: int = 40) -> np.ndarray:
    """The outline of a kernel density with Scott's bandwidth, cut at the extreme values, of height 1."""
    low, high = values.min(), values.max()
    if np.isclose(low, high, atol=0):
        return np.array([[low, 0], [low, 1]])
    counts = np.histogram(values, bins)[0].astype(float)
    bandwidth = values.std() * len(values) ** -0.2 * bins / (high - low)
    density = gaussian_filter1d(counts, max(bandwidth, 0.5), mode="constant")
    x = np.linspace(low, high, bins)
    return np.column_stack([[low, *x, high], [0, *density / density.max(), 0]])


def before_after_plot(scores: pd.DataFrame, by: str, title: str, width: float) -> Markup:
    """Each stage's value and its interval from low to high, in a row for each label in the column ``by``."""
    rows, labels = pd.factorize(scores[by])
    figure, (axes,) = labelled_row_panels([title], list(labels), 0.24, width)
    y, colours = rows + np.where(scores["stage"] == "before", -0.12, 0.12), scores["stage"].map(STAGE_COLOURS)
    axes.hlines(y, scores["low"], scores["high"], colours, lw=1.5)
    axes.scatter(scores["value"], y, 30, colours, zorder=3)
    axes.axvline(0, color=INK, lw=0.8, ls="--")
    return to_svg(figure)


def forest_plot(
    scores: Mapping[str, tuple[pd.DataFrame, float]],
    by: str,
    main: str | None = None,
    width: float = PAGE_WIDTH,
) -> Markup:
    """Values with their intervals, in a row for each label in the column ``by``.

    ``scores`` maps each panel's title to a table of value, low and high, and to its chance level. If ``main``
    is given, the other rows are grey.
    """
    labels = pd.Index(next(iter(scores.values()))[0][by])
    figure, panels = labelled_row_panels(list(scores), list(labels), 0.24, width)
    for axes, (table, chance) in zip(panels, scores.values(), strict=True):
        y = labels.get_indexer(table[by])
        colours = [INK if main in (None, label) else GREY for label in table[by]]
        axes.hlines(y, table["low"], table["high"], colours, lw=2)
        axes.scatter(table["value"], y, 36, colours, zorder=3)
        axes.axvline(chance, color=INK, lw=0.8, ls="--")
        axes.set_xlim(np.nanmin([*table["low"], *table["value"], chance]) - 0.05, 1.02)
    return to_svg(figure)


def bar_plot(table: pd.DataFrame, by: str, title: str, reference: float) -> Markup:
    """A bar for each row's value, with its sd as a whisker and a dashed line at ``reference``."""
    figure, (axes,) = labelled_row_panels([title], list(table[by]), 0.24)
    y = np.arange(len(table))
    axes.hlines(y, 0, table["value"], BLUE, lw=9)
    axes.hlines(y, (table["value"] - table["sd"]).clip(0), table["value"] + table["sd"], INK, lw=1)
    axes.axvline(reference, color=INK, lw=0.8, ls="--")
    axes.set_xlim(0)
    return to_svg(figure)
