"""WS-DAN: Weakly Supervised Data Augmentation Network (Hu et al., 2019).

Attention maps locate object parts, and guide the cropping and dropping that augment each image.
"""

from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fungiclef.models.classifier import Criterion, MapClassifier
from fungiclef.models.heads import LinearHead


def pool_bilinear_attention(feature_maps: Tensor, attention_maps: Tensor) -> Tensor:
    """Apply bilinear attention pooling, a signed square root and L2 normalization.

    Args:
        feature_maps: Shape `(batch_size, num_channels, height, width)`.
        attention_maps: Shape `(batch_size, num_maps, height, width)`.

    Returns:
        Shape `(batch_size, num_maps * num_channels)`.
    """
    with torch.autocast(feature_maps.device.type, enabled=False):
        attention_maps = attention_maps.flatten(2).float()
        feature_maps = feature_maps.flatten(2).float()
        features = (attention_maps @ feature_maps.mT).flatten(1) / feature_maps.shape[2]
        return F.normalize(features * (features.abs() + 1e-4).rsqrt())


def apply_attention_crop(images: Tensor, attention: Tensor, threshold: Tensor | float, padding: float) -> Tensor:
    """Crop each image to the bounding box of its attention mask, and resize the crop to the image size.

    Args:
        images: Shape `(batch_size, 3, height, width)`.
        attention: One map per image, shape `(batch_size, map_height, map_width)`.
        threshold: Selects the mask after the map is scaled to [0, 1].
        padding: Added around the box, as a fraction of the image size.
    """
    mask = _upsample_attention(attention, images.shape[2:]) >= threshold
    affine_matrices = torch.zeros(len(images), 2, 3, device=images.device)
    for axis, is_occupied in enumerate((mask.any(1), mask.any(2))):
        start = (_compute_leading_margin(is_occupied) - padding).clamp_min(0)
        end = 1 - (_compute_leading_margin(is_occupied.flip(1)) - padding).clamp_min(0)
        affine_matrices[:, axis, axis] = end - start  # box size
        affine_matrices[:, axis, 2] = start + end - 1  # box center, in [-1, 1]
    with torch.autocast(images.device.type, enabled=False):
        grid = F.affine_grid(affine_matrices, list(images.shape), align_corners=False)
        return F.grid_sample(images, grid, padding_mode="border", align_corners=False)


def apply_attention_drop(images: Tensor, attention: Tensor, threshold: Tensor | float) -> Tensor:
    """Zero the attended region, so that the model has to learn other regions."""
    keep_mask = _upsample_attention(attention, images.shape[2:]) < threshold
    return images * keep_mask[:, None]


def _compute_leading_margin(is_occupied: Tensor) -> Tensor:
    """Return the fraction of each row that precedes its first True."""
    return is_occupied.int().argmax(1) / is_occupied.shape[1]


def _upsample_attention(attention: Tensor, size: torch.Size) -> Tensor:
    """Return the maps at `(batch_size, *size)`, each scaled to [0, 1]."""
    upsampled = F.interpolate(attention[:, None].float(), size, mode="bilinear")
    upsampled = upsampled - upsampled.amin((2, 3), keepdim=True)
    upsampled = upsampled / upsampled.amax((2, 3), keepdim=True).clamp_min(1e-12)
    return upsampled[:, 0]


class WSDAN(MapClassifier):
    """Trains on each image, an attention crop and an attention drop, with a center loss on the pooled features.

    Options:
        maps: Number of attention maps.
        centre_weight: Weight of the center loss.
        feature_scale: Multiplies the unit-norm features before the head.
    """

    defaults: ClassVar = {"maps": 32, "centre_weight": 1, "feature_scale": 10}
    views_per_photo = 3
    supports_prototypes = False  # the embedding depends on untrained attention maps
    head: LinearHead

    def build(self) -> None:
        num_maps = int(self.options["maps"])
        num_features = num_maps * self.num_channels
        # `attend` (the attention module) and `centres` (the class centers) are stored keys.
        self.attend = nn.Sequential(
            nn.Conv2d(self.num_channels, num_maps, 1, bias=False),
            nn.BatchNorm2d(num_maps),
            nn.ReLU(),
        )
        self.head = LinearHead(num_features, self.num_classes)
        self.centres = nn.Parameter(torch.zeros(self.num_classes, num_features))

    def forward_view(self, images: Tensor, metadata: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the logits, the pooled features and the detached attention maps."""
        feature_maps = self.backbone.forward_features(images)
        attention_maps = self.attend(feature_maps)
        features = pool_bilinear_attention(feature_maps, attention_maps)
        logits = self.add_metadata_logits(self.head(self.options["feature_scale"] * features), metadata)
        return logits, features, attention_maps.detach().float()

    def predict(self, images: Tensor, metadata: Tensor) -> tuple[Tensor, Tensor]:
        image_logits, features, attention_maps = self.forward_view(images, metadata)
        crops = apply_attention_crop(images, attention_maps.mean(1), threshold=0.1, padding=0.05)
        crop_logits, _, _ = self.forward_view(crops, metadata)
        return (image_logits + crop_logits) / 2, features

    def loss(self, images: Tensor, metadata: Tensor, criterion: Criterion) -> Tensor:
        image_logits, features, attention_maps = self.forward_view(images, metadata)

        map_weights = attention_maps.sum((2, 3)).sqrt().nan_to_num(0, 0) + 1e-6
        map_indices = torch.multinomial(map_weights, 2, replacement=True)  # one map to crop, and one to drop
        sampled_maps = attention_maps.take_along_dim(map_indices[..., None, None], 1)
        jitter = torch.rand(2, len(images), 1, 1, device=images.device)
        views = [
            apply_attention_crop(images, sampled_maps[:, 0], threshold=0.4 + 0.2 * jitter[0], padding=0.1),
            apply_attention_drop(images, sampled_maps[:, 1], threshold=0.2 + 0.3 * jitter[1]),
        ]
        view_logits, _, _ = self.forward_view(torch.cat(views), metadata.repeat(2, 1))
        crop_logits, drop_logits = view_logits.chunk(2)

        is_known = criterion.labels >= 0  # an unknown species has no center
        class_centers = F.embedding(criterion.labels.clamp_min(0), self.centres)
        center_loss = (is_known * (features - class_centers).square().sum(1)).mean()
        classification_loss = (criterion(image_logits) + criterion(crop_logits) + criterion(drop_logits)) / 3
        return classification_loss + self.options["centre_weight"] * center_loss

    def add_to_logits(self, class_indices: Tensor, weight: Tensor, bias: Tensor) -> None:
        """Update the head. Both test views use it, so the added term is linear in the mean of their features."""
        self.head.add_to_classes(class_indices, weight / self.options["feature_scale"], bias)
