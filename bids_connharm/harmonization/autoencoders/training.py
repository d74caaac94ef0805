"""The trainer of all three networks."""

import logging
import math
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from bids_connharm.core.device import mixed_precision, set_seed
from bids_connharm.core.errors import TrainingError
from bids_connharm.harmonization.autoencoders.augmentation import ScanSampler, TrainingBatch, augmented
from bids_connharm.harmonization.autoencoders.checkpoints import Checkpoint
from bids_connharm.harmonization.autoencoders.layers import reversal_strength
from bids_connharm.harmonization.autoencoders.network import SiteAutoencoder
from bids_connharm.harmonization.autoencoders.validation import ValidationLoss
from bids_connharm.harmonization.batch import Batch

logger = logging.getLogger(__name__)

BATCH_SIZE = 32
# The learning rate is multiplied by DECAY after PATIENCE epochs that lower the loss by less than the minimum.
DECAY, PATIENCE, MIN_IMPROVEMENT = 0.9, 5, 1e-5
MAX_LOSS_RATIO = 10  # Training has diverged if the loss exceeds this many times that of the first batch.

Record = dict[str, Any]  # one epoch's row of the training curves


def make_optimizer(network: SiteAutoencoder) -> torch.optim.Adam:
    """Adam, with one learning rate for the autoencoder and one for the site classifier and mapper."""
    site = [*network.classifier.parameters(), *network.mapper.parameters()]
    main = [parameter for parameter in network.parameters() if not any(parameter is other for other in site)]
    return torch.optim.Adam(
        [{"params": main, "lr": network.recipe.rate}, {"params": site, "lr": network.recipe.site_rate}],
        fused=True,
    )


def step(
    network: SiteAutoencoder,
    optimizer: torch.optim.Optimizer,
    batch: TrainingBatch,
    reversal: float,
    precision: torch.autocast,
) -> Tensor:
    """Take one optimizer step. Returns the batch's reconstruction loss, site loss and site accuracy."""
    with precision:
        decoded, logits = network(batch.scans, reversal)
    reconstruction = network.loss(decoded, batch.truth, batch.scored)
    site_loss = functional.cross_entropy(logits, batch.scans.sites)
    optimizer.zero_grad()
    (reconstruction + site_loss).backward()
    optimizer.step()
    accuracy = (logits.argmax(1) == batch.scans.sites).float().mean()
    return torch.stack([reconstruction, site_loss, accuracy]).detach()


def plateau_factor(losses: list[float]) -> float:
    """The factor on the learning rate after epochs with these losses."""
    factor, best, waited = 1.0, math.inf, 0
    for loss in losses:
        if loss < best - MIN_IMPROVEMENT:
            best, waited = loss, 0
        else:
            waited += 1
        if waited == PATIENCE:
            factor, waited = factor * DECAY, 0
    return factor


