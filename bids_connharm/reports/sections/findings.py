"""The sections on which connections differ, and on test-retest reliability."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from bids_connharm.core.edges import edge_ends, to_matrices
from bids_connharm.core.options import ALPHA
from bids_connharm.reports.charts.canvas import INK
from bids_connharm.reports.charts.edges import connectogram, effect_matrices, glass_brain_edges, site_forest
from bids_connharm.reports.charts.heatmaps import DIVERGING
from bids_connharm.reports.findings import CORRECTIONS, SECTION_ID, TermTest, heterogeneity, term_tests
from bids_connharm.reports.formatting import as_heading, format_count
from bids_connharm.reports.inputs import ResultTables, boolean_column, naturally_sorted, string_column
from bids_connharm.reports.page import Cell, Chart, Element, Prose, Section, Table, score_cell

MAX_EDGES_DRAWN = 250
MAX_ROWS_LISTED = 10
MAX_TESTS_DRAWN = 6  # The figures of one take about 300 kB.
_UNITS = {"sc": "square root of the weight", "fc": "Fisher z"}


def findings_section(tables: ResultTables) -> Section:
    """Every test's answer, and then the evidence for each."""
    tests = term_tests(tables)
    elements: list[Element] = [test.statement for test in tests]
    for number, test in enumerate(test for test in tests if test.n_tested):
        elements.append(_model(test))
        if number < MAX_TESTS_DRAWN:
            regions = tables.rows("regions")
            elements += [*_edge_figures(test, regions), _matrix(test, regions), *_forest(test)]
        elif number == MAX_TESTS_DRAWN:
            elements.append(Prose([f"Figures are drawn for the first {MAX_TESTS_DRAWN} tests only."]))
        elements += _tables(test)
    return Section(SECTION_ID, "Which connections differ", elements, "Tests")


def _model(test: TermTest) -> Prose:
    model = test.model.fillna("")
    compared = "Each person is compared with themselves. " if test.is_within_people else ""
    uninformative = (
        model["uninformative_sites"] and f"These sites cannot inform it: {model['uninformative_sites']}. "
    )
    scans, people = (
        format_count(int(model["n_scans"]), "scan"),
        format_count(int(model["n_people"]), "person", "people"),
    )
    text = (
        f"{test.modality.upper()}: {test.term} was tested in {scans} of {people}{test.allowances}, with "
        f"{int(model['n_permutations']):,} permutations. "
        f"{compared}{uninformative}{model['notes']}"
    )
    return Prose([text.strip()])


def _edge_figures(test: TermTest, regions: pd.DataFrame) -> Iterator[Chart]:
    if not test.correction:
        return
    drawn = test.found.head(MAX_EDGES_DRAWN)
    first, second = (ends[test.edges.index.get_indexer(drawn.index)] for ends in edge_ends(len(regions)))
    lower, higher = (as_heading(words.removeprefix("is ")) for words in test.directions or ["differs"] * 2)
    colours = {lower: DIVERGING[0], higher: DIVERGING[-1]} if test.directions else {lower: INK}
    edges = pd.DataFrame(
        {"first": first, "second": second, "kind": np.where(drawn["effect"] < 0, lower, higher)}
    )
    count = format_count(len(test.found), f"{test.modality.upper()} edge")
    shown = f"The strongest {len(drawn)} of {count}" if len(drawn) < len(test.found) else count
    title = f"{shown} at p \N{LESS-THAN OR EQUAL TO} {ALPHA} by {CORRECTIONS[test.correction]}"
    caption = (
        "TFNBS and NBS show that a network holds an effect, not that each of its edges does. For single "
        "edges, read p_fwe or p_fdr."
    )
    figure = connectogram(regions, edges, colours, title.replace(" at ", "\nat "))
    yield Chart(f"Connections: {test.title}", figure, caption, ["test_edges"])
    located = regions["x"].notna().to_numpy() if "x" in regions else np.zeros(len(regions), bool)
    placed = edges[located[first] & located[second]]
    if len(placed):
        caption = "The same edges, between the centres of their regions."
        if len(placed) < len(edges):
            caption += f" Left out, for want of a centre: {format_count(len(edges) - len(placed), 'edge')}."
        figure = glass_brain_edges(regions, placed, colours, title)
        yield Chart(f"In the brain: {test.title}", figure, caption, ["test_edges"])


