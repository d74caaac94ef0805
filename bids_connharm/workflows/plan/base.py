"""The plan of a run, and how it is made from the settings."""

import os
from dataclasses import dataclass, field, replace
from math import ceil
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd

from bids_connharm.config import OFF, Settings
from bids_connharm.core.edges import Modality
from bids_connharm.core.errors import InputError, listing
from bids_connharm.core.messages import Log
from bids_connharm.core.options import NO_CUDA
from bids_connharm.diagnosis import make_classifier
from bids_connharm.diagnosis.base import Classifier
from bids_connharm.evaluation.cross_validation.splits import first_splits
from bids_connharm.io.derivatives.dataset import DESCRIPTION_FILE, is_other_dataset
from bids_connharm.io.derivatives.folder import STATE_FOLDER, OutputFolder
from bids_connharm.io.derivatives.group import MODEL_FOLDER
from bids_connharm.io.derivatives.subject import SessionTask
from bids_connharm.io.files import first_readable, read_json
from bids_connharm.io.layout.discovery import discover
from bids_connharm.io.layout.entities import bare_label
from bids_connharm.io.layout.sources import Source
from bids_connharm.io.participants import read_study
from bids_connharm.io.readers import TRACKING_READER, has_timeseries
from bids_connharm.model import load_model, model_folder
from bids_connharm.workflows.engine.resources import count_workers, gpu_problem
from bids_connharm.workflows.plan.analysis import Analysis, choose_analysis, log_choice, spell_fit_on
from bids_connharm.workflows.plan.columns import used_columns
from bids_connharm.workflows.plan.estimators import may_use_gpu
from bids_connharm.workflows.plan.finished import check_finished_analysis
from bids_connharm.workflows.plan.group_tests import GroupTests, choose_tests
from bids_connharm.workflows.plan.saved_model import (
    check_fit_options,
    harmonized_modalities,
    inherited_reading_options,
    match_study_to_model,
)

SOURCES_PER_CHUNK = 500  # A node holds its chunk's connectomes in memory.
# About what tractography needs, in GB: for the images, and for SIFT2 on each million streamlines.
IMAGES_GB, GB_PER_MILLION = 2.0, 0.6


