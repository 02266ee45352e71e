"""S3N: Selective Sparse Sampling for Fine-Grained Image Recognition (Ding et al., 2019).

The image is resampled with a higher density around the peaks of its class response map.
"""

from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fungiclef.models.classifier import Criterion, MapClassifier
from fungiclef.models.heads import LinearHead

_GRID_SIZE = 31
_TOP_K_CLASSES = 5
_MAX_PEAKS = 8
_SAMPLER_KERNEL_STD = 5.5  # in grid cells


def compute_response_map(class_maps: Tensor, entropy_threshold: float) -> Tensor:
    """Return the top class's activation map if the top-5 entropy is low, or else the mean of the top 5 maps.

    Args:
        class_maps: Shape `(batch_size, num_classes, height, width)`.
        entropy_threshold: The largest entropy at which only the top class is used.

    Returns:
        Values in [0, 1], shape `(batch_size, _GRID_SIZE, _GRID_SIZE)`.
    """
    top_classes = class_maps.mean((2, 3)).softmax(1).topk(min(_TOP_K_CLASSES, class_maps.shape[1]))
    top_maps = class_maps.take_along_dim(top_classes.indices[..., None, None], 1)
    is_confident = torch.special.entr(top_classes.values).sum(1) <= entropy_threshold
    response = torch.where(is_confident[:, None, None], top_maps[:, 0], top_maps.mean(1))
    response = F.interpolate(response[:, None], _GRID_SIZE, mode="bilinear", align_corners=False)[:, 0]
    response = response - response.amin((1, 2), keepdim=True)
    return response / response.amax((1, 2), keepdim=True).clamp_min(1e-6)


def find_peaks(response: Tensor) -> Tensor:
    """Return the mask of the local maxima that exceed the map's mean."""
    is_local_maximum = response == F.max_pool2d(response, kernel_size=3, stride=1, padding=1)
    return is_local_maximum & (response > response.mean((1, 2), keepdim=True))


