"""The command's arguments. Nothing here is slow to import."""

import argparse
import re
from dataclasses import fields
from pathlib import Path
from typing import Any

from bids_connharm import __version__
from bids_connharm.assembly.strategies import STRATEGIES
from bids_connharm.config import OFF, Selection, Settings, flag_of
from bids_connharm.core.errors import InputError
from bids_connharm.core.options import DEVICES, EXPORT_FORMATS
from bids_connharm.diagnosis import CLASSIFIERS
from bids_connharm.harmonization import DEFAULTS, HARMONIZERS
from bids_connharm.io.readers import READERS

LEVELS = ("participant", "group")
MAX_SEED = 2**31 - 1  # The largest that every library takes.
GB_PER_UNIT = {"": 1 / 1024, "M": 1 / 1024, "G": 1, "T": 1024}
DESCRIPTION = (
    "Assemble structural (SC) and functional (FC) connectomes, remove site effects, show that this worked, "
    "find the connections that differ, and predict a diagnosis. For a first look, run: bids-connharm demo "
    "DIR. To download the default atlas, which a study of images alone needs, run: bids-connharm fetch"
)
EPILOG = (
    "Exit status: 0 all done; 1 finished, but some scans failed; 2 refused before fitting; "
    "3 stopped unfinished. For research use only."
)


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="bids-connharm",
        usage="%(prog)s BIDS_DIR OUTPUT_DIR {participant,group} [options]\n"
        "       %(prog)s demo DIR [options]\n"
        "       %(prog)s fetch",
        description=DESCRIPTION,
        epilog=EPILOG,
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("bids_dir", type=_path, metavar="BIDS_DIR", help="the study, with derivatives in it or under it")
    add("output_dir", type=_path, metavar="OUTPUT_DIR", help="where the results go")
    add(
        "analysis_level",
        choices=LEVELS,
        help="group does the whole job; so does participant, unless --participant-label or --model is given",
    )
    add("--version", action="version", version=f"%(prog)s {__version__}")
    for title, add_options in {
        "what to read": _add_reading,
        "assembly from BOLD series, diffusion images and tractograms": _add_assembly,
        "the study table": _add_table,
        "harmonization": _add_harmonization,
        "tests on the edges, and export": _add_tests,
        "diagnosis": _add_diagnosis,
        "saved models": _add_models,
        "running": _add_running,
    }.items():
        add_options(parser.add_argument_group(title).add_argument)
    return parser


def to_settings(arguments: argparse.Namespace, command: str) -> Settings:
    given = {name: value for name, value in vars(arguments).items() if value is not None}
    for name in given.keys() & {"fit_on", "target_protocol"}:
        values = dict(given[name])
        if len(values) < len(given[name]):
            raise InputError(f"{flag_of(name)} names a column twice. Give each one value.")
        given[name] = values
    if given.get("target", "").casefold() == "task":
        given["keep_runs"] = True  # Each run is then an example of its task.

    def values_for(kind: type) -> dict[str, Any]:
        return {field.name: given[field.name] for field in fields(kind) if field.name in given}

    return Settings(**values_for(Settings), selection=Selection(**values_for(Selection)), command=command)


# fmt: off
def _add_reading(add: Any) -> None:
    add("--participant-label", "--participant_label", "--subject-label", nargs="+", metavar="LABEL",
        help="only these people; sub- is optional")
    add("--session-label", "--session-id", "--session_id", nargs="+", metavar="LABEL",
        help="only these sessions; ses- is optional")
    add("-t", "--task-id", "--task_id", nargs="+", metavar="TASK", help="only these tasks")
    add("--bids-filter-file", type=_path, metavar="FILE",
        help='JSON of entity filters under "sc" and "fc"; null means absent and "*" any')
    add("-d", "--derivatives", nargs="+", metavar="[NAME=]PATH",
        help="folders to read (default: BIDS_DIR and its derivatives); several datasets are pooled")
    add("--reader", nargs="+", choices=READERS, metavar="NAME",
        help="use only these of %(choices)s (default: ready matrices, or else images and tractograms)")
    add("--matrix-table", type=_path, metavar="FILE",
        help="a list of plain matrices, for a study that is not in BIDS (default: BIDS_DIR/matrices.tsv)")
    add("--atlas", "--atlases", nargs="+", metavar="NAME",
        help="the atlas to use, such as 4S156Parcels, or each tool's name for it "
        "(default: of those with both SC and FC, the nearest to 150 regions)")
    add("--workflow", nargs="+", metavar="NAME", help="the upstream workflow to use where there are several")
    add("--atlas-table", type=_path, metavar="FILE",
        help="region names (columns index and name) for matrices that have none")
    add("--sc-measure", metavar="NAME",
        help="the SC weight (default: count, or siftcount if it is tracked here); none leaves SC out")
    add("--fc-measure", metavar="NAME",
        help="the FC weight (default: pearson); fisherz if the files hold Fisher z, timeseries if plain "
        "files hold time series; none leaves FC out")
    add("--keep-runs", action="store_true", help="keep the runs of a task apart instead of averaging them")


