import re
from collections import Counter, UserDict
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest

from bids_connharm import Atlas, Cohort
from bids_connharm.core.edges import to_edges
from bids_connharm.core.messages import Finding
from bids_connharm.evaluation.harmonization.summary import summarize_sites
from bids_connharm.io.derivatives.export import region_table
from bids_connharm.reports.charts.brain import fits_template
from bids_connharm.reports.charts.canvas import PALE_GREY, chart_style, colour_legend, colours_by_frequency
from bids_connharm.reports.charts.coupling import region_profile_plot
from bids_connharm.reports.charts.rows import MAX_POINTS, strip_plot
from bids_connharm.reports.group import group_report
from bids_connharm.reports.inputs import ResultTables
from bids_connharm.reports.sections import connectivity
from bids_connharm.reports.sections.connectivity import connectivity_section
from bids_connharm.reports.sections.scores import harmonization_scores
from bids_connharm.reports.sections.study import design_section
from bids_connharm.reports.verdict import verdict
from bids_connharm.simulation.study import simulate_study


def titles(html):
    return set(re.findall(r"<h[23]>(.*?)</h[23]>", html))


def test_the_site_that_lay_furthest_before_harmonization_is_named(study):
    before = study[0]["site_distances"].query("modality == 'sc' and method == 'none'")
    site, distance = before.nlargest(1, "value")[["site", "value"]].iloc[0]
    [detail] = [each.detail for each in verdict(*study) if each.topic == "SC harmonization"]

    assert f"furthest from the others is {site} before ({distance:.2f} standard deviations" in detail


def test_a_large_atlas_whose_sides_alternate_is_averaged_within_each_hemisphere(monkeypatch):
    rng, is_left = np.random.default_rng(0), np.arange(120) % 2 == 0
    names = tuple(f"{'Left' if left else 'Right'} region {k // 2}" for k, left in enumerate(is_left))
    atlas = Atlas("Alternating", names, rng.normal(0, 20, (120, 3)))
    scans = pd.DataFrame({"participant_id": list(map(str, range(20))), "site": ["A", "B"] * 10})
    fc = rng.normal(0, 0.01, (20, atlas.n_edges))
    fc[::2] += 0.5 * to_edges(np.outer(is_left, is_left))  # Sites differ within the left hemisphere alone.
    tables = summarize_sites(Cohort(scans, atlas, {"fc": fc}), None, "fc") | {"regions": region_table(atlas)}
    drawn = []
    monkeypatch.setattr(connectivity, "glass_brain_plot", lambda regions, *_: drawn.append(regions) or "")

    section = connectivity.connectivity_section(ResultTables(tables), "fc", {"A": "red", "B": "blue"})

    cells = tables["matrix_panels"].query("panel == 'site_effect'")
    assert ((cells["value"] > 0.9) == (cells["column"] < 50)).all()
    assert ((drawn[0]["share"] > 0.3) == (drawn[0]["hemisphere"] == "L")).all()
    assert any(
        "sorted by hemisphere, with neighbours averaged" in chart.caption for chart in section.elements
    )


def test_figures_that_draw_a_sample_say_so(study):
    tables, _ = study
    scans = tables["scans"].sample(4001, replace=True, random_state=0).assign(participant_id=range(4001))
    latent = scans.assign(latent_1=0.0, latent_2=0.0, modality="sc")
    summary = tables["site_summary"].assign(n_scans=500)
    shown = ResultTables({"embeddings": latent, "embedding": tables["embedding"], "site_summary": summary})
    with chart_style():
        section = connectivity_section(shown, "sc", colours_by_frequency(scans["site"]))
    *_, embedding, latent_space = section.elements

    assert f"a sample of {len(tables['scans'])} of the 1,500 scans" in embedding.caption
    assert "A sample of 1,334 of the 4,001 scans" in latent_space.caption


def test_the_verdict_on_the_model_opens_its_scores_and_its_explanation(study, report):
    [headline] = [each.headline for each in verdict(*study) if each.topic == "Diagnosis"]

    for section in ("diagnosis", "explanation"):
        assert re.search(f'<section id="{section}">.*?<strong>(.*?)</strong>', report, re.S)[1] == headline


