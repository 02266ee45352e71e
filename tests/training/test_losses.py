import math

import pytest
import torch
import torch.nn.functional as F

from fungiclef.errors import UserError
from fungiclef.training.losses import LOSSES, BatchCriterion, ClassificationLoss, compute_seesaw_logits
from support import create_tiny_config

LOGITS = torch.tensor([[2, 1, 0, -1, 0.5], [0, 3, 1, 1, -2], [4, 0, 0, 1, 1]])
LABELS = torch.tensor([0, 3, 4])
CLASS_COUNTS = torch.tensor([201, 50, 10, 3, 1])


def create_loss(*train_overrides, is_poisonous=None):
    config = create_tiny_config(*(f"train.{override}" for override in train_overrides))
    return ClassificationLoss(config.train, 5, is_poisonous)


def test_seesaw_matches_reference_value():
    logits = compute_seesaw_logits(LOGITS, LABELS, CLASS_COUNTS, p=0.8, q=2)
    assert F.cross_entropy(logits, LABELS) == pytest.approx(5.0452, abs=1e-4)


def test_seesaw_with_zero_exponents_keeps_logits():
    assert torch.equal(compute_seesaw_logits(LOGITS, LABELS, CLASS_COUNTS, p=0, q=0), LOGITS)


def test_mixup_criterion_equals_soft_target_loss():
    loss = create_loss("loss=cross_entropy", "label_smoothing=0.1")
    labels_b = LABELS.flip(0)
    mixup_lambda = torch.tensor([0.2, 0.5, 1])
    targets = torch.lerp(F.one_hot(labels_b).float(), F.one_hot(LABELS).float(), mixup_lambda[:, None])
    expected = F.cross_entropy(LOGITS, targets, label_smoothing=0.1)
    torch.testing.assert_close(BatchCriterion(loss, LABELS, labels_b, mixup_lambda)(LOGITS), expected)


def test_focal_loss_matches_formula():
    cross_entropy = F.cross_entropy(LOGITS, LABELS, reduction="none")
    expected = (1 - (-cross_entropy).exp()) ** 2 * cross_entropy
    torch.testing.assert_close(create_loss("loss=focal")(LOGITS, LABELS), expected)


def test_focal_loss_has_finite_gradient_for_saturated_logits():
    logits = (1000 * LOGITS).requires_grad_()
    create_loss("loss=focal", "focal_gamma=0.5")(logits, LABELS).sum().backward()
    assert logits.grad.isfinite().all()


def test_custom_loss_needs_only_registry_entry(monkeypatch):
    with pytest.raises(UserError, match="seesaw, cross_entropy, focal"):
        create_loss("loss=custom")
    monkeypatch.setitem(LOSSES, "custom", lambda logits, *_: logits.sum(1))
    assert torch.equal(create_loss("loss=custom")(LOGITS, LABELS), LOGITS.sum(1))


@pytest.mark.parametrize("name", LOSSES)
def test_unknown_labels_get_uniform_loss_and_are_not_counted(name):
    loss = create_loss(f"loss={name}", "unknown_weight=0.5")
    labels = torch.tensor([1, -1, 4])
    loss.update_class_counts(labels)
    assert loss.counts.tolist() == [0, 1, 0, 0, 1]
    losses = loss(LOGITS, labels)
    assert losses[1] == pytest.approx(0.5 * (F.cross_entropy(LOGITS[1], torch.full((5,), 0.2)) - math.log(5)))
    assert torch.equal(losses[::2], loss(LOGITS[::2], labels[::2]))


def test_poison_loss_applies_only_to_poisonous_targets():
    baseline_losses = create_loss()(LOGITS, LABELS)
    losses = create_loss("poison_weight=2", is_poisonous=[True, False, False, False, True])(LOGITS, LABELS)
    poisonous_and_edible_means = torch.tensor([[1.25, 0], [2.5, 1 / 3]])
    expected = 2 * F.cross_entropy(poisonous_and_edible_means, torch.tensor([0, 0]), reduction="none")
    assert (losses - baseline_losses).tolist() == pytest.approx([expected[0].item(), 0, expected[1].item()], abs=1e-5)
    assert torch.equal(create_loss("poison_weight=2")(LOGITS, LABELS), baseline_losses)


def test_genus_term_is_the_negative_log_probability_of_the_genus():
    config = create_tiny_config("train.loss=cross_entropy", "train.genus_weight=2").train
    loss = ClassificationLoss(config, 5, genera=["Amanita", "Boletus", "Amanita", "", ""])
    probabilities = torch.tensor([0.1, 0.2, 0.3, 0.15, 0.25])
    losses = loss(probabilities.log().expand(3, 5), torch.tensor([0, 1, 3]))
    expected = -torch.tensor([0.1 * 0.4**2, 0.2 * 0.2**2, 0.15]).log()
    torch.testing.assert_close(losses, expected)
