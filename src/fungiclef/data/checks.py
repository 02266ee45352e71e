"""Dataset validation that reports all problems at once, before a long training run starts."""

import logging
import os
import time
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from itertools import batched

import numpy as np
import pandas as pd
from tqdm import tqdm

from fungiclef.class_index import UNKNOWN, normalize_name, strip_authors
from fungiclef.competition.editions import SPLITS
from fungiclef.data.annotations import CATEGORICAL_FIELDS, is_label_column
from fungiclef.data.dataset import Dataset
from fungiclef.data.filesystem import normalize_image_id
from fungiclef.data.image_io import ImageDecodeError, decode_image, exceeds_unreadable_limit, get_header_error
from fungiclef.data.metadata import list_available_groups
from fungiclef.data.unused_files import find_unused_files
from fungiclef.errors import UserError, format_items
from fungiclef.io import compute_content_hashes
from fungiclef.log import is_progress_enabled

logger = logging.getLogger(__name__)

_THREAD_COUNT = 8
_HEADER_CHUNK_SIZE = 1000
_DECODE_CHUNK_SIZE = 50
_IO_BOUND_WALL_TO_CPU_RATIO = 3
_MAX_LISTED_IMAGES = 20
_MAX_LISTED_COLUMNS = 30
_MAX_LISTED_DUPLICATE_GROUPS = 10


@dataclass
class CheckResult:
    """The result of `check_dataset`.

    Attributes:
        summary_lines: What was read.
        warnings: Problems that the commands work around.
        errors: Problems that make the dataset unusable.
        unreadable_paths: The images that cannot be read.
    """

    summary_lines: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)
    unreadable_paths: set[str] = field(default_factory=set)

    def log(self) -> None:
        """Log the summary lines and the warnings."""
        for line in self.summary_lines:
            logger.info(line)
        for warning in self.warnings:
            logger.warning(warning)

    def raise_for_errors(self) -> None:
        """Raise one UserError that lists all errors, if there are any."""
        if self.errors:
            raise UserError("\nerror: ".join(self.errors))


def check_dataset(dataset: Dataset, splits: tuple[str, ...] = SPLITS, headers_only: bool = False) -> CheckResult:
    """Check the tables of all splits, and the images of `splits`. Problems are returned, not raised.

    Args:
        dataset: The dataset to check.
        splits: The splits whose images are read. If it is empty, unused files are not searched for either.
        headers_only: Read only the image headers, for callers that decode every image afterwards anyway.
    """
    result = CheckResult(summary_lines=[f"Edition {dataset.edition.name}, metric {dataset.edition.metric}"])
    tables = _load_tables(dataset, result)

    image_tables = {split: tables[split] for split in splits if split in tables}
    for split, table in image_tables.items():
        _check_images(split, table, result, headers_only)
    if image_tables:
        _check_duplicate_images(image_tables, result)

    if "train" in tables:
        _check_labels(tables, result)
        for split, table in tables.items():
            if split != "train":
                _check_against_train_split(split, table, tables["train"], result)
    elif dataset.splits == ["test"] and tables:
        result.warnings.append(
            "The dataset has only test images, so it supports inference but not training. Training needs class "
            "directories, or a table with labels; name its column with --set label=COLUMN."
        )

    if len(tables) == len(dataset.splits):
        _check_auxiliary_files(dataset, result)
        if splits:
            unused_files = find_unused_files(dataset)
            result.summary_lines += unused_files.notes
            result.warnings += unused_files.warnings
    return result


def find_unreadable_images(paths: list[str]) -> dict[str, str]:
    """Return the reason by path for each image that is missing or has an invalid header. Nothing is decoded."""

    def check_chunk(chunk: tuple[str, ...]) -> dict[str, str]:
        return {path: error for path in chunk if (error := get_header_error(path))}

    # Threads hide disk latency, but are three times slower on files in the page cache. So the chunks are read
    # serially until the loop proves to be I/O-bound.
    chunks = batched(paths, _HEADER_CHUNK_SIZE)
    errors: dict[str, str] = {}
    wall_start = time.perf_counter()
    cpu_start = time.thread_time()
    for chunk in chunks:
        errors |= check_chunk(chunk)
        if time.perf_counter() - wall_start > _IO_BOUND_WALL_TO_CPU_RATIO * (time.thread_time() - cpu_start):
            break
    with ThreadPoolExecutor(_THREAD_COUNT) as executor:
        for chunk_errors in executor.map(check_chunk, chunks):
            errors |= chunk_errors
    return errors


