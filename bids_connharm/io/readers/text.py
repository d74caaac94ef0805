"""Matrices saved as text, with or without the names of their regions."""

import csv
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import cache
from typing import NamedTuple

import numpy as np
import orjson

from bids_connharm.core.errors import ScanError, listing
from bids_connharm.core.values import find_ambiguous_number, parse_number
from bids_connharm.io.atlases.tables import require_supported_size
from bids_connharm.io.files import decode

Cells = list[list[str]]

# All that a blank row holds: padding, separators, quotes, and the end-of-file mark of DOS.
BLANK_CHARACTERS = ' \t,;"\x1a'
COMMENT = re.compile("#(?![A-Z/0]+[!?]|N/A)|```")  # A row may start with an error such as #REF!.
NUMBER_WITH_POINT = re.compile(r"-?\d*\.\d[\d.eE+-]*")
# In fewer columns, a first row that counts 0, 1, 2 and so on could be data.
MIN_COLUMNS_FOR_NUMBERED_HEADER = 6
# In this many columns, a first row of rising whole numbers is not data, even if they have gaps.
MIN_COLUMNS_FOR_RISING_HEADER = 10
# In a longer row of counts, some are equal.
MAX_DISTINCT_COUNTS = 30
SUMMARY_NAMES = ("total", "grand total", "sum", "mean", "average")
LIKELY_CAUSE = "the file was cut short, or holds more than the matrix"
HOW_TO_SAVE = "Save the matrix with commas between cells, decimal points and no thousands separators."


class TextMatrix(NamedTuple):
    """A square matrix, with the names or label numbers of its regions if the file has them."""

    values: np.ndarray
    names: list[str] | None


def parse_relmat(data: bytes) -> TextMatrix:
    """XCP-D's layout and ours: tabs, a header that starts with ``Node``, and names in the first column."""
    header, *lines = data.splitlines()
    require_supported_size(len(lines))
    with suppress(ValueError, TypeError):
        row_names, rows = zip(*map(_parse_named_row, lines), strict=True)
        values = np.array(rows)
        first_row, first_column = decode(header + b"\n" + b"\t".join(row_names)).split("\n")
        return _order_columns_as_rows(values, split(first_column, "\t"), split(first_row, "\t")[1:])
    return parse_matrix(decode(data))


def _parse_named_row(line: bytes) -> tuple[bytes, np.ndarray]:
    """As JSON the numbers are parsed exactly, and several times faster than by a table reader."""
    name, cells = line.split(b"\t", 1)
    if b"/" in cells:  # One character is found much faster than three.
        cells = cells.replace(b"n/a", b"null")
    return name, np.array(orjson.loads(b"[%b]" % cells.replace(b"\t", b",")), float)


