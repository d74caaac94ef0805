"""Interfaces that describe a cohort in tables."""

from pathlib import Path
from types import SimpleNamespace

from nipype.interfaces.base import File, Str, TraitedSpec, traits

from bids_connharm.core.edges import MODALITIES
from bids_connharm.workflows import files
from bids_connharm.workflows.interfaces.base import Outputs, Step, StepInputSpec, archive_input
from bids_connharm.workflows.steps.tables import graph_metric_tables, site_tables


class _TablesOutputSpec(TraitedSpec):
    table_file = File(exists=True, desc="The tables")


class _SummarizeSitesInputSpec(StepInputSpec):
    cohort_file = archive_input("Unharmonized scans")
    harmonized_file = archive_input("The same scans, harmonized")
    harmonized_modalities = traits.List(traits.Enum(*MODALITIES), mandatory=True, desc="What was harmonized")
    seed = traits.Int(0, usedefault=True, desc="Seeds the sampling of scans and edges")


class SummarizeSites(Step):
    """Describe each site before and after harmonization, for the report's figures."""

    input_spec = _SummarizeSitesInputSpec
    output_spec = _TablesOutputSpec
    stays_cached = False

    def _run_step(self, inputs: SimpleNamespace, folder: Path) -> Outputs:
        before, after = map(files.read_cohort_file, (inputs.cohort_file, inputs.harmonized_file))
        tables = site_tables(before, after, inputs.harmonized_modalities, inputs.seed)
        return {"table_file": files.write_table_file(tables, folder / "sites.archive")}


class _GraphMetricsInputSpec(StepInputSpec):
    cohort_file = archive_input("The scans; those without the modality are left out")
    modality = traits.Enum(*MODALITIES, usedefault=True, desc="The matrices to measure")
    stage = Str(mandatory=True, desc="The value of the tables' column stage")
    chunk = traits.Int(0, usedefault=True, desc="Which chunk of the matrices to measure")
    n_chunks = traits.Int(1, usedefault=True, desc="How many nodes share the matrices")
    seed = traits.Int(0, usedefault=True, desc="Seeds the search for modules")


class GraphMetrics(Step):
    """Compute the graph metrics of some of a cohort's matrices."""

    input_spec = _GraphMetricsInputSpec
    output_spec = _TablesOutputSpec

    def _run_step(self, inputs: SimpleNamespace, folder: Path) -> Outputs:
        cohort = files.read_cohort_file(inputs.cohort_file)
        tables = graph_metric_tables(
            cohort, inputs.modality, inputs.stage, inputs.chunk, inputs.n_chunks, inputs.seed
        )
        return {"table_file": files.write_table_file(tables, folder / f"graphs_{inputs.chunk}.archive")}
