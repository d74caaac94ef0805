"""The workflow of the group level."""

from nipype import Node, Workflow

from bids_connharm.core.edges import MODALITIES, Modality
from bids_connharm.core.errors import InputError
from bids_connharm.inference.terms import term_name
from bids_connharm.workflows.base import LIBRARIES_GB, identity_node, merge_node
from bids_connharm.workflows.diagnosis import init_diagnosis_wf
from bids_connharm.workflows.engine.resources import count_workers
from bids_connharm.workflows.graph_metrics import init_graph_metrics_wf
from bids_connharm.workflows.group_tests import init_group_tests_wf
from bids_connharm.workflows.harmonization import init_add_sites_wf, init_harmonization_wf
from bids_connharm.workflows.interfaces.assembly import Assemble, Pool
from bids_connharm.workflows.interfaces.base import DeviceOutputSpec
from bids_connharm.workflows.interfaces.export import Export
from bids_connharm.workflows.interfaces.tables import SummarizeSites
from bids_connharm.workflows.memory import MemoryNeeds
from bids_connharm.workflows.outputs import init_outputs_wf
from bids_connharm.workflows.plan.base import Plan

MAX_FOLD_CHUNKS = 15  # The default cross-validation has no more folds.


def init_group_wf(plan: Plan, *, name: str = "group_wf") -> Workflow:
    """Build the workflow of the whole job, from a study's files to the output folder.

    It assembles and pools the scans, harmonizes them, computes graph metrics, tests the edges,
    cross-validates the diagnosis and writes all results. With a saved model in the plan, it adds the new
    sites to that model instead of fitting one.

    Parameters
    ----------
    plan : Plan
        From :func:`make_plan`, for the group level.
    name : str, optional
        The name of the workflow.

    Returns
    -------
    nipype.Workflow
        The workflow. Building it writes nothing.

    Notes
    -----
    The fields of ``inputnode``, which are set from the plan and read only if it has them:

    model_dir
        The saved model to add sites to.
    pretrained_dir
        The saved model that the classifier starts from.

    The fields of ``outputnode``:

    cohort_file, harmonized_file
        The included scans before and after harmonization, for :func:`read_cohort_file`.
    model_dir
        The fitted model.
    report_file
        ``group.html``. It is written after all other results.
    """
    settings, analysis = plan.settings, plan.analysis
    if not settings.is_group:
        raise InputError("This plan is for the participant level. Use init_participant_wf.")
    threads, mem_gb = settings.omp_nthreads, MemoryNeeds.of(plan).step_gb

    workflow = Workflow(name=name)
    inputnode = identity_node(
        "inputnode",
        ["model_dir", "pretrained_dir"],
        model_dir=plan.model_dir,
        pretrained_dir=plan.pretrained_dir,
    )
    outputnode = identity_node("outputnode", ["cohort_file", "harmonized_file", "model_dir", "report_file"])
    assembly_wf = _init_assembly_wf(plan, mem_gb)
    outputs_wf = init_outputs_wf(plan)

    if plan.model_dir:
        harmonization_wf = init_add_sites_wf(
            fit_on=plan.fit_on,
            keep_classifier=plan.target is not None,
            device=settings.device,
            omp_nthreads=threads,
            mem_gb=mem_gb,
        )
        workflow.connect([
            (inputnode, assembly_wf, [("model_dir", "inputnode.model_dir")]),
            (inputnode, harmonization_wf, [("model_dir", "inputnode.model_dir")]),
            (harmonization_wf, outputs_wf, [("outputnode.predictions_file", "inputnode.predictions_file")]),
        ])  # fmt: skip
    else:
        workflow.add_nodes([inputnode])
        harmonization_wf = init_harmonization_wf(
            **vars(analysis.harmonization),
            write_matrices=False,  # outputs_wf writes them to the participants' folders.
            one_site_harmonizers=analysis.one_site_harmonizers,
            model_settings={"reading": settings.reading_options, "cv": analysis.cv},
            omp_nthreads=threads,
            mem_gb=mem_gb,
        )

    interface = SummarizeSites(
        harmonized_modalities=list(plan.harmonized_modalities), seed=settings.random_seed
    )
    summarize = Node(interface, "summarize_sites", n_procs=threads, mem_gb=mem_gb)
    workflow.connect([
        (assembly_wf, harmonization_wf, [("outputnode.cohort_file", "inputnode.cohort_file")]),
        (assembly_wf, summarize, [("outputnode.cohort_file", "cohort_file")]),
        (harmonization_wf, summarize, [("outputnode.harmonized_file", "harmonized_file")]),
    ])  # fmt: skip
    # Each table that these give is written as group/NAME.tsv.
    table_sources = [(summarize, "table_file"), (harmonization_wf, "outputnode.table_files")]

    final_model_wf = harmonization_wf
    if analysis.target:
        diagnosis_wf = final_model_wf = init_diagnosis_wf(
            target=analysis.target,
            classifiers=analysis.classifiers,
            classifier_options=analysis.classifier_options,
            cv=analysis.cv,
            n_chunks=min(count_workers(settings), MAX_FOLD_CHUNKS),
            seed=settings.random_seed,
            device=settings.device,
            omp_nthreads=threads,
            mem_gb=mem_gb,
        )
        workflow.connect([
            (inputnode, diagnosis_wf, [("pretrained_dir", "inputnode.pretrained_dir")]),
            (assembly_wf, diagnosis_wf, [("outputnode.cohort_file", "inputnode.cohort_file")]),
            (harmonization_wf, diagnosis_wf, [
                ("outputnode.harmonized_file", "inputnode.harmonized_file"),
                ("outputnode.model_dir", "inputnode.model_dir"),
                ("outputnode.harmonizers", "inputnode.harmonizers"),
            ]),
            (diagnosis_wf, outputs_wf, [("outputnode.predictions_file", "inputnode.predictions_file")]),
        ])  # fmt: skip
        table_sources.append((diagnosis_wf, "outputnode.table_files"))

    stages = {
        "before": (assembly_wf, "outputnode.cohort_file"),
        "after": (harmonization_wf, "outputnode.harmonized_file"),
    }
    graph_sources, test_sources = [], []
    for modality in [modality for modality in MODALITIES if (plan.scans["modality"] == modality).any()]:
        # The last stage's metrics are tested. The report also compares those of SC before and after.
        last_stage = "after" if modality in plan.harmonized_modalities else "before"
        for stage in dict.fromkeys(["before", last_stage] if modality == "sc" else [last_stage]):
            graph_wf = init_graph_metrics_wf(
                modality=modality,
                stage=stage,
                n_chunks=len(plan.chunks()),
                seed=settings.random_seed,
                omp_nthreads=threads,
                name=f"{modality}_graph_metrics_{stage}_wf",
            )
            workflow.connect(*stages[stage], graph_wf, "inputnode.cohort_file")
            graph_sources.append((graph_wf, "outputnode.table_files"))
        if plan.tests.terms:
            tests_wf = _init_tests_wf(plan, modality, mem_gb)
            workflow.connect([
                (assembly_wf, tests_wf, [("outputnode.cohort_file", "inputnode.cohort_file")]),
                (harmonization_wf, tests_wf, [
                    ("outputnode.harmonized_file", "inputnode.harmonized_file"),
                    ("outputnode.model_dir", "inputnode.model_dir"),
                ]),
                (graph_wf, tests_wf, [("outputnode.table_files", "inputnode.graph_table_files")]),
            ])  # fmt: skip
            test_sources.append((tests_wf, "outputnode.table_files"))
    graph_tables = merge_node(workflow, "merge_graph_tables", graph_sources)
    workflow.connect(graph_tables, "out", outputs_wf, "inputnode.graph_table_files")
    table_sources += test_sources

    if settings.export:
        export = _export_node(plan, mem_gb)
        workflow.connect(*stages["before"], export, "cohort_file")
        workflow.connect(*stages["after"], export, "harmonized_file")
        workflow.connect(harmonization_wf, "outputnode.model_dir", export, "model_dir")
        workflow.connect(export, "export_files", outputs_wf, "inputnode.export_files")
        if test_sources:
            workflow.connect(
                merge_node(workflow, "merge_test_tables", test_sources), "out", export, "table_files"
            )

    devices = merge_node(workflow, "merge_devices", _device_sources(workflow))
    workflow.connect([
        (assembly_wf, outputs_wf, [
            ("outputnode.cohort_file", "inputnode.cohort_file"),
            ("outputnode.screening_file", "inputnode.screening_file"),
        ]),
        (harmonization_wf, outputs_wf, [("outputnode.harmonized_file", "inputnode.harmonized_file")]),
        (final_model_wf, outputs_wf, [("outputnode.model_dir", "inputnode.model_dir")]),
        (devices, outputs_wf, [("out", "inputnode.devices")]),
        (merge_node(workflow, "merge_tables", table_sources), outputs_wf, [("out", "inputnode.table_files")]),
        (assembly_wf, outputnode, [("outputnode.cohort_file", "cohort_file")]),
        (harmonization_wf, outputnode, [("outputnode.harmonized_file", "harmonized_file")]),
        (final_model_wf, outputnode, [("outputnode.model_dir", "model_dir")]),
        (outputs_wf, outputnode, [("outputnode.report_file", "report_file")]),
    ])  # fmt: skip
    return workflow


