"""One participant's files in the output folder."""

import os
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from itertools import product
from pathlib import Path, PurePath
from typing import Any, Literal, NamedTuple, get_args

import pandas as pd

from bids_connharm.io.derivatives.encoding import (
    json_bytes,
    read_output_json,
    read_output_table,
    write_output_table,
)
from bids_connharm.io.derivatives.folder import OutputFolder
from bids_connharm.io.derivatives.relmat import is_own_sidecar, relmat_name, relmat_names
from bids_connharm.io.layout.entities import DATATYPES, entities_after_subject

SCAN_COLUMNS = ["session_id", "task", "run"]
Problem = Literal["flags", "failures", "overlays"]
PREDICTIONS_HEADER = "\t".join([*SCAN_COLUMNS, "source", "predicted"])
# A report is known as ours by this pattern, in which the study's name may follow the participant's.
REPORT_TITLE = re.compile("<title>([^<]*?) \N{MIDDLE DOT} [^<]*bids-connharm</title>".encode())
HEAD_BYTES = 2048  # The header of a table, or the title of a report, is within these.


class SessionTask(NamedTuple):
    """The unit in which results are replaced. Each part is empty where a scan has none; SC has no task."""

    session_id: str
    task: str

    @classmethod
    def of(cls, name: str) -> "SessionTask":
        """Read it from the name of one of our files."""
        entities = entities_after_subject(PurePath(name).name)
        session = entities.get("session")
        return cls(f"ses-{session}" if session else "", entities.get("task", ""))


ScanFilter = Callable[[SessionTask], bool]


def participants_in(output: OutputFolder) -> list[str]:
    """The participants who have a folder or a report, whoever wrote it."""
    paths = output.root.glob("sub-*")
    return sorted({path.stem for path in paths if path.is_dir() or path.suffix == ".html"})


