"""Tables of the connections, regions and frequencies that a mixer uses, and of SC-FC coupling."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd

from bids_connharm.core.cohort import Cohort
from bids_connharm.core.edges import blocks, edge_ends, to_matrices
from bids_connharm.core.state import Array, State, Stateful
from bids_connharm.core.values import CONTROL_NAMES
from bids_connharm.diagnosis.features import impute_edges, mean_edges
from bids_connharm.diagnosis.mixer.wavelets import ConnectomeTemplate, Harmonics, profile_similarity
from bids_connharm.diagnosis.ridge import GroupedRidge
from bids_connharm.diagnosis.target import TrainingLabels

# The wavelet scale of the coupling tables. It is fixed, so that they can be compared across folds and models.
COUPLING_SCALE = 1.0


def attention_tables(cohort: Cohort, regions: np.ndarray, frequencies: np.ndarray) -> dict[str, pd.DataFrame]:
    """Tabulate non-negative weights of regions and of frequencies, as shares of their totals."""
    return {
        "region_attention": pd.DataFrame({"region": cohort.regions, "value": as_shares(regions)}),
        "frequency_attention": pd.DataFrame(
            {"frequency": np.arange(1, len(frequencies) + 1), "value": as_shares(frequencies)}
        ),
    }


@dataclass(frozen=True)
class VarianceShares(Stateful):
    """How the variance of a linear model's scores divides among the regions and the template's harmonics."""

    regions: np.ndarray
    frequencies: np.ndarray

    state = State(regions=("regions", Array("n_regions")), frequencies=("frequencies", Array("n_regions")))

    @classmethod
    def of_features(
        cls, weights: np.ndarray, covariances: np.ndarray, harmonics: np.ndarray, by_region: bool
    ) -> Self:
        """Take the weights of features and their covariances with the scores, as (n_outputs, n_features).

        The variance is the sum of their products. That sum is the same in any orthonormal basis, so it can be
        taken over regions or over harmonics. Negative parts count as zero. The features are edges or, with
        ``by_region``, regions.
        """
        factors = np.array([weights, covariances])
        matrices = factors[..., None] * np.eye(len(harmonics)) if by_region else to_matrices(factors)
        parts = (matrices.prod(0).sum((0, 1)), (matrices @ harmonics).prod(0).sum((0, 1)))
        return cls(*(as_shares(part.clip(0)) for part in parts))


def variance_share_tables(
    cohort: Cohort, branches: Sequence[str], branch_shares: np.ndarray, within: Sequence[VarianceShares]
) -> dict[str, pd.DataFrame]:
    """Tabulate each branch's share, and the shares ``within`` the branches, weighted by it."""
    regions = branch_shares @ np.array([shares.regions for shares in within])
    frequencies = branch_shares @ np.array([shares.frequencies for shares in within])
    by_branch = long_table(branch_shares, branch=np.array(branches))
    return attention_tables(cohort, regions, frequencies) | {"branch_attention": by_branch}


def edge_patterns(cohort: Cohort, scores: np.ndarray, labels: TrainingLabels) -> dict[str, np.ndarray]:
    """By modality, the correlation within sites of each score with each edge, as (n_outputs, n_edges).

    A linear model's weights also cancel noise, so their signs need not be those of any effect. This pattern
    shows how the connections differ between scans with high and low scores (Haufe et al., 2014).
    """
    patterns: dict[str, np.ndarray] = {}
    for modality, edges in cohort.edges.items():
        rows = cohort.has(modality)
        ridge = GroupedRidge(labels.take(rows))
        score_variances, _ = ridge.moments(scores[rows], scores[rows])
        pattern = patterns[modality] = np.empty((scores.shape[1], edges.shape[1]), np.float32)
        for columns in blocks(edges.shape[1], len(edges), 2**23):
            block = edges[rows, columns]
            if np.isnan(block).any():
                block = impute_edges(block, mean_edges(block))
            variances, covariances = ridge.moments(block, scores[rows])
            scale = np.sqrt(np.outer(score_variances, variances))
            pattern[:, columns] = (covariances / np.where(scale > 0, scale, np.inf)).clip(-1, 1)
    return patterns