def _add_assembly(add: Any) -> None:
    add("--atlas-image", type=_unresolved_path, metavar="PATH",
        help="the label image (NIfTI or CIFTI) or BIDS atlas dataset for fMRIPrep's and QSIPrep's images "
        "(default: an atlas dataset in the study, or else Schaefer 200 from TemplateFlow's cache)")
    add("--atlas-space", metavar="SPACE",
        help="the template that the label image is in, if its name does not say, such as MNI152NLin6Asym")
    add("--denoise", choices=STRATEGIES, metavar="NAME",
        help=f"the confounds to remove: %(choices)s (default: {Selection.denoise})")
    add("--fd-threshold", type=float, metavar="MM",
        help="censor volumes whose displacement (FD) is larger (default: 0.5 with scrubbing, or else none)")
    add("--high-pass", type=float, metavar="HZ", help="the high-pass cut-off (default: remove only drift)")
    add("--low-pass", type=float, metavar="HZ", help="the low-pass cut-off (default: none)")
    add("--min-time", type=float, metavar="SECONDS",
        help=f"the least data that a run must have after censoring (default: {Selection.min_time:g})")
    add("--min-coverage", type=float, metavar="SHARE",
        help=f"the share of a region that must have signal, or else it is missing "
        f"(default: {Selection.min_coverage:g})")
    add("--parcellation", type=_unresolved_path, metavar="PATTERN",
        help="assemble SC from tractograms on these label images, with {subject} and {session} for the "
        "labels (default: those beside the tractograms)")
    add("--search-radius", type=float, metavar="MM",
        help="how far a streamline may end from its region; 0 for the voxel it ends in "
        f"(default: {Selection.search_radius:g})")
    add("--streamlines", type=_positive, metavar="N",
        help="how many to track in each of QSIPrep's scans (default: 500 a pair of regions, to 10 million)")


def _add_table(add: Any) -> None:
    add("--participants-file", type=_path, metavar="FILE",
        help="the study table (default: BIDS_DIR/participants.tsv); sessions tables are added to it")
    add("--site-column", nargs="+", metavar="COL",
        help="the columns that together name a scan's site (default: site, or else the sidecars' scanner)")
    add("--covariates", nargs="+", metavar="COL",
        help="the columns whose effects are kept, or none (default: age and sex, where they exist)")
    add("--participant-column", metavar="COL",
        help="the column of participant labels (default: participant_id, or one of its usual other names)")
    add("--motion-column", metavar="COL",
        help="the column of mean framewise displacement (default: mean_fd, or one of its usual other names)")
    add("--family-column", metavar="COL",
        help="the column that marks relatives, who are kept in one fold (default: family_id)")
    add("--exclude", nargs="+", metavar="SCAN",
        help="leave out these people (sub-X), sessions (sub-X_ses-Y), or those that a file lists")
    add("--exclude-flagged", action="store_true", help="leave out the scans that quality control flags")


def _add_harmonization(add: Any) -> None:
    for modality, default in DEFAULTS.items():
        add(f"--{modality}-harmonizer", choices=[*HARMONIZERS, OFF], metavar="NAME",
            help=f"the method for {modality.upper()}: %(choices)s (default: {default})")
    add("--reference-site", metavar="SITE", help="the site to move to (default: the pooled average)")
    add("--predict-reference", action="store_true",
        help="bayes-sc: predict what the reference site would have measured, which shrinks effects")
    add("--fit-on", nargs="+", type=_assignment, metavar="COL=VALUE",
        help="learn site effects from these scans alone, such as diagnosis=control; also with --add-sites")
    add("--protect", action="store_true",
        help="keep the target's effect out of the site estimates; the files are then unfit for predicting it")
    add("--compare", nargs="+", choices=HARMONIZERS, metavar="NAME",
        help="also score these harmonizers, on the same held-out people")
    add("--acquisition", nargs="+", metavar="COL", help="linear: the acquisition parameters to regress on")
    add("--target-protocol", nargs="+", type=_assignment, metavar="COL=VALUE",
        help="linear: the acquisition parameters to harmonize to, which no site need have used")
    add("--preset", choices=["default", "paper"], help="fae, cae, gae: quick settings, or the published ones")
    add("--epochs", type=_positive, metavar="N", help="fae, cae, gae: how many epochs to train for")


