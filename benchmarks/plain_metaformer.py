"""MetaFormer's forward pass as its paper states it, on fungiclef's modules. The tests compare the two."""

import torch
import torch.nn.functional as F

from fungiclef.models.metaformer import NUM_HEADS


def forward(network, images, metadata):
    x = images
    for layer in network.stem.layers:
        x = F.relu(layer(x), inplace=True)
    x = F.max_pool2d(x, 3, 2, 1)
    for block in (*network.stage1, *network.stage2):
        x = _forward_conv_block(block, x)
    class_token3, x = _forward_attention_stage(network.stage3, x, metadata)
    class_token4, _ = _forward_attention_stage(network.stage4, x, metadata)
    class_tokens = torch.stack([network.lift(network.norm3(class_token3)), network.norm4(class_token4)], 1)
    return network.norm(network.mix(class_tokens)[:, 0])


def _forward_conv_block(block, x):
    shortcut = x
    for layers in (block.expand, block.depthwise):
        x = F.silu(layers.norm(layers.conv(x)), inplace=not torch.is_grad_enabled())
    x = block.project(x * block.gate(x.mean((2, 3), keepdim=True)))
    return x if block.drop_path is None else shortcut + block.drop_path(x)


def _forward_attention_stage(stage, x, metadata):
    """Return the class token (batch_size, dim) and the feature map (batch_size, dim, grid_size, grid_size)."""
    patch_tokens = stage.patch_norm(stage.patch_conv(x).flatten(2).mT)
    prefix_tokens = [stage.class_token.expand(len(x), -1, -1)]
    for embedder, group in zip(stage.metadata, metadata.split(stage.metadata_dims, 1), strict=True):
        prefix_tokens.append(embedder(group)[:, None])
    tokens = torch.cat([*prefix_tokens, patch_tokens], 1)
    for block in stage.blocks:
        tokens = _forward_attention_block(block, tokens, stage.bias_index)
    return tokens[:, 0], tokens[:, len(prefix_tokens) :].mT.unflatten(2, (stage.grid_size, stage.grid_size))


def _forward_attention_block(block, x, bias_index):
    query, key, value = block.qkv(block.norm1(x)).unflatten(2, (3, NUM_HEADS, -1)).permute(2, 0, 3, 1, 4)
    bias = block.bias_table[bias_index].permute(2, 0, 1).contiguous()
    attention = ((query * query.shape[3] ** -0.5) @ key.mT + bias).softmax(3)
    x = x + block.drop_path(block.proj((attention @ value).transpose(1, 2).flatten(2)))
    return x + block.drop_path(block.mlp(block.norm2(x)))
