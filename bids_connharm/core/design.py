"""Check whether a study's design lets site effects be separated from the effects that must be kept."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import pandas as pd

from bids_connharm.core.cohort import require_columns
from bids_connharm.core.covariates import MIN_PEOPLE_WITH_VALUE, CovariateCoder, is_continuous, matching
from bids_connharm.core.errors import InputError, listing
from bids_connharm.core.folds import person_ids
from bids_connharm.core.messages import SEVERITIES, Finding
from bids_connharm.core.values import as_categories, as_numbers
from bids_connharm.core.visits import changed_site, followed_at_one_site, visit_column

SMALL_SITE_N = 10
MIN_N_SINGLE_CLASS = 3  # With fewer people, a site can have a single class by chance.
# Shares of a column's variance that site explains, above which it is a warning, critical, and refused.
STRONG_CONFOUNDING, SEVERE_CONFOUNDING, TOTAL_CONFOUNDING = 0.25, 0.75, 1 - 1e-6


def check_design(
    scans: pd.DataFrame,
    *,
    covariates: Sequence[str] = (),
    target: str | None = None,
    reference_site: str | None = None,
    fit_on: Mapping[str, object] | None = None,
    min_people: int = 2,
    protect: bool = False,
    keeps_time: bool = False,
) -> list[Finding]:
    """List what limits harmonization in a study, most severe first; raise InputError if it is impossible.

    ``min_people`` is how many people the method needs to model a site. ``protect`` and ``keeps_time`` say
    whether its regression has the target, and the visit without being asked.
    """
    require_columns(scans, [*covariates, *([target] if target else []), *(fit_on or {})])
    sites = sorted(scans["site"].unique())
    if reference_site is not None and reference_site not in sites:
        raise InputError(f"There is no site {reference_site} to use as reference, only {listing(sites, 60)}.")
    if target in covariates:
        raise InputError(
            f"{target} is the target, so it cannot be a covariate: each scan's {target} would be written "
            "into its harmonized connectome, and predictions from it would be worthless. Leave it out of the "
            "covariates. To keep its effect out of the site estimates, use --protect or --fit-on."
        )
    if protect and not target:
        raise InputError("There is no target to protect. Name one with --target, or drop --protect.")
    if len(sites) == 1:
        return [Finding("info", f"All scans are from one site ({sites[0]}): there is nothing to harmonize.")]
    findings = list(_target(scans, target, protect or target in (fit_on or {}))) if target else []
    fitted = _fitting_scans(scans, fit_on)
    _require_people(fitted, reference_site, min_people)
    findings += [
        *_small_sites(fitted, reference_site),
        *_covariates(fitted, covariates),
        *_visits(scans, keeps_time or visit_column(scans) in covariates),
    ]
    return sorted(findings, key=lambda finding: SEVERITIES.index(finding.level))


def check_new_sites(scans: pd.DataFrame, fit_on: Mapping[str, object] | None) -> list[Finding]:
    """List what limits the harmonization of sites that are added to a fitted model."""
    return list(_small_sites(_fitting_scans(scans, fit_on), None))


def people_by_site(scans: pd.DataFrame) -> pd.Series:
    return person_ids(scans).groupby(scans["site"]).nunique()


def _fitting_scans(scans: pd.DataFrame, fit_on: Mapping[str, object] | None) -> pd.DataFrame:
    """The rows that ``fit_on`` selects, which must include some of every site."""
    fitted = scans[matching(scans, fit_on)]
    left_out = sorted(set(scans["site"]) - set(fitted["site"]))
    if fit_on and left_out:
        wanted = " and ".join(f"{column}={value}" for column, value in fit_on.items())
        raise InputError(
            f"Site {listing(left_out)} has no scan with {wanted} to fit on. Correct the value, leave that "
            "site out, or fit on everyone by dropping --fit-on.",
            table="\n\n".join(_table_by_site(scans, column) for column in fit_on),
        )
    return fitted


def _require_people(scans: pd.DataFrame, reference_site: str | None, min_people: int) -> None:
    people = people_by_site(scans)
    if people.max() < min_people:
        raise InputError(
            f"No site ({listing(people.index)}) has the {min_people} people that this harmonizer needs to "
            "tell site effects from differences between people. Check --site-column, or turn harmonization "
            "off."
        )
    if reference_site is not None and people[reference_site] < min_people:
        raise InputError(
            f"The reference site {reference_site} has fewer than {min_people} people to fit on, and everyone "
            f"would be made to resemble them. Choose a larger site, such as {people.idxmax()}."
        )


def _small_sites(scans: pd.DataFrame, reference_site: str | None) -> Iterator[Finding]:
    people = people_by_site(scans)
    small = people[people < SMALL_SITE_N]
    if len(small):
        counts = listing((f"{site} ({count})" for site, count in small.items()), 30)
        yield Finding(
            "warning",
            f"Small sites, with fewer than {SMALL_SITE_N} people to fit on: {counts}.",
            "Their site effects are uncertain: some will remain, and some individual differences may be "
            "removed with them.",
        )
    if reference_site in small.index:
        yield Finding(
            "warning",
            f"The reference site {reference_site} is small.",
            "Its sampling error is passed on to every other site.",
        )


def _covariates(scans: pd.DataFrame, covariates: Sequence[str]) -> Iterator[Finding]:
    coder = CovariateCoder(covariates).fit(scans)
    if not coder.terms_:
        return
    for term in coder.terms_:
        share = _share_explained_by_site(term.code(term.cells(scans)), scans["site"])
        if share > TOTAL_CONFOUNDING:
            raise InputError(
                f"The covariate {term.name} is confounded with site: its effect cannot be estimated within "
                "sites. Leave it out of --covariates (its effect is then removed with the site's), or "
                "merge its categories.",
                table=_table_by_site(scans, term.name),
            )
        if share > STRONG_CONFOUNDING:
            yield Finding(
                "critical" if share > SEVERE_CONFOUNDING else "warning",
                f"Site explains {share:.0%} of the variance in {term.name}.",
                "Only an effect that shows within sites is kept between them. Keep site in any model of it.",
                _table_by_site(scans, term.name),
            )
    within = _centred_by_site(coder.transform(scans), scans["site"])
    degrees_of_freedom = len(scans) - scans["site"].nunique() - within.shape[1]
    if degrees_of_freedom < 1 or np.linalg.matrix_rank(within, rtol=1e-6) < within.shape[1]:
        raise InputError(
            f"The effects of site and of the covariates {listing(covariates)} cannot all be estimated from "
            f"{len(scans)} scans: some of them determine the others. Name fewer with --covariates."
        )


def _target(scans: pd.DataFrame, target: str, effect_is_kept: bool) -> Iterator[Finding]:
    continuous = is_continuous(scans[target])
    values = (as_numbers if continuous else as_categories)(scans[target]).reset_index(drop=True).dropna()
    sites = scans["site"].iloc[values.index]
    if values.nunique() < 2 or sites.nunique() < 2:
        return
    coded = values.to_frame() if continuous else pd.get_dummies(values, drop_first=True)
    share = _share_explained_by_site(coded.to_numpy(float), sites)
    if share > TOTAL_CONFOUNDING:
        raise InputError(
            f"{target} is confounded with site: some of its values never meet the others within a site, so "
            "removing site effects would remove their difference too. Ways forward: add people of another "
            f"{target} at those sites; leave those sites out; or pass --target none to harmonize anyway, and "
            f"draw no conclusion about {target}.",
            table=_table_by_site(scans, target),
        )
    single_class = _single_class_sites(scans, target)
    if share > STRONG_CONFOUNDING or single_class:
        single = f"Site {listing(single_class)} has a single {target}. " if single_class else ""
        advice = (
            f"Its effect is kept out of the site estimates, which also writes some of each person's "
            f"{target} into the harmonized matrices: do not predict it from them, and keep site in any model."
            if effect_is_kept
            else "Differences between groups within each site are kept, but those between sites are removed "
            "with the site effect. Keep site in any model of it; without site, its effect is understated."
        )
        yield Finding(
            "critical" if share > SEVERE_CONFOUNDING else "warning",
            f"Site explains {share:.0%} of the variance in {target}.",
            single + advice,
            _table_by_site(scans, target),
        )


def _single_class_sites(scans: pd.DataFrame, target: str) -> list[str]:
    """The sites where everyone has the same value of the target."""
    n_values = as_categories(scans[target]).groupby(scans["site"]).nunique()
    return list(n_values.index[(n_values == 1) & (people_by_site(scans) >= MIN_N_SINGLE_CLASS)])


def _visits(scans: pd.DataFrame, time_is_modelled: bool) -> Iterator[Finding]:
    """Find people who change site between visits, mostly in one direction, as after a scanner upgrade."""
    visit, has_moved = visit_column(scans), changed_site(scans)
    if visit is None or not has_moved.any():
        return
    movers = scans[has_moved].dropna(subset=visit)
    n_movers = movers["participant_id"].nunique()
    if n_movers < 2 or movers[visit].nunique() < 2:
        return
    coded_visits = pd.get_dummies(movers[visit], drop_first=True).to_numpy(float)
    if _share_explained_by_site(coded_visits, movers["site"]) < 0.5:
        return
    n_stayers = scans["participant_id"][followed_at_one_site(scans)].nunique()
    if n_stayers < MIN_PEOPLE_WITH_VALUE:
        detail = "Change over time cannot be told from the site effect, and harmonizing removes both."
    elif not time_is_modelled:
        detail = f"This method removes their change over time, unless {visit} is one of the covariates."
    else:
        yield Finding(
            "warning",
            f"{n_movers} people changed site between visits, mostly in the same order.",
            f"Their mean change over time is taken from the {n_stayers} people who were followed at one "
            "site, and is no further evidence of change. Keep site in any model of change.",
            _table_by_site(movers, visit),
        )
        return
    if visit != "visit":
        detail += " If their sessions were close in time, as for travelling subjects, this does no harm."
    certain = visit == "visit" or n_movers > scans["participant_id"].nunique() / 2
    yield Finding(
        "critical" if certain else "warning",
        f"Scanner is confounded with visit: {n_movers} people changed site between visits, mostly in the "
        "same order.",
        detail,
        _table_by_site(movers, visit),
    )


def _centred_by_site(coded: np.ndarray, sites: pd.Series) -> np.ndarray:
    site, names = pd.factorize(sites.array, use_na_sentinel=False)
    sums = np.zeros((len(names), coded.shape[1]))
    np.add.at(sums, site, coded)
    return coded - (sums / np.bincount(site)[:, None])[site]


def _share_explained_by_site(coded: np.ndarray, sites: pd.Series) -> float:
    """The largest share of variance that site explains in any linear combination of the columns."""
    known = ~np.isnan(coded).any(1)
    basis = np.linalg.qr(coded[known] - coded[known].mean(0))[0]
    return 1 - np.linalg.svd(_centred_by_site(basis, sites[known]), compute_uv=False).min() ** 2


def _table_by_site(scans: pd.DataFrame, name: str) -> str:
    """A plain-text table of a column by site: its mean and deviation, or how many people have each value."""
    if is_continuous(scans[name]):
        table = as_numbers(scans[name]).groupby(scans["site"]).agg(["mean", "std"]).round(2)
    else:
        values = as_categories(scans[name]).fillna("n/a").rename("value")
        table = person_ids(scans).groupby([scans["site"], values]).nunique().unstack(fill_value=0)
    return table.rename_axis(index=None, columns=f"site \\ {name}").to_string(na_rep="n/a")
