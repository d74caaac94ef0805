"""A glass brain that shows a value at the centre of each region."""

from collections import defaultdict
from collections.abc import Iterator
from functools import cache

import numpy as np
import pandas as pd
from markupsafe import Markup
from matplotlib.axes import Axes
from matplotlib.colors import LinearSegmentedColormap
from matplotlib.figure import Figure
from matplotlib.patches import PathPatch
from matplotlib.path import Path
from matplotlib.typing import ColorType

from bids_connharm.reports.charts.canvas import GREY, INK, PAGE_WIDTH, to_svg
from bids_connharm.reports.charts.heatmaps import SEQUENTIAL

# Each view's horizontal and vertical coordinate, and nilearn's name for its direction.
_PROJECTIONS = {
    "From the side": ((1, 2), "x"),
    "From behind (left is left)": ((0, 2), "y"),
    "From above (left is left)": ((0, 1), "z"),
}
_MNI_BOX = np.array([[-80, -115, -75], [80, 85, 90]])  # the corners of a box around the brain, in mm


def fits_template(centres: np.ndarray) -> bool:
    """Whether the centres look like MNI coordinates, and not like voxel indices."""
    inside = ((centres >= _MNI_BOX[0]) & (centres <= _MNI_BOX[1])).all()
    in_both_hemispheres = centres[:, 0].min() < 0 < centres[:, 0].max()
    mostly_behind_origin = centres[:, 1].mean() < 0
    return bool(inside and in_both_hemispheres and mostly_behind_origin)


def brain_views(
    figure: Figure, centres: np.ndarray, width: float, bottom: float
) -> Iterator[tuple[Axes, tuple[int, int]]]:
    """Axes for three projections of ``centres``, in the MNI outline if they fit it, with each one's plane."""
    outlined = fits_template(centres)
    for k, (view, (plane, direction)) in enumerate(_PROJECTIONS.items()):
        axes = figure.add_axes((width * k, bottom, width - 0.01, 0.9 - bottom), aspect="equal")
        axes.set_axis_off()
        if outlined:
            for (colour, line_width), path in _outline(direction).items():
                axes.add_artist(PathPatch(path, fill=False, ec=colour, lw=line_width, clip_on=False))
            axes.set(xlim=_MNI_BOX[:, plane[0]], ylim=_MNI_BOX[:, plane[1]])
        title = view if outlined else "\N{EN DASH}".join("xyz"[i] for i in plane)
        figure.text(width * (k + 0.5) - 0.005, 0.94, title, ha="center", color=INK)
        yield axes, plane


@cache
def _outline(direction: str) -> dict[tuple[ColorType, float], Path]:
    """nilearn's outline in mm, as a path for each colour and line width. Its many curves draw slowly."""
    from nilearn.plotting.glass_brain import plot_brain_schematics  # slow to import

    axes, curves = Figure().add_subplot(), defaultdict(list)
    plot_brain_schematics(axes, direction, alpha=0.25)
    for patch in axes.patches:
        curve = patch.get_path().transformed(patch.get_transform() - axes.transData)
        curves[patch.get_edgecolor(), patch.get_linewidth()].append(curve)
    return {style: Path.make_compound_path(*parts) for style, parts in curves.items()}


def glass_brain_plot(regions: pd.DataFrame, shown: pd.Series, label: str) -> Markup:
    """A value at the centre of each region, from a table with the columns x, y and z."""
    centres, values = regions[["x", "y", "z"]].to_numpy(float), shown.to_numpy(float)
    figure, order = Figure(figsize=(PAGE_WIDTH, 3.1)), np.argsort(values)
    scaled = (values[order] - values.min()) / (np.ptp(values) or 1)
    sizes = (12 + 130 * scaled**2) * min(1, (100 / len(values)) ** 0.5)
    colour_map = LinearSegmentedColormap.from_list("", SEQUENTIAL)
    for axes, plane in brain_views(figure, centres, width=0.3, bottom=0.02):
        x, y = centres[order][:, plane].T
        points = axes.scatter(x, y, sizes, values[order], cmap=colour_map, ec=GREY, lw=0.4, zorder=3)
    bar = figure.colorbar(points, figure.add_axes((0.905, 0.2, 0.012, 0.55)), label=label)
    bar.outline.set_visible(False)
    return to_svg(figure)
