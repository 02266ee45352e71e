"""Builders for the tests of `models` and `checkpoints`."""

import torch

from support import METAFORMER_OVERRIDE, RESNET_OVERRIDE, create_tiny_model

CONVNEXT_OVERRIDE = "model.backbone=test_convnext"
VIT_OVERRIDE = "model.backbone=test_vit"
BACKBONE_OVERRIDES = [CONVNEXT_OVERRIDE, METAFORMER_OVERRIDE, RESNET_OVERRIDE, VIT_OVERRIDE]


def create_inputs(image_size=32):
    """Return 3 normalized images and their metadata, as `create_tiny_model` expects them."""
    generator = torch.Generator().manual_seed(1)
    images = torch.randn(3, 3, image_size, image_size, generator=generator)
    metadata = torch.randn(3, 6, generator=generator)
    return images, metadata


def create_backbone_network(*overrides):
    return create_tiny_model(*overrides).network.backbone.network


def randomize_tensors(state_dict):
    """Return tensors that differ from any initialization, including that of the constant-initialized layers."""
    return {name: torch.rand(tensor.shape).to(tensor.dtype) for name, tensor in state_dict.items()}


def add_prefix(state_dict, prefix):
    return {prefix + name: tensor for name, tensor in state_dict.items()}


def to_published_metaformer_keys(state_dict):
    """Rename the keys to those of MetaFormer's authors, and add the tensors that only their files contain."""
    renames = {f"stem.layers.{index}.conv": f"stage_0.{3 * index}" for index in range(3)}
    renames |= {f"stem.layers.{index}.norm": name for index, name in enumerate(("stage_0.1", "stage_0.4", "bn1"))}
    for index, layer in enumerate(("expand", "depthwise", "project")):
        renames |= {f"{layer}.conv": f"_{layer}_conv", f"{layer}.norm": f"_bn{index}"}
    renames |= {"gate.fc1": "_se_reduce", "gate.fc2": "_se_expand", "stage1": "stage_1", "stage2": "stage_2"}
    renames |= {"lift": "cl_1_fc", "mix": "aggregate", ".qkv": ".attn.qkv", ".proj.": ".attn.proj."}
    renames |= {"bias_table": "attn.relative_position_bias_table", "patch_conv": "blocks.0.patch_embed.proj"}
    renames |= {"patch_norm": "blocks.0.patch_embed.norm", ".embed.": "."}
    renames |= {"first.0": "3.w1", "first.2": "3.norm_fn1", "second.0": "3.w2", "second.2": "3.norm_fn2"}
    for number, stage in ((1, "stage3"), (2, "stage4")):
        renames |= {f"{stage}.class_token": f"cls_token_{number}", f"{stage}.blocks": f"stage_{number + 2}"}
        renames |= {f"{stage}.metadata.{group}": f"meta_{group + 1}_head_{number}" for group in range(4)}
        renames |= {f"norm{number + 2}": f"norm_{number}"}

    published = {name: torch.zeros(7, 3) for name in ("genus_head.bias", "stage_3.0.attn.relative_position_index")}
    for name, tensor in state_dict.items():
        for substring, replacement in renames.items():
            name = name.replace(substring, replacement)
        published[name] = tensor
    return published