def _device_sources(workflow: Workflow) -> list[tuple[Node | Workflow, str]]:
    """The output ``devices`` of every node that has it, at any depth."""
    nodes = {name: workflow.get_node(name) for name in workflow.list_node_names()}
    names = [name for name, node in nodes.items() if isinstance(node.outputs, DeviceOutputSpec)]
    paths = (f"{name}.devices".split(".", 1) for name in names)
    return [(workflow.get_node(top), field) for top, field in paths]


def _init_tests_wf(plan: Plan, modality: Modality, mem_gb: float) -> Workflow:
    """Its node takes all the CPUs, except on a cluster, where each job is given --omp-nthreads."""
    settings = plan.settings
    return init_group_tests_wf(
        modality=modality,
        terms=[term_name(term) for term in plan.tests.terms if modality == "fc" or "task" not in term],
        adjust=list(map(term_name, plan.tests.adjust)),
        with_motion=plan.tests.with_motion,
        n_permutations=settings.permutations,
        n_jobs=settings.omp_nthreads * (1 if settings.use_plugin else count_workers(settings)),
        seed=settings.random_seed,
        mem_gb=mem_gb,
        name=f"{modality}_tests_wf",
    )


def _export_node(plan: Plan, mem_gb: float) -> Node:
    settings = plan.settings
    interface = Export(
        formats=list(settings.export),
        harmonized_modalities=list(plan.harmonized_modalities),
        harmonizers=plan.analysis.harmonization.specs_in_use(),
        target=plan.analysis.target or "",
        cv=settings.cv,
        seed=settings.random_seed,
    )
    return Node(interface, "export", n_procs=settings.omp_nthreads, mem_gb=mem_gb)


