import re
import subprocess
import sys
from base64 import b64decode
from dataclasses import replace
from io import BytesIO

import numpy as np
import pandas as pd
import pytest
from PIL import Image, ImageColor

from bids_connharm.core.atlas import Atlas
from bids_connharm.reports.charts.heatmaps import DIVERGING, SEQUENTIAL, connectivity_scale, heatmap
from bids_connharm.reports.context import StudyContext
from bids_connharm.reports.formatting import format_value
from bids_connharm.reports.subject import ConnectomeSummary, subject_report

WHITE, GREY = (255, 255, 255), (140, 140, 140)


def summary(matrix, modality="sc", **fields):
    atlas = Atlas("test", tuple(map(str, range(len(matrix)))))
    return ConnectomeSummary("sub-01_ses-1_atlas-test", modality, "count", atlas, matrix, **fields)


def pixels(uri):
    image = Image.open(BytesIO(b64decode(uri.partition(",")[2]))).convert("RGB")
    return [[tuple(pixel) for pixel in row] for row in np.asarray(image)]


def test_missing_absent_weak_and_strong_edges_look_different():
    matrix = np.array([[0, 1, 100], [1, 0, np.nan], [100, np.nan, 0]])
    drawn = pixels(heatmap(matrix, connectivity_scale("sc", [matrix])))

    assert drawn[0] == [WHITE, ImageColor.getrgb(SEQUENTIAL[0]), ImageColor.getrgb(SEQUENTIAL[-1])]
    assert drawn[1][2] == GREY


def test_correlations_are_drawn_on_a_fixed_scale_about_zero():
    matrix = np.array([[1, 0, -1.0]])

    assert pixels(heatmap(matrix, connectivity_scale("fc", [matrix])))[0] == [
        ImageColor.getrgb(colour) for colour in DIVERGING[::-2]
    ]


def test_a_large_atlas_is_averaged_down_without_spreading_its_missing_regions():
    matrix = np.ones((1000, 1000))
    matrix[0] = matrix[:, 0] = np.nan
    drawn = pixels(heatmap(matrix, connectivity_scale("fc", [matrix])))

    assert len(drawn) == 250
    assert drawn[0][0] == ImageColor.getrgb(DIVERGING[-1])


def test_report_shows_before_after_and_the_change_with_the_prediction():
    matrix = 1 - np.eye(4)
    predictions = pd.DataFrame(
        {"task": [None], "source": "out_of_fold", "predicted": "AD", "probability_AD": 0.731}
    )
    html = subject_report(
        "01", [summary(matrix, harmonized=matrix)], predictions, {}, {"target": "diagnosis"}
    )

    assert len(re.findall("data:image/png", html)) == 5  # with two colour bars
    for expected in ("sub-01", "Probability of AD", "0.731", "not a clinical diagnosis", "none is flagged"):
        assert expected in html


@pytest.mark.parametrize(("p", "is_shown"), [(0.001, True), (0.4, False)])
def test_a_prediction_comes_with_its_verdict_and_a_failed_model_asserts_nothing(study, p, is_shown):
    tables, run = study
    context = StudyContext(tables | {"diagnosis_tests": tables["diagnosis_tests"].assign(p=p)}, run)
    predictions = pd.DataFrame(
        {
            "source": ["out_of_fold"],
            "predicted": "glioma",
            "probability_glioma": 0.269,
            "probability_HC": 0.731,
        }
    )
    html = subject_report("01", [summary(1 - np.eye(4))], predictions, {}, run, context)

    assert context.verdict.headline in html
    for part in ("glioma", "0.731", "if classes were equally common"):
        assert (part in html) == is_shown
    assert 'href="group.html"' in html


