"""Heatmaps side by side as one SVG figure, with their colour bars and their regions' groups."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache

import numpy as np
import pandas as pd
import xxhash
from markupsafe import Markup
from PIL import Image, ImageColor

from bids_connharm.core.atlas import grouped_order
from bids_connharm.reports.charts.heatmaps import FULL, ColourScale, Detail, data_uri, heatmap
from bids_connharm.reports.charts.svg import (
    CHARACTER_WIDTH,
    LINE_HEIGHT,
    PALETTE,
    Drawing,
    in_rows,
    lettered,
    text,
    with_legend,
)
from bids_connharm.reports.formatting import format_value, shortened

WIDTH, GAP, STRIP_HEIGHT, BAR_HEIGHT = 740, 12, 4, 5  # in points
HEMISPHERE_COLOURS = {"L": ("left", "#586572"), "R": ("right", "#c9cfd5")}
NETWORK_COLOURS = (  # enough for seventeen networks and the subcortex
    *PALETTE,
    *("#8e44ad", "#a0522d", "#9be3c8", "#f5c6e0", "#ffd9a0"),
    *("#2f6b1f", "#b5b8ff", "#b2182b", "#7fffff", "#c8e66b"),
)
_IMAGE = Markup('<image y="{:g}" width="{:g}" height="{:g}" preserveAspectRatio="none" href="{}"/>')
_MIRRORED_IMAGE = Markup(
    '<g transform="translate(0 {y:g})"><image id="{id}" width="{side:g}" height="{side:g}" href="{image}"/>'
    '<use href="#{id}" transform="matrix(0 1 1 0 0 0)"/></g>'
)


@dataclass(frozen=True)
class MatrixPanel:
    """A symmetric matrix and its colours."""

    label: str
    matrix: np.ndarray
    scale: ColourScale
    has_colour_bar: bool = True


@dataclass(frozen=True)
class MatrixAxis:
    """The order in which a matrix's regions are drawn, and a strip of colours for each grouping of them."""

    order: np.ndarray | None = None
    order_name: str = "in atlas order"
    strips: Sequence[str] = ()
    legend: dict[str, str] = field(default_factory=dict)


def region_axis(
    hemispheres: Sequence[str | None], networks: Sequence[str | None], sort: bool = True
) -> MatrixAxis:
    """An axis for those of the regions' hemispheres and networks that are known."""
    names = dict.fromkeys(network for network in networks if network)
    network_colours = {name: (name, colour) for name, colour in zip(names, NETWORK_COLOURS, strict=False)}
    groupings = {"hemisphere": (hemispheres, HEMISPHERE_COLOURS), "network": (networks, network_colours)}
    codes, strips, legend = {}, [], dict[str, str]()
    for grouping, (groups, key) in groupings.items():
        positions = pd.Index(list(key)).get_indexer(list(map(str, groups)))
        if (positions >= 0).any():
            codes[grouping] = np.where(positions < 0, len(key), positions)  # Unknown groups go last.
            strips.append(([*(colour for _, colour in key.values()), "white"], codes[grouping]))
            legend |= dict(entry for k, entry in enumerate(key.values()) if k in positions)
    if not (sort and codes):
        return MatrixAxis(strips=[_strip(*strip) for strip in strips], legend=legend)
    order = grouped_order(hemispheres, networks)
    images = [_strip(colours, groups[order]) for colours, groups in strips]
    return MatrixAxis(order, f"sorted by {' and '.join(codes)}", images, legend)


def _strip(colours: Sequence[str], groups: np.ndarray) -> str:
    pixels = np.array([ImageColor.getrgb(colour) for colour in colours], np.uint8)[groups]
    return data_uri(Image.fromarray(pixels[None]))


def matrix_grid(
    panels: Sequence[MatrixPanel], columns: int, axis: MatrixAxis, detail: Detail = FULL
) -> Markup:
    """A matrix of which only the upper half is stored is drawn twice, once mirrored."""
    side = (WIDTH - GAP * (columns - 1)) // columns
    grid = lettered(in_rows([_panel(panel, side, axis, detail) for panel in panels], WIDTH, GAP), "matrices")
    content = Markup('<g style="image-rendering:pixelated">{}</g>').format(grid.content)
    return with_legend(Drawing(content, WIDTH, grid.height), axis.legend).svg


def _panel(panel: MatrixPanel, side: float, axis: MatrixAxis, detail: Detail) -> Drawing:
    label = shortened(panel.label, int(side / CHARACTER_WIDTH))
    parts = [text(label, 0, LINE_HEIGHT)]
    if label != panel.label:
        parts = [Markup("<g><title>{}</title>{}</g>").format(panel.label, *parts)]
    y: float = LINE_HEIGHT + 4
    for strip in axis.strips:
        parts.append(_IMAGE.format(y, side, STRIP_HEIGHT, strip))
        y += STRIP_HEIGHT + 1
    matrix = panel.matrix if axis.order is None else panel.matrix[axis.order].take(axis.order, axis=1)
    image = heatmap(matrix, panel.scale, detail)
    if detail.upper_half:
        name = "m" + xxhash.xxh32_hexdigest(image.encode())
        parts.append(_MIRRORED_IMAGE.format(y=y, id=name, side=side, image=image))
    else:
        parts.append(_IMAGE.format(y, side, side, image))
    parts.append(
        Markup('<rect y="{0:g}" width="{1:g}" height="{1:g}" fill="none" stroke="#dfe4e9"/>').format(y, side)
    )
    y += side + 4
    if panel.has_colour_bar:
        scale, baseline = panel.scale, y + BAR_HEIGHT + 10
        parts += [
            _IMAGE.format(y, side, BAR_HEIGHT, _colour_bar(scale.colours, detail.n_shades)),
            text(format_value(scale.low), 0, baseline),
            text(scale.label, side / 2, baseline, "middle"),
            text(format_value(scale.high), side, baseline, "end"),
        ]
        y = baseline + 4
    return Drawing(Markup().join(parts), side, y)


@cache
def _colour_bar(colours: tuple[str, ...], n_shades: int) -> str:
    return heatmap(
        np.linspace(0, 1, n_shades)[None], ColourScale(colours, 0, 1, ""), Detail(n_shades, n_shades)
    )
