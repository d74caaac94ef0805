"""The group report, which is built from the tables in ``group/`` and from ``run.json`` alone."""

import re
from collections.abc import Iterator, Mapping, Sequence

import pandas as pd

from bids_connharm.core.edges import MODALITIES
from bids_connharm.core.folds import person_ids
from bids_connharm.reports.charts.canvas import chart_style, colours_by_frequency
from bids_connharm.reports.charts.svg import as_file
from bids_connharm.reports.formatting import format_count
from bids_connharm.reports.inputs import ResultTables, RunRecord, boolean_column, string_column
from bids_connharm.reports.methods import methods_section
from bids_connharm.reports.page import Chart, Section, about_section, render_page
from bids_connharm.reports.sections.connectivity import connectivity_section
from bids_connharm.reports.sections.diagnosis import diagnosis_section
from bids_connharm.reports.sections.explanation import explanation_section
from bids_connharm.reports.sections.findings import findings_section, reliability_section
from bids_connharm.reports.sections.overview import overview_section
from bids_connharm.reports.sections.quality import quality_section
from bids_connharm.reports.sections.study import design_section, study_section
from bids_connharm.reports.verdict import verdict

MAX_TITLE_IN_NAME = 50  # characters


def group_report(tables: Mapping[str, pd.DataFrame], run: RunRecord) -> str:
    """Build the group report from a run's outputs.

    Parameters
    ----------
    tables : mapping of str to pandas.DataFrame
        The files ``group/*.tsv`` by stem, such as ``"scans"``. Read ``n/a`` as missing, and labels such as
        sites and participants as text. If a step's tables are absent, its figures are left out. The large
        tables with a row for each scan and region are not needed.
    run : mapping
        The contents of ``group/run.json``.

    Returns
    -------
    str
        The text of ``group.html``: one page, with its styles and figures embedded.

    See Also
    --------
    bids_connharm.reports.verdict.verdict : The statements that open the report.
    """
    return group_report_and_figures(tables, run)[0]


def group_report_and_figures(
    tables: Mapping[str, pd.DataFrame], run: RunRecord
) -> tuple[str, dict[str, str]]:
    """The report, and the SVG of each of its figures by the name of its file."""
    results = ResultTables(tables)
    scans = results.rows("scans")
    included = scans[boolean_column(scans, "included")]
    site_colours = colours_by_frequency(string_column(included, "site"))
    statements = verdict(tables, run)
    on_model = next((statement for statement in statements if statement.section_id == "diagnosis"), None)
    with chart_style():
        sections = [
            overview_section(results, run),
            study_section(results, run),
            design_section(run),
            quality_section(results, run.get("target")),
            *(connectivity_section(results, modality, site_colours) for modality in MODALITIES),
            reliability_section(results),
            findings_section(results),
            diagnosis_section(results, run, site_colours, on_model),
            explanation_section(results, on_model),
            methods_section(run),
            about_section(run),
        ]
    title = f"Group report: {run['target']}" if run.get("target") else "Group report"
    return render_page(title, _subtitle(included), statements, sections, run), dict(_figures(sections))


def _subtitle(included: pd.DataFrame) -> str:
    if included.empty:
        return "no results"
    people = format_count(person_ids(included).nunique(), "person", "people")
    sites = format_count(included["site"].nunique(), "site")
    return f"{format_count(len(included), 'scan')} of {people} from {sites}"


def _figures(sections: Sequence[Section]) -> Iterator[tuple[str, str]]:
    for section in sections:
        charts = [element for element in section.elements if isinstance(element, Chart)]
        for number, chart in enumerate(charts, 1):
            words = re.findall("[a-z0-9]+", chart.title.lower()[:MAX_TITLE_IN_NAME])
            title = ": ".join(filter(None, [section.title, chart.title]))
            yield (
                "-".join([section.id, str(number), *words]) + ".svg",
                as_file(chart.figure, title, chart.caption),
            )