# Tables and auxiliary files


def _load_tables(dataset: Dataset, result: CheckResult) -> dict[str, pd.DataFrame]:
    """Return the table of each split that loads, and record its summary or its error."""
    tables = {}
    for split in dataset.splits:
        try:
            table = dataset.get_table(split) if split == "test" else dataset.get_labeled_table(split)
        except UserError as error:
            if str(error) not in result.errors:
                result.errors.append(str(error))
            continue
        tables[split] = table

        observation_count = table["observation"].nunique()
        metadata_groups = ", ".join(list_available_groups(table)) or "none"
        result.summary_lines.append(
            f"{dataset.describe_split(split)}; {observation_count:,} observations; metadata: {metadata_groups}"
        )
        field_columns = {} if dataset.edition.tables else dataset.get_field_columns(split)
        if field_columns:
            assignments = ", ".join(f"{field_name}={column}" for field_name, column in field_columns.items())
            result.summary_lines.append(f"  columns: {assignments}")
        if split == dataset.splits[0]:
            result.summary_lines += _describe_ignored_columns(dataset.list_ignored_columns(split))
        unlabeled_ids = dataset.unlabeled_image_ids.get(split)
        if unlabeled_ids:
            result.warnings.append(
                f"{len(unlabeled_ids):,} {split} images have no label and are skipped: {format_items(unlabeled_ids)}."
            )
    return tables


def _describe_ignored_columns(columns: list[str]) -> list[str]:
    """Return the summary lines that list `columns`, with those that may serve as metadata on a separate line."""
    columns_by_description = {
        "ignored columns, which data.metadata_columns can add": [name for name in columns if not is_label_column(name)],
        "ignored label columns": [name for name in columns if is_label_column(name)],
    }
    return [
        f"  {description}: {format_items(names, _MAX_LISTED_COLUMNS)}"
        for description, names in columns_by_description.items()
        if names
    ]


def _check_auxiliary_files(dataset: Dataset, result: CheckResult) -> None:
    """Check the sample submission and the poison list."""
    try:
        sample = dataset.sample_submission
        if sample:
            result.summary_lines.append(f"Submission format from {sample.path.name}: {format_items(sample.header)}")
            sample.check_class_columns([] if dataset.has_class_ids else dataset.class_names.values())
        poison_list = dataset.poison_list
        poisonous_ids = dataset.poisonous_ids
    except UserError as error:
        result.errors.append(str(error))
        return
    if not poison_list or poisonous_ids is None:
        return

    file_name = poison_list.path.name
    result.summary_lines.append(f"{len(poisonous_ids):,} classes are poisonous, according to {file_name}")
    unmatched_names = poison_list.list_unmatched_names(dataset.class_names) if dataset.class_names else []
    if unmatched_names:
        result.warnings.append(
            f"{len(unmatched_names):,} names in {file_name} match no class: {format_items(unmatched_names)}."
        )


# Images


def _check_images(split: str, table: pd.DataFrame, result: CheckResult, headers_only: bool) -> None:
    paths = table["path"].tolist()
    if headers_only:
        errors = find_unreadable_images(paths)
    else:
        errors, truncated_paths = _find_decode_errors(paths)
        if truncated_paths:
            result.warnings.append(
                f"{len(truncated_paths):,} of {len(table):,} {split} images are truncated, so only their top rows are "
                f"decoded: {format_items(map(normalize_image_id, truncated_paths), _MAX_LISTED_IMAGES)}."
            )
    if not errors:
        return

    result.unreadable_paths |= errors.keys()
    problem = f"{len(errors):,} of {len(table):,} {split} images cannot be read."
    listed_errors = list(errors.items())[:_MAX_LISTED_IMAGES]
    details = "".join(f"\n  {normalize_image_id(path)}: {reason}" for path, reason in listed_errors)
    if exceeds_unreadable_limit(len(errors), len(table)):
        advice = f"Check that the download is complete, or pass their directory as --set {split}_photos=DIR."
        result.errors.append(f"{problem} {advice}{details}")
    else:
        result.warnings.append(f"{problem} They are skipped.{details}")


