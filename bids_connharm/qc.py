"""Quality measures of unharmonized connectomes, and flags that say why a scan may have failed.

Some faults show in a scan alone. Others show only beside its *peers*: the scans of the same site and, for FC,
the same task.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from xxhash import xxh3_128_hexdigest

from bids_connharm.core.cohort import Cohort
from bids_connharm.core.edges import Modality, to_edges, to_matrices
from bids_connharm.core.errors import ScanError, listing
from bids_connharm.core.folds import person_ids
from bids_connharm.core.statistics import pearson_r, variance_stabilized
from bids_connharm.core.values import as_numbers
from bids_connharm.duplicates import link_duplicates, peer_groups, same_person_groups

__all__ = [
    "edge_statistics",
    "link_duplicates",
    "measure_connectome",
    "parcel_coverage",
    "same_person_groups",
    "scan_qc",
]

MAX_LOST_REGIONS = 0.05  # the share of the atlas that may be missing or disconnected
MAX_MEAN_FD = 0.5  # mean framewise displacement, in mm
MIN_PEERS = 3  # With fewer scans, none can be called the outlier.
OUTLIER_Z = 4.0  # robust SDs from the peers' median
MIN_PEERS_FOR_OWN_SD = 20  # A smaller group's SD is taken to be at least that of the whole study.
MAD_TO_SD = 1.4826  # converts a normal distribution's median absolute deviation to its SD
MAX_REGIONS_NAMED = 5  # in a message


class _OutlierRule(NamedTuple):
    """Flags a measure that, after ``transform``, is an outlier and is over ``margin`` from the median."""

    measure: str
    label: str
    transform: Callable[[pd.Series], pd.Series]
    margin: float
    two_sided: bool = True


def _log_dissimilarity(similarity: pd.Series) -> pd.Series:
    return np.log((1 - similarity).clip(1e-6))


def _similarity_rule(label: str) -> _OutlierRule:
    # In the output tables, the similarity to the site mean is the column "likeness".
    return _OutlierRule("likeness", label, _log_dissimilarity, np.log(1.5), two_sided=False)


_OUTLIER_RULES = {
    "sc": [
        _OutlierRule("total", "Total SC weight", np.log, np.log(1.5)),
        _OutlierRule("density", "SC density", np.log, np.log(1.25)),
        _similarity_rule("SC similarity to the site mean"),
    ],
    "fc": [
        _OutlierRule("mean", "Mean FC", lambda values: values, 0.2),
        _similarity_rule("FC similarity to the site mean"),
    ],
}


# One scan on its own


def measure_connectome(
    matrix: np.ndarray, modality: Modality, regions: Sequence[str], *, mean_fd: float | None = None
) -> dict[str, Any]:
    """The QC measures of one matrix for its sidecar, with the ``flags`` that need no other scan."""
    measures, lost = _measure_scan(to_edges(np.asarray(matrix, float)), modality)
    names = np.array(regions)
    motion = mean_fd if modality == "fc" else None
    flags = _single_scan_flags(names, lost, measures.get("components", 1), motion)
    return measures | {"lost_regions": listing(names[lost], MAX_REGIONS_NAMED), "flags": list(flags)}


def edge_statistics(edges: np.ndarray, modality: Modality) -> dict[str, float]:
    """The total weight and density of one scan's SC, or the mean, SD and negative share of its FC."""
    known = edges[~np.isnan(edges)].astype(float)
    if not len(known):
        raise ScanError(f"The {modality.upper()} is missing throughout.")
    if modality == "sc":
        return {"total": float(known.sum()), "density": float((known > 0).mean())}
    return {
        "mean": float(known.mean()),
        "sd": float(known.std()),
        "negative_share": float((known < 0).mean()),
    }


def _measure_scan(edges: np.ndarray, modality: Modality) -> tuple[dict[str, float], np.ndarray]:
    """The measures of one scan, and a mask of its lost regions: those that are missing or disconnected."""
    measures, adjacency = edge_statistics(edges, modality), _adjacency(edges, modality)
    lost = np.asarray(~adjacency.any(1))
    known = ~np.isnan(edges)
    n_missing = 0 if known.all() else int((~to_matrices(known, False).any(1)).sum())
    if modality == "sc":
        measures["components"] = _count_components(adjacency)
        measures["disconnected_regions"] = int(lost.sum()) - n_missing
    return measures | {"missing_regions": n_missing}, lost


