"""What the reports are built from: the tables in ``group/``, any of which may be absent, and ``run.json``."""

from collections.abc import Mapping
from functools import cache
from typing import Any

import numpy as np
import pandas as pd

from bids_connharm.core.messages import Finding
from bids_connharm.core.visits import natural_key
from bids_connharm.reports.charts.matrices import MatrixAxis, region_axis

RunRecord = Mapping[str, Any]  # the contents of run.json


class ResultTables:
    """The group's tables by name. Each is taken from ``source``, which may read a file, at most once."""

    def __init__(self, source: Mapping[str, pd.DataFrame]) -> None:
        self._get = cache(lambda name: source.get(name, pd.DataFrame()))

    def rows(self, name: str, **wanted: object) -> pd.DataFrame:
        """The rows whose columns have the wanted values; an empty frame if there is no such table."""
        table = self._get(name)
        if table.empty:
            return table
        for column, value in wanted.items():
            table = table[table[column] == value]
        return table


def atlas_axis(tables: ResultTables, sort: bool = True) -> MatrixAxis:
    """The hemispheres and networks of ``regions.tsv``, to draw above matrices."""
    regions = tables.rows("regions")
    hemispheres, networks = (list(string_column(regions, name)) for name in ("hemisphere", "network"))
    return region_axis(hemispheres, networks, sort)


def naturally_sorted(table: pd.DataFrame, *columns: str) -> pd.DataFrame:
    """The rows in the order of the labels in these columns, with ses-2 before ses-10."""
    keys = [string_column(table, column).map(natural_key).to_numpy(str) for column in reversed(columns)]
    return table.iloc[np.lexsort(keys)]


def setting(run: RunRecord, name: str) -> Any:
    """One of the run's settings, or None if it was not recorded."""
    return (run.get("settings") or {}).get(name)


def run_findings(run: RunRecord) -> list[Finding]:
    """The findings of a run. A record that has only a ``message`` is shown whole, as the summary."""
    return [
        Finding(
            record["level"],
            record.get("summary") or record["message"],
            record.get("detail", ""),
            record.get("table", ""),
        )
        for record in run.get("findings", ())
    ]


def boolean_column(table: pd.DataFrame, column: str) -> pd.Series:
    """A column of booleans, or of the words true and false. A missing value or column is False."""
    return string_column(table, column).str.lower() == "true"


def string_column(table: pd.DataFrame, column: str) -> pd.Series:
    """A column as text. A missing value or column is the empty string."""
    values = table[column] if column in table else pd.Series("", table.index)
    return values.astype("str").fillna("")