@dataclass(frozen=True, eq=False)
class Plan:
    """What was found in a study, and what will be done with it. It is plain data, and is never changed.

    Attributes
    ----------
    scans
        A row for each source that has a site.
    analysis
        What is fitted. It is empty where a saved model is applied, and at the participant level.
    harmonized_modalities, target
        What is harmonized and predicted, whether by the analysis or by the saved model.
    fit_on
        The values of the scans from which new sites are added to a saved model.
    with_timeseries
        Whether a classifier reads regional time series, which are then kept with the connectomes.
    predicts_on_gpu
        Whether the classifier takes a GPU, if there is one.
    """

    settings: Settings
    sources: list[Source] = field(repr=False)
    scans: pd.DataFrame = field(repr=False)
    log: Log = field(repr=False)
    analysis: Analysis
    harmonized_modalities: tuple[Modality, ...]
    target: str | None
    fit_on: dict[str, str] | None = None
    with_timeseries: bool = False
    tests: GroupTests = field(default_factory=GroupTests)
    predicts_on_gpu: bool = False

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self  # nipype copies each node's inputs several times, which is slow for a large study.

    @property
    def output(self) -> OutputFolder:
        return OutputFolder.of_run(self.settings.output_dir, self.settings.run_name)

    @property
    def work_root(self) -> Path:
        return self.settings.work_dir or self.settings.output_dir / STATE_FOLDER / "work"

    @property
    def tracking_gb(self) -> float:
        """The memory that tractography needs; 0 if no source is tracked."""
        counts = [
            source.options["streamlines"] for source in self.sources if source.reader == TRACKING_READER
        ]
        return IMAGES_GB + GB_PER_MILLION * max(counts) / 1e6 if counts else 0

    @property
    def model_dir(self) -> Path | None:
        """The folder of the saved model to apply or extend."""
        return model_folder(self.settings.model) if self.settings.model else None

    @property
    def pretrained_dir(self) -> Path | None:
        """The folder of the saved model that the classifier starts from."""
        is_used = self.settings.pretrained and self.analysis.classifiers
        return model_folder(str(self.settings.pretrained)) if is_used else None

    @property
    def provenance(self) -> dict[str, Any]:
        """What every report says of the run."""
        study = first_readable(read_json, [self.settings.bids_dir / DESCRIPTION_FILE]) or {}
        name = str(study.get("Name") or self.settings.bids_dir.name)
        return self.settings.provenance | {"study": name, "target": self.target}

    def selects(self, scan: SessionTask) -> bool:
        """Whether a scan is among the sessions and tasks that this run is limited to."""
        sessions = [f"ses-{bare_label(label, 'ses')}" for label in self.settings.selection.session_label]
        tasks = [bare_label(label, "task") for label in self.settings.selection.task_id]
        return (not sessions or scan.session_id in sessions) and (not tasks or scan.task in ["", *tasks])

    def sources_by_participant(self) -> dict[str, list[Source]]:
        participants: dict[str, list[Source]] = {}
        for source in sorted(self.sources, key=lambda source: source.id):
            participants.setdefault(source.participant_id, []).append(source)
        return participants

    def assembly_chunks(self) -> list["Plan"]:
        """The ``chunks``, or with tractography, which can take hours, a plan for each participant."""
        return self.chunks(len(self.sources) if self.tracking_gb else 1)

    def chunks(self, at_least: int = 1) -> list["Plan"]:
        """Plans for consecutive participants: one for each worker, or more where the study is large.

        Work is given to nodes by the chunk and not by the participant, since each node takes time to start.
        """
        participants = self.sources_by_participant()
        n_chunks = max(at_least, count_workers(self.settings), ceil(len(self.sources) / SOURCES_PER_CHUNK))
        return [
            replace(
                self,
                sources=[source for participant in chunk for source in participants[participant]],
                scans=self.scans[self.scans["participant_id"].isin(chunk)],
            )
            for chunk in np.array_split(list(participants), min(n_chunks, len(participants)))
        ]


def make_plan(settings: Settings) -> Plan:
    """Find a study's scans, and make every choice that needs no matrix. Nothing is written.

    Parameters
    ----------
    settings : bids_connharm.config.Settings
        The command's options.

    Returns
    -------
    Plan
        The argument of :func:`init_participant_wf` or :func:`init_group_wf`.

    Raises
    ------
    InputError
        If the options, the study or a saved model cannot be used as given.
    """
    _check_folders(settings)
    _check_options(settings)
    log, model = Log(), load_model(settings.model) if settings.model else None
    if settings.is_group and settings.analysis_level == "participant":
        log_choice(
            log, "No participant or model is named, so everyone is assembled and the group level follows."
        )
    if model:
        check_fit_options(model, settings)
        inherited = inherited_reading_options(model, settings)
        settings = replace(settings, selection=replace(settings.selection, **inherited))
        if inherited:
            options = listing(f"{name} {value}" for name, value in inherited.items())
            log_choice(log, f"As in the model's fit: {options}.")
    found = discover(
        settings.bids_dir,
        settings.selection,
        ignore=settings.output_dir,
        model_atlas=model.atlas.name if model else "",
        tracking_seed=settings.random_seed,
    )
    log.add(found)
    study = read_study(found, settings.selection)
    log.add(study)
    columns = used_columns(settings, model)
    log.add(study.remarks_on(columns))
    log.add(check_finished_analysis(settings, found.sources))

    analysis = Analysis()
    if model:
        use = "applied, with new sites added" if settings.add_sites else "applied"
        log_choice(log, f"The model in {settings.model} is {use}.")
        log.add(match_study_to_model(model, study, settings))
        modalities = harmonized_modalities(model, study.scans)
        target = model.classifier.target if model.classifier and settings.target != OFF else None
        classifiers = [model.classifier] if model.classifier and target else []
    else:
        if settings.is_group:
            analysis = choose_analysis(settings, study, log)
            analysis.check(study.scans)
        modalities, target = tuple(analysis.harmonization.specs()), analysis.target
        classifiers = list(map(make_classifier, analysis.classifiers))
    with_timeseries = _require_timeseries(classifiers, found.sources)
    fit_on = spell_fit_on(settings, study) if settings.add_sites else None
    tests = choose_tests(settings, study, analysis, log) if settings.is_group else GroupTests()
    log.add(study.remarks_on(name for name in tests.columns if name not in map(study.spelling, columns)))
    if settings.is_group and "folds" in settings.export:
        first_splits(study.scans, analysis.target, settings.cv, settings.random_seed)
    # Last, so that a refusal above can list all the columns.
    scans = study.keep_columns([*columns, *tests.columns]).scans
    with_device = (one for one in classifiers if "device" in one.get_params())
    on_gpu = any(may_use_gpu({"name": one.name, "device": settings.device}) for one in with_device)
    return Plan(
        settings,
        study.sources,
        scans,
        log,
        analysis,
        modalities,
        target,
        fit_on,
        with_timeseries,
        tests,
        on_gpu,
    )


