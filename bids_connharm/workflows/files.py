"""What nodes pass to each other, each kind as an archive. Fitted models pass as model folders instead."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import fields
from functools import lru_cache
from pathlib import Path
from typing import Any

import pandas as pd

from bids_connharm.core.atlas import Atlas
from bids_connharm.core.cohort import Cohort, require_cohort
from bids_connharm.core.connectome import Connectome
from bids_connharm.core.errors import InputError
from bids_connharm.core.messages import Finding, Log, Skipped
from bids_connharm.evaluation.cross_validation.fitting import Fold
from bids_connharm.workflows.archive import read_archive, write_archive
from bids_connharm.workflows.steps.assembly import Screening
from bids_connharm.workflows.steps.tables import Tables, concatenate_tables


def write_cohort_file(cohort: Cohort, path: str | Path) -> Path:
    """Write a cohort as the ``cohort_file`` that the workflows take.

    The file is for passing between nodes, and another release may not read it.

    Parameters
    ----------
    cohort : Cohort
        Scans from :func:`~bids_connharm.load_cohort` or :meth:`~bids_connharm.Cohort.from_arrays`.
    path : str or pathlib.Path
        The file to write, in a folder that exists.

    Returns
    -------
    pathlib.Path
        The absolute path of the file.
    """
    require_cohort(cohort)
    stored = {
        "scans": cohort.scans,
        "atlas": _atlas_fields(cohort.atlas),
        "edges": dict(cohort.edges),
        "measures": dict(cohort.measures),
        "timeseries": cohort.timeseries,
    }
    return write_archive(Path(path).absolute(), {"cohort": stored})


def read_cohort_file(path: str | Path) -> Cohort:
    """Open a workflow's ``cohort_file`` or ``harmonized_file``.

    Parameters
    ----------
    path : str or pathlib.Path
        A file from a workflow, or from :func:`write_cohort_file`.

    Returns
    -------
    Cohort
        The scans, with the dtypes that they were written with. Edges and time series are read from disk as
        they are used; copy them before changing them.
    """
    stored = _read(path, "cohort")
    series = stored["timeseries"] and tuple(stored["timeseries"])
    return Cohort(stored["scans"], _atlas(stored["atlas"]), stored["edges"], stored["measures"], series)


def write_table_file(tables: Tables, path: Path, notes: Sequence[str] = ()) -> Path:
    """Store tables by name, with any notes that the group report should give on them."""
    return write_archive(path, {"tables": tables, "notes": notes})


def read_table_files(paths: Iterable[str | Path]) -> Tables:
    """Open a workflow's ``table_files``.

    Parameters
    ----------
    paths : list of str or pathlib.Path
        The files.

    Returns
    -------
    dict of str to pandas.DataFrame
        The tables that have rows, under the names that they have in the output folder's ``group/``.
    """
    return concatenate_tables([_read(path, "tables") for path in paths])


def read_table_notes(paths: Iterable[str | Path]) -> list[str]:
    return [note for path in paths for note in _read(path, "notes")]


def write_predictions_file(predictions: pd.DataFrame, source: str, path: Path) -> Path:
    """Store a row for each scan of a cohort, with their source: "out_of_fold" or "model"."""
    return write_archive(path, {"predictions": [predictions, source]})


def read_predictions_file(path: str | Path) -> tuple[pd.DataFrame, str]:
    predictions, source = _read(path, "predictions")
    return predictions, source


def write_folds_file(folds: Mapping[int, Fold], path: Path) -> Path:
    return write_archive(path, {"folds": [[position, vars(fold)] for position, fold in folds.items()]})


def read_folds_files(paths: Iterable[str | Path]) -> dict[int, Fold]:
    return {position: Fold(**stored) for path in paths for position, stored in _read(path, "folds")}


def write_screening_file(screening: Screening, path: Path) -> Path:
    log = screening.log
    stored = {
        "choices": log.choices,
        "warnings": [vars(warning) for warning in log.warnings],
        "skipped": log.skipped,
        "scans": screening.scans,
        "findings": [vars(finding) for finding in screening.findings],
        "unreadable": screening.unreadable,
    }
    return write_archive(path, {"screening": stored})


def read_screening_file(path: str | Path) -> Screening:
    stored = _read(path, "screening")
    log = Log(
        choices=stored["choices"],
        warnings=[Finding(**warning) for warning in stored["warnings"]],
        skipped=[Skipped(*entry) for entry in stored["skipped"]],
    )
    findings = [Finding(**finding) for finding in stored["findings"]]
    return Screening(log, stored["scans"], findings, stored["unreadable"])


def write_connectomes_file(connectomes: Mapping[str, Connectome], path: Path) -> Path:
    """Store connectomes by source id. Each may have an atlas of its own."""
    stored = {name: vars(one) | {"atlas": _atlas_fields(one.atlas)} for name, one in connectomes.items()}
    return write_archive(path, {"connectomes": stored})


class StoredConnectomes(Mapping[str, Connectome]):
    """The connectomes of several files, by source id. One file is open at a time, to bound the memory."""

    def __init__(self, paths: Iterable[str]) -> None:
        self._open = lru_cache(maxsize=1)(_read_connectomes_file)
        self._paths = {source_id: path for path in paths for source_id in self._open(path)}

    def __getitem__(self, source_id: str) -> Connectome:
        return self._open(self._paths[source_id])[source_id]

    def __contains__(self, source_id: object) -> bool:
        return source_id in self._paths

    def __iter__(self) -> Iterator[str]:
        return iter(self._paths)

    def __len__(self) -> int:
        return len(self._paths)


def _read_connectomes_file(path: str) -> dict[str, Connectome]:
    return {
        name: Connectome(**stored | {"atlas": _atlas(stored["atlas"]), "notes": tuple(stored["notes"])})
        for name, stored in _read(path, "connectomes").items()
    }


def _atlas_fields(atlas: Atlas) -> dict[str, Any]:
    """Not ``vars``: a saved model's atlas leaves some fields at their defaults."""
    return {field.name: getattr(atlas, field.name) for field in fields(atlas)}


def _atlas(stored: dict[str, Any]) -> Atlas:
    # The coordinates are copied, since an atlas would otherwise keep its whole file mapped.
    coordinates = None if stored["coordinates"] is None else stored["coordinates"].copy()
    return Atlas(stored["name"], tuple(stored["regions"]), coordinates, tuple(stored["network_labels"]))


def _read(path: str | Path, kind: str) -> Any:
    content = read_archive(path)
    if kind not in content:
        raise InputError(f"{path} holds {next(iter(content))}, not {kind}. Check which output is connected.")
    return content[kind]
