"""The default SC method. It models roots: the square roots of the weights."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pandas as pd

from bids_connharm.core.errors import listing
from bids_connharm.core.messages import Finding
from bids_connharm.core.state import EDGES, VALUE, ListOf, Maybe, Part, State, Stateful
from bids_connharm.harmonization.batch import Batch
from bids_connharm.harmonization.bayes.base import N_SAMPLED_EDGES, BayesHarmonizer
from bids_connharm.harmonization.bayes.estimates import Design, SiteEstimates
from bids_connharm.harmonization.bayes.location_scale import LocationScale, Options
from bids_connharm.harmonization.bayes.neighbours import (
    HUB_RIDGE,
    N_HUBS,
    HubRegression,
    paired_regression,
    paired_visits,
)
from bids_connharm.harmonization.bayes.presence import (
    count_presence,
    presence_thresholds,
    region_strengths,
    strong_edges,
    zero_is_lowest,
)
from bids_connharm.harmonization.bayes.roots import (
    harmonize_scan,
    root_getter,
    root_residuals,
    round_to_significant,
    site_gains,
)
from bids_connharm.harmonization.bayes.shrinkage import shrink_means
from bids_connharm.harmonization.regression import TINY

# Added to both sides of a ratio of means or spreads, as a share of the mean spread. Many edges are near zero.
FLOOR = 0.25
MIN_SPREAD = 0.97  # Every site keeps at least this share of a reference site's spread.
# A regression on travelling subjects is averaged with the edge's own slope. Alone, and scaled up to that
# spread, it would overstate the effects that many edges share.
REGRESSION_SHARE = 0.5
NOTABLE_FILL = 0.1  # The user is told if filling in absent edges adds more than this share to a site's edges.


@dataclass(frozen=True)
class SiteMap(Stateful):
    """What SC needs for one site beyond its location and scale.

    Attributes
    ----------
    gain
        The site's overall scale, which its roots are first divided by.
    threshold
        For each edge, the ``presence_score`` above which it is present afterwards.
    assumed
        Marks the edges that no scan of the site had, and that are filled in.
    neighbours
        With travelling subjects, predicts a term for each edge from the scan's other edges.
    """

    gain: float
    threshold: np.ndarray
    assumed: np.ndarray
    neighbours: HubRegression | None

    state = State(
        gain=("gain", VALUE),
        threshold=("threshold", EDGES),
        assumed=("assumed", EDGES),
        neighbours=("neighbours", Maybe(Part(HubRegression))),
    )


@dataclass(frozen=True)
class _Sites:
    """The scans being fitted, and their estimates before any shrinkage, with a row for each site."""

    data: Batch
    design: Design
    strengths: np.ndarray  # of each scan's regions
    gains: np.ndarray
    estimates: SiteEstimates
    n_present: np.ndarray
    n_observed: np.ndarray

    @property
    def n_people(self) -> np.ndarray:
        return self.design.weighting.by_site.sum(1)

    def prevalence(self, shrink: bool, reference: np.ndarray | None = None) -> np.ndarray:
        """Each edge's prevalence. People in whom it is missing count with the study's, or ``reference``."""
        n_people, pooled = self.n_people, reference
        if pooled is None:
            pooled = self.n_present.sum(0) / self.n_observed.sum(0).clip(TINY)
        observed = self.n_present / self.n_observed.clip(TINY)
        prevalence = pooled + (observed - pooled) * (self.n_observed / n_people[:, None]).clip(0, 1)
        if not shrink:
            return prevalence
        variance = n_people @ (prevalence * (1 - prevalence)) / max(n_people.sum() - len(n_people), 1)
        return shrink_means(prevalence, np.diag(1 / n_people), variance, fixed_mean=reference).clip(0, 1)

    @property
    def strong(self) -> np.ndarray:
        return strong_edges(self.n_present / self.n_observed.clip(TINY), self.estimates.means)


@dataclass(repr=False, eq=False)
class BayesSC(BayesHarmonizer):
    """The default SC harmonizer, ``"bayes-sc"``: an empirical Bayes location-scale model of root weights.

    Each edge's mean and spread at each site come from a weighted regression of square-root weights that
    allows for outliers, repeated scans and travelling subjects, and are shrunk according to their sampling
    noise. Whether an edge is present is decided separately, so sites also get the same density. The manual
    gives the model in :doc:`/methods/default-harmonizers`.

    Parameters
    ----------
    modality : {"sc"}, default="sc"
        This method works on SC alone.
    reference_site, covariates, target, fit_on, seed
        See :class:`Harmonizer`. The ``seed`` changes nothing.
    protect : bool, default=False
        Let the ``target`` join the regression, so that its effect stays out of the site estimates where
        sites differ in case mix. The harmonized training scans are then unfit for predicting the target.
    skip : sequence of str, default=()
        Stages to switch off, among ``"outliers"``, ``"pairing"``, ``"gain"``, ``"shrinkage"``, ``"scales"``,
        ``"damping"``, ``"neighbours"``, ``"spread"`` and ``"presence"``.
    predict_reference : bool, default=False
        Return predictions of what the ``reference_site`` would have measured. They lie nearer to that for
        each scan, but vary less between people, and so understate effects.

    Attributes
    ----------
    location_scale_ : LocationScale
        The means, slopes and kept effects, on square-root weights relative to each site's overall scale.
    kept_shares_ : dict of str to float
        For each covariate, and for time in a longitudinal study, the share of its effect that was kept
        between sites: none without evidence of an effect within sites, and all with clear evidence.
    zero_is_lowest_ : bool
        Whether an absent edge was treated as the lowest weight, as suits counts. Otherwise it was left out
        of the means and spreads, as suits mean anisotropy or length.
    min_root_ : float
        The square root of the smallest weight that a present edge is given.
    reference_prevalence_ : ndarray of shape (n_edges,)
        The share of the reference's people who have each edge.
    single_site_edges_ : ndarray of bool, shape (n_edges,)
        The edges that are strong at only one of the reference's sites. They are not filled in at a site
        that never has them.

    See Also
    --------
    Harmonizer : The methods and fitted attributes that all harmonizers have.
    BayesFC : The default for functional connectomes.

    References
    ----------
    Efron, B. and Morris, C. (1972). Empirical Bayes on vector observations: An extension of Stein's method.
    Biometrika 59, 335-347. https://doi.org/10.1093/biomet/59.2.335
    """

    predict_reference: bool = False

    stages = (*BayesHarmonizer.stages, "gain", "damping", "neighbours", "spread", "presence")
    modalities = ("sc",)
    models_presence = True
    block_cells = 2**19
    description = "Site effects on each edge's square-root weight were estimated by regression and removed."

    method_state = State(
        BayesHarmonizer.method_state,
        zero_is_lowest=("zero_is_lowest_", VALUE),
        min_root=("min_root_", VALUE),
        location_scale=("location_scale_", Part(LocationScale)),
        maps=("maps_", ListOf(Part(SiteMap), "n_sites")),
        reference_gain=("reference_gain_", VALUE),
        reference_prevalence=("reference_prevalence_", EDGES),
        observed_in_reference=("observed_in_reference_", EDGES),
        single_site_edges=("single_site_edges_", EDGES),
        stretched_sites=("stretched_sites_", VALUE),
    )

    def check_state(self) -> None:
        if self._method_is_fitted and self.location_scale_.means.shape[1] != self.atlas_.n_edges:
            raise ValueError("the site means do not match the atlas")

    def check(self, scans: pd.DataFrame) -> list[Finding]:
        """Check a study's design, and warn that predicting the reference site shrinks effects.

        Parameters
        ----------
        scans : pandas.DataFrame
            The study table.

        Returns
        -------
        list of Finding
            As from :meth:`Harmonizer.check`.
        """
        findings = super().check(scans)
        if not self.predict_reference or scans["site"].nunique() < 2:
            return findings
        if self.reference_site is None:
            return [
                *findings,
                Finding("warning", "There is no reference site to predict.", "Set reference_site."),
            ]
        summary = "Predicting the reference site shrinks SC effects at the other sites."
        detail = (
            "Predictions vary less than measurements, and group differences shrink with that. For effect "
            "sizes, drop --predict-reference."
        )
        return [*findings, Finding("warning", summary, detail)]

    @property
    def _options(self) -> Options:
        return Options(self._skipped, FLOOR)

    @property
    def _predicts(self) -> bool:
        return self.predict_reference and self.reference_site is not None

    def _steps(self) -> Iterator[str]:
        if self._uses("gain"):
            yield "Each site's weights were divided by the mean weight of its median scan."
        yield self.description
        if not self.zero_is_lowest_:
            yield "Absent edges were left out of the estimates."
        yield from self._design_steps()
        if self._uses("shrinkage"):
            yield "Site means were shrunk together by the multivariate James-Stein rule [@efron1972]."
        if self._uses("scales"):
            yield (
                "Each edge's mean absolute deviation was scaled to the reference's, by a ratio that was "
                "shrunk toward the site's overall one by empirical Bayes."
            )
        if self._predicts or self._uses("damping"):
            yield (
                f"Individual deviations were multiplied by {'a' if self._predicts else '2a / (1 + a^2)'}, "
                "where a is the smaller of the site's and the reference's mean on the edge over the larger."
            )
        if self._predicts or self._uses("damping") or self._uses("scales"):
            yield f"Both sides of such ratios were first raised by {FLOOR:g} times the mean deviation."
        regressed = [
            site for site, each in zip(self.modelled_sites_, self.maps_, strict=True) if each.neighbours
        ]
        if regressed:
            how = "replaced by" if self._predicts else "averaged with"
            yield (
                f"At {', '.join(regressed)}, deviations were {how} "
                "their prediction by a ridge regression, fitted on travelling subjects, on the edge itself "
                f"and up to {N_HUBS} edges of each of its regions (penalty: {HUB_RIDGE} times a region's "
                "variance)."
            )
        if self.stretched_sites_:
            yield (
                f"At {', '.join(self.stretched_sites_)}, deviations were then scaled by one factor to keep "
                f"{MIN_SPREAD:.0%} of the reference site's spread."
            )
        if self._predicts:
            yield "The results are predictions for the reference site, which vary less than measurements."
        if any(each.threshold.any() for each in self.maps_):
            yield (
                "Each edge was given the reference's prevalence, by removing its lowest weights or by "
                "filling it in for the scans in which its two regions were strongest."
            )

    def _not_estimable(self) -> np.ndarray:
        """Also mark the edges that a site never had, and that are filled in."""
        if not self._method_is_fitted:
            return super()._not_estimable()
        return super()._not_estimable() | np.array([site_map.assumed for site_map in self.maps_])

    def _fit(self, data: Batch) -> None:
        strengths = region_strengths(data.edges)
        sample = root_getter(data.edges, strengths, keep_zeros=True)(self._sample_edges(N_SAMPLED_EDGES))
        self.zero_is_lowest_ = zero_is_lowest(sample)
        self.min_root_ = float(sample[sample > 0].min()) if (sample > 0).any() else 0.0
        sites = self._estimate(data, strengths)

        # A site that never detects an edge which is strong in the reference is left out of it on that edge.
        in_reference, strong = self._in_reference(), sites.strong & self._in_reference()
        included = in_reference & ((sites.n_present > 0) | ~strong.any(0))
        self.reference_gain_ = float(np.average(sites.gains, weights=sites.n_people * in_reference[:, 0]))
        weights = included * (sites.gains[:, None] / self.reference_gain_)
        self.location_scale_ = LocationScale.fit(sites.estimates, sites.design, weights, self._options)

        prevalence = sites.prevalence(self._uses("shrinkage"))
        self.reference_prevalence_ = np.average(prevalence, 0, sites.n_people[:, None] * included)
        self.observed_in_reference_ = (included & (sites.n_observed > 0)).any(0)
        self.single_site_edges_ = strong.sum(0) == 1
        self.maps_: list[SiteMap] = []
        self.stretched_sites_: list[str] = []
        self._append_maps(sites, prevalence)

    def _add_site(self, data: Batch) -> None:
        site = self._estimate(data, region_strengths(data.edges), self.location_scale_.effects)
        self.location_scale_.add_site(site.estimates, site.design, self._options)
        self._append_maps(site, site.prevalence(self._uses("shrinkage"), self.reference_prevalence_))

    def _estimate(self, data: Batch, strengths: np.ndarray, effects: np.ndarray | None = None) -> _Sites:
        """Estimate the sites of a new fit or, given the fit's ``effects``, an added one."""
        get_roots = root_getter(data.edges, strengths, self.zero_is_lowest_)
        gains = site_gains(get_roots(self._sample_edges(N_SAMPLED_EDGES)), data.sites)
        if not self._uses("gain"):
            gains = np.full(len(gains), gains.mean() if effects is None else self.reference_gain_)
        factors = (1 / gains[data.sites, None]).astype(np.float32)

        def get_edges(part: slice | np.ndarray) -> np.ndarray:
            roots = get_roots(part)
            return np.multiply(roots, factors, out=roots)

        design = self._design(data, get_edges) if effects is None else self._added_design(data, get_edges)
        estimates = design.estimate(get_edges, self.atlas_.n_edges, effects, with_residuals=False)
        counts = count_presence(
            np.ascontiguousarray(data.edges), strengths, data.sites, design.weighting.weights
        )
        return _Sites(data, design, strengths * factors, gains, estimates, *counts)

    def _append_maps(self, sites: _Sites, prevalence: np.ndarray) -> None:
        """Finish the slopes of the ``sites`` just estimated, and decide which edges are present."""
        n_earlier = len(self.maps_)  # These sites count from 0, but come after the earlier ones in the model.
        # This method can harmonize a weak edge that is absent throughout a site or the reference. But it
        # neither removes a strong edge, nor gives a site one that is strong at only one other site.
        estimable = self.estimable_[n_earlier : n_earlier + len(prevalence)]  # a view
        estimable |= (sites.n_observed > 0) & self.observed_in_reference_ & ~sites.strong
        estimable &= (sites.n_present > 0) | ~self.single_site_edges_

        edges, people = np.ascontiguousarray(sites.data.edges), sites.design.weighting.representatives
        filled_sites = []
        for site, own in enumerate(prevalence):
            position = n_earlier + site
            aim = np.where(estimable[site] & self._uses("presence"), self.reference_prevalence_, own)
            threshold = presence_thresholds(
                edges, sites.strengths, people[sites.data.sites[people] == site], own, aim
            )
            assumed = (sites.n_present[site] == 0) & (np.rint((aim - own) * sites.n_people[site]) > 0)
            neighbours = (
                None if position == self._reference_index else self._finish_slopes(sites, site, position)
            )
            self.maps_.append(SiteMap(float(sites.gains[site]), threshold, assumed, neighbours))
            if (aim - own).clip(0).sum() > NOTABLE_FILL * own.sum():
                filled_sites.append(self.modelled_sites_[position])
        if filled_sites:
            self.notes_.append(
                f"Many absent edges were filled in at site {listing(filled_sites)}, each with a weight "
                "that was not measured. To avoid that, make the sparsest site the reference."
            )

    def _finish_slopes(self, sites: _Sites, site: int, position: int) -> HubRegression | None:
        """Damp a site's slopes in place, and keep its spread. ``position`` counts within the model."""
        model = self.location_scale_
        reference = model.reference_mean.clip(0)
        slope = model.slopes[position]  # a view
        # If the fewer streamlines were a random subset of the more, this would be the counts' correlation.
        floor = FLOOR * model.reference_deviation.mean() + TINY
        means = np.array([reference, model.means[position].clip(0)]) + floor
        agreement = means.min(0) / means.max(0)
        if self._predicts:
            slope *= agreement
        elif self._uses("damping"):
            slope *= 2 * agreement / (1 + agreement**2)
        if self.reference_site is None:
            return None

        # The spread of a weight is that of its root, times the root.
        spread, neighbours = (slope * sites.estimates.deviations[site]) @ reference, None
        pairs = self._paired_residuals(sites, site) if self._uses("neighbours") else []
        if pairs:
            at_site, at_reference = pairs
            share = 1 if self._predicts else REGRESSION_SHARE
            before = np.abs(slope * at_site).sum(0) @ reference
            slope[:], neighbours = paired_regression(at_site, at_reference, slope, share)
            spread *= np.abs(slope * at_site + neighbours(at_site)).sum(0) @ reference / (before + TINY)
        wanted = MIN_SPREAD * (model.reference_deviation * (sites.estimates.n_people[site] > 1)) @ reference
        if 0 < spread < wanted and self._uses("spread") and not self._predicts:
            slope *= wanted / spread
            if neighbours:
                neighbours.weights[...] *= wanted / spread
            self.stretched_sites_.append(self.modelled_sites_[position])
        return neighbours

    def _paired_residuals(self, sites: _Sites, site: int) -> list[np.ndarray]:
        """Travelling subjects' residuals at a site and at the reference site; none if they are too few."""
        model, residuals = self.location_scale_, []
        for rows, by_visit in paired_visits(
            sites.data.scans, sites.design.weighting, site, self.reference_name
        ):
            own = sites.data.sites[rows[0]]
            mean = model.means[own] + model.kept_effects(own)
            found = root_residuals(sites.data.edges[rows], sites.gains[own], mean, self.zero_is_lowest_)
            residuals.append((by_visit @ found).astype(np.float32))
        return residuals

    def _adjust(self, batch: Batch) -> np.ndarray:
        adjusted, edges = np.empty(batch.edges.shape), np.ascontiguousarray(batch.edges)
        model, strengths = self.location_scale_, region_strengths(edges)
        for site in np.unique(batch.sites):
            site_map, kept = self.maps_[site], model.kept_effects(site)
            mean, centre = model.means[site] + kept, model.reference_mean + kept
            for row in np.flatnonzero(batch.sites == site):
                own_centre = centre
                if site_map.neighbours:
                    residuals = root_residuals(edges[[row]], site_map.gain, mean, self.zero_is_lowest_)
                    own_centre = centre + site_map.neighbours(residuals)[0]
                harmonize_scan(
                    out=adjusted[row],
                    weights=edges[row],
                    strengths=strengths[row] * np.float32(1 / site_map.gain),
                    gain=site_map.gain,
                    mean=mean,
                    slope=model.slopes[site],
                    threshold=site_map.threshold,
                    reference_gain=self.reference_gain_,
                    centre=own_centre,
                    min_root=self.min_root_,
                    zero_is_lowest=self.zero_is_lowest_,
                )
                round_to_significant(adjusted[row], edges[row])
        return adjusted
