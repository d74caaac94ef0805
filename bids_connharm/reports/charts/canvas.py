"""The style, layout and SVG output that all charts share. Lengths are in inches."""

import re
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from io import StringIO
from math import ceil
from typing import Literal

import matplotlib.style
import numpy as np
import pandas as pd
from markupsafe import Markup
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties
from matplotlib.textpath import text_to_path
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullLocator

from bids_connharm.core.visits import natural_key
from bids_connharm.reports.charts.svg import PALETTE
from bids_connharm.reports.formatting import shortened

BLUE, ORANGE, VERMILION, INK = PALETTE[0], PALETTE[1], PALETTE[5], PALETTE[6]
GREY, PALE_GREY = "#8b96a0", "#c9cfd5"
STAGE_COLOURS = {"before": ORANGE, "after": BLUE}
PAGE_WIDTH = 10.3  # of a chart that spans the report
TALL_PANEL = 8  # Its axis is out of sight of its top rows, so it gets a grid.
POINTS_PER_INCH = 72
_RC_PARAMS = {
    "text.parse_math": False,  # a site called $x$ is not a formula
    "svg.fonttype": "none",  # text stays text
    "svg.hashsalt": "bids-connharm",  # the same tables give the same file
    "figure.dpi": POINTS_PER_INCH,
    "font.size": 9,
    "axes.titlesize": 9.5,
    "axes.titlelocation": "left",
    "axes.titley": 1.0,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": GREY,
    "lines.linewidth": 1.5,
    **dict.fromkeys(("xtick.color", "ytick.color"), GREY),
    **dict.fromkeys(("text.color", "axes.labelcolor", "xtick.labelcolor", "ytick.labelcolor"), INK),
}


@contextmanager
def chart_style() -> Iterator[None]:
    """A context in which charts get the report's style, whatever the user's matplotlib settings are."""
    with matplotlib.style.context(["default", _RC_PARAMS]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # the browser draws the text
        yield


def panel_grid(
    titles: Sequence[str],
    height: float,
    *,
    width: float = PAGE_WIDTH,
    left: float = 0.7,
    gap: float = 0.8,
    below: float = 0.5,
    right: float = 0.25,
) -> tuple[Figure, list[Axes]]:
    """A figure with a panel of this ``height`` for each title, spread evenly over as few rows as possible.

    ``left`` and ``right`` are the figure's margins, ``gap`` the space between panels and ``below`` that under
    each. Fixed margins take half the time of matplotlib's automatic layout.
    """
    max_columns, above = 4, 0.32
    n_rows = ceil(len(titles) / max_columns)
    n_columns = ceil(len(titles) / n_rows)
    row_height = height + below + above
    figure_height = n_rows * row_height
    panel_width = (width - left - right - gap * (n_columns - 1)) / n_columns
    figure = Figure(figsize=(width, figure_height))
    panels = []
    for k, title in enumerate(titles):
        row, column = divmod(k, n_columns)
        x, y = left + column * (panel_width + gap), (n_rows - 1 - row) * row_height + below
        axes = figure.add_axes((x / width, y / figure_height, panel_width / width, height / figure_height))
        axes.set_title(title)
        for axis, length in ((axes.xaxis, panel_width), (axes.yaxis, height)):
            max_ticks = np.clip(round(length * 1.9), 4, 8)
            axis.set_major_locator(MaxNLocator(max_ticks, steps=[1, 2, 2.5, 5, 10]))
            axis.set_major_formatter(FuncFormatter(_tick_label))
        panels.append(axes)
    return figure, panels


def labelled_row_panels(
    titles: Sequence[str],
    labels: Sequence[str],
    row_height: float,
    width: float = PAGE_WIDTH,
    *,
    panel_width: float = 4.6,
    below: float = 0.35,
) -> tuple[Figure, list[Axes]]:
    """A ``panel_grid`` whose panels have a row for each label, at y = 0, 1, ... from the top."""
    shown = [shortened(label) for label in labels]
    left = 0.25 + max(map(_text_width, shown))
    height = max(row_height * len(labels), min(1.3, 2.5 * row_height * len(labels)))  # A few get more room.
    figure, panels = panel_grid(
        titles, height, width=min(width, left + panel_width * len(titles)), left=left, gap=0.4, below=below
    )
    for axes in panels:
        if height > TALL_PANEL:
            axes.grid(axis="x", color="#edf0f3")
            axes.set_axisbelow(True)
        axes.set_ylim(len(labels) - 0.5, -0.5)
        axes.spines["left"].set_visible(False)
        axes.set_yticks([])
        across = axes.get_yaxis_transform()  # x runs from 0 to 1 across the panel, and y is the row.
        axes.hlines(range(len(labels)), 0, 1, "#edf0f3", lw=0.8, transform=across, zorder=0)
        in_first_column = axes.get_position().x0 == panels[0].get_position().x0
        if in_first_column:
            for row, label in enumerate(shown):
                axes.text(-0.03, row, label, ha="right", va="center", transform=across)
    return figure, panels


def set_log_scale(axes: Axes, direction: Literal["x", "y"]) -> None:
    axes.set(**{f"{direction}scale": "log"})
    axis = axes.xaxis if direction == "x" else axes.yaxis
    axis.set_major_locator(LogLocator(numticks=5))
    axis.set_minor_locator(NullLocator())
    axis.set_major_formatter(FuncFormatter(_tick_label))


def to_svg(figure: Figure, overlay: str = "") -> Markup:
    """The figure as an SVG element. ``overlay`` is further SVG, in points from the top left, drawn on top."""
    file = StringIO()
    figure.savefig(file, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    svg = "<svg" + file.getvalue().partition("<svg")[2]
    svg = re.sub(r'<g id="[^"]*"', "<g", svg)  # the same ids would recur in every chart of the page
    # Cut coordinates to a tenth of a point, which halves the size of the file.
    svg = re.sub(r'<path d="[^"]*"', lambda path: re.sub(r"(?<=\.\d)\d+|\n", "", path[0]), svg)
    return Markup(svg.replace("</svg>", overlay + "</svg>"))


def colours_in_order(labels: Sequence[str], palette: Sequence[str] = PALETTE) -> dict[str, str]:
    """The palette's colours for the first labels, and pale grey for any further ones."""
    return dict.fromkeys(labels, PALE_GREY) | dict(zip(labels, palette, strict=False))


def colours_by_frequency(labels: pd.Series) -> dict[str, str]:
    """The palette's colours for the most frequent labels, in natural order, and pale grey for others."""
    by_frequency = labels.value_counts().sort_index().sort_values(ascending=False, kind="stable").index
    return colours_in_order(
        [*sorted(by_frequency[: len(PALETTE)], key=natural_key), *by_frequency[len(PALETTE) :]]
    )


def colour_legend(colours: dict[str, str]) -> dict[str, str]:
    """The entries of a legend. All the pale grey labels share one."""
    legend = {label: colour for label, colour in colours.items() if colour != PALE_GREY}
    n_grey = len(colours) - len(legend)
    if n_grey:
        legend[f"{n_grey} more"] = PALE_GREY
    return legend


def _text_width(text: str) -> float:
    width, _, _ = text_to_path.get_text_width_height_descent(text, FontProperties(), ismath=False)
    return width / POINTS_PER_INCH


def _tick_label(value: float, _position: int) -> str:
    for unit, suffix in ((1e9, "G"), (1e6, "M"), (1e3, "k")):
        if abs(value) >= unit:
            return f"{value / unit:g}{suffix}"
    return f"{round(value, 14):zg}"  # A tick at zero may be off by rounding error.
