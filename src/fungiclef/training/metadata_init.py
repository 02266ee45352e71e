"""The warm start of the metadata layers, which a short fine-tuning run has too few steps to train."""

import copy
import logging
from collections.abc import Iterator
from itertools import islice

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fungiclef.class_index import UNKNOWN
from fungiclef.data.metadata import MetadataEncoder
from fungiclef.decision.significance import is_significant_improvement
from fungiclef.models.metaformer import MetadataEmbedder
from fungiclef.models.model import Model
from fungiclef.models.serialization import open_tensor_file
from fungiclef.training.run_directory import RunDirectory

logger = logging.getLogger(__name__)

_BATCH_SIZE = 256
_LEARNING_RATE = 3e-3
_WEIGHT_DECAY = 0.1
_GROUP_DROP_RATE = 0.2
_STEPS_PER_ROUND = 10
_MAX_ROUNDS = 60
_MAX_ROUNDS_WITHOUT_IMPROVEMENT = 4
_MIN_LOSS_IMPROVEMENT = 1e-3
_MIN_Z_SCORE = 2
_VALIDATION_STRIDE = 4
_MIN_VALIDATION_ROWS = 4
_MAX_VALIDATION_ROWS = 2000


def init_metadata_layers(model: Model, train_table: pd.DataFrame) -> None:
    """Fit the metadata head to log(p(class | metadata) / p(class)), without the images (`train.warm_start`).

    The number of steps is selected on a quarter of the training observations. If the metadata does not predict their
    classes, the head outputs zeros. MetaFormer's new metadata tokens start independent of their input, so that they
    add no noise to the pretrained features.
    """
    for module in model.network.modules():
        if isinstance(module, MetadataEmbedder):
            module.zero_input_weights()
    head = model.network.metadata_head
    if head is None:
        return
    for parameter in head[-1].parameters():
        nn.init.zeros_(parameter)

    observations = train_table[train_table["label"] != UNKNOWN].drop_duplicates(["group", "label"])
    device = next(head.parameters()).device
    features = torch.tensor(model.metadata_encoder.encode(observations), device=device)
    labels = torch.tensor(model.classes.index.encode_labels(observations["label"].to_numpy()), device=device)
    group_dims = model.metadata_encoder.group_dims
    groups = observations["group"].to_numpy()
    validation_groups = np.random.default_rng(0).permutation(np.unique(groups))[::_VALIDATION_STRIDE]
    is_validation = torch.tensor(np.isin(groups, validation_groups[:_MAX_VALIDATION_ROWS]), device=device)

    round_count = _select_round_count(copy.deepcopy(head), features, labels, is_validation, group_dims)
    if not round_count:
        logger.info("The metadata does not predict the classes of the training observations on its own.")
    for _ in islice(_iter_training_rounds(head, features, labels, group_dims), round_count):
        pass


def restore_metadata_encoder(encoder: MetadataEncoder, run_directory: RunDirectory | None) -> MetadataEncoder:
    """Return `encoder`, without its location scales if the run was paused by a version that had none."""
    if run_directory is None or "location" not in encoder.groups or not run_directory.resume_path.exists():
        return encoder
    legacy_encoder = encoder.without_location_scales()
    group_index = list(encoder.groups).index("location")
    legacy_input_dims = {
        "metadata_head.0.weight": sum(legacy_encoder.group_dims),
        f"stage3.metadata.{group_index}.embed.0.weight": legacy_encoder.group_dims[group_index],
    }
    with open_tensor_file(run_directory.resume_path) as (_, tensors):
        for name, tensor in tensors.items():
            for suffix, input_dim in legacy_input_dims.items():
                if name.endswith(suffix):
                    return legacy_encoder if tensor.shape[1] == input_dim else encoder
    return encoder


def _select_round_count(
    head: nn.Sequential, features: Tensor, labels: Tensor, is_validation: Tensor, group_dims: list[int]
) -> int:
    """Train `head` with early stopping. Return the best number of rounds, or 0 if it gains nothing significant."""
    train_labels = labels[~is_validation]
    is_scored = is_validation & torch.isin(labels, train_labels)
    if is_scored.sum() < _MIN_VALIDATION_ROWS:
        return 0
    log_counts = _compute_log_counts(head, train_labels)

    @torch.no_grad()
    def compute_losses() -> np.ndarray:
        logits = head(features[is_scored]) + log_counts
        return F.cross_entropy(logits, labels[is_scored], reduction="none").cpu().numpy()

    baseline_losses = best_losses = compute_losses()
    best_round = 0
    for round_number in _iter_training_rounds(head, features[~is_validation], train_labels, group_dims):
        losses = compute_losses()
        if losses.mean() < best_losses.mean() - _MIN_LOSS_IMPROVEMENT:
            best_round, best_losses = round_number, losses
        if round_number - best_round >= _MAX_ROUNDS_WITHOUT_IMPROVEMENT:
            break
    return best_round if is_significant_improvement(baseline_losses, best_losses, _MIN_Z_SCORE) else 0


def _iter_training_rounds(
    head: nn.Sequential, features: Tensor, labels: Tensor, group_dims: list[int]
) -> Iterator[int]:
    """Train `head` in place, and yield the number of completed rounds after each one."""
    generator = torch.Generator().manual_seed(0)
    optimizer = torch.optim.AdamW(head.parameters(), _LEARNING_RATE, weight_decay=_WEIGHT_DECAY, fused=True)
    log_counts = _compute_log_counts(head, labels)
    feature_groups = torch.repeat_interleave(torch.tensor(group_dims))
    for round_number in range(1, _MAX_ROUNDS + 1):
        for _ in range(_STEPS_PER_ROUND):
            rows = torch.randint(len(labels), (_BATCH_SIZE,), generator=generator).to(labels.device)
            is_kept = torch.rand(_BATCH_SIZE, len(group_dims), generator=generator) >= _GROUP_DROP_RATE
            logits = head(features[rows] * is_kept[:, feature_groups].to(labels.device))
            F.cross_entropy(logits + log_counts, labels[rows]).backward()
            optimizer.step()
            optimizer.zero_grad()
        yield round_number


def _compute_log_counts(head: nn.Sequential, labels: Tensor) -> Tensor:
    """Return the logit offsets that account for the class frequencies. A class without labels gets no gradient."""
    num_classes = len(head[-1].get_parameter("bias"))
    return torch.bincount(labels, minlength=num_classes).log()
