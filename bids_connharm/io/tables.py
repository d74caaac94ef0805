"""The reader of text tables with a header: study tables, atlas tables, quality tables and edge lists."""

import csv
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple

import numpy as np

from bids_connharm.core.columns import role_of
from bids_connharm.core.errors import ScanError, listing
from bids_connharm.io.files import only_sheet, read_texts, reading

Row = dict[str, str]
# The columns that have a meaning, each with its other accepted names. The first column is required.
KnownColumns = Mapping[str, Sequence[str]]

SEPARATORS = "\t;,| "
# A table that is sought as NAME.tsv may also have been saved in these ways.
EXTENSIONS = (".tsv", ".csv", ".xlsx", ".xls", ".ods")
# How many lines of titles or comments may stand above the header.
MAX_TITLE_LINES = 50


class Header(NamedTuple):
    """The cells of a header, the lines below it, the separator, and its line number, counted from 1."""

    cells: list[str]
    lines: list[str]
    separator: str
    line: int


@dataclass(frozen=True)
class Table:
    """A table whose header has been found. Its known columns are called by their standard names.

    Attributes
    ----------
    lines
        The lines below the header. The last is empty if the text ends with a line break.
    header_line
        The header's line number, counted from 1.
    required_names
        The accepted names of the required column, the standard one first.
    """

    columns: list[str]
    lines: list[str]
    separator: str
    header_line: int
    required_names: tuple[str, ...]

    def rows(self) -> list[Row]:
        """The cells of each row as text without padding, leaving out blank rows and repeated headers."""
        rows = []
        for line, cells in _split_cells(self.lines, self.separator):
            row = self._named_cells(cells, self.header_line + line)
            if any(row.values()) and column_key(row[self.required_names[0]]) not in self.required_names:
                rows.append(row)
        return rows

    def numbers(self, columns: Sequence[str], max_rows: int | None = None) -> np.ndarray:
        """Columns of plain numbers, as an array of shape (n_columns, n_rows). Fast on long tables."""
        positions = [self.columns.index(column) for column in columns]
        lines = self.lines[:max_rows]
        return np.loadtxt(lines, delimiter=self.separator, usecols=positions, ndmin=2, comments=None).T

    def _named_cells(self, cells: list[str], line: int) -> Row:
        cells, n_columns = [cell.strip() for cell in cells], len(self.columns)
        if any(cells[n_columns:]):
            raise ScanError(
                f"Line {line} has {len(cells)} cells, but the header has {n_columns}. "
                "Remove the extra ones, or put quotes around a value that holds the separator."
            )
        if any("\n" in cell and cell.count("\t") + cell.count(",") >= n_columns for cell in cells):
            raise ScanError(
                f"A quotation mark before line {line} is never closed, so several rows are read as one "
                "cell. Remove it."
            )
        if self.separator == " " and 0 < len(cells) < n_columns:
            raise ScanError(
                f"Line {line} has {len(cells)} cells, but the header has {n_columns}, and spaces do not show "
                "which are empty. Write n/a in those, or separate the columns with tabs."
            )
        cells += [""] * (n_columns - len(cells))
        return {name: cell for name, cell in zip(self.columns, cells, strict=False) if name}


@lru_cache(maxsize=1024)  # The tables of all scans have the same header.
def column_key(name: str) -> str:
    """What a column's name is matched by, so that its case and spacing do not matter."""
    return re.sub(r"[\s_.-]+", "_", name.strip().casefold())


def find_table(folder: Path, stem: str) -> Path:
    """The table ``STEM.tsv`` of a folder or, if only that exists, the same as CSV or as a workbook."""
    paths = [folder / f"{stem}{extension}" for extension in EXTENSIONS]
    return next((path for path in paths if path.exists() or path.is_symlink()), paths[0])


