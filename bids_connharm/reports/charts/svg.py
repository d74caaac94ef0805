"""Joining SVG figures, and adding their legends, without matplotlib. Lengths are in points."""

import re
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple

from markupsafe import Markup

# The palette of Okabe and Ito, which colour-blind readers can tell apart, with a darker yellow.
PALETTE = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#1d2730", "#d4c400")
FONT_SIZE, LINE_HEIGHT = 9, 14
CHARACTER_WIDTH = 0.66 * FONT_SIZE  # The reader's font is not known, and few are wider.
_ROOT = Markup(
    '<svg xmlns="http://www.w3.org/2000/svg" xmlns:xlink="http://www.w3.org/1999/xlink" width="{0:g}pt" '
    'height="{1:g}pt" viewBox="0 0 {0:g} {1:g}">{2}</svg>'
)
_PARTS = re.compile(r'<svg [^>]*viewBox="0 0 ([\d.]+) ([\d.]+)"[^>]*>(.*)</svg>', re.DOTALL)


class Drawing(NamedTuple):
    """The content of an SVG element, and its size."""

    content: Markup
    width: float
    height: float

    @classmethod
    def of(cls, svg: Markup) -> "Drawing":
        [(width, height, content)] = _PARTS.findall(svg)
        return cls(Markup(content), float(width), float(height))

    @property
    def svg(self) -> Markup:
        return _ROOT.format(self.width, self.height, self.content)

    def at(self, x: float, y: float) -> Markup:
        if not x and not y:
            return self.content
        return Markup('<g transform="translate({:g} {:g})">{}</g>').format(x, y, self.content)


def text(label: str, x: float, y: float, anchor: str = "") -> Markup:
    """A label, to be drawn within ``lettered``."""
    anchoring = Markup(' text-anchor="{}"').format(anchor) if anchor else ""
    return Markup('<text x="{:g}" y="{:g}"{}>{}</text>').format(x, y, anchoring, label)


def lettered(drawing: Drawing, name: str) -> Drawing:
    """The drawing in a group of the class ``name``, which sets the font of its labels."""
    group = Markup('<g class="{}" font-size="{}" font-family="sans-serif" fill="{}">{}</g>')
    return drawing._replace(content=group.format(name, FONT_SIZE, PALETTE[6], drawing.content))


def in_rows(drawings: Sequence[Drawing], max_width: float, gap: float = 0) -> Drawing:
    """Drawings from left to right, in as many rows as they need."""
    placed, x, y, width, height = [], 0.0, 0.0, 0.0, 0.0
    for drawing in drawings:
        if x and x + drawing.width > max_width + 0.5:
            x, y = 0, height
        placed.append(drawing.at(x, y))
        width, height = max(width, x + drawing.width), max(height, y + drawing.height)
        x += drawing.width + gap
    return Drawing(Markup().join(placed), width, height)


def with_legend(drawing: Drawing, colours: Mapping[str, str]) -> Drawing:
    """The drawing under a dot and a label for each colour."""
    if not colours:
        return drawing
    return in_rows([_legend(tuple(colours.items()), drawing.width), drawing], 0)


@lru_cache(maxsize=8)  # Every person's page has the same one.
def _legend(colours: tuple[tuple[str, str], ...], width: float) -> Drawing:
    dot = Markup('<circle cx="5" cy="7" r="4" fill="{}"/>')
    entries = [
        Drawing(dot.format(colour) + text(label, 13, 10), 13 + text_width(label), LINE_HEIGHT)
        for label, colour in colours
    ]
    return lettered(in_rows(entries, width, gap=10), "legend")


def text_width(label: str) -> float:
    """An estimate, in which capitals count for more."""
    return CHARACTER_WIDTH * (len(label) + 0.15 * sum(map(str.isupper, label)))


def as_file(svg: Markup, title: str, description: str) -> Markup:
    """A figure on white, with the title and description that viewers and editors show as its properties."""
    drawing = Drawing.of(svg)
    head = Markup('<title>{}</title><desc>{}</desc><rect width="100%" height="100%" fill="#fff"/>')
    return drawing._replace(content=head.format(title, description) + drawing.content).svg
