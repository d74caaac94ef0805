"""A simulated study's tables, made by the real analysis and read back from disk as the report gets them."""

import shutil

import pandas as pd
import pytest
from playwright.sync_api import sync_playwright

from bids_connharm.core.design import check_design
from bids_connharm.diagnosis import make_classifier
from bids_connharm.evaluation.cross_validation.validate import cross_validate
from bids_connharm.evaluation.harmonization.comparison import evaluate_harmonization
from bids_connharm.evaluation.harmonization.summary import summarize_sites
from bids_connharm.graph.tables import graph_tables
from bids_connharm.harmonization import make_harmonizer
from bids_connharm.io.derivatives.encoding import read_output_table, text_columns, write_output_table
from bids_connharm.qc import parcel_coverage, scan_qc
from bids_connharm.reports.group import group_report_and_figures
from bids_connharm.simulation.study import simulate_study

HOSTILE_SITES = ["<script>alert(1)</script>", "$\\x{$ & 007", "_Zürich 東京"]


def run_analysis(
    cohort, folder, *, methods=("combat",), reference=None, target=None, models=("mixer", "covariates")
):
    """The tables and the run record that the command would write for this cohort."""
    parts, harmonizers = [{"coverage": parcel_coverage(cohort)}], []
    for modality in cohort.edges:
        stages = {"before": cohort}
        if methods:
            compared = {name: make_harmonizer(modality, name, reference_site=reference) for name in methods}
            parts.append(evaluate_harmonization(cohort, compared))
            harmonizers.append(compared[methods[0]])
            stages["after"] = make_harmonizer(modality, methods[0], reference_site=reference).fit_transform(
                cohort
            )
        parts.append(summarize_sites(cohort, stages.get("after"), modality))
        if modality == "sc":
            parts += [graph_tables(scans.only("sc"), stage) for stage, scans in stages.items()]
    if target:
        classifiers = {name: make_classifier(name, target=target) for name in models}
        parts.append(cross_validate(cohort, harmonizers, classifiers, cv="3", seed=0, progress=None).tables)
    regions = pd.DataFrame({"name": cohort.regions})
    if cohort.atlas.coordinates is not None:
        regions[["x", "y", "z"]] = cohort.atlas.coordinates
    ids = {f"{modality}_id": cohort.scans["participant_id"] for modality in cohort.edges}
    scans = cohort.scans.assign(**scan_qc(cohort), **ids, included=True, reason=None)
    parts.append({"scans": scans, "regions": regions})

    tables = {}
    for name in {name for part in parts for name in part}:
        table = pd.concat([part[name] for part in parts if name in part], ignore_index=True)
        with (folder / name).open("wb") as file:
            write_output_table(table, file)
        tables[name] = read_output_table(folder / name, text_columns(table))
    run = {
        "version": "1.0",
        "status": "finished",
        "findings": [finding.record() for finding in check_design(cohort.scans, target=target)],
        "methods": [harmonizer.description for harmonizer in harmonizers[:1]],
        "atlas": cohort.atlas.name,
        "n_regions": len(cohort.atlas),
        "measures": dict.fromkeys(cohort.edges, "simulated"),
        "harmonizers": {harmonizer.modality: methods[0] for harmonizer in harmonizers},
        "covariates": [name for name in ("age", "sex") if name in cohort.scans],
        "target": target,
        "classifier": models[0],
    }
    return tables, run


@pytest.fixture(scope="session")
def analyse():
    return run_analysis


@pytest.fixture(scope="session")
def hostile_sites():
    return HOSTILE_SITES


@pytest.fixture(scope="session")
def study(tmp_path_factory):
    """Three sites with hostile names, travellers, a strong disease effect and one failed scan."""
    cohort = simulate_study(dict.fromkeys(HOSTILE_SITES, 16), 16, disease_effect=3, travellers=6).cohort
    cohort.edges["sc"][0] = (cohort.edges["sc"][0] * 0.02).round()
    options = {"methods": ("combat", "linear"), "reference": HOSTILE_SITES[1], "target": "diagnosis"}
    return run_analysis(cohort, tmp_path_factory.mktemp("tables"), **options)


@pytest.fixture(scope="session")
def report_and_figures(study):
    return group_report_and_figures(*study)


@pytest.fixture(scope="session")
def report(report_and_figures):
    return report_and_figures[0]


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium") or pytest.skip("no chromium on PATH")
    with sync_playwright() as playwright:
        options = ["--disable-gpu", "--disable-quic", "--disable-background-networking"]
        yield playwright.chromium.launch(executable_path=chromium, args=options)


@pytest.fixture
def page(browser):
    with browser.new_context(offline=True) as context:
        yield context.new_page()
