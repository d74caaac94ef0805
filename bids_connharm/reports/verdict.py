"""The statements that open the group report, computed from its tables. docs/reports.md gives the rules."""

from collections.abc import Iterator, Mapping

import pandas as pd

from bids_connharm.core.errors import listing
from bids_connharm.core.visits import natural_key
from bids_connharm.evaluation.harmonization.scores import method_label
from bids_connharm.harmonization import DEFAULTS
from bids_connharm.io.exclusions import EXCLUDED
from bids_connharm.reports.findings import term_tests
from bids_connharm.reports.formatting import format_count
from bids_connharm.reports.inputs import ResultTables, RunRecord, boolean_column, run_findings, string_column
from bids_connharm.reports.page import Statement, StatementLevel
from bids_connharm.reports.prediction_verdict import prediction_statement

MAX_WARNINGS_QUOTED = 3  # The section on the design has them all.
MAX_PEOPLE_NAMED = 5
# The level and headline for each outcome in harmonization_verdict.tsv.
_OUTCOMES: dict[str, tuple[StatementLevel, str]] = {
    "helped": ("good", "Harmonization helped."),
    "partly": ("caution", "Harmonization helped only in part."),
    "harmed": ("bad", "Harmonization failed: it did harm."),
    "not_needed": ("neutral", "No site effect was found."),
    "unknown": ("caution", "Harmonization was not shown to help."),
}


def verdict(tables: Mapping[str, pd.DataFrame], run: RunRecord) -> list[Statement]:
    """State in plain words what a reader must know before using a run's results.

    Parameters
    ----------
    tables : mapping of str to pandas.DataFrame
        The files ``group/*.tsv`` by stem, such as ``"scans"``. Any may be absent, and a step that left no
        table is never called a success.
    run : mapping
        The contents of ``group/run.json``.

    Returns
    -------
    list of Statement
        Each has a ``topic``, a ``level`` (``"good"``, ``"caution"``, ``"bad"`` or ``"neutral"``), a
        short ``headline`` and its ``detail``. They cover, in this order: a run that did not finish,
        critical faults of the design, harmonization, a protected target, the tests on the edges, prediction,
        scans that failed or were flagged, people filed twice, and warnings about the study.

    See Also
    --------
    bids_connharm.reports.group.group_report : The report that these statements open.
    """
    results = ResultTables(tables)
    unfinished = list(_unfinished_run(run))
    if unfinished and results.rows("scans").empty:  # Nothing is known of the steps that it did take.
        return [*unfinished, *_critical_findings(run), *_warnings(run)]
    return [
        *unfinished,
        *_critical_findings(run),
        *_harmonization(results, run),
        *_protected_target(run),
        *(test.statement for test in term_tests(results)),
        *prediction_statement(results, run),
        *_scans(results),
        *_linked_people(results),
        *_warnings(run),
    ]


def _unfinished_run(run: RunRecord) -> Iterator[Statement]:
    status = run.get("status", "finished")
    if status != "finished":
        what = "was refused before fitting" if status == "refused" else "stopped unfinished"
        yield Statement("Run", "bad", f"The run {what}. This report is incomplete.", run.get("error") or "")


def _critical_findings(run: RunRecord) -> Iterator[Statement]:
    for finding in run_findings(run):
        if finding.level == "critical":
            yield Statement("Design", "bad", finding.summary, finding.detail, "design")


def _warnings(run: RunRecord) -> Iterator[Statement]:
    summaries = [finding.summary for finding in run_findings(run) if finding.level == "warning"]
    if summaries:
        headline = f"{format_count(len(summaries), 'warning')} about the study."
        yield Statement("Design", "caution", headline, " ".join(summaries[:MAX_WARNINGS_QUOTED]), "design")


def _harmonization(tables: ResultTables, run: RunRecord) -> Iterator[Statement]:
    harmonizers, scans = run.get("harmonizers") or {}, tables.rows("scans")
    n_sites = string_column(scans, "site")[boolean_column(scans, "included")].nunique()
    level_if_skipped: StatementLevel = "caution" if n_sites > 1 else "neutral"
    if not harmonizers:
        reason = run.get("not_harmonized") or ""
        yield Statement("Harmonization", level_if_skipped, "Nothing was harmonized.", reason)
        return
    for modality in run.get("measures") or harmonizers:
        topic = f"{modality.upper()} harmonization"
        rows = tables.rows("harmonization_verdict", modality=modality)
        if modality not in harmonizers:
            headline = "These connectomes were not harmonized."
            yield Statement(topic, level_if_skipped, headline, section_id=modality)
        elif rows.empty:
            headline = "It was not evaluated, so nothing shows that it helped."
            yield Statement(topic, "caution", headline, section_id=modality)
        else:
            level, headline = _OUTCOMES[rows["outcome"].iloc[0]]
            yield Statement(topic, level, headline, rows["text"].iloc[0], modality)
            yield from _comparison(tables, modality, harmonizers[modality])


