"""Res50+: global max pooling, and BatchNorm before the classification head."""

import torch.nn.functional as F
from torch import Tensor, nn

from fungiclef.models.classifier import MapClassifier
from fungiclef.models.heads import LinearHead


class Res50Plus(MapClassifier):
    supports_prototypes = False  # the embedding passes through an untrained BatchNorm

    def build(self) -> None:
        self.norm = nn.BatchNorm1d(self.num_channels)
        self.head = LinearHead(self.num_channels, self.num_classes)

    def embed(self, images: Tensor, metadata: Tensor) -> Tensor:
        features = self.backbone.forward_features(images).amax((2, 3)).float()
        if len(features) > 1:
            return self.norm(features)
        # A batch of one image has no variance, so it uses the running statistics even in training.
        return F.batch_norm(features, self.norm.running_mean, self.norm.running_var, self.norm.weight, self.norm.bias)
