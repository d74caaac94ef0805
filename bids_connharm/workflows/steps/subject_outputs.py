"""Write each participant's harmonized matrices, predictions and report."""

import re
from base64 import b64encode
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePath
from typing import NamedTuple

import numpy as np
import pandas as pd

from bids_connharm.core.cohort import Cohort
from bids_connharm.core.connectome import Connectome
from bids_connharm.core.edges import MODALITIES, Modality
from bids_connharm.io.derivatives.group import GroupTables, analysed_scans, read_run
from bids_connharm.io.derivatives.relmat import OVERLAY_FIELD, relmat_files
from bids_connharm.io.derivatives.subject import SCAN_COLUMNS, ParticipantFiles, SessionTask
from bids_connharm.io.derivatives.uris import assembled_uri
from bids_connharm.io.layout.sources import Source
from bids_connharm.io.readers import TRACKING_READER
from bids_connharm.io.readers.connharm import read_relmat
from bids_connharm.model import Model
from bids_connharm.qc import same_person_flags
from bids_connharm.reports.context import StudyContext
from bids_connharm.reports.subject import ConnectomeSummary, subject_report
from bids_connharm.workflows.engine.events import report_progress
from bids_connharm.workflows.plan.base import Plan
from bids_connharm.workflows.steps.assembly import Screening
from bids_connharm.workflows.steps.models import describe_saved_classifier, harmonizers_in_use
from bids_connharm.workflows.steps.staging import current_sources, staged_participant_files


@dataclass(frozen=True)
class ScanResults:
    """A cohort before and after a model harmonized it, and any predictions with their source."""

    before: Cohort
    after: Cohort
    model: Model
    predictions: tuple[pd.DataFrame, str] | None


class _Matrix(NamedTuple):
    """Where a cohort has the matrix of a stem."""

    stem: str
    modality: Modality
    row: int


def write_subject_outputs(plan: Plan, screening: Screening, results: ScanResults | None) -> list[Path]:
    """Write the files of the plan's participants, and return the paths of their reports.

    A group run stages them. A participant run writes them in place, but changes no file of the scans of a
    finished analysis, except to add a model's predictions.
    """
    participants, failures = plan.sources_by_participant(), plan.log.failures | screening.log.failures
    result_rows = _rows_by_participant(results.after.scans) if results else {}
    matrices = _matrices_by_participant(results) if results else {}
    flags = _flags_by_participant(screening.scans)
    analysed = {} if plan.settings.is_group else analysed_scans(plan.output)
    this_run = plan.provenance | (
        describe_saved_classifier(results.model) if results and plan.model_dir else {}
    )
    finished_run, context = read_run(plan.output) if analysed else {}, None
    if plan.settings.is_group:
        validation = results.model.validation if results and not plan.model_dir else {}
        settings = {"settings": {"pretrained": plan.settings.pretrained}}
        context = StudyContext({"scans": screening.scans, **validation}, this_run | settings)
    elif analysed.keys() & participants.keys():
        context = StudyContext(GroupTables(plan.output, finished_run), finished_run)
    reports, current = [], current_sources(plan, screening)
    for participant, sources in participants.items():
        kept = analysed.get(participant, set())

        def is_replaced(scan: SessionTask, kept: set[SessionTask] = kept) -> bool:
            return plan.selects(scan) and scan not in kept

        if plan.settings.is_group:
            files = staged_participant_files(plan, participant, current)
        else:
            files = ParticipantFiles(plan.output, participant)
            if result_rows:
                files.remove_results(is_replaced, "model")
        harmonized: dict[str, Connectome] = {}
        if results and participant in result_rows:
            runs = _runs_by_average(plan, [source for source in sources if source.id not in failures])
            new = [matrix for matrix in matrices[participant] if SessionTask.of(matrix.stem) not in kept]
            harmonized = _write_matrices(files, results, new, runs)
            _write_predictions(files, results, result_rows[participant])
        if participant in flags:
            files.write_problems("flags", flags[participant], replacing=is_replaced)
        failed = [source.id for source in sources if source.id in failures]
        own_failures = {stem: failures[stem] for stem in failed if SessionTask.of(stem) not in kept}
        files.write_problems("failures", own_failures, replacing=is_replaced)
        overlays = _overlays(plan, [source for source in sources if source.id in own_failures])
        files.write_problems("overlays", dict(overlays), replacing=is_replaced)
        run = finished_run if kept and not results else this_run
        own_context = context if kept or plan.settings.is_group else None
        reports.append(write_subject_report(files, run, own_context, harmonized))
        report_progress("Writing reports", len(reports), len(participants))
    return reports


