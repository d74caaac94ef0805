import json
import re
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from bids_connharm import load_cohort, load_model, make_classifier, make_harmonizer
from bids_connharm.simulation.derivatives import write_study
from bids_connharm.simulation.study import simulate_study
from tests.cli.outputs import edge_list, matrices, numbers, table


def test_one_command_writes_every_file_of_the_contract(finished):
    out = finished.out
    group = [
        "group.html",
        "group/scans.tsv",
        "group/model/model.json",
        "logs/CITATION.md",
        "logs/CITATION.bib",
    ]
    assert all((out / name).is_file() for name in [*group, "dataset_description.json", ".bidsignore"])
    assert len(list(out.glob("sub-*.html"))) == 30
    assert {str(path.relative_to(out / "sub-001")) for path in out.glob("sub-001/*/*/*")} == {
        f"ses-1/{folder}/sub-001_ses-1_{entities}_desc-{stage}_relmat.{extension}"
        for folder, entities in [
            ("dwi", "atlas-Simulated_meas-count"),
            ("func", "task-rest_atlas-Simulated_meas-pearson"),
        ]
        for stage in ("assembled", "harmonized")
        for extension in ("tsv", "json")
    }
    assert list(table(out / "sub-001/sub-001_predictions.tsv")) == [
        *["session_id", "task", "run", "source", "predicted", "probability_control", "probability_patient"]
    ]
    assert list(table(out / "group/scans.tsv").site.unique()) == ["007", "NA", "Zürich"]


def test_assembled_matrices_equal_the_inputs(finished):
    assert_array_equal(matrices(finished.out, "assembled", "dwi"), finished.cohort.sc)
    assert_allclose(matrices(finished.out, "assembled", "func"), finished.cohort.fc, atol=1e-12)


def test_the_command_gives_the_numbers_of_the_python_objects(finished):
    cohort = harmonized = load_cohort(finished.study)
    for modality, folder in (("sc", "dwi"), ("fc", "func")):
        harmonizer = make_harmonizer(modality, covariates=["age", "sex"], target="diagnosis")
        harmonized = harmonizer.fit(cohort).transform(harmonized)
        assert_allclose(
            matrices(finished.out, "harmonized", folder), getattr(harmonized, modality), atol=1e-9
        )
    expected = make_classifier().fit(harmonized).predict_proba(harmonized)
    assert_allclose(load_model(finished.out / "group/model").predict_proba(cohort), expected, atol=1e-6)


def harmonized_sidecars(out, folder="*"):
    return [json.loads(path.read_text()) for path in sorted(out.glob(f"sub-*/*/{folder}/*harmonized*.json"))]


def test_sidecars_say_what_the_fit_read_and_which_edges_changed(finished):
    assert json.loads((finished.out / "group/run.json").read_text())["protect"] is False
    for sidecar in harmonized_sidecars(finished.out):
        assert sidecar["FitColumns"] == ["site", "age", "sex"]
        assert set(sidecar["UnfitForPredicting"]) <= {"age", "sex"}
    before, after = (matrices(finished.out, stage, "dwi") > 0 for stage in ("assembled", "harmonized"))
    n_filled, n_removed = (after & ~before).sum((1, 2)) // 2, (before & ~after).sum((1, 2)) // 2
    assert (n_filled + n_removed).any()
    for sidecar, *counts in zip(harmonized_sidecars(finished.out, "dwi"), n_filled, n_removed, strict=True):
        assert {str(count) for count in counts if count} <= set(
            re.findall(r"\d+", " ".join(sidecar["Notes"]))
        )