def _adjacency(edges: np.ndarray, modality: Modality) -> np.ndarray:
    """A boolean matrix of the SC edges that are positive, or of the FC edges that are not missing."""
    present = edges > 0 if modality == "sc" else ~np.isnan(edges)
    return to_matrices(present, False)


def _count_components(adjacency: np.ndarray) -> int:
    """Count connected components by breadth-first search, leaving out isolated regions."""
    unreached, n_components = adjacency.any(1), 0
    while unreached.any():
        n_components += 1
        frontier = np.arange(len(adjacency)) == unreached.argmax()
        while frontier.any():
            unreached &= ~frontier
            frontier = adjacency[frontier].any(0) & unreached
    return n_components


def _single_scan_flags(
    regions: np.ndarray, lost: np.ndarray, n_components: float, mean_fd: float | None
) -> Iterator[str]:
    if lost.sum() > max(1, MAX_LOST_REGIONS * len(regions)):
        names = listing(regions[lost], MAX_REGIONS_NAMED)
        yield f"{lost.sum()} of {len(regions)} regions are missing or disconnected: {names}."
    if n_components > 1:
        yield f"The SC graph has {n_components:.0f} separate components."
    if mean_fd is not None and mean_fd > MAX_MEAN_FD:
        yield f"Mean framewise displacement is {mean_fd:.3g} mm, above {MAX_MEAN_FD} mm."


# A whole cohort


def scan_qc(cohort: Cohort) -> pd.DataFrame:
    """A row for each scan of an unharmonized cohort: its measures, and its ``flags`` in plain sentences."""
    modalities = [modality for modality in cohort.edges if cohort.has(modality).any()]
    table = pd.concat([_modality_qc(cohort, modality) for modality in modalities], axis=1)
    by_modality = table[[f"{modality}_flags" for modality in modalities]].to_numpy()
    same_person = same_person_flags(link_duplicates(cohort).scans)
    flags = [" ".join(filter(None, texts)) for texts in np.column_stack([by_modality, same_person])]
    return table.assign(flags=flags, flagged=[bool(text) for text in flags])


def parcel_coverage(cohort: Cohort) -> pd.DataFrame:
    """For each site and region, the share of scans in which it is neither missing nor disconnected."""
    tables = []
    for modality, edges in cohort.edges.items():
        for site, rows in cohort.scans.iloc[cohort.distinct(modality)].groupby("site").groups.items():
            coverage = np.mean([_adjacency(edges[row], modality).any(1) for row in rows], axis=0)
            columns = {"region": cohort.regions, "n_scans": len(rows), "coverage": coverage}
            tables.append(pd.DataFrame({"modality": modality, "site": site, **columns}))
    return pd.concat(tables, ignore_index=True)


def _modality_qc(cohort: Cohort, modality: Modality) -> pd.DataFrame:
    """The measures and flags of one modality, in columns prefixed by it, with a row for every scan."""
    edges, regions = cohort.edges[modality], np.array(cohort.regions)
    first_rows = _first_row_with_same_connectome(cohort, modality)
    scans = cohort.scans.loc[first_rows.unique()]
    measures, lost_masks = zip(*(_measure_scan(edges[row], modality) for row in scans.index), strict=True)
    table = pd.DataFrame(measures, scans.index)

    group = peer_groups(scans, modality)
    peers = scans.groupby(group)
    has_peers = peers["site"].transform("size") >= MIN_PEERS
    table["likeness"] = pd.concat(_similarity_to_site_mean(edges, rows.index, modality) for _, rows in peers)

    # Lost regions and extra components that most peers share are not held against a scan.
    lost = pd.DataFrame(np.array(lost_masks), scans.index)
    lost_by_most_peers = (lost.groupby(group).transform("mean") > 0.5).mul(has_peers, axis=0)
    own_losses = (lost & ~lost_by_most_peers).to_numpy()
    n_components = table.get("components", pd.Series(1, scans.index))
    is_usual = has_peers & (n_components <= n_components.groupby(group).transform("median"))
    n_components = n_components.mask(is_usual, 1)

    motion = as_numbers(scans["mean_fd"]) if modality == "fc" and "mean_fd" in scans else [None] * len(scans)
    flags = {
        row: list(_single_scan_flags(regions, own_lost, n, mean_fd))
        for row, own_lost, n, mean_fd in zip(scans.index, own_losses, n_components, motion, strict=True)
    }
    for row, flag in _outlier_flags(table[has_peers], group[has_peers], modality):
        flags[row].append(flag)
    for row in _copies_within_person(edges, scans["participant_id"]):
        flags[row].append(f"The {modality.upper()} is a copy of another of this person's scans.")
    table["lost_regions"] = [listing(regions[mask], MAX_REGIONS_NAMED) for mask in lost_masks]
    table["flags"] = [" ".join(sentences) for sentences in flags.values()]

    every_scan = table.loc[first_rows].set_axis(first_rows.index).reindex(cohort.scans.index)
    return every_scan.fillna({"lost_regions": "", "flags": ""}).add_prefix(f"{modality}_")


