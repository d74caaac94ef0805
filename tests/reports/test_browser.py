"""The reports, opened in headless Chromium."""

import shutil
from io import BytesIO

import numpy as np
import pandas as pd
import pytest
from PIL import Image, ImageColor

from bids_connharm.core.atlas import Atlas
from bids_connharm.reports.charts.heatmaps import DIVERGING
from bids_connharm.reports.subject import ConnectomeSummary, subject_report

PAGES = ["group.html", "sub-001.html"]
IMAGE_WIDTHS = """Promise.all([...document.querySelectorAll('image')].map(async element => {
    const image = Object.assign(new Image(), {src: element.href.baseVal});
    await image.decode();
    return image.naturalWidth;
}))"""


@pytest.fixture(scope="module")
def folder(study, report, hostile_sites, tmp_path_factory):
    folder, text = tmp_path_factory.mktemp("a folder with spaces"), " ".join(hostile_sites)
    matrix = 1 - np.eye(3)
    connectome = ConnectomeSummary(
        f'sub-001_task-">{text}',
        "sc",
        text,
        Atlas(text, ("a", "b", "c")),
        matrix,
        matrix,
        text,
        {text: text},
        [text],
        [text],
    )
    predictions = pd.DataFrame({"predicted": [text], f"probability_{text}": 0.5})
    (folder / "group.html").write_text(report, encoding="utf-8")
    for person in study[0]["scans"]["participant_id"].unique():
        html = subject_report(person, [connectome], predictions, {text: text}, {"command": text})
        (folder / f"{person}.html").write_text(html, encoding="utf-8")
    return folder


@pytest.mark.parametrize("name", PAGES)
def test_a_report_copied_alone_requests_no_other_file_and_logs_no_error(page, folder, name, tmp_path):
    address = (tmp_path / name).as_uri()
    shutil.copy(folder / name, tmp_path)
    requests, messages = [], []
    page.on("request", lambda request: requests.append(request.url))
    for event in ("console", "pageerror"):
        page.on(event, lambda message: messages.append(str(message)))
    page.goto(address)
    widths = page.evaluate(IMAGE_WIDTHS)

    assert [url for url in requests if not url.startswith("data:")] == [address]
    assert messages == []
    assert min(widths) > 0
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")


@pytest.mark.parametrize("name", PAGES)
def test_every_link_leads_somewhere(page, folder, name):
    page.goto((folder / name).as_uri())
    links = page.evaluate(
        "[...document.querySelectorAll('a')].map(a => decodeURIComponent(a.getAttribute('href')))"
    )
    anchors = page.evaluate("[...document.querySelectorAll('[id]')].map(element => '#' + element.id)")

    assert len(links) > 3
    assert set(links) <= {*anchors, *(path.name for path in folder.iterdir())}


def test_a_flagged_point_opens_its_person(page, folder):
    page.goto((folder / "group.html").as_uri())
    page.locator("#quality svg a", has_text="sub-001").locator("circle[stroke]").first.click()
    page.wait_for_url("**/sub-001.html")

    assert page.inner_text("h1") == "sub-001"


@pytest.mark.parametrize(
    ("name", "places"),
    [
        (
            "group.html",
            ["#study table", "#quality svg", "#sc .legend", "#fc svg:has(image)", "#diagnosis svg"],
        ),
        ("sub-001.html", [".verdict", "dl", "table"]),
    ],
)
def test_hostile_names_stay_text(page, folder, hostile_sites, name, places):
    page.goto((folder / name).as_uri())

    assert page.locator("script").count() == 0
    for place in places:
        text = " ".join(page.locator(place).all_text_contents())
        assert [site for site in hostile_sites if site not in text] == [], place


def test_printing_shows_the_folded_tables_and_the_references(page, folder):
    page.goto((folder / "group.html").as_uri())
    folded = page.locator("details:not([open]) :is(table, pre, .notes)")
    assert folded.count() > 3
    assert not folded.first.is_visible()
    page.emulate_media(media="print")

    assert all(element.evaluate("element => element.checkVisibility()") for element in folded.all())


def test_a_matrix_is_drawn_whole_and_sorted_although_half_of_it_is_stored(page):
    matrix = np.array([[1, -1, 0], [-1, 1, np.nan], [0, np.nan, 1]])
    scan = ConnectomeSummary("sub-01", "fc", "pearson", Atlas("test", ("lh_a", "rh_a", "lh_b")), matrix)
    page.set_content(subject_report("01", [scan], None, {}, {}))
    drawn = Image.open(BytesIO(page.locator("image[id]").screenshot())).convert("RGB")
    blue, pale, red, grey = map(ImageColor.getrgb, [*DIVERGING[::2], "#8c8c8c"])

    assert np.array_equal(
        drawn.resize((3, 3), Image.Resampling.NEAREST),
        [[red, pale, blue], [pale, red, grey], [blue, grey, red]],
    )
