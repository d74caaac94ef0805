"""The workflow of the participant level."""

from nipype import Node, Workflow

from bids_connharm.core.errors import InputError
from bids_connharm.workflows.base import LIBRARIES_GB, identity_node, merge_node
from bids_connharm.workflows.interfaces.assembly import Assemble, Pool
from bids_connharm.workflows.interfaces.harmonization import ApplyModel
from bids_connharm.workflows.interfaces.outputs import WriteSubjects
from bids_connharm.workflows.plan.base import Plan

CHUNK_GB = 2 * LIBRARIES_GB  # About what a node needs for one chunk of participants.


def init_participant_wf(plan: Plan, *, name: str = "participant_wf") -> Workflow:
    """Build the workflow that assembles some participants, applies any saved model, and writes their reports.

    Nothing is fitted, and only these participants' files in the output folder are written.

    Parameters
    ----------
    plan : Plan
        From :func:`make_plan`, for the participant level with participant labels or a model.
    name : str, optional
        The name of the workflow.

    Returns
    -------
    nipype.Workflow
        The workflow. Building it writes nothing.

    Notes
    -----
    The field of ``inputnode``, which is set from the plan:

    model_dir
        The saved model to apply. It is read only if the plan has one.

    The field of ``outputnode``:

    report_files
        Each participant's report. They are written after all of that participant's other files.
    """
    if plan.settings.is_group:
        raise InputError(
            "This plan is for the group level. Use init_group_wf, or name participants or a model."
        )
    resources = {"n_procs": plan.settings.omp_nthreads, "mem_gb": CHUNK_GB}

    workflow = Workflow(name=name)
    inputnode = identity_node("inputnode", ["model_dir"], model_dir=plan.model_dir)
    outputnode = identity_node("outputnode", ["report_files"])
    workflow.add_nodes([inputnode])
    report_sources = []
    for number, chunk in enumerate(plan.assembly_chunks()):
        assemble = Node(
            Assemble(plan=chunk), f"assemble_{number}", **resources | {"mem_gb": CHUNK_GB + chunk.tracking_gb}
        )
        write = Node(WriteSubjects(plan=chunk), f"write_subjects_{number}", **resources)
        report_sources.append((write, "report_files"))
        if not plan.model_dir:
            workflow.connect(assemble, "screening_file", write, "screening_file")
            continue
        pool = Node(Pool(plan=chunk), f"pool_{number}", **resources)
        interface = ApplyModel(
            predict=plan.target is not None, device=plan.settings.device, use_gpu=plan.predicts_on_gpu
        )
        apply = Node(interface, f"apply_{number}", **resources)
        workflow.connect([
            (inputnode, pool, [("model_dir", "model_dir")]),
            (inputnode, apply, [("model_dir", "model_dir")]),
            (inputnode, write, [("model_dir", "model_dir")]),
            (assemble, pool, [
                ("connectomes_file", "connectomes_files"),
                ("screening_file", "screening_files"),
            ]),
            (pool, apply, [("cohort_file", "cohort_file")]),
            (pool, write, [("cohort_file", "cohort_file"), ("screening_file", "screening_file")]),
            (apply, write, [
                ("harmonized_file", "harmonized_file"),
                ("predictions_file", "predictions_file"),
            ]),
        ])  # fmt: skip
    workflow.connect(merge_node(workflow, "merge_reports", report_sources), "out", outputnode, "report_files")
    return workflow