def _require_timeseries(classifiers: list[Classifier], sources: list[Source]) -> bool:
    """Whether a classifier reads time series; an InputError if no scan then has any."""
    names = [classifier.name for classifier in classifiers if classifier.reads_timeseries]
    if names and not any(map(has_timeseries, sources)):
        raise InputError(
            f"The classifier {names[0]} needs regional time series, and no scan has any that can be read. "
            "They come from the *_timeseries.tsv files of XCP-D and giga_connectome, from fMRIPrep's images, "
            "or from files of time series in the column fc of a matrix table. Add them, or choose another "
            "classifier."
        )
    return bool(names)


def _check_folders(settings: Settings) -> None:
    output = settings.output_dir
    if not settings.bids_dir.is_dir():
        raise InputError(f"The input folder {settings.bids_dir} does not exist.")
    # Nothing in the output folder is searched, so it cannot be the study's derivatives folder.
    subfolders = output.glob("*") if output.is_relative_to(settings.bids_dir) else ()
    if settings.bids_dir.is_relative_to(output) or any(map(is_other_dataset, [output, *subfolders])):
        raise InputError(
            f"The output folder {output} is or holds another dataset, which would be overwritten. "
            f"Give the results their own, such as {settings.bids_dir / 'derivatives' / 'bids-connharm'}."
        )
    for folder in filter(None, (output, settings.work_dir)):
        existing = next(path for path in (folder, *folder.parents) if path.exists())
        if not existing.is_dir() or not os.access(existing, os.W_OK | os.X_OK):
            raise InputError(
                f"Cannot write to {folder}: {existing} is not a writable folder. Choose another."
            )
    for model in filter(None, (settings.model, settings.pretrained)):
        if settings.is_group and model_folder(model) == output / MODEL_FOLDER:
            raise InputError(
                f"This run would replace the model that it reads, {model}. Use a new output folder."
            )


def _check_options(settings: Settings) -> None:
    if settings.add_sites and not (settings.model and settings.is_group):
        raise InputError("--add-sites extends a saved model: use it at the group level, with --model DIR.")
    if settings.model and settings.is_group and not settings.add_sites:
        raise InputError("Apply a model at the participant level, or add --add-sites to teach it new sites.")
    if settings.model and "folds" in settings.export:
        raise InputError(
            "--export folds fits the harmonizers anew, so it cannot use --model. Drop one of them."
        )
    if settings.nprocs and settings.omp_nthreads > settings.nprocs:
        raise InputError(
            f"--omp-nthreads {settings.omp_nthreads} is more than the {settings.nprocs} that --nprocs allows "
            "in all. Lower the one or raise the other."
        )
    # A login node has no GPU, though its jobs do. A job that only assembles needs none.
    needs_gpu = (
        settings.device == "cuda" and not settings.use_plugin and (settings.is_group or settings.model)
    )
    if needs_gpu and gpu_problem():
        raise InputError(NO_CUDA.format(gpu_problem()))
