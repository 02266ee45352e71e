"""Sampling, augmentation and mixing of training batches.

A batch depends only on the seed and its step, not on the rank, the worker or the micro-batch size that produces it.
"""

import copy
import math
from collections.abc import Iterator
from typing import NamedTuple, Self

import cv2
import numpy as np
import pandas as pd
import torch
from torch import Tensor
from torch.utils.data import Dataset

from fungiclef.class_index import UNKNOWN
from fungiclef.config.schema import AugmentConfig, Config
from fungiclef.data.image_io import ImageDecodeError, decode_image, load_cached_image
from fungiclef.data.transforms import TrainTransform
from fungiclef.errors import UserError
from fungiclef.inference.dataloader import ImageReader
from fungiclef.inference.predict import PredictOptions
from fungiclef.models.model import Model
from fungiclef.training.progressive import get_early_image_size, supports_patch_dropout

# Independent random streams.
_SAMPLING_STREAM = 0
_AUGMENTATION_STREAM = 1
_MIXING_STREAM = 2

_CROP_RATIO = 0.875
_MAX_CONSECUTIVE_DECODE_ERRORS = 50


class MicroBatchSpec(NamedTuple):
    """The index of one micro-batch: the rows of one forward pass, and their position in the global batch."""

    step: int
    row_indices: list[int]
    offset: int
    """The index of its first row in the global batch."""
    global_labels: np.ndarray
    """The labels of the global batch, over all ranks and micro-batches."""
    is_early: bool
    """Whether the step is in the early phase, which uses smaller images or patch dropout."""
    is_first: bool
    """Whether it is this rank's first micro-batch of the step."""
    is_last: bool


class MicroBatch(NamedTuple):
    spec: MicroBatchSpec
    images: Tensor
    """uint8, (batch_size, height, width, 3)."""
    metadata: Tensor
    """(batch_size, num_metadata_features)."""
    labels: Tensor
    """Class indices or UNKNOWN, (batch_size,)."""
    labels_b: Tensor | None
    """With mixup or CutMix, the label of the image that each was mixed with, (batch_size,)."""
    mixup_lambda: Tensor | None
    """With mixup or CutMix, the weight of `labels`, (batch_size,)."""
    decode_errors: dict[str, str]
    """The reason for each path that failed to decode and was replaced by another row."""


