"""How text is read as missing, as a number or as a category.

The command and the Python API both use these rules, so the same cells give the same results in both.
"""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence
from unicodedata import normalize

import numpy as np
import pandas as pd

from bids_connharm.core.columns import role_of
from bids_connharm.core.errors import InputError, listing
from bids_connharm.core.messages import Log

# The words for a missing value, in lower case. A label or a category can be almost any text (a site NAN, a
# continent NA), so each kind of column adds to the words of the one before.
MISSING_AMONG_LABELS = frozenset({"", "n/a", "#n/a"})
MISSING_AMONG_CATEGORIES = MISSING_AMONG_LABELS | {"nan"}
MISSING_AMONG_NUMBERS = MISSING_AMONG_CATEGORIES | {"na", "null", "-", "--", ".", "?", "unknown", "missing"}
# What R and databases write for a missing value. It is no sex, diagnosis, family or visit.
MISSING_IN_A_ROLE = MISSING_AMONG_CATEGORIES | {"na", "null"}
# Categories that were probably meant as missing, and get a warning.
DOUBTFUL_CATEGORIES = ("na", "null")

# The numbers that studies write for a missing value. They are missing only where they cannot be real.
# -9.999 is -9999 with a point as its thousands separator.
MISSING_CODES = (-999999, -99999, -9999, -9998, -999, -99, -9.999, -9, -1, 99, 999, 9999, 99999, 999999)
# A number is far outside a range if its distance is over this many times the range's largest magnitude.
# Numbers of one or two digits are more often real, and must be further out.
FAR = 3
FAR_FOR_SHORT_NUMBERS = 8
# Fewer values than this do not show what range a column has.
MIN_VALUES_TO_JUDGE = 5

CONTROL_NAMES = frozenset({"control", "controls", "ctrl", "healthy", "hc", "cn", "nc", "td"})
SEX_SPELLINGS = {"m": "male", "man": "male", "f": "female", "woman": "female", "o": "other"}
# Floats hold every whole number below this exactly.
MAX_EXACT_INTEGER = 2**53


def is_missing(label: str) -> bool:
    """Whether a label, such as a participant's or a site's, is missing."""
    return label.casefold() in MISSING_AMONG_LABELS


def parse_number(cell: str) -> float | None:
    """A number with a decimal point or comma; NaN if the cell is missing, and None if it is other text."""
    if "_" in cell:  # Python would read the code 1_2 as 12.
        return None
    try:
        return float(cell.replace(",", "."))
    except ValueError:
        return math.nan if cell.casefold() in MISSING_AMONG_NUMBERS else None


def find_ambiguous_number(numbers: Iterable[str], mark: str = ",") -> str | None:
    """The first number such as ``1,234``, unless another such as ``0,5`` shows the mark to be decimal."""
    grouped_by_thousands = re.compile(rf"[+-]?[1-9]\d{{0,2}}([{mark}]\d{{3}})+")
    first = None
    for number in numbers:
        if mark in number:
            if not grouped_by_thousands.fullmatch(number):
                return None
            first = first or number
    return first


def _require_unambiguous(numbers: Iterable[str], column_name: object) -> None:
    ambiguous = find_ambiguous_number(numbers)
    if ambiguous:
        raise InputError(
            f"Column {column_name} holds {ambiguous}, which could have a decimal comma or a thousands "
            "separator. Write numbers with decimal points and no thousands separators."
        )


def parse_numbers(cells: Sequence[str], column_name: str) -> np.ndarray:
    """A column in which every cell must be a number or missing."""
    numbers = [parse_number(cell) for cell in cells]
    if None in numbers:
        raise InputError(
            f"Column {column_name} holds {cells[numbers.index(None)][:40]!r}. Write a number or n/a."
        )
    _require_unambiguous(cells, column_name)
    return np.array(numbers, float)


def as_numbers(column: pd.Series, usual_range: tuple[float, float] | None = None) -> pd.Series:
    """A study table's column as floats, with ``89+`` read as 89, and NaN for other text and missing codes.

    With the ``usual_range`` that a model was fitted on, each cell is read without regard to the others.
    """
    numbers = _written_numbers(column)
    codes = _missing_codes(numbers, usual_range)
    return numbers.mask(numbers.isin(codes)) if codes else numbers


def is_far_outside(number: float, low: float, high: float) -> bool:
    """Whether a number is of another order than a range of values."""
    factor = FAR if abs(number) >= 100 else FAR_FOR_SHORT_NUMBERS
    return max(low - number, number - high) > factor * max(abs(low), abs(high), 1)


