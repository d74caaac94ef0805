"""The scattering mixer as a neural network: its inputs, its training and its explanations."""

from collections.abc import Iterator
from copy import deepcopy
from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from bids_connharm.core.cohort import Cohort
from bids_connharm.core.correlations import spectral
from bids_connharm.core.device import deterministic, seeded
from bids_connharm.core.edges import blocks, to_matrices
from bids_connharm.core.errors import InputError, TrainingError
from bids_connharm.core.state import Array, DictOf, Part, State
from bids_connharm.diagnosis.features import positive_definite_fc
from bids_connharm.diagnosis.mixer.base import BaseMixer
from bids_connharm.diagnosis.mixer.explanations import (
    attention_tables,
    coupling_tables,
    edge_patterns,
    edge_table,
    long_table,
)
from bids_connharm.diagnosis.mixer.paper_network import (
    MaximaNetwork,
    MixerNetwork,
    attention,
    first_scales,
    prior_sd,
)
from bids_connharm.diagnosis.mixer.wavelets import ConnectomeTemplate, Harmonics, profile_similarity
from bids_connharm.diagnosis.network import NetworkClassifier
from bids_connharm.diagnosis.ridge import LinearHead
from bids_connharm.diagnosis.site_offsets import HeldOutScores
from bids_connharm.diagnosis.target import TrainingLabels

MAX_LAYER_SCANS = 1000  # to train the layers on, since the loss is cubic in them. The head is fitted on all.
ADAM_BETAS = (0.3, 0.9)  # Every step has the exact gradient, so there is no noise to average out.


