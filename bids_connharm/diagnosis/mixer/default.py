"""The default classifier: one ridge head on SC, and on FC filtered by the person's own wavelets."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import pandas as pd

from bids_connharm.core.cohort import Cohort
from bids_connharm.core.state import OneOf, Part, State
from bids_connharm.diagnosis.mixer import stacked
from bids_connharm.diagnosis.mixer.base import BaseMixer
from bids_connharm.diagnosis.mixer.branches import has_branch
from bids_connharm.diagnosis.mixer.explanations import coupling_tables, long_table
from bids_connharm.diagnosis.mixer.head import JointHead
from bids_connharm.diagnosis.mixer.wavelets import ConnectomeTemplate
from bids_connharm.diagnosis.site_offsets import HeldOutScores
from bids_connharm.diagnosis.target import TrainingLabels

_TANGENT = "in the tangent space [@varoquaux2010], with the Cayley transform in place of the logarithm"
_FEATURES = {
    ("sc", "fc"): (
        "The model was an adaptation of the scattering mixer [@dan2024]. Functional connectivity was "
        f"filtered with heat wavelets [@hammond2011] of each person's structural graph and taken {_TANGENT}. "
        "One ridge model was fitted to these features and the square roots of the structural weights, with "
        "regional structure-function coupling added where that clearly helped."
    ),
    ("fc",): f"The model was a ridge regression on functional connectivity {_TANGENT}.",
    ("sc",): "The model was a ridge regression on the square roots of the structural weights.",
}
_FIT = (
    "It {}was tuned on held-out training people or families. Connections were ranked by their {}correlation "
    "with its scores [@haufe2014]."
)


@dataclass(repr=False, eq=False)
class Mixer(BaseMixer):
    """The default classifier (``"mixer"``): a scattering mixer with one linear head on SC and FC.

    Heat wavelets of each person's own SC filter their FC. One ridge regression is fitted to the result and to
    SC together, allowing for each site's case mix. It also takes each region's coupling of SC and FC, if that
    clearly lowers the error on held-out people. The model works with SC or FC alone, and on scans that lack
    one of them.

    See :class:`Classifier` for the other parameters, the methods and the other attributes.

    Parameters
    ----------
    pretrained : Mixer, optional
        A fitted model with the same regions and any target. Its scores become further features. Cloning keeps
        it fitted.
    device : {"auto", "cpu", "cuda"}, default "auto"
        Where the features are computed. ``"auto"`` is the CPU, since the model has no network to train.

    Attributes
    ----------
    head_ : object
        The linear model. ``head_.weights`` holds an array of shape (n_features, n_outputs) for each of the
        branches ``"structure"``, ``"function"`` and ``"coupling"`` that the study has. To see which
        connections matter, use :meth:`~Classifier.explain` instead.

    See Also
    --------
    PaperMixer : The published network, from which this model is adapted.

    References
    ----------
    Dan, T., Wei, Z., Kim, W. H. and Wu, G. (2024). Exploring the enigma of neural dynamics through a
    scattering-transform mixer landscape for Riemannian manifold. International Conference on Machine
    Learning.

    Hammond, D. K., Vandergheynst, P. and Gribonval, R. (2011). Wavelets on graphs via spectral graph theory.
    Applied and Computational Harmonic Analysis, 30, 129-150.

    Haufe, S., Meinecke, F., Görgen, K., Dähne, S., Haynes, J.-D., Blankertz, B. and Bießmann, F. (2014). On
    the interpretation of weight vectors of linear models in multivariate neuroimaging. NeuroImage, 87,
    96-110.
    """

    device: str = "auto"

    one_modality_notes: ClassVar[dict[str, str]] = {
        "fc": "Without SC, the mixer has no wavelets: it is a ridge model of FC in the tangent space.",
        "sc": "Without FC, the mixer has nothing to filter: it is a ridge model of SC.",
    }

    state = State(
        BaseMixer.state,
        template=("template_", Part(ConnectomeTemplate)),
        head=("head_", OneOf(joint=JointHead, stacked=stacked.StackedHead)),
    )

    @property
    def description(self) -> str:  # type: ignore[override]
        """The methods text, for the modalities that the model uses."""
        if isinstance(getattr(self, "head_", None), stacked.StackedHead):
            return stacked.DESCRIPTION
        has_one_site = self.__sklearn_is_fitted__() and len(self.calibrated_sites) == 1
        fit = (
            _FIT.format("", "")
            if has_one_site
            else _FIT.format("allowed for each site's case mix, and ", "within-site ")
        )
        return f"{_FEATURES[tuple(getattr(self, 'modalities_', self.modalities))]} {fit}"

    def _fit(self, cohort: Cohort, labels: TrainingLabels) -> HeldOutScores:
        cohort = self._fit_template(cohort, labels)
        has_input = self._has_input(cohort)  # False for a scan whose only modality was just dropped.
        cohort, labels = cohort.take(has_input), labels.take(has_input).rebalanced()
        n_incomplete = sum(int((~cohort.has(modality)).sum()) for modality in self.modalities_)
        if n_incomplete:
            self.notes_.append(f"{n_incomplete} scans lack SC or FC; the mixer uses only what each one has.")
        pretrained = {} if self.pretrained is None else self.pretrained.head_.weights
        self.head_, scores = JointHead.fit(cohort, labels, self.template_, pretrained, self.device)
        return scores

    def _raw_scores(self, cohort: Cohort) -> np.ndarray:
        return self.head_.scores(cohort, self.template_, self.device)

    def _explain(self, cohort: Cohort) -> dict[str, pd.DataFrame]:
        outputs = self.classes_.tolist() or [self.target]
        tables = self.head_.tables(cohort, outputs) | coupling_tables(cohort, self.template_)
        if "regional_coupling" in tables:
            scans = np.flatnonzero(has_branch(cohort, "coupling"))
            coupling = self.head_.coupling(cohort.take(scans), self.template_, self.device)
            table = long_table(coupling, scan=scans, region=np.array(cohort.regions))
            measured = tables["regional_coupling"]["value"].notna()  # neither missing nor isolated
            tables["individual_coupling"] = table.assign(value=table["value"].where(measured))
        return tables
