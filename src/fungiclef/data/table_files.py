"""Classification of the table files in a data directory: split tables, the sample submission and the poison list."""

from collections.abc import Iterable, Mapping
from fnmatch import fnmatch
from functools import cached_property
from pathlib import Path

from fungiclef.competition.editions import SPLITS, Edition, load_editions
from fungiclef.data.annotation_formats import is_coco_file
from fungiclef.data.annotations import (
    IMAGE_FIELD,
    find_field_columns,
    has_column,
    read_annotation_header,
    read_annotations,
)
from fungiclef.data.filesystem import (
    DirectoryListing,
    infer_split_from_path,
    parse_split_name,
    select_unique_path,
    tokenize_name,
    walk_directory,
)
from fungiclef.errors import UserError

TABLE_SUFFIXES = (".csv", ".tsv", ".txt")  # Excel saves "Unicode text" as .txt
_RESULT_FILE_WORDS = {"solution", "submission", "predictions"}
# The columns that identify fungiclef's classification results and its pseudo-labels.
_OUTPUT_TABLE_COLUMNS = (("unknown_probability",), ("class_id", "confidence", "observation_id", "image_path"))


class TableFinder:
    """Finds tables under `root` by their file names and headers. Each `find_*` method raises on an ambiguity.

    Attributes:
        directories: `root` and its subdirectories.
        table_paths: The delimited tables, except those that fungiclef wrote.
    """

    def __init__(self, root: Path, column_overrides: Mapping[str, str], use_coco: bool = True) -> None:
        self._root = root
        self._column_overrides = column_overrides
        listings = list(walk_directory(root, shallow=True))
        self.directories = [listing.directory for listing in listings]
        self._json_paths = [path for listing in listings for path in _list_json_files(listing)] if use_coco else []

        table_paths = [
            listing.directory / name
            for listing in listings
            for name in listing.other_names
            if name.lower().endswith(TABLE_SUFFIXES)
        ]
        output_paths = {path for path in table_paths if path.suffix.lower() != ".txt" and self._is_output_table(path)}
        self.table_paths = [path for path in table_paths if path not in output_paths]
        top_level_paths = [root / name for name in listings[0].other_names] if listings else []
        self._top_level_paths = [path for path in top_level_paths if path not in output_paths]

    def find_sample_submission(self) -> Path | None:
        candidates = [path for path in self.table_paths if _is_sample_submission(path)]
        if not candidates:
            return None
        return select_unique_path(candidates, "the sample submission", "Keep only one of them.")

    def find_poison_list(self) -> Path | None:
        candidates = [path for path in self.table_paths if _is_poison_list(path) and not self._is_image_table(path)]
        if not candidates:
            return None
        official_lists = _filter_by_stem(candidates, ["poison_status_list*"])
        return select_unique_path(official_lists or candidates, "the poison list", "Keep only one of them.")

    def find_edition_table(self, edition: Edition, split: str) -> Path | None:
        """Find the table that has the official file name of `split` in `edition`."""
        return _select_split_table(_filter_by_stem(self.table_paths, edition.tables.get(split, [])), split)

    def find_split_table(self, split: str) -> Path | None:
        """Find a table whose path refers to `split`, such as train.csv, Training_set.csv or train/metadata.csv."""
        candidates = [path for path in self._annotation_candidates if self._infer_split(path) == split]
        exact_matches = [
            path
            for path in candidates
            if tokenize_name(path.stem) == {path.stem.lower()} and parse_split_name(path.stem)
        ]
        image_tables = [path for path in candidates if self._is_image_table(path)]
        if split != "test":
            image_tables = [path for path in image_tables if self.has_labels(path)] or image_tables
        exact_image_tables = [path for path in image_tables if path in exact_matches]
        # A train.csv with unrecognized columns is still selected, so that reading it reports the missing column.
        unrecognized_tables = [path for path in exact_matches if path.suffix.lower() != ".txt"]
        return _select_split_table(exact_image_tables or image_tables or unrecognized_tables, split)

    def find_generic_table(self, labeled: bool) -> Path | None:
        """Find an image table whose path refers to no split, such as labels.csv or images.csv."""
        candidates = [
            path
            for path in self._annotation_candidates
            if self._infer_split(path) is None and self._is_image_table(path) and self.has_labels(path) == labeled
        ]
        return _select_split_table(_filter_by_stem(candidates, ["labels"]) or candidates, "train")

    def find_only_table(self) -> Path | None:
        """Return the table directly in the root if there is exactly one, with any columns and even as a workbook."""
        candidates = [
            path
            for path in self._top_level_paths
            if path.suffix.lower() in (".csv", ".tsv", ".xlsx", ".xls")
            and not _is_result_file(path)
            and not _is_poison_list(path)
        ]
        return candidates[0] if len(candidates) == 1 else None

    def has_labels(self, path: Path) -> bool:
        field_columns = find_field_columns(self._read_header(path), self._column_overrides)
        return "label" in field_columns or "name" in field_columns

    @cached_property
    def _annotation_candidates(self) -> list[Path]:
        """The files that may list a split. COCO files count only if no delimited table has labels."""
        if not self._json_paths:
            return self.table_paths
        if any(self.has_labels(path) and self._is_image_table(path) for path in self.table_paths):
            return self.table_paths
        return [*self.table_paths, *filter(is_coco_file, self._json_paths)]

    def _infer_split(self, path: Path) -> str | None:
        return infer_split_from_path(path.relative_to(self._root).with_suffix(""))

    def _is_image_table(self, path: Path) -> bool:
        if path.suffix.lower() == ".txt" and path.parent != self._root and not parse_split_name(path.stem):
            return False  # annotation tools write a .txt sidecar for every image
        image_column = find_field_columns(self._read_header(path), self._column_overrides).get(IMAGE_FIELD)
        if image_column is None or _is_result_file(path):
            return False
        # A column named `id` may contain image ids or class ids.
        return image_column.lower() != "id" or self._infer_split(path) is not None or not _is_class_list(path)

    def _is_output_table(self, path: Path) -> bool:
        """Return True for classification results or pseudo-labels that fungiclef wrote, under any file name."""
        header = self._read_header(path)
        return any(all(has_column(header, name) for name in columns) for columns in _OUTPUT_TABLE_COLUMNS)

    def _read_header(self, path: Path) -> list[str]:
        try:
            return read_annotation_header(path, self._column_overrides)
        except (UserError, OSError):
            return []  # `fungiclef check` reports the file as unused


