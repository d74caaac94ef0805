"""The features of the default mixer, in three branches. They are computed in torch, on the CPU or a GPU."""

from collections.abc import Sequence
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from bids_connharm.core.cohort import Cohort
from bids_connharm.core.correlations import spectral
from bids_connharm.core.device import resolve_device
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
BLOCK_CELLS = {"cpu": 2**19, "cuda": 2**25}  # the matrix entries that are processed at once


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
        self.device = resolve_device("cpu" if device == "auto" else device, "mixer")
        if template.fc is None:
            return
        self.mean_signal = self.reference = self._tensor(positive_definite_fc(template.fc))
        if level_range:
            self.mean_graph = self._tensor(to_matrices(template.graph))
            self.reference = scatter(self.mean_signal, self.mean_graph)
        self.reference_root = self._tensor(spectral(self.reference.cpu().double().numpy(), np.sqrt))

    def features(self, cohort: Cohort, branches: Sequence[str]) -> np.ndarray:
        """The branches side by side, of shape (n_scans, n_features), in single precision."""
        columns = branch_columns(cohort, branches)
        features = np.empty((len(cohort), columns[branches[-1]].stop), np.float32)
        for rows in blocks(len(cohort), len(cohort.atlas) ** 2, BLOCK_CELLS[self.device.type]):
            by_branch = self._block_features(cohort.take(rows), branches)
            for branch in branches:
                features[rows, columns[branch]] = by_branch[branch]
        return features

    def _block_features(self, cohort: Cohort, branches: Sequence[str]) -> dict[str, np.ndarray]:
        features, graphs = {}, None
        if self.level_range:
            levels = bounded_levels(cohort.edges["sc"], *self.level_range)
            roots = self.template.graphs(cohort).astype(np.float32)
            features["structure"], graphs = roots * levels[:, None], self._tensor(to_matrices(roots))
        if self.template.fc is None:
            return features
        fc = impute_edges(cohort.edges["fc"], self.template.fc).astype(np.float32)
        signals = without_negative_eigenvalues(self._tensor(shrink_to_identity(fc)))
        if "function" in branches:
            filtered = signals if graphs is None else scatter(signals, graphs)
            tangent = cayley_tangent(filtered, self.reference, self.reference_root)
            features["function"] = to_edges(tangent.cpu().numpy())
        if "coupling" in branches and graphs is not None:
            deviations = normalized(graphs.square()) - normalized(self.mean_graph.square())
            features["coupling"] = (
                torch.cosine_similarity(deviations, signals - self.mean_signal, -1).cpu().numpy()
            )
        return features

    def _tensor(self, array: np.ndarray) -> Tensor:
        return torch.as_tensor(array, dtype=torch.float32, device=self.device)


def bounded_levels(sc: np.ndarray, lowest: float, median: float, highest: float) -> np.ndarray:
    """Each scan's level of SC, as a share of the highest in training.

    The level is informative, but it is not extrapolated. One far outside the training range means another
    unit or a failed scan, and is replaced by the median.
    """
    levels = sc_levels(sc)
    is_plausible = (levels > lowest / MAX_LEVEL_RATIO) & (levels < highest * MAX_LEVEL_RATIO)
    return np.where(is_plausible, levels.clip(lowest, highest), median) / (highest or 1)


def normalized(adjacency: Tensor) -> Tensor:
    """Divide each weight by the square root of both regions' strengths."""
    strength = adjacency.sum(-1, keepdim=True)
    factor = torch.where(strength > 0, strength, 1).rsqrt()
    return adjacency * factor * factor.mT


def scatter(signals: Tensor, graphs: Tensor) -> Tensor:
    """Filter the columns and the rows of each signal with its graph's wavelets, summed over frequencies.

    That sum is the heat kernel, which is exp(scale * normalized adjacency) up to a constant factor. Its
    series to the fourth power is within 0.1% of that, and needs no harmonics.
    """
    step = WAVELET_SCALE * normalized(graphs)
    square = step @ step
    kernel = square @ (step / 6 + square / 24) + square / 2 + step
    kernel.diagonal(dim1=-2, dim2=-1).add_(1)
    return kernel @ signals @ kernel


def cayley_tangent(matrices: Tensor, reference: Tensor, reference_root: Tensor) -> Tensor:
    """Map positive semidefinite matrices to the tangent space at ``reference``, by the Cayley transform.

    With A a matrix whitened by the reference, this is 2 (A - I) / (A + I). It agrees with log A to second
    order, but it is bounded, and takes a Cholesky factor in place of an eigendecomposition.
    """
    inverse = torch.cholesky_inverse(torch.linalg.cholesky(matrices + reference))
    tangent = reference_root @ inverse @ (-4 * reference_root)
    tangent.diagonal(dim1=-2, dim2=-1).add_(2)
    return tangent


def without_negative_eigenvalues(matrices: Tensor) -> Tensor:
    """Set any negative eigenvalues to zero, in place. Shrunk FC has some only if it is far from valid."""
    indefinite = torch.linalg.cholesky_ex(matrices).info > 0
    if indefinite.any():
        eigenvalues, eigenvectors = torch.linalg.eigh(matrices[indefinite])
        matrices[indefinite] = (eigenvectors * eigenvalues.clamp(min=0)[:, None]) @ eigenvectors.mT
    return matrices
