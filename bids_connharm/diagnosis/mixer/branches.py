"""The features of the default mixer, in three branches.

The algebra takes NumPy's arrays or, on a GPU, torch's tensors. So a run on the CPU does not import torch.
"""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import numpy as np
from scipy.linalg import inv
from scipy.linalg.lapack import spotrf

from bids_connharm.core.cohort import Cohort
from bids_connharm.core.correlations import spectral
from bids_connharm.core.device_record import record_device
from bids_connharm.core.edges import Modality, blocks, to_edges, to_matrices
from bids_connharm.diagnosis.features import impute_edges, positive_definite_fc, shrink_to_identity
from bids_connharm.diagnosis.mixer.wavelets import ConnectomeTemplate, sc_levels

# Each branch, with the modalities that a scan must have for it.
BRANCHES: dict[str, tuple[Modality, ...]] = {
    "structure": ("sc",),
    "function": ("fc",),
    "coupling": ("sc", "fc"),
}
WAVELET_SCALE = 0.5  # the diffusion time of the heat kernel
MAX_LEVEL_RATIO = 2.0  # in square roots of SC, so a factor of four in its weights
CPU_BLOCK_CELLS, GPU_BLOCK_CELLS = 2**19, 2**25  # the matrix entries that are processed at once

Matrices = Any  # an array or a tensor, of shape (..., n_regions, n_regions)


def has_branch(cohort: Cohort, branch: str) -> np.ndarray:
    """Which scans have all the modalities that a branch needs."""
    return np.all([cohort.has(modality) for modality in BRANCHES[branch]], axis=0)


def branch_columns(cohort: Cohort, branches: Sequence[str]) -> dict[str, slice]:
    """Where each branch lies among the features. Coupling has one a region, the others one an edge."""
    widths = [len(cohort.atlas) if branch == "coupling" else cohort.atlas.n_edges for branch in branches]
    ends = list(accumulate(widths))
    return dict(zip(branches, map(slice, [0, *ends], ends), strict=False))


class FeatureExtractor:
    """Computes the branches' features, relative to the template of the training scans.

    ``level_range`` holds the lowest, median and highest ``sc_levels`` of those scans, or None without SC.
    """

    def __init__(
        self, template: ConnectomeTemplate, level_range: Sequence[float] | None, device: str
    ) -> None:
        self.template, self.level_range = template, level_range
        self.gpu = None
        if device in ("auto", "cpu"):
            record_device("mixer", "cpu")
        else:
            from bids_connharm.core.device import resolve_device

            self.gpu = resolve_device(device, "mixer")
        if template.fc is None:
            return
        self.mean_signal = self.reference = self._to_device(positive_definite_fc(template.fc))
        if level_range:
            self.mean_graph = self._to_device(to_matrices(template.graph))
            self.reference = scatter(self.mean_signal, self.mean_graph)
        self.reference_root = self._to_device(spectral(self._to_host(self.reference).astype(float), np.sqrt))

    def features(self, cohort: Cohort, branches: Sequence[str]) -> np.ndarray:
        """The branches side by side, of shape (n_scans, n_features), in single precision."""
        columns = branch_columns(cohort, branches)
        features = np.empty((len(cohort), columns[branches[-1]].stop), np.float32)
        for rows in blocks(
            len(cohort), len(cohort.atlas) ** 2, GPU_BLOCK_CELLS if self.gpu else CPU_BLOCK_CELLS
        ):
            by_branch = self._block_features(cohort.take(rows), branches)
            for branch in branches:
                features[rows, columns[branch]] = by_branch[branch]
        return features

    def _block_features(self, cohort: Cohort, branches: Sequence[str]) -> dict[str, np.ndarray]:
        features, graphs = {}, None
        if self.level_range:
            levels = bounded_levels(cohort.edges["sc"], *self.level_range)
            roots = self.template.graphs(cohort).astype(np.float32)
            features["structure"], graphs = roots * levels[:, None], self._to_device(to_matrices(roots))
        if self.template.fc is None:
            return features
        fc = impute_edges(cohort.edges["fc"], self.template.fc).astype(np.float32)
        signals = self._to_device(without_negative_eigenvalues(shrink_to_identity(fc)))
        if "function" in branches:
            filtered = signals if graphs is None else scatter(signals, graphs)
            tangent = cayley_tangent(filtered, self.reference, self.reference_root)
            features["function"] = to_edges(self._to_host(tangent))
        if "coupling" in branches and graphs is not None:
            deviations = normalized(graphs**2) - normalized(self.mean_graph**2)
            features["coupling"] = self._to_host(_row_cosines(deviations, signals - self.mean_signal))
        return features

    def _to_device(self, array: np.ndarray) -> Matrices:
        array = array.astype(np.float32, copy=False)
        if self.gpu:
            import torch

            return torch.as_tensor(array, device=self.gpu)
        return array

    def _to_host(self, matrices: Matrices) -> np.ndarray:
        return matrices.cpu().numpy() if self.gpu else matrices


