"""Between SC weights and roots: their square roots, in units of a site's gain."""

import numpy as np
import pandas as pd
from numba import njit

from bids_connharm.core.edges import edge_ends
from bids_connharm.harmonization.bayes.estimates import EdgeGetter
from bids_connharm.harmonization.bayes.presence import presence_score, region_strengths

SIGNIFICANT_DIGITS = 7  # of a result. Any further ones would be the rounding error of single precision.


def root_getter(edges: np.ndarray, strengths: np.ndarray, keep_zeros: bool) -> EdgeGetter:
    """Give access to the roots. Edges of an empty region are NaN, as are all zeros unless kept."""
    first, second = edge_ends(strengths.shape[1])
    incomplete = np.flatnonzero(~strengths.all(1))  # the scans with an empty region
    empty = strengths[incomplete] == 0

    def get_roots(part: slice | np.ndarray) -> np.ndarray:
        roots = np.sqrt(edges[:, part] if isinstance(part, slice) else edges.take(part, 1)).astype(
            np.float32, copy=False
        )
        if not keep_zeros:
            roots[roots == 0] = np.nan
        elif len(incomplete):
            of_empty_region = empty[:, first[part]] | empty[:, second[part]]
            roots[incomplete] = np.where(of_empty_region, np.nan, roots[incomplete])
        return roots

    return get_roots


def site_gains(roots: np.ndarray, sites: np.ndarray) -> np.ndarray:
    """For each site, the square root of the median over scans of the mean weight."""
    mean_weights = np.nansum(roots**2, 1, dtype=float) / (~np.isnan(roots)).sum(1).clip(1)
    gains = np.sqrt(pd.Series(mean_weights).groupby(sites).median().to_numpy())
    return np.where(gains > 0, gains, 1)


def root_residuals(edges: np.ndarray, gain: float, mean: np.ndarray, keep_zeros: bool) -> np.ndarray:
    """The roots of one site's scans, less their ``mean``; zero where missing."""
    roots = root_getter(edges, region_strengths(edges), keep_zeros)(slice(None))
    return np.nan_to_num(roots / gain - mean, copy=False)


@njit(cache=True, error_model="numpy")
def harmonize_scan(
    out: np.ndarray,
    weights: np.ndarray,
    strengths: np.ndarray,
    gain: float,
    mean: np.ndarray,
    slope: np.ndarray,
    threshold: np.ndarray,
    reference_gain: float,
    centre: np.ndarray,
    min_root: float,
    zero_is_lowest: bool,
) -> None:
    """Write one scan's harmonized weights: its rescaled residuals around ``centre``, where present."""
    start, inverse_gain = 0, 1 / gain
    for region in range(len(strengths) - 1):
        partners = strengths[region + 1 :]
        for k in range(len(partners)):
            edge = np.uint64(start + k)  # Unsigned indices let the compiler vectorize the loop.
            weight = weights[edge]
            residual = np.sqrt(weight) * inverse_gain - mean[edge] if (weight > 0) | zero_is_lowest else 0.0
            root = max(reference_gain * (centre[edge] + slope[edge] * residual), min_root)
            present = presence_score(weight, strengths[region], partners[k]) > threshold[edge]
            out[edge] = root * root if present else 0.0
        start += len(partners)


@njit(cache=True)
def round_to_significant(out: np.ndarray, weights: np.ndarray) -> None:
    """Round one scan's results in place, unless its ``weights`` are counts, which are rounded later."""
    n_fractional = 0
    for weight in weights:
        n_fractional += weight > np.floor(weight)
    for edge in range(len(out) if n_fractional else 0):
        if 0 < out[edge] < np.inf:
            scale = 10.0 ** (SIGNIFICANT_DIGITS - 1 - int(np.floor(np.log10(out[edge]))))
            out[edge] = np.rint(out[edge] * scale) / scale
