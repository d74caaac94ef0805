"""The base class of the classifiers that are neural networks, with their training loop."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import ceil

import numpy as np
import torch
from torch import nn

from bids_connharm.core.cohort import Cohort
from bids_connharm.core.device import deterministic, resolve_device, seeded
from bids_connharm.core.edges import blocks
from bids_connharm.core.errors import InputError, TrainingError
from bids_connharm.core.state import VALUE, State, Weights
from bids_connharm.diagnosis.base import Classifier
from bids_connharm.diagnosis.calibration import calibrate
from bids_connharm.diagnosis.site_offsets import HeldOutScores
from bids_connharm.diagnosis.target import TrainingLabels

MAX_GRADIENT_NORM = 5.0  # Longer gradients are scaled down to this.


@dataclass(repr=False, eq=False)
class NetworkClassifier(Classifier):
    """A torch module that is trained with AdamW and early stopping.

    A subclass implements ``_inputs`` and ``_build_module``, and ``_fit_inputs`` if it needs to.

    Parameters
    ----------
    epochs : int, default 100
        The maximum number of passes over the training scans. A fifth of the training people form a
        validation set, and the epoch with their lowest loss after calibration is kept.
    patience : int, default 20
        Training stops after this many epochs without a lower validation loss.
    batch_size : int, default 16
        The maximum number of scans in a batch.
    learning_rate : float
        The step size of AdamW. Each class has its own default.
    weight_decay : float, default 0.01
        The weight decay of AdamW.
    device : {"auto", "cpu", "cuda"}, default "auto"
        Where the network runs. ``"auto"`` is a GPU if torch can compute on one.

    Attributes
    ----------
    weights_ : dict of str to numpy.ndarray
        The module's state at the epoch with the lowest validation loss.
    best_epoch_ : int
        That epoch, counted from one.
    """

    epochs: int = 100
    patience: int = 20
    batch_size: int = 16
    learning_rate: float = 1e-3
    weight_decay: float = 1e-2
    device: str = "auto"

    state = State(
        Classifier.state,
        best_epoch=("best_epoch_", VALUE),
        weights=("weights_", Weights()),
    )

    def _fit_inputs(self, cohort: Cohort) -> None:
        """Learn from the training scans whatever ``_inputs`` needs, such as means."""

    def _inputs(self, cohort: Cohort) -> Sequence[np.ndarray]:
        """The arguments of the module, each with a row a scan."""
        raise NotImplementedError

    def _build_module(self) -> nn.Module:
        """An untrained module that gives scores of shape (n_scans, n_outputs)."""
        raise NotImplementedError

    def _penalty(self, module: nn.Module) -> torch.Tensor | float:
        """What is added to the loss of the batch that the module has just scored."""
        return 0.0

    def check_state(self) -> None:
        """Check that the loaded weights fit the architecture."""
        self._module_with_weights()

    @property
    def _n_outputs(self) -> int:
        return len(self.prior_)

    def _fit(self, cohort: Cohort, labels: TrainingLabels) -> HeldOutScores:
        if min(self.epochs, self.patience, self.batch_size) < 1:
            raise InputError("A network's epochs, patience and batch_size must each be at least 1.")
        device = self._device()
        self._fit_inputs(cohort)
        train, validation = labels.validation_split(self.seed)
        train_inputs, validation_inputs = (self._tensors(cohort.take(rows)) for rows in (train, validation))
        train_labels, validation_labels = (labels.take(rows).within_sites() for rows in (train, validation))
        best_loss = np.inf
        with deterministic(device), seeded(device, self.seed):
            module = self._build_module().to(device)
            optimizer = torch.optim.AdamW(
                module.parameters(), self.learning_rate, weight_decay=self.weight_decay
            )
            for epoch in range(1, self.epochs + 1):
                self._train_epoch(module, optimizer, train_inputs, train_labels)
                scores = self._module_scores(module, validation_inputs)
                _, loss = calibrate(scores, validation_labels)
                if epoch == 1 or loss < best_loss:
                    best_loss, best_scores, self.best_epoch_ = loss, scores, epoch
                    self.weights_ = {
                        name: value.cpu().numpy().copy() for name, value in module.state_dict().items()
                    }
                elif epoch - self.best_epoch_ >= self.patience:
                    break
        return HeldOutScores.from_validation_set(best_scores, best_scores, labels.take(validation))

    def _raw_scores(self, cohort: Cohort) -> np.ndarray:
        module = self._fitted_module()
        parts = (cohort.take(rows) for rows in blocks(len(cohort), len(cohort.atlas) ** 2))
        with deterministic(self._device()):
            return np.concatenate([self._module_scores(module, self._tensors(part)) for part in parts])

    def _device(self) -> torch.device:
        return resolve_device(self.device, self.name)

    def _fitted_module(self) -> nn.Module:
        """The trained module on its device, ready to predict."""
        return self._module_with_weights().to(self._device()).eval()

    def _module_with_weights(self) -> nn.Module:
        with torch.random.fork_rng([]):  # Building a module draws random numbers; keep the user's state.
            module = self._build_module()
        module.load_state_dict({name: torch.tensor(value) for name, value in self.weights_.items()})
        return module

    def _tensors(self, cohort: Cohort) -> list[torch.Tensor]:
        """The inputs in single precision, on the CPU; batches are moved to the device one at a time."""
        parts = [
            [torch.tensor(array, dtype=torch.float32) for array in self._inputs(cohort.take(rows))]
            for rows in blocks(len(cohort), len(cohort.atlas) ** 2)
        ]
        return [torch.cat(pieces) for pieces in zip(*parts, strict=True)]

    def _train_epoch(
        self,
        module: nn.Module,
        optimizer: torch.optim.Optimizer,
        inputs: list[torch.Tensor],
        labels: TrainingLabels,
    ) -> None:
        module.train()
        n_batches = ceil(len(labels) / self.batch_size)
        for rows in torch.randperm(len(labels)).tensor_split(n_batches):
            scores = _forward_batch(module, inputs, rows)
            batch = labels.take(rows.numpy())
            values, weights = scores.new_tensor(batch.values), scores.new_tensor(batch.weights)
            losses = (scores - values) ** 2 if labels.continuous else -values * scores.log_softmax(1)
            optimizer.zero_grad()
            ((losses.sum(1) * weights).mean() + self._penalty(module)).backward()
            gradient_norm = nn.utils.clip_grad_norm_(module.parameters(), MAX_GRADIENT_NORM)
            if not gradient_norm.isfinite():
                raise TrainingError(f"The training of {self.name} diverged. Lower its learning_rate.")
            optimizer.step()

    def _module_scores(self, module: nn.Module, inputs: list[torch.Tensor]) -> np.ndarray:
        module.eval()
        with torch.no_grad():
            batches = torch.arange(len(inputs[0])).split(self.batch_size)
            scores = torch.cat([_forward_batch(module, inputs, rows) for rows in batches])
        return scores.double().cpu().numpy()


def _forward_batch(module: nn.Module, inputs: list[torch.Tensor], rows: torch.Tensor) -> torch.Tensor:
    device = next(module.parameters()).device
    return module(*(tensor[rows].to(device) for tensor in inputs))
