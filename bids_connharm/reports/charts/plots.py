"""Line, scatter and radar plots."""

from collections.abc import Mapping
from math import ceil

import numpy as np
import pandas as pd
from markupsafe import Markup
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure

from bids_connharm.reports.charts.canvas import (
    BLUE,
    GREY,
    INK,
    PALE_GREY,
    panel_grid,
    set_log_scale,
    to_svg,
)

Colours = Mapping[str, str]  # by site, class or method
MAX_SD_BANDS = 5  # With more sites, their bands of one SD would hide the lines.
MAX_MARKERS = 2000  # in one scatter plot


def spectrum_plot(stages: Mapping[str, pd.DataFrame], colours: Colours) -> Markup:
    """Laplacian spectra on one vertical scale, with a panel for each table of site, rank, mean and sd."""
    figure, panels = panel_grid(list(stages), 2.4, width=5.15 * len(stages))
    means = pd.concat(stages.values())["mean"]
    visible = means[means > 1e-6 * means.max()]  # the first eigenvalue is zero
    for axes, table in zip(panels, stages.values(), strict=True):
        for site, rows in table[table["mean"] >= visible.min()].groupby("site"):
            colour = colours[site]
            axes.plot(rows["rank"], rows["mean"], color=colour, zorder=_layer(colour))
            if len(colours) <= MAX_SD_BANDS:
                band = rows["mean"] - rows["sd"], rows["mean"] + rows["sd"]
                axes.fill_between(rows["rank"], *band, color=colour, alpha=0.13, lw=0)
        set_log_scale(axes, "y")
        axes.set(xlabel="Rank", ylabel="Eigenvalue", ylim=(visible.min() / 1.5, visible.max() * 1.5))
    return to_svg(figure)


def embedding_plot(tables: Mapping[str, pd.DataFrame], colours: Colours) -> Markup:
    """A scatter plot for each table of participant_id, site, x and y. Lines join one person's scans."""
    figure, panels = panel_grid(list(tables), 3.3, width=5.15 * len(tables), left=0.05, gap=0.3, below=0.08)
    for axes, table in zip(panels, tables.values(), strict=True):
        table = _subsampled(table)
        points = table[["x", "y"]].to_numpy(float)
        people = table.reset_index().groupby("participant_id").indices.values()
        lines = [points[rows] for rows in people if len(rows) > 1]
        axes.add_collection(LineCollection(lines, color=GREY, lw=0.5, alpha=0.5, zorder=1))
        for colour, rows in table.groupby(table["site"].map(colours)):
            axes.plot(
                rows["x"], rows["y"], "o", color=colour, ms=4.5, mew=0, alpha=0.8, zorder=_layer(colour)
            )
        axes.set(xticks=[], yticks=[])
        axes.spines[:].set(visible=True, color=PALE_GREY)
    return to_svg(figure)


def radar_plot(scaled: pd.DataFrame, colours: Colours, bounds: set[str]) -> Markup:
    """A spoke for each row of ``scaled`` (0 to 1) and a line for each column; ``bounds`` are dashed."""
    figure = Figure(figsize=(7.4, 4.2))
    axes = figure.add_axes(
        (0.25, 0.09, 0.5, 0.82), projection="polar", theta_offset=np.pi / 2, theta_direction=-1
    )
    angles = np.linspace(0, 2 * np.pi, len(scaled) + 1)
    for method, values in scaled.items():
        style = "--" if method in bounds else "o-"
        axes.plot(angles, [*values, values.iloc[0]], style, color=colours[method], ms=3, lw=1.4)
    axes.set_xticks(angles[:-1], list(scaled.index))
    for label, across in zip(axes.get_xticklabels(), np.sin(angles), strict=False):
        label.set_horizontalalignment("center" if abs(across) < 0.1 else "left" if across > 0 else "right")
    axes.tick_params(pad=-2)
    axes.set_yticks([0, 0.5, 1], [])
    axes.set_ylim(-0.25, 1.05)
    axes.grid(color="#e3e7eb")
    axes.spines[:].set_visible(False)
    return to_svg(figure)