@dataclass(repr=False, eq=False)
class PaperMixer(BaseMixer, NetworkClassifier):
    """The scattering mixer of Dan et al., a neural network that is trained end to end (``"mixer-paper"``).

    FC is filtered by heat wavelets of each person's own SC, with learned scales and attention, and pooled
    over graph frequencies. An SPD layer, the matrix logarithm and a linear head follow. The head also reads
    SC, and its regional coupling with FC. It is always the ridge solution, and the layers are trained on its
    errors for people whom it leaves out.

    See :class:`Classifier` for the other parameters, the methods and the other attributes.

    Parameters
    ----------
    pretrained : PaperMixer, optional
        A fitted model with the same regions and ``layers``, and any target. Training starts from its
        scattering layers and branch weights, with a new head that also reads its scores. Cloning keeps it
        fitted.
    layers : int, default 1
        The number of scattering layers.
    epochs : int, default 5
        The maximum number of gradient steps, each on all training scans. With 0, only the head is fitted.
    patience : int, default 3
        Training stops after this many epochs without a lower loss.
    batch_size : int, default 8
        The number of scans that pass the layers at once. It sets the memory needed, not the result.
    learning_rate : float, default 0.5
        The step size of Adam, in standard deviations of each parameter's prior.
    weight_decay : float, default 1.0
        The weight of that prior, which holds the parameters near their starting values.
    device : {"auto", "cpu", "cuda"}, default "auto"
        Where the network runs. ``"auto"`` is a GPU if torch can compute on one.

    Attributes
    ----------
    best_epoch_ : int
        The number of steps after which the loss was lowest. Those weights were kept.

    References
    ----------
    Dan, T., Wei, Z., Kim, W. H. and Wu, G. (2024). Exploring the enigma of neural dynamics through a
    scattering-transform mixer landscape for Riemannian manifold. International Conference on Machine
    Learning.
    """

    layers: int = 1
    epochs: int = 5
    patience: int = 3
    batch_size: int = 8
    learning_rate: float = 0.5
    weight_decay: float = 1.0

    description = (
        "The model was a neural network adapted from the scattering mixer [@dan2024]. Connectivity "
        "was filtered by heat wavelets [@hammond2011] of each person's structural graph (without one, of the "
        "mean functional graph), with learned scales and attention, and pooled over frequencies by sum and "
        "maximum. An SPD layer [@huang2017] and the matrix logarithm led to a ridge head, which also read "
        "structural connectivity and its coupling with function, where available. The layers were trained on "
        "the head's errors for each training person or family that it left out."
    )

    state = State(
        NetworkClassifier.state,
        template=("template_", Part(ConnectomeTemplate)),
        edge_patterns=("edge_patterns_", DictOf(Array("n_outputs", "n_edges"))),
    )

    def _fit(self, cohort: Cohort, labels: TrainingLabels) -> HeldOutScores:
        if min(self.layers, self.patience, self.batch_size) < 1 or self.epochs < 0:
            raise InputError(
                "The mixer needs layers, patience and batch_size of 1 or more, and epochs of 0 or more."
            )
        cohort = self._fit_template(cohort, labels)
        n_incomplete = sum(int((~cohort.has(modality)).sum()) for modality in self.modalities_)
        if n_incomplete:
            self.notes_.append(f"{n_incomplete} scans lack SC or FC; it is imputed with the training mean.")
        device = self._device()
        with deterministic(device), seeded(device, self.seed):
            scores = self._fit_network(self._starting_network().to(device), cohort, labels)
        self.edge_patterns_ = edge_patterns(cohort, scores.fitted, labels)
        return scores

    def _fit_network(self, network: MixerNetwork, cohort: Cohort, labels: TrainingLabels) -> HeldOutScores:
        rows = self._layer_rows(labels)
        inputs = self._tensors(cohort.take(rows))
        with torch.no_grad():
            total = sum(network.scatter(*batch[:3]).sum(0) for batch in self._batches(inputs))
            network.centre_on(torch.as_tensor(total) / len(rows))
        features = self._train(network, inputs, labels.take(rows))
        if len(rows) < len(cohort):
            self.notes_.append(f"The layers were trained on {len(rows)} scans, and the head on all.")
            with torch.no_grad():
                features = torch.cat([network.features(*batch) for batch in self._cohort_batches(cohort)])
        return self._fit_head(network, features, labels)

    def _starting_network(self) -> MixerNetwork:
        network = self._new_network()
        if self.pretrained is not None:
            if self.pretrained.layers != self.layers:
                raise InputError(
                    f"The pretrained model has {self.pretrained.layers} scattering layers, not "
                    f"{self.layers}. Set layers to the same number."
                )
            network.start_from(
                {name: torch.tensor(value) for name, value in self.pretrained.weights_.items()}
            )
        return network

    def _layer_rows(self, labels: TrainingLabels) -> np.ndarray:
        """All scans or, in a large study, those of people and families in random order, up to the limit."""
        rank = np.random.default_rng(self.seed).permutation(labels.groups.max() + 1)[labels.groups]
        return np.sort(np.argsort(rank, kind="stable")[:MAX_LAYER_SCANS])

    def _train(self, network: MixerNetwork, inputs: list[Tensor], labels: TrainingLabels) -> Tensor:
        """Leave the network at its lowest loss, the prior included, and return its features there."""
        priors = [
            (value, value.detach().clone(), prior_sd(name, self.pretrained is not None))
            for name, value in network.named_parameters()
        ]
        # With this eps, Adam's step is proportional to a weak gradient, and limited only for a strong one.
        groups = [{"params": value, "lr": self.learning_rate * sd, "eps": 1 / sd} for value, _, sd in priors]
        optimizer = torch.optim.Adam(groups, betas=ADAM_BETAS)
        best_loss = np.inf
        for epoch in range(self.epochs + 1):
            features = self._features(network, inputs)
            distance = sum(((value - start) / sd).square().sum() for value, start, sd in priors)
            loss = network.held_out_loss(features, labels) + self.weight_decay * distance / 2
            if not loss.isfinite():
                raise TrainingError(f"The training of {self.name} diverged. Lower its learning_rate.")
            if loss.item() < best_loss:
                best_loss, self.best_epoch_ = loss.item(), epoch
                best_state, best_features = deepcopy(network.state_dict()), features.detach()
            if epoch == min(self.epochs, self.best_epoch_ + self.patience):
                break
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        network.load_state_dict(best_state)
        return best_features

    @torch.no_grad()
    def _fit_head(self, network: MixerNetwork, features: Tensor, labels: TrainingLabels) -> HeldOutScores:
        design, factors = network.design(features)
        scaled = design.cpu().numpy()
        head, solution = LinearHead.fit(scaled, labels)
        network.set_head(factors[:, None] * factors.new_tensor(head.weights), factors.new_tensor(head.offset))
        self.weights_ = {name: value.cpu().numpy() for name, value in network.state_dict().items()}
        return HeldOutScores(solution.held_out, head.scores(scaled), labels)

    def _features(self, network: MixerNetwork, inputs: list[Tensor]) -> Tensor:
        """Each batch is computed again for its gradient, so that memory does not grow with the study."""
        return torch.cat(
            [checkpoint(network.features, *batch, use_reentrant=False) for batch in self._batches(inputs)]
        )

    def _batches(self, inputs: list[Tensor]) -> Iterator[list[Tensor]]:
        device = self._device()
        for batch in zip(*(tensor.split(self.batch_size) for tensor in inputs), strict=True):
            yield [tensor.to(device) for tensor in batch]

    def _cohort_batches(self, cohort: Cohort) -> Iterator[list[Tensor]]:
        for rows in blocks(len(cohort), len(cohort.atlas) ** 2):
            yield from self._batches(self._tensors(cohort.take(rows)))

    def _inputs(self, cohort: Cohort) -> list[np.ndarray]:
        """The signals and harmonics, and then the features of the branches "structure" and "coupling"."""
        template = self.template_
        graphs = template.graphs(cohort)
        has_sc = "sc" in self.modalities_
        harmonics = Harmonics.from_graphs(graphs if has_sc else graphs[:1])
        rows = np.arange(len(cohort)) if has_sc else np.zeros(len(cohort), int)
        inputs = [template.signals(cohort), harmonics.eigenvalues[rows], harmonics.eigenvectors[rows]]
        if has_sc:
            inputs.append(graphs - template.graph)
        if has_sc and template.fc is not None:
            whitener = spectral(positive_definite_fc(template.fc), lambda eigenvalues: eigenvalues**-0.5)
            fc = whitener @ to_matrices(np.nan_to_num(cohort.edges["fc"] - template.fc)) @ whitener
            inputs.append(np.nan_to_num(profile_similarity(to_matrices(graphs - template.graph), fc)))
        return inputs

    def _new_network(self) -> MixerNetwork:
        n_branches = len(self.modalities_) + ("sc" in self.modalities_)
        return MixerNetwork(len(self.atlas_), self.layers, n_branches, self._n_outputs)

    def _build_module(self) -> nn.Module:
        if "spd_layer" in self.weights_:
            return self._new_network()
        return MaximaNetwork(len(self.atlas_), self.layers, self._n_outputs)

    @torch.no_grad()
    def _explain(self, cohort: Cohort) -> dict[str, pd.DataFrame]:
        network = self._fitted_module()
        regions, frequencies = attention(network).double().cpu().numpy()
        tables = attention_tables(cohort, regions, frequencies) | coupling_tables(cohort, self.template_)
        if isinstance(network, MixerNetwork):
            outputs = self.classes_.tolist() or [self.target]
            tables["edge_pattern"] = edge_table(self.edge_patterns_, cohort.regions, outputs)
            weights = network.branch_weights().double().cpu().numpy()
            tables["branch_weight"] = long_table(weights**2, branch=np.array(list(network.log_weights)))
        scans = np.flatnonzero(self._has_input(cohort))
        if len(scans):
            batches = self._cohort_batches(cohort.take(scans))
            scales = torch.cat([first_scales(network, *batch[:3]) for batch in batches]).cpu().numpy()
            tables["wavelet_scale"] = long_table(scales, scan=scans, side=np.array(["columns", "rows"]))
        return tables