def _find_decode_errors(paths: list[str]) -> tuple[dict[str, str], list[str]]:
    """Return the reason for each image that cannot be decoded, and the paths of the truncated but usable JPEGs."""

    def check_chunk(chunk: tuple[str, ...]) -> dict[str, str | None]:
        return {path: _get_decode_error(path, allow_truncated=False) for path in chunk}

    damaged_paths = []
    disable = None if is_progress_enabled() else True
    progress = tqdm(total=len(paths), desc="Decoding", unit="image", disable=disable, leave=False)
    with progress, ThreadPoolExecutor(_THREAD_COUNT) as executor:
        for chunk_errors in executor.map(check_chunk, batched(paths, _DECODE_CHUNK_SIZE)):
            damaged_paths += [path for path, error in chunk_errors.items() if error is not None]
            progress.update(len(chunk_errors))

    errors = {}
    truncated_paths = []
    for path in damaged_paths:
        error = _get_decode_error(path, allow_truncated=True)
        if error:
            errors[path] = error
        else:
            truncated_paths.append(path)
    return errors, truncated_paths


def _get_decode_error(path: str, allow_truncated: bool) -> str | None:
    try:
        decode_image(path, min_size=1, allow_truncated=allow_truncated)
    except ImageDecodeError as error:
        return str(error)
    return None


def _check_duplicate_images(tables: Mapping[str, pd.DataFrame], result: CheckResult) -> None:
    """Warn about byte-identical images with different labels, in different splits, or within one class and split."""
    columns = ["image_id", "path", "name", "label"]
    images = pd.concat(
        [table.filter(columns).assign(split=split) for split, table in tables.items()], ignore_index=True
    )
    duplicates = _find_duplicate_files(images.drop_duplicates("path"))
    content_hashes = duplicates["content_hash"]
    labels = duplicates["label"] if "label" in duplicates else pd.Series(np.nan, duplicates.index)

    has_several_labels = labels.groupby(content_hashes).transform("nunique") > 1
    has_several_splits = duplicates["split"].groupby(content_hashes).transform("nunique") > 1
    masks_by_problem = {
        "with different labels. Keep the correctly labeled file of each": has_several_labels,
        "in different splits. Duplicates of training images are excluded from validation": has_several_splits,
        "within one class and split": ~has_several_labels & ~has_several_splits,
    }

    label_texts = labels.astype("Int64").astype(object).fillna("").map(str)  # "" for test images
    class_names = duplicates["name"].where(duplicates["name"] != "", label_texts)
    split_and_class = (duplicates["split"] + ", " + class_names).str.removesuffix(", ")
    descriptions = duplicates["image_id"] + " (" + split_and_class + ")"
    for problem, mask in masks_by_problem.items():
        group_hashes = content_hashes[mask].unique()
        if len(group_hashes):
            details = "".join(
                f"\n  {format_items(descriptions[content_hashes == content_hash])}"
                for content_hash in group_hashes[:_MAX_LISTED_DUPLICATE_GROUPS]
            )
            result.warnings.append(f"{len(group_hashes):,} images have duplicates {problem}:{details}")


def _find_duplicate_files(images: pd.DataFrame) -> pd.DataFrame:
    """Return the rows whose content occurs more than once, with `content_hash`. Only equal-sized files are hashed."""
    file_sizes = pd.Series([_get_file_size(path) for path in images["path"].tolist()], images.index)
    candidates = images[file_sizes.duplicated(keep=False) & (file_sizes > 0)]
    candidates = candidates.assign(content_hash=compute_content_hashes(candidates["path"].tolist()))
    return candidates[candidates["content_hash"].duplicated(keep=False)]


def _get_file_size(path: str) -> int:
    try:
        return os.stat(path).st_size  # noqa: PTH116 - constructing 400,000 Path objects is slow
    except OSError:
        return 0


# Labels


def _check_labels(tables: Mapping[str, pd.DataFrame], result: CheckResult) -> None:
    labeled_rows = pd.concat([table for split, table in tables.items() if split != "test"], ignore_index=True)
    known_rows = labeled_rows[labeled_rows["label"] != UNKNOWN]
    class_counts = known_rows["label"].value_counts()
    example_names = format_items(filter(None, known_rows["name"].unique()), 3)
    if len(class_counts) < 2:
        result.errors.append(
            f"Training needs at least two classes, but the dataset has {example_names or len(class_counts)}."
        )
        return

    result.summary_lines.append(
        f"{len(class_counts):,} classes with {class_counts.min():,} to {class_counts.max():,} images "
        f"(median {class_counts.median():.0f}); {len(labeled_rows) - len(known_rows):,} images are labeled unknown"
    )
    if example_names:
        result.summary_lines.append(f"Classes: {example_names}")
    _check_label_conflicts(labeled_rows, result)
    if "val" in tables:
        _check_class_id_agreement(tables["train"], tables["val"], result)


