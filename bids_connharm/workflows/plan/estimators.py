"""Estimators as their names and parameters, which is how nodes are given them."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from sklearn.base import BaseEstimator

from bids_connharm.config import OFF
from bids_connharm.core.edges import MODALITIES, Modality
from bids_connharm.core.errors import InputError, listing
from bids_connharm.diagnosis import make_classifier
from bids_connharm.diagnosis.base import Classifier
from bids_connharm.harmonization import HARMONIZERS, make_harmonizer
from bids_connharm.harmonization.base import Harmonizer
from bids_connharm.model import load_model

# The keyword arguments of make_harmonizer or make_classifier, which name the method too.
Spec = dict[str, Any]


@dataclass(frozen=True)
class HarmonizationOptions:
    """Which harmonizers to fit and compare. The fields are arguments of ``init_harmonization_wf``."""

    sc_harmonizer: str = OFF
    fc_harmonizer: str = OFF
    compare: Sequence[str] = ()
    reference_site: str | None = None
    covariates: Sequence[str] = ()
    target: str | None = None
    fit_on: Mapping[str, Any] | None = None
    protect: bool = False
    method_options: Mapping[str, Any] = field(default_factory=dict)
    seed: int = 0
    device: str = "auto"

    def specs(self) -> dict[Modality, list[Spec]]:
        """For each modality that is harmonized: the method in use, then those it is compared with."""
        unknown = [name for name in self.compare if name not in HARMONIZERS]
        if unknown:
            raise InputError(
                f"There is no harmonizer {listing(unknown)}. Choose from {listing(HARMONIZERS)}."
            )
        specs = {}
        for modality, method in zip(MODALITIES, (self.sc_harmonizer, self.fc_harmonizer), strict=True):
            if method != OFF:
                others = [n for n in self.compare if modality in resolve_name(HARMONIZERS[n]).modalities]
                specs[modality] = [self._spec(modality, name) for name in dict.fromkeys([method, *others])]
        used = {spec["method"] for methods in specs.values() for spec in methods}
        unused = [name for name in self.compare if name not in used]
        if specs and unused:
            raise InputError(
                f"{listing(unused)} cannot harmonize {' or '.join(specs).upper()}. Compare others."
            )
        self._check_protect([methods[0] for methods in specs.values()])
        return specs

    def specs_in_use(self) -> list[Spec]:
        return [methods[0] for methods in self.specs().values()]

    def _check_protect(self, specs: list[Spec]) -> None:
        if not self.protect:
            return
        if not self.target:
            raise InputError("There is no target to protect. Name one with --target, or drop --protect.")
        lacking = [spec["method"] for spec in specs if spec["target"] and "protect" not in spec]
        if lacking:
            raise InputError(
                f"--protect is not an option of the harmonizer {lacking[0]}. Drop it, or use the default."
            )

    def _spec(self, modality: Modality, method: str) -> Spec:
        target = None if (modality, self.target) == ("sc", "task") else self.target  # SC has no task.
        options = {**self.method_options, "device": self.device}
        if self.protect and target:
            options["protect"] = True
        return {
            "modality": modality,
            "method": method,
            "reference_site": self.reference_site,
            "covariates": self.covariates,
            "target": target,
            "fit_on": self.fit_on,
            "seed": self.seed,
            **accepted_options(make_harmonizer(modality, method), options),
        }


def classifier_specs(
    names: Sequence[str], target: str, options: Mapping[str, Any], seed: int, device: str
) -> list[Spec]:
    """The main classifier, then its baselines. Each gets those of the ``options`` that it has."""
    options = {**options, "device": device}
    return [
        {"name": name, "target": target, "seed": seed, **accepted_options(make_classifier(name), options)}
        for name in dict.fromkeys(names)
    ]


def accepted_options(estimator: BaseEstimator, options: Mapping[str, Any]) -> dict[str, Any]:
    """Those of the options that the estimator has."""
    parameters = estimator.get_params(deep=False)
    return {name: value for name, value in options.items() if name in parameters}


def unused_options(options: Iterable[str], specs: Sequence[Spec]) -> list[str]:
    """Those of the options that none of the estimators has."""
    return [name for name in options if not any(name in spec for spec in specs)]


def may_use_gpu(spec: Spec) -> bool:
    """Whether fitting the estimator takes a GPU, if there is one. The default mixer waits to be told to."""
    device = spec.get("device")
    return device == "cuda" or (device == "auto" and spec.get("name") != "mixer")


def build_harmonizers(specs: Iterable[Spec], checkpoint_dir: str | None = None) -> list[Harmonizer]:
    """Unfitted harmonizers. Those that train a network keep their checkpoints in ``checkpoint_dir``."""
    harmonizers = [make_harmonizer(**spec) for spec in specs]
    for harmonizer in harmonizers:
        harmonizer.set_params(**accepted_options(harmonizer, {"checkpoint_dir": checkpoint_dir}))
    return harmonizers


def build_classifiers(
    specs: Sequence[Spec], pretrained_dir: str | Path | None = None
) -> dict[str, Classifier]:
    """Unfitted classifiers by name. The first starts from the one saved in ``pretrained_dir``, if given."""
    main, *baselines = specs
    if pretrained_dir:
        pretrained = load_model(pretrained_dir).classifier
        if pretrained is None:
            raise InputError(f"The model in {pretrained_dir} has no classifier to start from.")
        main = main | {"pretrained": pretrained}
    return {spec["name"]: make_classifier(**spec) for spec in [main, *baselines]}
