"""Training batches, drawn on the fly and augmented by mixing the edges of two scans of one site."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from bids_connharm.core.folds import person_weights
from bids_connharm.harmonization.autoencoders.network import SiteAutoencoder
from bids_connharm.harmonization.autoencoders.scaling import NetworkInput
from bids_connharm.harmonization.batch import Batch


class TrainingBatch(NamedTuple):
    """A network's input, the edges that it should output, and a mask of those that enter the loss."""

    scans: NetworkInput
    truth: Tensor
    scored: Tensor


class ScanSampler:
    """Draws from the scans ``rows``, with equal chances for the people of a site."""

    def __init__(self, data: Batch, rows: np.ndarray) -> None:
        weights, sites = person_weights(data.scans.iloc[rows]), data.sites[rows]
        order = np.argsort(sites, kind="stable")
        self.rows = rows[order]
        # The cumulative probabilities of all sites in one array: those of site k run from k to k + 1.
        self.bounds = np.cumsum((weights / np.bincount(sites, weights)[sites])[order])

    def draw(self, sites: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Draw one scan for each entry of ``sites``, and return their rows."""
        return self.rows[np.searchsorted(self.bounds, sites + rng.uniform(1e-9, 1 - 1e-9, len(sites)))]


def augmented(
    network: SiteAutoencoder, batch: Batch, others: Batch, rng: np.random.Generator
) -> TrainingBatch:
    """Replace a random half of each scan's edges by those of its partner in ``others``."""
    scans = network.standardizer(batch)
    replaced = torch.from_numpy(rng.integers(2, size=batch.edges.shape, dtype=bool)).to(scans.values.device)
    mixed = scans.mixed(network.standardizer(others), replaced)
    if network.recipe.denoising:
        return TrainingBatch(mixed, scans.values, scans.known & replaced)
    return TrainingBatch(mixed, mixed.values, mixed.known)
