"""How the output folder's JSON files and tables are written, and read back unchanged."""

import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import orjson
import pandas as pd

from bids_connharm.core.edges import blocks

MISSING = "n/a"  # How BIDS marks a missing value in a table.
# A spreadsheet takes a cell that starts with one of these characters for a formula, unless an apostrophe
# comes first. Apostrophes that are there already are matched too, so that adding one can be undone.
FORMULA_START = re.compile(r"'*[=+\-@\t\r]")
NEGATIVE_NUMBER = re.compile(r"-(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?")
NEEDS_QUOTES = re.compile(r'["\t\r\n]')
BLOCK_CELLS = 2**18  # About how many cells of a table are in memory as text at a time.


def json_bytes(content: Any) -> bytes:
    options = orjson.OPT_INDENT_2 | orjson.OPT_SERIALIZE_NUMPY | orjson.OPT_APPEND_NEWLINE
    return orjson.dumps(content, default=str, option=options)


def read_output_json(path: Path) -> dict[str, Any]:
    """Read a JSON file of the output folder. One that is absent or damaged is empty."""
    try:
        content = orjson.loads(path.read_bytes())
    except (FileNotFoundError, NotADirectoryError, orjson.JSONDecodeError):
        return {}
    return content if isinstance(content, dict) else {}


def escape_formula(text: str) -> str:
    """Put an apostrophe before text that a spreadsheet would take for a formula."""
    return f"'{text}" if FORMULA_START.match(text) and not NEGATIVE_NUMBER.fullmatch(text) else text


def unescape_formula(text: str) -> str:
    return text.removeprefix("'") if FORMULA_START.match(text) else text


def quoted(text: str) -> str:
    """Text as one cell of a TSV table."""
    return '"' + text.replace('"', '""') + '"' if NEEDS_QUOTES.search(text) else text


def write_output_table(table: pd.DataFrame, file: BinaryIO, header: bool = True) -> None:
    """Write a TSV table, in which no text is a formula and empty text counts as missing."""
    escaped = _with_text_changed(table, lambda text: escape_formula(text) or MISSING)
    if header:
        file.write(_lines([map(quoted, escaped.columns)]))
    for rows in blocks(len(table), len(table.columns), BLOCK_CELLS):
        file.write(_lines(zip(*(_cells(column) for _, column in escaped.iloc[rows].items()), strict=True)))


def _lines(rows: Iterable[Iterable[str]]) -> bytes:
    return "\n".join([*map("\t".join, rows), ""]).encode()


def _cells(column: pd.Series) -> list[str]:
    """The cells as ``to_csv`` would write them, several times faster."""
    if column.dtype in (np.float32, np.float64):
        return _float_cells(np.ascontiguousarray(column))
    # Among objects, 1, 1.0 and True would count as one value. A missing value has the code -1.
    codes, distinct = pd.factorize(column.astype(str) if column.dtype == object else column)
    return np.array([*map(quoted, distinct.astype(str)), MISSING], object)[codes].tolist()


def _float_cells(values: np.ndarray) -> list[str]:
    cells = orjson.dumps(values, option=orjson.OPT_SERIALIZE_NUMPY)[1:-1].decode()
    texts = cells.replace("null", MISSING).split(",")
    # orjson has no infinity, and writes small numbers with leading zeros that cost pandas' reader digits.
    sizes, limit = np.abs(values), 10 ** np.finfo(values.dtype).precision
    for row in np.flatnonzero((sizes >= limit) | ((sizes > 0) & (sizes <= 1e-4))):
        texts[row] = str(values[row])
    return texts


def read_output_table(path: Path, text: Iterable[str] | None = None) -> pd.DataFrame:
    """Read a table of the output folder, with its labels as they were before they were escaped.

    The ``text`` columns, by default all, stay text even where they read ``007`` or ``NA``.
    """
    dtype = str if text is None else dict.fromkeys(map(escape_formula, text), str)
    table = pd.read_csv(path, sep="\t", dtype=dtype, na_values=[MISSING], keep_default_na=False)
    return _with_text_changed(table, unescape_formula)


def _with_text_changed(table: pd.DataFrame, change: Callable[[str], str]) -> pd.DataFrame:
    """Apply ``change`` to the headers, and to each distinct text in the cells."""
    changed = table.set_axis([change(str(name)) for name in table], axis=1)
    for position, (_, cells) in enumerate(table.items()):
        distinct = [] if cells.dtype.kind in "biuf" else cells.unique()
        changes = {text: change(text) for text in distinct if isinstance(text, str) and change(text) != text}
        if changes:
            changed.isetitem(position, [changes.get(cell, cell) for cell in cells])
    return changed


def text_columns(table: pd.DataFrame) -> list[str]:
    kinds = {column: pd.api.types.infer_dtype(values) for column, values in table.items()}
    return [column for column, kind in kinds.items() if kind in ("string", "categorical")]
