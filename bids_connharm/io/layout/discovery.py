"""Find the connectomes of a study: index its folders, list the candidate files, and choose the sources."""

import os
import re
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

from bids_connharm.config import Selection
from bids_connharm.core.errors import InputError, ScanError, listing
from bids_connharm.core.messages import Log, Skipped
from bids_connharm.io.atlases.images import count_regions
from bids_connharm.io.layout.candidates import Candidate, Candidates, find_candidates
from bids_connharm.io.layout.entities import alphanumeric, bare_label
from bids_connharm.io.layout.index import File, Folder, dataset_names, find_folders, index_folder
from bids_connharm.io.layout.select import (
    USUAL_MEASURES,
    ChosenAtlas,
    apply_filter_file,
    choose_atlas,
    choose_files,
    choose_measure,
    choose_workflows,
    keep_usable,
)
from bids_connharm.io.layout.sources import Source, SourceBuilder
from bids_connharm.io.readers import TRACKING_READER, describe_assembly, get_reader, read_connectome

MAX_FILES_TRIED = 3  # In looking for a readable connectome, to learn the size of an atlas.
CITATION = re.compile(r" \[@[^]]*\]")


class Dataset(NamedTuple):
    """One raw dataset. ``prefix`` goes before its participant labels, if those of pooled datasets clash."""

    name: str
    root: Path
    prefix: str


@dataclass
class Discovery(Log):
    """What was found in a study, and the choices that were made.

    Attributes
    ----------
    sources
        The connectomes to read, sorted by id.
    datasets, session_tables
        The dataset and the ``sessions.tsv`` of each participant, by ``participant_id``.
    pooled
        Whether there are several datasets.
    """

    sources: list[Source] = field(default_factory=list)
    datasets: dict[str, Dataset] = field(default_factory=dict)
    session_tables: dict[str, Path] = field(default_factory=dict)
    pooled: bool = False


def discover(
    bids_dir: Path | str,
    selection: Selection,
    ignore: Path | None = None,
    *,
    model_atlas: str = "",
    tracking_seed: int | None = None,
) -> Discovery:
    """Choose one atlas, one measure for each modality and one file for each scan.

    The atlas and measures are chosen on everyone, and so is which files hold Fisher z, so that runs on
    different people agree. The folder ``ignore``, which is the run's own output, is never searched.
    Without a ``tracking_seed``, no source is chosen that needs tractography.
    """
    bids_dir = Path(os.path.abspath(bids_dir))  # noqa: PTH100 - links stay as given
    if not bids_dir.is_dir():
        raise InputError(f"{bids_dir} is not a folder. Give the folder of the study.")
    if selection.atlas_table and not selection.atlas_table.is_file():
        raise InputError(f"--atlas-table names {selection.atlas_table}, which is not a file.")
    found = Discovery()
    folders = find_folders(bids_dir, selection.derivatives, ignore, found)
    candidates = find_candidates(folders, selection, found, can_track=tracking_seed is not None)
    if selection.bids_filter_file:
        candidates = apply_filter_file(candidates, selection.bids_filter_file)
    candidates = choose_workflows(candidates, selection.workflow)
    atlas = choose_atlas(
        candidates, selection.atlas, lambda some: _count_regions(some, selection), model_atlas, found
    )
    datasets = _name_datasets(candidates, dataset_names(selection.derivatives, bids_dir), found)
    found.pooled = len(datasets) > 1
    builders = {
        root: _source_builder(dataset, folders, atlas, selection, found) for root, dataset in datasets.items()
    }

    all_fc: list[Candidate] = []
    for modality, requested in _keep_requested(candidates, datasets, selection).items():
        on_atlas = list(filter(atlas.is_used_by, candidates[modality]))
        if not on_atlas:
            continue
        measure = choose_measure(on_atlas, selection.measure(modality), found)
        if modality == "fc":
            all_fc = [candidate for candidate in on_atlas if measure in candidate.measures]
        usable = _keep_atlas_and_measure(requested, atlas, measure, datasets, found)
        chosen = choose_files(usable, selection.keep_runs, found)
        _log_origins(chosen, found)
        for candidate in chosen:
            root = candidate.file.folder.dataset
            source = builders[root].build(candidate, measure)
            if source.reader == TRACKING_READER:
                source = replace(source, options={**source.options, "seed": tracking_seed})
            found.sources.append(source)
            found.datasets[source.participant_id] = datasets[root]
    if not found.sources:
        last = found.skipped[-1]
        raise InputError(f"None of the scans asked for can be used. {last.item}: {last.reason}")
    found.sources.sort(key=lambda source: source.id)

    if found.pooled:  # How sites are named depends on everyone, whoever is selected.
        for file in _all_files(candidates):
            found.datasets[f"sub-{_participant_label(file, datasets)}"] = datasets[file.folder.dataset]
    for builder in builders.values():
        for table in builder.raw.files_ending_in("_sessions.tsv"):
            found.session_tables[f"sub-{builder.prefix}{table.subject}"] = table.path
    _mark_fisher_z(found, all_fc, datasets, builders, selection)
    return found


