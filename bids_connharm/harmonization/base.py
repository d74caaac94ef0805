"""The base class of all harmonizers: site bookkeeping, the design check, and valid outputs."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from copy import deepcopy
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator
from sklearn.utils import Tags, TransformerTags
from sklearn.utils.validation import check_is_fitted

from bids_connharm.core.atlas import STORED_ATLAS
from bids_connharm.core.cohort import Cohort, require_cohort
from bids_connharm.core.correlations import definite_sign
from bids_connharm.core.covariates import CovariateCoder, matching
from bids_connharm.core.design import check_design, check_new_sites, people_by_site
from bids_connharm.core.edges import MODALITIES, Modality, blocks, edge_ends
from bids_connharm.core.errors import InputError, listing
from bids_connharm.core.messages import Finding
from bids_connharm.core.state import (
    EDGES,
    SITE_EDGES,
    VALUE,
    Array,
    ListOf,
    Maybe,
    Part,
    Schema,
    State,
    Stateful,
)
from bids_connharm.harmonization.batch import Batch, edge_occurrence
from bids_connharm.harmonization.compatibility import (
    require_compatible_sites,
    require_compatible_with,
    summarize_reference,
)
from bids_connharm.harmonization.levels import SiteLevels, overall_levels, shift_levels
from bids_connharm.harmonization.shared_steps import FAILED_SCANS_NOTE, scans_with, shared_steps
from bids_connharm.harmonization.validity import write_valid_fc, write_valid_sc


@dataclass(repr=False, eq=False)
class Harmonizer(Stateful, BaseEstimator):
    """Base class of the estimators that remove site effects from one modality.

    A harmonizer is a scikit-learn transformer whose input and output are a :class:`Cohort`. It moves every
    site to a reference: either one site, or the pooled average of all sites.

    Parameters
    ----------
    modality : {"sc", "fc"}, default="sc"
        Whether structural or functional connectomes are harmonized. The other modality passes through.
    reference_site : str, optional
        The site that the others are moved to; its own scans stay as they are. By default, all sites are
        moved to their pooled average.
    covariates : str or sequence of str, default=()
        Columns of the study table whose effects are kept, such as ``["age", "sex"]``.
    target : str, optional
        The column that will be predicted, which the design check tests for confounding with site. The fit
        never reads it, unless ``protect`` is set on :class:`BayesSC` or :class:`BayesFC`.
    fit_on : dict, optional
        Fit only on the scans that have these values, such as ``{"diagnosis": "control"}``.
    seed : int, default=0
        Seeds every random choice of the fit.

    Attributes
    ----------
    sites_ : list of str
        The sites whose scans can be harmonized.
    modelled_sites_ : list of str
        The sites with enough people for the method. The others get only a correction of their overall
        level: one factor on all SC weights, or one shift of all Fisher z.
    estimable_ : ndarray of bool, shape (n_modelled_sites, n_edges)
        Where false, the edge gets only the correction of the site's overall level.
    active_ : bool
        Whether there are site effects to remove, which takes at least two modelled sites.
    only_site_ : str or None
        The one modelled site of a fit that can be extended by :meth:`add_sites`. Its scans stay as they are.
    notes_ : list of str
        The findings of the design check, and what the fit assumed or left out.
    atlas_ : Atlas
        The regions of the training scans.
    measure_ : str or None
        What the training scans' edges measure, such as ``"count"``, if known.

    See Also
    --------
    make_harmonizer : Build a harmonizer by the name of its method.

    Notes
    -----
    To add a method, subclass this as a dataclass. Implement ``_fit``, ``_adjust`` and, if sites can be added
    later, ``_add_sites``. Set ``description`` to its methods text, extend ``_steps`` with the steps that
    depend on the fit, and declare what ``_fit`` learns in ``method_state``.
    """

    modality: Modality = "sc"
    reference_site: str | None = None
    covariates: Sequence[str] = ()
    target: str | None = None
    fit_on: Mapping[str, Any] | None = None
    seed: int = 0

    description: ClassVar[str]  # sentences for a paper's methods section, with citation keys
    modalities: ClassVar[tuple[Modality, ...]] = MODALITIES  # those that the method works on
    fits_one_site: ClassVar[bool] = False  # whether ``_fit`` can take one site, to which others are added
    smooth_age: ClassVar[bool] = False  # whether age is coded as a spline rather than a straight line
    keeps_time: ClassVar[bool] = False  # whether the visit is a covariate without being named as one
    models_presence: ClassVar[bool] = False  # whether an absent SC edge may become present
    min_people: ClassVar[int] = 2  # the fewest people with which a site is modelled
    block_cells: ClassVar[int] = 2**21  # about how many cells ``_adjust`` is given at a time

    state = State(
        notes=("notes_", VALUE),
        atlas=("atlas_", STORED_ATLAS),
        measure=("measure_", VALUE),
        sites=("sites_", VALUE),
        modelled_sites=("modelled_sites_", ListOf(VALUE, "n_sites")),
        levels=("levels_", Part(SiteLevels)),
        active=("active_", VALUE),
        only_site=("only_site_", VALUE),
        covariate_coder=(
            "coder_",
            Part(CovariateCoder, defines=lambda coder: {"n_covariates": len(coder.columns_)}),
        ),
        occurs=("occurs_", EDGES),
        occurs_in_reference=("occurs_in_reference_", EDGES),
        estimable=("estimable_", SITE_EDGES),
        training_summary=("training_summary_", Maybe(ListOf(Array(None), container=tuple))),
    )
    method_state: ClassVar[State]  # what ``_fit`` learns

    def declared_state(self) -> Iterator[tuple[str, tuple[str, Schema]]]:
        yield from self.state.items()
        if self._method_is_fitted:
            yield from self.method_state.items()

    def _fit(self, data: Batch) -> None:
        """Estimate the site effects, from scans of two or more sites, or of one if ``fits_one_site``."""
        raise NotImplementedError

    def _adjust(self, batch: Batch) -> np.ndarray:
        """Return harmonized weights or correlations in a new array. No row may depend on another."""
        raise NotImplementedError

    def _add_sites(self, data: Batch) -> None:
        """Estimate the sites just appended to ``modelled_sites_``, and change nothing for the others."""
        raise NotImplementedError

    def _reusing_fit(self) -> AbstractContextManager[None]:
        """A context in which the fit may keep what it computes of each scan, to speed up ``_adjust``."""
        return nullcontext()

    def _steps(self) -> Iterator[str]:
        """Yield the methods text of each step that this fit takes, with its constants, and of no other."""
        yield self.description

    def _covariate_steps(self) -> Iterator[str]:
        """The methods text of a method that keeps the whole effect of every covariate that it could code."""
        names = [term.name for term in self.coder_.terms_]
        if names:
            yield f"The effects of these covariates were modelled with site, and kept: {', '.join(names)}."

    @property
    def covariate_names(self) -> list[str]:
        """The ``covariates`` as a list, even if a single name was given."""
        return [self.covariates] if isinstance(self.covariates, str) else list(self.covariates or ())

    @property
    def reference_name(self) -> str | None:
        """The ``reference_site`` as text, even if a number was given; None for a pooled reference."""
        return None if self.reference_site is None else str(self.reference_site)

    @property
    def fit_columns(self) -> list[str]:
        """The columns of the study table that the fit read, apart from those that name people and visits."""
        check_is_fitted(self)
        columns = ["site", *self._coded_columns(), *(self.fit_on or {})]
        return list(dict.fromkeys(columns))

    @property
    def kept_columns(self) -> list[str]:
        """The columns whose effects the fit kept in the differences between sites.

        The harmonized training scans hold some of these columns' values, and are unfit for predicting them.
        """
        return self.fit_columns[1:]

    @property
    def transform_columns(self) -> list[str]:
        """The columns, other than ``site``, that :meth:`transform` needs."""
        return [term.name for term in self.coder_.terms_]

    @property
    def _protects_target(self) -> bool:
        return False

    @property
    def _method_is_fitted(self) -> bool:
        return self.active_ or self.only_site_ is not None

    @property
    def _reference_index(self) -> int | None:
        """The position of the reference site in ``modelled_sites_``; None for a pooled reference."""
        return None if self.reference_name is None else self.modelled_sites_.index(self.reference_name)

    def check(self, scans: pd.DataFrame) -> list[Finding]:
        """Check whether a study's design can be harmonized with these settings.

        This needs no connectome and no fit. :meth:`fit` runs it too.

        Parameters
        ----------
        scans : pandas.DataFrame
            The study table: ``participant_id``, ``site`` and every column that the settings name.

        Returns
        -------
        list of Finding
            What limits the harmonization, such as small sites or confounding. Each has a ``level``
            (``"critical"``, ``"warning"`` or ``"info"``) and a ``message``.

        Raises
        ------
        InputError
            If the design makes harmonization impossible, as when site determines the target.
        """
        return check_design(
            scans,
            covariates=self.covariate_names,
            target=self.target,
            reference_site=self.reference_name,
            fit_on=self.fit_on,
            min_people=self.min_people,
            protect=self._protects_target,
            keeps_time=self.keeps_time,
        )

    def check_sites(self, scans: pd.DataFrame) -> None:
        """Refuse scans from sites that the fitted harmonizer has not seen.

        Parameters
        ----------
        scans : pandas.DataFrame
            A study table with the column ``site``.

        Raises
        ------
        InputError
            If a site is not in ``sites_``.
        """
        check_is_fitted(self)
        unseen = sorted(set(scans["site"]) - set(self.sites_))
        if unseen:
            remedy = self._add_sites_refusal() or (
                "Or add it to the model: `bids-connharm BIDS_DIR NEW_OUTPUT_DIR group --model MODEL_DIR "
                "--add-sites`, or add_sites in Python."
            )
            raise InputError(
                f"The model has never seen site {listing(unseen)}; it knows {listing(self.sites_, 60)}. "
                f"Check the site labels. {remedy}"
            )

    def fit(self, cohort: Cohort, y: object = None) -> Self:
        """Estimate the site effects.

        Parameters
        ----------
        cohort : Cohort
            The training scans. Those that lack the modality are ignored, as are failed SC scans, whose
            total weight is more than five times above or below their site's median.
        y : None
            Ignored. It is accepted so that the harmonizer can be a step of a scikit-learn pipeline.

        Returns
        -------
        Harmonizer
            This harmonizer, fitted.

        Raises
        ------
        InputError
            If the method does not work on the modality, :meth:`check` refuses the design, or the sites differ
            in the order of their regions or in the kind of their weights.
        TrainingError
            If a network's training diverges or runs out of memory. The harmonizer is then unfitted.
        """
        if self.modality not in self.modalities:
            raise InputError(
                f"{type(self).__name__} does not work on the modality {self.modality!r}. Set modality to "
                f"{' or '.join(map(repr, self.modalities))}, or choose another harmonizer."
            )
        require_cohort(cohort)
        cohort = cohort.only(self.modality)
        self.notes_ = [finding.message for finding in self.check(cohort.scans)]
        require_compatible_sites(cohort, self.modality)
        try:
            self._fit_cohort(cohort)
        except BaseException:
            self.__dict__.pop("estimable_", None)  # A partly fitted harmonizer must not count as fitted.
            raise
        return self

    def add_sites(self, cohort: Cohort, fit_on: Mapping[str, Any] | None = None) -> Self:
        """Estimate the effects of new sites, in place. The results of known sites do not change.

        The new sites' mean is moved to the reference, whatever their case mix. To predict from their scans,
        use :meth:`Model.add_sites`, which also corrects the classifier for that.

        Parameters
        ----------
        cohort : Cohort
            Unharmonized scans of one or more new sites. Scans of known sites are ignored.
        fit_on : dict, optional
            Estimate the new sites from the scans that have these values. By default, the harmonizer's own
            ``fit_on``.

        Returns
        -------
        Harmonizer
            This harmonizer, which can now transform the new sites too.

        Raises
        ------
        InputError
            If no site is new, or the harmonizer must be refitted instead: it is a network, or a method other
            than the default that was fitted on one site. The harmonizer is then unchanged.
        """
        cohort = self._aligned(cohort).only(self.modality)
        refusal = self._add_sites_refusal()
        if refusal:
            raise InputError(refusal)
        new = ~cohort.scans["site"].isin(self.sites_)
        if not new.any():
            raise InputError(f"The model already has site {listing(cohort.sites)}; there is none to add.")
        cohort, fit_on = cohort.take(new), fit_on or self.fit_on
        if self.training_summary_:
            require_compatible_with(cohort, self.modality, *self.training_summary_)
        model = deepcopy(self)  # Work on a copy, so that an error leaves this harmonizer unchanged.
        model.notes_ += [found.message for found in check_new_sites(cohort.scans, fit_on)]
        if fit_on != self.fit_on:
            model.notes_.append(f"Site {listing(cohort.sites)} was added from {scans_with(fit_on)}.")
        cohort, _ = model._register_sites(cohort.take(matching(cohort.scans, fit_on)), self.min_people)
        model.active_ = len(model.modelled_sites_) > 1
        if len(cohort):
            data = model._batch(cohort, self.coder_.transform(cohort.scans), self._protects_target)
            occurs = model._occurrence(data)
            model.occurs_ = model.occurs_ | occurs.any(0)
            model.estimable_ = np.vstack([model.estimable_, occurs & model.occurs_in_reference_])
            model._add_sites(data)
        self.__dict__ = model.__dict__
        return self

    def adjust(self, cohort: Cohort) -> np.ndarray:
        """Apply the method alone, without making its result a valid connectome.

        Use this to compare with another implementation of the method, and :meth:`transform` otherwise.

        Parameters
        ----------
        cohort : Cohort
            Unharmonized scans from sites in ``sites_``.

        Returns
        -------
        ndarray of shape (n_scans, n_edges)
            The upper triangles, in the cohort's order of regions. SC weights may be negative or
            fractional, and FC matrices may be indefinite.
        """
        aligned = self._aligned(cohort)
        adjusted = np.empty(aligned.edges[self.modality].shape)
        for rows, _, _, block in self._adjusted_blocks(aligned):
            adjusted[rows] = block
        return aligned.with_edges(self.modality, adjusted).aligned_to(cohort.atlas).edges[self.modality]

    def transform(self, cohort: Cohort) -> Cohort:
        """Harmonize scans. A scan's result depends on that scan, its site and ``transform_columns`` alone.

        Parameters
        ----------
        cohort : Cohort
            Unharmonized scans from sites in ``sites_``. Regions are matched by label, in any order.

        Returns
        -------
        Cohort
            A new cohort with valid connectomes. SC is non-negative, and whole numbers if the input was;
            FC is positive semidefinite. Missing cells stay missing. The column ``sc_notes`` or
            ``fc_notes`` of its ``scans`` says what was repaired or assumed for each scan.

        Raises
        ------
        InputError
            If the scans have an unseen site, other regions or another measure than the training scans.
        """
        aligned = self._aligned(cohort)
        edges = aligned.edges[self.modality]
        valid = np.empty(edges.shape, edges.dtype if self.modality == "sc" else float)
        # A site that is not modelled has the position -1, which selects this added row of False.
        estimable_by_site = np.pad(self.estimable_, [(0, 1), (0, 0)])
        repairs: list[str] = []
        for rows, batch, shifts, adjusted in self._adjusted_blocks(aligned):
            estimable = estimable_by_site[batch.sites]
            if self.modality == "sc":
                repairs += write_valid_sc(
                    valid[rows], adjusted, batch.edges, estimable, np.exp(shifts), self.models_presence
                )
            else:
                if not estimable.all():
                    adjusted = np.where(estimable, adjusted, shift_levels(batch.edges, shifts, "fc"))
                repairs += write_valid_fc(valid[rows], adjusted, batch.edges, definite_sign(self.measure_))
        failures = self.levels_.failure_notes(overall_levels(edges, self.modality), cohort.scans["site"])
        remarks = zip(failures, *self.coder_.remarks(cohort.scans), repairs, strict=True)
        notes = np.where(cohort.has(self.modality), ["; ".join(filter(None, row)) for row in remarks], "")
        valid = aligned.with_edges(self.modality, valid).aligned_to(cohort.atlas).edges[self.modality]
        return cohort.with_edges(self.modality, valid).with_columns(**{f"{self.modality}_notes": notes})

    def fit_transform(self, cohort: Cohort, y: object = None) -> Cohort:
        """Estimate the site effects, and harmonize the same scans.

        Parameters
        ----------
        cohort : Cohort
            Unharmonized scans.
        y : None
            Ignored. It is accepted so that the harmonizer can be a step of a scikit-learn pipeline.

        Returns
        -------
        Cohort
            The harmonized scans, as from :meth:`transform`.
        """
        with self._reusing_fit():
            return self.fit(cohort).transform(cohort)

    def methods_text(self) -> str:
        """Describe the fitted harmonization for the methods section of a paper.

        Returns
        -------
        str
            Each step that changes the numbers in this fit, with its constants, and with citations in Pandoc's
            ``[@key]`` form. The repairs of single scans are in the notes that :meth:`transform` writes.
        """
        check_is_fitted(self)
        return " ".join([*(self._steps() if self.active_ else ()), *shared_steps(self)])

    def tables(self) -> dict[str, pd.DataFrame]:
        """Tabulate the fit.

        Returns
        -------
        dict of str to pandas.DataFrame
            ``"not_estimable"`` has a row for each site and edge whose site effect could not be estimated,
            with the columns ``modality``, ``site``, ``region_1`` and ``region_2``.
        """
        check_is_fitted(self)
        site, edge = np.nonzero(self._not_estimable() & self.occurs_)
        regions = np.array(self.atlas_.regions, object)
        first, second = edge_ends(len(regions))
        columns = {
            "modality": self.modality,
            "site": np.array(self.modelled_sites_, object)[site],
            "region_1": regions[first[edge]],
            "region_2": regions[second[edge]],
        }
        return {"not_estimable": pd.DataFrame(columns)}

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "estimable_")

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.transformer_tags = TransformerTags(preserves_dtype=[])
        tags.input_tags.two_d_array = False  # The input is a Cohort.
        tags.input_tags.allow_nan = True
        return tags

    def _fit_cohort(self, cohort: Cohort) -> None:
        """Learn what every method needs to know of the sites, and then fit the method."""
        self.atlas_, self.measure_ = cohort.atlas, cohort.measures.get(self.modality)
        self.sites_: list[str] = []
        self.modelled_sites_: list[str] = []
        self.levels_ = SiteLevels(self.modality, {}, {})
        fitting = matching(cohort.scans, self.fit_on)
        if fitting.any():  # The design check has refused the other case, unless there is only one site.
            cohort = cohort.take(fitting)
        cohort, levels = self._register_sites(cohort, self.min_people if len(cohort.sites) > 1 else 1)
        if not len(cohort) or self.reference_name not in (None, *self.modelled_sites_):
            raise InputError("Too few people remain once failed scans are left out. Check the total weights.")
        self.levels_.set_reference(levels, cohort.scans["site"], self.reference_name)
        self.active_ = len(self.modelled_sites_) > 1
        can_be_extended = self.fits_one_site and people_by_site(cohort.scans).max() >= self.min_people
        self.only_site_ = self.modelled_sites_[0] if can_be_extended and not self.active_ else None

        covariates = self.covariate_names if self._method_is_fitted else []
        self.coder_ = CovariateCoder(covariates, ["age"] if self.smooth_age else []).fit(cohort.scans)
        self.notes_ += self.coder_.notes_
        data = self._batch(
            cohort, self.coder_.transform(cohort.scans, extrapolate=False), self._protects_target
        )

        occurs, reference = self._occurrence(data), self._reference_index
        self.occurs_ = occurs.any(0)
        self.occurs_in_reference_ = self.occurs_ if reference is None else occurs[reference]
        if self.active_:
            # A site effect needs the edge at that site, in the reference, and at two sites or more.
            self.estimable_ = occurs & self.occurs_in_reference_ & (occurs.sum(0) > 1)
            if self.modality == "sc" and not self.models_presence:
                self.notes_.append("Absent SC edges stay absent, so site differences in density remain.")
        else:
            self.estimable_ = np.ones_like(occurs)
        # Kept only where it is needed, to check the sites that are added later.
        self.training_summary_ = (
            None if self._add_sites_refusal() else summarize_reference(cohort, self.modality)
        )
        if self._method_is_fitted:
            self._fit(data)

    def _coded_columns(self) -> list[str]:
        """The columns that the fit coded as regressors."""
        return [term.name for term in self.coder_.terms_]

    def _not_estimable(self) -> np.ndarray:
        """Mark, for each modelled site, the edges to report as not estimable."""
        return ~self.estimable_

    def _add_sites_refusal(self) -> str:
        """Explain why no site can be added to this harmonizer; empty if one can."""
        if self._method_is_fitted and type(self)._add_sites is not Harmonizer._add_sites:
            return ""
        kind = f"a {type(self).__name__} model" if self.active_ else "this model of one site"
        return f"No site can be added to {kind}: fit a new one on all the sites together."

    def _register_sites(self, cohort: Cohort, min_people: int) -> tuple[Cohort, np.ndarray]:
        """Add the cohort's sites to ``sites_`` and, if they have enough people, to ``modelled_sites_``.

        Returns the scans that the method may be fitted on, and their overall levels.
        """
        levels, sites = overall_levels(cohort.edges[self.modality], self.modality), cohort.scans["site"]
        self.levels_.add_sites(levels, sites)
        failed = self.levels_.failure_notes(levels, sites) != ""
        if failed.any():
            self.notes_.append(f"{FAILED_SCANS_NOTE}: {failed.sum()}.")
        n_people = people_by_site(cohort.scans[~failed])
        self.sites_ += cohort.sites
        self.modelled_sites_ += list(n_people.index[n_people >= min_people])
        small_sites = n_people.index[n_people < min_people]
        if len(small_sites):
            self.notes_.append(
                f"Only the overall level of {self.modality.upper()} was corrected at site "
                f"{listing(small_sites)}, with fewer than {min_people} people to fit on."
            )
        rows = ~failed & sites.isin(self.modelled_sites_).to_numpy()
        return cohort.take(rows), levels[rows]

    def _occurrence(self, data: Batch) -> np.ndarray:
        occurs, notes = edge_occurrence(data, self.modality)
        if self.active_:
            self.notes_ += notes
        return occurs

    def _aligned(self, cohort: Cohort) -> Cohort:
        """Check a cohort, and return this modality alone, with the regions in the order of the fit."""
        check_is_fitted(self)
        require_cohort(cohort)
        if self.modality not in cohort.edges:
            raise InputError(f"These scans have no {self.modality.upper()} to harmonize.")
        cohort.require_measure(self.modality, self.measure_)
        return replace(cohort, edges={self.modality: cohort.edges[self.modality]}).aligned_to(self.atlas_)

    def _batch(self, cohort: Cohort, covariates: np.ndarray, with_target: bool = False) -> Batch:
        """Convert a cohort for the method, and withhold the target unless the method may read it."""
        scans = cohort.scans
        if self.target is not None and not with_target:
            scans = scans.drop(columns=self.target, errors="ignore")
        sites = pd.Index(self.modelled_sites_).get_indexer(cohort.scans["site"])
        return Batch(cohort.edges[self.modality], sites, covariates, scans)

    def _adjusted_blocks(self, cohort: Cohort) -> Iterator[tuple[slice, Batch, np.ndarray, np.ndarray]]:
        """Apply the method to a block of scans at a time, to bound memory.

        Yields each block's rows, its scans, the level shifts of their sites, and the adjusted edges. Scans of
        the reference site are copied, and those of sites that are not modelled get only the level shift.
        """
        has_modality = cohort.has(self.modality)
        self.check_sites(cohort.scans[has_modality])
        covariates = (
            self.coder_.transform(cohort.scans) if self.transform_columns else np.empty((len(cohort), 0))
        )
        scans, shifts = self._batch(cohort, covariates), self.levels_.shifts(cohort.scans["site"])
        level_only = has_modality & (scans.sites < 0)
        stays = cohort.scans["site"].isin([self.reference_name, self.only_site_]).to_numpy()
        by_method = has_modality & ~level_only & ~stays & self.active_
        for rows in blocks(len(scans), self.atlas_.n_edges, self.block_cells):
            batch, to_shift, to_adjust = scans.take(rows), level_only[rows], by_method[rows]
            if to_adjust.all():
                adjusted = self._adjust(batch)
            else:
                adjusted = batch.edges.astype(float)
                adjusted[to_shift] = shift_levels(
                    batch.edges[to_shift], shifts[rows][to_shift], self.modality
                )
                if to_adjust.any():
                    adjusted[to_adjust] = self._adjust(batch.take(to_adjust))
            yield rows, batch, shifts[rows], adjusted