def _missing_codes(numbers: pd.Series, usual_range: tuple[float, float] | None = None) -> list[float]:
    """The codes for a missing value that a column holds."""
    is_candidate = np.isin(numbers.to_numpy(), MISSING_CODES)
    if not is_candidate.any():
        return []
    # -1 is mostly real, and then shows the range as any other value does.
    others = numbers[~is_candidate | (numbers == -1)].dropna()
    if usual_range is None and len(others) >= MIN_VALUES_TO_JUDGE:
        usual_range = others.min(), others.max()
    role = role_of(numbers.name)
    return [code for code in sorted(set(numbers[is_candidate])) if _is_missing_code(code, role, usual_range)]


def _is_missing_code(code: float, role: str | None, usual_range: tuple[float, float] | None) -> bool:
    if role in ("mean_fd", "dwi_mean_fd") or (role == "age" and code < 0):
        return True
    if code == -1 or (role == "age" and code == 99):
        return False
    if usual_range is None:
        return code <= -999 or role in ("age", "sex")
    low, high = usual_range
    return is_far_outside(code, low, high) or (code <= -99 and low >= 0)


def note_missing_codes(column: pd.Series) -> list[str]:
    """A note that names the codes that are read as missing, if the column holds any."""
    codes = listing(f"{code:g}" for code in _missing_codes(_written_numbers(column)))
    return [f"In column {column.name}, {codes} is read as missing."] if codes else []


def _written_numbers(column: pd.Series) -> pd.Series:
    if pd.api.types.is_numeric_dtype(column):
        numbers = column.to_numpy(float, na_value=np.nan)
        return pd.Series(np.where(np.isfinite(numbers), numbers, np.nan), column.index, name=column.name)
    codes, cells = _number_cells(column)
    _require_unambiguous(sorted(set(filter(None, cells))), column.name)
    numbers = np.array([parse_number(cell) if cell else np.nan for cell in cells], float)
    return pd.Series(numbers[codes], column.index, name=column.name)


def _number_cells(column: pd.Series) -> tuple[np.ndarray, list[str]]:
    """A code for each cell, and the text of each code: that of a number, or else empty."""
    codes, distinct = distinct_cells(column)
    cells = (cell.removesuffix("+") for cell in [*distinct, ""])
    return codes, [cell if _is_finite_number(cell) else "" for cell in cells]


def _is_finite_number(cell: str) -> bool:
    number = parse_number(cell)
    return number is not None and math.isfinite(number)


def _is_plain_number(cell: str) -> bool:
    """Whether nothing is lost by storing the cell as a number, as the zeros of the code ``007`` would be."""
    return _is_finite_number(cell) and not re.match(r"[+-]?0\d", cell)


def is_code(cell: str) -> bool:
    """Whether a category is written as a whole number."""
    return bool(re.fullmatch(r"-?\d+([.,]0)?", cell))


def _is_sex(column_name: object) -> bool:
    return role_of(column_name) == "sex"


def _standard_spelling(cell: str, column_name: object = None) -> str:
    """The text in lower case, with single spaces, no final full stop, and sex spelled out."""
    spelling = " ".join(normalize("NFKC", cell).casefold().split())
    spelling = spelling.removesuffix(".") or spelling
    return SEX_SPELLINGS.get(spelling, spelling) if _is_sex(column_name) else spelling


def category_name(cell: str, column_name: object) -> str:
    """The name that all spellings of a category share, such as ``male`` for ``M`` and ``1`` for ``1.0``."""
    name = _standard_spelling(cell, column_name)
    if _is_plain_number(name) and not find_ambiguous_number([name]):
        name = name.replace(",", ".")
    return re.sub(r"^(-?\d+)\.0+$", r"\1", name)


def as_categories(column: pd.Series) -> pd.Series:
    """A study table's column as the names of its categories, with NaN for missing."""
    codes, distinct = distinct_cells(column)
    missing = MISSING_AMONG_NUMBERS if _is_mostly_numbers(distinct) else _missing_categories(column.name)
    names = [None if cell.casefold() in missing else category_name(cell, column.name) for cell in distinct]
    values = pd.array(names, "str").take(np.where(_has_missing_code(column), -1, codes), allow_fill=True)
    return pd.Series(values, column.index, name=column.name)


def distinct_cells(column: pd.Series) -> tuple[np.ndarray, list[str]]:
    """A code for each cell, which is -1 for NaN, and the stripped text of each code."""
    codes, distinct = column.astype("str").array.factorize()
    return codes, [cell.strip() for cell in distinct.tolist()]


def _missing_categories(column_name: object) -> frozenset[str]:
    return MISSING_IN_A_ROLE if role_of(column_name) in ("sex", "diagnosis") else MISSING_AMONG_CATEGORIES


