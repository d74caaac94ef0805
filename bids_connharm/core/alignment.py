"""Match the regions of single connectomes, so that they can be pooled on one atlas."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from bids_connharm.core.atlas import Atlas, is_numbered
from bids_connharm.core.connectome import FIRST_LABEL, Connectome, Metadata
from bids_connharm.core.edges import Modality
from bids_connharm.core.errors import InputError, listing
from bids_connharm.core.messages import Log
from bids_connharm.core.timeseries import on_atlas

# Two lists of regions are of one atlas if they share this much of the longer list.
MIN_OVERLAP = 0.6


class Header(NamedTuple):
    """A connectome without its edges, so that all the edges need not be in memory twice.

    ``own_labels`` are its label numbers, where ``atlas`` also has those that only other scans have.
    """

    atlas: Atlas
    measure: str
    metadata: Metadata
    dtype: np.dtype
    own_labels: Atlas | None = None


@dataclass
class Alignment:
    """The cohort's atlas, and for the atlas of each scan, where its edges go or why it does not fit."""

    atlas: Atlas
    edge_positions: dict[Atlas, np.ndarray | slice] = field(default_factory=dict)
    mismatches: dict[Atlas, str] = field(default_factory=dict)


def unite_labels(headers: dict[str, Header], model_atlas: Atlas | None, log: Log) -> dict[str, Header]:
    """New headers for the scans that go by label numbers, if they differ: each gets the labels of all."""
    labels = _label_numbers(headers)
    n_scans = Counter(labels.values())
    if not n_scans:
        return {}
    usual = max(n_scans, key=lambda atlas: (n_scans[atlas], len(atlas)))
    alike = {atlas for atlas in n_scans if _overlap(atlas, usual) >= MIN_OVERLAP}
    regions = {region for atlas in alike for region in atlas.regions}
    united = Atlas(usual.name, tuple(sorted(regions, key=int)))
    if model_atlas and regions < set(model_atlas.regions) and _overlap(united, model_atlas) >= MIN_OVERLAP:
        united = replace(model_atlas, name=usual.name)
    elif len(alike) == 1:
        return {}
    for atlas in n_scans:
        if atlas in alike and len(atlas) < len(united):
            _warn_of_lacking(n_scans[atlas], _regions_only_in(united, atlas), log)
    return {
        source_id: headers[source_id]._replace(atlas=united, own_labels=atlas)
        for source_id, atlas in labels.items()
        if atlas in alike
    }


def _label_numbers(headers: dict[str, Header]) -> dict[str, Atlas]:
    """The label numbers of each scan that is headed by some."""
    atlases = {header.atlas for header in headers.values()}
    irregular = {one for one in atlases if all(map(str.isdecimal, one.regions)) and not is_numbered(one)}
    # A header 0, 1, 2 and so on only counts rows, as in pandas, unless other scans show gaps in it.
    start_at_zero = any("0" in atlas.regions for atlas in irregular)
    labels = {}
    for source_id, header in headers.items():
        first = header.metadata.get(FIRST_LABEL)
        if header.atlas in irregular or first == 1:
            labels[source_id] = header.atlas
        elif first == 0 and start_at_zero:
            labels[source_id] = replace(header.atlas, regions=tuple(map(str, range(len(header.atlas)))))
    return labels


def on_all_labels(connectome: Connectome, header: Header) -> Connectome:
    """The connectome on its header's atlas, with NaN for the labels that it lacks."""
    if not header.own_labels:
        return connectome
    edges = np.full(header.atlas.n_edges, np.nan, header.dtype)
    edges[header.atlas.edge_positions(header.own_labels)] = connectome.edges
    series = connectome.timeseries
    if series is not None:
        series = on_atlas(series, header.own_labels.regions, header.atlas)
    return replace(connectome, atlas=header.atlas, edges=edges, timeseries=series)


def _warn_of_lacking(n_scans: int, regions: list[str], log: Log) -> None:
    log.warn(f"{n_scans} scans lack the regions {listing(regions, 5)}, which are missing there.")


def align_atlases(n_scans: Counter[Atlas], model_atlas: Atlas | None, log: Log) -> Alignment:
    if model_atlas and any(_fits_model(atlas, model_atlas) for atlas in n_scans):
        common = model_atlas
    else:
        common = _common_atlas(n_scans)
    if model_atlas and common is not model_atlas and is_numbered(common):
        raise InputError(
            f"The scans have {len(common)} unnamed regions of atlas {common.name}, and the model has "
            f"{len(model_atlas)} of atlas {model_atlas.name}. Use the model's atlas, or name the regions "
            "with --atlas-table."
        )
    if is_numbered(common):
        log.warn("The matrices do not name their regions, which are numbered: see --atlas-table.")
    alignment = Alignment(common)
    for atlas, count in n_scans.items():
        mismatch = _mismatch(atlas, common)
        if mismatch:
            alignment.mismatches[atlas] = mismatch
            continue
        in_place = is_numbered(atlas) or atlas.regions == common.regions
        alignment.edge_positions[atlas] = slice(None) if in_place else common.edge_positions(atlas)
        lacking = _regions_only_in(common, atlas)
        if is_numbered(atlas) and not is_numbered(common):
            log.warn(f"{count} matrices do not name their regions; they are taken to follow the others.")
        elif lacking:
            _warn_of_lacking(count, lacking, log)
    return alignment