def detect_editions(table_paths: list[Path]) -> list[Edition]:
    """Return the editions whose official tables are among `table_paths`, except those included in another."""
    editions = [edition for edition in load_editions().values() if _filter_by_stem(table_paths, edition.signature)]
    included_names = {edition.includes for edition in editions}
    return [edition for edition in editions if edition.name not in included_names]


def find_edition_split(path: Path, edition: Edition) -> str | None:
    """Return the split of `edition` whose official file name `path` has, or None."""
    return next((split for split in SPLITS if _filter_by_stem([path], edition.tables.get(split, []))), None)


def _filter_by_stem(paths: Iterable[Path], patterns: list[str]) -> list[Path]:
    return [path for path in paths if any(fnmatch(path.stem.lower(), pattern) for pattern in patterns)]


def _list_json_files(listing: DirectoryListing) -> list[Path]:
    """Return the JSON files of a directory, without the sidecars that annotation tools write for every image."""
    names = [name for name in listing.other_names if name.lower().endswith(".json")]
    if not names:
        return []
    sidecar_stems = {*listing.image_names, *(name.rpartition(".")[0] for name in listing.image_names)}
    return [listing.directory / name for name in names if name.rpartition(".")[0] not in sidecar_stems]


def _select_split_table(candidates: list[Path], split: str) -> Path | None:
    if not candidates:
        return None
    return select_unique_path(candidates, f"the {split} table", f"Select one with --set {split}_table=FILE.")


def _is_class_list(path: Path) -> bool:
    """Return True for a table with one row per class, in which no class name occurs twice."""
    try:
        return _is_poison_list(path) or read_annotations(path)["name"].is_unique
    except UserError:
        return False


def _is_result_file(path: Path) -> bool:
    """Return True if the file name marks a submission, a sample submission or a solution."""
    return _is_sample_submission(path) or not tokenize_name(path.stem).isdisjoint(_RESULT_FILE_WORDS)


def _is_sample_submission(path: Path) -> bool:
    stem = path.stem.lower()
    return "submi" in stem and any(word in stem for word in ("sample", "example", "format", "template"))


def _is_poison_list(path: Path) -> bool:
    return any(word.startswith(("poison", "toxic")) for word in tokenize_name(path.stem))