def test_protected_files_are_marked_and_a_copied_person_counts_once(study, run, tmp_path):
    edge_list(study, "sub-002").write_bytes(edge_list(study, "sub-001").read_bytes())
    out = tmp_path / "protected"
    status, stderr = run(
        study, out, "group", "--protect", "--fc-measure", "none", "--classifier", "tangent-sc"
    )

    assert (status, "sub-002 as sub-001" in stderr) == (0, True)
    assert json.loads((out / "group/run.json").read_text())["protect"] is True
    assert {"diagnosis" in sidecar["UnfitForPredicting"] for sidecar in harmonized_sidecars(out)} == {True}
    assert list(table(out / "group/scans.tsv").same_person_as.dropna()) == ["sub-001"]
    assert "of 29 people" in (out / "logs/CITATION.md").read_text()
    assert "one person has two labels" in (out / "sub-002.html").read_text()


def test_the_users_own_links_and_covariates_count_without_a_harmonizer(study, run, tmp_path):
    people = table(study / "participants.tsv")
    people["same_person_as"] = people["participant_id"].where(people.index == 0).ffill(limit=1)
    people["income"] = (people["diagnosis"] == "patient") + np.linspace(0, 0.1, len(people))
    people.to_csv(study / "participants.tsv", sep="\t", index=False, na_rep="n/a")
    options = ["--sc-measure", "none", "--fc-harmonizer", "none", "--covariates", "income"]
    assert run(study, tmp_path / "out", "group", *options)[0] == 0
    scans = table(tmp_path / "out/group/scans.tsv")
    assert list(scans["same_person_as"].dropna()) == ["sub-001", "sub-001"]
    metrics = table(tmp_path / "out/group/diagnosis_metrics.tsv").set_index(["model", "metric"])
    assert metrics.loc[("covariates", "auc"), "value"] > 0.9


def test_a_model_names_no_participant(finished):
    assert not any(b"sub-0" in path.read_bytes() for path in (finished.out / "group/model").iterdir())


def test_a_model_reproduces_the_group_run_for_everyone_and_for_one_person(finished, run, tmp_path):
    model = finished.out / "group/model"
    assert run(finished.study, tmp_path / "all", "participant", "--model", model)[0] == 0
    assert (
        run(finished.study, tmp_path / "one", "participant", "--model", model, "--participant-label", "030")[
            0
        ]
        == 0
    )

    expected = matrices(finished.out, "harmonized")
    assert_allclose(matrices(tmp_path / "all", "harmonized"), expected, atol=1e-9)
    assert_allclose(matrices(tmp_path / "one", "harmonized"), expected[-2:], atol=1e-9)
    alone, among = (table(tmp_path / name / "sub-030/sub-030_predictions.tsv") for name in ("one", "all"))
    pd.testing.assert_frame_equal(alone, among, atol=1e-6)
    assert list(alone.source) == ["model"]
    assert not (tmp_path / "all/group").exists()


def test_a_model_never_replaces_out_of_fold_predictions(finished, out, run):
    before = table(out / "sub-001/sub-001_predictions.tsv")
    for _ in range(2):
        assert run(finished.study, out, "participant", "--model", out, "--participant-label", "001")[0] == 0

    after = table(out / "sub-001/sub-001_predictions.tsv")
    assert list(after.source) == ["out_of_fold", "model"]
    pd.testing.assert_frame_equal(after[:1], before)


def test_a_new_site_is_refused_until_added_and_then_changes_no_other(finished, study, run, tmp_path):
    people = table(study / "participants.tsv")
    people.loc[25:, "site"] = "New"
    people.to_csv(study / "participants.tsv", sep="\t", index=False)

    status, stderr = run(study, tmp_path / "new", "participant", "--model", finished.out)
    assert status == 2
    assert "--add-sites" in stderr
    assert run(study, tmp_path / "new", "group", "--model", finished.out, "--add-sites")[0] == 0
    assert "New" in load_model(tmp_path / "new").sites
    added, original = matrices(tmp_path / "new", "harmonized"), matrices(finished.out, "harmonized")
    assert_allclose(added[:50], original[:50], atol=1e-9)
    assert added.shape == original.shape


