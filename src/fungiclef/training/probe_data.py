"""The labeled embeddings that a probe is fitted on, and their cross-validation folds."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Self

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from fungiclef.class_index import UNKNOWN
from fungiclef.decision.calibration import MIN_KNOWN_GROUPS, TopKCandidates
from fungiclef.models.probe import BlendedHead, Features

CHUNK_SIZE = 1024  # images
_MAX_SELECTION_OBSERVATIONS = 4000  # enough to compare a handful of candidates
_MAX_FLOAT32_LOGITS = 1 << 26  # larger arrays are stored in float16

type FeatureTransform = Callable[[Features], Tensor]
type FoldHeads = Mapping[int, BlendedHead]
"""For each fold, the head that was fitted without it."""


@dataclass(frozen=True)
class EmbeddingDataset:
    """A subset of labeled embeddings. They are processed in chunks, and never copied in full."""

    embeddings: dict[str, Tensor]
    """By feature name: (total_images, num_views, num_features). All subsets reference the same tensors."""
    row_indices: Tensor
    """The subset's indices into `embeddings`, (num_images,)."""
    labels: Tensor
    """Class indices or UNKNOWN, (num_images,)."""
    groups: Tensor
    """Group indices, (num_images,)."""
    num_classes: int
    genus_indices: Tensor | None = None
    """The genus of each class, (num_classes,). If it is set, the prototypes are shrunk toward their genus."""

    @classmethod
    def from_arrays(
        cls,
        embeddings: dict[str, np.ndarray],
        labels: np.ndarray,
        groups: np.ndarray,
        num_classes: int,
        device: torch.device,
    ) -> Self:
        return cls(
            embeddings={name: torch.from_numpy(values).to(device) for name, values in embeddings.items()},
            row_indices=torch.arange(len(labels), device=device),
            labels=torch.tensor(labels, device=device),
            groups=torch.tensor(pd.factorize(groups)[0], device=device),
            num_classes=num_classes,
        )

    def __len__(self) -> int:
        return len(self.row_indices)

    @property
    def num_views(self) -> int:
        return next(iter(self.embeddings.values())).shape[1]

    @cached_property
    def sample_weight(self) -> Tensor:
        """The weight of each image. Images of one group are correlated, so a group of n has a total of sqrt(n)."""
        return torch.bincount(self.groups)[self.groups].float().rsqrt()

    def select_rows(self, indices_or_mask: np.ndarray) -> Self:
        index = torch.tensor(indices_or_mask, device=self.row_indices.device)
        return replace(self, row_indices=self.row_indices[index], labels=self.labels[index], groups=self.groups[index])

    def select_features(self, *names: str) -> Self:
        return replace(self, embeddings={name: self.embeddings[name] for name in names})

    def with_genera(self, genera: Sequence[str]) -> Self:
        """Set `genus_indices` from each class's genus. A class whose genus is "" has no relatives."""
        keys = [genus or class_index for class_index, genus in enumerate(genera)]
        indices = pd.factorize(np.array(keys, object))[0]
        return replace(self, genus_indices=torch.tensor(indices, device=self.labels.device))

    def sample_per_class(self, max_count: int) -> Self:
        """Return a deterministic random subset with at most `max_count` images per class."""
        shuffled_labels = pd.Series(self.labels.cpu().numpy()).sample(frac=1, random_state=0)
        return self.select_rows(shuffled_labels.groupby(shuffled_labels).head(max_count).index.to_numpy())

    def drop_absent_classes(self) -> Self:
        """Renumber the classes that have images, so that a sample of the classes is cheaper to fit."""
        is_known = self.labels >= 0
        present_classes = self.labels[is_known].unique()
        labels = torch.where(is_known, torch.searchsorted(present_classes, self.labels), self.labels)
        return replace(self, labels=labels, num_classes=len(present_classes))

    def get_features(self, indices: slice | Tensor = slice(None), view: int | Tensor = 0) -> Features:
        """Return one view of the images at `indices`, by feature name: (len(indices), num_features)."""
        return {name: values[self.row_indices[indices], view] for name, values in self.embeddings.items()}

    def iter_chunks(self) -> Iterator[slice]:
        return (slice(start, start + CHUNK_SIZE) for start in range(0, len(self), CHUNK_SIZE))

    def average_views(self, transform: FeatureTransform, indices: slice = slice(None)) -> Tensor:
        """Return the mean of `transform` over the views of the images at `indices`."""
        return torch.stack([transform(self.get_features(indices, view)) for view in range(self.num_views)]).mean(0)

    def compute_class_sums(self, transform: FeatureTransform) -> Tensor:
        """Return the weighted sum of each class's transformed images, (num_classes, num_outputs)."""
        num_outputs = transform(self.get_features(slice(1))).shape[1]
        sums = self.sample_weight.new_zeros(self.num_classes, num_outputs)
        for chunk in self.iter_chunks():
            weighted = self.sample_weight[chunk, None] * self.average_views(transform, chunk)
            sums.index_add_(0, self.labels[chunk], weighted)
        return sums


