"""Figures of a test's findings, each with its legend inside it.

``regions`` is ``regions.tsv``. ``edges`` has the positions in it of each edge's regions, ``first`` and
``second``, and the ``kind`` by which ``colours`` colours the edge.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from markupsafe import Markup
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.colors import LinearSegmentedColormap, to_hex
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch, PathPatch
from matplotlib.path import Path

from bids_connharm.reports.charts.brain import brain_views
from bids_connharm.reports.charts.canvas import (
    BLUE,
    GREY,
    INK,
    PAGE_WIDTH,
    PALE_GREY,
    PALETTE,
    colours_in_order,
    labelled_row_panels,
    to_svg,
)
from bids_connharm.reports.charts.heatmaps import DIVERGING, downsampled
from bids_connharm.reports.formatting import shortened
from bids_connharm.reports.inputs import boolean_column, string_column

MAX_REGION_LABELS = 120  # With more regions, only those with the most findings are named.
N_HUBS_NAMED = 25
OTHER_NETWORK = "Other"


def region_groups(regions: pd.DataFrame) -> pd.Series:
    """Each region's network or, if the atlas has none, its hemisphere."""
    groups = string_column(regions, "network" if "network" in regions else "hemisphere")
    return groups.replace("", OTHER_NETWORK if (groups != "").any() else "All regions")


def _group_colours(groups: pd.Series) -> dict[str, str]:
    names = [name for name in groups.unique() if name != OTHER_NETWORK]
    palette = PALETTE if len(names) <= len(PALETTE) else list(map(to_hex, colormaps["tab20"](range(20))))
    return colours_in_order(names, palette) | dict.fromkeys(groups[groups == OTHER_NETWORK], PALE_GREY)


def _degrees(edges: pd.DataFrame, n_regions: int) -> np.ndarray:
    return np.bincount(edges[["first", "second"]].to_numpy().ravel(), minlength=n_regions)


def _add_legend(figure: Figure, lines: Mapping[str, str], patches: Mapping[str, str], **place: Any) -> None:
    handles = [Line2D([], [], color=colour) for colour in lines.values()]
    labels = [*lines, *map(shortened, patches)]
    legend = figure.legend(
        [*handles, *(Patch(color=colour) for colour in patches.values())],
        ["x" * len(label) for label in labels],  # matplotlib would drop a label that starts with _.
        frameon=False,
        **place,
    )
    for text, label in zip(legend.get_texts(), labels, strict=True):
        text.set_text(label)


def connectogram(
    regions: pd.DataFrame, edges: pd.DataFrame, colours: Mapping[str, str], title: str
) -> Markup:
    """Regions on a circle by network, with the left hemisphere on the left."""
    groups, is_left = region_groups(regions), (string_column(regions, "hemisphere") == "L").to_numpy()
    codes = pd.factorize(groups)[0]
    order = np.lexsort([np.where(is_left, -1, 1) * (codes * len(regions) + np.arange(len(regions))), is_left])
    angles = np.pi / 2 - 2 * np.pi * (np.argsort(order) + 0.5) / len(regions)
    points = np.column_stack([np.cos(angles), np.sin(angles)])

    names = [shortened(str(name)) for name in regions["name"]]
    size = 6.5 if len(regions) > 60 else 8
    reach = 1.15 + 0.0037 * size * max(map(len, names))  # of the labels, in radii
    height = min(7.6, 4.6 * reach)
    figure = Figure(figsize=(PAGE_WIDTH, height))
    axes = figure.add_axes((0, 0, height / PAGE_WIDTH, 1), xlim=(-reach, reach), ylim=(-reach, reach))
    axes.set_axis_off()
    alpha = float(np.clip(60 / len(edges), 0.35, 0.9))
    for kind, first, second in edges[["kind", "first", "second"]][::-1].itertuples(index=False):
        ends = points[[first, second]]
        arc = Path([ends[0], 0.3 * ends.mean(0), ends[1]], [Path.MOVETO, Path.CURVE3, Path.CURVE3])
        axes.add_artist(PathPatch(arc, fill=False, color=colours[kind], lw=0.9, alpha=alpha))
    group_colours, degrees = _group_colours(groups), _degrees(edges, len(regions))
    axes.scatter(
        1.02 * points[:, 0],
        1.02 * points[:, 1],
        min(70, (620 / len(regions)) ** 2),
        groups.map(group_colours),
        lw=0,
        zorder=3,
    )
    named = np.arange(len(regions))
    if len(regions) > MAX_REGION_LABELS:
        named = _spaced_hubs(degrees, angles)
    for region in named:
        x, y = 1.07 * points[region]
        axes.text(
            x,
            y,
            names[region],
            size=size,
            color=INK if degrees[region] else GREY,
            rotation=np.degrees(angles[region]) + (180 if x < 0 else 0),
            rotation_mode="anchor",
            ha="right" if x < 0 else "left",
            va="center",
        )
    _add_legend(figure, colours, group_colours, title=title, alignment="left", loc="center right")
    return to_svg(figure)


def _spaced_hubs(degrees: np.ndarray, angles: np.ndarray) -> np.ndarray:
    """The regions with the most edges, without those whose labels would overlap."""
    hubs: list[int] = []
    for region in np.argsort(-degrees, kind="stable")[: np.count_nonzero(degrees)]:
        if (np.abs(angles[hubs] - angles[region]) > 2 * np.pi / MAX_REGION_LABELS).all():
            hubs.append(region)
    return np.array(hubs[:N_HUBS_NAMED])