def test_a_full_study_gets_every_figure(report):
    assert titles(report) >= {
        "Who was included",
        "Design",
        "SC by site",
        "FC by site",
        "At a glance",
        "Held-out scores",
        "The paired scores at a glance",
        "Can the methods be told apart?",
        "Which confounds were checked",
        "Distributions by site",
        "The mean connectome and the site effect",
        "Where the sites differ",
        "How sites differ",
        "Graph metrics",
        "Laplacian spectrum",
        "Scans by site and person",
        "Models",
        "Discrimination and calibration",
        "Confusion",
        "Connections and the score",
        "Share of variance by region",
        "Share of variance by branch",
        "Share of variance by frequency",
        "Coupling of structure and function",
        "Coupling between frequencies",
        "Methods",
    }
    assert not re.search(r"\b(nan|None)\b", re.sub("<[^>]*>", " ", report))


def test_only_clear_winners_are_in_bold(study):
    tables = {name: study[0][name] for name in ("harmonization_scores", "harmonization_ranking")}
    ranking = tables["harmonization_ranking"].assign(winner=None)
    ranking.loc[(ranking["modality"] == "sc") & (ranking["score"] == "spread"), "winner"] = "linear"
    scores, *_ = harmonization_scores(ResultTables(tables | {"harmonization_ranking": ranking}), "sc")

    assert [(row[0].value, k) for row in scores.rows for k, cell in enumerate(row) if cell.bold] == [
        ("Spread between people", list(scores.frame).index("linear"))
    ]


def test_a_study_without_retests_shows_no_retest_and_scales_its_radar_without_one(study, monkeypatch):
    drawn = []
    monkeypatch.setattr(
        "bids_connharm.reports.sections.scores.radar_plot", lambda table, *_: drawn.append(table)
    )
    paired = study[0]["paired_scores"].assign(scaled=lambda table: 0.5 + table["scaled"] / 2)
    table, _ = harmonization_scores(ResultTables({"paired_scores": paired}), "sc")

    assert "Retest" not in table.frame
    assert list(drawn[0].loc["Edge error"].agg(["min", "max"])) == [0, 1]


def test_every_table_that_a_caption_names_exists(study, report):
    assert set(re.findall(r"group/(\w+)\.tsv", report)) <= set(study[0])


def test_scores_are_shown_under_their_own_method(study, report):
    scores = study[0]["harmonization_scores"].query("modality == 'sc' and score == 'site_share'")
    head, first_row = re.search(
        r"Held-out scores.*?<thead>(.*?)</thead>.*?<tr>(.*?)</tr>", report, re.S
    ).groups()
    methods = re.findall(r">([^<]+)</th>", head)[2:]
    values = [float(value) for value in re.findall(r'<td class="number[^>]*>([-\d.]+)', first_row)]

    assert methods == ["Unharmonized", "combat", "linear"]
    assert values == pytest.approx(
        scores.set_index("method")["value"][["none", "combat", "linear"]], abs=5e-4
    )


def test_one_site_with_a_score_to_predict_shows_no_before_and_after(analyse, tmp_path):
    cohort = simulate_study({"A": 24}, 10).cohort.only("fc")
    html = group_report(
        *analyse(cohort, tmp_path, methods=(), target="age", models=("tangent", "covariates"))
    )

    assert {"Predicting age", "Predictions", "The mean connectome"} <= titles(html)
    assert not {"Structural connectivity", "Held-out scores", "Confusion"} & titles(html)


@pytest.mark.parametrize(("people", "methods"), [({"A": 1}, ()), ({"A": 2, "B": 1}, ("combat",))])
def test_the_smallest_studies_get_a_report_that_claims_nothing(analyse, tmp_path, people, methods):
    html = group_report(*analyse(simulate_study(people, 8).cohort.only("sc"), tmp_path, methods=methods))

    assert "Graph metrics" in titles(html)
    assert "Harmonization helped" not in html


def test_a_run_that_left_no_table_still_gets_a_report():
    html = group_report({}, {"version": "1.0", "status": "stopped", "error": "The disk is full."})

    assert "The disk is full." in html
    assert "statement good" not in html


def test_a_finding_is_shown_in_its_parts():
    finding = Finding(
        "critical", "St. Mary has only patients.", "Add controls.\n\nOr drop it.", "St. Mary  12"
    )
    statement, table = design_section({"findings": [finding.record()]}).elements

    assert (statement.headline, statement.detail) == (finding.summary, finding.detail)
    assert table.text == finding.table


