"""The files that make the output folder a BIDS derivative dataset."""

from collections.abc import Mapping
from pathlib import Path

from filelock import FileLock

from bids_connharm import __version__
from bids_connharm.io.derivatives.encoding import json_bytes, read_output_json
from bids_connharm.io.derivatives.folder import OutputFolder

PIPELINE_NAME = "bids-connharm"
DESCRIPTION_FILE = "dataset_description.json"
DESCRIPTION = {
    "Name": "Connectomes assembled and harmonized by bids-connharm",
    "BIDSVersion": "1.11.0",  # The first that has the entity atlas-.
    "DatasetType": "derivative",
    "GeneratedBy": [{"Name": PIPELINE_NAME, "Version": __version__}],
}
# The files that the BIDS validator does not know.
BIDSIGNORE = (
    b"*.html\nlogs\ngroup\n*_relmat.*\n*_predictions.tsv\n*_flags.json\n*_failures.json\n*_overlays.json\n"
)


def write_dataset_files(output: OutputFolder) -> None:
    """Write the description and ``.bidsignore`` where they are missing. A user's own .bidsignore is kept."""
    add_dataset_links(output, {})
    if not output.has(".bidsignore"):
        output.write({".bidsignore": BIDSIGNORE})


def add_dataset_links(output: OutputFolder, links: Mapping[str, str]) -> None:
    """See that the description has these ``DatasetLinks``, beside those that other runs add at any time."""
    if output.has(DESCRIPTION_FILE) and links.items() <= _links_in(output).items():
        return
    with FileLock(output.scratch.with_name("description.lock")):
        description = read_output_json(output.root / DESCRIPTION_FILE) or DESCRIPTION
        _write_description(output, description, {**_links_in(output), **links})


def stage_description(output: OutputFolder, links: Mapping[str, str], keep_earlier: bool) -> None:
    """Stage a new description. ``keep_earlier`` keeps the links that other runs' matrices may use."""
    earlier = _links_in(output) | _links_in(output.staged) if keep_earlier else {}
    _write_description(output.staged, DESCRIPTION, {**earlier, **links})


def is_other_dataset(folder: Path) -> bool:
    """Whether the folder is a BIDS dataset that bids-connharm did not write."""
    description = folder / DESCRIPTION_FILE
    return description.is_file() and f'"{PIPELINE_NAME}"'.encode() not in description.read_bytes()


def _links_in(output: OutputFolder) -> dict[str, str]:
    links = read_output_json(output.root / DESCRIPTION_FILE).get("DatasetLinks")
    return links if isinstance(links, dict) else {}


def _write_description(
    output: OutputFolder, description: Mapping[str, object], links: Mapping[str, str]
) -> None:
    output.write({DESCRIPTION_FILE: json_bytes({**description, "DatasetLinks": dict(sorted(links.items()))})})
