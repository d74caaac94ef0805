"""The interface that writes files for other programs."""

from pathlib import Path
from types import SimpleNamespace

from nipype.interfaces.base import File, Str, traits

from bids_connharm.core.edges import MODALITIES
from bids_connharm.core.options import DEFAULT_CV, EXPORT_FORMATS
from bids_connharm.model import load_model
from bids_connharm.workflows import files
from bids_connharm.workflows.interfaces.base import (
    DeviceOutputSpec,
    Outputs,
    Step,
    TrainingInputSpec,
    archive_input,
    archives_input,
    model_input,
)
from bids_connharm.workflows.plan.estimators import build_harmonizers
from bids_connharm.workflows.steps.export import export_cohort, export_folds


class _ExportInputSpec(TrainingInputSpec):
    cohort_file = archive_input("Unharmonized scans")
    harmonized_file = archive_input("The same scans, harmonized")
    model_dir = model_input("The model that harmonized them", mandatory=False)
    harmonized_modalities = traits.List(traits.Enum(*MODALITIES), usedefault=True, desc="What was harmonized")
    table_files = archives_input("The tables of the tests, whose findings are exported", mandatory=False)
    formats = traits.List(traits.Enum(*EXPORT_FORMATS), mandatory=True, desc="What to write")
    harmonizers = traits.List(traits.Dict(Str), usedefault=True, desc="Those that are fitted in each fold")
    target = Str(desc="The column by which the folds are stratified")
    cv = Str(DEFAULT_CV, usedefault=True, desc="FOLDS, FOLDSxREPEATS or site")
    seed = traits.Int(0, usedefault=True, desc="Seeds the folds")

    @property
    def use_gpu(self) -> bool:
        return "folds" in self.formats and super().use_gpu


class _ExportOutputSpec(DeviceOutputSpec):
    export_files = traits.List(File(exists=True), desc="The files, in the node's own folder")


class Export(Step):
    """Write stacked matrices with their tables, the findings of the tests, and harmonized folds."""

    input_spec = _ExportInputSpec
    output_spec = _ExportOutputSpec
    stays_cached = False

    def _run_step(self, inputs: SimpleNamespace, folder: Path) -> Outputs:
        folder /= "export"
        folder.mkdir(exist_ok=True)
        harmonized, tables = (
            files.read_cohort_file(inputs.harmonized_file),
            files.read_table_files(inputs.table_files or ()),
        )
        fitted = load_model(inputs.model_dir).harmonizers if inputs.model_dir else {}
        applied = [fitted[modality] for modality in inputs.harmonized_modalities if modality in fitted]
        export_cohort(harmonized, applied, inputs.formats, tables, folder)
        if "folds" in inputs.formats:
            cohort = files.read_cohort_file(inputs.cohort_file)
            specs = [spec for spec in inputs.harmonizers if spec["modality"] in cohort.edges]
            harmonizers = build_harmonizers(specs, inputs.checkpoint_dir)
            export_folds(cohort, harmonizers, inputs.target, inputs.cv, inputs.seed, folder)
        return {"export_files": sorted(folder.iterdir())}
