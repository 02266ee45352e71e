"""Discovery of each split's source: a table file, a subset of its rows, class directories or a sample submission."""

import os
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import pandas as pd

from fungiclef.competition.editions import SPLITS, Edition, get_edition
from fungiclef.data.annotations import (
    check_columns_exist,
    find_field_columns,
    has_column,
    read_annotation_header,
    read_annotations,
    select_column_overrides,
)
from fungiclef.data.filesystem import parse_split_name, walk_directory
from fungiclef.data.image_folder import CUB_LABELS_FILENAME, ImageFolder, read_cub_annotations
from fungiclef.data.image_paths import SearchPath, build_search_path, resolve_image_paths
from fungiclef.data.overrides import DataOverrides
from fungiclef.data.sample_submission import SampleSubmission
from fungiclef.data.table_files import TableFinder, detect_editions, find_edition_split
from fungiclef.errors import UserError, format_items


class DataFrameSource:
    """The splits of a DataFrame, whose paths are relative to the working directory. See `DirectorySource`."""

    def __init__(self, dataframe: pd.DataFrame, overrides: DataOverrides) -> None:
        self.edition = get_edition(overrides.explicit.get("edition") or overrides.inherited.get("edition") or "plain")
        self.table_paths: dict[str, Path] = {}
        self.sample_submission = None
        self.poison_list_path = None

        header = read_annotation_header(dataframe)
        column_overrides = overrides.filter_columns(header) | select_column_overrides(overrides.explicit)
        overrides.check_metadata_columns(header, "the DataFrame")
        table = read_annotations(dataframe, column_overrides, metadata_columns=overrides.metadata_columns)
        has_labels = "label" in table or (table["name"] != "").any()
        split = "train" if has_labels else "test"
        image_directory = overrides.resolve_explicit_path(f"{split}_photos") or overrides.root
        table = _resolve_path_column(table, SearchPath(bases=[image_directory]), split)
        self._tables = _partition_by_split_column(table, "The DataFrame") or {split: table}
        self.splits = [split for split in SPLITS if split in self._tables]

    def read_split(self, split: str) -> pd.DataFrame:
        return self._tables[split]

    def get_source_name(self, split: str) -> str:
        return "the DataFrame"

    def get_field_columns(self, split: str) -> dict[str, str]:
        return {}

    def list_ignored_columns(self, split: str) -> list[str]:
        return []

    def list_test_class_names(self) -> set[str]:
        return set()


