"""The training and validation splits of a run."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Self

import numpy as np
import pandas as pd

from fungiclef.class_index import UNKNOWN, Classes
from fungiclef.config.schema import Config, DataConfig
from fungiclef.data.annotations import add_content_hashes
from fungiclef.data.checks import check_dataset, find_unreadable_images
from fungiclef.data.corrections import apply_corrections
from fungiclef.data.dataset import Dataset
from fungiclef.data.extra_images import read_extra_images
from fungiclef.data.splits import (
    compute_validation_mask,
    get_identifying_hashes,
    group_observations,
    mark_unseen_classes_unknown,
    match_observations_by_hash,
)
from fungiclef.decision.pseudo_labels import read_pseudo_labels
from fungiclef.errors import UserError, format_items
from fungiclef.io import MISSING_CONTENT_HASH
from fungiclef.training.leakage import ThumbnailCache, find_leaked_rows


class CheckedDataset:
    """A dataset that has passed its checks. Folds, sweeps and recipes reuse one, so that each image is read once.

    Raises:
        UserError: If the checks of `splits` find errors.
    """

    def __init__(self, dataset: Dataset, splits: tuple[str, ...] = ("train", "val")) -> None:
        result = check_dataset(dataset, splits, headers_only=True)
        result.log()
        result.raise_for_errors()
        self.dataset = dataset
        self.thumbnail_cache = ThumbnailCache()
        self._unreadable_paths = result.unreadable_paths

    @cached_property
    def labeled_table(self) -> pd.DataFrame:
        """The train and val rows with readable images, with content hashes."""
        return add_content_hashes(self.dataset.train_val_table, self._unreadable_paths)

    @cached_property
    def test_table(self) -> pd.DataFrame | None:
        """The test rows with content hashes, or None without a test split."""
        return add_content_hashes(self.dataset.get_table("test")) if "test" in self.dataset.splits else None


@dataclass(frozen=True)
class TrainingSplits:
    """The annotation tables that a run trains and validates on."""

    classes: Classes
    """All classes of the dataset, with their image counts in `train`."""
    labeled: pd.DataFrame
    """The dataset's train and val rows. Rows with the same `group` are never split."""
    train: pd.DataFrame
    """Includes the extra and the pseudo-labeled rows."""
    validation: pd.DataFrame
    """Classes that are absent from `train` are labeled UNKNOWN."""
    withheld: pd.DataFrame
    """The validation rows of those classes, with their true labels."""
    notes: list[str]
    """Messages to log when the run starts. Splits are also computed only for their digests, which logs nothing."""

    @classmethod
    def from_config(cls, config: Config, data: CheckedDataset, parent_hashes: np.ndarray | None = None) -> Self:
        """Split `data` as `config` specifies.

        Args:
            config: The run's config.
            data: The dataset.
            parent_hashes: The content hashes of the initial model's training images, to exclude from validation.
        """
        notes: list[str] = []
        labeled = _load_labeled_rows(data, config.data.corrected, notes)
        labeled = labeled.assign(group=group_observations(labeled))
        is_validation = _select_validation_rows(labeled, config.data, parent_hashes, notes)
        trains_on_unknowns = config.train.unknown_weight > 0 and not config.probe.heads
        train = labeled[~is_validation & ((labeled["label"] != UNKNOWN) | trains_on_unknowns)]

        # A probe that trains on all labeled rows is also scored on all of them, out of fold.
        is_scored = is_validation | bool(config.probe.heads and config.data.train_on_val)
        scored_paths = labeled["path"][is_scored].tolist()
        if config.data.extra:
            extra = _load_extra_rows(Path(config.data.extra), data, notes)
            extra = _drop_leaked_rows(extra, "extra", data, scored_paths, notes)
            train = _append_rows(train, extra, labeled, split="extra")
        if config.data.pseudo_labels:
            pseudo_labeled = _load_pseudo_labeled_rows(Path(config.data.pseudo_labels), data, train)
            pseudo_labeled = _drop_leaked_rows(pseudo_labeled, "pseudo-labeled", data, scored_paths, notes)
            train = _append_rows(train, pseudo_labeled, labeled, split="test")
            notes.append(f"{len(pseudo_labeled):,} training images have pseudo-labels.")
        num_train_classes = len(set(train["label"]) - {UNKNOWN})
        if num_train_classes < 2:
            raise UserError(
                f"Training needs at least 2 classes, but the training split has {num_train_classes}. "
                "Set data.train_on_val=true to train on the validation rows too."
            )

        true_validation = labeled[is_validation]
        validation = mark_unseen_classes_unknown(train, true_validation)
        withheld = true_validation[true_validation["label"] != validation["label"]]
        train = train.reset_index(drop=True)
        return cls(
            classes=data.dataset.classes.with_counts(train),
            labeled=labeled,
            train=train,
            validation=validation.reset_index(drop=True),
            withheld=withheld.reset_index(drop=True),
            notes=notes,
        )


