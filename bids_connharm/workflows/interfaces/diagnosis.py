"""Interfaces that cross-validate and fit classifiers."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from types import SimpleNamespace

from nipype.interfaces.base import Directory, File, Str, TraitedSpec, traits

from bids_connharm.core.options import DEFAULT_CV
from bids_connharm.evaluation.cross_validation.validate import fit_folds, score_folds
from bids_connharm.model import VALIDATION_TABLES, load_model
from bids_connharm.workflows import files
from bids_connharm.workflows.engine.events import report_progress
from bids_connharm.workflows.interfaces.base import (
    DeviceOutputSpec,
    Outputs,
    Step,
    StepInputSpec,
    TrainingInputSpec,
    archive_input,
    archives_input,
    model_input,
    specs_input,
)
from bids_connharm.workflows.plan.estimators import build_classifiers, build_harmonizers, may_use_gpu


class _FoldsInputSpec(StepInputSpec):
    cohort_file = archive_input("Unharmonized scans")
    classifiers = specs_input("Arguments of make_classifier; the first is the main classifier")
    cv = Str(DEFAULT_CV, usedefault=True, desc="FOLDS, FOLDSxREPEATS or site")
    seed = traits.Int(0, usedefault=True, desc="Seeds the folds and the tests")


class _CrossValidateInputSpec(_FoldsInputSpec, TrainingInputSpec):
    harmonizers = specs_input("Arguments of make_harmonizer, for those that are refitted in each fold")
    pretrained_dir = model_input("A saved model that the main classifier starts from", mandatory=False)
    chunk = traits.Int(0, usedefault=True, desc="The first fold to fit")
    n_chunks = traits.Int(1, usedefault=True, desc="How many nodes share the folds, taking them in turn")


class _CrossValidateOutputSpec(DeviceOutputSpec):
    folds_file = File(exists=True, desc="Each classifier's decision scores for the held-out scans")


class CrossValidate(Step):
    """Fit the harmonizers and the classifiers in some of the folds, and apply them to the held-out scans."""

    input_spec = _CrossValidateInputSpec
    output_spec = _CrossValidateOutputSpec

    def _run_step(self, inputs: SimpleNamespace, folder: Path) -> Outputs:
        cohort = files.read_cohort_file(inputs.cohort_file)
        specs = [spec for spec in inputs.harmonizers if spec["modality"] in cohort.edges]
        folds = fit_folds(
            cohort,
            build_harmonizers(specs, inputs.checkpoint_dir),
            build_classifiers(inputs.classifiers, inputs.pretrained_dir),
            inputs.cv,
            inputs.seed,
            partial(report_progress, "Cross-validating"),
            slice(inputs.chunk, None, inputs.n_chunks),
        )
        return {"folds_file": files.write_folds_file(folds, folder / "folds.archive")}


class _ScoreFoldsInputSpec(_FoldsInputSpec):
    folds_files = archives_input("The results of all the folds")


class _ScoreFoldsOutputSpec(TraitedSpec):
    predictions_file = File(exists=True, desc="The main classifier's out-of-fold prediction for each scan")
    table_file = File(exists=True, desc="The tables and notes of cross_validate")


class ScoreFolds(Step):
    """Score and test the out-of-fold predictions."""

    input_spec = _ScoreFoldsInputSpec
    output_spec = _ScoreFoldsOutputSpec
    stays_cached = False

    def _run_step(self, inputs: SimpleNamespace, folder: Path) -> Outputs:
        cohort, folds = files.read_cohort_file(inputs.cohort_file), files.read_folds_files(inputs.folds_files)
        validation = score_folds(cohort, build_classifiers(inputs.classifiers), folds, inputs.cv, inputs.seed)
        predictions_path, table_path = folder / "predictions.archive", folder / "diagnosis_scores.archive"
        return {
            "predictions_file": files.write_predictions_file(
                validation.predictions, "out_of_fold", predictions_path
            ),
            "table_file": files.write_table_file(validation.tables, table_path, validation.notes),
        }


class _FitClassifierInputSpec(StepInputSpec):
    harmonized_file = archive_input("The harmonized scans to fit on")
    model_dir = model_input("The model that harmonized them")
    classifier = traits.Dict(Str, mandatory=True, desc="Arguments of make_classifier")
    pretrained_dir = model_input("A saved model that the classifier starts from", mandatory=False)
    table_file = archive_input("The tables of its cross-validation")

    @property
    def use_gpu(self) -> bool:
        return may_use_gpu(self.classifier)


class _FitClassifierOutputSpec(DeviceOutputSpec):
    model_dir = Directory(exists=True, desc="A copy of the model, with the fitted classifier")


class FitClassifier(Step):
    """Fit a classifier to all scans, and save it with the harmonizers and its validation scores."""

    input_spec = _FitClassifierInputSpec
    output_spec = _FitClassifierOutputSpec

    def _run_step(self, inputs: SimpleNamespace, folder: Path) -> Outputs:
        (classifier,) = build_classifiers([inputs.classifier], inputs.pretrained_dir).values()
        classifier.fit(files.read_cohort_file(inputs.harmonized_file))
        model, tables = load_model(inputs.model_dir), files.read_table_files([inputs.table_file])
        replace(
            model,
            classifier=classifier,
            settings={**model.settings, "pretrained": bool(inputs.pretrained_dir)},
            validation={name: tables[name] for name in VALIDATION_TABLES if name in tables},
        ).save(folder / "model")
        return {"model_dir": folder / "model"}
