"""The workflow that writes a group run's results to the output folder."""

from nipype import Node, Workflow

from bids_connharm.workflows.base import LIBRARIES_GB, identity_node, merge_node
from bids_connharm.workflows.interfaces.outputs import ClearStagedResults, WriteGroup, WriteSubjects
from bids_connharm.workflows.plan.base import Plan

SUBJECT_FIELDS = ["screening_file", "cohort_file", "harmonized_file", "model_dir", "predictions_file"]
GROUP_FIELDS = [
    "screening_file",
    "harmonized_file",
    "model_dir",
    "table_files",
    "graph_table_files",
    "export_files",
    "devices",
]


def init_outputs_wf(plan: Plan, *, name: str = "outputs_wf") -> Workflow:
    """Build the workflow that replaces the results in the output folder.

    Apart from assembly, no other part of a group run writes there. ``inputnode`` has the inputs of
    ``WriteSubjects`` and ``WriteGroup``, and ``outputnode`` has ``report_file``.
    """
    resources = {"n_procs": plan.settings.omp_nthreads, "mem_gb": LIBRARIES_GB}

    workflow = Workflow(name=name)
    inputnode = identity_node("inputnode", sorted({*SUBJECT_FIELDS, *GROUP_FIELDS}))
    outputnode = identity_node("outputnode", ["report_file"])
    clear = Node(ClearStagedResults(plan=plan), "clear_staged_results", **resources)
    workflow.connect(inputnode, "screening_file", clear, "screening_file")

    report_sources = []
    for number, chunk in enumerate(plan.chunks()):
        write_subjects = Node(WriteSubjects(plan=chunk), f"write_subjects_{number}", **resources)
        workflow.connect([
            (inputnode, write_subjects, [(field, field) for field in SUBJECT_FIELDS]),
            (clear, write_subjects, [("output_dir", "after")]),
        ])  # fmt: skip
        report_sources.append((write_subjects, "report_files"))

    # The group's files come last, and with them the switch from the earlier results to the staged ones.
    write_group = Node(WriteGroup(plan=plan), "write_group", **resources)
    workflow.connect([
        (inputnode, write_group, [(field, field) for field in GROUP_FIELDS]),
        (merge_node(workflow, "merge_reports", report_sources), write_group, [("out", "after")]),
        (write_group, outputnode, [("report_file", "report_file")]),
    ])  # fmt: skip
    return workflow