def _has_missing_code(column: pd.Series) -> pd.Series:
    """Which cells hold a code for a missing value, in a column of numbers, words or both."""
    codes, distinct = distinct_cells(column)
    parsed = [parse_number(cell) for cell in distinct]
    if set(parsed).isdisjoint(MISSING_CODES):
        return pd.Series(False, column.index)
    numbers = pd.Series(np.array([*parsed, None], float)[codes], column.index, name=column.name)
    if isinstance(column.dtype, pd.CategoricalDtype):  # Declared categories may include a real 99 or 999.
        return numbers.isin(_missing_codes(numbers)) & (numbers < 0)
    is_long_code = numbers.isin(MISSING_CODES) & (numbers.abs() >= 99)
    if None in parsed and is_long_code.sum() == numbers.count():  # They are the only numbers.
        return is_long_code
    return numbers.isin(_missing_codes(numbers))


def _is_mostly_numbers(distinct: Collection[str]) -> bool:
    """Whether a column has more different numbers than different words."""
    filled = {cell for cell in distinct if cell.casefold() not in MISSING_AMONG_NUMBERS}
    numbers = set(filter(_is_plain_number, filled))
    words = {_standard_spelling(cell) for cell in filled - numbers}
    return len(numbers) > len(words)


def is_numeric(column: pd.Series) -> bool:
    """Whether most scans have a number. A pandas categorical, or sex coded in numbers, is not numeric."""
    if isinstance(column.dtype, pd.CategoricalDtype) or _is_sex(column.name):
        return False
    if pd.api.types.is_numeric_dtype(column):
        return _written_numbers(column).count() > column.count() / 2
    codes, cells = _number_cells(column)
    if not any(cells):
        return False
    is_number = np.array(cells, object)[codes].astype(bool) & ~_has_missing_code(column)
    return is_number.sum() > as_categories(column).count() / 2


def mask_missing_labels(cells: pd.Series) -> pd.Series:
    """A text column of a file that holds identifiers, which stay as written, with NaN for missing."""
    return cells.mask(cells.str.casefold().isin(MISSING_AMONG_LABELS))


def read_variable(cells: pd.Series, log: Log) -> pd.Series:
    """A text column of a file as numbers if every cell is a plain number or missing, or else as text."""
    cells = mask_missing_labels(cells)
    distinct = set(cells.dropna())
    numeric = _is_mostly_numbers(distinct) or not distinct
    missing_words = MISSING_AMONG_NUMBERS if numeric else _missing_categories(cells.name)
    missing = sorted(cell for cell in distinct if cell.casefold() in missing_words)
    missing += sorted(set(cells[_has_missing_code(cells)]))
    if missing:
        log.choices.append(f"In column {cells.name}, {listing(missing)} is read as missing.")
    cells = cells.mask(cells.isin(missing))
    if numeric:
        return _read_mostly_numbers(cells, log)
    doubtful = sorted(cell for cell in distinct - set(missing) if cell.casefold() in DOUBTFUL_CATEGORIES)
    if doubtful:
        log.warn(
            f"Column {cells.name} holds {listing(doubtful)}, which is read as a value like any other.",
            "If it means missing, write n/a.",
        )
    return merge_spellings(cells, log)


def _read_mostly_numbers(cells: pd.Series, log: Log) -> pd.Series:
    numbers = as_numbers(cells)
    distinct = sorted(cells.dropna().unique())
    others = [cell for cell in distinct if not _is_plain_number(cell)]
    if not others:
        whole = (numbers == numbers.round()) & (numbers.abs() < MAX_EXACT_INTEGER)
        return numbers.astype(np.int64) if whole.all() else numbers
    words = [cell for cell in others if not cell.isdecimal()]
    if words:
        log.warn(f"Column {cells.name} is mostly numbers, but also holds {listing(words, 5)}.")
    # The commas are known to be decimal here, which a part of the column might not show.
    return cells.mask(numbers.notna(), cells.str.replace(",", "."))


def merge_spellings(cells: pd.Series, log: Log) -> pd.Series:
    """Replace the spellings of one value, such as ``Leeds`` and ``leeds`` or 7 and 7.0, by the commonest."""
    counts = Counter(cells.dropna())
    spellings = defaultdict(list)
    for cell in sorted(counts, key=lambda cell: (-counts[cell], cell)):
        spellings[category_name(cell, cells.name)].append(cell)
    variants = {commonest: others for commonest, *others in spellings.values() if others}
    if variants:
        merged = listing((f"{' and '.join(others)} as {kept}" for kept, others in variants.items()), 6)
        log.choices.append(f"Column {cells.name} has several spellings of one value; read {merged}.")
    return cells.replace({other: kept for kept, others in variants.items() for other in others})