def test_participant_runs_write_only_their_own_files_and_group_then_gives_the_same(finished, run, tmp_path):
    assert run(finished.study, tmp_path, "participant", "--participant-label", "001", "sub-002")[0] == 0
    assert sorted(path.name for path in tmp_path.glob("[!.]*")) == [
        *["dataset_description.json", "sub-001", "sub-001.html", "sub-002", "sub-002.html"]
    ]
    written = {path: path.stat().st_mtime_ns for path in tmp_path.glob("sub-*/**/*.tsv")}

    assert run(finished.study, tmp_path, "group", "--nprocs", "2")[0] == 0
    assert numbers(tmp_path) == numbers(finished.out)
    assert written == {path: path.stat().st_mtime_ns for path in written}


def test_tasks_are_told_apart_and_share_their_session_sc(run, tmp_path):
    write_study(simulate_study({"A": 12}, n_regions=12, tasks=("rest", "motor")).cohort, tmp_path / "study")
    assert run(tmp_path / "study", tmp_path / "out", "group", "--target", "task")[0] == 0

    assert sorted(table(tmp_path / "out/sub-001/sub-001_predictions.tsv").task) == ["motor", "rest"]
    assert len(matrices(tmp_path / "out", "assembled", "dwi")) == 12
    assert len(matrices(tmp_path / "out", "harmonized")) == 0


def test_the_published_mixer_stacks_the_layers_asked_for(run, tmp_path):
    write_study(simulate_study({"A": 12}, n_regions=8, density=0.7).cohort, tmp_path / "study")
    options = ["--classifier", "mixer-paper", "--layers", "2", "--cv", "2"]
    assert run(tmp_path / "study", tmp_path / "out", "group", *options)[0] == 0

    assert any("scattering.1." in name for name in load_model(tmp_path / "out").classifier.weights_)


def test_reports_are_rebuilt_from_the_outputs_alone(finished, out, run, tmp_path):
    for name in ("group.html", "sub-001.html"):
        (out / name).unlink()
    assert run(tmp_path / "no study", out, "group", "--reports-only")[0] == 0
    for name in ("group.html", "sub-001.html"):
        assert (out / name).read_text() == (finished.out / name).read_text()


def test_a_dry_run_prints_its_choices_and_writes_nothing(finished, run, tmp_path):
    status, stderr = run(finished.study, tmp_path / "out", "group", "--dry-run")
    assert status == 0
    assert all(word in stderr for word in ("Zürich", "age, sex", "mixer"))
    assert not (tmp_path / "out").exists()


def test_help_imports_no_scientific_library():
    code = "import sys, bids_connharm.cli.main as m; m.build_parser().format_help(); print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert not {"numpy", "pandas", "torch", "nipype", "bids"} & set(modules.split())


def test_the_default_methods_do_not_import_torch(finished, tmp_path):
    code = "import sys, bids_connharm.cli.main as m; print(m.main(sys.argv[1:]), 'torch' in sys.modules)"
    arguments = [finished.study, tmp_path, "participant", "--nprocs", "1", "--cv", "2", "--test", "none"]
    result = subprocess.run(
        [sys.executable, "-c", code, *arguments], capture_output=True, text=True, check=True
    )
    assert result.stdout.split() == ["0", "False"]


@pytest.mark.parametrize(
    ("scale", "n_regions", "first", "upper"),
    [(1, 83, 441, 60432), (2, 129, 371, 72566), (5, 1017, 22, 127167)],
)
def test_real_connectome_mapper_files_give_their_known_counts(
    reference_dir, run, tmp_path, scale, n_regions, first, upper
):
    options = ["--participant-label", "01", "--atlas", f"L2018scale{scale}"]
    assert run(reference_dir / "samples/cmp3/cmp-v3.0.3", tmp_path, "participant", *options)[0] == 0

    (matrix,) = matrices(tmp_path, "assembled")
    assert (len(matrix), matrix[0, 1], np.triu(matrix).sum()) == (n_regions, first, upper)
    assert json.loads((tmp_path / "dataset_description.json").read_text())["DatasetType"] == "derivative"
