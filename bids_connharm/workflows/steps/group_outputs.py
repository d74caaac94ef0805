"""Write the group's tables, model, methods text and report."""

import shutil
from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import asdict, dataclass
from itertools import chain
from pathlib import Path
from typing import Any

import pandas as pd

from bids_connharm.core.cohort import SCAN_KEYS, Cohort
from bids_connharm.core.device_record import DeviceUse, devices_by_method
from bids_connharm.core.folds import person_ids
from bids_connharm.core.messages import Log, Skipped
from bids_connharm.io.derivatives.dataset import stage_description
from bids_connharm.io.derivatives.encoding import json_bytes, text_columns, write_output_table
from bids_connharm.io.derivatives.export import EXPORT_FOLDER, region_table
from bids_connharm.io.derivatives.folder import OutputFolder
from bids_connharm.io.derivatives.group import (
    BIBLIOGRAPHY_FILE,
    FIGURE_FOLDER,
    FILE_LIST,
    METHODS_FILE,
    MODEL_FOLDER,
    REPORT_FILE,
    RUN_FILE,
    GroupTables,
    group_files,
    table_name,
)
from bids_connharm.io.derivatives.switch import switch_to_staged
from bids_connharm.io.derivatives.uris import InputDatasets
from bids_connharm.io.readers import describe_assembly
from bids_connharm.model import Model
from bids_connharm.reports.methods import bibliography, methods_text
from bids_connharm.reports.steps import describe_steps
from bids_connharm.workflows.engine.events import report_progress
from bids_connharm.workflows.plan.base import Plan
from bids_connharm.workflows.steps.assembly import Screening
from bids_connharm.workflows.steps.models import (
    describe_saved_classifier,
    harmonizers_in_use,
    warn_of_uncalibrated,
)
from bids_connharm.workflows.steps.staging import kept_matrices
from bids_connharm.workflows.steps.tables import Tables, concatenate_tables

FIRST_COLUMNS = [*SCAN_KEYS, "site", "included", "reason"]  # of scans.tsv


@dataclass(frozen=True)
class GroupResults:
    """All that a group run computed.

    Attributes
    ----------
    graph_tables
        The graph metrics, chunk by chunk. They are too large to be held in memory together.
    notes
        What the report should say about the tables.
    """

    screening: Screening
    harmonized: Cohort
    model: Model
    tables: Tables
    graph_tables: Iterable[Tables]
    export_files: list[Path]
    notes: list[str]
    devices: set[DeviceUse]


def write_group_outputs(plan: Plan, results: GroupResults) -> Path:
    """Stage the group's files, then switch the output folder to all that is staged. Return the report."""
    report_progress("Group report", 0, 2)
    staged, model = plan.output.staged, results.model
    tables = concatenate_tables([_study_tables(plan, results), results.tables])
    run = describe_run(plan, "finished") | _describe_results(plan, results)
    if plan.model_dir:
        run |= describe_saved_classifier(model)
    run["text_columns"] = _write_tables(staged, chain([tables], results.graph_tables))
    model_files = {f"{MODEL_FOLDER}/{name}": content for name, content in model.files().items()}
    staged.write(model_files)
    inputs = {file for source in plan.sources for file in source.files}
    links = InputDatasets(plan.settings.bids_dir).links(inputs)
    stage_description(plan.output, links, keep_earlier=bool(plan.settings.selection.limiting_flags))
    run["files"] = [
        *map(table_name, run["text_columns"]),
        *model_files,
        *_copy_exports(staged, results.export_files),
    ]

    harmonizers = harmonizers_in_use(model)
    descriptions: dict[str, str] = {kind: method.methods_text() for kind, method in harmonizers.items()}
    if model.classifier:
        descriptions["classifier"] = model.classifier.description
    run["methods"] = [
        _describe_sample(results.harmonized),
        *describe_assembly(plan.sources),
        *describe_steps(GroupTables(staged, run), run, descriptions),
    ]
    report_progress("Group report", 1, 2)
    write_group_report(staged, run)
    switch_to_staged(plan.output, kept_matrices(plan, plan.output, results.screening))
    report_progress("Group report", 2, 2)
    return plan.output.root / REPORT_FILE


def write_group_report(output: OutputFolder, run: dict[str, Any]) -> None:
    """Write the methods text, the report and run.json, from the run's record and the tables it lists."""
    from bids_connharm.reports.group import group_report_and_figures  # matplotlib is slow to import

    report, figures = group_report_and_figures(GroupTables(output, run), run)
    files = {
        **{f"{FIGURE_FOLDER}/{name}": svg.encode() for name, svg in figures.items()},
        METHODS_FILE: methods_text(run).encode(),
        BIBLIOGRAPHY_FILE: bibliography(run).encode(),
        REPORT_FILE: report.encode(),
    }
    earlier = {*group_files(output), *run.get("files", ())}
    stale = {name for name in earlier - files.keys() if name.startswith(FIGURE_FOLDER)}
    output.remove(stale)
    names = sorted({*earlier, *files, RUN_FILE} - stale)
    output.write(files | {FILE_LIST: json_bytes(names), RUN_FILE: json_bytes(run | {"files": names})})


