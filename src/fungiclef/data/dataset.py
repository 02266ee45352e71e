"""`Dataset`: the splits, labels, classes and competition edition of what `--data` points at."""

import os
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import pandas as pd

from fungiclef.class_index import UNKNOWN, Classes, assign_class_ids, match_names
from fungiclef.competition.editions import Edition
from fungiclef.data.annotations import has_accepted_names, has_synonyms, resolve_synonyms
from fungiclef.data.discovery import DataFrameSource, DirectorySource
from fungiclef.data.filesystem import normalize_image_id
from fungiclef.data.overrides import DataOverrides, parse_open_set
from fungiclef.data.poison_list import PoisonList
from fungiclef.errors import UserError, format_items
from fungiclef.provenance import Provenance

_MAX_DESCRIBED_DIRECTORIES = 3


class Dataset:
    """The annotation tables of a data directory, a table file or a DataFrame. Tables are read lazily.

    Args:
        location: The directory, file or DataFrame. A DataFrame's paths are relative to the working directory.
        overrides: The `--set` values, such as `{"train_table": "labels.csv", "label": "genus"}`.
        inherited_overrides: The overrides that a model was trained with. Unlike `overrides`, they are ignored where
            they do not fit this data.
        reserved_names: Class names of another dataset, which a `species` column must not merge into other classes.

    Attributes:
        location: The absolute path of `location`, or the working directory for a DataFrame.
        root: The directory that relative paths start at.
        splits: The available splits, in the order train, val, test.
        table_paths: The table file of each split that has one.
        sample_submission: The competition's sample submission, or None.
        unlabeled_image_ids: The images that were dropped from train or val because their label is blank, by split.

    Raises:
        UserError: If `location` does not exist, contains no data, or is ambiguous.

    Example:
        >>> dataset = Dataset("data", {"label": "genus"})
        >>> dataset.get_table("train")[["image_id", "label", "path"]]
    """

    def __init__(
        self,
        location: Path | str | pd.DataFrame,
        overrides: Mapping[str, str] | None = None,
        inherited_overrides: Mapping[str, str] | None = None,
        reserved_names: Sequence[str] = (),
    ) -> None:
        self.overrides = {key: str(value) for key, value in (overrides or {}).items()}
        self.inherited_overrides = dict(inherited_overrides or {})
        self._reserved_names = reserved_names
        self._source: DirectorySource | DataFrameSource
        if isinstance(location, pd.DataFrame):
            self._dataframe = location
            self.location = self.root = Path.cwd()
            self._source = DataFrameSource(location, DataOverrides(self.overrides, self.inherited_overrides, self.root))
        else:
            self._dataframe = None
            self.location = Path(os.path.abspath(location))  # noqa: PTH100 - resolve() would follow symlinks
            if not self.location.exists():
                raise UserError(f"The data path {location} does not exist.")
            self.root = self.location if self.location.is_dir() else self.location.parent
            self._source = DirectorySource(
                self.location, DataOverrides(self.overrides, self.inherited_overrides, self.root)
            )

        self.splits = self._source.splits
        if not self.splits:
            raise UserError(
                f"{self} contains no table with an image column, and no class directories. Specify the table with "
                "--set train_table=FILE, and its columns with --set photo=COLUMN --set label=COLUMN."
            )
        self.table_paths = self._source.table_paths
        self.sample_submission = self._source.sample_submission
        self.unlabeled_image_ids: dict[str, list[str]] = {}
        self._tables: dict[str, pd.DataFrame] = {}

    @classmethod
    def from_provenance(cls, provenance: Mapping[str, Any]) -> Self | None:
        """Open the dataset that a scores file was computed on. Return None if it is not recorded or was removed."""
        if "data" not in provenance or not Path(provenance["data"]).exists():
            return None
        return cls(provenance["data"], provenance["overrides"], provenance["remembered"])

    def __str__(self) -> str:
        return "The DataFrame" if self.is_dataframe else str(self.location)

    def with_overrides(self, overrides: Mapping[str, str], inherited_overrides: Mapping[str, str]) -> "Dataset":
        """Return this data with additional overrides, or this object if they add nothing.

        `inherited_overrides` applies only if the dataset has no inherited overrides yet.
        """
        overrides = {key: str(value) for key, value in overrides.items()}
        for key, value in overrides.items():
            if self.overrides.get(key, value) != value:
                raise UserError(f"The override {key}={value} conflicts with the Dataset's {key}={self.overrides[key]}.")
        overrides = self.overrides | overrides
        inherited_overrides = self.inherited_overrides or {
            key: value for key, value in inherited_overrides.items() if key not in overrides
        }
        if overrides == self.overrides and inherited_overrides == self.inherited_overrides:
            return self
        location = self.location if self._dataframe is None else self._dataframe
        return Dataset(location, overrides, inherited_overrides, self._reserved_names)

    # Tables

    def get_table(self, split: str) -> pd.DataFrame:
        """Return the annotation table of `split`. It has `label` if the split has class ids or known class names."""
        if split not in self.splits:
            raise UserError(
                f"{self} has no {split} split, only {' and '.join(self.splits)}. "
                f"Specify its table with --set {split}_table=FILE."
            )
        if split not in self._tables:
            self._tables[split] = self._encode_class_names(split, self._read_split(split))
        return self._tables[split]

    def get_labeled_table(self, split: str) -> pd.DataFrame:
        """Like `get_table`, but raise UserError if `split` has no labels."""
        table = self.get_table(split)
        if "label" not in table:
            raise UserError(
                f"{self}: the {split} images (from {self._source.get_source_name(split)}) have no labels. "
                "Use one directory per class, or add a column class_id or label to their table. "
                "Select another column with --set label=COLUMN."
            )
        return table

    @cached_property
    def train_val_table(self) -> pd.DataFrame:
        """The train and val rows, with one row per image file and a `split` column. Test labels are never included."""
        if self.location.is_file() and self.splits == ["val"]:  # the user passed this table explicitly
            return self.get_labeled_table("val").assign(split="train")
        if "train" not in self.splits:
            self.get_labeled_table(self.splits[0])  # missing labels are a more useful error than a missing split
        splits = ["train", "val"] if "val" in self.splits else ["train"]
        table = pd.concat([self.get_labeled_table(split).assign(split=split) for split in splits], ignore_index=True)
        table = table.drop_duplicates("path", ignore_index=True)

        is_duplicate_id = table["image_id"].duplicated(keep=False)  # train/1.jpg and val/1.jpg
        if is_duplicate_id.any():
            is_duplicate_observation = is_duplicate_id & (table["observation"] == table["image_id"])
            table.loc[is_duplicate_id, "image_id"] = table["split"] + "/" + table["image_id"]
            table.loc[is_duplicate_observation, "observation"] = table["image_id"]
        return table

    # Classes

    @cached_property
    def classes(self) -> Classes:
        """The classes of `train_val_table`."""
        return Classes.from_table(self.train_val_table, self.poisonous_ids)

    @cached_property
    def class_names(self) -> dict[int, str]:
        """The names of the classes in train and val, by class id. Unnamed classes are omitted."""
        tables = [self._read_split(split) for split in ("train", "val") if split in self.splits]
        if self.has_class_ids:
            pairs = [table[["label", "name"]].drop_duplicates() for table in tables if "label" in table]
            rows = [row for pair in pairs for row in pair.itertuples(index=False)]
            return {label: name for label, name in reversed(rows) if name and label != UNKNOWN}

        names: list[str] = []
        for table in tables:  # val may spell a training class with its authors
            spellings = [name for name, _ in Counter(table["name"].tolist()).most_common() if name]
            matches = match_names(spellings, dict(enumerate(names)))
            names += [name for name in spellings if name not in matches]
        return assign_class_ids(names)

    @cached_property
    def has_class_ids(self) -> bool:
        """Whether the source has class ids. Otherwise they are derived from the class names."""
        return "label" in self._source.read_split(self.splits[0])

    @cached_property
    def poison_list(self) -> PoisonList | None:
        path = self._source.poison_list_path
        return PoisonList(path) if path else None

    @property
    def poisonous_ids(self) -> set[int] | None:
        """The ids of the poisonous classes, or None without a usable poison list."""
        if self.poison_list is None:
            return None
        if self.poison_list.ids is None and not self.class_names and self.splits == ["test"]:
            return None  # the list has only names, and there are no classes to match them with
        return self.poison_list.resolve_class_ids(self.class_names if self.poison_list.has_names else {})

    # Competition

    @cached_property
    def edition(self) -> Edition:
        """The submission format and the metric. `open_set` is False if this data is known to be closed-set."""
        return replace(self._source.edition, open_set=self._is_open_set())

    @property
    def inference_split(self) -> str:
        """The split that is predicted by default: test, else val, else train."""
        return self.splits[-1]

    @property
    def submission_header(self) -> list[str]:
        return self.sample_submission.header if self.sample_submission else list(self.edition.submission_columns)

    # Descriptions

    @property
    def is_dataframe(self) -> bool:
        return self._dataframe is not None

    def describe_split(self, split: str) -> str:
        """Return one line with the image count, the source table and the image directories of `split`."""
        table = self.get_table(split)
        directories = sorted({path.rpartition(os.sep)[0] for path in table["path"].tolist()})
        if len(directories) > _MAX_DESCRIBED_DIRECTORIES:
            common_parent = self._format_directory(os.path.commonpath(directories))
            location = f"{len(directories):,} directories under {common_parent}"
        else:
            location = format_items(map(self._format_directory, directories))
        return f"{split}: {len(table):,} images from {self._source.get_source_name(split)}, in {location}"

    def get_field_columns(self, split: str) -> dict[str, str]:
        """Return the source column of each field. The result is empty if `split` has no table file."""
        field_columns = self._source.get_field_columns(split)
        if field_columns and self._uses_species_column(split):
            return field_columns | {"name": "species"}
        return field_columns

    def list_ignored_columns(self, split: str) -> list[str]:
        """Return the columns of the split's table file that are not read."""
        field_columns = self.get_field_columns(split).values()
        return [column for column in self._source.list_ignored_columns(split) if column not in field_columns]

    def get_provenance_fields(self, split: str) -> Provenance:
        """Return what a scores file needs to reopen this dataset, and to write a submission without it."""
        provenance: Provenance = {
            "overrides": self.overrides,
            "remembered": self.inherited_overrides,
            "edition": self.edition.name,
            "open_set": self.edition.open_set,
            "split": split,
        }
        if not self.is_dataframe:
            provenance["data"] = str(self.location)
        if self.sample_submission:
            has_only_names = "train" in self.splits and not self.has_class_ids
            provenance["form"] = self.sample_submission.get_format(has_only_names)
        return provenance

    def _read_split(self, split: str) -> pd.DataFrame:
        """Return the source's table with synonyms resolved."""
        table = self._source.read_split(split)
        if self._uses_species_column(split):
            table = table.assign(name=resolve_synonyms(table, self._reserved_names))
        return table.drop(columns="species") if "species" in table else table

    def _uses_species_column(self, split: str) -> bool:
        table = self._source.read_split(split)
        # An edition's classes are fixed by its organizers, synonyms included.
        if self._source.edition.tables or not has_synonyms(table):
            return False
        return has_accepted_names([table, self._source.read_split(self.splits[0])])

    def _is_open_set(self) -> bool:
        explicit_value = parse_open_set(self.overrides)
        if explicit_value is not None:
            return explicit_value
        inherited_value = parse_open_set(self.inherited_overrides)
        if inherited_value is None and not self._source.edition.open_set:
            return False
        test_names = self._source.list_test_class_names()
        class_ids = match_names(test_names, self.class_names) if test_names else {}
        is_known = [class_ids.get(name, UNKNOWN) != UNKNOWN for name in test_names]
        if any(is_known) and "" not in test_names:
            # Test directories of unknown classes take precedence over an inherited open_set=false.
            return bool(inherited_value) or not all(is_known)
        return inherited_value is not False

    def _encode_class_names(self, split: str, table: pd.DataFrame) -> pd.DataFrame:
        """Add `label` to a table that has only class names, and normalize their spelling."""
        has_name = table["name"] != ""
        if "label" in table or not has_name.any():
            return table
        class_ids = match_names(table["name"].unique(), self.class_names)
        if not class_ids:  # the names are not classes, as in test/batch1 and test/batch2
            return table
        if split != "test" and not has_name.all():
            self.unlabeled_image_ids[split] = table["image_id"][~has_name].tolist()
            table = table[has_name].reset_index(drop=True)
        source_names = table["name"].tolist()
        labels = [class_ids.get(name, UNKNOWN) for name in source_names]
        names = [self.class_names.get(label, name) for label, name in zip(labels, source_names, strict=True)]
        return table.assign(label=labels, name=names)

    def _format_directory(self, directory: str) -> str:
        path = Path(directory)
        return normalize_image_id(str(path.relative_to(self.root) if self.root in path.parents else path))
