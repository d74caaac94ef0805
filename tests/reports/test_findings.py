"""The section on which connections differ says what the tables hold."""

import re
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest

from bids_connharm import Model, infer, make_harmonizer
from bids_connharm.io.derivatives.encoding import read_output_table, text_columns, write_output_table
from bids_connharm.io.derivatives.export import region_table
from bids_connharm.reports.charts.canvas import chart_style
from bids_connharm.reports.findings import term_tests
from bids_connharm.reports.inputs import ResultTables
from bids_connharm.reports.page import Chart, render_page
from bids_connharm.reports.sections.findings import findings_section
from bids_connharm.reports.steps import describe_tests
from bids_connharm.workflows.steps.group_tests import group_test_tables
from tests.inference._studies import fc_cohort, noise, people

HOSTILE = "_<b>$\\x{$"
TERMS = ["diagnosis", "age", "sex", "group", "constant"]


@pytest.fixture(scope="module")
def tables(tmp_path_factory):
    """Five edges are lower in patients, five rise with age at one site, and sex and group do nothing."""
    scans = people(150, ["A", "B", HOSTILE]).assign(constant=1)
    z = 0.3 + noise(scans, 28)
    z[:, :5] -= 0.2 * (scans[["diagnosis"]] == "autism").to_numpy()
    z[:, -5:] += 0.03 * ((scans["age"] - 40) * (scans["site"] == "A")).to_numpy()[:, None]
    cohort = fc_cohort(scans, z, [f"{side}_{HOSTILE}{k}" for side in ("lh", "rh") for k in range(4)])
    options = {"adjust": ["age"], "with_motion": True, "n_permutations": 199, "seed": 0, "n_jobs": 1}
    made = group_test_tables(cohort, cohort, None, None, terms=TERMS, **options)
    centres = pd.DataFrame(np.random.default_rng(0).normal(0, 9, (7, 3)), columns=list("xyz"))
    made["regions"] = region_table(cohort.atlas).join(centres)
    path, read = tmp_path_factory.mktemp("tables") / "table", {}
    for name, table in made.items():
        with path.open("wb") as file:
            write_output_table(table, file)
        read[name] = read_output_table(path, text_columns(table))
    return ResultTables(read)


def test_the_answers_give_direction_doubt_and_absence(tables):
    found, carried, null, groups, untested = (test.statement for test in term_tests(tables))
    assert (
        found.headline
        == "Functional connectivity is lower in autism than in control for 5 of 28 connections."
    )
    assert found.level == "neutral"
    assert re.search(
        r"The strongest joins lh_\S+0 and \S+, and is lower in autism than in control", found.detail
    )
    assert (carried.level, "rises with age" in carried.headline) == ("caution", True)
    assert "Without site A, the largest component (5 edges) is no longer significant" in carried.detail
    assert "The sites disagree" in carried.detail
    assert null.headline == "No connection was found to depend on sex."
    assert groups.headline == "No connection was found to depend on group."
    assert (untested.headline, "does not vary" in untested.detail) == ("constant could not be tested.", True)
    methods = " ".join(describe_tests(tables))
    assert "150 people by a linear model, allowing for site and age." in methods
    assert "199 permutations" in methods
    assert "constant" not in methods


@pytest.mark.parametrize(("protect", "stages"), [(False, ["after", "before"]), (True, ["before", "before"])])
def test_a_column_that_the_harmonizer_read_is_tested_without_it(protect, stages):
    scans = people()
    cohort = fc_cohort(scans, 0.3 + noise(scans) / 2)
    harmonizer = make_harmonizer("fc", covariates=["age"], target="diagnosis", protect=protect).fit(cohort)
    model = Model(cohort.atlas, {"fc": harmonizer}, None)
    options = {"adjust": [], "with_motion": False, "n_permutations": 9, "seed": 0, "n_jobs": 1}
    made = group_test_tables(cohort, model.transform(cohort), model, None, terms=TERMS[:2], **options)
    assert list(made["test_models"]["stage"]) == stages
    unharmonized = infer(cohort, "age", adjust=[], n_permutations=9).edges
    assert list(made["test_edges"].query("term == 'age'")["p"]) == list(unharmonized["p"])


def test_figures_hold_their_legends_and_a_null_result_draws_no_connection(tables):
    with chart_style():
        section = findings_section(tables)
    charts = {element.title: element for element in section.elements if isinstance(element, Chart)}
    assert {"By hemisphere: sex and FC", "By site: sex and FC"} == {
        title for title in charts if "sex" in title
    }
    for title in ("Connections", "In the brain"):
        text = "".join(ElementTree.fromstring(charts[f"{title}: diagnosis and FC"].svg).itertext())
        assert "Lower in autism than in control" in text
    html = render_page("", "", [], [section], {})
    assert "<b>" not in html
    assert not re.search(r"\b(nan|None)\b", re.sub("<[^>]*>", " ", html))