def test_a_flagged_scan_is_compared_with_the_unflagged_ones_of_its_site(study):
    scans = study[0]["scans"]
    failed = scans.iloc[0]
    usual = scans["sc_total"][(scans["site"] == failed["site"]) & scans["sc_flags"].isna()]
    compared = StudyContext(*study).comparison(failed["sc_id"], "sc")

    assert compared["total"] == pytest.approx((failed["sc_total"], usual.mean(), usual.min(), usual.max()))
    assert failed["sc_total"] < usual.min() / 10


def test_sessions_are_in_numerical_order_and_matrices_name_their_hemispheres():
    atlas = Atlas("test", ("lh_a", "lh_b", "rh_a"))
    scans = [replace(summary(np.eye(3)), name=f"sub-01_ses-{k}_atlas-test", atlas=atlas) for k in (1, 10, 2)]
    html = subject_report("01", scans, None, {}, {})

    assert re.findall(r">SC ses-(\d+)</a>", html) == ["1", "2", "10"]
    assert ">left</text>" in html


def test_no_class_is_suggested_at_a_site_of_unknown_case_mix():
    predictions = pd.DataFrame({"source": ["model"], "predicted": None, "probability_AD": 0.731})
    html = subject_report("01", [summary(1 - np.eye(4))], predictions, {}, {"target": "diagnosis"})

    assert "does not know the case mix" in html
    assert "0.731" not in html


@pytest.mark.parametrize(
    ("connectomes", "failures", "expected"),
    [
        ([], {"sub-01_dwi": "The file is empty."}, "The file is empty."),
        ([summary(np.zeros((3, 3)), flags=["No streamlines."])], {}, "No streamlines."),
        ([], {}, "No connectome was found"),
    ],
)
def test_a_person_with_a_problem_is_never_told_all_is_well(connectomes, failures, expected):
    html = subject_report("sub-01", connectomes, None, failures, {})

    assert expected in html
    assert "none is flagged" not in html


def test_scans_are_titled_by_the_entities_that_tell_them_apart():
    name = "sub-01_ses-pre_task-rest_acq-mb4_run-01_atlas-test_meas-pearson"
    html = subject_report("01", [replace(summary(np.eye(3), "fc"), name=name)], None, {}, {})

    assert ">FC ses-pre task-rest acq-mb4 run-01</a>" in html


def test_subject_reports_import_neither_matplotlib_nor_pybtex():
    code = "import sys, bids_connharm.reports.subject; print(*sys.modules)"
    imported = subprocess.run([sys.executable, "-c", code], check=True, capture_output=True, text=True).stdout

    assert not {"matplotlib", "pybtex"} & set(imported.split())


@pytest.mark.parametrize(
    ("value", "text"),
    [
        (1234567.8, "1,234,568"),
        (np.int64(7), "7"),
        (0.5, "0.500"),
        (0.00123, "0.00123"),
        (-12.345, "-12.3"),
        (np.nan, "\N{EN DASH}"),
        ("007", "007"),
    ],
)
def test_numbers_keep_three_digits_and_text_stays_as_it_is(value, text):
    assert format_value(value) == text


def test_a_page_of_110_regions_is_small():
    rng = np.random.default_rng(0)
    before, after = (np.corrcoef(rng.normal(size=(110, 25)) + rng.normal(size=25) / 2) for _ in range(2))

    assert (
        len(subject_report("01", [summary(before, "fc", harmonized=after)], None, {}, {}).encode()) < 22_000
    )


def test_a_prediction_stands_beside_what_the_study_records_for_that_scan(study):
    tables, run = study
    scans = tables["scans"].head(2).assign(participant_id="sub-01", session_id=["ses-10", "ses-2"])
    context = StudyContext({"scans": scans.assign(diagnosis=["dementia", "healthy"])}, run)
    predictions = scans.filter(["session_id", "task", "run"]).assign(source="out_of_fold", predicted="x")
    html = subject_report("sub-01", [], predictions, {}, run, context)

    assert re.findall(r"<td>(ses-\d+)</td>.*<td>(\w+)</td></tr>", html) == [
        ("ses-2", "healthy"),
        ("ses-10", "dementia"),
    ]
