"""Builds the annotation table of new images from files, directories and tables, with metadata from their EXIF."""

import math
import os
import re
import struct
import warnings
from collections.abc import Iterable, Mapping, Sequence
from datetime import date
from pathlib import Path
from typing import Any

import pandas as pd
from PIL.ExifTags import GPS, IFD, Base

from fungiclef.data.annotations import (
    CATEGORICAL_FIELDS,
    CUSTOM_COLUMN_PREFIX,
    IMAGE_FIELD,
    create_annotation_table,
    read_annotations,
)
from fungiclef.data.csv_reader import normalize_header
from fungiclef.data.filesystem import normalize_image_id, walk_directory
from fungiclef.data.image_io import read_exif
from fungiclef.data.image_paths import SearchPath, resolve_image_paths
from fungiclef.errors import UserError, get_registered

type ImageSource = str | os.PathLike[str] | Iterable[str | os.PathLike[str]] | pd.DataFrame

_DATE_COLUMNS = ["year", "month", "day"]
_LOCATION_COLUMNS = ["latitude", "longitude"]
_METADATA_FIELDS = dict.fromkeys(("date", *_DATE_COLUMNS, *_LOCATION_COLUMNS, *CATEGORICAL_FIELDS))
_TABLE_SUFFIXES = (".csv", ".tsv", ".txt")
_EXIF_DATE_PATTERN = re.compile(r"(\d{4})\D(\d\d)\D(\d\d)")
_CORRUPT_EXIF_ERRORS = (OSError, ValueError, SyntaxError, EOFError, TypeError, struct.error)


def create_image_table(
    source: ImageSource,
    *,
    metadata: Mapping[str, object] | None = None,
    one_observation: bool = False,
    per_directory: bool = False,
    overrides: Mapping[str, str] | None = None,
    metadata_columns: Iterable[str] = (),
) -> pd.DataFrame:
    """Return an annotation table with one row per image.

    Each image is a separate observation, unless a table, `one_observation` or `per_directory` groups the images.

    Args:
        source: An image, a directory, a CSV file, several of those, or a DataFrame.
        metadata: Values for all images. A table's values take precedence over them, and they over EXIF.
        one_observation: Put all images in one observation.
        per_directory: Put the images of each directory in one observation.
        overrides: Maps fields to the columns of the tables in `source`.
        metadata_columns: The models' `data.metadata_columns`, which tables and `metadata` may then contain.

    Returns:
        The table. `attrs["skipped_files"]` lists the files in the directories that have no supported image suffix.

    Raises:
        UserError: If `source` has no images or duplicate image ids, or if `metadata` is invalid.
    """
    if one_observation and per_directory:
        raise UserError("one_observation (--one-observation) and per_folder (--per-folder) are mutually exclusive.")
    custom_names = list(dict.fromkeys(map(normalize_header, metadata_columns)))
    defaults = _parse_metadata(metadata or {}, custom_names)
    table, skipped_files = _read_sources(source, overrides or {}, custom_names)
    duplicate_ids = table["image_id"][table["image_id"].duplicated()]
    if len(duplicate_ids):
        raise UserError(f"Two different images have the id {duplicate_ids.iloc[0]}. Pass one table at a time.")
    if one_observation:
        table["observation"] = table["image_id"].iloc[0]
    elif per_directory:
        table["observation"] = [normalize_image_id(str(Path(path).parent)) for path in table["path"]]

    for field in CATEGORICAL_FIELDS:
        table[field] = table[field].replace("", defaults[field].iloc[0])
    for column in (CUSTOM_COLUMN_PREFIX + name for name in custom_names):
        values = table[column].fillna("") if column in table else pd.Series("", table.index)
        table[column] = values.replace("", defaults[column].iloc[0])
    _fill_date_and_location(table, defaults.reindex(table.index, method="ffill"))
    is_incomplete = table["month"].isna() | table["latitude"].isna()
    exif_table = pd.DataFrame(
        [read_exif_metadata(path) for path in table["path"][is_incomplete]],
        index=table.index[is_incomplete],
        columns=[*_DATE_COLUMNS, *_LOCATION_COLUMNS],
        dtype=float,
    )
    _fill_date_and_location(table, exif_table)
    table.attrs["skipped_files"] = skipped_files
    return table


def read_exif_metadata(path: str) -> dict[str, float]:
    """Return an image's year, month, day, latitude and longitude, omitting missing and invalid values."""
    exif = read_exif(path)
    try:
        with warnings.catch_warnings(action="ignore"):  # Pillow warns about corrupt EXIF.
            camera_tags = exif.get_ifd(IFD.Exif)
            gps_tags = exif.get_ifd(IFD.GPSInfo)
    except _CORRUPT_EXIF_ERRORS:
        return {}
    capture_date = _parse_exif_date(camera_tags.get(Base.DateTimeOriginal)) or _parse_exif_date(exif.get(Base.DateTime))
    return capture_date | _parse_gps_tags(gps_tags)