def _first_row_with_same_connectome(cohort: Cohort, modality: Modality) -> pd.Series:
    """For each row that has the modality, the first with its connectome. A session's tasks share one SC."""
    scans = cohort.scans[cohort.has(modality)]
    rows, id_column = scans.index.to_series(), f"{modality}_id"
    if id_column not in scans:
        return rows
    return rows.groupby(scans[id_column], dropna=False).transform("first")


def _similarity_to_site_mean(edges: np.ndarray, rows: pd.Index, modality: Modality) -> pd.Series:
    """Each scan's correlation with the mean of the other ``rows``.

    Scans are scaled to a root mean square of one, so that a scan with large weights does not dominate the
    mean. They are read twice, one at a time, which avoids a copy of the whole site's edges.
    """

    def normalized(row: int) -> tuple[np.ndarray, np.ndarray]:
        values = variance_stabilized(edges[row], modality)
        known = ~np.isnan(values)
        values[~known] = 0
        root_mean_square = np.sqrt(values @ values / known.sum())
        return values / (root_mean_square or 1), known

    sums, counts = np.zeros((2, edges.shape[1]))
    for values, known in map(normalized, rows):
        sums += values
        counts += known
    similarities = []
    for values, known in map(normalized, rows):
        n_others = np.where(known & (counts > 1), counts - 1, np.nan)
        similarities.append(pearson_r(values, (sums - values) / n_others))
    return pd.Series(similarities, rows)


def _outlier_flags(measures: pd.DataFrame, group: pd.Series, modality: Modality) -> Iterator[tuple[int, str]]:
    """The row and the flag of each outlying measure. Scans with the same ``group`` code are peers."""
    for rule in _OUTLIER_RULES[modality]:
        values = measures[rule.measure]
        with np.errstate(divide="ignore"):
            transformed = rule.transform(values)
        deviations = transformed - transformed.groupby(group).transform("median")
        limit = np.maximum(rule.margin, OUTLIER_Z * _robust_sd(deviations, group))
        distances = deviations.abs() if rule.two_sided else deviations
        medians = values.groupby(group).transform("median")
        for row in values.index[distances > limit]:
            value, median = _rounded(values[row]), _rounded(medians[row])
            yield row, f"{rule.label} is {value}; the site's median is {median}."


def _robust_sd(deviations: pd.Series, group: pd.Series) -> pd.Series:
    """For each scan, the SD of its group, estimated from the median absolute deviation."""
    by_group = deviations.abs().groupby(group)
    group_mad, study_mad = by_group.transform("median"), deviations.abs().median()
    is_large = by_group.transform("size") >= MIN_PEERS_FOR_OWN_SD
    return MAD_TO_SD * group_mad.where(is_large, group_mad.clip(lower=study_mad))


def _rounded(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def _copies_within_person(edges: np.ndarray, people: pd.Series) -> pd.Index:
    """The rows whose matrix is identical to an earlier one under the same label."""
    digests = [xxh3_128_hexdigest(edges[row].tobytes()) for row in people.index]
    return people.index[people.to_frame().assign(digest=digests).duplicated()]


def same_person_flags(scans: pd.DataFrame) -> list[str]:
    """Flag a person's later labels, and not the first, so that excluding flagged scans leaves one in."""
    return [
        "" if first == label else f"The connectomes match those of {first}: one person has two labels."
        for label, first in zip(scans["participant_id"], person_ids(scans), strict=True)
    ]
