"""The workflows that harmonize a cohort."""

from collections.abc import Mapping, Sequence
from typing import Any

from nipype import Node, Workflow

from bids_connharm.core.errors import InputError, listing
from bids_connharm.harmonization import DEFAULTS
from bids_connharm.workflows.base import LIBRARIES_GB, identity_node, merge_node
from bids_connharm.workflows.interfaces.harmonization import (
    AddSites,
    ApplyModel,
    EvaluateHarmonizers,
    FitHarmonizers,
)
from bids_connharm.workflows.interfaces.outputs import WriteMatrices
from bids_connharm.workflows.plan.estimators import HarmonizationOptions, unused_options


def init_harmonization_wf(
    *,
    sc_harmonizer: str = DEFAULTS["sc"],
    fc_harmonizer: str = DEFAULTS["fc"],
    reference_site: str | None = None,
    covariates: Sequence[str] = (),
    target: str | None = None,
    fit_on: Mapping[str, Any] | None = None,
    protect: bool = False,
    method_options: Mapping[str, Any] | None = None,
    evaluate: bool = True,
    compare: Sequence[str] = (),
    write_matrices: bool = True,
    one_site_harmonizers: Sequence[Mapping[str, Any]] = (),
    model_settings: Mapping[str, Any] | None = None,
    seed: int = 0,
    device: str = "auto",
    omp_nthreads: int = 1,
    mem_gb: float = LIBRARIES_GB,
    name: str = "harmonization_wf",
) -> Workflow:
    """Build a workflow that fits harmonizers to a cohort, applies them, and scores them on held-out people.

    Parameters
    ----------
    sc_harmonizer, fc_harmonizer : str, optional
        The method for each modality, or ``"none"``. That of a modality which the cohort lacks is ignored.
    reference_site : str, optional
        The site that the others are moved to. By default all move to their pooled average.
    covariates : list of str, optional
        The columns whose effects are kept. Unlike the command, the workflow uses only those named here.
    target : str, optional
        The column that will be predicted, as for :func:`~bids_connharm.make_harmonizer`.
    fit_on : dict, optional
        Fit on the scans with these values alone, such as ``{"diagnosis": "control"}``.
    protect : bool, optional
        Whether the default methods keep the target's effect out of the site estimates. The harmonized scans
        are then unfit for predicting it.
    method_options : dict, optional
        Options of particular methods, such as ``{"epochs": 50}``. Each goes to the methods that have it.
    evaluate : bool, optional
        Whether to score the harmonizers, which fits each of them again on both halves of the people.
    compare : list of str, optional
        Further methods to score.
    write_matrices : bool, optional
        Whether to write each harmonized matrix as a TSV file.
    one_site_harmonizers : list of dict, optional
        Arguments of :func:`~bids_connharm.make_harmonizer` for a modality that has one site, and whose method
        above is ``"none"``. They are only fitted and saved, so that sites can be added to the model.
    model_settings : dict, optional
        Saved with the model as its ``settings``.
    seed : int, optional
        Seeds every random choice.
    device : {"auto", "cpu", "cuda"}, optional
        Where networks are trained.
    omp_nthreads : int, optional
        The threads that each node may use.
    mem_gb : float, optional
        The memory that nipype should expect each node to need, in GB.
    name : str, optional
        The name of the workflow.

    Returns
    -------
    nipype.Workflow
        The workflow. Building it writes nothing.

    Notes
    -----
    The field of ``inputnode``:

    cohort_file
        Unharmonized scans, from :class:`LoadCohort` or :func:`write_cohort_file`.

    The fields of ``outputnode``:

    harmonized_file
        The harmonized scans, for :func:`read_cohort_file`.
    model_dir
        The fitted harmonizers, for :func:`~bids_connharm.load_model`, :class:`ApplyModel` or ``--model``.
    relmat_files, relmat_dir
        With ``write_matrices``: the labelled TSV files, and the folder that holds them with their sidecars.
    table_files
        Tables about the fit and its scores, for :func:`read_table_files`.
    harmonizers
        The names and parameters of the harmonizers, with which :func:`init_diagnosis_wf` refits them.
    """
    options = HarmonizationOptions(
        sc_harmonizer=sc_harmonizer,
        fc_harmonizer=fc_harmonizer,
        compare=compare,
        reference_site=reference_site,
        covariates=covariates,
        target=target,
        fit_on=fit_on,
        protect=protect,
        method_options=method_options or {},
        seed=seed,
        device=device,
    )
    specs, in_use = options.specs(), options.specs_in_use()
    unused = unused_options(options.method_options, [spec for methods in specs.values() for spec in methods])
    if unused:
        raise InputError(
            f"None of the harmonizers has the option {listing(unused)}. Drop it from method_options."
        )
    resources = {"n_procs": omp_nthreads, "mem_gb": mem_gb}

    workflow = Workflow(name=name)
    inputnode = identity_node("inputnode", ["cohort_file"])
    outputnode = identity_node(
        "outputnode",
        ["harmonized_file", "model_dir", "relmat_files", "relmat_dir", "table_files", "harmonizers"],
        harmonizers=in_use,
    )
    to_fit = [*in_use, *map(dict, one_site_harmonizers)]
    fit = Node(
        FitHarmonizers(harmonizers=to_fit, model_settings=dict(model_settings or {})), "fit", **resources
    )
    apply = Node(ApplyModel(), "apply", **resources)
    workflow.connect([
        (inputnode, fit, [("cohort_file", "cohort_file")]),
        (inputnode, apply, [("cohort_file", "cohort_file")]),
        (fit, apply, [("model_dir", "model_dir")]),
        (fit, outputnode, [("model_dir", "model_dir")]),
        (apply, outputnode, [("harmonized_file", "harmonized_file")]),
    ])  # fmt: skip

    table_sources = [(fit, "table_file")]
    if evaluate:
        for modality, methods in specs.items():
            scores = Node(
                EvaluateHarmonizers(harmonizers=methods, seed=seed), f"evaluate_{modality}", **resources
            )
            workflow.connect(inputnode, "cohort_file", scores, "cohort_file")
            table_sources.append((scores, "table_file"))
    workflow.connect(merge_node(workflow, "merge_tables", table_sources), "out", outputnode, "table_files")

    if write_matrices:
        write = Node(WriteMatrices(), "write_matrices", mem_gb=LIBRARIES_GB)
        workflow.connect([
            (fit, write, [("model_dir", "model_dir")]),
            (apply, write, [("harmonized_file", "harmonized_file")]),
            (write, outputnode, [("relmat_files", "relmat_files"), ("relmat_dir", "relmat_dir")]),
        ])  # fmt: skip
    return workflow


