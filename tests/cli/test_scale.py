"""What lets a large study fit in memory and on disk, tried on a small one."""

import re
import sys
from dataclasses import replace

import numpy as np
import psutil
import pytest

from bids_connharm import Atlas, InputError, load_cohort, load_model
from bids_connharm.config import Settings
from bids_connharm.core.connectome import Connectome
from bids_connharm.workflows import init_participant_wf, make_plan, mapping, memory
from bids_connharm.workflows.interfaces.harmonization import ApplyModel, FitHarmonizers
from bids_connharm.workflows.memory import MemoryNeeds
from bids_connharm.workflows.steps import models
from tests.cli.outputs import matrices, numbers


def test_mapping_and_blocks_change_no_number(finished, run, tmp_path, monkeypatch):
    monkeypatch.setattr(mapping, "LARGE_FILE_BYTES", 0)
    monkeypatch.setattr(mapping, "RELEASE_SECONDS", 0.001)
    monkeypatch.setattr(models, "BLOCK_CELLS", 7 * 66)

    assert run(finished.study, tmp_path / "out", "participant")[0] == 0
    assert numbers(tmp_path / "out") == numbers(finished.out)


def test_blocks_that_lack_a_modality_are_harmonized_like_the_whole(finished, tmp_path, monkeypatch):
    monkeypatch.setattr(models, "BLOCK_CELLS", 7 * 66)
    cohort, model = load_cohort(finished.study), load_model(finished.out)
    fc = cohort.edges["fc"].astype(np.float32)
    fc[:9] = np.nan
    cohort = cohort.with_edges("fc", fc)

    found, expected = models.harmonize_to_disk(model, cohort, tmp_path), model.transform(cohort)

    assert found.scans.equals(expected.scans)
    for modality in ("sc", "fc"):
        np.testing.assert_array_equal(found.edges[modality], expected.edges[modality], strict=True)


@pytest.mark.skipif(sys.platform != "linux", reason="Other systems may keep the pages.")
def test_the_pages_of_a_large_file_are_handed_back(tmp_path, monkeypatch):
    monkeypatch.setattr(mapping, "LARGE_FILE_BYTES", 2**20)
    np.ones(2**23).tofile(tmp_path / "ones")
    with (tmp_path / "ones").open("rb") as file:
        ones = np.frombuffer(mapping.map_file(file))
    assert ones.sum() == 2**23
    before = psutil.Process().memory_info().rss

    mapping.release_pages()

    assert before - psutil.Process().memory_info().rss > 0.9 * ones.nbytes
    assert ones.sum() == 2**23
    assert not ones.flags.writeable


def test_a_finished_run_keeps_no_copy_of_the_matrices_and_a_rerun_fits_nothing(
    finished, run, tmp_path, monkeypatch
):
    arguments = finished.study, tmp_path / "out", "participant", "--target", "none", "--export", "npz"
    assert run(*arguments)[0] == 0
    expected, work = numbers(tmp_path / "out"), tmp_path / "out/.connharm"
    names = {path.name for path in work.rglob("*")}
    assert "fit.archive" in names
    assert not names & {"connectomes.archive", "cohort.archive", "harmonized.archive", "connectomes.npz"}

    applied, apply = [], ApplyModel._run_step
    monkeypatch.setattr(ApplyModel, "_run_step", lambda *given: applied.append(1) or apply(*given))
    monkeypatch.setattr(FitHarmonizers, "_run_step", lambda *given: pytest.fail("It was fitted again."))
    assert run(*arguments)[0] == 0
    assert applied
    assert numbers(tmp_path / "out") == expected


def test_harmonized_fc_is_written_with_six_decimals_and_reads_back_exactly(finished):
    text = next(finished.out.glob("sub-001/*/func/*harmonized_relmat.tsv")).read_text()
    expected = load_model(finished.out).transform(load_cohort(finished.study))

    assert max(map(len, re.findall(r"\.(\d+)", text))) == 6
    np.testing.assert_array_equal(matrices(finished.out, "harmonized", "func"), expected.fc)