def get_trained_hashes(table: pd.DataFrame) -> np.ndarray:
    """Return the sorted content hashes that a checkpoint stores to recognize the images of `table`."""
    return np.setdiff1d(get_identifying_hashes(table), [MISSING_CONTENT_HASH])


def _load_labeled_rows(data: CheckedDataset, corrections_path: str | None, notes: list[str]) -> pd.DataFrame:
    if corrections_path is None:
        return data.labeled_table
    table, summary = apply_corrections(data.dataset.train_val_table, Path(corrections_path), data.dataset.classes)
    notes.append(summary)
    readable = table[table["path"].isin(data.labeled_table["path"])].reset_index(drop=True)
    return readable.assign(content_hash=data.labeled_table["content_hash"])


def _select_validation_rows(
    labeled: pd.DataFrame, config: DataConfig, parent_hashes: np.ndarray | None, notes: list[str]
) -> np.ndarray:
    """Return a boolean mask over the rows of `labeled`."""
    if config.fold is not None and config.fold >= config.folds:
        raise UserError(f"data.fold={config.fold} must be less than data.folds={config.folds}.")
    if config.fold is not None and config.train_on_val:
        raise UserError(f"data.fold={config.fold} conflicts with data.train_on_val=true. Unset one.")
    if config.train_on_val:
        return np.zeros(len(labeled), bool)

    is_validation = compute_validation_mask(labeled, config.folds, config.fold, config.unknown_share)
    num_leaked = labeled["observation"][~is_validation & (labeled["split"] == "val")].nunique()
    if num_leaked and config.fold is None:
        notes.append(f"{num_leaked:,} val observations duplicate train images, and were moved to the training split.")
    if parent_hashes is not None:
        is_seen = is_validation & match_observations_by_hash(labeled, parent_hashes)
        if is_seen.any():
            notes.append(
                f"The initial model was trained on {is_seen.sum():,} of the {is_validation.sum():,} validation images, "
                "which were moved to the training split."
            )
            is_validation = is_validation & ~is_seen
    return is_validation


def _load_extra_rows(path: Path, data: CheckedDataset, notes: list[str]) -> pd.DataFrame:
    table, reader_notes = read_extra_images(path, data.dataset.classes, data.dataset.overrides)
    readable = add_content_hashes(table, set(find_unreadable_images(table["path"].tolist())))
    notes += reader_notes
    if len(readable) < len(table):
        notes.append(f"Skipped {len(table) - len(readable):,} unreadable extra images.")
    return readable


def _load_pseudo_labeled_rows(path: Path, data: CheckedDataset, train: pd.DataFrame) -> pd.DataFrame:
    if data.test_table is None:
        raise UserError(f"data.pseudo_labels={path} labels test images, but the dataset has no test table.")
    table = read_pseudo_labels(path, data.test_table, data.dataset.classes)
    # The tables of one dataset use the same observation ids, so even a short id identifies an observation.
    has_observation_id = table["observation"] != table["image_id"]
    is_labeled = has_observation_id & table["observation"].isin(data.labeled_table["observation"])
    is_unreadable = table["path"].isin(find_unreadable_images(table["path"].tolist()))
    return table[table["label"].isin(train["label"]) & ~is_labeled & ~is_unreadable]


def _drop_leaked_rows(
    added: pd.DataFrame, description: str, data: CheckedDataset, scored_paths: list[str], notes: list[str]
) -> pd.DataFrame:
    is_leaked = find_leaked_rows(added, data.labeled_table, scored_paths, data.thumbnail_cache)
    if is_leaked.any():
        notes.append(
            f"Dropped {is_leaked.sum():,} {description} images that duplicate a labeled observation (by id, file name "
            f"or pixels): {format_items(added['image_id'][is_leaked], 3)}."
        )
    return added[~is_leaked]


def _append_rows(train: pd.DataFrame, added: pd.DataFrame, labeled: pd.DataFrame, split: str) -> pd.DataFrame:
    """Append `added` to `train`, with a new group for each of its observations."""
    first_unused_group = max(labeled["group"].max(), train["group"].max()) + 1
    groups = first_unused_group + pd.factorize(added["observation"])[0]
    return pd.concat([train, added.assign(split=split, group=groups)])