def _overlays(plan: Plan, failed: list[Source]) -> Iterator[tuple[str, str]]:
    """The picture of each failed scan's atlas in base 64, where there is one."""
    for source in (source for source in failed if source.reader == TRACKING_READER):
        from bids_connharm.workflows.steps.tractography import overlay_of_failure  # slow to import

        overlay = overlay_of_failure(source, plan)
        if overlay:
            yield source.id, b64encode(overlay).decode()


def write_subject_report(
    files: ParticipantFiles,
    run: dict,
    context: StudyContext | None,
    just_harmonized: Mapping[str, Connectome] | None = None,
) -> Path:
    """Report what the participant's folder holds, whichever runs wrote it.

    ``just_harmonized`` has, by stem, the harmonized matrices that need not be read back.
    """
    flags, summaries = files.problems("flags"), []
    for stem in files.stems():
        assembled, sidecar = read_relmat(files.path(stem, "assembled")), files.sidecar(stem, "assembled")
        harmonized = (just_harmonized or {}).get(stem) or _read_harmonized(files, stem)
        quality = dict(sidecar.get("QC", {}))
        own_flags = quality.pop("flags", [])
        summary = ConnectomeSummary(
            name=PurePath(stem).name,
            modality=assembled.modality,
            measure=assembled.measure,
            atlas=assembled.atlas,
            assembled=assembled.matrix(),
            harmonized=_on_atlas_of(assembled, harmonized) if harmonized else None,
            site=sidecar["Site"],
            qc=quality | dict(assembled.metadata),
            notes=[*assembled.notes, *(harmonized.notes if harmonized else ())],
            flags=flags.get(stem, own_flags),
            overlay=sidecar.get(OVERLAY_FIELD, ""),
        )
        summaries.append(summary)
    failures, overlays = (
        {PurePath(stem).name: text for stem, text in files.problems(kind).items()}
        for kind in ("failures", "overlays")
    )
    return files.write_report(
        subject_report(files.participant_id, summaries, files.predictions(), failures, run, context, overlays)
    )


def _read_harmonized(files: ParticipantFiles, stem: str) -> Connectome | None:
    path = files.path(stem, "harmonized")
    return read_relmat(path) if files.sidecar(stem, "harmonized") and path.is_file() else None


def harmonized_relmat_files(cohort: Cohort, model: Model) -> Iterator[tuple[str, bytes]]:
    """The name and content of the files of each harmonized matrix, for a cohort with no output folder."""
    for modality in (modality for modality in harmonizers_in_use(model) if modality in cohort.edges):
        rows = cohort.distinct(modality)
        for row, name in zip(rows, _matrix_names(cohort.scans, modality, rows), strict=True):
            matrix = _Matrix(f"{modality}/{name}", modality, row)
            yield from _harmonized_files(matrix, cohort, model)[1].items()


def _matrix_names(scans: pd.DataFrame, modality: Modality, rows: np.ndarray) -> list[str]:
    """The command's names where each matrix has its own, or else the participant and the row."""
    ids = scans.reindex(columns=[f"{modality}_id"]).iloc[rows, 0].dropna()
    names = [PurePath(str(name)).name for name in ids]
    if len(set(names)) == len(rows):
        return names
    return [re.sub(r"[^\w+-]", "-", scans["participant_id"].iloc[row]) + f"_row-{row}" for row in rows]


def _rows_by_participant(scans: pd.DataFrame) -> dict[str, np.ndarray]:
    return scans.groupby("participant_id").indices if len(scans) else {}


def _matrices_by_participant(results: ScanResults) -> dict[str, list[_Matrix]]:
    matrices, scans = defaultdict(list), results.after.scans
    for modality in results.before.edges:
        people, stems = scans["participant_id"].tolist(), scans[f"{modality}_id"].tolist()
        for row in results.before.distinct(modality):
            matrices[people[row]].append(_Matrix(stems[row], modality, row))
    return matrices


