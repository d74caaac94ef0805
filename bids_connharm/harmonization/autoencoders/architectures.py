"""The three encoder-decoder pairs. Each takes edges and gives edges, of shape (n_scans, n_edges)."""

from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from bids_connharm.core.edges import edge_ends, to_matrices
from bids_connharm.harmonization.autoencoders.layers import (
    AdaIN,
    DenseChebConv,
    activate,
    perceptron,
    scaled_laplacian,
)
from bids_connharm.harmonization.autoencoders.recipes import Recipe

# The paper gives the dense network's widths for 274 regions. They are scaled to the number of edges, and then
# reduced until the widest layer has at most MAX_DENSE_WEIGHTS weights.
PUBLISHED_EDGES, PUBLISHED_WIDTH = 37401, 16384
MAX_DENSE_WEIGHTS = 2**26
MIN_DENSE_UNITS = 16  # in any layer, after that scaling
RESNET_STRIDE = 32  # the factor by which ResNet-18 reduces each side of an image


class Encoding(NamedTuple):
    """An encoder's output.

    The decoder reads ``latent`` and, if it has graph layers, ``graph``. The site classifier reads
    ``summary``, of shape (n_scans, n_features).
    """

    latent: Tensor
    summary: Tensor
    graph: Any = None

    def take(self, rows: Tensor) -> "Encoding":
        return Encoding(
            self.latent[rows], self.summary[rows], None if self.graph is None else self.graph[rows]
        )


class Architecture(nn.Module):
    """An encoder, and a decoder that is conditioned on a site's style vector."""

    summary_width: int

    def encode(self, weights: Tensor, deviations: Tensor | None) -> Encoding:
        """Encode scans from their deviations where these are given, and otherwise from their weights."""
        raise NotImplementedError

    def decode(self, encoding: Encoding, style: Tensor) -> Tensor:
        raise NotImplementedError


class _Triangle(nn.Module):
    """Converts between edges and symmetric matrices with a zero diagonal."""

    cells: Tensor
    upper: Tensor

    def __init__(self, n_regions: int) -> None:
        super().__init__()
        self.n_regions = n_regions
        rows, columns = edge_ends(n_regions)
        cells = to_matrices(np.arange(1, len(rows) + 1), 0).ravel()
        self.register_buffer("cells", torch.tensor(cells), persistent=False)
        self.register_buffer("upper", torch.tensor(rows * n_regions + columns), persistent=False)

    def matrices(self, edges: Tensor) -> Tensor:
        cells = functional.pad(edges, (1, 0)).gather(1, self.cells.expand(len(edges), -1))
        return cells.view(-1, self.n_regions, self.n_regions)

    def edges(self, matrices: Tensor) -> Tensor:
        matrices = matrices.float()
        return (matrices + matrices.mT).flatten(1).gather(1, self.upper.expand(len(matrices), -1)) / 2


class GraphAutoencoder(Architecture):
    """Chebyshev layers on the scan's own graph. The decoder begins with dense layers, applied by region."""

    def __init__(self, recipe: Recipe, n_regions: int, convolution: type[nn.Module] = DenseChebConv) -> None:
        super().__init__()
        self.summary_width = 2 * recipe.encoder[-1]
        self.triangle = _Triangle(n_regions)
        self.encoder = nn.ModuleList(convolution(*pair) for pair in pairwise((n_regions, *recipe.encoder)))
        self.norms = nn.ModuleList(map(nn.BatchNorm1d, recipe.encoder))
        pairs = list(pairwise((recipe.encoder[-1], *recipe.decoder, n_regions)))
        n_dense = max(1, len(pairs) - 2)
        self.dense = nn.ModuleList(nn.Linear(*pair) for pair in pairs[:n_dense])
        self.decoder = nn.ModuleList(convolution(*pair) for pair in pairs[n_dense:])
        self.fusions = nn.ModuleList(AdaIN(recipe.mapper[-1], width) for width in recipe.decoder)
        # One-hot input features identify their region and deviations do not, so add region embeddings.
        self.decoder_regions: nn.Parameter | None = None
        if recipe.deviations:
            self.encoder_regions = nn.Parameter(0.3 * torch.randn(n_regions, recipe.encoder[0]))
            self.decoder_regions = nn.Parameter(0.3 * torch.randn(n_regions, 1, recipe.decoder[0]))

    def graph(self, weights: Tensor) -> Any:
        """Each scan's graph in the form that the convolutions take."""
        laplacian, device = scaled_laplacian(self.triangle.matrices(weights)), weights.device.type
        if torch.is_autocast_enabled(device):  # Convert it once here, or autocast does so in every layer.
            return laplacian.to(torch.get_autocast_dtype(device))
        return laplacian

    def encode(self, weights: Tensor, deviations: Tensor | None) -> Encoding:
        graph = self.graph(weights)
        if deviations is None:
            features = self.encoder[0](None, graph)
        else:
            features = self.encoder[0](self.triangle.matrices(deviations), graph).add_(self.encoder_regions)
        shape = (len(weights), self.triangle.n_regions)
        for depth, norm in enumerate(self.norms):
            if depth:
                features = self.encoder[depth](features, graph)
            features = activate(norm(features.flatten(0, 1))).unflatten(0, shape)
        return Encoding(features, torch.cat([features.mean(1), features.amax(1)], 1), graph)

    def decode(self, encoding: Encoding, style: Tensor) -> Tensor:
        features = encoding.latent.transpose(0, 1)  # regions first, for AdaIN
        for depth, fusion in enumerate(self.fusions):
            if depth < len(self.dense):
                features = self.dense[depth](features.contiguous())
            else:
                features = self._convolve(depth - len(self.dense), features, encoding).transpose(0, 1)
            if depth == 0 and self.decoder_regions is not None:
                features = features.add_(self.decoder_regions)
            features = activate(fusion(features, style))
        return self.triangle.edges(self._convolve(-1, features, encoding))

    def _convolve(self, layer: int, features: Tensor, encoding: Encoding) -> Tensor:
        return self.decoder[layer](features.transpose(0, 1).contiguous(), encoding.graph)


