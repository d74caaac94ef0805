"""The format of the files that nodes pass to each other: JSON and raw arrays, with no pickle.

An archive has three parts::

    bids-connharm archive 1 DIGEST    a line with the format's version, and a digest of the other two parts
    JSON                              a line, in which each array is replaced by its type, shape and offset
    arrays                            each at a multiple of 64 bytes

Arrays are memory-mapped on reading, so a node loads only the rows that it uses.
"""

import json
import mmap
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import pandas as pd
import xxhash

from bids_connharm.core.edges import blocks
from bids_connharm.core.errors import InputError
from bids_connharm.workflows.mapping import map_file

SIGNATURE = b"bids-connharm archive 1 "
ALIGNMENT = 64  # In bytes. numpy is slower on arrays that are not aligned.
KIND = "__kind__"  # The key that marks a JSON object as an array, a table or pandas' NA.


def write_archive(path: Path, content: dict[str, Any]) -> Path:
    """Store JSON values, arrays and DataFrames, nested in any way. A DataFrame's index is not kept."""
    encoder = _Encoder()
    description = json.dumps(content, default=encoder.encode).encode() + b"\n"
    digest = xxhash.xxh3_128(description)
    for piece in chain.from_iterable(map(_pieces, encoder.buffers)):
        digest.update(piece)
    # Written aside, since the arrays may be mapped from the file that is being replaced.
    draft = path.with_name(f"{path.name}.part")
    with draft.open("wb") as file:
        file.write(SIGNATURE + digest.hexdigest().encode() + b"\n" + description)
        for buffer in encoder.buffers:
            file.write(bytes(_aligned(file.tell()) - file.tell()))
            file.writelines(_pieces(buffer))
    return draft.replace(path)


def read_archive(path: str | Path) -> dict[str, Any]:
    """Undo ``write_archive``; tuples come back as lists. The arrays of a large archive are read-only."""
    with Path(path).open("rb") as file:
        _read_digest(file)
        description = file.readline()
        start = _aligned(file.tell())
        decoder = _Decoder(map_file(file), start)
    try:
        return json.loads(description, object_hook=decoder.decode)
    except ValueError as error:
        raise InputError(f"{path} is damaged ({error}). Delete it, and write it again.") from error


def archive_digest(path: str | Path) -> str:
    """A text that changes whenever the archive's content does. Only the first line is read."""
    with Path(path).open("rb") as file:
        return _read_digest(file)


def _read_digest(file: BinaryIO) -> str:
    if file.read(len(SIGNATURE)) != SIGNATURE:
        raise InputError(
            f"{file.name} is not a file of bids-connharm's workflows. Make a cohort file with LoadCohort or "
            "write_cohort_file."
        )
    return file.readline().decode().strip()


def _pieces(buffer: memoryview) -> Iterator[memoryview]:
    """Between pieces, the pages of a mapped array can be released."""
    return (buffer[piece] for piece in blocks(len(buffer), 1))


def _aligned(position: int) -> int:
    return position + -position % ALIGNMENT


class _Encoder:
    """Describes in JSON the values that JSON lacks, and collects the bytes of the arrays."""

    def __init__(self) -> None:
        self.buffers: list[memoryview] = []
        self.offset = 0

    def encode(self, value: Any) -> Any:
        if isinstance(value, np.ndarray) and value.dtype != object:
            return self._array(value)
        if isinstance(value, pd.DataFrame):
            return {
                KIND: "table",
                "columns": [[name, _encode_column(cells)] for name, cells in value.items()],
            }
        if isinstance(value, np.generic):
            return value.item()
        if value is pd.NA:
            return {KIND: "NA"}
        raise InputError(
            f"The value {value!r} is a {type(value).__name__}, which cannot be passed between nodes. "
            "Convert its column to numbers or text."
        )

    def _array(self, array: np.ndarray) -> dict[str, Any]:
        order: Any = "F" if np.isfortran(array) else "C"  # The order can change the rounding of a sum.
        layout = {"dtype": array.dtype.str, "shape": array.shape, "order": order, "offset": self.offset}
        self.buffers.append(array.ravel(order).view(np.uint8).data)
        self.offset = _aligned(self.offset + array.nbytes)
        return {KIND: "array", **layout}


class _Decoder:
    """Undoes ``_Encoder`` for a mapped file, whose arrays begin at ``start``."""

    def __init__(self, mapped: mmap.mmap, start: int) -> None:
        self.mapped, self.start = mapped, start

    def decode(self, stored: dict[str, Any]) -> Any:
        match stored.get(KIND):
            case "array":
                size = int(np.prod(stored["shape"]))
                flat = np.frombuffer(self.mapped, stored["dtype"], size, self.start + stored["offset"])
                return flat.reshape(stored["shape"], order=stored["order"])
            case "table":
                return pd.DataFrame({name: _decode_column(column) for name, column in stored["columns"]})
            case "NA":
                return pd.NA
        return stored


def _encode_column(cells: pd.Series | pd.Index) -> dict[str, Any]:
    if isinstance(cells.dtype, pd.CategoricalDtype):
        categorical = pd.Categorical(cells)
        categories = _encode_column(categorical.categories)
        return {"codes": categorical.codes, "categories": categories, "ordered": categorical.ordered}
    if isinstance(cells.dtype, np.dtype):
        values = cells.tolist() if cells.dtype == object else cells.to_numpy()
        return {"dtype": str(cells.dtype), "values": values}
    codes, distinct = pd.factorize(cells)  # Text and nullable types; -1 is missing.
    codes = codes.astype(np.min_scalar_type(-1 - len(distinct)))
    return {"dtype": str(cells.dtype), "values": distinct.tolist(), "codes": codes}


def _decode_column(column: dict[str, Any]) -> pd.Series:
    if "categories" in column:
        values = _decode_column(column["categories"])
        dtype = pd.CategoricalDtype(pd.Index(values, values.dtype), column["ordered"])
        return pd.Series(pd.Categorical.from_codes(column["codes"].copy(), dtype=dtype))
    values = pd.Series(column["values"], dtype=column["dtype"])
    if "codes" in column:
        return pd.Series(values.array.take(column["codes"], allow_fill=True))
    return values
