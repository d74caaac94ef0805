"""Interfaces that make a cohort file from a study."""

from pathlib import Path
from types import SimpleNamespace

from nipype.interfaces.base import Directory, File, Str, TraitedSpec, traits

from bids_connharm.io.loading import load_cohort
from bids_connharm.model import load_model
from bids_connharm.workflows import files
from bids_connharm.workflows.interfaces.base import (
    Outputs,
    Step,
    StepInputSpec,
    archives_input,
    model_input,
    plan_input,
)
from bids_connharm.workflows.steps.assembly import assemble_participants, pool_for_group, pool_for_model


class _LoadCohortInputSpec(StepInputSpec):
    bids_dir = Directory(exists=True, resolve=True, mandatory=True, desc="The study")
    options = traits.Dict(Str, usedefault=True, desc="Options of load_cohort, with any paths absolute")


class _LoadCohortOutputSpec(TraitedSpec):
    cohort_file = File(exists=True, desc="The study's scans")


class LoadCohort(Step):
    """Read a study with :func:`~bids_connharm.load_cohort`, and write it as a cohort file.

    It takes ``bids_dir``, and a dict of reading ``options`` such as ``{"atlas": "4S156Parcels"}``, and gives
    ``cohort_file``. It always runs; the nodes after it run again only if the cohort has changed.
    """

    input_spec = _LoadCohortInputSpec
    output_spec = _LoadCohortOutputSpec
    _always_run = True

    def _run_step(self, inputs: SimpleNamespace, folder: Path) -> Outputs:
        cohort = load_cohort(inputs.bids_dir, **inputs.options)
        return {"cohort_file": files.write_cohort_file(cohort, folder / "cohort.archive")}


class _AssembleInputSpec(StepInputSpec):
    plan = plan_input("The plan for one chunk of participants")


class _AssembleOutputSpec(TraitedSpec):
    connectomes_file = File(exists=True, desc="The connectomes that could be read")
    screening_file = File(exists=True, desc="The sources that failed, and why")


class Assemble(Step):
    """Read connectomes, and write those that have changed to the output folder."""

    input_spec = _AssembleInputSpec
    output_spec = _AssembleOutputSpec
    stays_cached = False
    _always_run = True

    def _run_step(self, inputs: SimpleNamespace, folder: Path) -> Outputs:
        connectomes, screening = assemble_participants(inputs.plan)
        return {
            "connectomes_file": files.write_connectomes_file(connectomes, folder / "connectomes.archive"),
            "screening_file": files.write_screening_file(screening, folder / "screening.archive"),
        }


class _PoolInputSpec(StepInputSpec):
    plan = plan_input("The plan for the participants to pool")
    connectomes_files = archives_input("The connectomes of each chunk")
    screening_files = archives_input("The failures of each chunk")
    model_dir = model_input("A saved model, on whose atlas the scans are laid out", mandatory=False)


class _PoolOutputSpec(TraitedSpec):
    cohort_file = File(exists=True, desc="The scans to analyse")
    screening_file = File(exists=True, desc="All failures; at the group level also QC and the design check")


class Pool(Step):
    """Pool connectomes into a cohort. At the group level, also run QC and the design check."""

    input_spec = _PoolInputSpec
    output_spec = _PoolOutputSpec
    stays_cached = False
    _always_run = True  # It prints the study's warnings.

    def _run_step(self, inputs: SimpleNamespace, folder: Path) -> Outputs:
        connectomes = files.StoredConnectomes(inputs.connectomes_files)
        failed = [
            entry for path in inputs.screening_files for entry in files.read_screening_file(path).log.skipped
        ]
        if inputs.plan.settings.is_group:
            atlas = load_model(inputs.model_dir).atlas if inputs.model_dir else None
            cohort, screening = pool_for_group(inputs.plan, connectomes, failed, atlas)
        else:
            cohort, screening = pool_for_model(
                inputs.plan, connectomes, failed, load_model(inputs.model_dir).atlas
            )
        return {
            "cohort_file": files.write_cohort_file(cohort, folder / "cohort.archive"),
            "screening_file": files.write_screening_file(screening, folder / "screening.archive"),
        }