class DirectorySource:
    """The splits of a data directory, or of a single table file.

    A split is read from the first of these that exists: an explicit `SPLIT_table`, a table with an edition's or the
    split's name, rows of the training table that a `split` column assigns to it, and class directories.
    """

    def __init__(self, location: Path, overrides: DataOverrides) -> None:
        self._location = location
        self._overrides = overrides
        self._root = overrides.root
        has_class_level = "class_level" in overrides.explicit or "class_level" in overrides.inherited
        self._finder = TableFinder(self._root, overrides.columns, use_coco=not has_class_level)
        self._tables: dict[str, pd.DataFrame] = {}
        self._directory_splits: set[str] = set()
        self.table_paths = self._resolve_explicit_paths("table")

        self.edition = self._detect_edition()
        sample_path = None if self.edition.tables else self._finder.find_sample_submission()
        self.sample_submission = SampleSubmission(sample_path) if sample_path else None
        if self.sample_submission and "edition" not in overrides.explicit:
            self.edition = get_edition("kaggle")

        if location.is_dir():
            self._discover_tables()
        elif location not in self.table_paths.values():
            self.table_paths.setdefault(self._infer_single_table_split(), location)
        self._check_explicit_columns()
        if not any(find_edition_split(path, self.edition) for path in self.table_paths.values()):
            self._partition_train_table()
            if location.is_dir():
                self._discover_splits_without_tables()
        if overrides.metadata_columns and self.splits:
            first_split = self.splits[0]
            header = self._read_header(first_split) if first_split in self.table_paths else []
            overrides.check_metadata_columns(header, str(self.table_paths.get(first_split, location)))

    @property
    def splits(self) -> list[str]:
        available_splits = {*self.table_paths, *self._tables, *self._directory_splits}
        return [split for split in SPLITS if split in available_splits]

    @cached_property
    def poison_list_path(self) -> Path | None:
        return self._finder.find_poison_list()

    def read_split(self, split: str) -> pd.DataFrame:
        """Return the annotation table of `split`, with resolved image paths. The result is cached."""
        if split in self._tables:
            return self._tables[split]
        if split in self._directory_splits:
            table = self._image_folder.read_split(split)
        else:
            table = self._read_table_file(split)
            self._check_not_train_images(split, table)
        if self.sample_submission and split == "test":
            table = self.sample_submission.align_test_table(table)
        self._tables[split] = table
        return table

    def get_source_name(self, split: str) -> str:
        """Return the name of the split's source for messages."""
        return os.path.relpath(self.table_paths[split], self._root) if split in self.table_paths else "directories"

    def get_field_columns(self, split: str) -> dict[str, str]:
        """Return the source column of each field. The result is empty if `split` has no table file."""
        if split not in self.table_paths or self._is_read_from_sample(split):
            return {}
        return find_field_columns(self._read_header(split), self._get_column_overrides(split))

    def list_ignored_columns(self, split: str) -> list[str]:
        """Return the columns of the split's table file that are neither a field nor custom metadata."""
        field_columns = self.get_field_columns(split)
        if not field_columns:
            return []
        used_columns = [*field_columns.values(), *self._overrides.metadata_columns]
        return [column for column in self._read_header(split) if column and not has_column(used_columns, column)]

    def list_test_class_names(self) -> set[str]:
        """Return the names of the test split's class directories. The labels in a test table do not count."""
        return self._image_folder.list_class_names("test") if "test" in self._directory_splits else set()

    # Discovery

    def _resolve_explicit_paths(self, key_suffix: str) -> dict[str, Path]:
        """Return the value of the override `SPLIT_{key_suffix}` for each split that has one."""
        paths = {split: self._overrides.resolve_explicit_path(f"{split}_{key_suffix}") for split in SPLITS}
        return {split: path for split, path in paths.items() if path}

    def _detect_edition(self) -> Edition:
        if "edition" in self._overrides.explicit:
            return get_edition(self._overrides.explicit["edition"])
        editions = detect_editions(self._finder.table_paths if self._location.is_dir() else [self._location])
        if len(editions) > 1:
            editions = detect_editions(list(self.table_paths.values())) or editions
        names = [edition.name for edition in editions]
        inherited_name = self._overrides.inherited.get("edition")
        if inherited_name and (inherited_name in names or not names):
            return get_edition(inherited_name)
        if len(names) > 1:
            raise UserError(
                f"{self._root} contains tables of the editions {' and '.join(names)}. "
                "Select one with --set edition=NAME."
            )
        return get_edition(names[0] if names else "plain")

    def _discover_tables(self) -> None:
        has_edition_tables = any(find_edition_split(path, self.edition) for path in self._finder.table_paths)
        for split in SPLITS:
            if split in self.table_paths:
                continue
            path = self._overrides.resolve_inherited_path(f"{split}_table")
            # A table in this directory takes precedence over an inherited table outside it.
            if path is None or not path.is_relative_to(self._root):
                if has_edition_tables:
                    path = self._finder.find_edition_table(self.edition, split) or path
                else:
                    path = self._finder.find_split_table(split) or path
            if path and path not in self.table_paths.values():
                self.table_paths[split] = path
        if not ("train" in self.table_paths or has_edition_tables or "class_level" in self._overrides.explicit):
            self._discover_generic_table()

    def _discover_generic_table(self) -> None:
        """Assign a table whose name refers to no split, such as labels.csv, to train or test."""
        has_class_directories = self._image_folder.count_class_directories("train") > 1
        path = self._finder.find_generic_table(labeled=True)
        if not (path or has_class_directories or self.table_paths):
            path = self._finder.find_generic_table(labeled=False) or self._finder.find_only_table()
        if path is None or path in self.table_paths.values():
            return
        is_train_table = (
            self._finder.has_labels(path) or self.sample_submission or self._image_folder.has_split_directory("train")
        )
        self.table_paths["train" if is_train_table else "test"] = path
        if has_class_directories and len(self.read_split("train")) < len(self._image_folder.get_paths("train")) / 2:
            raise UserError(
                f"The labels could come from {path}, which lists less than half of the images, or from the directory "
                f"names. Select the table with --set train_table={self.get_source_name('train')}, "
                "or the directories with --set class_level=1."
            )

    def _infer_single_table_split(self) -> str:
        split = find_edition_split(self._location, self.edition) or parse_split_name(self._location.stem)
        return split or ("train" if self._finder.has_labels(self._location) else "test")

    def _check_explicit_columns(self) -> None:
        """Raise unless each explicitly overridden column exists in at least one table."""
        column_overrides = select_column_overrides(self._overrides.explicit)
        if not column_overrides:
            return
        columns = dict.fromkeys(name for split in self.table_paths for name in self._read_header(split))
        source_name = " or ".join(map(str, self.table_paths.values())) or f"{self._root}, which has no image table,"
        check_columns_exist(column_overrides, list(columns), source_name)

    def _partition_train_table(self) -> None:
        """Apply the training table's `split` column, without which its test rows would be trained on."""
        if "split" not in self.get_field_columns("train"):
            return
        path = self.table_paths["train"]
        for split, table in _partition_by_split_column(self.read_split("train"), str(path)).items():
            if split == "train" or split not in self.table_paths:
                self.table_paths[split] = path
                self._tables[split] = table

    def _discover_splits_without_tables(self) -> None:
        top_directories = [path for path in self._finder.directories if self._root in (path, path.parent)]
        cub_directories = [path for path in top_directories if (path / CUB_LABELS_FILENAME).is_file()]
        if cub_directories and not self.table_paths:
            self._tables = read_cub_annotations(cub_directories[0])
            self.edition = replace(self.edition, open_set=False)  # classes.txt lists every class
            return
        if self.sample_submission:
            self.table_paths.setdefault("test", self.sample_submission.path)
        if self.table_paths.keys() == set(SPLITS):
            return
        min_classes = 2 if self.table_paths else 1  # next to a table, a single directory contains that table's images
        for split in self._image_folder.splits:
            is_usable = split == "test" or self._image_folder.count_class_directories(split) >= min_classes
            if is_usable and split not in self.table_paths and not self._is_listed_in_other_split(split):
                self._directory_splits.add(split)

    def _is_listed_in_other_split(self, split: str) -> bool:
        """Return True if the table of another split lists the images in the directories of `split`."""
        if split == "train" and self._image_folder.has_split_directory("train"):
            return False
        paths = self._image_folder.get_paths(split)
        listed_count = 0
        for other_split in self.table_paths:
            table = self.read_split("train") if other_split == "train" else self._read_table_file(other_split)
            listed_count += len(paths.intersection(table["path"]))
        return listed_count > (len(paths) / 2 if split == "test" else 0)

    @cached_property
    def _image_folder(self) -> ImageFolder:
        return ImageFolder(
            self._root,
            split_roots=self._resolve_explicit_paths("photos"),
            class_level=self._overrides.explicit.get("class_level"),
            fallback_class_level=self._overrides.inherited.get("class_level"),
        )

    # Reading

    def _read_table_file(self, split: str) -> pd.DataFrame:
        if self.sample_submission and self._is_read_from_sample(split):
            table = read_annotations(pd.DataFrame({"image_id": self.sample_submission.ids}))
        else:
            column_overrides = self._get_column_overrides(split)
            table = read_annotations(
                self.table_paths[split],
                column_overrides,
                is_test_split=split == "test",
                metadata_columns=self._overrides.metadata_columns,
            )
        return _resolve_path_column(table, self._build_search_path(split), split)

    def _is_read_from_sample(self, split: str) -> bool:
        return self.sample_submission is not None and self.table_paths[split] == self.sample_submission.path

    def _read_header(self, split: str) -> list[str]:
        return read_annotation_header(self.table_paths[split], self._overrides.columns)

    def _get_column_overrides(self, split: str) -> dict[str, str]:
        header = self._read_header(split)
        column_overrides = self._overrides.filter_columns(header)
        if self.sample_submission and split == "test" and has_column(header, self.sample_submission.id_column):
            column_overrides["observation"] = self.sample_submission.id_column
        return column_overrides

    def _build_search_path(self, split: str) -> SearchPath:
        override_key = f"{split}_photos"
        if explicit_directory := self._overrides.resolve_explicit_path(override_key):
            subdirectories = [listing.directory for listing in walk_directory(explicit_directory, shallow=True)]
            return SearchPath(preferred=[explicit_directory], matching=subdirectories)

        directories = self._finder.directories
        suffixes = [f"/{name.lower()}" for name in self.edition.image_directories.get(split, [])]
        preferred = [path for suffix in suffixes for path in directories if path.as_posix().lower().endswith(suffix)]

        # The inherited directory belongs to the inherited table, not to one that the user passed instead.
        is_explicit_table = self._location.is_file() or f"{split}_table" in self._overrides.explicit
        inherited_directory = None if is_explicit_table else self._overrides.resolve_inherited_path(override_key)
        if inherited_directory and inherited_directory.is_relative_to(self._root):
            preferred.insert(0, inherited_directory)

        # A table that is passed as the location belongs to no split's directory unless its name says so.
        table_path = self.table_paths[split]
        table_split = split if self._location.is_dir() or parse_split_name(table_path.stem) else None
        search_path = build_search_path(table_path, table_split, self._root, directories, preferred)
        if inherited_directory:  # outside the root it may belong to another dataset, so it is searched last
            return replace(search_path, fallbacks=[*search_path.fallbacks, [inherited_directory]])
        return search_path

    def _check_not_train_images(self, split: str, table: pd.DataFrame) -> None:
        """Raise if the paths of `table` were resolved to training images, as test/0.jpg to train/0.jpg.

        That happens when test/ is missing. An edition's file names are unique across splits, so it is exempt.
        """
        is_directory_known = self.edition.image_directories or f"{split}_photos" in self._overrides.explicit
        if split == "train" or "train" not in self.splits or is_directory_known:
            return
        overlap = table.merge(self.read_split("train"), on="path", suffixes=("", "_in_train"))
        column = "label" if "label_in_train" in overlap else "name"
        has_same_label = (overlap[column] == overlap[f"{column}_in_train"]) & (overlap[column] != "")
        train_paths = list(filter(os.path.exists, overlap["path"][~has_same_label]))
        if len(train_paths) > len(table) / 4:
            raise UserError(
                f"The images of {self.table_paths[split]} were found only among the training images, such as "
                f"{train_paths[0]}. Check that the download is complete, or specify their directory with "
                f"--set {split}_photos=DIR."
            )


def _resolve_path_column(table: pd.DataFrame, search_path: SearchPath, split: str) -> pd.DataFrame:
    paths = resolve_image_paths(table["path"].tolist(), search_path, f"{split}_photos")
    return table.assign(path=pd.Series(paths, dtype=object))


def _partition_by_split_column(table: pd.DataFrame, source_name: str) -> dict[str, pd.DataFrame]:
    """Return the rows of each split. The result is empty unless a `split` column assigns rows to train."""
    if "split" not in table:
        return {}
    splits_by_value = {value: parse_split_name(value) for value in table["split"].unique()}
    if "train" not in splits_by_value.values():
        return {}
    invalid_values = [repr(value) for value, split in splits_by_value.items() if split is None]
    if invalid_values:
        raise UserError(
            f"{source_name} has invalid values in its split column: {format_items(invalid_values)}. "
            "Expected train, val or test."
        )
    groups = table.drop(columns="split").groupby(table["split"].map(splits_by_value))
    return {split: rows.reset_index(drop=True) for split, rows in groups}
