"""Matrices as small PNG images, drawn with Pillow, which is far quicker than matplotlib for this."""

import zlib
from base64 import b64encode
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from io import BytesIO
from math import ceil

import numpy as np
from PIL import Image, ImageColor

from bids_connharm.core.edges import to_edges

# ColorBrewer ramps, safe for colour-blind readers.
SEQUENTIAL = ("#edf8b1", "#7fcdbb", "#1d91c0", "#253494", "#081d58")
DIVERGING = ("#2166ac", "#92c5de", "#f7f7f7", "#f4a582", "#b2182b")
DIFFERENCE = ("#542788", "#b2abd2", "#f7f7f7", "#fdb863", "#b35806")
_CLEAR_INDEX, _ZERO_INDEX, _MISSING_INDEX, _FIRST_SHADE = range(4)  # in an image's palette
MAX_LOG_RANGE = 1e5  # the ratio between the ends of a log scale; weaker edges all get the palest shade


@dataclass(frozen=True)
class Detail:
    """How much an image holds. The number of shades is odd, so that a diverging scale has one for zero."""

    max_pixels: int  # along each side
    n_shades: int
    upper_half: bool = False  # Then the image is clear below the diagonal.


FULL = Detail(300, 61)
COMPACT = Detail(200, 21, upper_half=True)  # for the pages of which a run writes thousands


@dataclass(frozen=True)
class ColourScale:
    """Colours from ``low`` to ``high``. On a logarithmic scale zero is white."""

    colours: tuple[str, ...]
    low: float
    high: float
    label: str
    logarithmic: bool = False
    missing: str = "#8c8c8c"


def connectivity_scale(modality: str, matrices: Sequence[np.ndarray]) -> ColourScale:
    """One scale for matrices that are to be compared."""
    if modality == "fc":
        return ColourScale(DIVERGING, -1, 1, "correlation")
    weights = np.concatenate([matrix[matrix > 0] for matrix in matrices])
    low, high = (weights.min(), weights.max()) if weights.size else (1, 1)
    low = max(low, high / MAX_LOG_RANGE)
    return ColourScale(SEQUENTIAL, float(low), float(high), "weight (log scale)", logarithmic=True)


def difference_scale(difference: np.ndarray) -> ColourScale:
    """A scale that is symmetric about zero. The largest 2% of changes saturate, so that the rest show."""
    sizes = np.abs(to_edges(difference))
    sizes = sizes[sizes > 0]
    limit = float(f"{np.quantile(sizes, 0.98):.2g}") if sizes.size else 1.0
    return ColourScale(DIFFERENCE, -limit, limit, "difference")


def heatmap(matrix: np.ndarray, scale: ColourScale, detail: Detail = FULL) -> str:
    """A PNG as a data URI."""
    values = downsampled(matrix.astype(np.float32), detail.max_pixels)
    transform = np.log if scale.logarithmic else np.asarray
    low, high = float(transform(scale.low)), float(transform(scale.high))
    clipped = np.fmin(np.fmax(values, scale.low), scale.high)  # Unlike np.clip, this replaces NaN too.
    position = (transform(clipped) - low) / (high - low or 1)
    shades = (position * (detail.n_shades - 1) + 0.5).astype(np.uint8) + _FIRST_SHADE
    if scale.logarithmic:
        shades[values == 0] = _ZERO_INDEX
    shades[np.isnan(values)] = _MISSING_INDEX
    if detail.upper_half:
        shades[np.tri(len(shades), k=-1, dtype=bool)] = _CLEAR_INDEX

    image = Image.fromarray(shades)
    image.info["transparency"] = _CLEAR_INDEX
    image.putpalette(_palette(scale.colours, scale.missing, detail.n_shades))
    return data_uri(image)


def data_uri(image: Image.Image) -> str:
    file = BytesIO()
    image.save(file, "png", compress_type=zlib.Z_RLE)  # Cells seldom repeat but in runs.
    return "data:image/png;base64," + b64encode(file.getvalue()).decode()


def downsampled(matrix: np.ndarray, max_pixels: int = FULL.max_pixels) -> np.ndarray:
    """Shrink a matrix to ``max_pixels`` by averaging blocks of cells, leaving out those that are missing."""
    if max(matrix.shape) <= max_pixels:
        return matrix
    height, width = (ceil(size / max_pixels) for size in matrix.shape)
    padded = np.pad(
        matrix, [(0, -len(matrix) % height), (0, -matrix.shape[1] % width)], constant_values=np.nan
    )
    known = ~np.isnan(padded)
    totals, counts = (
        _row_sums(_row_sums(values, height).T, width).T
        for values in (np.where(known, padded, 0), known.astype(np.float32))
    )
    return np.divide(totals, counts, out=np.full_like(totals, np.nan), where=counts > 0)


def _row_sums(values: np.ndarray, step: int) -> np.ndarray:
    """The sum of each ``step`` rows. np.add.reduceat is several times slower."""
    return values[::step] + sum(values[start::step] for start in range(1, step))


@cache
def _palette(colours: tuple[str, ...], missing: str, n_shades: int) -> bytes:
    """RGB values: the clear colour, white for zero, that for missing values, and the shades of a ramp."""
    stops = np.array([ImageColor.getrgb(colour) for colour in colours])
    steps = np.linspace(0, len(colours) - 1, n_shades)
    ramp = np.column_stack([np.interp(steps, range(len(colours)), channel) for channel in stops.T])
    white = ImageColor.getrgb("white")
    palette = np.vstack([white, white, ImageColor.getrgb(missing), ramp])
    return palette.round().astype(np.uint8).tobytes()