def _read_sources(
    source: ImageSource, overrides: Mapping[str, str], metadata_columns: Sequence[str]
) -> tuple[pd.DataFrame, list[str]]:
    """Return the images and the skipped files. An image that is in a table and in a directory keeps the table's row."""
    if isinstance(source, pd.DataFrame):
        return _resolve_paths(read_annotations(source, overrides, metadata_columns=metadata_columns), [Path()]), []
    paths = [Path(source)] if isinstance(source, str | os.PathLike) else list(map(Path, source))
    if not paths:
        raise UserError("source is empty. Pass at least one image, directory or table.")
    directories = [path for path in paths if path.is_dir()]
    table_paths = [path for path in paths if path.suffix.lower() in _TABLE_SUFFIXES]
    tables = [
        _resolve_paths(
            read_annotations(path, overrides, metadata_columns=metadata_columns), [path.parent, *directories, Path()]
        )
        for path in table_paths
    ]

    image_paths: list[str] = []
    skipped_files: list[str] = []
    for path in paths:
        if path in directories:
            directory_images, directory_skipped_files = _scan_directory(path)
            image_paths += directory_images
            skipped_files += directory_skipped_files
        elif path not in table_paths:
            image_paths.append(str(path))
    if image_paths:
        image_ids = list(map(normalize_image_id, image_paths))
        tables.append(create_annotation_table(image_ids).assign(path=pd.Series(image_paths, dtype=object)))

    table = pd.concat(tables, ignore_index=True)
    is_duplicate = pd.Index(list(map(os.path.abspath, table["path"])), object).duplicated()
    return table[~is_duplicate].reset_index(drop=True), skipped_files


def _scan_directory(directory: Path) -> tuple[list[str], list[str]]:
    """Return the image paths, and the names of the other files, which may be images in an unsupported format."""
    listings = list(walk_directory(directory))
    image_paths = sorted(listing.directory / name for listing in listings for name in listing.image_names)
    if not image_paths:
        raise UserError(f"Found no images in {directory}.")
    other_names = [normalize_image_id(name) for listing in listings for name in listing.other_names]
    skipped_files = [name for name in other_names if not name.endswith((*_TABLE_SUFFIXES, ".html"))]
    return list(map(str, image_paths)), skipped_files


def _resolve_paths(table: pd.DataFrame, base_directories: list[Path]) -> pd.DataFrame:
    """Resolve the table's paths, which may be relative to any of `base_directories`, and drop its labels."""
    paths = resolve_image_paths(table["path"].tolist(), SearchPath(bases=base_directories), "test_photos")
    return table.assign(path=pd.Series(paths, dtype=object)).drop(columns=["label", "poisonous"], errors="ignore")


def _parse_metadata(metadata: Mapping[str, object], metadata_columns: Sequence[str]) -> pd.DataFrame:
    """Return `metadata` as a table of one row, so that its values are parsed exactly like a table's cells."""
    for field in metadata:
        if normalize_header(field) not in metadata_columns:
            get_registered(field, _METADATA_FIELDS | dict.fromkeys(metadata_columns), "metadata field")
    try:
        table = read_annotations(pd.DataFrame([{IMAGE_FIELD: "any", **metadata}]), metadata_columns=metadata_columns)
    except UserError as error:
        _, _, reason = str(error).partition(": ")  # The user passed no table, so omit its name and row number.
        raise UserError(f"Invalid metadata: {reason}") from None
    if table["latitude"].isna().item() != table["longitude"].isna().item():
        raise UserError("Invalid metadata: latitude and longitude must be given together.")
    return table


def _fill_date_and_location(table: pd.DataFrame, values: pd.DataFrame) -> None:
    """Fill missing dates and locations in place, each as a unit, so that no date mixes the fields of two sources."""
    values = values.reindex(table.index)
    for columns, indicator_column in ((_DATE_COLUMNS, "month"), (_LOCATION_COLUMNS, "latitude")):
        should_fill = table[indicator_column].isna() & values[indicator_column].notna()
        table.loc[should_fill, columns] = values.loc[should_fill, columns]


def _parse_exif_date(timestamp: object) -> dict[str, float]:
    match = _EXIF_DATE_PATTERN.search(str(timestamp))
    if not match:
        return {}
    try:
        parsed = date(*map(int, match.groups()))
    except ValueError:  # A camera whose clock was never set writes zeros.
        return {}
    return {"year": parsed.year, "month": parsed.month, "day": parsed.day}


def _parse_gps_tags(tags: dict[int, Any]) -> dict[str, float]:
    latitude = _to_decimal_degrees(tags.get(GPS.GPSLatitude), tags.get(GPS.GPSLatitudeRef))
    longitude = _to_decimal_degrees(tags.get(GPS.GPSLongitude), tags.get(GPS.GPSLongitudeRef))
    is_in_range = abs(latitude) <= 90 and abs(longitude) <= 180
    has_gps_fix = latitude != 0 or longitude != 0  # A phone without a GPS fix writes zeros.
    return {"latitude": latitude, "longitude": longitude} if is_in_range and has_gps_fix else {}


def _to_decimal_degrees(angle: Any, hemisphere: object) -> float:
    try:
        degrees, minutes, seconds = map(float, angle)
    except (TypeError, ValueError):
        return math.nan
    sign = -1 if hemisphere in ("S", "W") else 1
    return sign * (degrees + minutes / 60 + seconds / 3600)