@pytest.mark.parametrize("options", [[], ["--dry-run"], ["--participant-label", "001"]])
def test_a_run_that_cannot_fit_is_refused_with_its_need(finished, run, tmp_path, options):
    status, stderr = run(finished.study, tmp_path / "out", "participant", "--mem", "300M", *options)

    assert status == 2
    assert re.search(r"About 0\.6 GB of memory .* --mem allows 0\.3 GB.* --mem 1G", " ".join(stderr.split()))
    assert not (tmp_path / "out").exists()


def test_without_the_option_the_limit_is_the_machines(finished, run, tmp_path, monkeypatch):
    monkeypatch.setattr(memory, "available_memory_gb", lambda: 0.5)

    status, stderr = run(finished.study, tmp_path / "out", "participant")

    assert status == 2
    assert "30 scans of 12 regions, but this machine or job has 0.5 GB" in " ".join(stderr.split())


def test_the_need_covers_the_edges_of_the_whole_study(finished, tmp_path, monkeypatch):
    plan = make_plan(Settings(finished.study, tmp_path / "out", "group"))
    n_scans, atlas = 10_000, Atlas("large", tuple(map(str, range(200))))
    monkeypatch.setattr(
        memory,
        "read_connectome",
        lambda source: Connectome(source.modality, atlas, "weight", np.zeros(atlas.n_edges)),
    )
    scans = plan.scans.iloc[[0] * n_scans].assign(average_id=range(n_scans))

    needs = MemoryNeeds.of(replace(plan, scans=scans))

    stored_gb = n_scans * atlas.n_edges * 2 * 8 / 2**30
    assert stored_gb + 0.6 < needs.step_gb < 2 * stored_gb
    assert needs.work == "10,000 scans of 200 regions"


def test_neither_a_stray_file_nor_a_step_that_is_not_run_counts(finished, tmp_path, monkeypatch):
    sizes = iter([2000, *[400] * 4] * 2)

    def read(source):
        atlas = Atlas("large", tuple(map(str, range(next(sizes)))))
        return Connectome(source.modality, atlas, "weight", np.zeros(atlas.n_edges))

    monkeypatch.setattr(memory, "read_connectome", read)
    off = {"sc_harmonizer": "none", "fc_harmonizer": "none", "target": "none"}

    needs = MemoryNeeds.of(make_plan(Settings(finished.study, tmp_path / "out", "group", **off)))

    assert needs.work == "30 scans of 400 regions"
    assert needs.step_gb == pytest.approx(0.6 + 30 * 79_800 * 2 * 8 / 2**30, abs=0.002)


def test_tractography_is_refused_unless_it_has_been_done(finished, out, monkeypatch):
    plans = [make_plan(Settings(finished.study, folder, "group", mem_gb=2)) for folder in (out, out / "new")]
    monkeypatch.setattr(memory, "TRACKING_READER", plans[0].sources[0].reader)
    monkeypatch.setattr(type(plans[0]), "tracking_gb", 5)

    assert memory.require_memory(plans[0]) < 1
    with pytest.raises(InputError, match=r"5\.6 GB of memory are needed for tractography"):
        memory.require_memory(plans[1])


@pytest.mark.parametrize(("mem_gb", "expected"), [(2.1, 1), (2.9, 1), (3.1, 2), (4.5, 2), (5.7, 4), (64, 8)])
def test_no_more_workers_start_than_fit_beside_the_large_steps(tmp_path, mem_gb, expected):
    settings = Settings(tmp_path, tmp_path, "group", nprocs=8, mem_gb=mem_gb)

    assert MemoryNeeds(2, "a study").count_workers(settings) == expected


@pytest.mark.parametrize(("device", "expected"), [("cuda", True), ("auto", False)])
def test_predictions_on_a_gpu_take_turns(finished, tmp_path, device, expected):
    plugin = tmp_path / "plugin.yml"  # With one, this machine needs no GPU.
    settings = Settings(
        finished.study, tmp_path / "out", "participant", model=finished.out, device=device, use_plugin=plugin
    )

    assert init_participant_wf(make_plan(settings)).get_node("apply_0").is_gpu_node() == expected
