"""Decide from the held-out scores whether harmonization helped, and say so in plain words.

``before`` and ``after`` are the scores of the unharmonized and of the harmonized scans, indexed by score.
"""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from bids_connharm.core.errors import listing
from bids_connharm.evaluation.harmonization.ranking import Ranking
from bids_connharm.evaluation.harmonization.scores import (
    UNHARMONIZED,
    VARIANCE_LEFT,
    VIEW_SITE_SHARES,
    VIEWS,
    method_label,
)

SITE_EFFECT_ALPHA = 0.05
MAX_SITE_VARIANCE_LEFT = 0.5  # With a larger share left, harmonization helped only in part.
NEGLIGIBLE_SITE_SHARE = 0.01  # A smaller share of a view's variance is not reported as a site effect.
# The fidelity (a correlation) or spread (a ratio of SDs) at which half of the variance has been lost.
MIN_SD_RATIO = 0.5**0.5
ROUNDING_ERROR = 1e-3  # A smaller change in the share of site variance left is no change.
BIOLOGICAL_SCORES = ["age_prediction", "sex_prediction", "retest_identification"]


def verdict_table(
    scores: pd.DataFrame, distances: pd.DataFrame, method: str, site_p: float, ranking: Ranking
) -> pd.DataFrame:
    """One row that says whether ``method`` removed the site effect, and whether it harmed the data."""
    by_method = _by_method(scores)
    if method in by_method and not np.isnan(site_p):
        outcome, sentences = _assess(by_method[UNHARMONIZED], by_method[method], site_p)
        sentences += _furthest_sites(distances, method)
        sentences += _least_site_variance(list(by_method), harmful_methods(scores), ranking)
    else:
        outcome = "unknown"
        sentences = [f"{method} could not be scored on held-out people, so its effect is unknown."]
    row = {
        "method": method,
        "outcome": outcome,
        "text": " ".join(sentences),
        "site_effect": bool(site_p < SITE_EFFECT_ALPHA),
        "site_p": site_p,
    }
    return pd.DataFrame([row])


def harmful_methods(scores: pd.DataFrame) -> list[str]:
    """The harmonizers that damaged individual differences or the matrices."""
    by_method = _by_method(scores)
    before = by_method.pop(UNHARMONIZED, pd.DataFrame())
    return [method for method, after in by_method.items() if any(_harms(before, after))]


def _by_method(scores: pd.DataFrame) -> dict[str, pd.DataFrame]:
    return {name: rows.set_index("score") for name, rows in scores.groupby("method", sort=False)}


def _assess(before: pd.DataFrame, after: pd.DataFrame, site_p: float) -> tuple[str, list[str]]:
    """The outcome, and the sentences that give its reasons."""
    outcome, on_edges = _edge_outcome(before, after, site_p)
    sentences = [on_edges]
    if _removed_case_mix(before, after):
        share = _percent(after["value"]["site_share_with_case_mix"])
        sentences.append(
            f"With the target ignored, sites account for only {share}: they differ in case mix, and the "
            "method removed that difference too. So part of the target's effect was lost: compare groups "
            "with site in the model."
        )
        if outcome == "harmed":  # No method that is blind to the target can avoid this.
            outcome = "unknown"
    remaining = _views_with_site_effect(after)
    sentences += _remaining_site_effects(remaining, before, after)
    if remaining and outcome == "helped":
        outcome = "partly"
    if outcome == "not_needed" and set(remaining) & set(_views_with_site_effect(before)):
        outcome = "unknown"
    harms = list(_harms(before, after))
    if harms:
        return "harmed", [*sentences, f"Do not rely on the result: {'; '.join(harms)}."]
    return outcome, [*sentences, _what_was_kept(before, after)]


def _edge_outcome(before: pd.DataFrame, after: pd.DataFrame, site_p: float) -> tuple[str, str]:
    """The outcome according to the site variance of the edges alone, and a sentence on it."""
    old, new = (_percent(scores["value"].get("site_share", 0)) for scores in (before, after))
    shares = f"In held-out people, sites account for {old} of the edge variance before and {new} after"
    if "site_variance_left" not in after.index:
        return "not_needed", (
            f"No site effect was found in the edges to begin with (p = {site_p:.2f}), though a small study "
            f"can miss one. {shares} harmonization."
        )
    left, low, high = after.loc["site_variance_left", ["value", "low", "high"]]
    if np.fmax(left, high) > 1 - ROUNDING_ERROR:
        outcome, change = (
            ("harmed", "rose") if low > 1 + ROUNDING_ERROR else ("unknown", "did not clearly change")
        )
        interval = "" if np.isnan(low) else f" (95% interval {max(low, 0):.2f} to {high:.2f})"
        result = f"The variance between sites {change}: it is {max(left, 0):.2f} times what it was{interval}."
    else:
        outcome = "partly" if left > MAX_SITE_VARIANCE_LEFT else "helped"
        removed, least, most = (f"{min(1 - share, 1):.1%}" for share in (left, high, low))
        interval = "" if np.isnan(low) else f" (95% interval {least} to {most})"
        result = f"Harmonization removed {removed} of the variance between sites{interval}."
    return outcome, f"{shares} harmonization. {result}"


