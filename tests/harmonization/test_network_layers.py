"""The networks' layers against independent references."""

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from benchmarks._chebconv import EdgeListAutoencoder, EdgeListChebConv, edge_list
from bids_connharm.graph.geometric import to_graphs
from bids_connharm.harmonization.autoencoders.architectures import (
    ARCHITECTURES,
    GraphAutoencoder,
    _ResidualBlock,
)
from bids_connharm.harmonization.autoencoders.layers import (
    AdaIN,
    DenseChebConv,
    reversal_strength,
    reverse_gradient,
    scaled_laplacian,
)
from bids_connharm.harmonization.autoencoders.recipes import DEFAULT, PAPER
from tests.harmonization._studies import N_REGIONS, study, touching, with_cells


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def sparse_graphs(n_scans, n_regions):
    """Weighted, and with an isolated region in the first."""
    upper = (100 * torch.rand(n_scans, n_regions, n_regions) - 50).relu().triu(1)
    upper[0, 0] = 0
    return upper + upper.mT


@pytest.mark.parametrize(("before", "after"), [(3, 8), (8, 3), (None, 5)])
def test_dense_chebyshev_layer_equals_chebconv_in_value_and_gradient(before, after):
    adjacency = sparse_graphs(4, 9)
    ours, theirs = DenseChebConv(before or 9, after), EdgeListChebConv(before or 9, after)
    torch.nn.init.normal_(ours.bias)
    theirs.load_state_dict(ours.state_dict())
    features = before and torch.randn(4, 9, before, requires_grad=True)
    direction, results = torch.randn(4, 9, after), []
    for layer, graph in ((ours, scaled_laplacian(adjacency)), (theirs, edge_list(adjacency))):
        output = layer(features, graph)
        inputs = [*layer.parameters(), *([features] if before else [])]
        results.append((output, *torch.autograd.grad(output, inputs, direction)))
    assert_close(*results)


def test_the_published_graph_network_gives_the_same_edges_on_chebconv():
    ours, theirs = GraphAutoencoder(PAPER["gae"], 12), EdgeListAutoencoder(PAPER["gae"], 12)
    theirs.load_state_dict(ours.state_dict())
    edges, style = ours.triangle.edges(sparse_graphs(3, 12)), torch.randn(3, 64)
    decoded = [network.decode(network.encode(edges, None), style) for network in (ours, theirs)]
    assert_close(*decoded, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("n_channels", [4, 8])  # fewer than a vector of AVX2, and of AVX-512, holds
def test_the_shortcut_of_a_narrow_block_is_a_strided_convolution_in_value_and_gradient(n_channels):
    block = _ResidualBlock(n_channels, 16, stride=2)
    images = torch.randn(32, n_channels, 56, 56).to(memory_format=torch.channels_last)
    convolution, outputs = block.shortcut[0], []
    convolution.register_forward_hook(lambda *call: outputs.append(call[-1]))
    block(images)
    weight = convolution.weight.double()  # Double precision does not go through oneDNN.
    expected = torch.nn.functional.conv2d(images.double(), weight, stride=2)
    direction = torch.randn_like(outputs[0])
    ours = outputs[0], *torch.autograd.grad(outputs[0], convolution.weight, direction)
    theirs = expected, *torch.autograd.grad(expected, weight, direction.double())
    assert_close(ours, theirs, atol=1e-2, rtol=1e-3, check_dtype=False)


@pytest.mark.parametrize("strength", [0.0, 0.3, 1.0])
def test_reversal_keeps_values_and_multiplies_the_gradient_by_minus_its_strength(strength):
    features, direction = torch.randn(4, 3, requires_grad=True), torch.randn(4, 3)
    output = reverse_gradient(features, strength)
    output.backward(direction)
    assert torch.equal(output, features)
    assert_close(features.grad, -strength * direction)


def test_reversal_rises_over_the_first_tenth_of_training():
    strengths = [reversal_strength(progress) for progress in (0, 0.01, 0.1, 1)]
    assert strengths == pytest.approx([0, np.tanh(0.5), np.tanh(5), np.tanh(5)])


@pytest.mark.parametrize(("shape", "over"), [((7, 3, 4), (0,)), ((1, 3, 4, 5, 6), (3, 4))])
def test_adain_gives_each_scans_channels_the_styles_mean_and_deviation(shape, over):
    layer, style = AdaIN(2, 4), torch.randn(3, 2)
    deviation, mean = torch.std_mean(layer(5 + 3 * torch.randn(shape), style), over, correction=0)
    scale, shift = layer.affine(style).chunk(2, 1)
    assert_close(mean.view(3, 4), shift, atol=1e-4, rtol=0)
    assert_close(deviation.view(3, 4), (1 + scale).abs(), atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", ARCHITECTURES)
@pytest.mark.parametrize("n_regions", [2, 33])
def test_every_architecture_takes_any_number_of_regions(name, n_regions):
    network = ARCHITECTURES[name](DEFAULT[name], n_regions)
    edges = torch.rand(2, n_regions * (n_regions - 1) // 2)
    decoded = network.decode(network.encode(edges, edges), torch.randn(2, 32))
    assert decoded.shape == edges.shape
    assert decoded.isfinite().all()


def test_the_published_convolutional_encoder_is_resnet_18():
    with torch.device("meta"):
        encoder = ARCHITECTURES["cae"](PAPER["cae"], 274).encoder
    head, two_colours = 512 * 1000 + 1000, 2 * 64 * 7 * 7
    assert sum(weight.numel() for weight in encoder.parameters()) == 11_689_512 - head - two_colours


def test_exported_graphs_hold_each_present_edge_in_both_directions():
    cohort = with_cells(study({"A": 2, "B": 1}, typical=1), "sc", [1], touching(2), np.nan)
    graphs = to_graphs(cohort)
    assert [graph.site for graph in graphs] == ["A", "A", "B"]
    for graph, matrix in zip(graphs, np.nan_to_num(cohort.sc), strict=True):
        rebuilt = np.zeros((N_REGIONS, N_REGIONS))
        rebuilt[*graph.edge_index] = graph.edge_weight
        assert graph.validate()
        assert graph.num_edges == np.count_nonzero(matrix)
        np.testing.assert_array_equal(rebuilt, matrix)
