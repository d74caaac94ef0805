"""The default FC method."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import cast

import numpy as np
from xxhash import xxh3_128_digest

from bids_connharm.core.correlations import definite_sign, eigenpairs, fisher_z
from bids_connharm.core.edges import Modality, blocks, to_edges, to_matrices
from bids_connharm.core.state import EDGES, DictOf, Part, State
from bids_connharm.harmonization.batch import Batch
from bids_connharm.harmonization.bayes import geometry
from bids_connharm.harmonization.bayes.base import BayesHarmonizer
from bids_connharm.harmonization.bayes.estimates import Design, EdgeGetter, SiteEstimates
from bids_connharm.harmonization.bayes.location_scale import LocationScale, Options
from bids_connharm.harmonization.bayes.shrinkage import shrink_means
from bids_connharm.harmonization.regression import TINY
from bids_connharm.harmonization.validity import as_correlation_matrix

INCOMPLETE_NOTE = "Scans whose missing cells were filled in for the fit, from their other cells"


@dataclass(repr=False, eq=False)
class BayesFC(BayesHarmonizer):
    """The default FC harmonizer, ``"bayes-fc"``: an empirical Bayes model of the matrix logarithm.

    Sites differ in more than their edges, since scan length and smoothing set the spectrum of a correlation
    matrix. So each site is moved to the reference in three steps: in its small eigenvalues, in the cells of
    its matrix logarithm, and in all its eigenvalues. Each step comes from a weighted regression that allows
    for outliers, repeated scans and travelling subjects, and is shrunk to remove sampling noise. The manual
    gives the model in :doc:`/methods/default-harmonizers`.

    Parameters
    ----------
    modality : {"fc"}, default="fc"
        This method works on FC alone.
    reference_site, covariates, target, fit_on, seed
        See :class:`Harmonizer`. The ``seed`` changes nothing.
    protect : bool, default=False
        Let the ``target`` join the regression, so that its effect stays out of the site estimates where
        sites differ in case mix. The harmonized training scans are then unfit for predicting the target.
    skip : sequence of str, default=()
        Stages to switch off, among ``"outliers"``, ``"pairing"``, ``"floor"`` (the small eigenvalues),
        ``"scales"``, ``"spectrum"``, ``"shrinkage"``, and ``"eigenbasis"`` (a part of the shrinkage).

    Attributes
    ----------
    steps_ : dict of str to LocationScale
        The means, slopes and kept effects of the steps ``"floor"``, ``"cells"`` and ``"spectrum"``.
    kept_shares_ : dict of str to float
        For each covariate, and for time in a longitudinal study, the share of its effect that was kept
        between sites: none without evidence of an effect within sites, and all with clear evidence.

    See Also
    --------
    Harmonizer : The methods and fitted attributes that all harmonizers have.
    BayesSC : The default for structural connectomes.
    """

    modality: Modality = "fc"

    # Within ``_reusing_fit``, the logarithms of the training scans by their ``_scan_key``.
    _known_logs = cast(dict[tuple[bytes, int], np.ndarray] | None, None)

    modalities = ("fc",)
    stages = (*BayesHarmonizer.stages, "floor", "spectrum", "eigenbasis")
    description = (
        f"Each correlation matrix, plus {geometry.RIDGE} times the identity and {geometry.MEAN_SHARE} times "
        "the study's mean, was taken to its matrix logarithm [@arsigny2006]."
    )

    method_state = State(
        BayesHarmonizer.method_state,
        mean=("mean_", EDGES),
        steps=("steps_", DictOf(Part(LocationScale))),
    )

    def _steps(self) -> Iterator[str]:
        yield self.description
        if definite_sign(self.measure_) < 0:
            yield "Partial correlations were negated for this, which makes them a scaled precision matrix."
        if any(note.startswith(INCOMPLETE_NOTE) for note in self.notes_):
            yield "Missing cells were predicted from the scan's other cells for this, and removed afterwards."
        steps = {
            "floor": "the log eigenvalues, weighted by how far each eigenvalue lay below 1",
            "cells": "the cells of the logarithm",
            "spectrum": "the log eigenvalues of the result",
        }
        yield (
            "Differences between the sites' means were estimated by weighted regression and removed, in "
            f"turn, from: {'; '.join(steps[step] for step in self.steps_)}."
        )
        if self._uses("shrinkage"):
            yield "Each difference was shrunk by the multivariate James-Stein rule [@efron1972]."
            if self._uses("eigenbasis"):
                limits = ", ".join(str(limit) for limit in geometry.BLOCK_LIMITS if limit < len(self.atlas_))
                split = f", in blocks split after eigenvectors {limits}" if limits else ""
                yield f"For the cells, this was averaged with the same rule in the mean's eigenbasis{split}."
        if self._uses("scales"):
            yield (
                "Each cell's mean absolute deviation was scaled to the reference's, by a ratio that was "
                "shrunk toward the site's overall one by empirical Bayes."
            )
        yield (
            "Matrices were mapped back, with no eigenvalue below zero, rescaled to a unit diagonal, and "
            f"rounded to {geometry.DECIMALS} decimals."
        )
        yield from self._design_steps()

    def _fit(self, data: Batch) -> None:
        design = self._design(data, _fisher_z_getter(data.edges))
        mean = definite_sign(self.measure_) * _weighted_mean(data.edges, design.weighting.weights)
        self.mean_ = to_edges(as_correlation_matrix(mean)).astype(np.float32)
        self.steps_: dict[str, LocationScale] = {}
        self._fit_steps(data, design, data.sites)

    def _add_site(self, data: Batch) -> None:
        design = self._added_design(data, _fisher_z_getter(data.edges))
        self._fit_steps(data, design, data.sites + len(self.steps_["cells"].means))

    def _fit_steps(self, data: Batch, design: Design, sites: np.ndarray) -> None:
        """Estimate each step on the result of those before it. ``sites`` are positions in the whole model."""
        n_edges, n_regions = self.atlas_.n_edges, len(self.atlas_)
        n_incomplete = np.isnan(data.edges.sum(1)).sum()
        if n_incomplete:
            self.notes_.append(f"{INCOMPLETE_NOTE}: {n_incomplete}. These cells stay missing in the results.")
        if self._uses("floor"):
            spectra = np.log([geometry.eigenvalues(matrix) for matrix in self._matrices(data.edges)])
            self._fit_step("floor", design, lambda part: spectra[:, part].copy(), n_regions)

        logs = np.empty((len(data), n_edges + n_regions), np.float32)
        for row, matrix in enumerate(self._matrices(data.edges)):
            logs[row] = self._logarithm(matrix, sites[row])
        if self._known_logs is not None:
            self._known_logs |= zip(map(_scan_key, data.edges, sites), logs, strict=True)

        def observed_cells(part: slice | np.ndarray) -> np.ndarray:
            cells = np.arange(logs.shape[1])[part]
            missing = np.isnan(data.edges[:, cells.clip(max=n_edges - 1)]) & (cells < n_edges)
            return np.where(missing, np.nan, logs[:, part])

        self._fit_step("cells", design, observed_cells, logs.shape[1])
        if self._uses("spectrum"):
            moved = (self._moved("cells", cells, site) for cells, site in zip(logs, sites, strict=True))
            spectra = np.array([geometry.eigenvalues(geometry.from_cells(cells)) for cells in moved])
            self._fit_step("spectrum", design, lambda part: spectra[:, part].copy(), n_regions)

    def _fit_step(self, step: str, design: Design, get_features: EdgeGetter, n_features: int) -> None:
        """Fit one step or, if it has been fitted, extend it to an added site."""
        fitted = self.steps_.get(step)
        estimates = design.estimate(get_features, n_features, fitted.effects if fitted else None)
        if self._uses("shrinkage"):
            means = self._shrunk_means(step, estimates, fitted.reference_mean if fitted else None)
            estimates = replace(estimates, means=means)
        has_scales = step == "cells" and self._uses("scales")
        options = Options(skip={"shrinkage"} if has_scales else {"shrinkage", "scales"})  # shrunk already
        if fitted:
            fitted.add_site(estimates, design, options)
        else:
            self.steps_[step] = LocationScale.fit(estimates, design, self._in_reference(), options)

    def _shrunk_means(self, step: str, found: SiteEstimates, fixed_mean: np.ndarray | None) -> np.ndarray:
        means = shrink_means(
            found.means, found.mean_covariance, found.within_variance, found.residuals, fixed_mean
        )
        if step == "cells" and self._uses("eigenbasis"):
            return geometry.averaged_with_eigenbasis(means, found, to_matrices(self.mean_, 1), fixed_mean)
        return means

    def _adjust(self, batch: Batch) -> np.ndarray:
        adjusted = np.empty(batch.edges.shape)
        for row, (log, site) in enumerate(zip(self._logarithms(batch), batch.sites, strict=True)):
            cells = self._moved("cells", log, site)
            values, vectors = eigenpairs(geometry.from_cells(cells))
            values = geometry.keeping_ties(values, self._moved("spectrum", values, site))
            adjusted[row] = definite_sign(self.measure_) * geometry.to_correlations(values, vectors)
        adjusted[np.isnan(batch.edges)] = np.nan
        return adjusted

    @contextmanager
    def _reusing_fit(self) -> Iterator[None]:
        self._known_logs = {}
        try:
            yield
        finally:
            del self._known_logs

    def _matrices(self, scans: np.ndarray) -> Iterator[np.ndarray]:
        mean, sign = to_matrices(self.mean_, 1), definite_sign(self.measure_)
        return (geometry.regularized(sign * edges, mean) for edges in scans)

    def _logarithms(self, batch: Batch) -> Iterator[np.ndarray]:
        keys, known = list(map(_scan_key, batch.edges, batch.sites)), self._known_logs or {}
        matrices = self._matrices(batch.edges[[key not in known for key in keys]])
        for key, site in zip(keys, batch.sites, strict=True):
            yield known[key] if key in known else self._logarithm(next(matrices), site)

    def _logarithm(self, matrix: np.ndarray, site: int) -> np.ndarray:
        """The cells of a regularized matrix's logarithm, with its small eigenvalues moved to the reference.

        Large eigenvalues are left for later, since they also hold the site's offset in the cells.
        """
        values, vectors = eigenpairs(matrix)
        weights, values = (1 + geometry.RIDGE - values).clip(0, 1), np.log(values)
        moved = values + weights * (self._moved("floor", values, site) - values)
        return geometry.to_cells((vectors * geometry.keeping_ties(values, moved)) @ vectors.T)

    def _moved(self, step: str, features: np.ndarray, site: int) -> np.ndarray:
        fitted = self.steps_.get(step)
        return fitted.move(features, site) if fitted else features


def _scan_key(edges: np.ndarray, site: int) -> tuple[bytes, int]:
    return xxh3_128_digest(edges.tobytes()), site


def _fisher_z_getter(edges: np.ndarray) -> EdgeGetter:
    return lambda part: fisher_z(edges[:, part].astype(np.float32))


def _weighted_mean(edges: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Each edge's mean over the scans that have it, and zero if none has."""
    sums, totals = np.zeros((2, edges.shape[1]))
    for rows in blocks(*edges.shape):
        observed = ~np.isnan(edges[rows])
        sums += weights[rows] @ np.where(observed, edges[rows], 0)
        totals += weights[rows] @ observed
    return sums / totals.clip(TINY)
