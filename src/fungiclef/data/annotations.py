"""The annotation table: a DataFrame with one row per image and the same columns for every source format.

Columns:
    image_id, observation: String ids. An observation is a set of images of one specimen.
    name: The class name, or an empty string.
    genus, family: The taxa of the class, or empty strings.
    country, substrate, metasubstrate, habitat: Categorical metadata, or empty strings.
    year, month, day, latitude, longitude: Numeric metadata, or NaN.
    path: The image file.
    label, poisonous, split: Present only if the source has them.
    metadata_NAME: One for each of `data.metadata_columns`. Numbers or categories as text, or empty strings.
    content_hash: Added by `add_content_hashes`.

`compute_rows_digest` depends on the column order, and its value is stored in run directories.
"""

from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

from fungiclef.class_index import match_names, strip_authors
from fungiclef.config.schema import METADATA_COLUMNS_KEY
from fungiclef.data.annotation_formats import (
    is_json_file,
    is_one_hot_table,
    is_roboflow_table,
    read_coco,
    read_coco_header,
    read_one_hot_table,
)
from fungiclef.data.cell_parsers import (
    parse_category,
    parse_class_id,
    parse_class_name,
    parse_float,
    parse_identifier,
    parse_number_or_category,
    parse_poison_flags,
)
from fungiclef.data.csv_reader import (
    FieldAliases,
    TableReader,
    TableSource,
    find_column_indices,
    get_source_name,
    is_missing,
    list_aliases,
    normalize_header,
    read_header,
)
from fungiclef.data.dates import parse_date_column, parse_month_name
from fungiclef.data.filesystem import is_unlabeled_name, normalize_image_id
from fungiclef.errors import UserError, find_closest_match, format_items
from fungiclef.io import compute_content_hashes, compute_digest

IMAGE_FIELD = "photo"
"""The field that the `image_id` and `path` columns are read from."""

FIELD_ALIASES = {
    IMAGE_FIELD: (
        *("image_path", "filename", "path", "filepath", "file", "image", "photo", "image_id"),
        *("image_name", "image_file", "photo_path", "img_path", "img", "fname", "SourceFile", "id"),
    ),
    "observation": ("observation_id", "gbifID", "observation"),
    "label": ("class_id", "category_id", "label", "labels", "label_id", "target"),
    "name": ("scientificName", "class_name", "label_name", "species", "taxon", "category", "class"),
    "genus": ("genus", "genus_name", "taxon_genus_name"),
    "family": ("family", "family_name", "taxon_family_name"),
    "poisonous": ("poisonous",),
    "date": ("eventDate", "date", "observed_on", "DateTimeOriginal", "datetime", "date_taken"),
    "year": ("year",),
    "month": ("month",),
    "day": ("day",),
    "latitude": ("latitude", "decimalLatitude", "lat"),
    "longitude": ("longitude", "decimalLongitude", "lon", "lng", "long"),
    "country": ("countryCode", "country"),
    "substrate": ("substrate",),
    "metasubstrate": ("metaSubstrate",),
    "habitat": ("habitat",),
    "split": ("split", "subset", "set", "dataset", "partition"),
}
"""The recognized column names of each field. The keys are public, as in `--set FIELD=COLUMN`."""

TAXONOMY_FIELDS = ("genus", "family")
CATEGORICAL_FIELDS = ("country", "substrate", "metasubstrate", "habitat")
CUSTOM_COLUMN_PREFIX = "metadata_"
"""Precedes the normalized name of a custom metadata column, which is one of `data.metadata_columns`."""

_LABEL_FIELDS = ("label", "name", *TAXONOMY_FIELDS, "poisonous")
# Darwin Core and Danish Fungi columns that are derived from the species.
_TAXON_COLUMNS = (
    *("kingdom", "phylum", "order", "specificEpithet", "infraspecificEpithet", "taxonID", "taxonKey", "speciesKey"),
    *("taxonRank", "iucnRedListCategory", "vernacularName", "common_name"),
)
_NUMERIC_RANGES = {
    "year": (0, 9999),
    "month": (1, 12),
    "day": (1, 31),
    "latitude": (-90, 90),
    "longitude": (-180, 180),
}
# Only Danish Fungi's tables have ImageUniqueID. Their class is scientificName, regardless of their species column.
_SYNONYM_ALIASES = {"species": ("species",), "danish_fungi_id": ("ImageUniqueID",)}


