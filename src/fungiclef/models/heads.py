"""The layers that turn image or metadata features into logits."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

_METADATA_HIDDEN_DIM = 128


class LinearHead(nn.Linear):
    """A linear layer that runs in fp32 under autocast, because half precision cannot resolve close logits."""

    def __init__(self, in_features: int, num_classes: int) -> None:
        super().__init__(in_features, num_classes)
        nn.init.normal_(self.weight, std=0.1 / in_features**0.5)
        nn.init.zeros_(self.bias)

    def forward(self, features: Tensor) -> Tensor:
        with torch.autocast(features.device.type, enabled=False):
            return super().forward(features.float())

    @torch.no_grad()
    def add_to_classes(self, class_indices: Tensor, weight: Tensor, bias: Tensor) -> None:
        """Add `weight` and `bias` to the parameters of the classes in `class_indices`."""
        class_indices = class_indices.to(self.weight.device)
        self.weight[class_indices] += weight.to(self.weight)
        self.bias[class_indices] += bias.to(self.bias)


def create_metadata_head(metadata_dims: Sequence[int], num_classes: int) -> nn.Sequential:
    """Create the MLP from encoded metadata to the logits that are added to those of the image."""
    return nn.Sequential(
        nn.Linear(sum(metadata_dims), _METADATA_HIDDEN_DIM),
        nn.GELU(),
        nn.LayerNorm(_METADATA_HIDDEN_DIM),
        LinearHead(_METADATA_HIDDEN_DIM, num_classes),
    )
