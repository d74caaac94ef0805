"""From sources to a cohort: assemble each participant's connectomes, then pool and screen them."""

import hashlib
import logging
from base64 import b64encode
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import pandas as pd
import xxhash

from bids_connharm.core.atlas import Atlas
from bids_connharm.core.cohort import Cohort
from bids_connharm.core.connectome import Connectome
from bids_connharm.core.errors import InputError, ScanError, listing
from bids_connharm.core.folds import person_ids
from bids_connharm.core.messages import Finding, Log, Skipped
from bids_connharm.core.pooling import pool_connectomes
from bids_connharm.io.atlases.annotation import annotate_atlas
from bids_connharm.io.derivatives.dataset import add_dataset_links, write_dataset_files
from bids_connharm.io.derivatives.group import analysed_scans
from bids_connharm.io.derivatives.relmat import OVERLAY_FIELD, relmat_files, relmat_name, relmat_names
from bids_connharm.io.derivatives.subject import ParticipantFiles, SessionTask
from bids_connharm.io.derivatives.switch import complete_switch
from bids_connharm.io.derivatives.uris import InputDatasets
from bids_connharm.io.layout.sources import Source
from bids_connharm.io.readers import TRACKING_READER, read_connectome
from bids_connharm.io.readers.connharm import read_relmat
from bids_connharm.qc import link_duplicates, measure_connectome, scan_qc
from bids_connharm.workflows.engine.events import report_progress
from bids_connharm.workflows.plan.base import Plan
from bids_connharm.workflows.steps.version import code_version

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Screening:
    """Which scans were kept, and why the others were not.

    Attributes
    ----------
    log
        The scans that failed, and the choices and warnings of pooling.
    scans
        At the group level, every scan that was read, with its QC, ``included`` and ``reason``.
    findings
        At the group level, the design check of the included scans.
    unreadable
        At the group level, the ids of the sources that could not be assembled.
    """

    log: Log
    scans: pd.DataFrame = field(default_factory=pd.DataFrame)
    findings: list[Finding] = field(default_factory=list)
    unreadable: list[str] = field(default_factory=list)


def assemble_participants(plan: Plan) -> tuple[dict[str, Connectome], Screening]:
    """Read each source, and write it to the output folder unless its file there is up to date.

    A matrix that would change a finished analysis is staged instead, until a group run replaces that.
    Returns the connectomes by source id, and the sources that failed.
    """
    complete_switch(plan.output)
    write_dataset_files(plan.output)
    sites = dict(zip(plan.scans["source_id"], plan.scans["site"], strict=True))
    participants, connectomes, log = plan.sources_by_participant(), {}, Log()
    analysed, datasets = analysed_scans(plan.output), InputDatasets(plan.settings.bids_dir)
    digest = cache(_file_digest)  # Sources share files, such as an atlas or a stack of matrices.
    for done, (participant, sources) in enumerate(participants.items()):
        report_progress("Assembling", done, len(participants))
        assembler = _Assembler(plan, participant, analysed, digest, datasets)
        for source in sources:
            try:
                connectomes[source.id] = assembler.assemble(source, sites.get(source.id))
            except ScanError as error:
                log.add(Log(skipped=[Skipped(source.id, str(error), failed=True)]))
        assembler.remove_others(connectomes)
    report_progress("Assembling", len(participants), len(participants))
    return connectomes, Screening(log)