def bounded_levels(sc: np.ndarray, lowest: float, median: float, highest: float) -> np.ndarray:
    """Each scan's level of SC, as a share of the highest in training.

    The level is informative, but it is not extrapolated. One far outside the training range means another
    unit or a failed scan, and is replaced by the median.
    """
    levels = sc_levels(sc)
    is_plausible = (levels > lowest / MAX_LEVEL_RATIO) & (levels < highest * MAX_LEVEL_RATIO)
    return np.where(is_plausible, levels.clip(lowest, highest), median) / (highest or 1)


def normalized(adjacency: Matrices) -> Matrices:
    """Divide each weight by the square root of both regions' strengths."""
    strength = adjacency.sum(-1)[..., None]
    factor = (strength + (strength == 0)) ** -0.5
    return adjacency * factor * factor.mT


def scatter(signals: Matrices, graphs: Matrices) -> Matrices:
    """Filter the columns and the rows of each signal with its graph's wavelets, summed over frequencies.

    That sum is the heat kernel, which is exp(scale * normalized adjacency) up to a constant factor. Its
    series to the fourth power is within 0.1% of that, and needs no harmonics.
    """
    step = WAVELET_SCALE * normalized(graphs)
    square = step @ step
    kernel = _add_to_diagonal(square @ (step / 6 + square / 24) + square / 2 + step, 1)
    return kernel @ signals @ kernel


def cayley_tangent(matrices: Matrices, reference: Matrices, reference_root: Matrices) -> Matrices:
    """Map positive semidefinite matrices to the tangent space at ``reference``, by the Cayley transform.

    With A a matrix whitened by the reference, this is 2 (A - I) / (A + I). It agrees with log A to second
    order, but it is bounded, and takes an inverse in place of an eigendecomposition.
    """
    sums = matrices + reference
    inverse = (
        inv(sums, assume_a="pos", check_finite=False) if isinstance(sums, np.ndarray) else sums.inverse()
    )
    return _add_to_diagonal(reference_root @ inverse @ (-4 * reference_root), 2)


def without_negative_eigenvalues(matrices: np.ndarray) -> np.ndarray:
    """Set any negative eigenvalues to zero, in place. Shrunk FC has some only if it is far from valid."""
    for matrix in matrices:
        _, is_indefinite = spotrf(matrix.T)
        if is_indefinite:
            matrix[...] = spectral(matrix, lambda eigenvalues: eigenvalues.clip(0))
    return matrices


def _add_to_diagonal(matrices: Matrices, value: float) -> Matrices:
    diagonal = np.arange(matrices.shape[-1])
    matrices[..., diagonal, diagonal] += value
    return matrices


def _row_cosines(first: Matrices, second: Matrices) -> Matrices:
    """The cosine between matching rows; zero where one of them is."""
    first_norms, second_norms = (((rows**2).sum(-1) ** 0.5).clip(1e-8) for rows in (first, second))
    return (first * second).sum(-1) / (first_norms * second_norms)
