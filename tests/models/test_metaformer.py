import pytest
import torch

import plain_metaformer
from fungiclef.models.metaformer import AttentionBlock, MetaFormer, build_relative_position_index
from models_support import create_inputs


def test_relative_position_index_matches_the_published_layout():
    index = build_relative_position_index(grid_size=3, num_prefix_tokens=2)
    assert not index[:2].any()
    assert not index[:, :2].any()
    assert index[2, 10] == 0  # from the first patch to the last
    assert index[3, 5] == (-1 + 2) * 5 + (1 + 2)  # dy = -1, dx = 1


def test_single_query_attention_avoids_the_fused_kernel(monkeypatch):
    """Under torch.compile on a GPU, that kernel's backward pass rejects a one-row bias."""
    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", None)
    block = AttentionBlock(dim=32, grid_size=3, drop_path_rate=0)
    bias_index = build_relative_position_index(grid_size=3, num_prefix_tokens=2)
    tokens = torch.randn(2, 11, 32)
    expected = block(tokens, bias_index)[:, :1]
    with torch.no_grad():
        torch.testing.assert_close(block(tokens, bias_index[:1]), expected)


def test_attention_block_matches_reference_outputs_and_gradients():
    torch.manual_seed(0)
    block = AttentionBlock(dim=32, grid_size=3, drop_path_rate=0).double()
    bias_index = build_relative_position_index(grid_size=3, num_prefix_tokens=2)
    tokens = torch.randn(2, 11, 32).double().requires_grad_()

    query, key, value = (
        chunk.view(2, 11, 8, 4).transpose(1, 2) for chunk in block.qkv(block.norm1(tokens)).chunk(3, 2)
    )
    attention = (query @ key.mT / 2 + block.bias_table[bias_index].permute(2, 0, 1)).softmax(3)
    hidden = tokens + block.proj((attention @ value).transpose(1, 2).flatten(2))
    expected = hidden + block.mlp(block.norm2(hidden))
    actual = block(tokens, bias_index)

    torch.testing.assert_close(actual, expected)
    inputs = [tokens, *block.parameters()]
    torch.testing.assert_close(
        torch.autograd.grad(actual.square().sum(), inputs), torch.autograd.grad(expected.square().sum(), inputs)
    )


@pytest.mark.parametrize("is_training", [False, True])
def test_metaformer_matches_reference_outputs_and_gradients(is_training):
    torch.manual_seed(0)
    network = MetaFormer("metaformer_nano", 64, [2, 4], drop_path_rate=0.3).double().train(is_training)
    images, metadata = create_inputs(64)
    images = images.to(torch.float64, memory_format=torch.channels_last)
    output_gradient = torch.randn(3, network.num_features).double()

    def compute_outputs_and_gradients(forward):
        torch.manual_seed(1)
        features = forward(network, images, metadata.double())
        return features, torch.autograd.grad(features, list(network.parameters()), output_gradient)

    torch.testing.assert_close(
        compute_outputs_and_gradients(MetaFormer.forward), compute_outputs_and_gradients(plain_metaformer.forward)
    )