def read_annotations(
    source: TableSource,
    overrides: Mapping[str, str] | None = None,
    is_test_split: bool = False,
    metadata_columns: Sequence[str] = (),
) -> pd.DataFrame:
    """Read a CSV, TSV, one-hot or COCO file, or a DataFrame, into an annotation table.

    Args:
        source: The file or DataFrame. A DataFrame is parsed like the same table in a CSV file.
        overrides: The column name of a field, by field. Other keys are ignored.
        is_test_split: See `read_coco`.
        metadata_columns: Normalized names of custom metadata columns. One that `source` lacks is read as empty.

    Returns:
        The table, with `path` as listed in `source`. `label` is present only if `source` has class ids: text labels
        are in `name`. An additional `species` column is present only if `name` may contain synonyms of it.

    Raises:
        UserError: If a column is missing or a value is invalid.
    """
    source_name = get_source_name(source)
    column_overrides = select_column_overrides(overrides or {})
    if column_overrides:
        check_columns_exist(column_overrides, read_annotation_header(source, column_overrides), source_name)

    one_hot_image_column = _find_one_hot_image_column(source, column_overrides)
    if isinstance(source, Path) and (one_hot_image_column or is_json_file(source)):
        if one_hot_image_column:
            source = read_one_hot_table(source, one_hot_image_column)
        else:
            source = read_coco(source, is_test_split)
        if source.empty:
            raise UserError(f"{source_name} lists no images.")

    aliases = {**_build_aliases(column_overrides), **_SYNONYM_ALIASES}
    aliases |= {CUSTOM_COLUMN_PREFIX + name: (name,) for name in metadata_columns}
    reader = TableReader(source, aliases, required_fields=[IMAGE_FIELD])
    reader.name = source_name
    table = _parse_image_rows(reader)
    for name in metadata_columns:
        table[CUSTOM_COLUMN_PREFIX + name] = reader.parse_column(CUSTOM_COLUMN_PREFIX + name, parse_number_or_category)

    has_name_override = "name" in column_overrides
    name_field: str | None
    if one_hot_image_column:  # its headers are class names, even if they are numbers
        id_field, name_field = None, "name"
    else:
        prefer_names = has_name_override and "label" not in column_overrides
        id_field, name_field = find_label_fields(reader, prefer_names)
    if id_field:
        table["label"] = reader.parse_column(id_field, parse_class_id, np.int64)
    if name_field:
        table["name"] = reader.parse_column(name_field, parse_class_name if id_field else _parse_text_label)
    if not id_field and name_field == "name" and not has_name_override and _may_contain_synonyms(reader):
        table["species"] = reader.parse_column("species", parse_class_name)
    return _drop_duplicate_images(table, source_name)


def create_annotation_table(image_ids: np.ndarray | list[str]) -> pd.DataFrame:
    """Return an annotation table without paths, labels or metadata, in which each image is a separate observation."""
    table = pd.DataFrame({"image_id": image_ids, "observation": image_ids})
    text_defaults = dict.fromkeys(("name", *TAXONOMY_FIELDS, *CATEGORICAL_FIELDS), "")
    numeric_defaults = dict.fromkeys(_NUMERIC_RANGES, np.nan)
    return table.assign(**text_defaults, **numeric_defaults)


def to_string_array(column: pd.Series) -> np.ndarray:
    """Convert `column` to a fixed-length Unicode array, which an .npz file can store without pickling."""
    return np.array(column.tolist(), dtype=str)


def add_content_hashes(table: pd.DataFrame, unreadable_paths: set[str] | None = None) -> pd.DataFrame:
    """Return `table` with a `content_hash` column, and without the rows whose path is in `unreadable_paths`."""
    is_readable = ~table["path"].isin(unreadable_paths or ())
    table = table[is_readable].reset_index(drop=True)
    return table.assign(content_hash=compute_content_hashes(table["path"].tolist()))


def compute_rows_digest(*tables: pd.DataFrame) -> str:
    """Hash the rows of `tables`, including their content hashes.

    `path`, `poisonous` and the taxonomy are excluded, so that moving the data or editing those keeps the digest.
    """
    row_hashes = []
    for table in tables:
        hashed_columns = table.drop(columns=["path", "poisonous", *TAXONOMY_FIELDS], errors="ignore")
        row_hashes.append(pd.util.hash_pandas_object(hashed_columns, index=False).tolist())
    return compute_digest(row_hashes)


# Columns


def select_column_overrides(overrides: Mapping[str, str]) -> dict[str, str]:
    """Return the entries of `overrides` that map a field to a column name."""
    return {field: column for field, column in overrides.items() if field in FIELD_ALIASES}


def parse_metadata_columns(overrides: Mapping[str, str]) -> list[str]:
    """Return the normalized names of the custom metadata columns in `overrides`."""
    names = map(normalize_header, overrides.get(METADATA_COLUMNS_KEY, "").split(","))
    return list(dict.fromkeys(filter(None, names)))


