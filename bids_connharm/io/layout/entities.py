"""BIDS names: the one place where they are parsed, built and filtered."""

import re
from collections.abc import Iterable, Mapping
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

from bids.layout import parse_file_entities
from bids.layout.models import Config, Entity
from bids.layout.writing import build_path

from bids_connharm.core.edges import Modality
from bids_connharm.core.errors import InputError, listing
from bids_connharm.io.files import read_json

Filters = dict[str, Any]

DATATYPES: dict[Modality, str] = {"sc": "dwi", "fc": "func"}
# The entities that tell the scans of one session apart.
SCAN_ENTITIES = ("task", "acquisition", "ceagent", "reconstruction", "direction", "run", "echo")
# Entities that pipelines write and pybids does not know.
EXTRA_ENTITIES = (
    "stat",
    "meas",
    "measure",
    "conndata",
    "hash",
    "cohort",
    "scale",
    "tpl",
    "bundle",
    "tract",
    "feature",
    "parc",
    "level",
)
# Some pipelines append these to their input's name. The last value counts, where pybids takes the first.
REPEATABLE_ENTITIES = ("space", "desc")
# pybids' name for each key that file names abbreviate.
LONG_NAMES = {
    "sub": "subject",
    "ses": "session",
    "acq": "acquisition",
    "ce": "ceagent",
    "rec": "reconstruction",
    "dir": "direction",
    "seg": "segmentation",
}
# The queries that a filter file may hold: ours, and fMRIPrep's and QSIPrep's.
FILTER_QUERIES: dict[str, Modality] = {"sc": "sc", "dwi": "sc", "fc": "fc", "bold": "fc"}
OUTPUT_PATTERN = (
    "[_task-{task}][_acq-{acquisition}][_ce-{ceagent}][_rec-{reconstruction}][_dir-{direction}]"
    "[_run-{run}][_echo-{echo}]_atlas-{atlas}_meas-{meas}"
)
# An entity's value as BIDS defines it, and as people also write it, with hyphens.
VALUE, INFORMAL_VALUE = "[a-zA-Z0-9+]+", "[^_.]+"
SESSION = re.compile(f"_ses-({INFORMAL_VALUE})")


@cache
def _definitions() -> dict[str, Entity]:
    ours = {key: Entity(key, f"^.*[_/]{key}-({VALUE})") for key in (*EXTRA_ENTITIES, *REPEATABLE_ENTITIES)}
    return {**Config.load("bids").entities, **Config.load("derivatives").entities, **ours}


@lru_cache(maxsize=2**14)
def parse_entities(name: str) -> Mapping[str, str]:
    """The entities in a name or a part of one, under pybids' names, such as ``session`` and ``task``.

    Parsing is slow and cached, so leave out the subject where many names differ only in that.
    """
    found = parse_file_entities(f"/{name}", entities=_definitions().values())
    return {entity: str(value) for entity, value in found.items()}


def entities_after_subject(name: str) -> Mapping[str, str]:
    """The entities in a name but its subject, so that everyone's names are parsed once."""
    return parse_entities(re.sub("^sub-[^_]*", "", name))


def scan_entities(entities: Mapping[str, str]) -> tuple[str | None, ...]:
    """The value of each of ``SCAN_ENTITIES``, or None."""
    return tuple(map(entities.get, SCAN_ENTITIES))


def split_session(name: str) -> tuple[str | None, str]:
    """``("1", "_dwi.json")`` for ``_ses-1_dwi.json``; None and the name if it starts with no session."""
    match = SESSION.match(name)
    return (match[1], name[match.end() :]) if match else (None, name)


def alphanumeric(text: str) -> str:
    """The letters and digits of a text, which can serve as an entity's value."""
    return re.sub(r"[^A-Za-z0-9]", "", text)


def bare_label(text: str, key: str) -> str:
    """``01`` for ``sub-01``, ``SUB_01`` or ``01``, given the key ``sub``."""
    return re.sub(rf"^{key}[-_]|[^A-Za-z0-9+]", "", text.strip(), flags=re.IGNORECASE)