def parse_table(text: str, known: KnownColumns) -> Table:
    """The table whose header has the required column of ``known``."""
    required = next(iter(known))
    required_names = (required, *known[required])
    header = find_header(text, lambda cell: column_key(cell) in required_names)
    if not header:
        remedy = "Give it a header, and separate its columns with tabs, commas or semicolons."
        raise _no_header(text, required, remedy)
    return Table(_standard_names(header.cells, known), *header[1:], required_names)


def read_study_rows(path: Path, role: str, standard: Collection[str], named: str | None = None) -> list[Row]:
    """The rows of a table that has the column ``named``, or else a column with ``role``.

    The ``standard`` columns get those names, whatever their case. Other columns that share a name are
    numbered, since they may never be used. Of a workbook, the sheet with the most known columns is read.
    """

    def is_required(cell: str) -> bool:
        return role_of(cell) == role or (bool(named) and column_key(cell) == column_key(named))

    def n_known(header: Header) -> int:
        return sum(bool(role_of(cell)) or column_key(cell) in standard for cell in header.cells)

    with reading(path):
        texts = read_texts(path)
        found = {sheet: find_header(text, is_required) for sheet, text in texts.items()}
        headers = {sheet: header for sheet, header in found.items() if header}
        if not headers:
            remedy = f"Rename the column of labels to {role}"
            remedy += ", or name it with --participant-column." if role == "participant_id" else "."
            raise _no_header(next(iter(texts.values())), named or role, remedy)
        most = max(map(n_known, headers.values()))
        header = only_sheet({sheet: one for sheet, one in headers.items() if n_known(one) == most})
        cells, keys = header.cells, [column_key(cell) for cell in header.cells]
        for position, key in enumerate(keys):
            if key and keys.count(key) > 1 and key not in standard and not is_required(key):
                cells[position] = f"{cells[position].strip()}_{keys[: position + 1].count(key)}"
        names = _standard_names(cells, dict.fromkeys(standard, ()))
        required = next(filter(is_required, names))
        return Table(names, *header[1:], (required, column_key(required))).rows()


def find_header(text: str, is_required: Callable[[str], bool], separators: str = SEPARATORS) -> Header | None:
    """The first line with a required cell. One with no other cell may be a title, so it comes last."""
    lines = text.replace("\r\n", "\n").replace("\r", "\n").removesuffix("\x1a").split("\n")
    alone = None
    for separator in separators:
        # Titles have spaces too, so these separate the columns only if nothing else does.
        if separator == " " and (alone or re.search("[\t;,]", lines[(len(lines) - 1) // 2])):
            break
        for line, cells in takewhile(
            lambda row: row[0] <= MAX_TITLE_LINES + 1, _split_cells(lines, separator)
        ):
            if any(map(is_required, cells)):
                header = Header(cells, lines[line:], separator, line)
                if sum(bool(cell.strip()) for cell in cells) > 1:
                    return header
                alone = alone or header
    return alone


def _no_header(text: str, required: str, remedy: str) -> ScanError:
    first = next((line for line in text.splitlines() if line.strip()), "")
    return ScanError(f"The table has no column {required}; it starts with {first[:120]!r}. {remedy}")


def _split_cells(lines: list[str], separator: str) -> Iterator[tuple[int, list[str]]]:
    """The number of the line on which each row ends, and its cells. A quoted cell may span lines."""
    ended = (f"{line.strip() if separator == ' ' else line}\n" for line in lines)
    reader = csv.reader(ended, delimiter=separator, skipinitialspace=True)
    return ((reader.line_num, cells) for cells in reader)


def _standard_names(header: list[str], known: KnownColumns) -> list[str]:
    names, keys = [cell.strip() for cell in header], [column_key(cell) for cell in header]
    repeated = sorted({key for key in keys if key and keys.count(key) > 1})
    if repeated:
        raise ScanError(f"The table has several columns called {listing(repeated)}. Keep one.")
    for standard, others in known.items():
        used = [name for name in (standard, *others) if name in keys]
        if used:
            names[keys.index(used[0])] = standard
    return names
