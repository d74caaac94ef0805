"""BIDS URIs, by which a sidecar's ``Sources`` name the files that its matrix was made from."""

import re
from collections.abc import Iterable
from functools import cache
from pathlib import Path
from urllib.parse import quote

import xxhash

from bids_connharm.io.derivatives.dataset import DESCRIPTION_FILE
from bids_connharm.io.derivatives.relmat import relmat_name


def assembled_uri(stem: str) -> str:
    """The URI of an assembled matrix of the output folder itself."""
    return f"bids::{quote(relmat_name(stem, 'assembled'))}"


class InputDatasets:
    """Finds the dataset of each input file of a study.

    A dataset's name is that of its folder with a hash of the folder's path. So runs that share an output
    folder agree on the names without knowing of each other, and no name ever stands for two folders.
    """

    def __init__(self, bids_dir: Path) -> None:
        self.bids_dir = _without_steps_up(bids_dir)
        self._dataset_of = cache(self._find_dataset)

    def uris(self, files: Iterable[Path]) -> list[str]:
        """The ``Sources`` of a matrix that was made from these files."""
        return [
            f"bids:{_dataset_name(root)}:{quote(bytes(file.relative_to(root)))}"
            for file, root in self._roots(files).items()
        ]

    def links(self, files: Iterable[Path]) -> dict[str, str]:
        """The ``DatasetLinks`` that resolve the URIs of these files."""
        return {_dataset_name(root): root.as_uri() for root in set(self._roots(files).values())}

    def _roots(self, files: Iterable[Path]) -> dict[Path, Path]:
        """Each file's dataset or, for one outside any, such as a lone atlas table, its own folder."""
        paths = (_without_steps_up(file.parent) / file.name for file in files)
        return {path: self._dataset_of(path.parent) or path.parent for path in paths}

    def _find_dataset(self, folder: Path) -> Path | None:
        """The nearest folder that is the study or has a description, or else the one above ``sub-*``."""
        if folder == self.bids_dir or (folder / DESCRIPTION_FILE).is_file():
            return folder
        if folder == folder.parent:
            return None
        return self._dataset_of(folder.parent) or (folder.parent if folder.name.startswith("sub-") else None)


def _dataset_name(root: Path) -> str:
    name = re.sub(r"[^\w.-]+", "_", root.name, flags=re.ASCII)
    return f"{name}-{xxhash.xxh32_hexdigest(bytes(root))}"


def _without_steps_up(folder: Path) -> Path:
    """Symbolic links stay as given, unless the meaning of a ``..`` depends on them."""
    return folder.resolve() if ".." in folder.parts else folder