def check_metadata_columns(
    names: Sequence[str], header: list[str], column_overrides: Mapping[str, str], source_name: str
) -> None:
    """Raise UserError if a custom metadata column is not in `header`, reveals the label, or is already read."""
    fields_by_column = {
        normalize_header(column): field
        for field, column in find_field_columns(header, column_overrides).items()
        if field != "year"  # the date's features and priors do not use it
    }
    for name in names:
        check_columns_exist({"data.metadata_columns": name}, header, source_name)
        prefix = f"data.metadata_columns={name} is invalid"
        if fields_by_column.get(name) in _LABEL_FIELDS or is_label_column(name):
            raise UserError(f"{prefix}: the column reveals the label, and new images do not have it. Remove it.")
        if name in fields_by_column:
            raise UserError(f"{prefix}: the column is already read as the field {fields_by_column[name]}. Remove it.")
        if name != "year" and name in (*FIELD_ALIASES, "location"):
            raise UserError(f"{prefix}: {name} is the name of a built-in field. Rename the column.")


def is_label_column(column: str) -> bool:
    """Return True if `column` has the name of a label, or of a value that is derived from the species."""
    return has_column([*_TAXON_COLUMNS, *(name for field in _LABEL_FIELDS for name in FIELD_ALIASES[field])], column)


def read_annotation_header(source: TableSource, column_overrides: Mapping[str, str] | None = None) -> list[str]:
    """Return the column names of `source`. For a COCO file or a one-hot table, those after conversion."""
    if isinstance(source, pd.DataFrame):
        return list(map(str, source.columns))
    if is_json_file(source):
        return read_coco_header(source)
    if image_column := _find_one_hot_image_column(source, column_overrides or {}):
        return [image_column, "class_name"]
    return _read_csv_header(source, column_overrides or {})


def find_field_columns(header: list[str], column_overrides: Mapping[str, str] | None = None) -> dict[str, str]:
    """Return the column of `header` that each field would be read from. Fields without a column are omitted."""
    column_indices = find_column_indices(header, _build_aliases(column_overrides or {}))
    return {field: header[index] for field, index in column_indices.items()}


def has_column(header: list[str], name: str) -> bool:
    """Return True if `header` contains `name`, ignoring case, whitespace and punctuation."""
    return normalize_header(name) in map(normalize_header, header)


def check_columns_exist(column_overrides: Mapping[str, str], header: list[str], source_name: str) -> None:
    """Raise UserError if `header` lacks a column that `column_overrides` names."""
    for field, column in column_overrides.items():
        if has_column(header, column):
            continue
        message = f"{field}={column} is invalid: {source_name} has no column {column}."
        if header:
            message += f" Did you mean {find_closest_match(column, header)}? Columns: {format_items(header, 12)}."
        raise UserError(message)


def find_label_fields(reader: TableReader, prefer_names: bool = False) -> tuple[str | None, str | None]:
    """Return the field with the class ids and the field with the class names. Each is "label", "name" or None.

    The values decide, because a `label` column may contain either. If it contains text, `prefer_names` selects the
    `name` field over it.
    """
    fields = [field for field in ("label", "name") if not all(map(is_missing, pd.unique(reader.get_text(field))))]
    if not fields:
        return None, None
    if not reader.is_numeric(fields[0]):
        return None, (fields[-1] if prefer_names else fields[0])
    return fields[0], (fields[1] if len(fields) > 1 else None)


def _build_aliases(column_overrides: Mapping[str, str]) -> FieldAliases:
    """Put each overridden column first among its field's aliases, and remove it from those of the other fields."""
    reserved = {normalize_header(column) for field, column in column_overrides.items() if field != "observation"}
    aliases = {
        field: [name for name in names if normalize_header(name) not in reserved]
        for field, names in FIELD_ALIASES.items()
    }
    return aliases | {field: [column, *aliases[field]] for field, column in column_overrides.items()}


def _read_csv_header(path: Path, column_overrides: Mapping[str, str]) -> list[str]:
    return read_header(path, list_aliases(_build_aliases(column_overrides))).names


def _find_one_hot_image_column(source: TableSource, column_overrides: Mapping[str, str]) -> str | None:
    """Return the image column if `source` is a one-hot table, and None otherwise."""
    if isinstance(source, pd.DataFrame) or is_json_file(source):
        return None
    header = _read_csv_header(source, column_overrides)
    field_columns = find_field_columns(header, column_overrides)
    image_column = field_columns.pop(IMAGE_FIELD, None)
    has_other_override = any(
        has_column(header, column) for field, column in column_overrides.items() if field != IMAGE_FIELD
    )
    if image_column is None or has_other_override or len(header) < 2:
        return None
    if is_roboflow_table(source):  # a class may have the name of a known column, as poisonous does
        has_label_column = "label" in field_columns or "name" in field_columns
        is_one_hot = not has_label_column or is_one_hot_table(source, image_column)
    else:
        has_known_column = bool(field_columns.keys() - set(TAXONOMY_FIELDS))  # "family" may be a class
        is_one_hot = not has_known_column and len(header) > 2 and is_one_hot_table(source, image_column)
    return image_column if is_one_hot else None


