"""The sections on who was included, and on what limits the study's design."""

from collections.abc import Iterator, Mapping

import pandas as pd

from bids_connharm.core.cohort import SCAN_KEYS
from bids_connharm.core.covariates import is_continuous
from bids_connharm.core.errors import listing
from bids_connharm.core.folds import person_ids
from bids_connharm.core.values import as_categories, as_numbers
from bids_connharm.reports.formatting import as_heading, format_value, subject_link
from bids_connharm.reports.inputs import (
    ResultTables,
    RunRecord,
    boolean_column,
    naturally_sorted,
    run_findings,
    string_column,
)
from bids_connharm.reports.page import (
    BulletList,
    Cell,
    DefinitionList,
    Element,
    Preformatted,
    Section,
    Statement,
    StatementLevel,
    Table,
)

_LEVEL_OF_SEVERITY: dict[str, StatementLevel] = {"critical": "bad", "warning": "caution", "info": "neutral"}
_PIPELINE_HEADINGS = {"sc_pipeline": "SC from", "fc_pipeline": "FC from"}
_SCAN_HEADINGS = {"session_id": "Session", "task": "Task", "run": "Run", "site": "Site"}


def study_section(tables: ResultTables, run: RunRecord) -> Section:
    return Section("study", "Who was included", list(_study(tables, run)), "Study")


def design_section(run: RunRecord) -> Section:
    elements: list[Element] = []
    findings = run_findings(run)
    for finding in findings:
        level = _LEVEL_OF_SEVERITY[finding.level]
        elements.append(Statement(as_heading(finding.level), level, finding.summary, finding.detail))
        if finding.table:
            elements.append(Preformatted("By site", finding.table, collapsed=finding.level != "critical"))
    if not findings and run.get("harmonizers"):
        detail = (
            "It looks for small sites, and for covariates, targets or visits that are confounded with site."
        )
        elements.append(Statement("Design check", "good", "Nothing was found.", detail))
    if run.get("notes"):
        elements.append(BulletList("What was assumed or chosen while fitting", run["notes"]))
    return Section("design", "Design", elements)


def has_report(scans: pd.DataFrame) -> pd.Series:
    """Whether a connectome was sought for each scan, so that its person has a report."""
    return (string_column(scans, "sc_id") + string_column(scans, "fc_id")) != ""


def scan_list(scans: pd.DataFrame, heading: str, remarks: pd.Series, target: str | None) -> pd.DataFrame:
    """A table of scans and their target, with links to the people's reports and a column of ``remarks``."""
    scans = naturally_sorted(scans, *SCAN_KEYS)
    headings = _SCAN_HEADINGS | ({target: as_heading(target)} if target else {})
    labels = {name: scans[column] for column, name in headings.items() if _has_values(scans, column)}
    people = [
        Cell(person, subject_link(person) if is_linked else "")
        for person, is_linked in zip(scans["participant_id"], has_report(scans), strict=True)
    ]
    return pd.DataFrame({"Person": people, **labels, heading: remarks.loc[scans.index]}, index=scans.index)


def _has_values(scans: pd.DataFrame, column: str) -> bool:
    return bool((string_column(scans, column) != "").any())


def _study(tables: ResultTables, run: RunRecord) -> Iterator[Element]:
    scans, covariates, target = tables.rows("scans"), run.get("covariates") or [], run.get("target")
    entries = {
        "Atlas": f"{run['atlas']}, {run['n_regions']} regions" if run.get("atlas") else "",
        "Measures": _by_modality(run.get("measures") or {}),
        **{heading: _pipelines(scans, column) for column, heading in _PIPELINE_HEADINGS.items()},
        "Harmonizers": _by_modality(run.get("harmonizers") or {}),
        "Reference site": run.get("reference_site"),
        "Covariates": ", ".join(covariates),
        "Target": f"{target}, predicted by {run.get('classifier') or 'a saved model'}" if target else "",
    }
    yield DefinitionList({name: value for name, value in entries.items() if value})

    included = boolean_column(scans, "included")
    if included.any():
        variables = [name for name in (*covariates, target) if name and name in scans]
        caption = (
            "Categorical variables are counts of people, and continuous ones are means over scans with "
            "their range. A person counts at each site, and in each category, that any of their scans is in."
        )
        yield Table("", _demographics_by_site(scans[included], variables), caption, ["scans"])
    left_out = scans[~included]
    if len(left_out):
        frame = scan_list(left_out, "Reason", left_out["reason"], target)
        yield Table(f"Scans that failed or were left out ({len(frame):,})", frame, sources=["scans"])
    skipped = tables.rows("skipped")
    if len(skipped):
        frame = skipped[["item", "reason"]].rename(columns=as_heading)
        title = f"Files and table rows that were skipped ({len(frame):,})"
        yield Table(title, frame, sources=["skipped"], collapsed=True)
    if run.get("choices"):
        yield BulletList("How the input was read", run["choices"], collapsed=True)


def _by_modality(names: Mapping[str, str]) -> str:
    return "; ".join(f"{modality.upper()}: {name}" for modality, name in names.items())


def _demographics_by_site(scans: pd.DataFrame, variables: list[str]) -> pd.DataFrame:
    """A row for each site, and one for all. The pipelines are shown if the study has several."""
    continuous = [name for name in variables if is_continuous(scans[name])]
    scans = scans.assign(
        **{name: as_numbers(scans[name]) for name in continuous},
        **{name: as_categories(scans[name]) for name in variables if name not in continuous},
    )
    groups = list(naturally_sorted(scans, "site").groupby("site", sort=False))
    if len(groups) > 1:
        groups.append((Cell("All", bold=True), scans))
    mixed = [column for column in _PIPELINE_HEADINGS if column in scans and scans[column].nunique() > 1]
    rows = []
    for site, at_site in groups:
        row = {"Site": site, "People": person_ids(at_site).nunique(), "Scans": len(at_site)}
        for name in variables:
            summarize = _mean_and_range if name in continuous else _people_per_category
            row[as_heading(name)] = summarize(at_site, name)
        for column in mixed:
            row[_PIPELINE_HEADINGS[column]] = _pipelines(at_site, column)
        rows.append(row)
    return pd.DataFrame(rows)


def _pipelines(scans: pd.DataFrame, column: str) -> str:
    return listing(sorted(set(string_column(scans, column)) - {""}), 3)


def _mean_and_range(scans: pd.DataFrame, column: str) -> str:
    values = scans[column]
    if values.isna().all():
        return "missing"
    missing = f"; {values.isna().sum()} missing" if values.isna().any() else ""
    mean, low, high = map(format_value, values.agg(["mean", "min", "max"]))
    return f"{mean} ({low} to {high}{missing})"


def _people_per_category(scans: pd.DataFrame, column: str) -> str:
    people = person_ids(scans).groupby(scans[column].fillna("missing")).nunique()
    return listing((f"{category}: {number:,}" for category, number in people.items()), 6)