def compute_sampling_density(is_peak: Tensor, amplitudes: Tensor, radii: Tensor, min_density: float) -> Tensor:
    """Return a sum of Gaussians on the highest peaks, plus `min_density`, which preserves the context.

    All tensors have shape `(batch_size, _GRID_SIZE, _GRID_SIZE)`. `radii` are fractions of the image size.
    """
    peak_amplitudes, peak_indices = (is_peak * amplitudes).flatten(1).topk(_MAX_PEAKS)
    coordinates = torch.arange(_GRID_SIZE, device=is_peak.device)
    squared_dx = (coordinates - peak_indices[..., None] % _GRID_SIZE).square()
    squared_dy = (coordinates - peak_indices[..., None] // _GRID_SIZE).square()
    double_variance = 2 * (_GRID_SIZE * radii.flatten(1).gather(1, peak_indices)).square()
    gaussians = torch.exp(-(squared_dy[..., :, None] + squared_dx[..., None, :]) / double_variance[..., None, None])
    return min_density + (peak_amplitudes[..., None, None] * gaussians).sum(1)


def compute_sampling_grid(density: Tensor, output_size: torch.Size) -> Tensor:
    """Return the `F.grid_sample` grid, shape `(batch_size, *output_size, 2)`, that magnifies the dense regions.

    Each output pixel samples the mean of the surrounding coordinates, weighted by `density` and a Gaussian kernel.
    The kernel is separable, so each convolution is two matrix products.
    """
    padding = _GRID_SIZE - 1
    coordinates = torch.arange(-padding, _GRID_SIZE + padding, device=density.device)
    offsets = coordinates - coordinates[padding:-padding, None]
    kernel = torch.exp(-(offsets / _SAMPLER_KERNEL_STD).square() / 2)
    coordinate_kernel = kernel * ((coordinates + 0.5) * 2 / _GRID_SIZE - 1)
    padded_density = F.pad(density[:, None], (padding,) * 4, mode="replicate")[:, 0]
    weighted_x = kernel @ padded_density @ coordinate_kernel.T
    weighted_y = coordinate_kernel @ padded_density @ kernel.T
    grid = torch.stack([weighted_x, weighted_y], 1)
    total_weight = kernel @ padded_density @ kernel.T
    grid = (grid / total_weight[:, None]).clamp(-1, 1)
    return F.interpolate(grid, output_size, mode="bilinear", align_corners=True).permute(0, 2, 3, 1)


class S3N(MapClassifier):
    """Classifies the image, a discriminative view and a complementary view, separately and jointly.

    Options:
        entropy_gate: See `compute_response_map`.
        floor: The sampling density far from all peaks.
        discriminative_radius: Initial radius of the Gaussians on strong peaks. It is learned.
        complementary_radius: Initial radius of the Gaussians on weak peaks. It is learned.
    """

    defaults: ClassVar = {
        "entropy_gate": 0.2,
        "floor": 0.09,
        "discriminative_radius": 0.09,
        "complementary_radius": 0.15,
    }
    views_per_photo = 3
    head: LinearHead
    supports_prototypes = False  # the embedding includes views that the head selects

    def build(self) -> None:
        self.head = LinearHead(self.num_channels, self.num_classes)
        self.view_heads = nn.ModuleList(LinearHead(self.num_channels, self.num_classes) for _ in range(2))
        self.joint_head = LinearHead(3 * self.num_channels, self.num_classes)
        radii = [self.options["discriminative_radius"], self.options["complementary_radius"]]
        self.log_radii = nn.Parameter(torch.tensor(radii).log())

    def resample_images(self, images: Tensor, feature_maps: Tensor) -> Tensor:
        """Return the discriminative views, which magnify strong peaks, then the complementary views (weak peaks)."""
        with torch.autocast(images.device.type, enabled=False):
            with torch.no_grad():
                class_maps = F.conv2d(feature_maps.float(), self.head.weight[..., None, None], self.head.bias)
                response = compute_response_map(class_maps, self.options["entropy_gate"])
            is_peak = find_peaks(response)
            is_strong = response >= (torch.rand_like(response) if self.training else 0.5)
            scores = response.clamp_min(0.1)
            radii = self.log_radii.exp()
            min_density = self.options["floor"]
            densities = [
                compute_sampling_density(is_peak & is_strong, scores, radii[0] * scores.sqrt(), min_density),
                compute_sampling_density(is_peak & ~is_strong, 1 / scores, radii[1] * scores.sqrt(), min_density),
            ]
            grid = compute_sampling_grid(torch.cat(densities), images.shape[2:]).nan_to_num()
            return F.grid_sample(images.repeat(2, 1, 1, 1), grid, padding_mode="border", align_corners=False)

    def forward_branches(self, images: Tensor, metadata: Tensor) -> tuple[list[Tensor], Tensor]:
        """Return the logits of the original, discriminative, complementary and joint branch, and the joint features."""
        feature_maps = self.backbone.forward_features(images)
        views = self.resample_images(images, feature_maps).contiguous(memory_format=torch.channels_last)
        image_features = feature_maps.mean((2, 3))
        view_features = self.backbone.forward_features(views).mean((2, 3)).chunk(2)
        joint_features = torch.cat([image_features, *view_features], 1)
        heads = [self.head, *self.view_heads, self.joint_head]
        branch_logits = [
            self.add_metadata_logits(head(features), metadata)
            for head, features in zip(heads, [image_features, *view_features, joint_features], strict=True)
        ]
        return branch_logits, joint_features

    def predict(self, images: Tensor, metadata: Tensor) -> tuple[Tensor, Tensor]:
        branch_logits, joint_features = self.forward_branches(images, metadata)
        return branch_logits[-1], joint_features

    def loss(self, images: Tensor, metadata: Tensor, criterion: Criterion) -> Tensor:
        branch_logits, _ = self.forward_branches(images, metadata)
        return torch.stack([criterion(logits) for logits in branch_logits]).mean()

    def add_to_logits(self, class_indices: Tensor, weight: Tensor, bias: Tensor) -> None:
        self.joint_head.add_to_classes(class_indices, weight, bias)
