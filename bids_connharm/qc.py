"""Quality measures of unharmonized connectomes, and flags that say why a scan may have failed.

Some faults show in a scan alone. Others show only beside its *peers*: the scans of the same site and, for FC,
the same task.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numba import njit
from pandas.api.extensions import take
from xxhash import xxh3_128_hexdigest

from bids_connharm.core.cohort import Cohort
from bids_connharm.core.edges import Modality, count_regions, to_edges, to_matrices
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
    transform: Callable[[np.ndarray], np.ndarray]
    margin: float
    two_sided: bool = True


def _log_dissimilarity(similarity: np.ndarray) -> np.ndarray:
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
    known = edges[~np.isnan(edges)].astype(float, copy=False)
    if not len(known):
        raise ScanError(f"The {modality.upper()} is missing throughout.")
    if modality == "sc":
        return {"total": float(known.sum()), "density": _share(known > 0)}
    return {"mean": float(known.mean()), "sd": float(known.std()), "negative_share": _share(known < 0)}


def _share(mask: np.ndarray) -> float:
    return float(np.count_nonzero(mask) / len(mask))


def _measure_scan(edges: np.ndarray, modality: Modality) -> tuple[dict[str, float], np.ndarray]:
    """The measures of one scan, and a mask of its lost regions: those that are missing or disconnected."""
    measures, lost = edge_statistics(edges, modality), _lost_regions(edges, modality)
    n_missing = int(np.count_nonzero(_regions_without(~np.isnan(edges))))
    if modality == "sc":
        measures["components"] = _count_components(to_matrices(edges > 0, False))
        measures["disconnected_regions"] = int(np.count_nonzero(lost)) - n_missing
    return measures | {"missing_regions": n_missing}, lost


def _lost_regions(edges: np.ndarray, modality: Modality) -> np.ndarray:
    return _regions_without(edges > 0 if modality == "sc" else ~np.isnan(edges))


def _regions_without(marked: np.ndarray) -> np.ndarray:
    """A mask of the regions that have none of the ``marked`` edges."""
    if marked.all():
        return np.zeros(count_regions(len(marked)), bool)
    return np.asarray(~to_matrices(marked, False).any(1))


def _count_components(adjacency: np.ndarray) -> int:
    """Count connected components by breadth-first search, leaving out isolated regions."""
    unreached, n_components = np.asarray(adjacency.any(1)), 0
    while unreached.any():
        n_components += 1
        frontier = unreached.nonzero()[0][:1]
        while len(frontier):
            unreached[frontier] = False
            frontier = (adjacency[frontier].any(0) & unreached).nonzero()[0]
    return n_components


def _single_scan_flags(
    regions: np.ndarray, lost: np.ndarray, n_components: float, mean_fd: float | None
) -> Iterator[str]:
    n_lost = np.count_nonzero(lost)
    if n_lost > max(1, MAX_LOST_REGIONS * len(regions)):
        names = listing(regions[lost], MAX_REGIONS_NAMED)
        yield f"{n_lost} of {len(regions)} regions are missing or disconnected: {names}."
    if n_components > 1:
        yield f"The SC graph has {n_components:.0f} separate components."
    if mean_fd is not None and mean_fd > MAX_MEAN_FD:
        yield f"Mean framewise displacement is {mean_fd:.3g} mm, above {MAX_MEAN_FD} mm."


# A whole cohort


def scan_qc(cohort: Cohort) -> pd.DataFrame:
    """A row for each scan of an unharmonized cohort: its measures, and its ``flags`` in plain sentences."""
    modalities = [modality for modality in cohort.edges if cohort.has(modality).any()]
    columns = {
        f"{modality}_{name}": values
        for modality in modalities
        for name, values in _modality_qc(cohort, modality).items()
    }
    by_modality = [columns[f"{modality}_flags"] for modality in modalities]
    same_person = same_person_flags(link_duplicates(cohort).scans)
    flags = [" ".join(filter(None, texts)) for texts in zip(*by_modality, same_person, strict=True)]
    return pd.DataFrame(columns | {"flags": flags, "flagged": list(map(bool, flags))}, cohort.scans.index)


def parcel_coverage(cohort: Cohort) -> pd.DataFrame:
    """For each site and region, the share of scans in which it is neither missing nor disconnected."""
    tables = []
    for modality, edges in cohort.edges.items():
        for site, rows in cohort.scans.iloc[cohort.distinct(modality)].groupby("site").groups.items():
            coverage = np.mean([~_lost_regions(edges[row], modality) for row in rows], axis=0)
            columns = {"region": cohort.regions, "n_scans": len(rows), "coverage": coverage}
            tables.append(pd.DataFrame({"modality": modality, "site": site, **columns}))
    return pd.concat(tables, ignore_index=True)


def _modality_qc(cohort: Cohort, modality: Modality) -> dict[str, np.ndarray]:
    """The measures and flags of one modality, as columns with an entry for every scan."""
    edges, regions, scans = cohort.edges[modality], np.array(cohort.regions), cohort.scans
    rows, position = _distinct_connectomes(cohort, modality)
    measures, lost_masks = zip(*(_measure_scan(edges[row], modality) for row in rows), strict=True)
    table = {name: np.array([of_scan[name] for of_scan in measures]) for name in measures[0]}

    group = pd.factorize(peer_groups(scans, modality)[rows])[0]
    has_peers = np.bincount(group)[group] >= MIN_PEERS
    own_losses, n_components = np.array(lost_masks), table.get("components", np.ones(len(rows))).copy()
    table["likeness"] = np.empty(len(rows))
    for code in range(group.max() + 1):
        peers = np.flatnonzero(group == code)
        table["likeness"][peers] = _similarity_to_site_mean(edges, rows[peers], modality)
        if len(peers) >= MIN_PEERS:
            # Lost regions and extra components that most peers share are not held against a scan.
            own_losses[peers] &= own_losses[peers].mean(0) <= 0.5
            n_components[peers[n_components[peers] <= np.median(n_components[peers])]] = 1

    has_motion = modality == "fc" and "mean_fd" in scans
    motion = as_numbers(scans["mean_fd"].iloc[rows]) if has_motion else [None] * len(rows)
    flags = [
        list(_single_scan_flags(regions, own_lost, n, mean_fd))
        for own_lost, n, mean_fd in zip(own_losses, n_components, motion, strict=True)
    ]
    for scan, flag in _outlier_flags(table, np.flatnonzero(has_peers), group, modality):
        flags[scan].append(flag)
    for scan in _copies_within_person(edges, rows, scans["participant_id"].to_numpy()):
        flags[scan].append(f"The {modality.upper()} is a copy of another of this person's scans.")
    texts = {
        "lost_regions": [listing(regions[mask], MAX_REGIONS_NAMED) for mask in lost_masks],
        "flags": [" ".join(sentences) for sentences in flags],
    }
    return {name: take(values, position, allow_fill=True) for name, values in table.items()} | {
        name: np.array([*values, ""], object)[position] for name, values in texts.items()
    }


def _distinct_connectomes(cohort: Cohort, modality: Modality) -> tuple[np.ndarray, np.ndarray]:
    """The first row of each connectome, and each scan's connectome or -1. A session's tasks share one SC."""
    rows, position = np.flatnonzero(cohort.has(modality)), np.full(len(cohort), -1)
    ids = cohort.scans.get(f"{modality}_id", cohort.scans.index)
    position[rows] = pd.factorize(ids.array[rows], use_na_sentinel=False)[0]
    return rows[np.unique(position[rows], return_index=True)[1]], position


def _similarity_to_site_mean(edges: np.ndarray, rows: np.ndarray, modality: Modality) -> list[float]:
    """Each scan's correlation with the mean of the other ``rows``.

    Scans are scaled to a root mean square of one, so that a scan with large weights does not dominate the
    mean. They are read twice, one at a time, which avoids a copy of the whole site's edges.
    """
    sums, counts = np.zeros((2, edges.shape[1]))
    scales = [_add_scaled(variance_stabilized(edges[row], modality), sums, counts) for row in rows]
    n_others = np.where(counts > 1, counts - 1, np.nan)
    scaled = (
        variance_stabilized(edges[row], modality) / scale for row, scale in zip(rows, scales, strict=True)
    )
    return [pearson_r(values, (sums - values) / n_others) for values in scaled]


@njit(cache=True)
def _add_scaled(values: np.ndarray, sums: np.ndarray, counts: np.ndarray) -> float:
    """Add the known values, divided by their root mean square, which is returned."""
    known = ~np.isnan(values)
    values = np.where(known, values, 0)
    scale = np.sqrt(values @ values / known.sum()) or 1.0
    sums += values / scale
    counts += known
    return scale


def _outlier_flags(
    measures: dict[str, np.ndarray], scans: np.ndarray, groups: np.ndarray, modality: Modality
) -> Iterator[tuple[int, str]]:
    """The scan and the flag of each outlying measure among ``scans``. Those of one group are peers."""
    rules, group = _OUTLIER_RULES[modality], groups[scans]
    values = np.array([measures[rule.measure][scans] for rule in rules])
    with np.errstate(divide="ignore", invalid="ignore"):
        transformed = np.array([rule.transform(row) for rule, row in zip(rules, values, strict=True)])
        deviations = transformed - _group_medians(transformed, group)
    limits, medians = OUTLIER_Z * _robust_sd(deviations, group), _group_medians(values, group)
    for k, rule in enumerate(rules):
        distances = np.abs(deviations[k]) if rule.two_sided else deviations[k]
        for outlier in np.flatnonzero(distances > np.maximum(rule.margin, limits[k])):
            value, median = _rounded(values[k, outlier]), _rounded(medians[k, outlier])
            yield scans[outlier], f"{rule.label} is {value}; the site's median is {median}."


def _robust_sd(deviations: np.ndarray, group: np.ndarray) -> np.ndarray:
    """For each measure and scan, the SD of its group, estimated from the median absolute deviation."""
    group_mad, study_mad = (_group_medians(np.abs(deviations), codes) for codes in (group, 0 * group))
    is_large = np.bincount(group)[group] >= MIN_PEERS_FOR_OWN_SD
    return MAD_TO_SD * np.where(is_large, group_mad, np.maximum(group_mad, study_mad))


def _group_medians(values: np.ndarray, group: np.ndarray) -> np.ndarray:
    """For each measure and scan, the median of its group's known values."""
    return pd.DataFrame(values.T).groupby(group).transform("median").to_numpy().T


def _rounded(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def _copies_within_person(edges: np.ndarray, rows: np.ndarray, people: np.ndarray) -> Iterator[int]:
    """The positions of the ``rows`` whose matrix is identical to an earlier one under the same label."""
    first: dict[tuple[str, str], int] = {}
    for scan, row in enumerate(rows):
        if first.setdefault((people[row], xxh3_128_hexdigest(edges[row].tobytes())), scan) != scan:
            yield scan


def same_person_flags(scans: pd.DataFrame) -> list[str]:
    """Flag a person's later labels, and not the first, so that excluding flagged scans leaves one in."""
    return [
        "" if first == label else f"The connectomes match those of {first}: one person has two labels."
        for label, first in zip(scans["participant_id"], person_ids(scans), strict=True)
    ]
