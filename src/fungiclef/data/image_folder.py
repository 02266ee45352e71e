"""Datasets without a CSV table: one directory per class, as in torchvision's `ImageFolder`, and CUB-200 / NABirds."""

import os
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from fungiclef.data.annotations import create_annotation_table
from fungiclef.data.csv_reader import read_text
from fungiclef.data.filesystem import (
    STOP_WORDS,
    DirectoryListing,
    extract_keywords,
    is_unlabeled_name,
    list_subdirectories,
    normalize_image_id,
    parse_split_name,
    select_unique_path,
    walk_directory,
)
from fungiclef.errors import UserError, format_items

CUB_LABELS_FILENAME = "image_class_labels.txt"
_KINGDOMS = {"fungi", "protozoa", "chromista", "plantae", "animalia", "bacteria"}
_BINOMIAL = re.compile(r"[A-Z][a-z]+[ _][a-z]{3,}")


@dataclass(frozen=True)
class _ImageDirectory:
    """A directory that directly contains images."""

    listing: DirectoryListing
    levels: tuple[str, ...]
    """The components of its path below the root, without the split directory."""
    split: str | None = None
    split_directory_name: str = ""

    @property
    def candidate_levels(self) -> tuple[str, ...]:
        """`levels` without the names that cannot be a class, such as images."""
        return tuple(
            name for name in self.levels if name.lower() not in STOP_WORDS and name != self.split_directory_name
        )


class ImageFolder:
    """The layout ROOT/CLASS/IMAGE, with an optional split directory at any level. Other images are unlabeled.

    Args:
        root: The data directory.
        split_roots: The directory of each split that the user specified one for.
        class_level: The one-based directory level of the class names, or several levels to join, such as "1,2".
            With None, the level is inferred.
        fallback_class_level: The level to use if it cannot be inferred.
    """

    def __init__(
        self, root: Path, split_roots: dict[str, Path], class_level: str | None, fallback_class_level: str | None
    ) -> None:
        self._root = root
        self._class_level = class_level
        self._fallback_class_level = fallback_class_level

        self._directories: dict[str, list[_ImageDirectory]] = {}
        unassigned = []
        for directory in _assign_splits(_list_image_directories(root)):
            if directory.split:
                self._directories.setdefault(directory.split, []).append(directory)
            else:
                unassigned.append(directory)
        for split, split_root in split_roots.items():
            self._directories[split] = _list_image_directories(split_root)
            unassigned = [entry for entry in unassigned if not entry.listing.directory.is_relative_to(split_root)]

        if "train" not in self._directories and any(directory.candidate_levels for directory in unassigned):
            self._directories["train"] = unassigned
        elif unassigned and not self._directories:
            self._directories["test"] = unassigned

    @property
    def splits(self) -> list[str]:
        return list(self._directories)

    def count_class_directories(self, split: str) -> int:
        return sum(bool(directory.candidate_levels) for directory in self._directories.get(split, []))

    def has_split_directory(self, split: str) -> bool:
        """Return True if a directory is named after `split`."""
        return any(directory.split == split for directory in self._directories.get(split, []))

    def get_paths(self, split: str) -> set[str]:
        return {path for directory in self._directories[split] for path in directory.listing.image_paths}

    def read_split(self, split: str) -> pd.DataFrame:
        """Return the annotation table of `split`, with the class in `name` and no `label` column."""
        directories = self._select_directories(split)
        class_names = self._get_class_names(directories)
        samples = [
            (path, name)
            for directory, name in zip(directories, class_names, strict=True)
            for path in directory.listing.image_paths
        ]
        labeled_samples = [(path, name) for path, name in samples if name]
        if split != "test":
            samples = labeled_samples or samples
        elif len(labeled_samples) <= len(samples) / 2:  # a few subdirectories among top-level test images
            samples = [(path, "") for path, _ in samples]
        else:  # an image needs no label to be predicted
            unlabeled = [directory for directory in directories if any(map(is_unlabeled_name, directory.levels))]
            unlabeled_paths = {path for directory in unlabeled for path in directory.listing.image_paths}
            samples = [(path, name) for path, name in samples if name or path in unlabeled_paths]

        samples.sort(key=lambda sample: sample[0].split(os.sep))  # noqa: PTH206 - 400,000 Paths are slow to create
        paths = [path for path, _ in samples]
        root_prefix = f"{self._root}{os.sep}"
        table = create_annotation_table([normalize_image_id(path.removeprefix(root_prefix)) for path in paths])
        return table.assign(name=[name for _, name in samples], path=pd.Series(paths, dtype=object))

    def list_class_names(self, split: str) -> set[str]:
        """Return the class names that the directories of `split` declare. An empty name means unlabeled images.

        Empty class directories count, so that moving an image between directories cannot change the result.
        """
        names = set(self.read_split(split)["name"].unique())
        class_names = names - {""}
        paths = [directory.listing.directory for directory in self._select_directories(split)]
        parents = {path.parent for path in paths if _join_class_name([path.name]) in class_names}
        sibling_names = {_join_class_name([path.name]) for parent in parents for path in list_subdirectories(parent)}
        return names | (sibling_names - {""})

    def _select_directories(self, split: str) -> list[_ImageDirectory]:
        """Return the image directories of `split`, and raise if they are under different split directories."""
        directories = self._directories[split]
        split_directory = select_unique_path(
            [Path(directory.split_directory_name) for directory in directories],
            description=f"the {split} directory of {self._root}",
            hint=f"Select one with --set {split}_photos=DIR.",
        )
        return [directory for directory in directories if directory.split_directory_name == split_directory.name]

    def _get_class_names(self, directories: list[_ImageDirectory]) -> list[str]:
        """Return the class name of each directory, or an empty string for one above the class level."""
        if self._class_level:
            return _get_names_at_level(directories, self._class_level)
        if inferred_names := _infer_class_names(directories):
            return inferred_names
        if self._fallback_class_level:
            return _get_names_at_level(directories, self._fallback_class_level)

        level_lines = ""
        for level in range(max(len(directory.levels) for directory in directories)):
            names = {directory.levels[level] for directory in directories if len(directory.levels) > level}
            level_lines += f"\n  {level + 1}: {format_items(sorted(names))}"
        raise UserError(
            "The images are in nested directories, and the class level cannot be inferred from their names. "
            f"Select it with --set class_level=N, or join two levels with --set class_level=1,2.{level_lines}"
        )


