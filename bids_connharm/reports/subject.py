"""One person's report. A run writes thousands, so this module does not import matplotlib or pybtex."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache

import numpy as np
import pandas as pd

from bids_connharm.core.atlas import Atlas
from bids_connharm.core.visits import natural_key
from bids_connharm.io.layout.entities import entities_after_subject
from bids_connharm.reports.charts.heatmaps import COMPACT, connectivity_scale, difference_scale
from bids_connharm.reports.charts.matrices import MatrixAxis, MatrixPanel, matrix_grid, region_axis
from bids_connharm.reports.context import StudyContext
from bids_connharm.reports.formatting import (
    MODALITY_NAMES,
    as_heading,
    format_count,
    format_value,
    subject_label,
)
from bids_connharm.reports.inputs import RunRecord
from bids_connharm.reports.page import (
    BulletList,
    Cell,
    Chart,
    DefinitionList,
    Element,
    Picture,
    Section,
    Statement,
    Table,
    about_section,
    render_page,
)
from bids_connharm.reports.sections.own_prediction import own_prediction_section

_MATRIX_CAPTIONS = {
    "sc": "white is no connection and grey is missing. Expect the strongest connections within each "
    "hemisphere. A white cross, or a nearly empty matrix, means "
    "that tractography or registration failed.",
    "fc": "grey is missing. Expect blocks of regions that work together. "
    "A matrix that is red throughout suggests motion or a global signal, and a pale cross a region "
    "without signal.",
}
_OVERLAY_CAPTION = (
    "The regions, in colour, should follow the grey matter inside the yellow outline of the brain mask. "
    "Regions outside it or deep in the white matter mean that QSIPrep's registration failed."
)
_QC_LABELS = {
    "total": "Total weight",
    "components": "Connected components",
    "mean": "Mean correlation",
    "sd": "SD of correlations",
    "negative_share": "Share of negative edges",
    "likeness": "Similarity to the site mean",
    "mean_fd": "Motion (mean FD, mm)",
    "n_volumes": "Volumes",
    "n_directions": "Directions",
    "bvalue": "b-value",
}
_HARMONIZED_CAPTION = " Harmonization should change the overall level and leave the pattern recognizable."
# The BIDS entities that tell a person's scans apart, with their prefixes in file names.
_SCAN_PREFIXES = {"session": "ses", "task": "task", "acquisition": "acq", "run": "run"}
_SEPARATOR = " \N{MIDDLE DOT} "


@dataclass(frozen=True)
class ConnectomeSummary:
    """What the report shows of one connectome. Matrices have shape (n_regions, n_regions).

    ``name`` is the BIDS stem of its files. ``flags`` say why the scan may have failed, and ``notes`` what was
    repaired or assumed. ``overlay`` is a JPEG in base 64 of the atlas on the scan, if the atlas was warped.
    """

    name: str
    modality: str
    measure: str
    atlas: Atlas
    assembled: np.ndarray
    harmonized: np.ndarray | None = None
    site: str | None = None
    qc: Mapping[str, object] = field(default_factory=dict)
    notes: Sequence[str] = ()
    flags: Sequence[str] = ()
    overlay: str = ""


def subject_report(
    participant_id: str,
    connectomes: Sequence[ConnectomeSummary],
    predictions: pd.DataFrame | None,
    failures: Mapping[str, str],
    run: RunRecord,
    context: StudyContext | None = None,
    overlays: Mapping[str, str] | None = None,
) -> str:
    """One person's report as HTML.

    ``failures`` gives the reason for each scan that could not be used, and ``overlays`` the picture of its
    atlas, if it has one. There is a ``context`` if the person is part of a group analysis.
    """
    connectomes = sorted(connectomes, key=lambda connectome: natural_key(connectome.name))
    sections = [
        own_prediction_section(participant_id, predictions, run, context),
        *(_connectome_section(connectome, context) for connectome in connectomes),
        *(
            Section(name, f"Failed: {name}", [_overlay(jpeg)], "Failed")
            for name, jpeg in (overlays or {}).items()
        ),
        about_section(run),
    ]
    sites = dict.fromkeys(f"site {connectome.site}" for connectome in connectomes if connectome.site)
    subtitle = _SEPARATOR.join([format_count(len(connectomes), "connectome"), *sites])
    statements = list(_statements(connectomes, failures))
    return render_page(
        subject_label(participant_id), subtitle, statements, sections, run, context is not None
    )


def _statements(connectomes: Sequence[ConnectomeSummary], failures: Mapping[str, str]) -> Iterator[Statement]:
    for name in sorted(failures, key=natural_key):
        yield Statement("Failed", "bad", f"{name} could not be used.", failures[name])
    flagged = [connectome for connectome in connectomes if connectome.flags]
    for connectome in flagged:
        reasons = " ".join(connectome.flags)
        yield Statement(
            _short_title(connectome), "caution", "This scan is flagged.", reasons, connectome.name
        )
    if not connectomes and not failures:
        yield Statement("Scans", "bad", "No connectome was found for this person.")
    elif not flagged and not failures:
        yield Statement("Scans", "good", "No scan failed, and none is flagged.")


def _scan_labels(connectome: ConnectomeSummary) -> list[str]:
    """Labels such as "ses-1" and "task-rest"."""
    entities = entities_after_subject(connectome.name)
    return [f"{prefix}-{entities[name]}" for name, prefix in _SCAN_PREFIXES.items() if name in entities]


def _short_title(connectome: ConnectomeSummary) -> str:
    return " ".join([connectome.modality.upper(), *_scan_labels(connectome)])


def _connectome_section(connectome: ConnectomeSummary, context: StudyContext | None) -> Section:
    compared = context.comparison(connectome.name, connectome.modality) if context else {}
    elements: list[Element] = [
        _matrices(connectome),
        *_beside_site(compared),
        _properties(connectome, compared),
    ]
    if connectome.overlay:
        elements.append(_overlay(connectome.overlay))
    if connectome.notes:
        elements.append(BulletList("Notes", connectome.notes))
    title = _SEPARATOR.join([MODALITY_NAMES[connectome.modality], *_scan_labels(connectome)])
    return Section(connectome.name, title, elements, _short_title(connectome))


def _overlay(jpeg: str) -> Picture:
    return Picture("The atlas on the b = 0 image", f"data:image/jpeg;base64,{jpeg}", _OVERLAY_CAPTION)


def _matrices(connectome: ConnectomeSummary) -> Chart:
    before, after = connectome.assembled, connectome.harmonized
    scale = connectivity_scale(connectome.modality, [before] if after is None else [before, after])
    panels, axis = [MatrixPanel("As assembled", before, scale)], _axis(connectome.atlas.regions)
    averaged = ", with neighbours averaged" if len(before) > COMPACT.max_pixels else ""
    caption = f"Regions are {axis.order_name}{averaged}; {_MATRIX_CAPTIONS[connectome.modality]}"
    if after is not None:
        change = after - before
        panels.append(MatrixPanel("Harmonized, on the same scale", after, scale, has_colour_bar=False))
        panels.append(MatrixPanel("Harmonized minus assembled", change, difference_scale(change)))
        caption += _HARMONIZED_CAPTION
    return Chart("", matrix_grid(panels, 3, axis, COMPACT), caption)


@lru_cache(maxsize=4)
def _axis(regions: tuple[str, ...]) -> MatrixAxis:
    atlas = Atlas("", regions)
    return region_axis(atlas.hemispheres, atlas.networks)


def _qc_label(measure: str) -> str:
    return _QC_LABELS.get(measure) or as_heading(measure)


def _beside_site(compared: Mapping[str, tuple[float, float, float, float]]) -> Iterator[Table]:
    rows = [
        (
            _qc_label(name),
            Cell(value, bold=value < low or value > high),
            mean,
            f"{format_value(low)} to {format_value(high)}",
        )
        for name, (value, mean, low, high) in compared.items()
    ]
    if rows:
        caption = "As assembled, beside the site's scans that are not flagged. Bold is outside their range."
        yield Table(
            "", pd.DataFrame(rows, columns=["Measure", "This scan", "Site mean", "Site range"]), caption
        )


def _properties(connectome: ConnectomeSummary, shown: Collection[str]) -> DefinitionList:
    entries = {
        "Scan": connectome.name,
        "Site": connectome.site,
        "Atlas": f"{connectome.atlas.name}, {len(connectome.atlas)} regions",
        "Measure": connectome.measure,
        **{_qc_label(name): value for name, value in connectome.qc.items() if name not in shown},
    }
    if shown and "mean_fd" not in shown:
        entries.setdefault(_qc_label("mean_fd"), "not given")
    return DefinitionList({name: value for name, value in entries.items() if pd.notna(value) and value != ""})