def init_add_sites_wf(
    *,
    fit_on: Mapping[str, Any] | None = None,
    keep_classifier: bool = True,
    device: str = "auto",
    omp_nthreads: int = 1,
    mem_gb: float = LIBRARIES_GB,
    name: str = "add_sites_wf",
) -> Workflow:
    """Build a workflow that extends a saved model to a cohort's new sites, and applies it.

    Parameters
    ----------
    fit_on : dict, optional
        Learn the new sites from the scans with these values alone, as in :meth:`Model.add_sites
        <bids_connharm.Model.add_sites>`.
    keep_classifier : bool, optional
        Whether the model's classifier is kept, is calibrated on the new sites' labelled scans, and predicts.
    device, omp_nthreads, mem_gb, name
        As for :func:`init_harmonization_wf`.

    Returns
    -------
    nipype.Workflow
        The workflow. Building it writes nothing.

    Notes
    -----
    ``inputnode`` has ``cohort_file`` and ``model_dir``. ``outputnode`` has ``harmonized_file``, ``model_dir``
    and ``table_files``, as in :func:`init_harmonization_wf`, and with a classifier ``predictions_file``.
    """
    resources = {"n_procs": omp_nthreads, "mem_gb": mem_gb}

    workflow = Workflow(name=name)
    inputnode = identity_node("inputnode", ["cohort_file", "model_dir"])
    outputnode = identity_node(
        "outputnode", ["harmonized_file", "model_dir", "table_files", "predictions_file"]
    )
    interface = AddSites(fit_on=dict(fit_on or {}), keep_classifier=keep_classifier, device=device)
    fit = Node(interface, "add_sites", **resources)
    apply = Node(ApplyModel(by_participant=True, device=device), "apply", **resources)
    tables = merge_node(workflow, "merge_tables", [(fit, "table_file")])
    workflow.connect([
        (inputnode, fit, [("cohort_file", "cohort_file"), ("model_dir", "model_dir")]),
        (inputnode, apply, [("cohort_file", "cohort_file")]),
        (fit, apply, [("model_dir", "model_dir")]),
        (fit, outputnode, [("model_dir", "model_dir")]),
        (apply, outputnode, [
            ("harmonized_file", "harmonized_file"),
            ("predictions_file", "predictions_file"),
        ]),
        (tables, outputnode, [("out", "table_files")]),
    ])  # fmt: skip
    return workflow
