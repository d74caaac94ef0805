"""The output folder's tables are written as pandas writes them."""

from io import BytesIO

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bids_connharm.io.derivatives import encoding
from bids_connharm.io.derivatives.encoding import MISSING, escape_formula, write_output_table

TEXTS = st.text("a1 ,.\t\n\"'=-\\é", max_size=4) | st.sampled_from(["null", "nan", "NA", MISSING])
INTEGERS = st.integers(-(2**63), 2**63 - 1)
CELLS = {
    "float64": st.floats(),
    "float32": st.floats(width=32),
    "int64": INTEGERS,
    "bool": st.booleans(),
    "Int64": st.none() | st.integers(-9, 9),
    "boolean": st.none() | st.booleans(),
    "str": st.none() | TEXTS,
    "category": st.none() | TEXTS,
    "object": st.none() | TEXTS | st.floats() | st.sampled_from([1, 1.0, True, pd.NA]),
    "datetime64[s]": st.none() | st.dates(pd.Timestamp("1900").date()),
}


@st.composite
def tables(draw):
    n_rows = draw(st.integers(0, 6))
    dtypes = draw(st.dictionaries(TEXTS, st.sampled_from(list(CELLS)), min_size=1, max_size=5))
    columns = {
        name: pd.Series(draw(st.lists(CELLS[dtype], min_size=n_rows, max_size=n_rows)), dtype=dtype)
        for name, dtype in dtypes.items()
    }
    return pd.DataFrame(columns)


def written(table, header=True):
    file = BytesIO()
    write_output_table(table, file, header)
    return file.getvalue().decode()


def by_pandas(table, header=True):
    return table.to_csv(sep="\t", index=False, header=header, na_rep=MISSING, lineterminator="\n")


@settings(max_examples=300)
@given(table=tables(), header=st.booleans())
def test_a_table_is_written_as_pandas_writes_its_escaped_text(table, header):
    escaped = encoding._with_text_changed(table, lambda text: escape_formula(text) or MISSING)
    assert written(table, header) == by_pandas(escaped, header)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_numbers_of_every_size_are_written_as_pandas_writes_them(dtype, monkeypatch):
    monkeypatch.setattr(encoding, "BLOCK_CELLS", 999)
    rng, powers = np.random.default_rng(0), (10.0 ** np.arange(-20, 20)).astype(dtype)
    spread = rng.normal(size=20_000) * 10.0 ** rng.integers(-9, 19, 20_000)
    halves = rng.integers(2**24, size=5_000) / 2.0 ** rng.integers(30, size=5_000)
    values = np.concatenate([powers, np.nextafter(powers, 0), spread, halves]).astype(dtype)
    table = pd.DataFrame(values.reshape(-1, 2), columns=["a", "b"], copy=False)
    assert written(table).splitlines() == by_pandas(table).splitlines()


def test_columns_of_one_name_keep_their_own_cells():
    assert written(pd.DataFrame([["=a", "b"]], columns=["x", "x"])) == "x\tx\n'=a\tb\n"
