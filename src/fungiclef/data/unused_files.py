"""A report on the files in a data directory that no split uses."""

import os
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

from fungiclef.data.dataset import Dataset
from fungiclef.data.filesystem import DirectoryListing, normalize_image_id, walk_directory
from fungiclef.errors import format_items

_TABLE_SUFFIXES = (".csv", ".tsv", ".xlsx", ".xls", ".ods", ".parquet")
_MAX_LISTED_TABLES = 20
_MAX_LISTED_SUFFIXES = 10


@dataclass
class UnusedFilesReport:
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


def find_unused_files(dataset: Dataset) -> UnusedFilesReport:
    """Report unused tables, images and other files, and class directories without a supported image.

    The report is empty for a DataFrame and for a single table, whose directory may contain unrelated files.
    """
    if dataset.is_dataframe or dataset.location.is_file():
        return UnusedFilesReport()
    used_paths = _collect_used_paths(dataset)
    listings = {
        normalize_image_id(os.path.relpath(listing.directory, dataset.root)): listing
        for listing in walk_directory(dataset.root)
    }
    report = UnusedFilesReport(_describe_other_files(listings, used_paths), _describe_images(listings, used_paths))
    if not dataset.table_paths:
        report.warnings += _describe_empty_class_directories(listings, used_paths)
    return report


def _collect_used_paths(dataset: Dataset) -> set[str]:
    used_paths = {path for split in dataset.splits for path in dataset.get_table(split)["path"].tolist()}
    used_paths.update(map(str, dataset.table_paths.values()))
    if dataset.sample_submission:
        used_paths.add(str(dataset.sample_submission.path))
    if dataset.poison_list:
        used_paths.add(str(dataset.poison_list.path))
    return used_paths


def _describe_other_files(listings: dict[str, DirectoryListing], used_paths: set[str]) -> list[str]:
    unused_tables = []
    suffix_counts = Counter[str]()
    for directory, listing in listings.items():
        for name in listing.other_names:
            if os.path.join(listing.directory, name) in used_paths:  # noqa: PTH118
                continue
            if name.lower().endswith(_TABLE_SUFFIXES):
                unused_tables.append(f"{directory}/{normalize_image_id(name)}".removeprefix("./"))
            else:
                suffix_counts[Path(name).suffix.lower() or "no suffix"] += 1

    notes = []
    if unused_tables:
        notes.append(f"Unused tables: {format_items(unused_tables, _MAX_LISTED_TABLES)}")
    if suffix_counts:
        counts = [f"{count:,} {normalize_image_id(suffix)}" for suffix, count in suffix_counts.most_common()]
        notes.append(f"Other files, which are not read as images: {format_items(counts, _MAX_LISTED_SUFFIXES)}")
    return notes


def _describe_images(listings: dict[str, DirectoryListing], used_paths: set[str]) -> list[str]:
    unused_names = {}
    for directory, listing in listings.items():
        images = zip(listing.image_names, listing.image_paths, strict=True)
        names = [name for name, path in images if path not in used_paths]
        if names:
            unused_names[directory] = names
    if not unused_names:
        return []
    summaries = [
        f"{len(names):,} in {directory}/ ({normalize_image_id(format_items(names, 2))})"
        for directory, names in sorted(unused_names.items(), key=lambda entry: len(entry[1]), reverse=True)
    ]
    image_count = sum(map(len, unused_names.values()))
    return [f"{image_count:,} images are in no table or class, and are not used: {format_items(summaries)}."]


def _describe_empty_class_directories(listings: dict[str, DirectoryListing], used_paths: set[str]) -> list[str]:
    """Describe the leaf directories without images that are siblings of class directories."""
    used_directories = {os.path.dirname(path) for path in used_paths}  # noqa: PTH120 - Path objects are slow to create
    class_parents = {Path(directory).parent for directory in used_directories}
    non_leaf_directories = {listing.directory.parent for listing in listings.values()}
    empty_directories = [
        directory
        for directory, listing in listings.items()
        if not listing.image_names
        and listing.directory.parent in class_parents
        and listing.directory not in non_leaf_directories
    ]
    if not empty_directories:
        return []
    return [
        f"{len(empty_directories):,} directories contain no image in a supported format, and are not classes: "
        f"{format_items(empty_directories)}."
    ]
