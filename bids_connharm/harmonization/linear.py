"""Linear regression of each edge on the acquisition parameters, or else on the site."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from bids_connharm.core.errors import InputError, listing
from bids_connharm.core.state import COVARIATE_EDGES, EDGES, SITE_EDGES, Array, Maybe, Part, Schema, State
from bids_connharm.harmonization.base import Harmonizer
from bids_connharm.harmonization.batch import Batch
from bids_connharm.harmonization.levels import overall_levels
from bids_connharm.harmonization.protocols import ProtocolCoder, usable_parameters
from bids_connharm.harmonization.regression import (
    covariate_slopes,
    describe_linear_scale,
    describe_support,
    edge_blocks,
    from_linear_scale,
    least_squares,
    reference_estimate,
    reference_support,
    shrink_unsupported,
    site_indicators,
    site_means,
    site_support,
    to_linear_scale,
)

DIFFUSION_PARAMETERS = ("bvalue", "voxel_size")  # the columns that SC is regressed on by default
NOTABLE_WEIGHT_RATIO = 2  # The user is warned if the total weights of two sites differ by more than this.


@dataclass(repr=False, eq=False)
class AcquisitionRegression(Harmonizer):
    """Linear regression on acquisition parameters, ``"linear"``.

    Each edge is regressed on the parameters of the sites' protocols, and each scan is shifted by the fitted
    difference between the reference protocol and its site's. Without parameters, site means are shifted. A
    shift cannot undo a factor, so avoid this method where the sites' total SC weights differ much.

    Parameters
    ----------
    modality, reference_site, covariates, target, fit_on, seed
        See :class:`Harmonizer`.
    acquisition : sequence of str, optional
        Numeric columns that describe each site's protocol, with one value for each site. By default, these
        are the keys of ``target_protocol``; without that, SC uses those of ``bvalue`` and ``voxel_size``
        that are known and differ between sites. Give an empty list to shift site means.
    target_protocol : dict of str to float, optional
        The protocol to harmonize to, in place of a ``reference_site``, such as
        ``{"bvalue": 3000, "voxel_size": 1.25}``. No site need have used it.

    Attributes
    ----------
    offsets_ : ndarray of shape (n_modelled_sites, n_edges)
        What is added to each site's weights or Fisher z.

    See Also
    --------
    Harmonizer : The methods and fitted attributes that all harmonizers have.

    References
    ----------
    Patel, J. et al. (2024). Modeling the impact of MRI acquisition bias on structural connectomes.
    *Network Neuroscience* 8(3), 623.
    """

    acquisition: Sequence[str] | None = None
    target_protocol: Mapping[str, float] | None = None

    description = "Each edge was regressed on site, and moved by the fitted difference [@patel2024]."

    method_state = State(
        protocols=("protocols_", Maybe(Part(ProtocolCoder))),
        offsets=("offsets_", SITE_EDGES),
    )

    # A fit stores one of these two as well, according to whether it used acquisition parameters.
    protocol_state = State(
        reference=("reference_", Array("n_directions")),
        effects=("effects_", Array("n_directions", "n_edges")),
    )

    site_mean_state = State(
        slopes=("slopes_", COVARIATE_EDGES),
        reference=("reference_", EDGES),
        reference_support=("reference_support_", EDGES),
    )

    def declared_state(self) -> Iterator[tuple[str, tuple[str, Schema]]]:
        yield from super().declared_state()
        if self.active_:
            yield from (self.protocol_state if self.protocols_ else self.site_mean_state).items()

    def _steps(self) -> Iterator[str]:
        if self.protocols_:
            products = " and their pairwise products" if self.protocols_.interactions_ else ""
            yield (
                f"Each edge was regressed on {', '.join(self.protocols_.parameters)}{products}, and moved by "
                "the fitted difference between protocols [@patel2024]."
            )
        else:
            yield self.description
        if self.target_protocol:
            settings = ", ".join(f"{name} {value:g}" for name, value in self.target_protocol.items())
            yield f"Scans were moved to the protocol with {settings}."
        yield describe_linear_scale(self.modality)
        yield from self._covariate_steps()
        if not self.protocols_ and (self.reference_support_ < 1).any():
            yield describe_support()

    def _fit(self, data: Batch) -> None:
        parameters = self._parameters(data.scans)
        self.protocols_ = ProtocolCoder(parameters).fit(data.scans) if parameters else None
        if self.protocols_:
            self._fit_protocols(data, self.protocols_)
        else:
            self._fit_site_means(data)
        ratio = np.exp(np.ptp([self.levels_.medians[site] for site in self.modelled_sites_]))
        if self.modality == "sc" and ratio > NOTABLE_WEIGHT_RATIO:
            self.notes_.append(
                f"Total weights differ {ratio:.1f}-fold between sites. The linear method shifts weights and "
                "does not rescale them, so much of this difference will remain: prefer another method."
            )

    def _add_sites(self, data: Batch) -> None:
        if self.protocols_:
            offsets = (self.reference_ - self.protocols_.transform(data.scans)) @ self.effects_
        else:
            means, _, support = self._site_means(data)
            offsets = shrink_unsupported(self.reference_ - means, support, self.reference_support_)
        self.offsets_: np.ndarray = np.vstack([self.offsets_, offsets])

    def _adjust(self, batch: Batch) -> np.ndarray:
        values = to_linear_scale(batch.edges, self.modality) + self.offsets_[batch.sites]
        return from_linear_scale(values, self.modality)

    def _parameters(self, scans: pd.DataFrame) -> list[str]:
        """The names of the acquisition parameters to regress on; none to shift site means."""
        if self.target_protocol and self.reference_site is not None:
            raise InputError("Give either a reference site or a target protocol, not both.")
        if self.acquisition is None and not self.target_protocol:
            return usable_parameters(scans, DIFFUSION_PARAMETERS if self.modality == "sc" else ())
        if self.acquisition is None:
            return list(self.target_protocol or ())
        parameters = [self.acquisition] if isinstance(self.acquisition, str) else list(self.acquisition)
        if self.target_protocol and set(self.target_protocol) != set(parameters):
            raise InputError(
                f"The target protocol gives {listing(self.target_protocol)}, but the acquisition parameters "
                f"are {listing(parameters) or 'none'}. Give one value for each."
            )
        return parameters

    def _fit_protocols(self, data: Batch, coder: ProtocolCoder) -> None:
        terms = coder.transform(data.scans)
        if self.target_protocol:
            self.reference_ = coder.code(pd.DataFrame([self.target_protocol], ["the target protocol"]))[0]
        else:
            site_sizes = site_indicators(data.sites).sum(0)[:, None]
            self.reference_ = reference_estimate(terms, site_sizes, self._reference_index)
        design = np.column_stack([np.ones(len(data)), terms[data.sites], data.covariates])
        parts = (to_linear_scale(data.edges[:, part], self.modality) for part in edge_blocks(data.edges))
        coefficients = np.hstack([least_squares(design, values) for values in parts])
        self.effects_ = coefficients[1 : 1 + len(self.reference_)]
        self.offsets_ = (self.reference_ - terms) @ self.effects_
        if self.target_protocol:  # The overall level, too, is to be that of the target protocol.
            predicted = from_linear_scale(coefficients[0] + self.reference_ @ self.effects_, self.modality)
            self.levels_.reference = float(overall_levels(predicted[None], self.modality)[0])
        self.notes_ += coder.notes_

    def _fit_site_means(self, data: Batch) -> None:
        membership = site_indicators(data.sites)
        parts = (to_linear_scale(data.edges[:, part], self.modality) for part in edge_blocks(data.edges))
        self.slopes_ = np.hstack([covariate_slopes(data.covariates, membership, values) for values in parts])
        means, counts, support = self._site_means(data)
        self.reference_ = reference_estimate(means, counts, self._reference_index)
        self.reference_support_ = reference_support(support, self._reference_index)
        self.offsets_ = shrink_unsupported(self.reference_ - means, support, self.reference_support_)
        self.notes_.append(
            f"No acquisition parameters were used for {self.modality.upper()}: site means were shifted."
        )

    def _site_means(self, data: Batch) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Each site's means less the covariate effects, the scans behind them, and their support."""
        membership = site_indicators(data.sites)
        means, counts = np.empty((2, membership.shape[1], data.edges.shape[1]))
        for part in edge_blocks(data.edges):
            values = to_linear_scale(data.edges[:, part], self.modality)
            residuals = values - data.covariates @ self.slopes_[:, part]
            means[:, part], counts[:, part] = site_means(membership, residuals)
        return means, counts, site_support(counts, membership.sum(0))