def _count_regions(candidates: list[Candidate], selection: Selection) -> int | None:
    """The size of the atlas that these candidates are on, or None if it cannot be read."""
    for candidate in candidates[:: max(1, len(candidates) // MAX_FILES_TRIED)][:MAX_FILES_TRIED]:
        folder = candidate.file.folder
        builder = SourceBuilder([], folder, "", candidate.atlas, False, selection)
        source = builder.build(
            candidate, min(candidate.measures, key=lambda name: name not in USUAL_MEASURES)
        )
        files = source.associated_files
        image = files.get("atlas") or files.get("parcellation")
        if image:
            return count_regions(image, files.get("labels"))
        with suppress(ScanError):
            return len(read_connectome(source).atlas)
    return None


def _mark_fisher_z(
    found: Discovery,
    all_fc: list[Candidate],
    datasets: dict[Path, Dataset],
    builders: dict[Path, SourceBuilder],
    selection: Selection,
) -> None:
    """Set ``fisher_z`` in the FC sources, from the files of everyone."""
    from bids_connharm.io.layout import fisher_z  # It reads the study table, which needs this module.

    example = next((source for source in found.sources if source.modality == "fc"), None)
    if not example:
        return

    def build(candidate: Candidate) -> Source:
        return builders[candidate.file.folder.dataset].build(candidate, example.measure)

    people = {
        f"sub-{_participant_label(one.file, datasets)}": datasets[one.file.folder.dataset] for one in all_fc
    }
    everyone = Discovery(
        datasets=found.datasets | people, session_tables=found.session_tables, pooled=found.pooled
    )
    verdict_on = fisher_z.decide(all_fc, build, everyone, selection, found)
    found.sources = [replace(source, fisher_z=verdict_on(source)) for source in found.sources]


def _all_files(candidates: Candidates) -> list[File]:
    return [candidate.file for of_modality in candidates.values() for candidate in of_modality]


def _participant_label(file: File, datasets: dict[Path, Dataset]) -> str:
    return f"{datasets[file.folder.dataset].prefix}{file.subject}"


def _name_datasets(candidates: Candidates, given_names: dict[Path, str], log: Log) -> dict[Path, Dataset]:
    """The datasets that have candidates, by root, with the prefixes that keep their participants apart."""
    people = {(file.folder.dataset, file.subject) for file in _all_files(candidates)}
    names = {root: given_names.get(root, root.name) for root in sorted({root for root, _ in people})}
    n_clashes = sum(count > 1 for count in Counter(subject for _, subject in people).values())
    prefixes = {root: alphanumeric(name) if n_clashes else "" for root, name in names.items()}
    labels = {f"{prefixes[root]}{subject}" for root, subject in people}
    if len(set(names.values())) < len(names) or len(labels) < len(people):
        raise InputError(f"The datasets {listing(names)} need distinct names: use --derivatives NAME=PATH.")
    if len(names) > 1:
        choice = f"Datasets pooled: {listing(names.values())}."
        if n_clashes:
            choice += f" Since {n_clashes} participant labels clash, each starts with its dataset's name."
        log.choices.append(choice)
    return {root: Dataset(name, root, prefixes[root]) for root, name in names.items()}


def _source_builder(
    dataset: Dataset, folders: list[Folder], atlas: ChosenAtlas, selection: Selection, log: Log
) -> SourceBuilder:
    root = dataset.root
    derivatives = [folder for folder in folders if folder.dataset == root and folder.root != root]
    raw = next((folder for folder in folders if folder.root == root and folder.files), None)
    if raw is None:  # It was not searched, as when --derivatives names other folders.
        raw = index_folder(Folder(root, root.name, root), log)
    return SourceBuilder(derivatives, raw, dataset.prefix, atlas.name, atlas.needs_crosswalk, selection)


def _keep_requested(
    candidates: Candidates, datasets: dict[Path, Dataset], selection: Selection
) -> Candidates:
    """The candidates of the people, sessions and tasks that were asked for."""
    options: list[tuple[str, str, tuple[str, ...], Callable[[File], str | None]]] = [
        ("participant", "sub", selection.participant_label, lambda file: _participant_label(file, datasets)),
        ("session", "ses", selection.session_label, lambda file: file.session),
        ("task", "task", selection.task_id, lambda file: file.entities.get("task")),
    ]
    kept = dict(candidates)
    for entity, key, given, label_of in options:
        wanted = {bare_label(label, key) for label in given}
        if not wanted:
            continue
        existing = set(map(label_of, _all_files(kept)))
        absent = sorted(wanted - existing)
        if absent:
            raise InputError(
                f"No connectome was found for {entity} {listing(absent)}. "
                f"Those found are: {listing(sorted(filter(None, existing))) or 'none'}."
            )
        for modality in kept:
            if entity != "task" or modality == "fc":  # SC has no task, so a task never rules it out.
                kept[modality] = [one for one in kept[modality] if label_of(one.file) in wanted]
    return kept


def _keep_atlas_and_measure(
    candidates: list[Candidate], atlas: ChosenAtlas, measure: str, datasets: dict[Path, Dataset], log: Log
) -> list[Candidate]:
    """The candidates on the atlas that have the measure. Each scan that has none is logged as left out."""
    requirements: list[tuple[Callable[[Candidate], bool], str]] = [
        (atlas.is_used_by, f"It is not on atlas {atlas.name}."),
        (lambda candidate: measure in candidate.measures, f"It has no measure {measure}."),
    ]
    for is_usable, reason in requirements:
        candidates, left_out = keep_usable(candidates, is_usable)
        for candidate in left_out:
            file = candidate.file
            scan = {
                "participant_id": f"sub-{_participant_label(file, datasets)}",
                "session_id": f"ses-{file.session}" if file.session else None,
                "task": file.entities.get("task"),
            }
            log.skipped.append(Skipped(file.location, reason, scan=scan))
    return candidates


def _log_origins(chosen: list[Candidate], log: Log) -> None:
    """Say how many files each workflow gives, and warn of known faults in its pipeline's version."""
    origins = [(candidate.file.folder, candidate.variant, candidate.reader) for candidate in chosen]
    n_files = Counter(origins)
    for origin, example in dict(zip(origins, chosen, strict=True)).items():
        reader = get_reader(example.reader)
        pipeline = f"{reader.PIPELINE} {example.version}".strip()
        log.choices.append(
            f"{example.modality.upper()}: {n_files[origin]} from {example.workflow} ({pipeline})."
        )
        if hasattr(reader, "warn_of_known_faults"):
            reader.warn_of_known_faults(example, log)
    log.choices += [CITATION.sub("", text) for text in describe_assembly(chosen)]
    if any(candidate.reader == TRACKING_READER for candidate in chosen):
        log.choices.append("Tractography can take hours for each scan; --sc-measure none skips it.")