def read_cub_annotations(root: Path) -> dict[str, pd.DataFrame]:
    """Read the text files of CUB-200 or NABirds, and return the annotation table of each split."""
    relative_paths = _read_key_value_file(root / "images.txt")
    labels = _read_key_value_file(root / CUB_LABELS_FILENAME)
    class_names = _read_key_value_file(root / "classes.txt")
    train_flags = _read_key_value_file(root / "train_test_split.txt")

    table = create_annotation_table(list(relative_paths.values()))
    try:
        table["label"] = [int(labels[key]) for key in relative_paths]
        table["name"] = [class_names[labels[key]] for key in relative_paths]
        is_train = pd.Series([int(train_flags[key]) == 1 for key in relative_paths])
    except (KeyError, ValueError) as error:
        raise UserError(f"The .txt files in {root} are inconsistent: {error}.") from None
    table["path"] = [str(root / "images" / path) for path in relative_paths.values()]
    tables = {"train": table[is_train], "test": table[~is_train]}
    return {split: rows.reset_index(drop=True) for split, rows in tables.items() if len(rows)}


def _read_key_value_file(path: Path) -> dict[str, str]:
    rows = (line.split(maxsplit=1) for line in read_text(path).splitlines())
    return {row[0]: row[-1].strip() for row in rows if row}


def _list_image_directories(root: Path) -> list[_ImageDirectory]:
    listings = [listing for listing in walk_directory(root) if listing.image_names]
    return [_ImageDirectory(listing, listing.directory.relative_to(root).parts) for listing in listings]