class BatchDataset(Dataset):
    """Map a `MicroBatchSpec` to its `MicroBatch`.

    All global batches have the same size, so that a compiled network sees one shape. A few images are repeated in each
    epoch to fill them.
    """

    def __init__(self, table: pd.DataFrame, model: Model) -> None:
        config = model.config
        self.table = table
        self.config = config
        # Arrays rather than lists: reference counting would make forked workers copy every Python object they read.
        self.paths = np.array([path.encode(errors="surrogateescape") for path in table["path"].tolist()])
        self.labels = model.classes.index.encode_labels(table["label"].to_numpy())
        self.metadata = model.metadata_encoder.encode(table)
        self.cached_image_size = get_cached_image_size(config)
        self.uses_mixing = bool(config.augment.mixup or config.augment.cutmix)

        self.steps_per_epoch = math.ceil(len(table) / config.train.batch_size)
        self.batch_size = math.ceil(len(table) / self.steps_per_epoch)
        self.total_steps = self.steps_per_epoch * config.train.epochs
        self.early_image_size = get_early_image_size(model)
        has_early_phase = self.early_image_size < config.data.image_size or supports_patch_dropout(model.network)
        self.early_steps = int(config.train.early_share * self.total_steps) if has_early_phase else 0

        image_sizes = {self.early_image_size, config.data.image_size}
        self._transforms = {size: TrainTransform(config.augment, size) for size in image_sizes}

    def __getitem__(self, spec: MicroBatchSpec) -> MicroBatch:
        image_size = self.early_image_size if spec.is_early else self.config.data.image_size
        transform = self._transforms[image_size]
        metadata_drop_rate = self._get_metadata_drop_rate(spec.step)
        images = np.empty((len(spec.row_indices), image_size, image_size, 3), np.uint8)
        metadata = self.metadata[spec.row_indices]
        labels = self.labels[spec.row_indices]
        decode_errors: dict[str, str] = {}
        for index, requested_row in enumerate(spec.row_indices):
            row, image = self._load_next_readable_image(requested_row, decode_errors)
            rng = self._create_rng(_AUGMENTATION_STREAM, spec.step, spec.offset + index)
            images[index] = transform(image, rng)
            metadata[index] = 0 if rng.random() < metadata_drop_rate else self.metadata[row]
            labels[index] = self.labels[row]
        labels_b, mixup_lambda = self._mix_pairs(spec, images, metadata, labels) if self.uses_mixing else (None, None)
        return MicroBatch(
            spec=spec,
            images=torch.from_numpy(images),
            metadata=torch.from_numpy(metadata),
            labels=torch.from_numpy(labels),
            labels_b=labels_b,
            mixup_lambda=mixup_lambda,
            decode_errors=decode_errors,
        )

    def iter_specs(
        self, start_step: int, micro_batch_size: int, rank: int = 0, world_size: int = 1
    ) -> Iterator[MicroBatchSpec]:
        """Yield the micro-batches of `rank` from `start_step` to the end of the run."""
        slices = self._split_batch(micro_batch_size, rank, world_size)
        weights = compute_sampling_weights(self.labels, self.config.train.class_balance)
        for epoch in range(start_step // self.steps_per_epoch, self.config.train.epochs):
            rng = self._create_rng(_SAMPLING_STREAM, epoch)
            epoch_rows = sample_rows(weights, self.steps_per_epoch * self.batch_size, rng)
            for step, rows in enumerate(epoch_rows.reshape(-1, self.batch_size), epoch * self.steps_per_epoch):
                if step < start_step:
                    continue
                for index, batch_slice in enumerate(slices):
                    yield MicroBatchSpec(
                        step=step,
                        row_indices=rows[batch_slice].tolist(),
                        offset=batch_slice.start,
                        global_labels=self.labels[rows],
                        is_early=step < self.early_steps,
                        is_first=index == 0,
                        is_last=index == len(slices) - 1,
                    )

    def count_remaining_phase_steps(self, step: int) -> int:
        """Return the number of steps from `step`, inclusive, until the input shape changes or the run ends."""
        end_step = self.early_steps if step < self.early_steps else self.total_steps
        return end_step - step

    def copy_for_thread(self) -> Self:
        """Return a copy with the same arrays but separate transforms, which hold random state."""
        thread_copy = copy.copy(self)
        thread_copy._transforms = copy.deepcopy(self._transforms)
        return thread_copy

    def _split_batch(self, micro_batch_size: int, rank: int, world_size: int) -> list[slice]:
        """Split the rank's slice of a global batch into near-equal micro-batches, keeping mixed pairs together."""
        group_size = 2 if self.uses_mixing else 1
        group_starts = np.arange(0, self.batch_size, group_size)
        if len(group_starts) < world_size:
            raise UserError(
                f"A batch of {self.batch_size} images is too small for {world_size} ranks. Raise train.batch_size."
            )
        rank_starts = np.array_split(group_starts, world_size)[rank]
        num_micro_batches = math.ceil(len(rank_starts) / max(1, micro_batch_size // group_size))
        return [
            slice(int(starts[0]), int(starts[-1]) + group_size)
            for starts in np.array_split(rank_starts, num_micro_batches)
        ]

    def _get_metadata_drop_rate(self, step: int) -> float:
        config = self.config.augment
        decay = 1 - step / self.total_steps if config.metadata_drop_falls else 1
        return config.metadata_drop * decay

    def _mix_pairs(
        self, spec: MicroBatchSpec, images: np.ndarray, metadata: np.ndarray, labels: np.ndarray
    ) -> tuple[Tensor, Tensor]:
        """Mix adjacent rows in place, and return `labels_b` and `mixup_lambda`."""
        labels_b = labels.copy()
        mixup_lambda = np.ones(len(labels), np.float32)
        for start in range(0, len(labels) - 1, 2):
            pair = slice(start, start + 2)
            rng = self._create_rng(_MIXING_STREAM, spec.step, spec.offset + start)
            mixup_lambda[pair] = mix_pair(images[pair], metadata[pair], self.config.augment, rng)
            labels_b[pair] = labels[pair][::-1]
        return torch.from_numpy(labels_b), torch.from_numpy(mixup_lambda)

    def _load_next_readable_image(self, start_row: int, decode_errors: dict[str, str]) -> tuple[int, np.ndarray]:
        """Return the first row from `start_row` whose image decodes, and that image.

        The dataset check reads only headers, so corrupt pixel data is first detected here.
        """
        for row in np.arange(start_row, start_row + _MAX_CONSECUTIVE_DECODE_ERRORS) % len(self.paths):
            path = self.paths[row].decode(errors="surrogateescape")
            try:
                return int(row), load_cached_image(path, self.cached_image_size)
            except ImageDecodeError as error:
                decode_errors[path] = str(error)
        raise UserError(
            f"Failed to decode {_MAX_CONSECUTIVE_DECODE_ERRORS} consecutive images "
            f"(last: {path}: {decode_errors[path]}). Check that the data directory is still mounted."
        )

    def _create_rng(self, *keys: int) -> np.random.Generator:
        return np.random.default_rng([self.config.train.seed, *keys])


def compute_sampling_weights(labels: np.ndarray, class_balance: float) -> np.ndarray:
    """Return each row's expected draws per epoch, proportional to `class_size ** -class_balance`, with mean 1.

    UNKNOWN is not a class, so its rows keep a weight of 1.
    """
    is_known = labels != UNKNOWN
    class_sizes = np.bincount(labels[is_known])[labels[is_known]]
    known_weights = class_sizes ** -float(class_balance)
    weights = np.ones(len(labels))
    weights[is_known] = known_weights / known_weights.mean()
    return weights


def sample_rows(weights: np.ndarray, num_samples: int, rng: np.random.Generator) -> np.ndarray:
    """Draw shuffled row indices by systematic sampling: each row's count is its expectation, rounded up or down."""
    order = rng.permutation(len(weights))
    cumulative_weights = np.cumsum(weights[order])
    sample_points = (np.arange(num_samples) + rng.random()) * (cumulative_weights[-1] / num_samples)
    return rng.permutation(order[np.searchsorted(cumulative_weights[:-1], sample_points, side="right")])


def mix_pair(images: np.ndarray, metadata: np.ndarray, config: AugmentConfig, rng: np.random.Generator) -> float:
    """Apply mixup (Zhang et al., 2018) or CutMix (Yun et al., 2019) to two rows in place, and return lambda.

    Mixing pairs rather than whole batches makes the result independent of how a batch is split.

    Args:
        images: uint8, (2, image_size, image_size, 3).
        metadata: (2, num_metadata_features). It is interpolated with the same lambda.
        config: The Beta distributions' parameters, `mixup` and `cutmix`.
        rng: The pair's random generator.
    """
    if config.cutmix and (not config.mixup or rng.random() < 0.5):
        mixup_lambda = _apply_cutmix(images, rng.beta(config.cutmix, config.cutmix), rng)
    else:
        mixup_lambda = rng.beta(config.mixup, config.mixup)
        first, second = images
        images[:] = [
            cv2.addWeighted(first, mixup_lambda, second, 1 - mixup_lambda, 0),
            cv2.addWeighted(second, mixup_lambda, first, 1 - mixup_lambda, 0),
        ]
    metadata[:] = mixup_lambda * metadata + (1 - mixup_lambda) * metadata[::-1]
    return mixup_lambda


def _apply_cutmix(images: np.ndarray, target_lambda: float, rng: np.random.Generator) -> float:
    """Swap a square between two images, and return lambda. It exceeds `target_lambda` if the square is clipped."""
    image_size = images.shape[1]
    half_size = image_size * np.sqrt(1 - target_lambda) / 2
    center = rng.uniform(0, image_size, 2)
    top, left = np.rint(center - half_size).clip(0, image_size).astype(int)
    bottom, right = np.rint(center + half_size).clip(0, image_size).astype(int)
    images[:, top:bottom, left:right] = images[::-1, top:bottom, left:right].copy()
    return float(1 - (bottom - top) * (right - left) / image_size**2)


def get_cached_image_size(config: Config) -> int:
    """Return the short edge of the cached images, which is large enough for both training and validation crops."""
    return math.floor(config.data.image_size * max(config.infer.scale, 1 / _CROP_RATIO))


def create_image_reader(config: Config) -> ImageReader:
    """Return the reader for inference during a run. Fine-tuning reads its image cache, which is faster to decode."""
    if config.probe.heads:
        return decode_image
    cached_image_size = get_cached_image_size(config)
    return lambda path, _min_size: load_cached_image(path, cached_image_size)


def create_validation_options(config: Config) -> PredictOptions:
    """Return the options of per-epoch validation: one center crop of each cached image."""
    return PredictOptions(tta="centre", read_image=create_image_reader(config), progress=False)