def _check_label_conflicts(labeled_rows: pd.DataFrame, result: CheckResult) -> None:
    is_unknown = labeled_rows["label"] == UNKNOWN
    known_rows = labeled_rows[~is_unknown]
    names = known_rows[["label", "name"]].drop_duplicates().query("name != ''")
    names = names.assign(normalized_name=names["name"].map(normalize_name), species=names["name"].map(strip_authors))
    grouped_rows = labeled_rows[labeled_rows["observation"] != labeled_rows["image_id"]]

    conflicts = {
        "observations have conflicting labels": _find_conflicting_keys(grouped_rows, "observation", "label"),
        "images have one label in train and another in val": _find_conflicting_keys(labeled_rows, "path", "label"),
        "class ids have more than one name": _find_conflicting_keys(names, "label", "normalized_name"),
        "species are divided among several classes": _find_conflicting_keys(names, "species", "label"),
    }
    if "poisonous" in known_rows:
        problem = "class ids are poisonous in some rows only, and are treated as poisonous"
        conflicts[problem] = _find_conflicting_keys(known_rows.dropna(subset="poisonous"), "label", "poisonous")
    unknown_names = set(labeled_rows["name"][is_unknown].unique())
    conflicts["species are a class in some rows and unknown in others"] = sorted(unknown_names & set(names["name"]))

    for problem, keys in conflicts.items():
        if keys:
            result.warnings.append(f"{len(keys):,} {problem}: {format_items(keys)}.")


def _find_conflicting_keys(table: pd.DataFrame, key_column: str, value_column: str) -> list[object]:
    """Return the values of `key_column` that occur with more than one value of `value_column`."""
    keys = table[[key_column, value_column]].drop_duplicates()[key_column]
    return keys[keys.duplicated()].unique().tolist()


def _check_class_id_agreement(train_table: pd.DataFrame, val_table: pd.DataFrame, result: CheckResult) -> None:
    """Detect tables from different releases or subsets, which may assign different ids to the same species."""

    def list_named_classes(table: pd.DataFrame) -> pd.DataFrame:
        return table[["name", "label"]].drop_duplicates().query("name != '' and label >= 0")

    pairs = list_named_classes(val_table).merge(list_named_classes(train_table), on="name", suffixes=("_val", "_train"))
    has_same_id = (pairs["label_val"] == pairs["label_train"]).groupby(pairs["name"]).any()
    if has_same_id.empty or has_same_id.mean() > 0.5:
        return
    mismatched_names = has_same_id.index[~has_same_id]
    result.errors.append(
        f"The train and val tables assign different class ids to {len(mismatched_names):,} species, such as "
        f"{format_items(mismatched_names, 3)}. Use tables from one release, or derive the ids from the names with "
        "--set label=COLUMN."
    )


def _check_against_train_split(split: str, table: pd.DataFrame, train_table: pd.DataFrame, result: CheckResult) -> None:
    """Warn about observations that leak from the train split, and about classes and categories that it lacks."""
    # An observation id that is only a file name, such as 0.jpg, may recur in every split.
    is_comparable = (table["observation"] != table["image_id"]) | table["path"].isin(train_table["path"])
    is_leaked = is_comparable & table["observation"].isin(train_table["observation"])
    leaked_ids = table["observation"][is_leaked].unique()
    if len(leaked_ids):
        consequence = " They are excluded from validation." if split == "val" else ""
        result.warnings.append(
            f"{len(leaked_ids):,} {split} observations leak from train: {format_items(leaked_ids)}.{consequence}"
        )

    if split == "val":
        unseen_rows = table[~table["label"].isin([UNKNOWN, *train_table["label"].unique()])]
        display_names = unseen_rows["name"].where(unseen_rows["name"] != "", unseen_rows["label"].astype(str))
        unseen_classes = sorted(display_names.unique().tolist())
        if unseen_classes:
            result.warnings.append(
                f"{len(unseen_classes):,} val classes have no training images: {format_items(unseen_classes)}."
            )

    for column in CATEGORICAL_FIELDS:
        unseen_values = set(table[column].unique()) - set(train_table[column].unique()) - {""}
        if unseen_values:
            result.warnings.append(
                f"{split} has {column} values unseen in train, which are treated as missing: "
                f"{format_items(sorted(unseen_values))}."
            )
