"""Classification losses, and the genus, unknown and poison terms that combine with any of them."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import pandas as pd
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fungiclef.class_index import UNKNOWN
from fungiclef.config.plugins import register_entry, validate_entry_name
from fungiclef.config.schema import TrainConfig
from fungiclef.errors import get_registered

_SEESAW_EPSILON = 0.01
_POISON_TOP_K = 5

type LossFunction = Callable[[Tensor, Tensor, Tensor, TrainConfig], Tensor]
"""`(logits, labels, class_counts, config) -> losses`.

`logits` has shape (batch_size, num_classes), and `labels` and `losses` have shape (batch_size,). `class_counts`, of
shape (num_classes,), holds the number of training images seen so far.
"""


def cross_entropy_loss(logits: Tensor, labels: Tensor, class_counts: Tensor, config: TrainConfig) -> Tensor:
    return F.cross_entropy(logits, labels, reduction="none", label_smoothing=config.label_smoothing)


def seesaw_loss(logits: Tensor, labels: Tensor, class_counts: Tensor, config: TrainConfig) -> Tensor:
    """Compute the Seesaw loss (Wang et al., 2021)."""
    adjusted_logits = compute_seesaw_logits(logits, labels, class_counts, config.seesaw_p, config.seesaw_q)
    return cross_entropy_loss(adjusted_logits, labels, class_counts, config)


def focal_loss(logits: Tensor, labels: Tensor, class_counts: Tensor, config: TrainConfig) -> Tensor:
    """Compute the focal loss (Lin et al., 2017): cross-entropy scaled by `(1 - p_target) ** gamma`."""
    target_probability = logits.softmax(1).gather(1, labels[:, None]).squeeze(1)
    error_probability = (1 - target_probability).clamp_min(1e-7)  # at 0, a gamma below 1 has an infinite gradient
    return error_probability**config.focal_gamma * cross_entropy_loss(logits, labels, class_counts, config)


LOSSES: dict[str, LossFunction] = {"seesaw": seesaw_loss, "cross_entropy": cross_entropy_loss, "focal": focal_loss}
"""The values of `train.loss`."""


def register_loss(name: str) -> Callable[[LossFunction], LossFunction]:
    """Return a decorator that makes a `LossFunction` available as `train.loss=name`. See docs/plugins.md.

    Example:
        >>> @fungiclef.register_loss("balanced_softmax")
        ... def balanced_softmax_loss(logits, labels, class_counts, config):
        ...     return F.cross_entropy(logits + class_counts.clamp_min(1).log(), labels, reduction="none")
    """
    validate_entry_name(name, "register_loss")

    def register(loss_function: LossFunction) -> LossFunction:
        register_entry(LOSSES, "train.loss", name, loss_function)
        return loss_function

    return register


def compute_seesaw_logits(logits: Tensor, labels: Tensor, class_counts: Tensor, p: float, q: float) -> Tensor:
    """Add Seesaw's mitigation and compensation terms to the negative-class logits.

    Args:
        logits: (batch_size, num_classes).
        labels: (batch_size,).
        class_counts: (num_classes,).
        p: The mitigation exponent, which lowers the logits of classes that are rarer than the target.
        q: The compensation exponent, which raises the logits of classes that outscore the target.
    """
    target_indices = labels[:, None]
    log_counts = class_counts.clamp_min(1).float().log()
    mitigation = (log_counts - log_counts[target_indices]).clamp_max(0)
    log_probabilities = logits.detach().log_softmax(1)
    target_log_probability = log_probabilities.gather(1, target_indices).clamp_min(math.log(_SEESAW_EPSILON))
    compensation = (log_probabilities - target_log_probability).clamp_min(0)
    return logits + p * mitigation + q * compensation


def uniform_loss(logits: Tensor) -> Tensor:
    """Compute the cross-entropy with the uniform distribution, minus its minimum of log(num_classes)."""
    return -logits.log_softmax(1).mean(1) - math.log(logits.shape[1])


def genus_loss(logits: Tensor, labels: Tensor, genus_indices: Tensor) -> Tensor:
    """Compute the cross-entropy of the genus, whose probability is the sum over its species.

    Args:
        logits: (batch_size, num_classes).
        labels: (batch_size,).
        genus_indices: (num_classes,), negative for a class without a genus, which gets a loss of 0.
    """
    target_genera = genus_indices[labels]
    genus_logits = logits.masked_fill(genus_indices != target_genera[:, None], -math.inf).logsumexp(1)
    return (target_genera >= 0) * (logits.logsumexp(1) - genus_logits)


def poison_loss(logits: Tensor, poisonous_indices: Tensor, edible_indices: Tensor) -> Tensor:
    """Compute the binary cross-entropy of "poisonous" between the mean top-k poisonous and edible logits."""

    def compute_top_k_mean(class_indices: Tensor) -> Tensor:
        return logits[:, class_indices].topk(min(_POISON_TOP_K, len(class_indices))).values.mean(1)

    return F.softplus(compute_top_k_mean(edible_indices) - compute_top_k_mean(poisonous_indices))


class ClassificationLoss(nn.Module):
    """The per-image loss that `train.loss` selects, with the optional genus, poison and unknown terms.

    Args:
        config: Selects the loss and the weights of the terms.
        num_classes: The number of logits.
        is_poisonous: One flag per class.
        genera: One name per class, or "" if it is unknown.
    """

    counts: Tensor
    """The number of training images seen so far, per class."""
    is_poisonous: Tensor
    poisonous_indices: Tensor
    edible_indices: Tensor
    genus_indices: Tensor

    def __init__(
        self,
        config: TrainConfig,
        num_classes: int,
        is_poisonous: Sequence[bool] | None = None,
        genera: Sequence[str] = (),
    ) -> None:
        super().__init__()
        self.config = config
        self.loss_function = get_registered(config.loss, LOSSES, "train.loss")
        poison_mask = torch.tensor(is_poisonous or [False] * num_classes)
        self.register_buffer("counts", torch.zeros(num_classes, dtype=torch.long))
        self.register_buffer("is_poisonous", poison_mask, persistent=False)
        self.register_buffer("poisonous_indices", poison_mask.nonzero().flatten(), persistent=False)
        self.register_buffer("edible_indices", (~poison_mask).nonzero().flatten(), persistent=False)
        genus_indices, _ = pd.factorize(pd.Series([genus or None for genus in genera], dtype=object))
        self.register_buffer("genus_indices", torch.tensor(genus_indices), persistent=False)
        self.has_genus_term = bool(config.genus_weight and any(genera))
        self.has_poison_term = bool(config.poison_weight and len(self.poisonous_indices) and len(self.edible_indices))

    def update_class_counts(self, global_labels: Tensor) -> None:
        """Count the labels of a global batch, so that Seesaw is independent of the ranks and micro-batches."""
        self.counts.index_add_(0, global_labels.clamp_min(0), (global_labels != UNKNOWN).long())

    def forward(self, logits: Tensor, labels: Tensor) -> Tensor:
        """Return the losses (batch_size,) of logits (batch_size, num_classes). A label may be UNKNOWN."""
        config = self.config
        logits = logits.float()
        class_indices = labels.clamp_min(0)  # masking out the unknown rows would synchronize with the GPU
        losses = self.loss_function(logits, class_indices, self.counts, config)
        if self.has_genus_term:
            losses = losses + config.genus_weight * genus_loss(logits, class_indices, self.genus_indices)
        if self.has_poison_term:
            poison_losses = poison_loss(logits, self.poisonous_indices, self.edible_indices)
            losses = losses + config.poison_weight * self.is_poisonous[class_indices] * poison_losses
        if config.unknown_weight:
            losses = torch.where(labels == UNKNOWN, config.unknown_weight * uniform_loss(logits), losses)
        return losses


@dataclass(frozen=True)
class BatchCriterion:
    """A loss bound to the targets of one micro-batch. Calling it on logits returns the mean loss.

    Cross-entropy is linear in its target, so interpolating the losses of two labels equals the soft-target loss.
    """

    loss: ClassificationLoss
    labels: Tensor
    labels_b: Tensor | None = None
    mixup_lambda: Tensor | None = None

    def __call__(self, logits: Tensor) -> Tensor:
        losses = self.loss(logits, self.labels)
        if self.labels_b is not None and self.mixup_lambda is not None:
            losses = torch.lerp(self.loss(logits, self.labels_b), losses, self.mixup_lambda)
        return losses.mean()
