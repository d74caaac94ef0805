"""Run a plan as the command does: with a lock, a work folder, progress, and a report of any failure."""

import contextlib
import logging
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from pathlib import Path

import xxhash
from filelock import FileLock, Timeout
from nipype import Node, Workflow
from nipype.pipeline.plugins.base import GraphPluginBase

from bids_connharm.config import Settings
from bids_connharm.core.errors import InputError
from bids_connharm.io.derivatives.folder import OutputFolder
from bids_connharm.io.derivatives.group import GroupTables, read_run
from bids_connharm.io.derivatives.subject import ParticipantFiles, participants_in
from bids_connharm.io.derivatives.switch import SWITCHING, complete_switch
from bids_connharm.io.layout.entities import bare_label
from bids_connharm.reports.context import StudyContext
from bids_connharm.workflows.engine.background import repeating
from bids_connharm.workflows.engine.events import PROGRESS_SECONDS, Event, EventReader
from bids_connharm.workflows.engine.plugins import make_plugin, stop_nodes
from bids_connharm.workflows.group import init_group_wf
from bids_connharm.workflows.interfaces.base import Step, StepInputSpec, TrainingInputSpec
from bids_connharm.workflows.memory import MemoryNeeds
from bids_connharm.workflows.participant import init_participant_wf
from bids_connharm.workflows.plan.base import Plan
from bids_connharm.workflows.steps.group_outputs import describe_run, write_group_report
from bids_connharm.workflows.steps.subject_outputs import write_subject_report
from bids_connharm.workflows.steps.version import code_version

logger = logging.getLogger(__name__)

NIPYPE_OPTIONS = {
    "crashfile_format": "txt",
    "create_report": False,
    "hash_method": "timestamp",  # For the nodes that only list files. Ours always hash by content.
    "poll_sleep_duration": 0.05,
    "remove_unnecessary_outputs": False,
    "stop_on_first_crash": True,
}
SUBMITTED = Event(
    "",
    "The jobs were handed to the scheduler, and whether they succeed is not known here. "
    "The last one writes group/run.json, with the status finished.",
    logging.ERROR,
    fault="stopped",
)


def run_plan(plan: Plan, show: Callable[[Event], None]) -> bool:
    """Run the plan's workflow, passing ``show`` what happens. Return whether it finished."""
    settings = plan.settings
    errors: list[Event] = []

    def receive(event: Event) -> None:
        if event.ends_run:
            if any(event.message == earlier.message for earlier in errors):  # Several nodes met one error.
                return
            errors.append(event)
        show(event)

    is_serial = not settings.is_group and len(plan.sources_by_participant()) == 1
    plugin = make_plugin(settings, 1 if is_serial else MemoryNeeds.of(plan).count_workers(settings))
    work_folder = _work_folder(plan)
    event_folder = work_folder / "events"
    with _locked(plan.output):
        shutil.rmtree(work_folder if settings.clean_workdir else event_folder, ignore_errors=True)
        event_folder.mkdir(parents=True)
        try:
            workflow = init_group_wf(plan) if settings.is_group else init_participant_wf(plan)
            _configure(workflow, work_folder, event_folder)
            if settings.write_graph:
                _write_graph(workflow, work_folder)
            with _following(EventReader(event_folder), receive):
                graph = workflow.run(plugin)
            if isinstance(plugin, GraphPluginBase):  # It returns once the jobs are submitted, or refused.
                receive(SUBMITTED)
            else:
                _remove_bulky_results(graph.nodes)
        except (Exception, KeyboardInterrupt) as error:
            stop_nodes(plugin)
            if not errors:  # Or else a node has explained it already.
                receive(Event.from_error(error))
            _report_error(plan, errors[0])
    return not errors


def complete_earlier_run(settings: Settings) -> None:
    """Finish replacing the results, if a run was stopped in the middle of that."""
    complete_switch(OutputFolder.of_run(settings.output_dir, settings.run_name))