def _runs_by_average(plan: Plan, sources: list[Source]) -> dict[str, list[str]]:
    """The URIs of the assembled matrices that are averaged, by the stem of their average."""
    runs: dict[str, list[str]] = {}
    for source in sources:
        if source.modality == "sc" or not plan.settings.selection.keep_runs:
            runs.setdefault(source.average_id, []).append(assembled_uri(source.id))
    return runs


def _write_matrices(
    files: ParticipantFiles, results: ScanResults, matrices: list[_Matrix], runs: Mapping[str, list[str]]
) -> dict[str, Connectome]:
    """Write harmonized matrices and any averages of runs behind them. Return the former, by stem."""
    contents: dict[str, bytes] = {}
    harmonized = {}
    for matrix in matrices:
        stem, modality, row = matrix
        # An average is not written where one of its runs has its name.
        sources = runs.get(stem, [assembled_uri(stem)])
        if "Fingerprint" not in files.sidecar(stem, "assembled"):
            average = _connectome(results.before, modality, row, ["The average of several runs."])
            site = results.after.scans["site"].iloc[row]
            contents |= relmat_files(stem, "assembled", average, Site=site, Sources=sources)
            sources = [assembled_uri(stem)]
        if modality in harmonizers_in_use(results.model):
            harmonized[stem], own_files = _harmonized_files(matrix, results.after, results.model, sources)
            contents |= own_files
    files.write_matrices(contents)
    return harmonized


def _write_predictions(files: ParticipantFiles, results: ScanResults, rows: np.ndarray) -> None:
    if results.predictions:
        predictions, source = results.predictions
        scans = results.after.scans.reindex(columns=SCAN_COLUMNS)
        files.write_predictions(scans.iloc[rows], predictions.iloc[rows], source)


def _harmonized_files(
    matrix: _Matrix, cohort: Cohort, model: Model, sources: Sequence[str] = ()
) -> tuple[Connectome, dict[str, bytes]]:
    """A harmonized matrix, and its files."""
    stem, modality, row = matrix
    notes, harmonizer = [cohort.scans[f"{modality}_notes"].iloc[row]], model.harmonizers[modality]
    if len(sources) > 1:
        notes.append("It was harmonized from the average of several runs, of which one has its name.")
    connectome = _connectome(cohort, modality, row, notes)
    return connectome, relmat_files(
        stem,
        "harmonized",
        connectome,
        Site=cohort.scans["site"].iloc[row],
        Harmonizer=model.method(modality),
        ReferenceSite=harmonizer.reference_site,
        FitColumns=harmonizer.fit_columns,
        UnfitForPredicting=harmonizer.kept_columns,
        **{"Sources": sources} if sources else {},
    )


def _connectome(cohort: Cohort, modality: Modality, row: int, notes: Collection[str]) -> Connectome:
    measure = cohort.measures.get(modality, "unknown")  # A cohort made from arrays names none.
    return Connectome(
        modality, cohort.atlas, measure, cohort.edges[modality][row], tuple(filter(None, notes))
    )


def _on_atlas_of(assembled: Connectome, harmonized: Connectome) -> np.ndarray:
    """The harmonized matrix, which has the whole study's regions, on those of the scan."""
    if harmonized.atlas.regions == assembled.atlas.regions:
        return harmonized.matrix()
    # Names lose any spaces around them when they are read.
    order = pd.Index(harmonized.atlas.regions).str.strip().get_indexer(assembled.atlas.regions)
    # A region that the study lacks has the position -1, which is the added row and column of NaN.
    return np.pad(harmonized.matrix(), (0, 1), constant_values=np.nan)[np.ix_(order, order)]


def _flags_by_participant(scans: pd.DataFrame) -> dict[str, dict[str, list[str]]]:
    """For each screened participant, the QC flags of each of their matrices that has any."""
    flags: dict[str, dict[str, list[str]]] = {person: {} for person in scans.get("participant_id", ())}
    for modality in (modality for modality in MODALITIES if f"{modality}_id" in scans):
        key = f"{modality}_id"
        # A session's tasks share its SC.
        firsts = scans.dropna(subset=key).drop_duplicates(key).sort_values(key)
        included = set(scans[key][scans["included"]])
        columns = (firsts[name] for name in ("participant_id", key, f"{modality}_flags"))
        for person, stem, *messages in zip(*columns, same_person_flags(firsts), strict=True):
            if stem not in included:
                messages.append("It was left out of the analysis.")
            if any(messages):
                flags[person][stem] = list(filter(None, messages))
    return flags
