"""The states that no default run shows, as the command writes them and Chromium draws them."""

from types import SimpleNamespace

import pandas as pd
import pytest

from bids_connharm.cli.main import main
from bids_connharm.simulation.derivatives import write_study
from bids_connharm.simulation.study import simulate_study
from bids_connharm.workflows.steps import group_outputs

OPTIONS = "--nprocs 1 --fc-measure none --test none"
FAILED, EXCLUDED = "sub-003", "sub-005"


@pytest.fixture(scope="module")
def run(browser, tmp_path_factory):
    """One small run that compares an autoencoder, predicts a score, and has a scan that fails."""
    study, out = (tmp_path_factory.mktemp(name) for name in ("study", "out"))
    write_study(simulate_study({"site10": 10, "site2": 10, "site1": 10}, 8, density=0.8).cohort, study)
    next(study.glob(f"derivatives/cmp*/{FAILED}/*/dwi/*.tsv")).write_text("")
    options = (
        f"{OPTIONS} --sc-harmonizer fae --epochs 2 --compare combat --target age --classifier sc-linear "
        f"--cv 2 --exclude {EXCLUDED}"
    )
    assert main([str(study), str(out), "group", *options.split()]) == 1
    return SimpleNamespace(study=study, out=out)


@pytest.fixture(scope="module")
def group(browser, run):
    with browser.new_context(offline=True) as context:
        page = context.new_page()
        page.goto((run.out / "group.html").as_uri())
        yield page


def table(run, name):
    return pd.read_csv(run.out / "group" / f"{name}.tsv", sep="\t")


def figure(page, title):
    return page.locator("figure", has=page.get_by_role("heading", name=title, exact=True))


def test_compared_methods_stand_side_by_side_with_their_own_scores(run, group):
    shown = figure(group, "Held-out scores")
    cells = shown.locator("tr", has_text="Share of edge variance").locator("td.number").all_inner_texts()
    scores = table(run, "harmonization_scores").query("score == 'site_share'").set_index("method")["value"]

    assert shown.locator("th").all_inner_texts()[2:] == ["Unharmonized", "fae", "combat"]
    assert [float(cell.split()[0]) for cell in cells] == pytest.approx(
        scores[["none", "fae", "combat"]], abs=5e-4
    )
    assert figure(group, "Can the methods be told apart?").is_visible()
    assert "The matrices written are those of fae." in group.inner_text(".verdict")
    assert "scored in the same way: combat (Johnson et al., 2007" in group.inner_text("#methods")


def test_a_score_heads_its_own_results_and_is_never_called_a_class(run, group):
    points = figure(group, "Predictions").locator("svg [clip-path] use")
    text = group.inner_text("#diagnosis") + group.inner_text("#methods")

    assert group.inner_text("#diagnosis h2") == "Predicting age"
    assert "Age" in group.locator(".verdict .topic").all_inner_texts()
    assert points.count() == len(table(run, "diagnosis_predictions"))
    assert "checked site, sex and motion as confounds" in text
    assert [word for word in ("Diagnosis", "AUC", "class") if word in text] == []


def test_training_curves_are_drawn_and_are_a_file_of_their_own(run, group, page):
    [file] = run.out.glob("group/figures/*training-of-fae.svg")
    page.goto(file.as_uri())

    assert figure(group, "Training of fae").locator("svg").bounding_box()["height"] > 100
    assert figure(group, "Latent space").locator(".legend text").all_text_contents() == [
        *("site1", "site2", "site10")
    ]
    assert page.title() == "Structural connectivity: Training of fae"
    assert {"Reconstruction loss", "Epoch"} <= set(page.locator("text").all_text_contents())


def test_a_failed_scan_leads_to_its_reason_and_is_not_taken_for_an_excluded_one(run, page):
    page.goto((run.out / "group.html").as_uri())
    methods = page.inner_text("#methods")

    assert f"1 scan could not be used.\nSee {FAILED}." in page.inner_text(".verdict")
    assert "excluded 1 scan by name. A further 1 scan could not be used." in methods
    assert "head motion" not in methods  # It flags only FC.
    assert page.locator("#study a").all_inner_texts() == [FAILED]
    page.click("#study a")
    assert "The file is empty." in page.inner_text(".statement.bad")
    assert page.locator(".statement.good, svg").count() == 0
    page.get_by_role("link", name="Group report").click()
    assert page.inner_text("h1") == "Group report: age"


def test_a_stopped_run_says_so_and_offers_no_result_or_methods_text(run, page, tmp_path, monkeypatch):
    def fill_disk(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(group_outputs, "_write_tables", fill_disk)
    options = f"{OPTIONS} --sc-harmonizer none --target none"
    assert main([str(run.study), str(tmp_path), "group", *options.split()]) == 3
    page.goto((tmp_path / "group.html").as_uri())

    assert "The run stopped unfinished." in page.locator(".statement.bad").inner_text()
    assert "No space left on device" in page.inner_text(".verdict")
    assert page.locator(".statement.good, svg, #methods").count() == 0
