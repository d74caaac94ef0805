import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from pybtex.database import parse_string

import bids_connharm
from bids_connharm import make_harmonizer, simulate_study
from bids_connharm.reports.methods import (
    bibliography,
    methods_section,
    methods_text,
)
from bids_connharm.reports.references import bibtex_entries, cited_keys, format_reference
from bids_connharm.reports.steps import PIPELINE_REFERENCES, describe_steps

RUN = {"version": "1.2", "methods": ["ComBat [@johnson2007; @fortin2017] and graphs [@rubinov2010]."]}


def test_every_work_that_the_package_cites_has_a_readable_reference():
    source = " ".join(path.read_text() for path in Path(bids_connharm.__file__).parent.rglob("*.py"))
    keys = set(re.findall(r"@([a-z]+\d{4}[a-z]?)\b", source))
    prose, references, *_ = methods_section(
        {"version": "1", "methods": [f"[@{key}]" for key in keys]}
    ).elements

    assert keys - set(bibtex_entries()) == set()
    assert len(references.items) == len(keys)
    assert not re.search(r"[@{}\\]", " ".join([*prose.paragraphs, *references.items]))


def test_bibliography_holds_what_was_run_and_nothing_else():
    written = parse_string(bibliography(RUN), "bibtex").entries
    keys = list(written)

    assert keys == cited_keys(methods_text(RUN))
    assert "johnson2007" in keys
    assert "chen2022" not in keys
    assert all(entry == bibtex_entries()[key] for key, entry in written.items())


def test_the_bibliography_keeps_every_field_of_every_work():
    run = {"version": "1", "methods": [f"[@{key}]" for key in bibtex_entries()]}

    assert dict(parse_string(bibliography(run), "bibtex").entries) == bibtex_entries()


def test_references_are_plain_text_with_accents_and_dashes():
    assert format_reference("johnson2007") == (
        "Johnson et al. (2007). Adjusting batch effects in microarray expression data using empirical Bayes "
        "methods. Biostatistics, 8, 118\N{EN DASH}127. doi:10.1093/biostatistics/kxj037"
    )
    assert format_reference("huang2017").startswith("Huang and Van Gool (2017). A Riemannian network for SPD")
    assert format_reference("velickovic2018").startswith("Veličković et al. (2018).")


def test_a_citation_of_an_unknown_work_is_left_as_written():
    run = {"version": "1", "methods": ["Our own method [@ours; @johnson2007]."]}

    assert methods_section(run).elements[0].paragraphs[1] == run["methods"][0]


def test_report_cites_by_author_and_year():
    prose = methods_section(RUN).elements[0]

    assert (
        "(Johnson et al., 2007; Fortin et al., 2017) and graphs (Rubinov and Sporns, 2010)."
        in prose.paragraphs[1]
    )


def test_methods_describe_the_steps_that_left_a_table_and_no_others(study):
    tables, run = study
    run = run | {"cv": "3", "reference_site": "Leeds"}
    scans = tables["scans"].assign(sc_pipeline="QSIRecon 1.1.0")
    descriptions = {"sc": "One.", "fc": "Two.", "classifier": "Three."}
    full = " ".join(describe_steps(tables | {"scans": scans}, run, descriptions))
    bare = " ".join(describe_steps({"scans": scans}, run | {"harmonizers": {}}, {}))

    for words in (
        "combat method. One.",
        "Leeds",
        "Three.",
        "3-fold",
        "@rubinov2010",
        "@patel2025",
    ):
        assert words in full
        assert words not in bare
    assert "QSIRecon 1.1.0 [@cieslak2021]" in bare
    assert set(PIPELINE_REFERENCES.values()) <= set(bibtex_entries())


def test_folds_are_said_to_harmonize_only_if_they_did(study):
    tables, run = study
    run = run | {"cv": "3", "reference_site": None}
    for harmonizers in (run["harmonizers"], {}):
        text = describe_steps(tables, run | {"harmonizers": harmonizers}, {"sc": "", "fc": ""})[-1]
        assert ("harmonization, tuning" in text) == bool(harmonizers)


def test_methods_say_what_was_left_alone_and_what_a_saved_model_did(study):
    tables, run = study
    run = run | {"harmonizers": {"fc": "combat"}, "reference_site": None, "settings": {"model": "saved"}}
    text = " ".join(describe_steps({"scans": tables["scans"]}, run, {"fc": "One.", "classifier": "Two."}))

    assert "A saved model was extended" in text
    assert "SC was not harmonized. FC was harmonized" in text
    assert "predicted diagnosis. Two. Its predictions were not validated on these scans." in text


@pytest.mark.parametrize(("total", "is_rounded"), [(120.0, True), (0.7, False)])
def test_rounding_is_stated_only_if_the_counts_were_whole(total, is_rounded):
    run = {"harmonizers": {"sc": "combat"}, "measures": {"sc": "count"}, "reference_site": None}
    text = " ".join(describe_steps({"scans": pd.DataFrame({"sc_total": [total]})}, run, {"sc": ""}))

    assert ("rounded" in text) == is_rounded


def test_one_site_has_no_step_between_sites(study):
    tables, run = study
    tables = {name: tables[name] for name in ("scans", "diagnosis_metrics", "diagnosis_tests")}
    model = {"modality": "fc", "term": "age", "kind": "score", "stage": "before", "adjusted_for": "site, sex"}
    counts = dict.fromkeys(["n_scans", "n_people", "n_families", "n_permutations", "nbs_threshold"], 9)
    tables["test_models"] = pd.DataFrame([model | counts | {"n_sites": 1}])
    *_, tests, prediction = describe_steps(tables, run | {"harmonizers": {}, "cv": "3"}, {})

    assert "linear model, allowing for sex." in tests
    assert "balanced over classes." in prediction
    assert "site" not in tests + prediction


@pytest.mark.parametrize("indefinite", [False, True])
def test_a_repair_is_stated_only_if_a_scan_needed_it_and_sc_not_without_sc(indefinite):
    cohort = simulate_study({"A": 6, "B": 6}, 8).cohort.only("fc")
    edges = cohort.edges["fc"].copy()
    if indefinite:
        edges[:2, :8] = np.r_[[0.9] * 7, -0.9]
    harmonizer = make_harmonizer("fc", covariates=["age"])
    scans = harmonizer.fit_transform(cohort.with_edges("fc", edges)).scans.assign(included=True)
    run = {"harmonizers": {"fc": "bayes-fc"}, "reference_site": None}
    text = " ".join(describe_steps({"scans": scans}, run, {"fc": harmonizer.methods_text()}))

    assert ("nearby correlation matrices (2 of the scans)" in text) == indefinite
    assert ("Indefinite" in text) == indefinite
    assert harmonizer.kept_shares_ == {"age": 0}
    assert not re.search(r"\b(age|SC|disconnected|Counts|covariates?)\b", text)


@pytest.mark.parametrize("method", ["combat", "covbat", "linear", "quantile"])
def test_a_published_method_states_its_scale_and_only_the_covariates_that_it_could_use(method):
    cohort = simulate_study({"A": 6, "B": 6, "C": 1}, 8).cohort.with_columns(sex="female")
    text = make_harmonizer("fc", method, covariates=["age", "sex"]).fit(cohort).methods_text()

    assert "as Fisher z" in text
    assert "and kept: age." in text
    assert "(C), only the overall level" in text
    assert not re.search("acquisition|Absent|median correction", text)