def _removed_case_mix(before: pd.DataFrame, after: pd.DataFrame) -> bool:
    """Whether the sites' means were made to agree, so that they differ mainly among people of one class."""
    if "site_share_with_case_mix" not in after.index:
        return False
    share = after["value"]["site_share_with_case_mix"]
    fell = share < MAX_SITE_VARIANCE_LEFT * before["value"]["site_share_with_case_mix"]
    return bool(fell and share < after["low"]["site_share"])


def _views_with_site_effect(scores: pd.DataFrame) -> list[str]:
    """The views in which sites clearly differ, by more than half as much as they did unharmonized."""
    return [
        view
        for view, share in VIEW_SITE_SHARES.items()
        if scores["low"].get(share, 0) > NEGLIGIBLE_SITE_SHARE
        and scores["value"].get(VARIANCE_LEFT[share], np.inf) > MAX_SITE_VARIANCE_LEFT
    ]


def _remaining_site_effects(views: list[str], before: pd.DataFrame, after: pd.DataFrame) -> Iterator[str]:
    """Sentences on the ``views`` that keep their site effect, and on those in which it clearly grew."""
    kept: list[str] = []
    grown: list[str] = []
    for view in views:
        share = VIEW_SITE_SHARES[view]
        old, new = (_percent(scores["value"].get(share, 0)) for scores in (before, after))
        grew = after["low"].get(VARIANCE_LEFT[share], 0) > 1 + ROUNDING_ERROR
        (grown if grew else kept).append(f"{VIEWS[view]} ({new} of variance, from {old})")
    if kept:
        yield f"Sites still differ in {listing(kept)}."
    if grown:
        yield f"Harmonization made sites differ more in {listing(grown)}."


def _furthest_sites(distances: pd.DataFrame, method: str) -> Iterator[str]:
    """The site that is furthest from the others, before and after. Of two, each is as far as the other."""
    clauses: list[str] = []
    for stage, name in (("before", UNHARMONIZED), ("after", method)):
        sites = distances[distances["method"] == name]
        if len(sites) > 2 and sites["value"].max() > 0:
            site = sites.loc[sites["value"].idxmax()]
            unit = "" if clauses else " standard deviations between people"
            doubt = "" if site["low"] > 0 else ", which may be chance"
            clauses.append(f"{site['site']} {stage} ({site['value']:.2f}{unit}{doubt})")
    if clauses:
        yield f"The site furthest from the others is {' and '.join(clauses)}."


def _harms(before: pd.DataFrame, after: pd.DataFrame) -> Iterator[str]:
    """A clause for each way in which harmonization damaged the data."""
    values = after["value"]
    # Sites may take on the reference's spread, which scores 1, or keep their own.
    narrowest, widest = sorted([1, before["value"].get("spread", 1)])
    if not narrowest * MIN_SD_RATIO <= values.get("spread", 1) <= widest / MIN_SD_RATIO:
        yield f"the spread between people is {values['spread']:.2f} times that of the unharmonized scans"
    if values.get("fidelity", 1) < MIN_SD_RATIO:
        yield f"individual differences correlate only {values['fidelity']:.2f} with the originals"
    for score in before.index.intersection(BIOLOGICAL_SCORES):
        old, new = before.loc[score], values.get(score, 0)
        if old["low"] > max(new, 0):
            yield f"{_in_words(score)} fell from {old['value']:.2f} to {new:.2f}"
    if values["valid"] < before["value"]["valid"]:
        yield f"only {values['valid']:.0%} of the matrices are valid"


def _what_was_kept(before: pd.DataFrame, after: pd.DataFrame) -> str:
    if "fidelity" not in after.index:
        return "The sites are too small to tell whether individual differences were kept."
    fidelity, spread = after["value"][["fidelity", "spread"]]
    # A score that was at chance to begin with cannot show a loss.
    informative = before.index[before["low"] > 0].intersection(BIOLOGICAL_SCORES)
    checked = " or ".join(map(_in_words, informative))
    no_loss = f", with no clear loss in {checked}" if checked else ""
    return (
        f"Individual differences correlate {fidelity:.2f} with the originals (spread {spread:.2f}){no_loss}."
    )


def _least_site_variance(methods: list[str], harmful: list[str], ranking: Ranking) -> Iterator[str]:
    """Which harmonizers did harm, and whether one of the rest clearly left the least site variance."""
    if not ranking.has("site_share"):
        return
    if harmful:
        yield f"Of the methods compared, {listing(harmful)} did harm."
    harmless = [method for method in methods if method not in harmful]
    if len(set(harmless) - {UNHARMONIZED}) < 2:
        return
    best = [method_label(method) for method in ranking.best("site_share", harmless)]
    if len(best) == 1:
        yield f"Of the methods that showed no harm, {best[0]} left the least site variance."
    else:
        yield f"On the site variance left, these cannot be told apart: {listing(best)}."


def _percent(share: float) -> str:
    """A share as a percentage. A negative estimate of a variance reads as 0%."""
    return f"{share:.1%}" if 0 < share < 0.1 else f"{max(share, 0):.0%}"


def _in_words(name: str) -> str:
    return name.replace("_", " ")
