"""Interfaces that write results for people to read."""

from pathlib import Path
from types import SimpleNamespace

from nipype.interfaces.base import Directory, File, Str, TraitedSpec, traits

from bids_connharm.model import load_model
from bids_connharm.workflows import files
from bids_connharm.workflows.interfaces.base import (
    Outputs,
    Step,
    StepInputSpec,
    archive_input,
    archives_input,
    model_input,
    plan_input,
)
from bids_connharm.workflows.steps.group_outputs import (
    GroupResults,
    write_group_outputs,
)
from bids_connharm.workflows.steps.staging import clear_staged_results
from bids_connharm.workflows.steps.subject_outputs import (
    ScanResults,
    harmonized_relmat_files,
    write_subject_outputs,
)


class _WriteMatricesInputSpec(StepInputSpec):
    harmonized_file = archive_input("Harmonized scans")
    model_dir = model_input("The model that harmonized them")


class _WriteMatricesOutputSpec(TraitedSpec):
    relmat_dir = Directory(exists=True, desc="The matrices and their sidecars, under sc/ and fc/")
    relmat_files = traits.List(
        File(exists=True), desc="The TSV files: SC and then FC, in the order of the scans"
    )


class WriteMatrices(Step):
    """Write each harmonized matrix as a labelled TSV file, in the node's own folder."""

    input_spec = _WriteMatricesInputSpec
    output_spec = _WriteMatricesOutputSpec

    def _run_step(self, inputs: SimpleNamespace, folder: Path) -> Outputs:
        cohort, model = files.read_cohort_file(inputs.harmonized_file), load_model(inputs.model_dir)
        relmat_dir, paths = folder / "relmat", []
        relmat_dir.mkdir(exist_ok=True)
        for name, content in harmonized_relmat_files(cohort, model):
            path = relmat_dir / name
            path.parent.mkdir(exist_ok=True)
            path.write_bytes(content)
            paths.append(path)
        return {"relmat_dir": relmat_dir, "relmat_files": [path for path in paths if path.suffix == ".tsv"]}


class _OutputFolderInputSpec(StepInputSpec):
    plan = plan_input("The plan for the participants whose files are written")
    after = traits.Any(nohash=True, desc="Not read: connect an output of a node that must finish first")
    screening_file = archive_input("The scans that failed or were flagged, and any design check")


class _ClearStagedResultsOutputSpec(TraitedSpec):
    output_dir = Directory(exists=True, desc="The output folder, in which only assembled matrices are staged")


class ClearStagedResults(Step):
    """Discard the results that an unfinished group run staged."""

    input_spec = _OutputFolderInputSpec
    output_spec = _ClearStagedResultsOutputSpec
    _always_run = True

    def _run_step(self, inputs: SimpleNamespace, folder: Path) -> Outputs:
        clear_staged_results(inputs.plan, files.read_screening_file(inputs.screening_file))
        return {"output_dir": inputs.plan.output.root}


class _WriteSubjectsInputSpec(_OutputFolderInputSpec):
    cohort_file = archive_input("The scans before harmonization", mandatory=False)
    harmonized_file = archive_input("The scans after harmonization", mandatory=False)
    model_dir = model_input("The model that harmonized them; needed with harmonized_file", mandatory=False)
    predictions_file = archive_input("A prediction for each scan", mandatory=False)


class _WriteSubjectsOutputSpec(TraitedSpec):
    report_files = traits.List(File(), desc="Each participant's report, which a group run moves later")


class WriteSubjects(Step):
    """Write participants' reports, with any harmonized matrices and predictions. A group run stages them."""

    input_spec = _WriteSubjectsInputSpec
    output_spec = _WriteSubjectsOutputSpec
    _always_run = True

    def _run_step(self, inputs: SimpleNamespace, folder: Path) -> Outputs:
        results = predictions = None
        if inputs.predictions_file:
            predictions = files.read_predictions_file(inputs.predictions_file)
        if inputs.harmonized_file:
            results = ScanResults(
                before=files.read_cohort_file(inputs.cohort_file),
                after=files.read_cohort_file(inputs.harmonized_file),
                model=load_model(inputs.model_dir),
                predictions=predictions,
            )
        screening = files.read_screening_file(inputs.screening_file)
        return {"report_files": write_subject_outputs(inputs.plan, screening, results)}


class _WriteGroupInputSpec(_OutputFolderInputSpec):
    harmonized_file = archive_input("The harmonized scans")
    model_dir = model_input("The model to save")
    table_files = archives_input("Tables, each of which is written as group/NAME.tsv")
    graph_table_files = archives_input("Likewise, but read one file at a time", mandatory=False)
    export_files = traits.List(File(exists=True), nohash=True, desc="Files to copy to group/export")
    devices = traits.List(traits.Tuple(Str, Str), desc="Each method that chose a device, and that device")


class _WriteGroupOutputSpec(TraitedSpec):
    report_file = File(exists=True, desc="The group report")


class WriteGroup(Step):
    """Stage the group's tables, model, methods text and report, and switch the output folder to them."""

    input_spec = _WriteGroupInputSpec
    output_spec = _WriteGroupOutputSpec
    _always_run = True

    def _run_step(self, inputs: SimpleNamespace, folder: Path) -> Outputs:
        results = GroupResults(
            screening=files.read_screening_file(inputs.screening_file),
            harmonized=files.read_cohort_file(inputs.harmonized_file),
            model=load_model(inputs.model_dir),
            tables=files.read_table_files(inputs.table_files),
            graph_tables=(files.read_table_files([path]) for path in inputs.graph_table_files or ()),
            export_files=list(map(Path, inputs.export_files or ())),
            notes=files.read_table_notes(inputs.table_files),
            devices=set(inputs.devices or ()),
        )
        return {"report_file": write_group_outputs(inputs.plan, results)}