def training_plot(epochs: pd.DataFrame, titles: Mapping[str, str], chosen: pd.Series) -> Markup:
    """A panel for each column in ``titles``, with a dashed line at the chosen epoch."""
    figure, panels = panel_grid(list(titles.values()), 1.7, gap=0.65)
    for axes, column in zip(panels, titles, strict=True):
        axes.plot(epochs["epoch"], epochs[column], color=BLUE)
        axes.vlines(chosen, 0, 1, INK, "--", lw=0.8, transform=axes.get_xaxis_transform())
        axes.set_xlabel("Epoch")
        axes.locator_params(axis="x", integer=True)
    return to_svg(figure)


def roc_and_calibration_plot(roc: pd.DataFrame, bins: pd.DataFrame, by: str, colours: Colours) -> Markup:
    """ROC curves and calibration bins, with a line for each value of the column ``by``."""
    figure, (left, right) = panel_grid(["ROC curve", "Calibration"], 3, width=7.85, gap=0.9)
    for layer, (label, colour) in enumerate(colours.items()):
        curve, rows = roc[roc[by] == label], bins[bins[by] == label]
        left.plot(curve["false_positive_rate"], curve["true_positive_rate"], color=colour, zorder=20 - layer)
        right.plot(rows["predicted"], rows["observed"], color=colour, lw=1)
        right.scatter(
            rows["predicted"], rows["observed"], 12 + 70 * rows["people"] / bins["people"].max(), colour
        )
    limits = {"xlim": (-0.03, 1.03), "ylim": (-0.03, 1.03)}
    left.set(xlabel="False positive rate", ylabel="True positive rate", **limits)
    right.set(xlabel="Predicted probability", ylabel="Observed share", **limits)
    for axes in (left, right):
        _identity_line(axes, 0)
    return to_svg(figure)


def prediction_plot(predictions: pd.DataFrame, target: str, colours: Colours) -> Markup:
    """Predicted against actual values of a continuous target, coloured by site."""
    figure, (axes,) = panel_grid([""], 3.4, width=4.4)
    shown = _subsampled(predictions)
    for colour, rows in shown.groupby(shown["site"].map(colours)):
        axes.plot(rows["actual"], rows["predicted"], "o", color=colour, ms=4, mew=0, alpha=0.75)
    _identity_line(axes, shown["actual"].mean())
    axes.set(xlabel=f"Actual {target}", ylabel=f"Predicted {target}")
    return to_svg(figure)


def frequency_attention_plot(table: pd.DataFrame, label: str) -> Markup:
    """The columns value and sd over frequency, with a dashed line at an equal share."""
    figure, (axes,) = panel_grid([""], 1.7, width=6.5, left=0.8)
    table = table.sort_values("frequency")
    band = (table["value"] - table["sd"]).clip(0), table["value"] + table["sd"]
    axes.fill_between(table["frequency"], *band, color=BLUE, alpha=0.15, lw=0)
    axes.plot(table["frequency"], table["value"], color=BLUE)
    axes.axhline(1 / len(table), color=INK, lw=0.8, ls="--")
    axes.set(
        xlabel="Harmonic, from low to high spatial frequency",
        ylabel=label,
        ylim=(0, 1.1 * np.fmax(band[1], table["value"]).max()),
    )
    return to_svg(figure)


def sampling_note(points: pd.DataFrame) -> str:
    """The end of a scatter plot's caption, if it does not show every scan."""
    n_drawn = len(_subsampled(points))
    return f" A sample of {n_drawn:,} of the {len(points):,} scans is drawn." if n_drawn < len(points) else ""


def _layer(colour: str) -> int:
    """Sites with a colour of their own are drawn over the grey ones."""
    return 2 if colour == PALE_GREY else 3


def _identity_line(axes: Axes, through: float) -> None:
    axes.axline((through, through), slope=1, color=GREY, lw=0.8, ls="--", zorder=0)


def _subsampled(table: pd.DataFrame) -> pd.DataFrame:
    """All the rows of every n-th person, with n chosen to leave about ``MAX_MARKERS`` rows or fewer."""
    people = pd.factorize(table["participant_id"])[0]
    return table[people % ceil(len(table) / MAX_MARKERS) == 0]