def _fits_model(atlas: Atlas, model_atlas: Atlas) -> bool:
    """Under another name it must have every region: a coarser atlas may reuse the names of a finer one."""
    if atlas.name.casefold() == model_atlas.name.casefold():
        return not _mismatch(atlas, model_atlas)
    return not is_numbered(atlas) and set(atlas.regions) == set(model_atlas.regions)


def _common_atlas(n_scans: Mapping[Atlas, int]) -> Atlas:
    """The commonest list of regions, with the further regions of the scans that otherwise agree with it."""
    with_names = [atlas for atlas in n_scans if not is_numbered(atlas)]
    ranked = sorted(with_names or n_scans, key=lambda atlas: (-n_scans[atlas], -len(atlas)))
    commonest, regions = ranked[0], list(ranked[0].regions)
    if not with_names:
        return commonest
    for atlas in ranked[1:]:
        if _overlap(atlas, commonest) >= MIN_OVERLAP and not _only_renames(atlas, commonest):
            known = set(regions)
            for k, region in enumerate(atlas.regions):
                if region not in known:
                    after_previous = regions.index(atlas.regions[k - 1]) + 1 if k else 0
                    regions.insert(after_previous, region)
    # A few incomplete scans with names must not make more scans without names fail.
    n_fitting = sum(
        count for atlas, count in n_scans.items() if atlas in with_names or len(atlas) == len(regions)
    )
    most_scans = max(n_scans, key=lambda atlas: n_scans[atlas])
    if n_scans[most_scans] > n_fitting:
        return most_scans
    complete = (atlas for atlas in ranked if set(atlas.regions) == set(regions))
    return next(complete, Atlas(commonest.name, tuple(regions)))


def _only_renames(atlas: Atlas, other: Atlas) -> bool:
    """Whether each new name replaces another in the same row, so that it is no further region."""
    new_names = set(_regions_only_in(atlas, other))
    rows = zip(atlas.regions, other.regions, strict=False)
    return len(atlas) == len(other) and all(ours == theirs or ours in new_names for ours, theirs in rows)


def _mismatch(atlas: Atlas, common: Atlas) -> str | None:
    """Why a scan's regions cannot be matched to those of the common atlas, or None if they can."""
    if is_numbered(atlas) and len(atlas) == len(common):
        return None
    if is_numbered(atlas) or is_numbered(common):
        return (
            f"It has {len(atlas)} regions and the other scans {len(common)}; without names they cannot be "
            "matched. Name them with --atlas-table."
        )
    extra, lacking = _regions_only_in(atlas, common), _regions_only_in(common, atlas)
    if not extra and _overlap(atlas, common) >= MIN_OVERLAP:
        return None
    return (
        f"Its regions are not those of the other scans. Only in it: {listing(extra, 5) or 'none'}. "
        f"Only in them: {listing(lacking, 5) or 'none'}."
    )


def _regions_only_in(atlas: Atlas, other: Atlas) -> list[str]:
    known = set(other.regions)
    return [region for region in atlas.regions if region not in known]


def _overlap(first: Atlas, second: Atlas) -> float:
    return len(set(first.regions) & set(second.regions)) / max(len(first), len(second))


def require_shared_regions(scans: Iterable[tuple[Modality, Atlas]], alignment: Alignment) -> None:
    """Refuse a study in which a whole modality does not fit, or each has regions that the other lacks."""
    atlases: dict[Modality, set[Atlas]] = defaultdict(set)
    for modality, own_atlas in scans:
        atlases[modality].add(own_atlas)
    if len(atlases) == 1:
        return
    sc = {region for atlas in atlases["sc"] for region in atlas.regions}
    fc = {region for atlas in atlases["fc"] for region in atlas.regions}
    whole_modality_fails = any(used <= alignment.mismatches.keys() for used in atlases.values())
    all_have_names = not any(map(is_numbered, atlases["sc"] | atlases["fc"]))
    if whole_modality_fails or (all_have_names and sc - fc and fc - sc):
        raise InputError(
            f"On atlas {alignment.atlas.name}, SC and FC have other regions. Only in SC: "
            f"{listing(sorted(sc - fc), 5) or 'none'}. Only in FC: {listing(sorted(fc - sc), 5) or 'none'}. "
            "Use one atlas for both, name the regions with --atlas-table, or pass --fc-measure none."
        )
