"""Pool single connectomes into a cohort: match their regions, average runs, and pair SC with FC."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from bids_connharm.core.alignment import (
    Alignment,
    Header,
    align_atlases,
    on_all_labels,
    require_shared_regions,
    unite_labels,
)
from bids_connharm.core.atlas import Atlas, is_numbered
from bids_connharm.core.cohort import Cohort
from bids_connharm.core.connectome import FIRST_LABEL, Connectome, Metadata
from bids_connharm.core.edges import MODALITIES, Modality, compact
from bids_connharm.core.errors import InputError
from bids_connharm.core.messages import Log, Skipped
from bids_connharm.core.timeseries import join_runs, on_atlas

# A row of the study's table, which describes one connectome file.
SourceRow = dict[str, Any]
# The runs of each modality that make up one scan of the cohort.
ScanRuns = dict[Modality, list[SourceRow]]

# Columns that describe one file, and so are not columns of the cohort.
FILE_COLUMNS = ("source_id", "average_id", "modality", "pipeline", "version", "path")
AVERAGING: dict[Modality, str] = {"sc": "counts are rounded", "fc": "weighted by their volumes where known"}


@dataclass
class PooledScans(Log):
    """A cohort, with the messages from pooling it."""

    cohort: Cohort


def pool_connectomes(
    scans: pd.DataFrame,
    connectomes: Mapping[str, Connectome],
    keep_runs: bool = False,
    atlas: Atlas | None = None,
) -> PooledScans:
    """Make a cohort with a row for each participant, session and task.

    Parameters
    ----------
    scans : pandas.DataFrame
        The study's table, with a row for each source. Rows without a connectome are left out.
    connectomes : mapping of str to Connectome
        By ``source_id``.
    keep_runs : bool
        Give each FC run its own row, instead of averaging the runs that share an ``average_id``.
    atlas : Atlas, optional
        A model's regions. Scans on an atlas of this name are aligned to it, even if all lack some region.
    """
    log = Log()
    sources = [row for row in scans.to_dict("records") if row["source_id"] in connectomes]
    if not sources:
        raise InputError("No connectome could be read.")
    headers = _read_headers(sources, connectomes)
    headers |= unite_labels(headers, atlas, log)
    alignment = align_atlases(Counter(header.atlas for header in headers.values()), atlas, log)
    if alignment.atlas is not atlas:
        atlases = ((source["modality"], headers[source["source_id"]].atlas) for source in sources)
        require_shared_regions(atlases, alignment)
    aligned = []
    for source in sources:
        mismatch = alignment.mismatches.get(headers[source["source_id"]].atlas)
        if mismatch:
            log.skipped.append(Skipped(source["source_id"], mismatch, failed=True))
        else:
            aligned.append(source)
    paired = _pair_modalities(aligned, keep_runs, log)
    edges, measures, series = {}, {}, []
    for modality in MODALITIES:
        used = [headers[source["source_id"]] for source in aligned if source["modality"] == modality]
        if not used:
            continue
        averaged = any(len(scan.get(modality, ())) > 1 for scan in paired)
        dtype = np.result_type(*{header.dtype for header in used}, np.float64 if averaged else np.float32)
        values = np.empty((len(paired), alignment.atlas.n_edges), dtype)
        for row, scan in zip(values, paired, strict=True):
            ids = [source["source_id"] for source in scan.get(modality, ())]
            runs = [on_all_labels(connectomes[source_id], headers[source_id]) for source_id in ids]
            row[:] = _average_edges(runs, alignment) if runs else np.nan
            if modality == "fc":
                series.append(_joined_timeseries(runs, alignment.atlas))
        edges[modality] = compact(values) if averaged else values
        measures[modality] = used[0].measure
    table = pd.DataFrame([_cohort_row(scan, headers, "fc" in edges) for scan in paired])
    dtypes = dict.fromkeys(["session_id", "task", "run"], "str")
    dtypes |= dict.fromkeys(scans.select_dtypes("category"), "category")
    table = table.assign(**{name: table[name].astype(dtype) for name, dtype in dtypes.items()})
    cohort = Cohort(table, alignment.atlas, edges, measures, _timeseries_if_any(series, log))
    return PooledScans(cohort, **vars(log))


def _read_headers(sources: list[SourceRow], connectomes: Mapping[str, Connectome]) -> dict[str, Header]:
    headers = {}
    atlases: dict[Atlas, Atlas] = {}  # Equal atlases share one object, to save memory.
    for source in sources:
        connectome = connectomes[source["source_id"]]
        atlas = atlases.setdefault(connectome.atlas, connectome.atlas)
        headers[source["source_id"]] = Header(
            atlas, connectome.measure, connectome.metadata, connectome.edges.dtype
        )
    return headers


def _pair_modalities(sources: list[SourceRow], keep_runs: bool, log: Log) -> list[ScanRuns]:
    """Group the runs to average, and give each FC scan all the SC runs of its session."""
    sessions: dict[tuple[str, ...], dict[Modality, dict[str, list[SourceRow]]]] = defaultdict(dict)
    for source in sources:
        session = sessions[source["participant_id"], str(source["session_id"]), source["site"]]
        group = source["source_id" if keep_runs else "average_id"]
        session.setdefault(source["modality"], {}).setdefault(group, []).append(source)
    scans: list[ScanRuns] = []
    for session in sessions.values():
        structural, functional = session.get("sc", {}).values(), session.get("fc", {}).values()
        if not functional:
            scans += [{"sc": runs} for runs in structural]
            continue
        shared: ScanRuns = {"sc": [run for runs in structural for run in runs]} if structural else {}
        scans += [{**shared, "fc": runs} for runs in functional]
    _log_pairing(scans, log)
    return scans


def _log_pairing(scans: list[ScanRuns], log: Log) -> None:
    for modality, rule in AVERAGING.items():
        averages = {_connectome_id(scan[modality]) for scan in scans if len(scan.get(modality, ())) > 1}
        if averages:
            log.choices.append(
                f"{len(averages)} {modality.upper()} matrices are means of runs or acquisitions ({rule})."
            )
    if len({modality for scan in scans for modality in scan}) > 1:
        unpaired = Counter(modality for scan in scans if len(scan) == 1 for modality in scan)
        for modality, count in unpaired.items():
            log.warn(
                f"{count} of {len(scans)} scans have {modality.upper()} only.",
                "SC and FC are paired by session.",
            )


def _connectome_id(runs: list[SourceRow]) -> str:
    return runs[0]["source_id" if len(runs) == 1 else "average_id"]


def _average_edges(runs: list[Connectome], alignment: Alignment) -> np.ndarray:
    """Each edge's mean over the runs that have it, in the order of the cohort's atlas."""
    if len(runs) == 1 and isinstance(alignment.edge_positions[runs[0].atlas], slice):
        return runs[0].edges
    stack = np.full((len(runs), alignment.atlas.n_edges), np.nan)
    for row, run in zip(stack, runs, strict=True):
        row[alignment.edge_positions[run.atlas]] = run.edges
    if len(runs) == 1:
        return stack[0]
    observed, filled = ~np.isnan(stack), np.nan_to_num(stack)
    weights = _run_weights([run.metadata for run in runs])
    with np.errstate(invalid="ignore"):
        mean = weights @ filled / (weights @ observed)
    are_counts = runs[0].modality == "sc" and (filled == filled.round()).all()
    return mean.round() if are_counts else mean


def _joined_timeseries(runs: list[Connectome], atlas: Atlas) -> np.ndarray | None:
    """The series of those runs that have some, in the order of the cohort's atlas."""
    series = [
        run.timeseries if is_numbered(run.atlas) else on_atlas(run.timeseries, run.atlas.regions, atlas)
        for run in runs
        if run.timeseries is not None
    ]
    return join_runs(series) if series else None