class _Assembler:
    """Brings one participant's assembled matrices up to date."""

    def __init__(
        self,
        plan: Plan,
        participant: str,
        analysed: Mapping[str, set[SessionTask]],
        digest: Callable[[Path], str | None],
        datasets: InputDatasets,
    ) -> None:
        self.plan, self.participant, self.analysed, self.digest = plan, participant, analysed, digest
        self.datasets = datasets
        self.files = ParticipantFiles(plan.output, participant)
        self.staged = ParticipantFiles(plan.output.staged, participant)

    def assemble(self, source: Source, site: str | None) -> Connectome:
        """Time series are not kept in the output folder, so they are read whenever they are needed."""
        needs_series = self.plan.with_timeseries and source.modality == "fc"
        fresh = read_connectome(source, with_timeseries=True) if needs_series else None
        connectome = self._update(source, site, fresh)
        files = self.staged if self.staged.path(source.id, "assembled").is_file() else self.files
        add_dataset_links(files.output, self.datasets.links(source.files))
        return fresh or connectome

    def _update(self, source: Source, site: str | None, fresh: Connectome | None) -> Connectome:
        inputs = repr((code_version(), source, *map(self.digest, source.files)))
        fingerprint = xxhash.xxh3_128_hexdigest(inputs.encode())
        fields = {"Site": site, "Fingerprint": fingerprint, "Sources": self.datasets.uris(source.files)}
        connectome = _read_if_current(self.files, source.id, fields)
        if connectome:
            self._unstage(source.id)
            return connectome
        must_stage = self._must_stage(source.id)
        connectome = _read_if_current(self.staged, source.id, fields) if must_stage else None
        if connectome:
            matrix = self.staged.path(source.id, "assembled").read_bytes()
            if not self._is_unchanged(source.id, site, matrix):
                self._report_change(source.id)
            return connectome
        pictures = {}
        if source.reader == TRACKING_READER:
            from bids_connharm.workflows.steps.tractography import track_connectome  # slow to import

            connectome, overlay = track_connectome(source, self.plan, self.digest)
            pictures[OVERLAY_FIELD] = b64encode(overlay).decode()
        else:
            connectome = fresh or read_connectome(source)
        self._write(source, connectome, fields, pictures)
        return connectome

    def remove_others(self, current: Mapping[str, Connectome]) -> None:
        """Remove the selected matrices whose sources have gone or failed, and the results made from them."""
        gone = [
            stem
            for stem in self.files.source_stems()
            if stem not in current and self.plan.selects(SessionTask.of(stem)) and not self._must_stage(stem)
        ]
        if gone:
            self.files.remove_assembled(gone)

    def _write(
        self, source: Source, connectome: Connectome, fields: dict[str, Any], pictures: dict[str, str]
    ) -> None:
        mean_fd = float(connectome.metadata.get("mean_fd", "nan"))
        quality = measure_connectome(
            connectome.matrix(), source.modality, connectome.atlas.regions, mean_fd=mean_fd
        )
        stem, names = source.id, [file.name for file in source.files]
        contents = relmat_files(
            stem, "assembled", connectome, QC=quality, SourceFiles=names, **fields, **pictures
        )
        earlier = self.files.sidecar(stem, "assembled")
        is_unchanged = self._is_unchanged(stem, fields["Site"], contents[relmat_name(stem, "assembled")])
        # The inputs are the same, and only the matrix's file or its sidecar was damaged.
        is_repair = fields.items() <= earlier.items() or (is_unchanged and not earlier)
        if self._must_stage(stem) and not is_repair:
            self.staged.write_matrices(contents)
            if not is_unchanged:
                self._report_change(stem)
            return
        if self._had_files and not (is_unchanged or is_repair):
            self.files.remove_assembled([stem])
        self._unstage(stem)
        self.files.write_matrices(contents)

    @cached_property
    def _had_files(self) -> bool:
        """Whether the participant had files before the first one was written, which could now be stale."""
        return bool(self.files.names())

    def _must_stage(self, stem: str) -> bool:
        if self.plan.settings.is_group:
            return bool(self.analysed)
        return SessionTask.of(stem) in self.analysed.get(self.participant, ())

    def _is_unchanged(self, stem: str, site: str | None, matrix: bytes) -> bool:
        """Whether the output folder has this very matrix, from this site."""
        path, sidecar = self.files.path(stem, "assembled"), self.files.sidecar(stem, "assembled")
        return sidecar.get("Site", site) == site and path.is_file() and path.read_bytes() == matrix

    def _unstage(self, stem: str) -> None:
        self.plan.output.staged.remove(relmat_names([stem], "assembled"))

    def _report_change(self, stem: str) -> None:
        """At the participant level, say that a matrix differs from that of the finished analysis."""
        if self.plan.settings.is_group:
            return
        change = f"{Path(stem).name} has changed since the finished analysis in {self.plan.output.root}"
        if self.plan.settings.model:
            raise InputError(f"{change}. Apply the model into a new output folder, or run group again.")
        logger.warning("%s. That analysis is kept whole; the next group run puts the new matrix in.", change)