def _convolution(before: int, after: int, size: int, stride: int = 1) -> nn.Sequential:
    return nn.Sequential(nn.Conv2d(before, after, size, stride, size // 2, bias=False), nn.BatchNorm2d(after))


def _channels_last(images: Tensor) -> Tensor:
    """Put images in the memory layout in which convolutions are fastest."""
    return images.to(memory_format=torch.channels_last)


class _ResidualBlock(nn.Module):
    def __init__(self, before: int, after: int, stride: int) -> None:
        super().__init__()
        self.body = nn.Sequential(
            _convolution(before, after, 3, stride), nn.ReLU(), _convolution(after, after, 3)
        )
        self.shortcut = _convolution(before, after, 1) if stride > 1 else nn.Identity()
        self.stride = stride

    def forward(self, images: Tensor) -> Tensor:
        # The gradient of a strided 1 x 1 convolution of few channels corrupts memory (oneDNN issue 6035).
        subsampled = images[..., :: self.stride, :: self.stride]
        return (self.body(images) + self.shortcut(subsampled)).relu()


class ConvolutionalAutoencoder(Architecture):
    """ResNet-18 on the matrix as an image, padded to a multiple of 32. The decoder upsamples five times."""

    def __init__(self, recipe: Recipe, n_regions: int) -> None:
        super().__init__()
        self.summary_width = recipe.encoder[-1]
        self.triangle = _Triangle(n_regions)
        stem = recipe.encoder[0]
        self.encoder = nn.Sequential(_convolution(1, stem, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1))
        for stage, (before, after) in enumerate(pairwise((stem, *recipe.encoder))):
            self.encoder.extend(
                [_ResidualBlock(before, after, 2 if stage else 1), _ResidualBlock(after, after, 1)]
            )
        self.decoder = nn.ModuleList(
            nn.Sequential(nn.ConvTranspose2d(before, after, 2, 2), nn.Conv2d(after, after, 3, padding=1))
            for before, after in pairwise((self.summary_width, *recipe.decoder))
        )
        self.fusions = nn.ModuleList(AdaIN(recipe.mapper[-1], width) for width in recipe.decoder)
        self.output = nn.Conv2d(recipe.decoder[-1], 1, 1)

    def encode(self, weights: Tensor, deviations: Tensor | None) -> Encoding:
        margin = -self.triangle.n_regions % RESNET_STRIDE
        matrices = self.triangle.matrices(weights if deviations is None else deviations)
        latent = self.encoder(_channels_last(functional.pad(matrices, (0, margin, 0, margin))[:, None]))
        return Encoding(latent, latent.mean((2, 3)))

    def decode(self, encoding: Encoding, style: Tensor) -> Tensor:
        images, size = encoding.latent, self.triangle.n_regions
        for upsample, fusion in zip(self.decoder, self.fusions, strict=True):
            images = activate(fusion(upsample(_channels_last(images))[None], style))[0]
        return self.triangle.edges(self.output(images)[:, 0, :size, :size])


class DenseAutoencoder(Architecture):
    """Dense layers on the edges; the decoder takes the latent vector and the style, concatenated."""

    def __init__(self, recipe: Recipe, n_regions: int) -> None:
        super().__init__()
        n_edges = n_regions * (n_regions - 1) // 2
        factor = min(n_edges / PUBLISHED_EDGES, MAX_DENSE_WEIGHTS / PUBLISHED_WIDTH / n_edges)
        encoder, decoder = (
            [max(MIN_DENSE_UNITS, round(width * factor)) for width in widths]
            for widths in (recipe.encoder, recipe.decoder)
        )
        self.summary_width = encoder[-1]
        self.encoder = perceptron([n_edges, *encoder], batch_norm=True)
        self.decoder = perceptron([encoder[-1] + recipe.mapper[-1], *decoder], batch_norm=True)
        self.decoder.append(nn.Linear(decoder[-1], n_edges))

    def encode(self, weights: Tensor, deviations: Tensor | None) -> Encoding:
        latent = self.encoder(weights if deviations is None else deviations)
        return Encoding(latent, latent)

    def decode(self, encoding: Encoding, style: Tensor) -> Tensor:
        return self.decoder(torch.cat([encoding.latent, style], 1)).float()


ARCHITECTURES = {"gae": GraphAutoencoder, "cae": ConvolutionalAutoencoder, "fae": DenseAutoencoder}