class ProbeFolds:
    """Out-of-fold scoring: each validation image is scored by the head that was fitted without its fold.

    Args:
        dataset: The embeddings.
        rows: Their annotations, with `observation` and `fold`. A fold of -1 marks a row that is never validated on.
    """

    train_sets: dict[int, EmbeddingDataset]
    """For each fold, the images of known classes outside it."""
    is_validation: np.ndarray
    """A mask over `rows`."""
    targets: np.ndarray
    """The class index of each validation image, or UNKNOWN if its fold's training set lacks the class."""

    def __init__(self, dataset: EmbeddingDataset, rows: pd.DataFrame) -> None:
        labels = dataset.labels.cpu().numpy()
        folds = rows["fold"].to_numpy()
        targets = labels.copy()
        self.train_sets = {}
        self._is_untrained_class: dict[int, Tensor] = {}
        for fold in np.unique(folds[folds >= 0]).tolist():
            is_train = (folds != fold) & (labels != UNKNOWN)
            if not is_train.any():
                continue
            train_set = dataset.select_rows(is_train)
            self.train_sets[fold] = train_set
            self._is_untrained_class[fold] = torch.bincount(train_set.labels, minlength=dataset.num_classes) == 0
            targets[(folds == fold) & ~np.isin(labels, labels[is_train])] = UNKNOWN

        self.is_validation = np.isin(folds, list(self.train_sets))
        self.targets = targets[self.is_validation]
        self._validation_set = dataset.select_rows(self.is_validation)
        self._folds = folds[self.is_validation]
        self._observations = pd.factorize(rows["observation"][self.is_validation])[0]

        # Model selection uses a sample of the known observations, each identified by the index of its first image.
        first_indices = np.unique(self._observations, return_index=True)[1]
        known_indices = first_indices[self.targets[first_indices] != UNKNOWN]
        shuffled_indices = np.random.default_rng(0).permutation(known_indices)
        self._selection_indices = np.sort(shuffled_indices[:_MAX_SELECTION_OBSERVATIONS])

    @property
    def supports_selection(self) -> bool:
        """Whether there are enough known validation observations for model selection."""
        return len(self._selection_indices) >= MIN_KNOWN_GROUPS

    @property
    def observations_per_fold(self) -> float:
        return (self._observations.max() + 1) / len(self.train_sets)

    def get_unlabeled_set(self, fold: int) -> EmbeddingDataset:
        """Return the images of `fold` grouped by observation, to simulate a test set."""
        observations = torch.tensor(self._observations, device=self._validation_set.groups.device)
        return replace(self._validation_set, groups=observations).select_rows(self._folds == fold)

    def create_candidates(self, selection_scores: np.ndarray) -> TopKCandidates:
        """Return each selection observation's target and hardest negatives under `selection_scores`."""
        targets = self.targets[self._selection_indices]
        groups = self._validation_set.groups.cpu().numpy()[self._selection_indices]
        return TopKCandidates.from_logits(selection_scores, targets, groups, class_balance=1)

    def compute_selection_scores(self, heads: FoldHeads, head_name: str = "prototypes") -> np.ndarray:
        """Return one head's scores, averaged over images and views: (num_selection_observations, num_classes)."""
        selected_observations = pd.Index(self._observations[self._selection_indices])
        output_rows = selected_observations.get_indexer(self._observations)  # -1 outside the sample
        is_selected = output_rows >= 0
        sums = torch.zeros(len(selected_observations), self._validation_set.num_classes)
        for fold, indices, chunk in self._iter_chunks(is_selected):
            scores = chunk.average_views(partial(heads[fold].compute_scores, head_name))
            sums.index_add_(0, torch.from_numpy(output_rows[indices]), self._mask_untrained_classes(scores, fold).cpu())
        image_counts = np.bincount(output_rows[is_selected])
        return sums.numpy() / image_counts[:, None].astype(np.float32)

    def predict(self, heads: FoldHeads) -> tuple[np.ndarray, np.ndarray]:
        """Score every validation image as inference would.

        Returns:
            The logits averaged over views, (num_images, num_classes), and the first view's max prototype similarity,
            (num_images,).
        """
        num_images = len(self.targets)
        shape = (num_images, self._validation_set.num_classes)
        logits = np.empty(shape, np.float32 if math.prod(shape) <= _MAX_FLOAT32_LOGITS else np.float16)
        max_similarity = np.empty(num_images, np.float32)
        for fold, indices, chunk in self._iter_chunks(np.ones(num_images, bool)):
            logit_sum, chunk_similarity = heads[fold](chunk.get_features())
            for view in range(1, chunk.num_views):
                logit_sum += heads[fold](chunk.get_features(view=view))[0]
            logits[indices] = self._mask_untrained_classes(logit_sum / chunk.num_views, fold).cpu().numpy()
            max_similarity[indices] = chunk_similarity.cpu().numpy()
        return logits, max_similarity

    def _iter_chunks(self, mask: np.ndarray) -> Iterator[tuple[int, np.ndarray, EmbeddingDataset]]:
        """Yield `(fold, indices, subset)` for chunks of the validation images that `mask` selects."""
        for fold in self.train_sets:
            fold_indices = np.flatnonzero(mask & (self._folds == fold))
            for start in range(0, len(fold_indices), CHUNK_SIZE):
                indices = fold_indices[start : start + CHUNK_SIZE]
                yield fold, indices, self._validation_set.select_rows(indices)

    def _mask_untrained_classes(self, scores: Tensor, fold: int) -> Tensor:
        """Give each image's minimum score to the classes that the fold's head was not fitted on."""
        return torch.where(self._is_untrained_class[fold], scores.amin(1, keepdim=True), scores)
