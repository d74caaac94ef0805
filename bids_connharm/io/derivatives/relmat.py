"""A connectome as a labelled ``relmat.tsv`` and its JSON sidecar."""

from collections.abc import Iterable, Mapping
from functools import lru_cache
from pathlib import PurePath
from typing import Any

import numpy as np
import orjson

from bids_connharm.core.connectome import Connectome
from bids_connharm.io.derivatives.encoding import MISSING, escape_formula, json_bytes, quoted

MAX_EXACT_INTEGER = 2**53  # Up to here, double precision holds every whole number.
# Every release's sidecars have these fields, and no other program's have them all.
OWN_FIELDS = {"RelationshipMeasure", "Modality", "Atlas", "Measure", "Notes", "Facts", "Site"}
# After tractography, this field holds a JPEG in base 64 of the atlas on the scan, for the report.
OVERLAY_FIELD = "AtlasOverlay"


def relmat_name(stem: str, stage: str, extension: str = "tsv") -> str:
    """The file of a connectome at the stage "assembled" or "harmonized"."""
    return f"{stem}_desc-{stage}_relmat.{extension}"


def relmat_names(stems: Iterable[str], stage: str) -> set[str]:
    """The matrices and their sidecars."""
    return {relmat_name(stem, stage, extension) for stem in stems for extension in ("json", "tsv")}


def relmat_files(stem: str, stage: str, connectome: Connectome, **fields: Any) -> dict[str, bytes]:
    """The name and content of both files. The sidecar comes first, since it marks the matrix as ours."""
    name = relmat_name(stem, stage)
    content = sidecar(connectome, MatrixFile=PurePath(name).name, **fields)
    return {relmat_name(stem, stage, "json"): json_bytes(content), name: relmat_bytes(connectome)}


def is_own_sidecar(content: Mapping[str, Any], matrix_name: str) -> bool:
    """Whether we wrote this sidecar for this matrix. A user's renamed copy names another matrix."""
    file_name = PurePath(matrix_name).name
    return OWN_FIELDS.issubset(content) and content.get("MatrixFile", file_name) == file_name


def relmat_bytes(connectome: Connectome) -> bytes:
    """A labelled square table, each number in the fewest digits that read back exactly."""
    matrix = np.ascontiguousarray(connectome.matrix(), float)
    if ((matrix == matrix.round()) & (matrix < MAX_EXACT_INTEGER)).all():
        matrix = matrix.astype(np.int64)
    # orjson formats numbers much faster than pandas, so its [[a,b],[c,d]] is turned into rows.
    cells = orjson.dumps(matrix, option=orjson.OPT_SERIALIZE_NUMPY)
    if matrix.dtype == float:
        cells = cells.replace(b".0,", b",").replace(b".0]", b"]").replace(b"null", MISSING.encode())
    cells = cells.replace(b",", b"\t")
    names = _region_cells(connectome.atlas.regions)
    rows = map(b"\t".join, zip(names, cells[2:-2].split(b"]\t["), strict=True))
    return b"\n".join([b"\t".join([b"Node", *names]), *rows, b""])


@lru_cache(maxsize=4)
def _region_cells(regions: tuple[str, ...]) -> list[bytes]:
    return [quoted(escape_formula(region)).encode() for region in regions]


def sidecar(connectome: Connectome, **fields: Any) -> dict[str, Any]:
    """The sidecar's content, with any further ``fields``."""
    content = {
        "RelationshipMeasure": connectome.measure,
        "Weighted": True,
        "Directed": False,
        "ValidDiagonal": False,
        "StorageFormat": "Full",
        "Modality": connectome.modality,
        "Atlas": connectome.atlas.name,
        "Measure": connectome.measure,
        "Notes": connectome.notes,
        "Facts": connectome.metadata,
        **fields,
    }
    if connectome.atlas.coordinates is not None:
        content["Coordinates"] = connectome.atlas.coordinates.tolist()
    return content
