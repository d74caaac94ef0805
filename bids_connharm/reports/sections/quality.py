"""The section on scan quality: QC measures by site, flagged scans, and the coverage of regions."""

from collections.abc import Iterator

import pandas as pd

from bids_connharm.core.covariates import is_continuous
from bids_connharm.core.edges import MODALITIES
from bids_connharm.core.errors import listing
from bids_connharm.core.values import as_categories
from bids_connharm.core.visits import natural_key
from bids_connharm.reports.charts.canvas import BLUE, VERMILION
from bids_connharm.reports.charts.rows import MAX_POINTS, strip_plot
from bids_connharm.reports.formatting import subject_link
from bids_connharm.reports.inputs import ResultTables, boolean_column, string_column
from bids_connharm.reports.page import Cell, Chart, Element, LinkList, Section, Table
from bids_connharm.reports.sections.study import has_report, scan_list

# The columns of scans.tsv that get a strip plot. Every scan that has the modality has the first.
_PLOTTED_COLUMNS = {
    "sc": {
        "sc_total": "Total weight",
        "sc_density": "Density",
        "sc_disconnected_regions": "Disconnected regions",
        "dwi_mean_fd": "Motion (mean FD, mm)",
        "sc_likeness": "Similarity to the site mean",
    },
    "fc": {
        "fc_mean": "Mean correlation",
        "fc_sd": "SD of correlations",
        "mean_fd": "Motion (mean FD, mm)",
        "fc_likeness": "Similarity to the site mean",
    },
}
_SIGNS_OF_FAILURE = {
    "sc": "A failed scan usually lies far to the left of its site's median in weight, density or similarity.",
    "fc": "A failed scan usually has a low similarity, or a high mean correlation together with much motion.",
}


def quality_section(tables: ResultTables, target: str | None) -> Section:
    return Section("quality", "Scan quality", list(_quality(tables, target)), "Quality")


def _quality(tables: ResultTables, target: str | None) -> Iterator[Element]:
    scans = tables.rows("scans")
    if scans.empty:
        return
    for modality in MODALITIES:
        yield from _measures_by_site(scans, modality)
    flagged = scans[boolean_column(scans, "flagged")]
    if len(flagged):
        frame = scan_list(flagged, "Why", string_column(flagged, "flags"), target)
        caption = "Leave out some of them with --exclude, or all with --exclude-flagged."
        if target:
            caption += f" If flags follow {target}, leaving them out changes who is compared."
            caption += _flags_by_class(scans, target)
        yield Table(f"Flagged scans ({len(frame):,})", frame, caption, ["scans"], collapsed=len(frame) > 25)
    yield from _coverage(tables.rows("coverage"))
    people = sorted(scans["participant_id"][has_report(scans)].unique(), key=natural_key)
    links = {person: subject_link(person) for person in people}
    yield LinkList(f"Every person's report ({len(links):,})", links)


def _flags_by_class(scans: pd.DataFrame, target: str) -> str:
    if target not in scans or is_continuous(scans[target]):
        return ""
    by_class = boolean_column(scans, "flagged").groupby(as_categories(scans[target]))
    counts = [f"{flags.sum():,} of {len(flags):,} ({name})" for name, flags in by_class]
    return f" Flagged scans: {listing(counts)}." if counts else ""


def _measures_by_site(scans: pd.DataFrame, modality: str) -> Iterator[Chart]:
    first_column = next(iter(_PLOTTED_COLUMNS[modality]))
    if first_column not in scans:
        return
    scans = scans.dropna(subset=["site", first_column])
    titles = {
        column: title
        for column, title in _PLOTTED_COLUMNS[modality].items()
        if column in scans and scans[column].nunique() > 1
    }
    if not titles:
        return
    caption = "Each point is a scan as assembled, and opens its person's report; bars are medians. "
    caption += _SIGNS_OF_FAILURE[modality]
    if len(scans) > MAX_POINTS:
        caption += (
            f" Of {len(scans):,} scans, {MAX_POINTS:,} are drawn: each site's extremes, then the flagged, "
            "then a sample."
        )
    flagged = string_column(scans, f"{modality}_flags") != ""
    legend = {"not flagged": BLUE, "flagged (larger)": VERMILION} if flagged.any() else {}
    yield Chart(f"{modality.upper()} by site", strip_plot(scans, titles, flagged), caption, ["scans"], legend)


def _coverage(coverage: pd.DataFrame) -> Iterator[Table]:
    if coverage.empty:
        return
    incomplete = coverage[coverage["coverage"] < 1].sort_values("coverage", kind="stable")
    rows = []
    for (modality, region), sites in incomplete.groupby(["modality", "region"], sort=False):
        lowest = sites["coverage"].min()
        counts = [
            f"{row.site}: {round(row.coverage * row.n_scans)} of {row.n_scans}" for row in sites.itertuples()
        ]
        rows.append(
            {
                "Region": region,
                "Modality": modality.upper(),
                "Lowest coverage": Cell(lowest, format=".1%", shade=1 - lowest),
                "Scans that have it, at sites where some do not": listing(counts, 5),
            }
        )
    if not rows:
        return
    caption = (
        "A region counts as covered unless it is missing or, in SC, has no connection. One that a site often "
        "lacks is poorly known there, and its absence can itself identify the site."
    )
    title = f"Regions that some scans lack ({len(rows)})"
    yield Table(title, pd.DataFrame(rows), caption, ["coverage"], collapsed=len(rows) > 6)