def _timeseries_if_any(series: list[np.ndarray | None], log: Log) -> tuple[np.ndarray | None, ...] | None:
    n_lacking = sum(one is None for one in series)
    if n_lacking == len(series):
        return None
    if n_lacking:
        log.warn(
            f"{n_lacking} of {len(series)} scans have no time series.",
            "A classifier that reads time series gives them no prediction.",
        )
    return tuple(series)


def _run_weights(runs: list[Metadata]) -> np.ndarray:
    """The number of volumes of each run if all are known, or else equal weights."""
    volumes = np.array([metadata.get("n_volumes", 0) for metadata in runs], float)
    return volumes if volumes.all() else np.ones(len(runs))


def _cohort_row(scan: ScanRuns, headers: dict[str, Header], study_has_fc: bool) -> dict[str, Any]:
    """A scan's row of the study table, with the acquisition metadata for which the table has no column."""
    main_runs = scan.get("fc") or scan["sc"]
    row = {name: value for name, value in main_runs[0].items() if name not in FILE_COLUMNS}
    if len(main_runs) > 1:
        row["run"] = None
    metadata: Metadata = {}
    for modality, runs in scan.items():
        row[f"{modality}_id"] = _connectome_id(runs)
        row[f"{modality}_pipeline"] = f"{runs[0]['pipeline']} {runs[0]['version']}".strip()
        of_modality = _combine_metadata([headers[run["source_id"]].metadata for run in runs])
        if modality == "sc" and study_has_fc and "mean_fd" in of_modality:
            of_modality["dwi_mean_fd"] = of_modality.pop("mean_fd")
        metadata = of_modality | metadata
    return row | {name: value for name, value in metadata.items() if name not in row}


def _combine_metadata(runs: list[Metadata]) -> Metadata:
    """The first run's metadata, with motion averaged and volumes summed over the runs."""
    metadata = {name: value for name, value in runs[0].items() if name != FIRST_LABEL}
    if len(runs) > 1 and all("mean_fd" in run for run in runs):
        motion = [float(run["mean_fd"]) for run in runs]
        metadata["mean_fd"] = float(np.average(motion, weights=_run_weights(runs)))
    if all("n_volumes" in run for run in runs):
        metadata["n_volumes"] = sum(int(run["n_volumes"]) for run in runs)
    return metadata
