"""Every matrix names the files that it was made from, by BIDS URIs that the description resolves."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.parse import unquote, urlsplit

from bidsschematools.schema import load_schema

from bids_connharm.io.derivatives.dataset import add_dataset_links, write_dataset_files
from bids_connharm.io.derivatives.folder import OutputFolder
from bids_connharm.io.derivatives.uris import InputDatasets
from tests.cli.outputs import edge_list

SC_ONLY = ["--sc-harmonizer", "none", "--fc-measure", "none", "--target", "none"]


def description(out):
    return json.loads((out / "dataset_description.json").read_text())


def resolve(uri, links):
    scheme, name, path = uri.split(":")
    assert scheme == "bids"
    return Path(unquote(urlsplit(links[name]).path), unquote(path))


def sources(out, pattern="*"):
    """The files that each matrix names, by the name of its sidecar. All must exist."""
    links = description(out)["DatasetLinks"] | {"": out.as_uri()}
    sidecars = {
        path.name: json.loads(path.read_text()) for path in out.glob(f"sub-*/**/{pattern}_relmat.json")
    }
    files = {name: [resolve(uri, links) for uri in sidecar["Sources"]] for name, sidecar in sidecars.items()}
    assert files
    assert all(paths and all(map(Path.is_file, paths)) for paths in files.values())
    return files


def test_assembled_matrices_name_their_inputs_and_harmonized_ones_the_assembled(finished):
    files = sources(finished.out)
    assert len(files) == 4 * len(finished.cohort)
    for name, paths in files.items():
        if "harmonized" in name:
            assert [path.name for path in paths] == [
                name.replace("harmonized_relmat.json", "assembled_relmat.tsv")
            ]
        else:
            assert paths[0].is_relative_to(finished.study)
            assert paths[0].name.startswith(name.partition("_")[0])


def test_the_bids_version_has_the_atlas_entity(finished):
    versions = load_schema().meta.versions  # The newest comes first.
    assert description(finished.out)["BIDSVersion"] in versions[: versions.index("1.10.1")]


def test_an_average_names_the_runs_that_could_be_read(study, run, tmp_path):
    original = edge_list(study, "sub-001")
    for number, content in enumerate([original.read_bytes(), original.read_bytes(), b"damaged"], 1):
        original.with_name(original.name.replace("_atlas", f"_run-{number}_atlas")).write_bytes(content)
    original.unlink()
    assert run(study, tmp_path / "out", "group", *SC_ONLY)[0] == 1

    (runs,) = sources(tmp_path / "out", "sub-001_ses-1_atlas*").values()
    assert [path.name.split("_")[2] for path in runs] == ["run-1", "run-2"]


def test_an_average_with_the_name_of_one_of_its_runs_is_traced_to_them_all(study, run, tmp_path):
    original = edge_list(study, "sub-001")
    shutil.copy(original, original.with_name(original.name.replace("_atlas", "_acq-b_atlas")))
    assert run(study, tmp_path / "out", "group", "--fc-measure", "none", "--target", "none")[0] == 0

    (runs,) = sources(tmp_path / "out", "sub-001*harmonized").values()
    assert [path.name.split("_")[2] for path in runs] == ["acq-b", "atlas-Simulated"]


def test_studies_of_one_name_are_told_apart_in_one_output_folder(finished, run, tmp_path):
    studies = {label: shutil.copytree(finished.study, tmp_path / label / "study") for label in ("001", "002")}
    for label, study in studies.items():
        assert run(study, tmp_path / "out", "participant", "--participant-label", label)[0] == 0

    for name, paths in sources(tmp_path / "out").items():
        assert paths[0].is_relative_to(studies[name[4:7]])


def test_a_group_run_keeps_only_the_links_that_matrices_may_use(finished, study, run, tmp_path):
    out = tmp_path / "out"
    assert run(finished.study, out, "participant", "--participant-label", "030")[0] == 0
    assert run(study, out, "group", "--participant-label", "001", "002", "003", *SC_ONLY)[0] == 0
    assert all(paths[0].is_relative_to(finished.study) for paths in sources(out, "sub-030*").values())

    assert run(study, out, "group", *SC_ONLY)[0] == 0
    assert all(paths[0].is_relative_to(study) for paths in sources(out).values())
    assert all(link.startswith(study.as_uri()) for link in description(out)["DatasetLinks"].values())


def test_runs_at_once_lose_no_link_and_no_field_of_the_users(tmp_path):
    (tmp_path / "dataset_description.json").write_text('{"Authors": ["A. User"]}')

    def link(name):
        output = OutputFolder.of_run(tmp_path, name)
        write_dataset_files(output)
        add_dataset_links(output, {name: f"file:///{name}"})

    names = [f"study{number:02}" for number in range(40)]
    with ThreadPoolExecutor(20) as pool:
        list(pool.map(link, names))
    assert list(description(tmp_path)["DatasetLinks"]) == names
    assert description(tmp_path)["Authors"] == ["A. User"]


def test_files_outside_any_dataset_are_found_by_their_uris(tmp_path):
    study, other = tmp_path / "study", tmp_path / "Zürich: 100%"
    files = [study / "a #1.csv", study / "../atlas.tsv", other / "sub-1/dwi/a.csv", other / "sub-2/dwi/a.csv"]
    datasets = InputDatasets(study)
    links = datasets.links(files)
    assert [resolve(uri, links) for uri in datasets.uris(files)] == [file.resolve() for file in files]
    assert set(links.values()) == {folder.as_uri() for folder in (study, tmp_path, other)}
