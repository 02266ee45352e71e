"""MaxEnt: Maximum-Entropy Fine-Grained Classification (Dubey et al., 2018)."""

from typing import ClassVar

from torch import Tensor

from fungiclef.models.classifier import Classifier, Criterion


def compute_mean_entropy(logits: Tensor) -> Tensor:
    return -(logits.softmax(1) * logits.log_softmax(1)).sum(1).mean()


class MaxEnt(Classifier):
    """Subtracts the prediction's entropy from the loss, which lowers the confidence among similar classes."""

    defaults: ClassVar = {"entropy_weight": 0.5}

    def loss(self, images: Tensor, metadata: Tensor, criterion: Criterion) -> Tensor:
        logits, _ = self.predict(images, metadata)
        return criterion(logits) - self.options["entropy_weight"] * compute_mean_entropy(logits)