def _read_if_current(files: ParticipantFiles, stem: str, fields: dict[str, Any]) -> Connectome | None:
    """The assembled matrix, if its sidecar has these fields."""
    path = files.path(stem, "assembled")
    if fields.items() <= files.sidecar(stem, "assembled").items() and path.is_file():
        try:
            return read_relmat(path)
        except InputError:
            logger.warning("%s was damaged, and is assembled again.", path)
    return None


def _file_digest(path: Path) -> str | None:
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()
    except OSError:
        return None  # The reader will report the cause.


def pool_for_model(
    plan: Plan, connectomes: Mapping[str, Connectome], failed: list[Skipped], atlas: Atlas
) -> tuple[Cohort, Screening]:
    """Pool scans on a saved model's atlas. If none could be read, the cohort is empty."""
    if not plan.scans["source_id"].isin(list(connectomes)).any():
        return Cohort(plan.scans.iloc[:0], atlas, {}), Screening(Log(skipped=failed))
    cohort, log = _pool(plan, connectomes, failed, atlas)
    return cohort, Screening(log)


def pool_for_group(
    plan: Plan, connectomes: Mapping[str, Connectome], failed: list[Skipped], atlas: Atlas | None
) -> tuple[Cohort, Screening]:
    """Pool the whole study, flag scans by QC, and check the design of those that are included."""
    if not connectomes:
        raise InputError("No connectome could be read. The cause for each is given above.")
    pooled, log = _pool(plan, connectomes, failed, atlas)
    lacking = [modality for modality in plan.analysis.harmonization.specs() if modality not in pooled.edges]
    if lacking:
        raise InputError(
            f"No {lacking[0].upper()} could be used; the cause for each is given above. Correct the files, "
            f"or go on without them: --{lacking[0]}-measure none."
        )
    pooled = link_duplicates(pooled)
    log.add(_describe_duplicates(pooled.scans))
    quality = scan_qc(pooled)
    excluded = quality["flagged"].to_numpy() & plan.settings.exclude_flagged
    reasons = ("Excluded as flagged: " + quality["flags"]).where(excluded)
    scans = pooled.scans.assign(**quality, included=~excluded, reason=reasons)
    _log_flags(scans)
    cohort = pooled.take(~excluded)
    findings = plan.analysis.check(cohort.scans, cohort.has)
    plan.tests.check({kind: cohort.scans.iloc[cohort.distinct(kind)] for kind in cohort.edges})
    for finding in findings:
        finding.log()
    return cohort, Screening(log, scans, findings, [entry.item for entry in failed])


def _pool(
    plan: Plan, connectomes: Mapping[str, Connectome], failed: list[Skipped], atlas: Atlas | None
) -> tuple[Cohort, Log]:
    pooled = pool_connectomes(
        plan.scans, connectomes, keep_runs=plan.settings.selection.keep_runs, atlas=atlas
    )
    log = Log(skipped=failed)
    log.add(pooled)
    return replace(pooled.cohort, atlas=annotate_atlas(pooled.cohort.atlas, plan.sources)), log


def _describe_duplicates(scans: pd.DataFrame) -> Log:
    log, labels = Log(), zip(scans["participant_id"], person_ids(scans), strict=True)
    pairs = dict.fromkeys(f"{label} as {first}" for label, first in labels if label != first)
    if pairs:
        log.warn(
            f"Labels whose connectomes match count as one person: {listing(pairs, 5)}.",
            "They stay in one fold. The column same_person_as of group/scans.tsv has them all.",
        )
    return log


def _log_flags(scans: pd.DataFrame) -> None:
    for scan in scans[~scans["included"]].itertuples():
        name = " ".join(filter(pd.notna, (scan.participant_id, scan.session_id, scan.task)))
        logger.warning("%s: %s", name, scan.reason)
    kept = scans[scans["flagged"] & scans["included"]]
    if len(kept):
        people = listing(kept["participant_id"].unique(), 5)
        logger.warning("QC flagged scans of %s. They are kept; --exclude-flagged leaves them out.", people)
