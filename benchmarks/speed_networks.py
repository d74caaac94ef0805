"""A training step of the published graph autoencoder on simulated scans: dense products against ChebConv."""

from copy import deepcopy
from functools import partial

import numpy as np
import pandas as pd
import torch

from benchmarks._chebconv import EdgeListAutoencoder
from benchmarks._harness import best_time
from bids_connharm.core.device import mixed_precision
from bids_connharm.harmonization.autoencoders.augmentation import augmented
from bids_connharm.harmonization.autoencoders.network import SiteAutoencoder
from bids_connharm.harmonization.autoencoders.recipes import PAPER
from bids_connharm.harmonization.autoencoders.scaling import Scaling
from bids_connharm.harmonization.autoencoders.training import BATCH_SIZE, make_optimizer, step
from bids_connharm.harmonization.batch import Batch

N_REGIONS, N_SITES, DENSITY = 274, 4, 0.3
# ChebConv holds a message for each edge and channel: 1.5 GB in one layer at the full batch.
N_SCANS = BATCH_SIZE // 4


def simulated_scans(rng):
    shape = (N_SCANS, N_REGIONS * (N_REGIONS - 1) // 2)
    edges = np.ceil(rng.lognormal(3, 1.5, shape)) * (rng.random(shape) < DENSITY)
    sites = np.arange(N_SCANS) % N_SITES
    scans = pd.DataFrame({"participant_id": range(N_SCANS), "site": sites})
    return Batch(edges.astype(np.float32), sites, np.zeros((N_SCANS, 0)), scans)


def first_step(network, batch, precision):
    """The loss and gradient of a step from the network's weights, and a function that takes more steps."""
    network = deepcopy(network)
    work = partial(step, network, make_optimizer(network), batch, 1.0, precision)
    torch.manual_seed(0)
    loss = work()[0]
    return loss, torch.cat([weight.grad.flatten() for weight in network.parameters()]), work


def run():
    rng, recipe = np.random.default_rng(0), PAPER["gae"]
    data = simulated_scans(rng)
    torch.manual_seed(0)
    ours = SiteAutoencoder(recipe, Scaling.from_scans(data, recipe, None), N_REGIONS)
    peer = deepcopy(ours)
    peer.body = EdgeListAutoencoder(recipe, N_REGIONS)
    peer.load_state_dict(ours.state_dict())
    batch = augmented(ours, data, data, rng)
    single, mixed = torch.autocast("cpu", enabled=False), mixed_precision(torch.device("cpu"))
    contenders = {
        "ChebConv, float32": (peer, single, 0),
        "ChebConv, mixed precision": (peer, mixed, 0.25),
        "ours, float32": (ours, single, 1e-3),
        "ours, mixed precision (as trained)": (ours, mixed, 0.25),
    }
    rows, expected = [], None
    for name, (network, precision, tolerance) in contenders.items():
        loss, gradient, work = first_step(network, batch, precision)
        expected = expected or (loss, gradient)
        loss_error = abs(loss / expected[0] - 1).item()
        gradient_error = ((gradient - expected[1]).norm() / expected[1].norm()).item()
        assert max(loss_error, gradient_error) <= tolerance, f"{name} gives other results"
        seconds = best_time(work, 2 if network is peer else 10)
        rows.append((name, 1000 * seconds / N_SCANS, loss_error, gradient_error))
    table = pd.DataFrame(rows, columns=["network", "ms a graph", "loss error", "gradient error"])
    table.insert(
        2, "times faster than the best ChebConv", table["ms a graph"][:2].min() / table["ms a graph"]
    )
    return {f"gae training step, {N_REGIONS} regions, {DENSITY:.0%} dense, {N_SCANS} graphs": table}
