"""DCL: Destruction and Construction Learning for Fine-Grained Image Recognition (Chen et al., 2019).

Shuffling an image's regions destroys the global layout, so the classifier has to rely on local details.
"""

from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fungiclef.models.classifier import Criterion, MapClassifier
from fungiclef.models.heads import LinearHead


def sample_region_permutation(batch_size: int, grid_size: int, max_jitter: float, device: torch.device) -> Tensor:
    """Sample the region confusion mechanism, which moves each region by less than `2 * max_jitter` per axis.

    Returns:
        The flat source index of each region, shape `(batch_size, grid_size, grid_size)`.
    """
    positions = torch.arange(grid_size, device=device)
    jitter = max_jitter * (2 * torch.rand(2, batch_size, grid_size, grid_size, device=device) - 1)
    source_indices = torch.arange(grid_size**2, device=device).view(1, grid_size, grid_size)
    source_indices = source_indices.expand(batch_size, -1, -1)
    source_indices = source_indices.gather(2, (positions + jitter[0]).argsort(2))  # within each row
    return source_indices.gather(1, (positions[:, None] + jitter[1]).argsort(1))  # within each column


def shuffle_regions(images: Tensor, source_indices: Tensor) -> Tensor:
    """Permute the regions of square `images`. A remainder that the grid does not cover is left unchanged."""
    batch_size, num_channels, image_size, _ = images.shape
    grid_size = source_indices.shape[1]
    region_size = image_size // grid_size
    covered_size = grid_size * region_size

    regions = images[..., :covered_size, :covered_size]
    regions = regions.reshape(batch_size, num_channels, grid_size, region_size, grid_size, region_size)
    regions = regions.permute(0, 2, 4, 1, 3, 5).flatten(1, 2)  # (batch_size, grid_size**2, num_channels, ...)
    batch_indices = torch.arange(batch_size, device=images.device)[:, None, None]
    regions = regions[batch_indices, source_indices].permute(0, 3, 1, 4, 2, 5)

    shuffled_images = images.clone()
    shuffled_images[..., :covered_size, :covered_size] = regions.reshape(batch_size, -1, covered_size, covered_size)
    return shuffled_images


def compute_location_targets(source_indices: Tensor) -> Tensor:
    """Return each region's source row and column in [-1, 1], shape `(batch_size, 2, grid_size, grid_size)`."""
    grid_size = source_indices.shape[1]
    coordinates = torch.stack([source_indices // grid_size, source_indices % grid_size], 1)
    return (coordinates + 0.5) * 2 / grid_size - 1


class DCL(MapClassifier):
    """Trains on each image and a shuffled copy, with an adversarial loss and a region alignment loss.

    Options:
        regions: Number of regions per axis.
        reach: The paper's neighborhood range `k`, in regions.
        adversarial_weight: Weight of the loss that discriminates shuffled images from original ones.
        location_weight: Weight of the region alignment loss.
    """

    defaults: ClassVar = {"regions": 7, "reach": 1, "adversarial_weight": 1, "location_weight": 1}
    views_per_photo = 2

    def build(self) -> None:
        self.head = LinearHead(self.num_channels, self.num_classes)
        self.discriminator = LinearHead(self.num_channels, 2)
        self.locator = nn.Conv2d(self.num_channels, 2, 1)  # the region alignment network

    def embed(self, images: Tensor, metadata: Tensor) -> Tensor:
        return self.backbone.forward_features(images).mean((2, 3))

    def loss(self, images: Tensor, metadata: Tensor, criterion: Criterion) -> Tensor:
        batch_size = len(images)
        grid_size = int(self.options["regions"])
        identity_indices = sample_region_permutation(batch_size, grid_size, 0, images.device)
        source_indices = sample_region_permutation(batch_size, grid_size, self.options["reach"], images.device)
        feature_maps = self.backbone.forward_features(torch.cat([images, shuffle_regions(images, source_indices)]))
        features = feature_maps.mean((2, 3))
        logits = self.add_metadata_logits(self.head(features), metadata.repeat(2, 1))
        original_logits, shuffled_logits = logits.chunk(2)

        is_shuffled = torch.arange(2, device=images.device).repeat_interleave(batch_size)
        adversarial_loss = F.cross_entropy(self.discriminator(features), is_shuffled)
        locations = F.adaptive_avg_pool2d(self.locator(feature_maps).float(), grid_size).tanh()
        location_targets = compute_location_targets(torch.cat([identity_indices, source_indices]))
        location_loss = F.l1_loss(locations, location_targets)
        auxiliary_loss = (
            self.options["adversarial_weight"] * adversarial_loss + self.options["location_weight"] * location_loss
        )
        return criterion(original_logits) + criterion(shuffled_logits) + auxiliary_loss