def _init_assembly_wf(plan: Plan, mem_gb: float) -> Workflow:
    """Assemble each chunk of participants, and pool them all. It has the inputs and outputs of ``Pool``."""
    threads = plan.settings.omp_nthreads

    workflow = Workflow(name="assembly_wf")
    inputnode = identity_node("inputnode", ["model_dir"])
    outputnode = identity_node("outputnode", ["cohort_file", "screening_file"])
    chunks = [
        Node(
            Assemble(plan=chunk),
            f"assemble_{number}",
            n_procs=threads,
            mem_gb=LIBRARIES_GB + chunk.tracking_gb,
        )
        for number, chunk in enumerate(plan.assembly_chunks())
    ]
    connectomes = merge_node(workflow, "merge_connectomes", [(node, "connectomes_file") for node in chunks])
    screenings = merge_node(workflow, "merge_screenings", [(node, "screening_file") for node in chunks])
    pool = Node(Pool(plan=plan), "pool", n_procs=threads, mem_gb=mem_gb)
    workflow.connect([
        (inputnode, pool, [("model_dir", "model_dir")]),
        (connectomes, pool, [("out", "connectomes_files")]),
        (screenings, pool, [("out", "screening_files")]),
        (pool, outputnode, [("cohort_file", "cohort_file"), ("screening_file", "screening_file")]),
    ])  # fmt: skip
    return workflow
