"""The methods text on the steps that all harmonizers share."""

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from bids_connharm.harmonization.levels import FAILED_SCAN_RATIO

if TYPE_CHECKING:
    from bids_connharm.harmonization.base import Harmonizer

FAILED_SCANS_NOTE = "Scans left out of the fit for an extreme total weight"


def shared_steps(fitted: "Harmonizer") -> Iterator[str]:
    """Yield a sentence for each of those steps that this fit took."""
    correction = "one factor on all weights" if fitted.modality == "sc" else "one shift of all Fisher z"
    if fitted.active_ and fitted.modality == "sc" and not fitted.models_presence:
        yield "Absent edges stayed absent."
    n_not_estimable = (fitted.occurs_ & ~fitted.estimable_.any(0)).sum()
    if n_not_estimable:
        where = "at one site alone" + (", or not at the reference" if fitted.reference_name else "")
        yield (
            f"Edges that occurred {where} ({n_not_estimable}) got only a correction of the site's overall "
            f"level, by {correction}."
        )
    if any(note.startswith(FAILED_SCANS_NOTE) for note in fitted.notes_):
        yield (
            f"Scans whose total weight was over {FAILED_SCAN_RATIO} times above or below their site's median "
            "were left out of the fit."
        )
    small_sites = [site for site in fitted.sites_ if site not in fitted.modelled_sites_]
    if small_sites:
        yield (
            f"At sites with fewer than {fitted.min_people} people to fit on ({', '.join(small_sites)}), only "
            f"the overall level was corrected, by {correction}."
        )
    if fitted.fit_on:
        yield f"The fit used only {scans_with(fitted.fit_on)}."


def scans_with(values: Mapping[str, Any] | None) -> str:
    return "the scans with " + " and ".join(f"{column} {value}" for column, value in (values or {}).items())
