"""What people compute from a connectome. The site must be gone from these views too, and not only the edges.

Each view has shape (n_scans, n_features). The graph metrics of SC are views too, and are in ``graph``.
"""

import numpy as np

from bids_connharm.core.correlations import completed, eigenpairs, spectral, unit_diagonal
from bids_connharm.core.edges import count_regions, to_edges, to_matrices

SPECTRUM_FLOOR = 0.05  # added before the logarithm, since most FC has eigenvalues of zero


def presence(edges: np.ndarray) -> np.ndarray:
    """1 where an SC edge is present, 0 where it is absent, and NaN where it is missing."""
    return np.sign(edges, dtype=float)


def normalized_clustering(clustering: np.ndarray, edges: np.ndarray) -> np.ndarray:
    """Onnela's clustering of weights that are divided by each scan's largest."""
    largest = np.fmax.reduce(edges, axis=1, keepdims=True)
    return clustering / np.where(largest > 0, largest, 1)


def fc_views(edges: np.ndarray, mean_edges: np.ndarray) -> dict[str, np.ndarray]:
    """The tangent space at a mean connectome, the partial correlations and the log spectrum of each scan.

    The first two are of the matrix shrunk halfway to the identity, which can always be inverted. A missing
    region counts as uncorrelated with the others, and a negative eigenvalue as zero.
    """
    mean = completed(to_matrices(mean_edges))
    whitening = spectral(mean, lambda values: _halfway(values) ** -0.5).astype(np.float32)
    tangent, partial = np.empty((2, *edges.shape))
    spectrum = np.empty((len(edges), count_regions(edges.shape[1])))
    for row, scan in enumerate(edges):
        values, vectors = eigenpairs(completed(to_matrices(scan.astype(np.float32))))
        spectrum[row] = np.log(values.clip(0) + SPECTRUM_FLOOR)
        partial[row] = -to_edges(unit_diagonal((vectors / _halfway(values)) @ vectors.T))
        root = whitening @ (vectors * np.sqrt(_halfway(values)))
        values, vectors = eigenpairs(root @ root.T)
        tangent[row] = to_edges((vectors * np.log(values)) @ vectors.T)
    return {"tangent": tangent, "partial": partial, "spectrum": spectrum}


def _halfway(eigenvalues: np.ndarray) -> np.ndarray:
    return (eigenvalues.clip(0) + 1) / 2