class ParticipantFiles:
    """The files that we wrote for a participant. They are known by their place, name and content.

    A stem is a connectome's path without its stage and suffix, and equals the id of its source.
    ``elsewhere`` gives the folder of those assembled matrices, by stem, that are not in ``output``.
    """

    def __init__(
        self, output: OutputFolder, participant_id: str, elsewhere: Mapping[str, OutputFolder] | None = None
    ) -> None:
        self.output, self.participant_id, self.elsewhere = output, participant_id, elsewhere or {}
        self._report_name = f"{participant_id}.html"
        self._predictions_name = self._name("predictions.tsv")

    def names(self) -> set[str]:
        names = {self._name(f"{kind}.json") for kind in get_args(Problem) if self.problems(kind)}
        if self._has_predictions():
            names.add(self._predictions_name)
        if self._has_report():
            names.add(self._report_name)
        for stage in ("assembled", "harmonized"):
            names |= relmat_names(self._sidecars(stage), stage)
        return names

    def stems(self) -> list[str]:
        """The connectomes that have been written, averages of runs included."""
        stems = {*self._sidecars("assembled"), *self.elsewhere}
        return sorted(stem for stem in stems if self.path(stem, "assembled").is_file())

    def source_stems(self) -> list[str]:
        """The connectomes that were assembled from a source of their own, and are not averages of runs."""
        return [stem for stem, sidecar in self._sidecars("assembled").items() if "Fingerprint" in sidecar]

    def path(self, stem: str, stage: str) -> Path:
        folder = self.elsewhere.get(stem, self.output) if stage == "assembled" else self.output
        return folder.root / relmat_name(stem, stage)

    def sidecar(self, stem: str, stage: str) -> dict[str, Any]:
        """A matrix's sidecar. It is empty if the file is absent, damaged or not ours."""
        content = read_output_json(self.path(stem, stage).with_suffix(".json"))
        return content if is_own_sidecar(content, relmat_name(stem, stage)) else {}

    def write_matrices(self, files: Mapping[str, bytes]) -> None:
        """Write matrices and their sidecars, so that no sidecar is ever beside an earlier matrix."""
        for name in files:
            if name.endswith(".tsv"):
                (self.output.root / name).unlink(missing_ok=True)
        self.output.write(files)

    def remove_assembled(self, stems: Collection[str]) -> None:
        """Remove these matrices, and the results of their task or, for SC, of their session."""
        changed = set(map(SessionTask.of, stems))

        def is_stale(scan: SessionTask) -> bool:
            return scan in changed or SessionTask(scan.session_id, "") in changed

        self.remove_results(is_stale, "out_of_fold", "model")
        self.write_problems("flags", {}, replacing=is_stale)
        if self._has_report():
            self.output.remove([self._report_name])
        self.output.remove(relmat_names(stems, "assembled"))

    def remove_results(self, is_stale: ScanFilter, *sources: str) -> None:
        """Remove the matrices made from some scans, and their predictions from these ``sources``."""
        averages = self._sidecars("assembled").keys() - self.source_stems()
        names = relmat_names(averages, "assembled") | relmat_names(self._sidecars("harmonized"), "harmonized")
        self.output.remove(name for name in names if is_stale(SessionTask.of(name)))
        self._store_predictions(self._predictions_without(is_stale, sources))

    def problems(self, kind: Problem) -> dict[str, Any]:
        """By stem: the QC flags, the reason for a failure, or the picture of a failed scan's atlas."""
        problems = read_output_json(self.output.root / self._name(f"{kind}.json"))
        return problems if all(stem.startswith(f"{self.participant_id}/") for stem in problems) else {}

    def write_problems(self, kind: Problem, new: Mapping[str, object], replacing: ScanFilter) -> None:
        """Replace the entries of some scans with ``new``, and keep those of the others."""
        earlier, name = self.problems(kind), self._name(f"{kind}.json")
        problems = {stem: text for stem, text in earlier.items() if not replacing(SessionTask.of(stem))}
        problems.update(new)
        if problems:
            self.output.write({name: json_bytes(problems)})
        elif earlier:
            self.output.remove([name])

    def predictions(self) -> pd.DataFrame | None:
        if not self._has_predictions():
            return None
        path = self.output.root / self._predictions_name
        has_classes = b"\tprobability_" in path.read_bytes()
        return read_output_table(path, [*SCAN_COLUMNS, "predicted"] if has_classes else SCAN_COLUMNS)

    def write_predictions(self, scans: pd.DataFrame, predictions: pd.DataFrame, source: str) -> None:
        """Replace these scans' rows from this source, "out_of_fold" or "model", and keep all others."""
        rows = scans.reindex(columns=SCAN_COLUMNS).assign(source=source)
        replaced = set(_session_tasks(rows))
        others = self._predictions_without(lambda scan: scan in replaced, [source])
        self._store_predictions(others, pd.concat([rows, predictions.set_axis(rows.index)], axis=1))

    def write_report(self, html: str) -> Path:
        self.output.write({self._report_name: html.encode()})
        return self.output.root / self._report_name

    def _predictions_without(self, is_stale: ScanFilter, sources: Collection[str]) -> pd.DataFrame:
        if not self._has_predictions():
            return pd.DataFrame()
        # As text, since parsing a number and writing it again may change its last digit.
        rows = read_output_table(self.output.root / self._predictions_name)
        stale = [is_stale(scan) for scan in _session_tasks(rows)]
        return rows[~(rows["source"].isin(sources).to_numpy() & stale)]

    def _store_predictions(self, *parts: pd.DataFrame) -> None:
        # A class that only the removed rows had loses its column.
        tables = [part.drop(columns=_unused_classes(part)) for part in parts if len(part)]
        if tables:
            with self.output.open(self._predictions_name) as file:
                write_output_table(pd.concat(tables), file)
        elif self._has_predictions():
            self.output.remove([self._predictions_name])

    def _sidecars(self, stage: str) -> dict[str, dict[str, Any]]:
        """Our sidecars of a stage in ``output``, by stem."""
        sidecars = {stem: self.sidecar(stem, stage) for stem in self._stems_on_disk(stage)}
        return {stem: sidecar for stem, sidecar in sidecars.items() if sidecar}

    def _stems_on_disk(self, stage: str) -> Iterator[str]:
        root, person, ending = self.output.root, self.participant_id, relmat_name("", stage, "json")
        sessions = [[person, name] for name in _names_in(f"{root}/{person}") if name.startswith("ses-")]
        for levels, datatype in product([[person], *sessions], DATATYPES.values()):
            folder, start = "/".join([*levels, datatype]), "_".join([*levels, ""])
            for name in _names_in(f"{root}/{folder}"):
                if name.startswith(start) and name.endswith(ending):
                    yield f"{folder}/{name.removesuffix(ending)}"

    def _has_predictions(self) -> bool:
        return self._head(self._predictions_name).startswith(PREDICTIONS_HEADER.encode())

    def _has_report(self) -> bool:
        return self.participant_id.encode() in REPORT_TITLE.findall(self._head(self._report_name))

    def _head(self, name: str) -> bytes:
        if not self.output.has(name):
            return b""
        with (self.output.root / name).open("rb") as file:
            return file.read(HEAD_BYTES)

    def _name(self, ending: str) -> str:
        return f"{self.participant_id}/{self.participant_id}_{ending}"


def _names_in(folder: str) -> list[str]:
    """What a folder holds, if it can be read. pathlib takes several times as long."""
    try:
        return os.listdir(folder)  # noqa: PTH208
    except (FileNotFoundError, NotADirectoryError, PermissionError):
        return []


def _session_tasks(rows: pd.DataFrame) -> list[SessionTask]:
    return list(map(SessionTask, rows["session_id"].fillna(""), rows["task"].fillna("")))


def _unused_classes(rows: pd.DataFrame) -> list[str]:
    unused = [name for name in rows if name.startswith("probability_") and not rows[name].count()]
    return unused if unused and rows["predicted"].count() else []
