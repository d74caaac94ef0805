"""What the default SC and FC methods share: the design of their regressions, and its description."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np
import pandas as pd

from bids_connharm.core.atlas import Atlas
from bids_connharm.core.covariates import CovariateCoder
from bids_connharm.core.errors import InputError, listing
from bids_connharm.core.folds import person_weights
from bids_connharm.core.messages import Finding
from bids_connharm.core.state import VALUE, DictOf, Maybe, Part, State
from bids_connharm.core.visits import followed_at_one_site, time_covariate, time_table, visit_column
from bids_connharm.harmonization.base import Harmonizer
from bids_connharm.harmonization.batch import Batch
from bids_connharm.harmonization.bayes.estimates import SAMPLING_SEED, Design, EdgeGetter, impute_site_means
from bids_connharm.harmonization.bayes.evidence import (
    FULL_EVIDENCE_Z,
    NO_EVIDENCE_Z,
    evidence_weights,
    evidence_z_scores,
)
from bids_connharm.harmonization.bayes.weighting import (
    OUTLIER_RATIO,
    OUTLIER_ROBUSTNESS,
    ScanWeighting,
    n_sites_visited,
    weigh_scans,
)
from bids_connharm.harmonization.regression import site_indicators

N_SAMPLED_EDGES = 1024  # enough to find outliers
N_TESTED_EDGES = 4096  # on which the evidence for a covariate is judged


@dataclass(repr=False, eq=False)
class BayesHarmonizer(Harmonizer):
    """Decides how much each scan counts in the fit, and which effects are kept in the sites' differences.

    A subclass fits a ``LocationScale`` with the result of ``_design``, and extends it in ``_add_site`` with
    that of ``_added_design``.

    Parameters
    ----------
    protect : bool, default=False
        Whether the ``target`` joins the regression, so that its effect stays out of the site estimates.
    skip : sequence of str, default=()
        The ``stages`` that are switched off.

    Attributes
    ----------
    kept_shares_
        The share of each column's effect that is kept.
    time_coder_, target_coder_
        Code the visit and the protected target as regressors. Each is None if it is not used.
    weighting_counts_
        The numbers of ``"repeated"`` scans, of ``"outlying"`` scans, and of ``"paired"`` people.
    """

    protect: bool = False
    skip: Sequence[str] = ()

    stages: ClassVar[tuple[str, ...]] = ("outliers", "pairing", "shrinkage", "scales")
    fits_one_site = True
    keeps_time = True
    smooth_age = True

    method_state = State(
        time_coder=("time_coder_", Maybe(Part(CovariateCoder))),
        target_coder=("target_coder_", Maybe(Part(CovariateCoder))),
        kept_shares=("kept_shares_", DictOf(VALUE)),
        weighting_counts=("weighting_counts_", DictOf(VALUE)),
    )

    @property
    def kept_columns(self) -> list[str]:
        """The columns whose effects the fit kept: those with evidence, and any protected or fitted on."""
        shares = self.kept_shares_ if self._method_is_fitted else {}
        return [
            column
            for column in super().kept_columns
            if shares.get(column, 1) or column in (self.fit_on or {})
        ]

    @property
    def transform_columns(self) -> list[str]:
        """None: reading a scan's own covariates would write them into its result."""
        return []

    @property
    def _protects_target(self) -> bool:
        return self.protect

    @property
    def _skipped(self) -> frozenset[str]:
        return frozenset([self.skip] if isinstance(self.skip, str) else self.skip)

    def _uses(self, stage: str) -> bool:
        return stage not in self._skipped

    def check(self, scans: pd.DataFrame) -> list[Finding]:
        """Check the names in ``skip``, and a study's design.

        Parameters
        ----------
        scans : pandas.DataFrame
            The study table.

        Returns
        -------
        list of Finding
            As from :meth:`Harmonizer.check`.
        """
        unknown = sorted(self._skipped - set(self.stages))
        if unknown:
            raise InputError(
                f"There is no stage {listing(unknown)} to skip. There are: {', '.join(self.stages)}."
            )
        return super().check(scans)

    def _design_steps(self) -> Iterator[str]:
        """The methods text on the weights of scans, and on the effects that were kept."""
        counts = self.weighting_counts_
        if counts["repeated"]:
            yield "A person's scans at one site shared one weight in the fit."
        if counts["outlying"]:
            yield (
                "The weight of a scan whose squared distance from its site's median connectome exceeded "
                f"{OUTLIER_RATIO} times the typical one fell with the square of that ratio "
                f"({counts['outlying']} scans)."
            )
        if counts["paired"]:
            yield f"People scanned at several sites ({counts['paired']}) were given a random intercept."
        shares = [
            f"{column} {share:.0%}"
            for column, share in self.kept_shares_.items()
            if share and column != self.target
        ]
        if shares:
            yield (
                "The effects of covariates were kept in the differences between sites according to the "
                f"evidence for them within sites, from none at z = {NO_EVIDENCE_Z:g} to all at "
                f"z = {FULL_EVIDENCE_Z:g} ({', '.join(shares)})."
            )
        if self.target_coder_:
            yield f"Site effects were estimated with {self.target} in the model."
        elif self.target and self.target not in (self.fit_on or {}):
            yield f"Site effects were estimated without {self.target} in the model."

    def _design(self, data: Batch, get_edges: EdgeGetter) -> Design:
        """Code the terms, and weigh them and the scans by a sample of edges."""
        self._fit_coders(data.scans)
        self.weighting_counts_ = {"repeated": 0, "outlying": 0, "paired": 0}
        terms = self._terms(data)
        shares = self._weigh_terms(data, terms, get_edges)
        return Design(self._weigh_scans(data, terms[:, shares > 0], get_edges), terms, shares)

    def _added_design(self, data: Batch, get_edges: EdgeGetter) -> Design:
        """The design of an added site, whose terms are coded and kept as in the fit."""
        terms, shares = self._terms(data), self._term_shares()
        return Design(self._weigh_scans(data, terms[:, shares > 0], get_edges), terms, shares)

    def _add_sites(self, data: Batch) -> None:
        if self.target_coder_ and self.target not in data.scans:
            self.notes_.append(f"An added site has no column {self.target}; an average case mix was assumed.")
            data = replace(data, scans=data.scans.assign(**{str(self.target): np.nan}))
        for site in np.unique(data.sites):
            at_site = data.take(data.sites == site)
            self._add_site(replace(at_site, sites=np.zeros_like(at_site.sites)))

    def _add_site(self, data: Batch) -> None:
        """Estimate one site, which ``data`` numbers 0, holding the reference and the kept effects fixed."""
        raise NotImplementedError

    def _in_reference(self) -> np.ndarray:
        """Mark the sites that make up the reference, in a column: all of them, or the reference site."""
        sites = np.arange(len(self.modelled_sites_))[:, None]
        return sites >= 0 if self.reference_site is None else sites == self._reference_index

    def _fit_coders(self, scans: pd.DataFrame) -> None:
        """Code time where people had several visits at one site, and the target if it is protected."""
        self.time_coder_: CovariateCoder | None = None
        self.target_coder_: CovariateCoder | None = None
        time = time_covariate(scans)
        if time and visit_column(scans) not in (self.target, *self.covariate_names):
            coder = CovariateCoder([time]).fit(time_table(scans)[followed_at_one_site(scans)])
            self.time_coder_ = coder if coder.terms_ else None
        if self.protect:
            coder = CovariateCoder([str(self.target)]).fit(scans)
            self.notes_ += coder.notes_
            self.target_coder_ = coder if coder.terms_ else None

    def _coders(self) -> list[CovariateCoder]:
        further = [self.time_coder_, self.target_coder_] if self._method_is_fitted else []
        return [self.coder_, *filter(None, further)]

    def _coded_columns(self) -> list[str]:
        return [term.name for coder in self._coders() for term in coder.terms_]

    def _terms(self, data: Batch) -> np.ndarray:
        """The regressors of the covariates, of time and of the protected target, in that order."""
        terms = [data.covariates]
        if self.time_coder_:
            terms.append(self.time_coder_.transform(time_table(data.scans)))
        if self.target_coder_:
            terms.append(self.target_coder_.transform(data.scans))
        return np.hstack(terms)

    def _weigh_terms(self, data: Batch, terms: np.ndarray, get_edges: EdgeGetter) -> np.ndarray:
        """Set ``kept_shares_``, and return the share for each regressor. A protected target is kept whole."""
        widths = {term.name: len(term.columns) for coder in self._coders() for term in coder.terms_}
        self.kept_shares_: dict[str, float] = dict.fromkeys(widths, 1.0)
        if widths.keys() - {self.target}:
            values = self._complete_sample(data, get_edges, N_TESTED_EDGES)
            regressors = np.split(terms, np.cumsum(list(widths.values()))[:-1], axis=1)
            z_scores = evidence_z_scores(values, regressors, data.scans)
            for name, z, share in zip(widths, z_scores, evidence_weights(z_scores), strict=True):
                if name != self.target:
                    self.kept_shares_[name] = float(share)
                    self.notes_.append(
                        f"The evidence within sites for an effect of {name} on {self.modality.upper()} is "
                        f"z = {z:.1f}, so {share:.0%} of its estimated effect was kept between sites."
                    )
        return self._term_shares()

    def _term_shares(self) -> np.ndarray:
        terms = [term for coder in self._coders() for term in coder.terms_]
        return np.array([self.kept_shares_[term.name] for term in terms for _ in term.columns])

    def _weigh_scans(self, data: Batch, terms: np.ndarray, get_edges: EdgeGetter) -> ScanWeighting:
        """Weigh the scans from a sample of edges, and note the outliers and the travelling subjects."""
        sample = self._complete_sample(data, get_edges, N_SAMPLED_EDGES)
        weighting = weigh_scans(data.scans, data.sites, terms, sample, self._skipped)
        n_outliers = (weighting.robustness < OUTLIER_ROBUSTNESS).sum()
        if n_outliers:
            self.notes_.append(
                f"{self.modality.upper()} scans that lay far from the others of their site, and counted for "
                f"less than half in the fit: {n_outliers}."
            )
        n_paired = data.scans["participant_id"][n_sites_visited(data.scans) > 1].nunique()
        if n_paired and self._uses("pairing"):
            self.notes_.append(f"People whose scans at different sites were used as pairs: {n_paired}.")
            self.weighting_counts_["paired"] += n_paired
        self.weighting_counts_["outlying"] += int((weighting.robustness < 1).sum())
        self.weighting_counts_["repeated"] += len(data) - len(weighting.representatives)
        return weighting

    def _complete_sample(self, data: Batch, get_edges: EdgeGetter, size: int) -> np.ndarray:
        """A sample of edges, with site means in place of missing cells."""
        sample = get_edges(self._sample_edges(size))
        impute_site_means(sample, site_indicators(data.sites).T * person_weights(data.scans), data.sites)
        return sample

    def _sample_edges(self, size: int) -> np.ndarray:
        """Draw edges at random, and the same ones whatever the order of the regions."""
        by_name = self.atlas_.edge_positions(Atlas(self.atlas_.name, tuple(sorted(self.atlas_.regions))))
        return np.sort(np.random.default_rng(SAMPLING_SEED).permutation(by_name)[:size])
