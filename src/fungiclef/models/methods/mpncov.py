"""MPN-COV: global covariance pooling with iterative matrix square root normalization (Li et al., 2018)."""

from typing import ClassVar

import torch
from torch import Tensor, nn

from fungiclef.models.classifier import MapClassifier
from fungiclef.models.heads import LinearHead


def compute_covariance(feature_maps: Tensor) -> Tensor:
    """Return the channel covariance over all locations, shape `(batch_size, num_channels, num_channels)`."""
    samples = feature_maps.flatten(2).float()
    centered = samples - samples.mean(2, keepdim=True)
    with torch.autocast(feature_maps.device.type, enabled=False):  # the products overflow fp16
        return centered @ centered.mT / samples.shape[2]


def compute_matrix_sqrt(matrices: Tensor, num_iterations: int) -> Tensor:
    """Approximate the square roots of a batch of positive semidefinite matrices by Newton-Schulz iteration.

    Dividing by the trace makes the iteration converge, and multiplying by its square root restores the scale.
    """
    with torch.autocast(matrices.device.type, enabled=False):
        trace = matrices.diagonal(dim1=1, dim2=2).sum(1).clamp_min(1e-6)[:, None, None]
        identity = torch.eye(matrices.shape[1], dtype=matrices.dtype, device=matrices.device)
        root = matrices / trace
        inverse_root = None  # stands for the identity, which saves two matrix products
        for iteration in range(num_iterations):
            correction = 1.5 * identity - 0.5 * (root if inverse_root is None else inverse_root @ root)
            root = root @ correction
            if iteration < num_iterations - 1:
                inverse_root = correction if inverse_root is None else correction @ inverse_root
        return root * trace.sqrt()


class MPNCOV(MapClassifier):
    """Classifies the upper triangle of the square root of the channel covariance.

    Options:
        channels: Number of channels after the 1x1 reduction.
        steps: Number of Newton-Schulz iterations.
    """

    defaults: ClassVar = {"channels": 256, "steps": 5}
    supports_prototypes = False  # the embedding has tens of thousands of features

    def build(self) -> None:
        reduced_channels = int(self.options["channels"])
        self.reduce = nn.Sequential(
            nn.Conv2d(self.num_channels, reduced_channels, 1, bias=False),
            nn.BatchNorm2d(reduced_channels),
            nn.ReLU(),
        )
        self.head = LinearHead(reduced_channels * (reduced_channels + 1) // 2, self.num_classes)

    def embed(self, images: Tensor, metadata: Tensor) -> Tensor:
        feature_maps = self.reduce(self.backbone.forward_features(images))
        root = compute_matrix_sqrt(compute_covariance(feature_maps), int(self.options["steps"]))
        row_indices, column_indices = torch.triu_indices(*root.shape[1:], device=root.device)
        return root.flatten(1).index_select(1, row_indices * root.shape[2] + column_indices)