class Trainer:
    """Trains without the ``held_out`` scans, returns to the best epoch, and then fine-tunes on all scans.

    An epoch's random numbers and learning rate are computed from the seed and the history. A checkpoint
    therefore needs only the weights, Adam's moments and the history.
    """

    def __init__(self, network: SiteAutoencoder, data: Batch, held_out: np.ndarray, seed: int) -> None:
        self.network, self.recipe = network, network.recipe
        self.data, self.held_out, self.seed = data, held_out, seed
        self.optimizer = make_optimizer(network)
        self.device = network.standardizer.means.device
        self.precision = mixed_precision(self.device)
        self.validation_loss = ValidationLoss(data, held_out, seed) if held_out.any() else None
        # The best epoch is chosen among these first ones. The rest are for fine-tuning.
        self.n_selection_epochs = self.recipe.epochs - int(self.recipe.finishing * self.recipe.epochs)
        self.n_steps = math.ceil(max(len(data), self.recipe.draws_per_site * network.n_sites) / BATCH_SIZE)
        self.history: list[Record] = []
        self.best: dict[str, Tensor] = {}
        self.first_loss = math.nan

    def run(self, checkpoint: Checkpoint | None) -> list[Record]:
        """Train to the end, and return a record of each epoch."""
        n_epochs, name = self.recipe.epochs, self.recipe.architecture
        saved = checkpoint.load() if checkpoint else None
        if saved:
            self._restore(*saved)
            logger.info("Resuming %s after epoch %d of %d", name, len(self.history), n_epochs)
        for epoch in range(len(self.history), n_epochs):
            self.history.append(self._epoch(epoch))
            if epoch < self.n_selection_epochs:
                self._keep_if_best()
            if epoch + 1 == self.n_selection_epochs:
                self.network.load_state_dict(self.best)
                self.best = {}
            if checkpoint and (checkpoint.due or epoch + 1 == n_epochs):
                checkpoint.save(self._tensors(), {"history": self.history, "first_loss": self.first_loss})
            logger.info(f"Training {name}", extra={"progress": (epoch + 1, n_epochs)})
        return self.history

    def _epoch(self, epoch: int) -> Record:
        rng = np.random.default_rng([self.seed, epoch])
        set_seed(self.device, int(rng.integers(2**63)))
        selecting = epoch < self.n_selection_epochs
        sampler = ScanSampler(self.data, np.flatnonzero(~(self.held_out & selecting)))
        sites = rng.permutation(self.n_steps * BATCH_SIZE) % self.network.n_sites
        losses = [record["reconstruction_loss"] for record in self.history[: self.n_selection_epochs]]
        plateau = plateau_factor(losses)
        self.network.train()
        results = []
        for done, batch_sites in enumerate(sites.reshape(self.n_steps, BATCH_SIZE)):
            rate, reversal = self._schedule(epoch + done / self.n_steps, plateau)
            scans, others = (self.data.take(sampler.draw(batch_sites, rng)) for _ in range(2))
            batch = augmented(self.network, scans, others, rng)
            results.append(step(self.network, self.optimizer, batch, reversal, self.precision))
        if epoch == 0:
            self.first_loss = results[0][0].item()
        reconstruction, site_loss, accuracy = torch.stack(results).mean(0).tolist()
        self._require_stable(reconstruction, site_loss)
        validation_loss = math.nan
        if selecting and self.validation_loss:
            validation_loss = self.validation_loss(self.network)
        return {
            "epoch": epoch + 1,
            "reconstruction_loss": reconstruction,
            "site_loss": site_loss,
            "site_accuracy": accuracy,
            "validation_loss": validation_loss,
            "reversal_strength": reversal,
            "learning_rate": rate,
            "chosen": False,
        }

    def _schedule(self, epoch: float, plateau: float) -> tuple[float, float]:
        """Set the learning rates for a point in training. Returns the main one and the reversal strength."""
        recipe = self.recipe
        main, site = self.optimizer.param_groups
        factor = plateau
        if epoch >= self.n_selection_epochs:
            factor *= (recipe.epochs - epoch) / (recipe.epochs - self.n_selection_epochs)
        main["lr"], site["lr"] = factor * recipe.rate, factor * recipe.site_rate
        return main["lr"], recipe.reversal * reversal_strength(epoch / recipe.epochs)

    def _require_stable(self, reconstruction: float, site_loss: float) -> None:
        finite = all(tensor.isfinite().all() for tensor in self.network.state_dict().values())
        if not (finite and math.isfinite(site_loss) and reconstruction <= MAX_LOSS_RATIO * self.first_loss):
            raise TrainingError(
                f"Training {self.recipe.architecture} diverged in epoch {len(self.history) + 1}: the loss "
                f"went from {self.first_loss:.3g} to {reconstruction:.3g}, and no model was kept. Check the "
                "scans for extreme weights, or try another seed or method."
            )

    def _keep_if_best(self) -> None:
        """Keep the latest epoch if it is the best so far, or if nobody is held out."""
        *earlier, latest = self.history
        lowest = min((record["validation_loss"] for record in earlier), default=math.inf)
        if not earlier or self.validation_loss is None or latest["validation_loss"] < lowest:
            for record in self.history:
                record["chosen"] = record is latest
            self.best = {name: tensor.clone() for name, tensor in self.network.state_dict().items()}

    def _tensors(self) -> dict[str, Tensor]:
        """A checkpoint's tensors. Adam's moments are left out once training is complete."""
        groups = {"network": self.network.state_dict(), "best": self.best}
        if len(self.history) < self.recipe.epochs:
            groups |= {str(index): state for index, state in self.optimizer.state_dict()["state"].items()}
        return {f"{group}/{name}": tensor.cpu() for group in groups for name, tensor in groups[group].items()}

    def _restore(self, tensors: dict[str, Tensor], metadata: dict[str, Any]) -> None:
        groups: dict[str, dict[str, Tensor]] = {}
        for key, tensor in tensors.items():
            group, name = key.split("/")
            groups.setdefault(group, {})[name] = tensor
        self.network.load_state_dict(groups.pop("network"))
        self.best = groups.pop("best", {})
        self.history, self.first_loss = metadata["history"], metadata["first_loss"]
        moments = {int(index): state for index, state in groups.items()}
        self.optimizer.load_state_dict(self.optimizer.state_dict() | {"state": moments})
