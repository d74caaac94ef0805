"""List the files of raw datasets and their derivatives: every folder that holds ``sub-*`` folders."""

import os
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from operator import attrgetter
from pathlib import Path

from bids_connharm.core.errors import InputError
from bids_connharm.core.messages import Log, Skipped
from bids_connharm.io.files import read_json
from bids_connharm.io.layout.entities import (
    SCAN_ENTITIES,
    bare_label,
    parse_entities,
    scan_entities,
    split_session,
)
from bids_connharm.io.tables import find_table

# The last is MRtrix3_connectome's.
DATATYPE_FOLDERS = {"anat", "dwi", "func", "connectome"}
# Hidden folders, those that BIDS sets aside, and the large working folders of other programs.
NEVER_SEARCHED = re.compile(r"\..*|sourcedata|code|logs?|work|atlases|(freesurfer|fastsurfer|nipype).*|.*_wf")
# How many levels below the study's folder a pipeline's output is looked for.
MAX_DEPTH = 5


@dataclass(slots=True, eq=False)
class File:
    """A file of one subject, or a sidecar at the top of a folder.

    Attributes
    ----------
    location
        Its path as text, since making a Path for every file would slow the walk.
    subject, session
        Labels without ``sub-`` and ``ses-``.
    tail
        Its name after the subject and session, such as ``_task-rest_bold.json``.
    entities
        Those in ``tail``.
    """

    folder: "Folder" = field(repr=False)
    location: str
    subject: str | None
    session: str | None
    datatype: str | None
    tail: str
    entities: Mapping[str, str]

    @property
    def path(self) -> Path:
        return Path(self.location)

    @property
    def scan(self) -> tuple[str | None, ...]:
        """The values of the entities that tell the scans of one session apart."""
        return scan_entities(self.entities)

    def applies_to(self, other: "File") -> bool:
        """Whether this file can describe the scan of ``other``: no scan entity or hash conflicts."""
        ours, theirs = self.entities, other.entities
        return self.session in (None, other.session) and all(
            ours[name] == theirs[name] for name in (*SCAN_ENTITIES, "hash") if name in ours and name in theirs
        )

    def is_more_specific_than(self, other: "File") -> bool:
        """Whether this file has a scan entity, such as a run, that ``other`` lacks."""
        return any(name in self.entities and name not in other.entities for name in SCAN_ENTITIES)


@dataclass(eq=False)
class Folder:
    """One pipeline's output, or a raw dataset.

    Attributes
    ----------
    name
        What it is called in messages and by ``--workflow``.
    dataset
        The root of the raw dataset that its participants belong to.
    pipeline, version
        From its ``dataset_description.json``; empty where that does not say.
    files
        By subject. The sidecars at its top are under None.
    """

    root: Path
    name: str
    dataset: Path
    is_bids_dir: bool = False
    pipeline: str = ""
    version: str = ""
    files: dict[str | None, list[File]] = field(default_factory=dict, repr=False)

    def files_ending_in(self, *endings: str) -> Iterator[File]:
        """The subjects' files whose names end in one of these ways."""
        of_subjects = (files for subject, files in self.files.items() if subject)
        return (file for files in of_subjects for file in files if file.tail.endswith(endings))

    def applicable_files(self, scan: File, *endings: str) -> list[File]:
        """The files that apply to a scan by BIDS's inheritance principle, the most general first."""
        files = (*self.files.get(None, ()), *self.files.get(scan.subject, ()))
        found = [file for file in files if file.tail.endswith(endings) and file.applies_to(scan)]
        return sorted(found, key=lambda file: (bool(file.subject), bool(file.session), len(file.entities)))

    def associated_file(self, scan: File, *endings: str) -> Path | None:
        """The most specific file that applies to the whole scan, and not to one run concatenated in it."""
        for file in reversed(self.applicable_files(scan, *endings)):
            if not file.is_more_specific_than(scan):
                return file.path
        return None


def find_folders(bids_dir: Path, derivatives: tuple[str, ...], ignore: Path | None, log: Log) -> list[Folder]:
    """``bids_dir``, then the folders of subjects below it or below each ``[NAME=]PATH`` given."""
    main = Folder(bids_dir, bids_dir.name, bids_dir, is_bids_dir=True)
    folders = {bids_dir.resolve(): main}
    ignore = ignore.resolve() if ignore else None
    for name, top in [_parse_derivative(given) for given in derivatives] or [("", bids_dir)]:
        if ignore and top.resolve().is_relative_to(ignore):
            raise InputError(f"{top} is read, and would be written to as well. Use another output folder.")
        for root in _folders_with_subjects(top, ignore, log, MAX_DEPTH):
            label = name if name and root == top else "/".join(filter(None, [name, root.name]))
            folder = folders.setdefault(root.resolve(), Folder(root, label, _dataset_of(root, bids_dir)))
            if not folder.files:
                index_folder(folder, log)
    datasets = {folder.dataset for folder in folders.values() if folder.files and folder is not main}
    if len(datasets) == 1 and not main.files and find_table(bids_dir, "participants").exists():
        # With nothing to pool, the table of bids_dir describes the people, wherever their files lie.
        for folder in folders.values():
            folder.dataset = bids_dir
    return list(folders.values())