# Values


def _parse_image_rows(reader: TableReader) -> pd.DataFrame:
    """Parse every field except the labels."""
    paths = reader.parse_column(IMAGE_FIELD, parse_identifier)
    table = create_annotation_table(list(map(normalize_image_id, paths)))
    table["path"] = pd.Series(paths, dtype=object)  # pandas' string dtype rejects file names that are not UTF-8
    if "observation" in reader:
        table["observation"] = reader.parse_column("observation", parse_identifier)
    for field in TAXONOMY_FIELDS:
        table[field] = reader.parse_column(field, _parse_taxon)
    for field in CATEGORICAL_FIELDS:
        table[field] = reader.parse_column(field, _parse_country if field == "country" else parse_category)
    for field in _NUMERIC_RANGES:
        table[field] = reader.parse_column(field, partial(_parse_numeric_field, field), float)

    needs_date = table["month"].isna().to_numpy() & (reader.get_text("date") != "")
    if needs_date.any():
        table.loc[needs_date, ["year", "month", "day"]] = parse_date_column(reader, needs_date)
    if "poisonous" in reader:
        table["poisonous"] = parse_poison_flags(reader, allow_missing=True)
    if "split" in reader:
        table["split"] = reader.parse_column("split", parse_category)
    return table


def _parse_text_label(text: str) -> str:
    return "" if is_unlabeled_name(text) else parse_class_name(text)


def _parse_taxon(text: str) -> str:
    return "" if is_missing(text) else parse_class_name(text)


def _parse_country(text: str) -> str:
    return parse_category(text.removesuffix("."))


def _parse_numeric_field(field: str, text: str) -> float:
    if field == "month" and text[:1].isalpha() and not is_missing(text):
        return parse_month_name(text)
    return parse_float(text, *_NUMERIC_RANGES[field])


def _drop_duplicate_images(table: pd.DataFrame, source_name: str) -> pd.DataFrame:
    """Keep the first row of each image, and raise if its rows disagree on the label or the observation."""
    if not table["image_id"].is_unique:
        key_columns = [column for column in ("image_id", "observation", "label", "name") if column in table]
        table = table.drop_duplicates(key_columns)
        conflicting_ids = table["image_id"][table["image_id"].duplicated()].unique()
        if len(conflicting_ids):
            raise UserError(
                f"{source_name} lists {format_items(conflicting_ids)} under two labels or observations. "
                "Keep one row per image."
            )
    return table.reset_index(drop=True)


# Synonyms. A GBIF export has both the recorded name (scientificName, read as `name`) and the accepted `species`.


def has_synonyms(table: pd.DataFrame) -> bool:
    """Return True if a `name` differs from its `species` by more than its authors, or a species has several names."""
    pairs = _list_name_pairs(table)
    species_count = len({accepted for _, accepted in pairs})
    return species_count < len(pairs) or any(recorded != accepted for recorded, accepted in pairs)


def has_accepted_names(tables: Iterable[pd.DataFrame]) -> bool:
    """Return False if `species` contains common names or bare epithets, which match no genus or epithet of `name`."""
    for table in tables:
        for recorded, accepted in _list_name_pairs(table):
            if len(accepted) > 1 and (recorded[:1] == accepted[:1] or recorded[1:2] == accepted[1:2]):
                return True
    return False


def resolve_synonyms(table: pd.DataFrame, reserved_names: Sequence[str]) -> pd.Series:
    """Return each row's `species`, or its `name` if `species` is blank or `name` matches one of `reserved_names`."""
    reserved_matches = match_names(table["name"].unique(), dict(enumerate(reserved_names)))
    keeps_name = (table["species"] == "") | table["name"].isin(list(reserved_matches))
    return table["name"].where(keeps_name, table["species"])


def _may_contain_synonyms(reader: TableReader) -> bool:
    is_recorded_name = normalize_header(reader.headers["name"]) == "scientificname"
    return is_recorded_name and "species" in reader and "danish_fungi_id" not in reader


def _list_name_pairs(table: pd.DataFrame) -> list[tuple[tuple[str, ...], tuple[str, ...]]]:
    """Return the normalized words of each distinct (`name`, `species`) pair."""
    if "species" not in table:
        return []
    pairs = table.loc[table["species"] != "", ["name", "species"]].drop_duplicates()
    return [
        (tuple(strip_authors(name).split()), tuple(strip_authors(species).split()))
        for name, species in pairs.itertuples(index=False)
    ]
