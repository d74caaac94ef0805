"""Interfaces that fit, apply and score harmonizers."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from types import SimpleNamespace

from nipype.interfaces.base import Directory, File, Str, traits

from bids_connharm.core.options import DEVICES
from bids_connharm.evaluation.harmonization.comparison import evaluate_harmonization
from bids_connharm.model import Model, load_model
from bids_connharm.workflows import files
from bids_connharm.workflows.engine.events import report_progress
from bids_connharm.workflows.interfaces.base import (
    DeviceOutputSpec,
    Outputs,
    Step,
    StepInputSpec,
    TrainingInputSpec,
    archive_input,
    model_input,
    specs_input,
)
from bids_connharm.workflows.plan.estimators import accepted_options, build_harmonizers
from bids_connharm.workflows.steps.models import (
    fit_harmonizers,
    harmonize_to_disk,
    harmonizers_in_use,
    predict_by_participant,
)
from bids_connharm.workflows.steps.tables import concatenate_tables


class _FitHarmonizersInputSpec(TrainingInputSpec):
    cohort_file = archive_input("The scans to fit on")
    harmonizers = specs_input(
        "Arguments of make_harmonizer; one for a modality that the scans lack is ignored"
    )
    model_settings = traits.Dict(Str, usedefault=True, desc="Saved with the model as its settings")


class _FitOutputSpec(DeviceOutputSpec):
    model_dir = Directory(exists=True, desc="The model with the fitted harmonizers")
    table_file = File(exists=True, desc="Tables about the fit")


class FitHarmonizers(Step):
    """Fit a harmonizer for each modality, and save them as a model."""

    input_spec = _FitHarmonizersInputSpec
    output_spec = _FitOutputSpec

    def _run_step(self, inputs: SimpleNamespace, folder: Path) -> Outputs:
        cohort = files.read_cohort_file(inputs.cohort_file)
        specs = [spec for spec in inputs.harmonizers if spec["modality"] in cohort.edges]
        model = fit_harmonizers(
            cohort, build_harmonizers(specs, inputs.checkpoint_dir), inputs.model_settings
        )
        return _save_fit(model, folder)


class _PredictionInputSpec(StepInputSpec):
    device = traits.Enum(*DEVICES, usedefault=True, desc="Where a network predicts")


def _load_model_on_device(inputs: SimpleNamespace) -> Model:
    model = load_model(inputs.model_dir)
    if model.classifier:
        model.classifier.set_params(**accepted_options(model.classifier, {"device": inputs.device}))
    return model


class _AddSitesInputSpec(_PredictionInputSpec):
    cohort_file = archive_input("Scans that include the new sites")
    model_dir = model_input("The saved model to extend")
    fit_on = traits.Dict(Str, usedefault=True, desc="Values of the scans to learn the new sites from")
    keep_classifier = traits.Bool(
        True, usedefault=True, desc="Whether the new model has the old one's classifier"
    )


class AddSites(Step):
    """Save a copy of a model that can also harmonize, and predict at, the cohort's new sites."""

    input_spec = _AddSitesInputSpec
    output_spec = _FitOutputSpec

    def _run_step(self, inputs: SimpleNamespace, folder: Path) -> Outputs:
        model, cohort = _load_model_on_device(inputs), files.read_cohort_file(inputs.cohort_file)
        if not inputs.keep_classifier:
            model = replace(model, classifier=None)
        return _save_fit(model.add_sites(cohort, inputs.fit_on or None), folder)


def _save_fit(model: Model, folder: Path) -> Outputs:
    # The tables are made here, since a saved model lacks those that describe single scans.
    tables = concatenate_tables([harmonizer.tables() for harmonizer in harmonizers_in_use(model).values()])
    model.save(folder / "model")
    return {
        "model_dir": folder / "model",
        "table_file": files.write_table_file(tables, folder / "fit.archive"),
    }


class _ApplyModelInputSpec(_PredictionInputSpec):
    cohort_file = archive_input("Unharmonized scans")
    model_dir = model_input("A saved model")
    predict = traits.Bool(True, usedefault=True, desc="Whether to use the model's classifier, if it has one")
    use_gpu = traits.Bool(False, usedefault=True, nohash=True, desc="nipype limits how many such nodes run")
    by_participant = traits.Bool(
        False, usedefault=True, desc="Predict a participant at a time, to save memory"
    )


class _ApplyModelOutputSpec(DeviceOutputSpec):
    harmonized_file = File(exists=True, desc="The scans, harmonized")
    predictions_file = File(exists=True, desc="A prediction for each scan; undefined if none was made")


class ApplyModel(Step):
    """Harmonize scans with a saved model, and predict if it has a classifier.

    It takes ``cohort_file`` and ``model_dir``, and gives ``harmonized_file`` and ``predictions_file``.
    """

    input_spec = _ApplyModelInputSpec
    output_spec = _ApplyModelOutputSpec
    stays_cached = False

    def _run_step(self, inputs: SimpleNamespace, folder: Path) -> Outputs:
        model = _load_model_on_device(inputs)
        harmonized = harmonize_to_disk(model, files.read_cohort_file(inputs.cohort_file), folder)
        outputs = {"harmonized_file": files.write_cohort_file(harmonized, folder / "harmonized.archive")}
        if model.classifier and inputs.predict and len(harmonized):
            if inputs.by_participant:
                predictions = predict_by_participant(model, harmonized)
            else:
                predictions = model.predictions(harmonized)
            path = folder / "predictions.archive"
            outputs["predictions_file"] = files.write_predictions_file(predictions, "model", path)
        return outputs


class _EvaluateHarmonizersInputSpec(TrainingInputSpec):
    cohort_file = archive_input("Unharmonized scans")
    harmonizers = specs_input("Arguments of make_harmonizer, for one modality; the first is the one in use")
    seed = traits.Int(0, usedefault=True, desc="Seeds the split into halves")


class _EvaluateHarmonizersOutputSpec(DeviceOutputSpec):
    table_file = File(
        exists=True, desc="The tables of evaluate_harmonization; none if the scans lack the modality"
    )


class EvaluateHarmonizers(Step):
    """Score harmonizers on people whom they were not fitted on."""

    input_spec = _EvaluateHarmonizersInputSpec
    output_spec = _EvaluateHarmonizersOutputSpec

    def _run_step(self, inputs: SimpleNamespace, folder: Path) -> Outputs:
        cohort, specs, tables = files.read_cohort_file(inputs.cohort_file), inputs.harmonizers, {}
        modality = specs[0]["modality"]
        if modality in cohort.edges:
            names = [spec["method"] for spec in specs]
            harmonizers = dict(zip(names, build_harmonizers(specs, inputs.checkpoint_dir), strict=True))
            progress = partial(report_progress, f"Scoring {modality.upper()} harmonization")
            tables = evaluate_harmonization(cohort, harmonizers, seed=inputs.seed, progress=progress)
        return {"table_file": files.write_table_file(tables, folder / f"{modality}_scores.archive")}
