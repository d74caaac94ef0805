"""The validation loss by which the best epoch is chosen. It needs no travelling subjects."""

import numpy as np
import pandas as pd
import torch

from bids_connharm.core.edges import blocks
from bids_connharm.core.folds import family_groups, grouped_folds
from bids_connharm.harmonization.autoencoders.augmentation import ScanSampler, augmented
from bids_connharm.harmonization.autoencoders.network import SiteAutoencoder, edge_error
from bids_connharm.harmonization.batch import Batch

# One fold is held out: an eighth of the people or, in a large study, about this many scans.
MIN_FOLDS, MAX_HELD_OUT = 8, 128
MIN_PEOPLE_TO_TRAIN = 4  # Nobody is held out from a site that would have fewer left.
EVALUATION_BATCH_SIZE = 32


def hold_out(scans: pd.DataFrame, seed: int) -> np.ndarray:
    """Mark the validation scans: the fold of whole families that has the most travelling subjects' scans."""
    held_out, families = np.zeros(len(scans), bool), family_groups(scans)
    folds = grouped_folds(scans, max(MIN_FOLDS, len(scans) // MAX_HELD_OUT), seed)
    paired = np.isin(np.arange(len(scans)), paired_rows(scans))
    held_out[max((rows for _, rows in folds), key=lambda rows: paired[rows].sum())] = True
    n_left = scans[~held_out].groupby("site")["participant_id"].nunique()
    at_small_site = scans["site"].map(n_left).fillna(0).to_numpy() < MIN_PEOPLE_TO_TRAIN
    return held_out & ~np.isin(families, families[at_small_site])


def paired_rows(scans: pd.DataFrame) -> np.ndarray:
    """Positions, of shape (n_pairs, 2), of one person's scans from one visit at two sites, in both orders."""
    keys = [column for column in ("participant_id", "visit") if column in scans]
    table = scans[[*keys, "site"]].assign(row=range(len(scans))).dropna().drop_duplicates([*keys, "site"])
    pairs = table.merge(table, on=keys)
    return pairs.loc[pairs["site_x"] != pairs["site_y"], ["row_x", "row_y"]].to_numpy()


class ValidationLoss:
    """Scores a network on the held-out scans, by the sum of three mean absolute errors.

    They are the reconstruction error, the distance of each site's harmonized mean from the reference mean,
    and, for travelling subjects, the error of moving one of their scans to the site of another.
    """

    def __init__(self, data: Batch, held_out: np.ndarray, seed: int) -> None:
        self.data, self.rows, self.seed = data, np.flatnonzero(held_out), seed
        self.partners = ScanSampler(data, np.flatnonzero(~held_out))
        self.pairs = self.rows[paired_rows(data.scans[held_out])]

    @torch.no_grad()
    def __call__(self, network: SiteAutoencoder) -> float:
        network.eval()
        return self._reconstruction_error(network) + self._site_gap(network) + self._paired_error(network)

    def _reconstruction_error(self, network: SiteAutoencoder) -> float:
        rng, total = np.random.default_rng(self.seed), 0.0  # the same masks in every epoch
        for rows in _chunks(self.rows):
            batch = self.data.take(rows)
            others = batch  # Without denoising, scans are scored as they are.
            if network.recipe.denoising:
                others = self.data.take(self.partners.draw(batch.sites, rng))
            mixed = augmented(network, batch, others, rng)
            decoded, _ = network(mixed.scans, reversal=0)
            total += len(rows) * edge_error(decoded, mixed.truth, mixed.scored).item()
        return total / len(self.rows)

    def _paired_error(self, network: SiteAutoencoder) -> float:
        total = 0.0
        for pairs in _chunks(self.pairs):
            source, destination = (network.standardizer(self.data.take(rows)) for rows in pairs.T)
            reference = torch.eye(network.n_sites).to(source.values)[destination.sites]
            moved = network.translate(source, reference)
            known = source.known & destination.known
            total += len(pairs) * edge_error(moved, destination.values, known).item()
        return total / max(len(self.pairs), 1)

    def _site_gap(self, network: SiteAutoencoder) -> float:
        reference, means = network.standardizer.reference, network.standardizer.means
        sums = torch.zeros_like(means)
        for rows in _chunks(self.rows, int(reference.count_nonzero())):
            scans = network.standardizer(self.data.take(rows))
            moved = network.translate(scans, reference.expand(len(rows), -1)).relu()
            membership = torch.eye(network.n_sites).to(moved)[scans.sites]
            sums += membership.T @ (moved - scans.effects - reference @ means)
        return sums.abs().mean(1).sum().item() / len(self.rows)


def _chunks(rows: np.ndarray, n_decodings: int = 1) -> list[np.ndarray]:
    """Split rows into batches, which are smaller if each scan is decoded at several sites."""
    return [rows[part] for part in blocks(len(rows), n_decodings, EVALUATION_BATCH_SIZE)]