def parse_matrix(text: str) -> TextMatrix:
    """A matrix from any program or spreadsheet: any separator, with or without row and column names."""
    lines = content_lines(text)
    require_supported_size(len(lines) - 1)
    if len(lines) < 2:
        raise ScanError("The file has fewer than two rows, so it holds no matrix.")
    separator = find_separator(lines[len(lines) // 2])
    lines = without_titles(lines, separator)
    _require_decimal_points(lines[1:], separator)
    with suppress(ValueError):  # Most files hold only numbers, which NumPy reads much faster.
        values = np.loadtxt(lines, delimiter=separator, ndmin=2)
        if values.shape[0] == values.shape[1] and not _is_numbered_header(split(lines[0], separator)):
            names = header_in_comment(text, separator, len(values)) if text.startswith("#") else []
            are_names = are_words(names) and not counts_rows(names) and len(set(names)) == len(names)
            return TextMatrix(values, names if are_names else None)
    return _parse_cells(_strip_margins([split(line, separator) for line in lines]))


def content_lines(text: str) -> list[str]:
    """The lines that are neither blank nor comments."""
    return [line for line in text.splitlines() if line.strip(BLANK_CHARACTERS) and not COMMENT.match(line)]


def header_in_comment(text: str, separator: str | None, n_columns: int) -> list[str]:
    """The last comment, if it has a name for each column. Words that are parted by spaces are a remark."""
    comment = next(filter(COMMENT.match, reversed(text.splitlines())), "")
    cells = split(comment.replace("#", ""), separator)
    return cells if len(cells) == n_columns and (separator or all(map(str.isdecimal, cells))) else []


def without_titles(lines: list[str], separator: str | None) -> list[str]:
    """The lines from the first that is no title: a title has words, and few cells beside the other rows."""
    middle = split(lines[len(lines) // 2], separator)
    n_filled = sum(map(bool, middle))
    for start, line in enumerate(lines[: len(lines) // 2 + 1]):
        cells = split(line, separator)
        filled = [cell for cell in cells if cell]
        is_short = len(filled) <= max(1, min(n_filled / 2, n_filled - 3))
        starts_a_triangle = len(cells) == len(middle) and not all(map(_is_word, filled))
        if not (is_short and filled and _is_word(filled[0])) or starts_a_triangle:
            return lines[start:]
    return lines


def _require_decimal_points(texts: Iterable[str], separator: str | None) -> None:
    if separator in ("\t", ";"):  # Spreadsheets write these where a point may separate thousands.
        with_points = (text for text in texts if "." in text)
        _require_unambiguous((cell for text in with_points for cell in NUMBER_WITH_POINT.findall(text)), ".")


def _parse_cells(rows: Cells) -> TextMatrix:
    header = rows.pop(0) if _has_header(rows) else None
    if header and all(len(row) == len(header) for row in rows):
        header, rows = _move_names_first(header, rows)
    row_names = [row.pop(0) for row in rows] if _has_row_names(rows, header) else None
    values = to_numbers(rows)
    if header and len(header) == values.shape[1] + 1:
        header = header[1:]
    header, row_names = _plain_labels(header), _plain_labels(row_names)
    _require_regions(row_names or header or [], values)
    if row_names and counts_rows(row_names):
        row_names = None
    # A header of bare numbers may be labels, unless the rows have their own. R's V1, V2 and so on never is.
    if header and counts_rows(header) and (row_names or not header[0].isdecimal()):
        header = None
    return _order_columns_as_rows(values, row_names or header, header or row_names)


def _require_regions(names: list[str], values: np.ndarray) -> None:
    """Refuse labels that are likely to be something else."""
    if names and names[-1].casefold() in SUMMARY_NAMES:
        raise ScanError(f"The last region is called {names[-1]}. Remove the row and column of summaries.")
    labels = _label_numbers(names) if len(names) <= MAX_DISTINCT_COUNTS else None
    if labels and labels != sorted(labels) and max(labels) > 2 * len(labels) and (values % 1 == 0).all():
        lowest, highest = np.percentile(values, [25, 75])
        if lowest < np.median(labels) < highest and np.ptp(labels) > highest - lowest:
            raise ScanError(
                "The first row and column could be label numbers, or counts whose first cell is empty. "
                "Write 0 in that cell if they are counts, or else name the regions."
            )


def find_separator(line: str) -> str | None:
    """The separator of a line of numbers; None stands for spaces, which may part numbers such as ``0,5``."""
    separator = next((mark for mark in "\t;|," if mark in line.strip()), None)
    return None if separator == "," and re.search(r"\d,\d+ +-?\d", line) else separator


def split(line: str, separator: str | None) -> list[str]:
    if '"' in line:
        cells = next(csv.reader([line if separator else line.strip()], delimiter=separator or " "))
    else:
        cells = line.split(separator)
    return [cell.strip() for cell in cells]


def _strip_margins(rows: Cells) -> Cells:
    """Remove the empty columns that leading and trailing separators make."""
    while len(rows[-1]) > len(rows) and not any(row[0] for row in rows):
        rows = [row[1:] or [""] for row in rows]
    while len(rows[-1]) > len(rows) and not any(row[-1] for row in rows):
        rows = [row[:-1] or [""] for row in rows]
    return rows


def _has_header(rows: Cells) -> bool:
    """Whether the first row names the columns: by words, or by rising ids that cannot be the matrix's."""
    first_row, first_column = rows[0], [row[0] for row in rows[1:]]
    if are_words(first_row):
        return True
    labels = _label_numbers(first_row[1:])
    if not labels:
        return False
    rest_is_square = len(first_row) == len(first_column)
    corner = first_row[0]
    name_the_rows_too = labels == _label_numbers(first_column) and not _label_numbers([corner])
    if labels != sorted(
        labels
    ):  # So may be the first row of SC, whose corner is like the rest of its diagonal.
        return rest_is_square or (name_the_rows_too and rows[1][1:2] != [corner])
    return rest_is_square or name_the_rows_too or _is_numbered_header(first_row)


def _label_numbers(cells: Sequence[str]) -> list[int] | None:
    """The cells as label numbers, if they are distinct whole numbers and none is negative."""
    labels = []
    for cell in cells:
        number = parse_number(cell)
        if number is None or number < 0 or not float(number).is_integer():
            return None
        labels.append(int(number))
    return labels if len(set(labels)) == len(labels) else None


def _plain_labels(names: list[str] | None) -> list[str] | None:
    """``5`` for ``5.0`` or R's ``X5``, if all the names are label numbers; other names stay as they are."""
    if not names or all(map(str.isdecimal, names)) or counts_rows(names):
        return names
    labels = _label_numbers([name.removeprefix("X") for name in names])
    return list(map(str, labels)) if labels else names


def _is_numbered_header(first_row: list[str]) -> bool:
    """Whether a first row holds, after a corner cell, label numbers that could not be a row of the matrix."""
    labels = _label_numbers(first_row[1:])
    if not labels or labels != sorted(labels):
        return False
    has_no_gaps = counts_rows(list(map(str, labels)))
    return len(first_row) >= (
        MIN_COLUMNS_FOR_NUMBERED_HEADER if has_no_gaps else MIN_COLUMNS_FOR_RISING_HEADER
    )


def _is_word(cell: str) -> bool:
    return parse_number(cell) is None


def are_words(cells: Sequence[str]) -> bool:
    return sum(map(_is_word, cells)) > len(cells) / 2


def counts_rows(names: Sequence[str]) -> bool:
    """Whether names only count from 0 or 1, as in pandas (``0``), R (``V1``) and MATLAB (``Var1``)."""
    numbers = [re.sub(r"^(Var|Column|V|X)", "", name) for name in names]
    return any(numbers == [str(k + start) for k in range(len(names))] for start in (0, 1))


def _move_names_first(header: list[str], rows: Cells) -> tuple[list[str], Cells]:
    """Put first the column that repeats the header's names, and drop other columns of text or row numbers."""
    columns, header_keys = list(zip(*rows, strict=True)), list(map(_name_key, header))
    repeating = (k for k, cells in enumerate(columns) if all(_name_key(c) in header_keys for c in cells))
    names_at = next((k for k in repeating if are_words(columns[k])), None)
    if names_at is None:
        return header, rows
    regions = set(map(_name_key, columns[names_at]))
    extra = [k for k, key in enumerate(header_keys) if k != names_at and key not in regions]
    # Extra columns of numbers are not dropped, since they are what is left when the last rows are lost.
    without_row = [header[k] for k in extra if not (are_words(columns[k]) or counts_rows(columns[k]))]
    if without_row:
        raise ScanError(f"There is a column but no row for {listing(without_row, 5)}: {LIKELY_CAUSE}.")
    kept = [names_at, *(k for k in range(len(header)) if k != names_at and k not in extra)]
    if kept == list(range(len(header))):
        return header, rows
    return [header[k] for k in kept], [[row[k] for k in kept] for row in rows]


def _name_key(name: str) -> str:
    """A name without what R and MATLAB change in a header: case, punctuation, and an X before a digit."""
    return re.sub(r"[\W_]|^x(?=\d)", "", name.casefold())


def _has_row_names(rows: Cells, header: list[str] | None) -> bool:
    first_column = [row[0] for row in rows]
    if are_words(first_column):
        return True
    has_extra_column = len(rows[0]) == len(rows) + 1
    are_labels = set(first_column) <= set(header or ()) or counts_rows(first_column)
    are_labels_in_r = {f"X{cell}" for cell in first_column} <= set(header or ())
    return has_extra_column and (are_labels or are_labels_in_r)


def _require_unambiguous(numbers: Iterable[str], mark: str) -> None:
    ambiguous = find_ambiguous_number(numbers, mark)
    if ambiguous:
        raise ScanError(f"{ambiguous} could have a decimal mark or a thousands separator. {HOW_TO_SAVE}")


def to_numbers(rows: Cells, separator: str | None = None) -> np.ndarray:
    """Cells as numbers, with NaN for missing."""
    _require_decimal_points((cell for row in rows for cell in row), separator)
    with_commas = [cell for row in rows for cell in row if "," in cell]
    if with_commas and any("." in cell for row in rows for cell in row):
        raise ScanError(
            f"The numbers hold both points and commas, as in {with_commas[0][:40]}. {HOW_TO_SAVE}"
        )
    _require_unambiguous(with_commas, ",")
    parse = cache(parse_number)  # A symmetric matrix has each value twice or more.
    values = np.empty((len(rows), len(rows[0])))
    for k, row in enumerate(rows):
        if len(row) != len(rows[0]):
            raise ScanError(
                f"Row {k + 1} has {len(row)} values and the first has {len(rows[0])}: {LIKELY_CAUSE}."
            )
        values[k] = list(map(parse, row))  # None becomes NaN.
    for k, column in np.argwhere(np.isnan(values)).tolist():
        if parse(rows[k][column]) is None:
            raise ScanError(f"Row {k + 1} holds {rows[k][column][:40]!r}, which is not a plain number.")
    return values


def _order_columns_as_rows(
    values: np.ndarray, row_names: list[str] | None, column_names: list[str] | None
) -> TextMatrix:
    if values.ndim != 2 or values.shape[0] != values.shape[1]:
        raise ScanError(f"The matrix is {' x '.join(map(str, values.shape))}, not square: {LIKELY_CAUSE}.")
    if column_names and len(column_names) != len(values):
        raise ScanError(f"The header names {len(column_names)} regions, but there are {len(values)} rows.")
    if row_names and column_names and row_names != column_names:
        keys_are_distinct = len(set(map(_name_key, row_names))) == len(row_names)
        key = _name_key if keys_are_distinct else str
        positions = {key(name): k for k, name in enumerate(column_names)}
        unmatched = positions.keys() ^ set(map(key, row_names))
        if unmatched:
            differing = sorted({name for name in row_names + column_names if key(name) in unmatched})
            raise ScanError(f"The rows and the columns have other names: {listing(differing)}.")
        values = values[:, [positions[key(name)] for name in row_names]]
    return TextMatrix(values, row_names)