def edge_table(patterns: Mapping[str, np.ndarray], regions: Sequence[str], outputs: Sequence) -> pd.DataFrame:
    """Name the cells of ``edge_patterns``.

    The pattern of one of two classes is minus that of the other, so only one is given: not that of controls.
    """
    names = [str(output) for output in outputs]
    shown = list(range(len(names)))
    if len(names) == 2:
        shown = [0 if names[1].casefold() in CONTROL_NAMES else 1]
    first, second = edge_ends(len(regions))
    table = long_table(
        np.array([pattern[shown] for pattern in patterns.values()]),
        modality=np.array(list(patterns)),
        outcome=np.array(names)[shown],
        edge=np.arange(len(first)),
    )
    edge, labels = table.pop("edge"), pd.Index(regions)
    table.insert(2, "region_1", labels[first[edge]])
    table.insert(3, "region_2", labels[second[edge]])
    return table


def coupling_tables(cohort: Cohort, template: ConnectomeTemplate) -> dict[str, pd.DataFrame]:
    """The cross-frequency coupling of scans with FC, and the regional coupling of those with SC too."""
    fc_scans, has_sc = np.flatnonzero(cohort.has("fc")), cohort.has("sc")
    if not len(fc_scans):
        return {}
    octaves = 2 ** np.arange(len(cohort.atlas).bit_length())  # the first harmonic of each band: 1, 2, 4, ...
    shared_harmonics = None if has_sc.any() else Harmonics.from_graphs(template.graph[None])
    cross_frequency, regional = [], []
    for rows in blocks(len(fc_scans), len(cohort.atlas) ** 2, 2**18):
        part = cohort.take(fc_scans[rows])
        harmonics = shared_harmonics or Harmonics.from_graphs(template.graphs(part))
        maps = cross_frequency_coupling(harmonics, template.signals(part))
        cross_frequency.append(_band_means(maps, octaves - 1).astype(np.float32))  # for a smaller file
        if has_sc.any():
            measured_fc = np.where(np.isnan(part.matrices("sc")), np.nan, part.matrices("fc"))
            regional.append(regional_coupling(harmonics, measured_fc))
    tables = {
        "cross_frequency_coupling": long_table(
            np.vstack(cross_frequency), scan=fc_scans, frequency=octaves, other_frequency=octaves
        )
    }
    has_both = has_sc[fc_scans]
    if has_both.any():
        tables["regional_coupling"] = long_table(
            np.vstack(regional)[has_both], scan=fc_scans[has_both], region=np.array(cohort.regions)
        )
    return tables


def cross_frequency_coupling(harmonics: Harmonics, signals: np.ndarray) -> np.ndarray:
    """The absolute covariances of the filtered harmonics, of shape (n_scans, n_regions, n_regions)."""
    filtered = harmonics.filtered(COUPLING_SCALE)
    return np.abs(filtered.swapaxes(1, 2) @ signals @ filtered)


def regional_coupling(harmonics: Harmonics, fc: np.ndarray) -> np.ndarray:
    """The correlation between each region's rows of the heat kernel and of FC, over the measured edges."""
    measured = np.isfinite(fc) & ~np.eye(fc.shape[-1], dtype=bool)
    profiles = np.where(measured, [harmonics.heat_kernel(COUPLING_SCALE), fc], 0)
    means = profiles.sum(-1, keepdims=True) / measured.sum(-1, keepdims=True).clip(1)
    centred_kernel, centred_fc = (profiles - means) * measured
    return profile_similarity(centred_kernel, centred_fc)


def long_table(values: np.ndarray, **axes: np.ndarray) -> pd.DataFrame:
    """A table with a row for each cell of an array, a column for each of its named axes, and ``value``."""
    index = pd.MultiIndex.from_product(list(axes.values()), names=list(axes))
    return pd.DataFrame({"value": values.ravel()}, index=index).reset_index()


def as_shares(weights: np.ndarray) -> np.ndarray:
    """Scale weights to sum to one. If all are zero, the shares are equal."""
    total = weights.sum()
    return weights / total if total > 0 else np.full(len(weights), 1 / len(weights))


def _band_means(maps: np.ndarray, starts: np.ndarray) -> np.ndarray:
    """Average both frequency axes within bands that begin at the indices ``starts``."""
    widths = np.diff(starts, append=maps.shape[-1])
    return np.add.reduceat(np.add.reduceat(maps, starts, axis=1), starts, axis=2) / np.outer(widths, widths)
