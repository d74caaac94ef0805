"""Write and remove the files of an output folder, each whole or not at all."""

import contextlib
import os
import shutil
import uuid
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path, PurePath
from typing import BinaryIO

# The hidden folder, in the output folder, of partly written files, staged files and the work folder.
STATE_FOLDER = ".connharm"


@dataclass(frozen=True)
class OutputFolder:
    """The output folder as one run sees it. Files are written in the run's scratch folder, then moved.

    A file's name is its path relative to ``root``.
    """

    root: Path
    scratch: Path

    @classmethod
    def of_run(cls, root: Path, run_name: str) -> "OutputFolder":
        return cls(root, root / STATE_FOLDER / "scratch" / run_name)

    @property
    def staged(self) -> "OutputFolder":
        """Where files wait, under their final names, until a group run has all of its results."""
        return OutputFolder(self.root / STATE_FOLDER / "staged", self.scratch)

    def clear_scratch(self) -> None:
        shutil.rmtree(self.scratch, ignore_errors=True)

    def names(self) -> set[str]:
        """Every file in the folder, whoever wrote it."""
        start = len(f"{self.root}/")  # pathlib takes several times as long.
        return {f"{folder}/{name}"[start:] for folder, _, names in os.walk(self.root) for name in names}

    def has(self, name: str) -> bool:
        return (self.root / name).is_file()

    @contextlib.contextmanager
    def open(self, name: str) -> Iterator[BinaryIO]:
        """A file that appears under its name when it is complete, or not at all."""
        self.scratch.mkdir(parents=True, exist_ok=True)
        draft = self.scratch / uuid.uuid4().hex
        try:
            with draft.open("wb") as file:
                yield file
            self.move_in(draft, name)
        finally:
            draft.unlink(missing_ok=True)

    def write(self, files: Mapping[str, bytes]) -> None:
        for name, content in files.items():
            with self.open(name) as file:
                file.write(content)

    def move_in(self, source: Path, name: str) -> None:
        path = self.root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        source.replace(path)

    def remove(self, names: Iterable[str]) -> None:
        """Delete these files, and the folders that they leave empty."""
        # In reverse order a matrix goes before its sidecar, by which it is known to be ours.
        for name in map(PurePath, sorted(names, reverse=True)):
            if name.is_absolute() or ".." in name.parts:  # An edited list must not lead out of the folder.
                continue
            (self.root / name).unlink(missing_ok=True)
            with contextlib.suppress(OSError):
                for folder in name.parents[:-1]:
                    (self.root / folder).rmdir()