def test_a_network_shows_its_training_and_same_tables_give_the_same_page(study):
    scans = study[0]["scans"]
    curves = pd.DataFrame({"epoch": [1, 2, 3], "chosen": [False, True, False], "validation_loss": np.nan})
    curves = curves.assign(reconstruction_loss=[3, 2, 1], site_loss=1.0, site_accuracy=0.4)
    latent = scans[["participant_id", "site"]].assign(latent_1=scans["age"], latent_2=scans["mean_fd"])
    tables = {
        "scans": scans[["participant_id", "site", "included"]],
        "training_curves": curves.assign(modality="sc", method="gae"),
        "embeddings": latent.assign(modality="sc", method="gae"),
    }
    html = group_report(tables, {"version": "1.0"})

    assert {"Training of gae", "Latent space"} <= titles(html)
    assert html == group_report(tables, {"version": "1.0"})


def test_ten_thousand_scans_fit_in_15_megabytes_without_reading_nodal_tables(study):
    class Counted(UserDict):
        def __getitem__(self, name):
            reads[name] += 1
            return super().__getitem__(name)

    tables, run = study
    rng, reads = np.random.default_rng(0), Counter()

    def enlarged(table, size):
        rows = table.sample(size, replace=True, random_state=0, ignore_index=True)
        noisy = {name: rows[name] * rng.lognormal(0, 0.2, size) for name in rows.select_dtypes(float)}
        sites = [*tables["scans"]["site"].unique(), *(f"site {k}" for k in range(47))]
        people = [f"sub-NDARINV{k:08}" for k in range(size)]
        return rows.assign(**noisy, participant_id=people, site=rng.choice(sites, size))

    scans = enlarged(tables["scans"], 10_000).assign(
        flagged=True, flags="A reason. " * 30, sc_flags="x", fc_flags="x"
    )
    large = {"scans": scans, "graph_global": enlarged(tables["graph_global"], 20_000)}
    html = group_report(Counted(tables | large), run)

    assert len(html.encode()) < 15e6
    assert "The first 200 of 10,000 rows" in html
    assert not {"graph_nodal", "graph_spectrum", "regional_coupling", "cross_frequency_coupling"} & set(reads)


def test_a_crowded_strip_plot_keeps_flagged_and_extreme_scans():
    scans = pd.DataFrame(
        {"participant_id": [f"sub-{k}" for k in range(5000)], "site": "A", "total": range(5000)}
    )
    with chart_style():
        svg = strip_plot(scans, {"total": "Total"}, scans["total"] % 100 == 50)
    x = {int(k): float(cx) for k, cx in re.findall(r'sub-(\d+)</title><circle cx="([\d.]+)"', svg)}

    assert len(x) == MAX_POINTS
    assert {0, 4999, *range(50, 5000, 100)} <= set(x)
    assert np.corrcoef(list(x), list(x.values()))[0, 1] > 0.9999


@pytest.mark.parametrize(("n_regions", "row"), [(120, "region 119"), (121, "network 6")])
def test_the_coupling_plot_names_its_regions_or_else_their_networks(n_regions, row):
    table = pd.DataFrame(
        [("control", f"region {k}", f"network {k % 7}", k / 200) for k in range(n_regions)],
        columns=["class", "region", "group", "value"],
    )
    with chart_style():
        svg = region_profile_plot(table, {"control": PALE_GREY}, "Coupling")

    assert f">{row}</text>" in svg
    assert ("region 0" in svg) == (n_regions == 120)


def test_no_two_named_sites_share_a_colour():
    colours = colours_by_frequency(pd.Series([f"site {k:02}" for k in range(20) for _ in range(k + 1)]))
    legend = colour_legend(colours)

    assert len(set(legend.values())) == len(legend)
    assert colours["site 19"] != PALE_GREY == colours["site 00"] == legend["12 more"]


def test_voxel_indices_are_not_drawn_on_the_template():
    centres = simulate_study({"A": 2}, 30).cohort.atlas.coordinates

    assert fits_template(centres)
    assert not fits_template(centres + 128)


def test_every_figure_is_a_whole_svg_file_with_its_legend(report_and_figures, hostile_sites):
    html, figures = report_and_figures
    texts = {name: " ".join(ElementTree.fromstring(svg).itertext()) for name, svg in figures.items()}

    assert len(figures) == html.count("<svg")
    assert all(svg.partition('fill="#fff"/>')[2] in html for svg in figures.values())
    [spectrum] = [text for name, text in texts.items() if name.endswith("laplacian-spectrum.svg")]
    assert all(site in spectrum for site in hostile_sites)