def _add_tests(add: Any) -> None:
    add("--test", nargs="+", metavar="TERM",
        help="columns or interactions to test on every edge, such as age or diagnosis:age; or none "
        "(default: the target)")
    add("--adjust", nargs="+", metavar="TERM",
        help="what the tests allow for beside site, or none (default: the covariates and motion)")
    add("--permutations", type=_positive, metavar="N",
        help=f"how many permutations correct the p values (default: {Settings.permutations})")
    add("--export", nargs="+", choices=EXPORT_FORMATS,
        help="write stacked matrices, and the findings, to group/export; folds harmonizes anew in each "
        "training fold, for your own classifier")


def _add_diagnosis(add: Any) -> None:
    add("--target", metavar="COL",
        help="the classes or score to predict; task for each run's task; or none (default: diagnosis)")
    add("--classifier", nargs="+", choices=CLASSIFIERS, metavar="NAME",
        help="the model to use, then any to compare it with: %(choices)s (default: mixer)")
    add("--cv", metavar="FOLDS",
        help=f"FOLDS, FOLDSxREPEATS, or site to leave each site out (default: {Settings.cv})")
    add("--layers", type=_positive, metavar="N", help="mixer-paper: scattering layers to stack (default: 1)")
    add("--pretrained", type=_path, metavar="DIR", help="start from the classifier of this saved model")


def _add_models(add: Any) -> None:
    add("--model", type=_path, metavar="DIR", help="apply this saved model instead of fitting one")
    add("--add-sites", action="store_true",
        help="with group and --model: learn and calibrate the sites that the model lacks, and save it")


def _add_running(add: Any) -> None:
    add("--dry-run", action="store_true", help="show what was found and would be done, and write nothing")
    add("--reports-only", action="store_true", help="only rebuild the reports of OUTPUT_DIR")
    add("--random-seed", type=_seed, metavar="N", help="seeds every random choice (default: 0)")
    add("--device", choices=DEVICES, help="where networks run (default: a GPU if one works)")
    add("--nprocs", "--nthreads", "--n-cpus", "--n_cpus", type=_positive, metavar="N",
        help="CPUs to use in all (default: those of the machine, container or job)")
    add("--omp-nthreads", "--omp_nthreads", type=_positive, metavar="N",
        help="threads for each step (default: 1)")
    add("--mem", "--mem-mb", "--mem_mb", dest="mem_gb", type=_gigabytes, metavar="SIZE",
        help="memory for the run, in MB or as 8G; one that needs more is refused (default: all there is)")
    add("-w", "--work-dir", "--work_dir", type=_path, metavar="DIR",
        help="where intermediate results are cached (default: OUTPUT_DIR/.connharm/work)")
    add("--clean-workdir", action="store_true", help="first discard this run's cached results")
    add("--use-plugin", "--nipype-plugin-file", type=_path, metavar="FILE",
        help="YAML that names a nipype plugin, such as SLURM, and its plugin_args")
    add("--write-graph", action="store_true",
        help="write the workflow's graph to the work folder, and draw it if Graphviz is installed")
    add("-v", "--verbose", action="count", default=0, help="also show nipype's log")
    add("--notrack", action="store_true", help="accepted and ignored: nothing is ever sent anywhere")
    add("--skip-bids-validation", "--skip_bids_validation", "--skip_bids_validator", action="store_true",
        help="accepted and ignored: only the files that are read are checked")
# fmt: on


def _path(text: str) -> Path:
    return Path(text).expanduser().resolve()


def _unresolved_path(text: str) -> Path:
    """A path whose name matters, so that a link is not followed."""
    return Path(text).expanduser().absolute()


def _seed(text: str) -> int:
    if not text.isdecimal() or int(text) > MAX_SEED:
        raise argparse.ArgumentTypeError(f"{text} is not a whole number from 0 to {MAX_SEED}")
    return int(text)


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"{text} is not a whole number above zero")
    return int(text)


def _assignment(text: str) -> tuple[str, str]:
    column, _, value = text.partition("=")
    if not (column and value):
        raise argparse.ArgumentTypeError(f"{text} is not of the form COL=VALUE")
    return column.strip(), value.strip()


def _gigabytes(text: str) -> float:
    found = re.fullmatch(r"(\d+(?:\.\d+)?) ?([MGT]?)I?B?", text.upper())
    if not found or not float(found[1]):
        raise argparse.ArgumentTypeError(f"{text} is not a size such as 8000 (MB) or 8G")
    return float(found[1]) * GB_PER_UNIT[found[2]]
