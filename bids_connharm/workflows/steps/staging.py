"""Which assembled matrices a group run keeps, of those that are in the output folder or staged."""

from bids_connharm.io.derivatives.dataset import DESCRIPTION_FILE
from bids_connharm.io.derivatives.folder import OutputFolder
from bids_connharm.io.derivatives.relmat import relmat_names
from bids_connharm.io.derivatives.subject import ParticipantFiles, SessionTask, participants_in
from bids_connharm.workflows.plan.base import Plan
from bids_connharm.workflows.steps.assembly import Screening


def clear_staged_results(plan: Plan, screening: Screening) -> None:
    """Remove every staged file but the assembled matrices that this run keeps, and their dataset links."""
    staged = plan.output.staged
    staged.remove(staged.names() - kept_matrices(plan, staged, screening) - {DESCRIPTION_FILE})


def current_sources(plan: Plan, screening: Screening) -> set[str]:
    """The ids of the plan's sources that could be assembled."""
    return {source.id for source in plan.sources} - set(screening.unreadable)


def kept_matrices(plan: Plan, folder: OutputFolder, screening: Screening) -> set[str]:
    """The files of a folder's assembled matrices that are current, or that the run was told to pass over."""
    participants, current = plan.sources_by_participant(), current_sources(plan, screening)
    stems: list[str] = []
    for participant in participants_in(folder):
        files = ParticipantFiles(folder, participant)
        if participant in participants:
            stems += _kept_stems(plan, files, current)
        elif plan.settings.selection.participant_label:
            stems += files.source_stems()
    return relmat_names(stems, "assembled")


def staged_participant_files(plan: Plan, participant: str, current: set[str]) -> ParticipantFiles:
    """A participant's staged files, with the ``current`` matrices that stay in the output folder."""
    kept = _kept_stems(plan, ParticipantFiles(plan.output, participant), current)
    staged = ParticipantFiles(plan.output.staged, participant).source_stems()
    elsewhere = {stem: plan.output for stem in kept if stem not in staged}
    return ParticipantFiles(plan.output.staged, participant, elsewhere)


def _kept_stems(plan: Plan, files: ParticipantFiles, current: set[str]) -> list[str]:
    stems = [stem for stem in files.source_stems() if files.path(stem, "assembled").is_file()]
    return [stem for stem in stems if stem in current or not plan.selects(SessionTask.of(stem))]