def glass_brain_edges(
    regions: pd.DataFrame, edges: pd.DataFrame, colours: Mapping[str, str], title: str
) -> Markup:
    """Edges between the regions' centres. A region's size shows how many it has."""
    centres, degrees = regions[["x", "y", "z"]].to_numpy(float), _degrees(edges, len(regions))
    figure, ends = Figure(figsize=(PAGE_WIDTH, 3.7)), edges[["first", "second"]].to_numpy()[::-1]
    alpha = float(np.clip(40 / len(edges), 0.3, 0.9))
    for axes, plane in brain_views(figure, centres[np.isfinite(centres).all(1)], width=1 / 3, bottom=0.13):
        lines = LineCollection(
            list(centres[:, plane][ends]), colors=edges["kind"].map(colours)[::-1], lw=0.8, alpha=alpha
        )
        axes.add_collection(lines)
        sizes = 2 + 60 * degrees / degrees.max()
        axes.scatter(
            centres[:, plane[0]],
            centres[:, plane[1]],
            sizes,
            np.where(degrees, INK, PALE_GREY),
            ec="white",
            lw=0.4,
            zorder=3,
        )
    _add_legend(
        figure, colours, {}, title=f"{title}. A larger region has more of them.", loc="lower center", ncols=2
    )
    return to_svg(figure)


def effect_matrices(
    regions: pd.DataFrame,
    effects: np.ndarray,
    found: np.ndarray,
    blocks: pd.DataFrame,
    label: str,
    min_limit: float,
) -> Markup:
    """Each edge's effect in the order of the networks and, beside it, that of each of the ``blocks``."""
    codes, names = pd.factorize(region_groups(regions))
    order = np.argsort(codes, kind="stable")
    shown = np.where(
        np.tri(len(order), dtype=bool) & ~found[np.ix_(order, order)], 0, effects[np.ix_(order, order)]
    )
    largest_block = blocks["standardized"].abs().max() if len(blocks) else 0
    limit = np.nanmax([np.nanquantile(np.abs(effects), 0.995), largest_block, min_limit])
    colour_map = LinearSegmentedColormap.from_list("", DIVERGING).with_extremes(bad=GREY)
    scale = {"cmap": colour_map, "vmin": -limit, "vmax": limit, "interpolation": "none"}

    figure = Figure(figsize=(PAGE_WIDTH, 4.7))
    axes = figure.add_axes((0.1, 0.2, 0.34, 0.72), title="Edges: all above the diagonal, findings below")
    bounds = np.r_[0, np.bincount(codes).cumsum()]
    image = axes.imshow(downsampled(shown), extent=(0, len(order), len(order), 0), **scale)
    axes.hlines(bounds, 0, len(order), GREY, lw=0.5)
    axes.vlines(bounds, 0, len(order), GREY, lw=0.5)
    _name_both_axes(axes, (bounds[:-1] + bounds[1:]) / 2, names)
    if len(blocks):
        axes = figure.add_axes((0.56, 0.2, 0.34, 0.72), title="Mean of each block (* a finding)")
        names = names[names.isin(blocks[["network_1", "network_2"]].to_numpy().ravel())]
        first, second = (names.get_indexer(blocks[column]) for column in ("network_1", "network_2"))
        means, passes = np.full((len(names), len(names)), np.nan), blocks["found"].to_numpy()
        means[first, second] = means[second, first] = blocks["standardized"]
        axes.imshow(means, **scale)
        x, y = np.r_[first[passes], second[passes]], np.r_[second[passes], first[passes]]
        axes.scatter(x, y, 50, "white", marker="*", ec=INK, lw=0.5)
        _name_both_axes(axes, np.arange(len(names)), names)
    bar = figure.add_axes((0.92 if len(blocks) else 0.47, 0.3, 0.012, 0.52))
    figure.colorbar(image, bar, label=label).outline.set_visible(False)
    return to_svg(figure)


def _name_both_axes(axes: Axes, positions: np.ndarray, names: pd.Index) -> None:
    labels = list(map(shortened, names))
    axes.set_xticks(positions, labels, rotation=90, size=8)
    axes.set_yticks(positions, labels, size=8)
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)


def site_forest(sites: pd.DataFrame, title: str, unit: str) -> Markup:
    """Each site's effect with its interval, and their weighted mean."""
    labels = [f"{site} (n = {count})" for site, count in zip(sites["site"], sites["n_people"], strict=True)]
    figure, (axes,) = labelled_row_panels([title], labels, 0.24, panel_width=6.5, below=0.95)
    rows, informs = np.arange(len(sites)), boolean_column(sites, "informs").to_numpy()
    known = sites[informs]
    axes.hlines(rows[informs], known["low"], known["high"], BLUE)
    sizes = 12 + 80 * known["weight"] / known["weight"].max()
    axes.scatter(known["effect"], rows[informs], sizes, BLUE, marker="s", zorder=3)
    axes.axvline(0, color=INK, lw=0.8, ls="--")
    axes.axvline((known["effect"] * known["weight"]).sum(), color=PALETTE[1], lw=1.2)
    for row in rows[~informs]:
        axes.text(
            0.01, row, "cannot inform this", color=GREY, va="center", transform=axes.get_yaxis_transform()
        )
    axes.set_xlabel(unit)
    lines = {"A site's 95% interval; its square shows its weight": BLUE, "Weighted mean": PALETTE[1]}
    _add_legend(figure, lines, {}, loc="lower center", ncols=2)
    return to_svg(figure)