def describe_run(plan: Plan, status: str, error: str | None = None) -> dict[str, Any]:
    """The part of run.json that is known before there is any result."""
    analysis = plan.analysis
    return plan.provenance | {
        "status": status,
        "error": error,
        "choices": plan.log.choices,
        "findings": [finding.record() for finding in plan.log.warnings],
        "not_harmonized": analysis.not_harmonized,
        "covariates": analysis.covariates,
        "protect": plan.settings.protect,
        "classifier": next(iter(analysis.classifiers), None),
        "cv": analysis.cv,
        "settings": {name: value for name, value in asdict(plan.settings).items() if name != "command"},
    }


def _write_tables(output: OutputFolder, parts: Iterable[Tables]) -> dict[str, list[str]]:
    """Write tables that come in parts, one part in memory at a time. Return each one's text columns."""
    files, columns = {}, {}
    with ExitStack() as stack:
        for name, table in chain.from_iterable(part.items() for part in parts):
            is_first = name not in files
            if is_first:
                files[name] = stack.enter_context(output.open(table_name(name)))
                columns[name] = text_columns(table)
            write_output_table(table, files[name], header=is_first)
    return columns


def _copy_exports(output: OutputFolder, paths: list[Path]) -> list[str]:
    names = [f"{EXPORT_FOLDER}/{path.name}" for path in paths]
    for name, path in zip(names, paths, strict=True):
        with path.open("rb") as source, output.open(name) as copy:
            shutil.copyfileobj(source, copy)
    return names


def _describe_results(plan: Plan, results: GroupResults) -> dict[str, Any]:
    screening, model = results.screening, results.model
    harmonizers, uncalibrated = harmonizers_in_use(model), Log()
    if plan.settings.add_sites:
        uncalibrated.add(warn_of_uncalibrated(model, results.harmonized.sites))
    findings = [*screening.findings, *plan.log.warnings, *screening.log.warnings, *uncalibrated.warnings]
    # A harmonizer's notes repeat the findings of its design check.
    reported = {finding.message for finding in findings}
    notes = [
        f"{modality.upper()}: {note}"
        for modality, harmonizer in harmonizers.items()
        for note in harmonizer.notes_
        if note not in reported
    ]
    if model.classifier:
        notes += model.classifier.notes_
    return {
        "choices": plan.log.choices + screening.log.choices,
        "findings": [finding.record() for finding in findings],
        "notes": list(dict.fromkeys(notes + results.notes)),
        "devices": devices_by_method(results.devices),
        "atlas": model.atlas.name,
        "n_regions": len(model.atlas),
        "measures": dict(results.harmonized.measures),
        "harmonizers": {modality: model.method(modality) for modality in harmonizers},
        "reference_site": next((method.reference_site for method in harmonizers.values()), None),
        "protect": any(getattr(method, "protect", False) for method in harmonizers.values()),
    }


def _describe_sample(cohort: Cohort) -> str:
    kinds = {"sc": "structural", "fc": "functional"}
    counts = " and ".join(
        f"{len(cohort.distinct(modality))} {kinds[modality]} ({cohort.measures[modality]})"
        for modality in cohort.edges
    )
    n_people = person_ids(cohort.scans).nunique()
    sites = "one site" if len(cohort.sites) == 1 else f"{len(cohort.sites)} sites"
    return (
        f"The analysis included {counts} connectomes of {n_people} people from "
        f"{sites}, on the {len(cohort.atlas)} regions of the {cohort.atlas.name} atlas."
    )


def _study_tables(plan: Plan, results: GroupResults) -> Tables:
    """Every scan that was found, whatever was left out, and the regions."""
    skipped = plan.log.skipped + results.screening.log.skipped
    screened = results.screening.scans
    notes = results.harmonized.scans.filter(["sc_notes", "fc_notes"])
    scans = screened.assign(**notes.set_axis(screened.index[screened["included"]]))
    unread = _unread_scans(plan, skipped)
    if unread:
        scans = pd.concat([scans, pd.DataFrame(unread)])
    scans = scans[[*FIRST_COLUMNS, *scans.columns.drop(FIRST_COLUMNS)]]
    return {
        "scans": scans.sort_values("participant_id", kind="stable"),
        "skipped": pd.DataFrame(
            [(entry.item, entry.reason) for entry in skipped], columns=["item", "reason"]
        ),
        "regions": region_table(results.harmonized.atlas),
    }


def _unread_scans(plan: Plan, skipped: list[Skipped]) -> list[dict[str, Any]]:
    """The rows of scans.tsv for the scans that were left out before QC."""
    reasons = {entry.item: entry.reason for entry in skipped}
    sites = dict(zip(plan.scans["source_id"], plan.scans["site"], strict=True))
    rows = [
        {name: getattr(source, name) for name in SCAN_KEYS}
        | {"site": sites.get(source.id), f"{source.modality}_id": source.id}
        | {"included": False, "reason": reasons[source.id]}
        for source in plan.sources
        if source.id in reasons
    ]
    return rows + [
        entry.scan | {"included": False, "reason": entry.reason} for entry in skipped if entry.scan
    ]
