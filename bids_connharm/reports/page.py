"""The elements that a report is made of, and the page that holds them.

Elements hold plain text, which the templates escape, so that no label from a study becomes markup. Each class
is rendered by the macro of the same name in ``templates/elements.html``. An element's ``sources`` name the
tables in ``group/`` that hold its numbers.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property
from importlib.resources import files
from numbers import Real
from pathlib import PurePath
from typing import Any, Literal

import pandas as pd
from jinja2 import Environment, FunctionLoader, StrictUndefined
from markupsafe import Markup

from bids_connharm.core.options import SIMULATED_STUDY
from bids_connharm.reports.charts.svg import Drawing, with_legend
from bids_connharm.reports.formatting import format_value
from bids_connharm.reports.inputs import RunRecord, setting

StatementLevel = Literal["good", "caution", "bad", "neutral"]
MAX_TABLE_ROWS = 200  # The rest are only in the table's file.


@dataclass(frozen=True)
class Statement:
    """One conclusion of a report, in plain words.

    Attributes
    ----------
    topic : str
        What it is about, such as "SC harmonization" or "Diagnosis".
    level : {"good", "caution", "bad", "neutral"}
        Whether the results can be used as they are.
    headline : str
        The conclusion.
    detail : str
        The numbers behind it, or what to do about it.
    section_id : str
        The HTML id of the report's section that shows the evidence, if there is one.
    """

    topic: str
    level: StatementLevel
    headline: str
    detail: str = ""
    section_id: str = ""


@dataclass(frozen=True)
class Cell:
    """A table cell. ``shade`` runs from 0 to 1, and ``note`` is small print under the value."""

    value: object
    link: str = ""
    bold: bool = False
    shade: float = 0.0
    note: str = ""
    format: str = ""

    @property
    def text(self) -> str:
        if self.format and pd.notna(self.value):
            return format(self.value, self.format)
        return format_value(self.value)


@dataclass(frozen=True)
class Table:
    """A table whose values may be ``Cell`` objects. A ``collapsed`` element opens with a click."""

    title: str
    frame: pd.DataFrame
    caption: str = ""
    sources: Sequence[str] = ()
    collapsed: bool = False

    @cached_property
    def rows(self) -> list[list[Cell]]:
        values = self.frame.head(MAX_TABLE_ROWS).to_numpy(dtype=object)
        return [[cell if isinstance(cell, Cell) else Cell(cell) for cell in row] for row in values]

    @property
    def numeric(self) -> list[bool]:
        """Whether each column holds numbers, which align to the right."""
        return [
            any(isinstance(cell.value, Real) and not pd.isna(cell.value) for cell in column)
            for column in zip(*self.rows, strict=True)
        ]


@dataclass(frozen=True)
class Chart:
    """An SVG figure, with a legend that maps each label to its colour."""

    title: str
    svg: Markup
    caption: str
    sources: Sequence[str] = ()
    legend: Mapping[str, str] = field(default_factory=dict)

    @cached_property
    def figure(self) -> Markup:
        """The SVG with its legend inside it."""
        return with_legend(Drawing.of(self.svg), self.legend).svg


@dataclass(frozen=True)
class Picture:
    """An image, as a data URI."""

    title: str
    image: str
    caption: str
    sources: Sequence[str] = ()


@dataclass(frozen=True)
class BulletList:
    title: str
    items: Sequence[str]
    collapsed: bool = False


@dataclass(frozen=True)
class DefinitionList:
    """Values beside their names."""

    entries: Mapping[str, object]


@dataclass(frozen=True)
class Prose:
    paragraphs: Sequence[str]


@dataclass(frozen=True)
class Preformatted:
    """Text whose spacing matters, such as BibTeX or a plain-text table."""

    title: str
    text: str
    collapsed: bool = True


@dataclass(frozen=True)
class LinkList:
    """A collapsed list of links. ``targets`` maps each label to its address."""

    title: str
    targets: Mapping[str, str]


Element = Statement | Table | Chart | Picture | BulletList | DefinitionList | Prose | Preformatted | LinkList


@dataclass(frozen=True)
class Section:
    """A titled part of a page. The navigation bar shows its ``short_title``, if it has one."""

    id: str
    title: str
    elements: Sequence[Element]
    short_title: str = ""


def score_cell(score: Mapping[str, Any], bold: bool = False) -> Cell:
    """A score's ``value``, above its interval from ``low`` to ``high`` if it has one."""
    interval = f"{score['low']:z.2f} to {score['high']:z.2f}" if score["low"] < score["high"] else ""
    return Cell(score["value"], bold=bold, note=interval, format="z.3f")


def about_section(run: RunRecord) -> Section:
    entries = {"Version": run.get("version"), "Date": run.get("date"), "Command": run.get("command")}
    known = {name: value for name, value in entries.items() if value}
    return Section("about", "About", [DefinitionList(known)])


def render_page(
    title: str,
    subtitle: str,
    statements: Sequence[Statement],
    sections: Sequence[Section],
    run: RunRecord,
    links_to_group: bool = False,
) -> str:
    """One HTML page that needs no other file. It opens with the statements, and omits empty sections."""
    if run.get("study") == SIMULATED_STUDY:
        headline = "These data are simulated: no person, site or finding here is real."
        statements = [Statement("Data", "neutral", headline), *statements]
    shown = [section for section in sections if section.elements]
    template = _environment().get_template("page.html")
    return template.render(
        title=title,
        study=run.get("study"),
        folder="" if links_to_group else PurePath(setting(run, "output_dir") or "").name,
        links_to_group=links_to_group,
        subtitle=subtitle,
        statements=statements,
        sections=shown,
        section_ids={section.id for section in shown},
    )


def _template(name: str) -> str:
    """A template without the spaces that only its reader needs, since every page would repeat them."""
    source = files(__package__).joinpath("templates", name).read_text(encoding="utf-8")
    if name.endswith(".css"):
        return re.sub(r"(?<=[{};:,])\s+|\s+(?=[{}])", "", source)
    return re.sub(r"(?m)^ +", "", source)


@cache
def _environment() -> Environment:
    environment = Environment(
        loader=FunctionLoader(_template),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        auto_reload=False,
    )
    environment.filters["format_value"] = format_value
    environment.filters["class_name"] = lambda element: type(element).__name__
    return environment