def _matrix(test: TermTest, regions: pd.DataFrame) -> Chart:
    edges, blocks = test.edges, test.rows("networks")
    found = to_matrices(edges.index.isin(test.found.index).astype(float)) > 0
    blocks = blocks.assign(found=blocks["p_fwe"] <= ALPHA) if len(blocks) else blocks
    contrast = edges["contrast"].iloc[0] if test.directions else "Largest contrast"
    # The scale reaches well beyond chance, so that a null result looks pale.
    figure = effect_matrices(
        regions,
        to_matrices(edges["standardized"].to_numpy(float)),
        found,
        blocks,
        f"{contrast}, in SD",
        min_limit=2.5 * test.typical_margin,
    )
    caption = "Effects in standard deviations (SD) of the connection"
    if test.model["kind"] == "score":
        caption += f", for one SD of {test.term}"
    elif not test.directions:
        caption += ", for whichever contrast is largest; the table names it"
    caption += ". Grey could not be tested."
    if not test.correction:
        caption += " No edge is a finding, so any pattern here may be chance."
    grouping = "network" if "network" in regions else "hemisphere" if "hemisphere" in regions else "edge"
    return Chart(f"By {grouping}: {test.title}", figure, caption, ["test_edges", "test_networks"])


def _forest(test: TermTest) -> Iterator[Chart]:
    name, sites = test.main_finding
    n_informing = boolean_column(sites, "informs").sum()
    if len(sites) < 2 or not n_informing:
        return
    has_heterogeneity = sites["p_heterogeneity"].notna().any()
    title = (
        name[0].upper() + name[1:] + (f". Heterogeneity: {heterogeneity(sites)}" if has_heterogeneity else "")
    )
    contrast = sites["contrast"].iloc[0]
    if test.model["kind"] == "score":
        contrast = f"Change for one unit of {contrast}"
    figure = site_forest(naturally_sorted(sites, "site"), title, f"{contrast} ({_UNITS[test.modality]})")
    caption = (
        "The model fitted at each site on its own. Distrust a finding that one site carries while the others "
        "lie around zero. The table has every other finding too."
    )
    yield Chart(f"By site: {test.title}", figure, caption, ["test_sites"])


def _tables(test: TermTest) -> Iterator[Table]:
    listed = {
        "edges": ("Strongest edges", test.found, ["region_1", "region_2"]),
        "components": ("Components", test.significant("components"), ["direction", "n_edges", "n_regions"]),
        "networks": ("Blocks of networks", test.significant("networks"), ["network_1", "network_2"]),
        "graph": ("Graph metrics", test.significant("graph"), ["metric", "region"]),
    }
    for name, (title, rows, labels) in listed.items():
        if rows.empty:
            continue
        shown = (rows if name == "edges" else rows.sort_values("p_fwe", kind="stable")).head(MAX_ROWS_LISTED)
        sizes = shown[["standardized", "standardized_low", "standardized_high"]].set_axis(
            ["value", "low", "high"], axis=1
        )
        frame = shown[[*labels, "contrast"]].rename(columns=lambda name: as_heading(name.removeprefix("n_")))
        frame["Effect, in SD"] = [score_cell(size) for size in sizes.to_dict("records")]
        for column in shown.columns.intersection(list(CORRECTIONS)):
            frame[column] = [Cell(p, format=".2g") for p in shown[column]]
        caption = f"{len(shown)} of {format_count(len(rows), 'finding')}, with uncorrected 95% intervals."
        yield Table(f"{title}: {test.title}", frame, caption, [f"test_{name}"], collapsed=name != "edges")


def reliability_section(tables: ResultTables) -> Section:
    rows, elements = naturally_sorted(tables.rows("reliability"), "site"), []
    if len(rows):
        task = string_column(rows, "task")
        name = rows["modality"].str.upper() + (" " + task if task[task != ""].nunique() > 1 else "")
        rows = rows.assign(Connectome=name).rename(columns={"site": "Site", "n_people": "People"})
        rows = rows.set_index(["Connectome", "Site", "People"])
        columns = {}
        was_harmonized = (rows["stage"] == "after").any()
        for stage, part in rows.groupby("stage", sort=False):
            when = f" {stage}" if was_harmonized else ""
            quartiles = part[["icc_median", "icc_q25", "icc_q75"]].set_axis(["value", "low", "high"], axis=1)
            columns[f"ICC{when}"] = pd.Series(map(score_cell, quartiles.to_dict("records")), part.index)
            columns[f"I2C2{when}"] = part["i2c2"]
        caption = (
            "The median edge's intraclass correlation (ICC) with its quartiles, and that of all edges "
            "together (I2C2). Real change between visits lowers both."
        )
        if was_harmonized:
            caption += " A clear fall after harmonization means that it did harm."
        elements.append(Table("", pd.DataFrame(columns).reset_index(), caption, ["reliability"]))
    return Section("reliability", "Test-retest reliability", elements, "Retest")
