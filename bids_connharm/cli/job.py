"""From parsed arguments to an exit status."""

import contextlib
import logging
import signal
from argparse import Namespace
from collections.abc import Iterator

from bids_connharm.cli.demo import write_demo_study
from bids_connharm.cli.display import Display
from bids_connharm.cli.parser import to_settings
from bids_connharm.core.edges import MODALITIES
from bids_connharm.core.errors import ScanError
from bids_connharm.core.messages import Log, Skipped
from bids_connharm.io.derivatives.group import GroupTables, read_run
from bids_connharm.io.layout.sources import Source
from bids_connharm.io.readers import ASSEMBLERS, read_connectome
from bids_connharm.reports.verdict import verdict
from bids_connharm.workflows.engine.events import Event
from bids_connharm.workflows.engine.run import complete_earlier_run, rebuild_reports, run_plan
from bids_connharm.workflows.memory import require_memory
from bids_connharm.workflows.plan.base import Plan, make_plan

EXIT_STATUS = {"scan": 1, "refused": 2, "stopped": 3}
N_MATRICES_TRIED = 3

logger = logging.getLogger("bids_connharm")


def run_job(arguments: Namespace, command: str, is_demo: bool) -> int:
    display = Display()
    with _logging_to(display, arguments.verbose), _interrupted_by_sigterm():
        try:
            _run(arguments, command, is_demo, display)
        except (Exception, KeyboardInterrupt) as error:
            display.show(Event.from_error(error))
    return max((EXIT_STATUS[fault] for fault in display.faults), default=0)


def _run(arguments: Namespace, command: str, is_demo: bool, display: Display) -> None:
    settings = to_settings(arguments, command)
    if not arguments.dry_run:
        complete_earlier_run(settings)
    if arguments.reports_only:
        rebuild_reports(settings)
        logger.info("The reports in %s were rebuilt.", settings.output_dir)
        return
    if is_demo:
        write_demo_study(settings.bids_dir)
    plan = make_plan(settings)
    if arguments.dry_run:
        _describe_dry_run(plan)
        return
    require_memory(plan)
    with display.bars:
        finished = run_plan(plan, display.show)
    if finished:
        _describe_outcome(plan, display.faults["scan"])


@contextlib.contextmanager
def _logging_to(display: Display, verbose: bool) -> Iterator[None]:
    """Show the package's log, and nipype's only if asked. nipype's own handler prints every node."""
    nipype_logger = logging.getLogger("nipype")
    before = logger.handlers, nipype_logger.handlers
    logger.handlers, nipype_logger.handlers = [display], [display if verbose else logging.NullHandler()]
    logger.setLevel(logging.INFO)
    try:
        yield
    finally:
        logger.handlers, nipype_logger.handlers = before


@contextlib.contextmanager
def _interrupted_by_sigterm() -> Iterator[None]:
    """Treat the signal with which schedulers and Docker stop a job like Ctrl-C."""
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)


def _describe_dry_run(plan: Plan) -> None:
    people = plan.scans.groupby("site").agg(people=("participant_id", "nunique"))
    matrices = plan.scans.groupby(["site", "modality"]).size().unstack(fill_value=0).rename(columns=str.upper)
    logger.info("\n%s\n", people.join(matrices).reset_index().to_string(index=False))
    for finding in plan.analysis.check(plan.scans):
        finding.log()
    if plan.settings.selection.atlas_table:
        _try_atlas_table(plan.sources)
    logger.info("The largest step needs about %.1f GB of memory.", require_memory(plan))
    logger.info("This was a dry run: nothing was written to %s.", plan.output.root)


def _try_atlas_table(sources: list[Source]) -> None:
    """Report it if none of the first matrices of a modality can be read with the atlas table."""
    for modality in MODALITIES:
        ready = [
            source for source in sources if source.modality == modality and source.reader not in ASSEMBLERS
        ]
        failures = []
        for source in ready[:N_MATRICES_TRIED]:
            try:
                read_connectome(source)
            except ScanError as error:
                failures.append(Skipped(source.id, str(error), failed=True))
            else:
                break
        else:
            Log().add(Log(skipped=failures))


def _describe_outcome(plan: Plan, n_failed: int) -> None:
    if plan.settings.is_group:
        run = read_run(plan.output)
        logger.info("")
        for statement in verdict(GroupTables(plan.output, run), run):
            logger.info("%s: %s", statement.topic, statement.headline)
    report = plan.output.root / ("group.html" if plan.settings.is_group else "sub-*.html")
    if n_failed:
        scans = "1 scan" if n_failed == 1 else f"{n_failed} scans"
        logger.info("Finished, but %s failed, as named above. Open %s", scans, report)
    else:
        logger.info("Finished. Open %s", report)
