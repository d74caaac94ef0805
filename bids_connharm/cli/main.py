"""The entry point."""

import os
import shlex
import sys
from collections.abc import Sequence

from bids_connharm.cli.caches import provide_caches
from bids_connharm.cli.parser import LEVELS, build_parser
from bids_connharm.core.errors import InputError
from bids_connharm.core.imports import import_for_good

THREAD_VARIABLES = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command, and return its exit status."""
    argv = list(sys.argv[1:] if argv is None else argv)
    if argv == ["fetch"]:
        return _fetch()
    command = shlex.join(["bids-connharm", *argv])
    is_demo = _is_demo(argv)
    arguments = build_parser().parse_args(_demo_arguments(*argv[1:]) if is_demo else argv)
    if sys.platform == "win32":  # nipype needs modules that Windows lacks.
        print("bids-connharm does not run on Windows. Use its container, or WSL.", file=sys.stderr)
        return 2
    # Before numpy is imported, which reads them; workers and cluster jobs inherit them.
    os.environ |= dict.fromkeys(THREAD_VARIABLES, str(arguments.omp_nthreads or 1))
    provide_caches()
    return import_for_good("bids_connharm.cli.job").run_job(arguments, command, is_demo)


def _fetch() -> int:
    """Download the default atlas. Nothing else in the package uses the network."""
    from bids_connharm.io.atlases.templateflow import cache_folder, fetch_default_atlas

    try:
        fetch_default_atlas()
    except InputError as error:
        print(f"Error: {error}", file=sys.stderr)
        return 3
    print(f"The default atlas is in {cache_folder()}.", file=sys.stderr)
    return 0


def _is_demo(argv: list[str]) -> bool:
    """Whether the call is ``demo DIR``, and not an ordinary one on a study that is called demo."""
    has_level = len(argv) > 2 and argv[2] in LEVELS
    return len(argv) > 1 and argv[0] == "demo" and not has_level


def _demo_arguments(folder: str, *options: str) -> list[str]:
    if folder.startswith("-"):  # Such as --help, which the parser answers.
        return [folder]
    return [f"{folder}/study", f"{folder}/out", "participant", *options]