def bare_atlas_name(text: str) -> str:
    """``L2018scale1`` for ``atlas-L2018_res-scale1``, as a user may copy it from a file's name."""
    return alphanumeric(re.sub(r"(atlas|seg|label|res|desc)-", "", text))


def atlas_of_table(name: str) -> str:
    """The atlas in an atlas table's name, which may have hyphens (``atlas-schaefer-100``); or empty text."""
    match = re.search(f"atlas-({INFORMAL_VALUE})", name)
    return alphanumeric(match[1]) if match else ""


def atlas_of_image(name: str) -> str:
    """The atlas in a label image's name, with its variant and scale; or empty text."""
    entities = parse_entities(name)
    if "atlas" not in entities and "segmentation" not in entities:
        return ""
    parts = [entities.get(entity, "") for entity in ("atlas", "segmentation", "scale", "desc")]
    parts += re.findall(r"scale\d+", entities.get("res", ""))  # as Connectome Mapper writes it
    return alphanumeric("".join(parts))


def space_of_image(name: str) -> str:
    """The space or template in an image's or a tractogram's name, with its cohort; or empty text."""
    entities = parse_entities(name)
    space = entities.get("space") or entities.get("tpl", "")
    if not space and "FSLMNI152" in name:
        space = "MNI152NLin6Asym"
    return f"{space}+{entities['cohort']}" if "cohort" in entities else space


def variant_of(name: str, ignoring: Iterable[str] = ()) -> str:
    """What a freely chosen name says besides its scan, atlas, measure and the keys in ``ignoring``."""
    keys = "|".join(["task", "acq", "ce", "rec", "dir", "run", "echo", "atlas", "seg", "meas", *ignoring])
    return re.sub(f"_({keys})-{VALUE}", "", name).strip("_.")


def output_stem(
    participant_id: str,
    session_id: str | None,
    modality: Modality,
    entities: Mapping[str, str],
    atlas: str,
    measure: str,
) -> str:
    """The start of a connectome's output paths, such as ``sub-X/dwi/sub-X_run-1_atlas-A_meas-M``."""
    levels = [participant_id, session_id] if session_id else [participant_id]
    ending = _stem_ending(scan_entities(entities), atlas, measure)
    return f"{'/'.join(levels)}/{DATATYPES[modality]}/{'_'.join(levels)}{ending}"


@cache
def _stem_ending(scan: tuple[str | None, ...], atlas: str, measure: str) -> str:
    entities = {name: value for name, value in zip(SCAN_ENTITIES, scan, strict=True) if value}
    return str(build_path({**entities, "atlas": atlas, "meas": measure}, [OUTPUT_PATTERN]))


def read_filters(path: Path) -> dict[Modality, Filters]:
    """The entity filters of a ``--bids-filter-file``, for each modality."""
    filters: dict[Modality, Filters] = {}
    for query, wanted in read_json(path).items():
        if query not in FILTER_QUERIES or not isinstance(wanted, dict):
            raise InputError(
                f'{path}: "{query}" is not a filter. Write filters as {{"fc": {{"task": "rest"}}}}, '
                f"under {listing(FILTER_QUERIES)}."
            )
        wanted = {LONG_NAMES.get(name, name): value for name, value in wanted.items()}
        unknown = sorted(set(wanted) - set(_definitions()))
        if unknown:
            raise InputError(
                f"{path}: no entity is called {listing(unknown)}. Use {listing(_definitions(), 60)}."
            )
        filters.setdefault(FILTER_QUERIES[query], {}).update(wanted)
    return filters


def passes_filters(entities: Mapping[str, str | None], filters: Filters) -> bool:
    """As in pybids, None means absent, ``*`` any value, and a list any of its items."""
    for name, wanted in filters.items():
        alternatives = wanted if isinstance(wanted, list) else [wanted]
        if not any(_matches(name, entities.get(name), alternative) for alternative in alternatives):
            return False
    return True


def _matches(name: str, value: str | None, wanted: object) -> bool:
    if value is None or wanted is None:
        return value is wanted
    optional_start = {"run": "0", "extension": "."}.get(name, "")
    return wanted == "*" or value.lstrip(optional_start) == str(wanted).lstrip(optional_start)