def dataset_names(derivatives: tuple[str, ...], bids_dir: Path) -> dict[Path, str]:
    """The name that ``--derivatives NAME=PATH`` gives each dataset, by its root.

    Naming one of the derivatives of ``bids_dir`` names that folder only, not the dataset.
    """
    names = {}
    for name, path in map(_parse_derivative, derivatives):
        dataset = _dataset_of(path, bids_dir)
        if name and (dataset != bids_dir or path.samefile(bids_dir)):
            names[dataset] = name
    return names


def index_folder(folder: Folder, log: Log) -> Folder:
    """Fill in a folder's files and the pipeline that wrote them, and return it."""
    with suppress(InputError, LookupError, TypeError):
        description = read_json(folder.root / "dataset_description.json")
        # PipelineDescription is the older field. QSIRecon copies it from QSIPrep unchanged.
        writer = (description.get("GeneratedBy") or [description["PipelineDescription"]])[0]
        folder.pipeline, folder.version = str(writer["Name"]), str(writer["Version"]).lstrip("v")
    for entry in _visible_entries(folder.root, log):
        if _is_subject(entry.name) and entry.is_dir():
            subject = bare_label(entry.name, "sub")
            folder.files.setdefault(subject, []).extend(_subject_files(folder, entry, subject, log))
        elif entry.name.endswith((".json", ".bval")):
            tail = f"_{entry.name}"
            file = File(folder, entry.path, None, None, None, tail, parse_entities(tail))
            folder.files.setdefault(None, []).append(file)
    return folder


def _is_subject(name: str) -> bool:
    return name.startswith("sub-")


def _subject_files(folder: Folder, top: os.DirEntry[str], subject: str, log: Log) -> Iterator[File]:
    """The files in a subject's folder, in its sessions, and at any depth below their datatype folders."""
    own_starts = (f"{top.name}_", f"{top.name}.")
    # Each folder to list, with its session and datatype. The list grows as it is walked.
    to_list: list[tuple[str, str | None, str | None]] = [(top.path, None, None)]
    for location, session, datatype in to_list:
        for entry in _visible_entries(location, log):
            name = entry.name
            if entry.is_dir():
                if datatype or name in DATATYPE_FOLDERS:
                    to_list.append((entry.path, session, datatype or name))
                elif name.startswith("ses-"):
                    to_list.append((entry.path, bare_label(name, "ses"), None))
                continue
            if name.startswith(own_starts):
                session_in_name, tail = split_session(name.removeprefix(top.name))
            elif _is_subject(name):
                reason = "It is named after another participant than its folder."
                log.skipped.append(Skipped(entry.path, reason))
                continue
            else:
                session_in_name, tail = None, f"_{name}"
            own_session = session or session_in_name
            yield File(folder, entry.path, subject, own_session, datatype, tail, parse_entities(tail))


def _visible_entries(location: str | Path, log: Log) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(location) as entries:
            return sorted([entry for entry in entries if entry.name[0] != "."], key=attrgetter("name"))
    except OSError as error:
        reason = f"The folder cannot be read: {error.strerror}."
        log.skipped.append(Skipped(str(location), reason, failed=True))
        return []


def _folders_with_subjects(top: Path, ignore: Path | None, log: Log, depth: int) -> Iterator[Path]:
    subfolders = [entry.name for entry in _visible_entries(top, log) if entry.is_dir()]
    if any(map(_is_subject, subfolders)):
        yield top
    if depth == 0:
        return
    for name in subfolders:
        if not _is_subject(name) and not NEVER_SEARCHED.fullmatch(name) and (top / name).resolve() != ignore:
            yield from _folders_with_subjects(top / name, ignore, log, depth - 1)


def _parse_derivative(given: str) -> tuple[str, Path]:
    """The name, which may be empty, and the folder in ``[NAME=]PATH``."""
    name, path = given.split("=", 1) if re.match(r"[\w.-]+=", given) else ("", given)
    if not Path(path).is_dir():
        raise InputError(f"--derivatives names {path}, which is not a folder.")
    return name, Path(os.path.abspath(path))  # noqa: PTH100 - links stay as given


def _dataset_of(root: Path, bids_dir: Path) -> Path:
    """The nearest raw dataset with a participants table that holds this folder, or else ``bids_dir``."""
    for folder in (root, *root.parents):
        if folder.resolve() == bids_dir.resolve():
            break
        if find_table(folder, "participants").exists() and _is_raw_dataset(folder):
            return folder
    return bids_dir


def _is_raw_dataset(folder: Path) -> bool:
    with suppress(InputError):
        description = read_json(folder / "dataset_description.json")
        if str(description.get("DatasetType")).startswith("derivative"):
            return False
    return folder.parent.name != "derivatives"
