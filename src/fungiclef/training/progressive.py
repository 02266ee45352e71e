"""Cheaper steps in the early phase of training: patch dropout for ViTs, and progressive resizing for ConvNets."""

import torch
from timm.layers import PatchDropout, PatchDropoutWithIndices
from timm.models import Eva, VisionTransformer

from fungiclef.models.classifier import Classifier
from fungiclef.models.model import Model

_MIN_IMAGE_SIZE = 128  # below this, pretrained features degrade too much
_IMAGE_SIZE_MULTIPLE = 32


def supports_patch_dropout(network: Classifier) -> bool:
    return isinstance(network.backbone.network, VisionTransformer | Eva)


def set_patch_dropout(network: Classifier, drop_rate: float) -> None:
    """Set a ViT's patch dropout. It is active only in train mode, so it does not affect a saved model."""
    vit = network.backbone.network
    dropout_class = PatchDropoutWithIndices if isinstance(vit, Eva) else PatchDropout  # Eva selects its RoPE by index
    vit.patch_drop = dropout_class(drop_rate, vit.num_prefix_tokens)


def get_early_image_size(model: Model) -> int:
    """Return the image size of the early phase.

    It is the full size for a network that uses patch dropout instead, or has a fixed input size, as MetaFormer does.
    """
    config = model.config
    full_size = config.data.image_size
    early_size = _IMAGE_SIZE_MULTIPLE * round(config.train.early_size * full_size / _IMAGE_SIZE_MULTIPLE)
    early_size = max(early_size, _MIN_IMAGE_SIZE)
    is_reduced = config.train.early_share > 0 and config.train.early_size < 1 and early_size < full_size
    if is_reduced and not supports_patch_dropout(model.network) and _accepts_image_size(model, early_size):
        return early_size
    return full_size


@torch.no_grad()
def _accepts_image_size(model: Model, image_size: int) -> bool:
    network = model.network
    device = network.mean.device
    was_training = network.training
    images = torch.zeros(1, 3, image_size, image_size, device=device)
    metadata = torch.zeros(1, sum(model.metadata_encoder.group_dims), device=device)
    try:
        network.eval().predict(images, metadata)
    except (AssertionError, RuntimeError, ValueError):
        return False
    finally:
        network.train(was_training)
    return True