def _assign_splits(directories: list[_ImageDirectory]) -> list[_ImageDirectory]:
    """Assign directories to splits by their paths.

    Among class directories, one that is named "train" or "Val Verde cap" and directly contains images is a class too.
    """
    assigned = [_assign_split(directory) for directory in directories]
    unassigned_class_count = sum(directory.split is None and bool(directory.levels) for directory in assigned)
    has_train_classes = any(directory.split == "train" and directory.levels for directory in assigned)
    if unassigned_class_count < 2 or has_train_classes:
        return assigned

    def is_class(directory: _ImageDirectory) -> bool:
        if directory.levels or directory.split == "test":
            return False
        return directory.split == "train" or bool(extract_keywords(directory.split_directory_name))

    return [
        original if is_class(directory) else directory
        for original, directory in zip(directories, assigned, strict=True)
    ]


def _assign_split(directory: _ImageDirectory) -> _ImageDirectory:
    for index, name in enumerate(directory.levels):
        if split := parse_split_name(name):
            inner_levels = directory.levels[index + 1 :]
            if len(inner_levels) > 1 and inner_levels[0] == name:  # train.zip extracted to train/train/
                inner_levels = inner_levels[1:]
            return _ImageDirectory(directory.listing, directory.levels[:index] + inner_levels, split, name)
    return directory


def _infer_class_names(directories: list[_ImageDirectory]) -> list[str] | None:
    """Return the class name of each directory, or None if the class level is ambiguous."""
    paths = _strip_common_levels(directories)
    image_counts = [len(directory.listing.image_names) for directory in directories]
    nested_image_count = sum(count for count, path in zip(image_counts, paths, strict=True) if len(path) > 1)
    if nested_image_count <= sum(image_counts) / 2:
        return [_join_class_name(path[:1]) for path in paths]

    outer_names = {path[0] for path in paths if len(path) > 1}
    inner_names = {path[-1] for path in paths if len(path) > 1}
    is_outer_kingdom = {name.lower() for name in outer_names} <= _KINGDOMS
    is_outer_species = _are_binomials(outer_names)
    is_inner_species = _are_binomials(inner_names)
    if is_outer_kingdom or (is_inner_species and not is_outer_species):
        return [
            _join_class_name(path[-1:]) if len(path) > 1 or _BINOMIAL.match("".join(path)) else "" for path in paths
        ]
    if is_outer_species and not is_inner_species:
        return [_join_class_name(path[:1]) for path in paths]
    return None


def _get_names_at_level(directories: list[_ImageDirectory], class_level: str) -> list[str]:
    if not re.fullmatch(r"[1-9](,[1-9])*", class_level):
        raise UserError(f"class_level={class_level} is invalid. Expected a level such as 2, or levels such as 1,2.")
    indices = [int(level) - 1 for level in class_level.split(",")]
    paths = [directory.levels for directory in directories]
    return [_join_class_name(path[index] for index in indices) if len(path) > max(indices) else "" for path in paths]


def _strip_common_levels(directories: list[_ImageDirectory]) -> list[tuple[str, ...]]:
    """Return each directory's levels without the common leading ones, as long as deeper levels remain."""
    paths = [directory.levels for directory in directories]
    if len(directories) == 1 or any(len(path) > 1 for path in paths):
        paths = [directory.candidate_levels for directory in directories]
    while len({path[0] for path in paths if path}) == 1 and max(map(len, paths)) > 1:
        paths = [path[1:] for path in paths]
    return paths


def _are_binomials(names: set[str]) -> bool:
    """Return True if the majority of `names` have the form "Genus epithet"."""
    return sum(bool(_BINOMIAL.match(name)) for name in names) > len(names) / 2


def _join_class_name(directory_names: Iterable[str]) -> str:
    name = " ".join(normalize_image_id(" ".join(directory_names)).split())
    return "" if is_unlabeled_name(name) else name
