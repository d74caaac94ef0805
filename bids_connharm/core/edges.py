"""Between symmetric matrices and edges, their upper triangles in row order."""

from collections.abc import Iterator
from functools import cache
from math import isqrt
from typing import Literal

import numpy as np

Modality = Literal["sc", "fc"]
MODALITIES: tuple[Modality, ...] = ("sc", "fc")
DIAGONAL: dict[Modality, float] = {"sc": 0.0, "fc": 1.0}
CACHED_CELLS = 2**16  # A block of this size stays in the processor's cache from one operation to the next.


def count_regions(n_edges: int) -> int:
    return isqrt(2 * n_edges) + 1


@cache
def edge_ends(n_regions: int) -> tuple[np.ndarray, np.ndarray]:
    """The two regions of each edge."""
    rows, columns = np.triu_indices(n_regions, 1)
    return rows, columns


@cache
def _edge_of_cell(n_regions: int) -> np.ndarray:
    rows, columns = edge_ends(n_regions)
    index = np.zeros((n_regions, n_regions), np.intp)
    index[rows, columns] = index[columns, rows] = np.arange(len(rows))
    return index


def to_edges(matrices: np.ndarray) -> np.ndarray:
    """From shape (..., n_regions, n_regions) to (..., n_edges)."""
    n_regions = matrices.shape[-1]
    rows, columns = edge_ends(n_regions)
    return matrices.reshape(*matrices.shape[:-2], n_regions**2).take(rows * n_regions + columns, axis=-1)


def to_matrices(edges: np.ndarray, diagonal: float = 0.0) -> np.ndarray:
    """Undo ``to_edges``. A region whose edges are all missing is missing on the diagonal too."""
    n_regions = count_regions(edges.shape[-1])
    matrices = edges.take(_edge_of_cell(n_regions), axis=-1)
    on_diagonal = np.einsum("...ii->...i", matrices)
    if np.isnan(edges).any():
        on_diagonal[...] = np.nan
        on_diagonal[~np.isnan(matrices).all(-1)] = diagonal
    else:
        on_diagonal[...] = diagonal
    return matrices


def compact(values: np.ndarray) -> np.ndarray:
    """Single precision where that loses nothing, as with counts; otherwise double."""
    if values.dtype == np.float32:
        return values
    with np.errstate(over="ignore"):
        single = values.astype(np.float32)
    lossless = ((single == values) | np.isnan(single)).all()
    return single if lossless else values.astype(float, copy=False)


def blocks(length: int, width: int, cells: int = 2**21) -> Iterator[slice]:
    """Slices of ``range(length)`` that each cover about ``cells`` cells of a table ``width`` wide."""
    step = max(1, cells // max(width, 1))
    return (slice(start, min(start + step, length)) for start in range(0, length, step))