def rebuild_reports(settings: Settings) -> None:
    """Write the reports again from the output folder's own files."""
    output = OutputFolder.of_run(settings.output_dir, settings.run_name)
    known = [person for person in participants_in(output) if ParticipantFiles(output, person).names()]
    named = {f"sub-{bare_label(label, 'sub')}" for label in settings.selection.participant_label}
    if not known or not named.issubset(known):
        missing = "results of them" if named else "results"
        raise InputError(f"{output.root} has no {missing} to report. Run first.")
    with _locked(output):
        run = read_run(output)
        context = StudyContext(GroupTables(output, run), run) if run else None
        for participant in named or known:
            files = ParticipantFiles(output, participant)
            if files.stems() or files.problems("failures"):
                write_subject_report(files, run or settings.provenance, context)
        if run and settings.is_group:
            write_group_report(output, run)


def _work_folder(plan: Plan) -> Path:
    """A folder named after the output folder's path and inode.

    nipype unpickles the results in its cache. A copy of someone else's output or work folder gets a new name
    here, so that their cache is never opened.
    """
    settings = plan.settings
    settings.output_dir.mkdir(parents=True, exist_ok=True)
    identity = xxhash.xxh32_hexdigest(f"{settings.output_dir} {settings.output_dir.stat().st_ino}".encode())
    return plan.work_root / f"{settings.run_name}-{identity}"


def _configure(workflow: Workflow, work_folder: Path, event_folder: Path) -> None:
    """Tell nipype, and each of our nodes, where in the work folder to write."""
    workflow.base_dir = str(work_folder)
    workflow.config["execution"] = NIPYPE_OPTIONS | {"crashdump_dir": str(work_folder)}
    for name in workflow.list_node_names():
        inputs = workflow.get_node(name).inputs
        if isinstance(inputs, StepInputSpec):
            inputs.event_file = event_folder / name
        if isinstance(inputs, TrainingInputSpec):
            inputs.checkpoint_dir = work_folder / "checkpoints" / code_version()


def _remove_bulky_results(nodes: Iterable[Node]) -> None:
    """A rerun makes them again. Their content is then the same, so the nodes that read them stay cached."""
    for node in nodes:
        if isinstance(node.interface, Step) and not node.interface.stays_cached:
            shutil.rmtree(node.output_dir(), ignore_errors=True)


def _write_graph(workflow: Workflow, folder: Path) -> None:
    can_draw = shutil.which("dot") is not None
    path = workflow.write_graph(
        str(folder / "graph.dot"), graph2use="colored", format="svg" if can_draw else "dot"
    )
    logger.info("The workflow's graph is in %s", path)
    if not can_draw:
        logger.info("To have it drawn, install Graphviz.")


@contextlib.contextmanager
def _locked(output: OutputFolder) -> Iterator[None]:
    """Keep out another run on the same participants, and clear what a killed one was writing."""
    try:
        lock = FileLock(output.scratch.with_suffix(".lock"), timeout=0).acquire()
    except Timeout:
        raise InputError(f"Another run is writing the same results to {output.root}. Wait for it.") from None
    with lock:
        output.clear_scratch()
        yield


def _following(reader: EventReader, receive: Callable[[Event], None]) -> AbstractContextManager[None]:
    """Pass new events to ``receive`` in a thread, and read once more at the end."""

    def pass_on() -> None:
        for event in reader.new_events():
            receive(event)

    return repeating(pass_on, PROGRESS_SECONDS)


def _report_error(plan: Plan, error: Event) -> None:
    """Leave a report that says why there are no results, unless those of an earlier run are still there."""
    if plan.settings.is_group and read_run(plan.output).get("status") not in ("finished", SWITCHING):
        with contextlib.suppress(OSError):  # The disk may be full.
            write_group_report(plan.output, describe_run(plan, str(error.fault), error.message))