def _comparison(tables: ResultTables, modality: str, main_method: str) -> Iterator[Statement]:
    """The scores on which one of the compared harmonizers clearly beat all the others."""
    ranking = tables.rows("harmonization_ranking", modality=modality)
    if ranking.empty:
        return
    sentences = []
    if "winner" not in ranking:
        headline = "This run compared the methods without their uncertainty, so any lead may be chance."
        sentences.append("That includes the method named as leaving the least site variance. Run it again.")
    elif ranking["winner"].isna().all():
        headline = "No method was clearly best on any score."
    else:
        headline = "On some scores, one method clearly beat all the others."
        for winner, rows in ranking.groupby("winner", sort=False):
            harm = ", which did harm" if boolean_column(rows, "winner_did_harm").any() else ""
            sentences.append(f"Best with {method_label(str(winner))}{harm}: {'; '.join(rows['label'])}.")
    sentences.append(f"The matrices written are those of {main_method}.")
    yield Statement(f"{modality.upper()} comparison", "neutral", headline, " ".join(sentences), modality)


def _protected_target(run: RunRecord) -> Iterator[Statement]:
    """Warn if the harmonizer read the target, which then leaves a trace in every harmonized file."""
    target, methods = run.get("target"), set((run.get("harmonizers") or {}).values())
    if not target or not methods:
        return
    detail = (
        "A model that you cross-validate on them can score too high, and a comparison of groups needs site "
        "in its model. This report's cross-validation is unaffected, as it harmonizes within each "
        "training fold."
    )
    if run.get("protect"):
        headline = (
            f"The harmonized files are unfit for predicting {target}: the harmonizer was fitted with it."
        )
        yield Statement("Harmonized files", "caution", headline, detail)
    elif "protect" not in run and methods & set(DEFAULTS.values()):  # Release 0.1.0 decided this by a test.
        headline = (
            f"If the notes under Design say that {target} was protected, the harmonized files are unfit for "
            "predicting it."
        )
        yield Statement("Harmonized files", "caution", headline, detail, "design")


def _linked_people(tables: ResultTables) -> Iterator[Statement]:
    scans = tables.rows("scans")
    first_labels = string_column(scans, "same_person_as")
    linked = first_labels != ""
    if linked.any():
        pairs = (scans["participant_id"] + " as " + first_labels)[linked].unique()
        headline = f"{format_count(first_labels[linked].nunique(), 'person', 'people')} had several labels."
        detail = (
            f"Their connectomes match, so cross-validation counted {listing(pairs, MAX_PEOPLE_NAMED)}. The "
            "files keep every label: count each person once in your own analysis."
        )
        yield Statement("Duplicates", "caution", headline, detail, "quality")


def _scans(tables: ResultTables) -> Iterator[Statement]:
    scans = tables.rows("scans")
    included, flagged = boolean_column(scans, "included"), boolean_column(scans, "flagged")
    if not included.any():
        yield Statement("Scans", "bad", "No scan was included.", section_id="study")
        return

    def people(chosen: pd.Series) -> str:
        return listing(sorted(scans["participant_id"][chosen].unique(), key=natural_key), MAX_PEOPLE_NAMED)

    excluded = string_column(scans, "reason") == EXCLUDED
    if excluded.any():
        headline = f"{format_count(excluded.sum(), 'scan')} left out with --exclude."
        yield Statement("Exclusions", "neutral", headline, f"Of {people(excluded)}.", "study")
    failed = ~included & ~flagged & ~excluded
    if failed.any():
        headline = f"{format_count(failed.sum(), 'scan')} could not be used."
        yield Statement("Failures", "bad", headline, f"See {people(failed)}.", "study")

    scans_read, section_id = format_count((included | flagged).sum(), "scan"), "quality"
    level: StatementLevel = "caution"
    sentences = []
    if "flagged" not in scans:
        headline, section_id = "The scans' quality was not checked.", "study"
    elif not flagged.any():
        level, headline = "good", f"Of {scans_read} read, none is flagged."
    elif included[flagged].all():
        headline = f"Flagged but included: {flagged.sum():,} of {scans_read}."
        sentences.append(f"Look at {people(flagged)}.")
    else:
        headline = f"Excluded as flagged: {(flagged & ~included).sum():,} of {scans_read}."
        sentences.append(f"See {people(flagged)}.")
    n_skipped = len(tables.rows("skipped"))
    if n_skipped:
        sentences.append(f"Files or table rows skipped: {n_skipped:,}.")
    yield Statement("Scans", level, headline, " ".join(sentences), section_id)
