"""What a person's report shows of their study: how well its model did, and what is usual at their site."""

from collections.abc import Mapping
from pathlib import PurePath

import pandas as pd

from bids_connharm.core.cohort import SCAN_KEYS
from bids_connharm.core.covariates import is_continuous
from bids_connharm.core.values import as_categories, as_numbers
from bids_connharm.reports.inputs import ResultTables, RunRecord, boolean_column, string_column
from bids_connharm.reports.prediction_verdict import prediction_statement

# The measures of a scan that its site's are shown beside, by their columns in scans.tsv.
COMPARED_MEASURES = {
    "sc": {
        "sc_total": "total",
        "sc_density": "density",
        "sc_disconnected_regions": "disconnected_regions",
        "sc_likeness": "likeness",
        "mean_fd": "mean_fd",
        "dwi_mean_fd": "mean_fd",
    },
    "fc": {
        "fc_mean": "mean",
        "fc_sd": "sd",
        "fc_negative_share": "negative_share",
        "fc_likeness": "likeness",
        "mean_fd": "mean_fd",
        "n_volumes": "n_volumes",
    },
}


class StudyContext:
    """Made from the group's tables, of which it reads ``scans`` and those of the cross-validation.

    Attributes
    ----------
    verdict
        The statement on the cross-validated model, if there was one.
    """

    def __init__(self, tables: Mapping[str, pd.DataFrame], run: RunRecord) -> None:
        results = ResultTables(tables)
        is_validated = len(results.rows("diagnosis_metrics")) > 0
        self.verdict = next(prediction_statement(results, run), None) if is_validated else None
        self._recorded = _recorded_targets(results.rows("scans"), run.get("target"))
        self._scans = {modality: _measures(results.rows("scans"), modality) for modality in COMPARED_MEASURES}
        self._sites = {
            modality: scans[scans.pop("is_usual")].groupby("site").agg(["mean", "min", "max"])
            for modality, scans in self._scans.items()
            if len(scans)
        }

    def recorded_target(self, *scan: str) -> object:
        """The study table's target for the scan with these ``SCAN_KEYS``, or None."""
        return self._recorded.get(scan)

    def comparison(self, name: str, modality: str) -> dict[str, tuple[float, float, float, float]]:
        """Each measure of the connectome ``name``, with the mean, lowest and highest of its site's."""
        if name not in self._scans[modality].index:
            return {}
        scan = self._scans[modality].loc[name].to_dict()
        site = scan.pop("site")
        if site not in self._sites[modality].index:
            return {}
        usual = self._sites[modality].loc[site].to_dict()
        return {
            measure: (value, usual[measure, "mean"], usual[measure, "min"], usual[measure, "max"])
            for measure, value in scan.items()
            if pd.notna(value)
        }


def _recorded_targets(scans: pd.DataFrame, target: str | None) -> dict[tuple[str, ...], object]:
    if target not in scans:
        return {}
    values = as_numbers(scans[target]) if is_continuous(scans[target]) else as_categories(scans[target])
    keys = zip(*(string_column(scans, column) for column in SCAN_KEYS), strict=True)
    return {key: value for key, value in zip(keys, values, strict=True) if pd.notna(value)}


def _measures(scans: pd.DataFrame, modality: str) -> pd.DataFrame:
    """A row for each connectome that was read, by name. The usual ones are included and not flagged."""
    columns = {column: name for column, name in COMPARED_MEASURES[modality].items() if column in scans}
    if modality == "sc" and "fc_mean" in scans:
        columns.pop("mean_fd", None)  # It is that of the BOLD series.
    if f"{modality}_likeness" not in columns or f"{modality}_id" not in scans:
        return pd.DataFrame()
    scans = scans.dropna(subset=next(iter(columns))).drop_duplicates(f"{modality}_id")
    table = pd.DataFrame({name: as_numbers(scans[column]) for column, name in columns.items()})
    is_usual = boolean_column(scans, "included") & (string_column(scans, f"{modality}_flags") == "")
    names = [PurePath(stem).name for stem in scans[f"{modality}_id"]]
    return table.assign(site=scans["site"], is_usual=is_usual).set_axis(names)
