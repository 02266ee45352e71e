"""Label files that refer to the rows of another table: corrected labels and pseudo-labels."""

import logging
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

from fungiclef.class_index import UNKNOWN, Classes, find_candidate_ids
from fungiclef.data.annotations import FIELD_ALIASES, IMAGE_FIELD
from fungiclef.data.cell_parsers import parse_identifier, parse_integer
from fungiclef.data.csv_reader import TableReader, normalize_header
from fungiclef.data.filesystem import normalize_image_id
from fungiclef.errors import UserError, find_closest_match, format_items

logger = logging.getLogger(__name__)

_ALIASES = {
    "key": (*FIELD_ALIASES[IMAGE_FIELD], *FIELD_ALIASES["observation"]),
    "image_id": FIELD_ALIASES[IMAGE_FIELD],
    "observation": FIELD_ALIASES["observation"],
    "class": (*FIELD_ALIASES["label"], "species", *FIELD_ALIASES["name"]),
    "species": ("species", "scientificName", "class_name"),
}


def apply_corrections(table: pd.DataFrame, path: Path, classes: Classes) -> tuple[pd.DataFrame, str]:
    """Return a copy of `table` with the labels from the file at `path`, and a one-line summary of the changes."""
    labels, row_count = read_corrections(table, path, classes)
    class_names = dict(zip(classes.ids, classes.names, strict=True))
    corrected = table.copy()
    corrected.loc[labels.index, "label"] = labels
    corrected.loc[labels.index, "name"] = labels.map(class_names).fillna("")
    changed_count = (corrected["label"] != table["label"]).sum()
    return corrected, f"Rows applied from {path}: {row_count:,}. Images whose label changed: {changed_count:,}."


def read_corrections(
    table: pd.DataFrame,
    path: Path,
    classes: Classes,
    table_name: str = "the labeled data",
    allow_renumbering: bool = False,
) -> tuple[pd.Series, int]:
    """Read a label file, and match its rows to those of `table`.

    A row of the file refers to an image, or to all images of an observation. An image's row takes precedence over its
    observation's. The header decides which kind of id a column has, because both kinds may be the same numbers.

    Args:
        table: An annotation table.
        path: The label file.
        classes: The valid classes.
        table_name: The name of `table` in error messages.
        allow_renumbering: Use the file's species column if its class ids follow another numbering than `classes`.

    Returns:
        The label of each row of `table` that the file refers to, with the index of `table`, and the file's row count.

    Raises:
        UserError: If a row has an unknown, ambiguous or contradictory id or class.
    """
    reader = TableReader(path, _ALIASES, required_fields=["key", "class"])
    corrections = _parse_keys(reader, table, table_name)
    corrections["label"] = _parse_labels(reader, classes, allow_renumbering)
    has_image_id = corrections["image_id"] != ""
    image_labels = _map_labels(corrections[has_image_id], "image_id", table, path)
    observation_labels = _map_labels(corrections[~has_image_id], "observation", table, path)
    return image_labels.fillna(observation_labels).dropna().astype(int), len(reader)


def _map_labels(corrections: pd.DataFrame, key_column: str, table: pd.DataFrame, path: Path) -> pd.Series:
    """Return the label that `corrections` assigns to each row of `table` through `key_column`, or NaN."""
    labels = corrections.drop_duplicates([key_column, "label"]).set_index(key_column)["label"]
    if labels.index.has_duplicates:
        key = labels.index[labels.index.duplicated()][0]
        raise UserError(f"{path} assigns two different classes to {key}. Keep one of the rows.")
    return table[key_column].map(labels).astype(float)


def _parse_keys(reader: TableReader, table: pd.DataFrame, table_name: str) -> pd.DataFrame:
    """Return the `image_id` and `observation` of each row of the file. Either may be empty, but not both."""
    fields_by_column = {"image_id": "image_id", "observation": "observation"}
    has_only_generic_id = "observation" not in reader and normalize_header(reader.headers["image_id"]) == "id"
    if has_only_generic_id and _has_observation_ids(reader, table):
        fields_by_column = {"image_id": "observation", "observation": "image_id"}
    known_keys = {column: set(table[column].tolist()) for column in fields_by_column}
    keys = pd.DataFrame()
    for column, field in fields_by_column.items():
        parser = partial(_parse_key, column=column, known_keys=known_keys, table_name=table_name)
        keys[column] = reader.parse_column(field, parser)

    if (keys == "").all(axis=1).any():
        raise UserError(f"{reader.name} has a row without an image or observation id. Fill it in, or delete the row.")
    expected_observations = keys["image_id"].map(dict(zip(table["image_id"], table["observation"], strict=True)))
    is_mismatch = (keys != "").all(axis=1) & (keys["observation"] != expected_observations)
    if is_mismatch.any():
        row = is_mismatch.idxmax()
        raise UserError(
            f"{reader.name} assigns the image {keys['image_id'][row]} to observation {keys['observation'][row]}, but "
            f"{table_name} assigns it to {expected_observations[row]}. Clear one of the two cells."
        )
    return keys


def _has_observation_ids(reader: TableReader, table: pd.DataFrame) -> bool:
    """Return True if the values of an `id` column are observation ids, and raise if they match both kinds of id."""
    keys = set(reader.parse_column("image_id", _normalize_key)) - {""}
    image_count = len(keys & set(table["image_id"].tolist()))
    observation_count = len(keys & set(table["observation"].tolist()))
    is_referenced = table["image_id"].isin(keys) | table["observation"].isin(keys)
    if image_count and observation_count and (table["image_id"] != table["observation"])[is_referenced].any():
        raise UserError(
            f"The column {reader.headers['image_id']} of {reader.name} matches both image ids and observation ids. "
            "Rename it to image_id or observation_id."
        )
    return observation_count > image_count


def _normalize_key(text: str) -> str:
    return normalize_image_id(parse_identifier(text)) if text else ""


def _parse_key(text: str, column: str, known_keys: dict[str, set[str]], table_name: str) -> str:
    key = _normalize_key(text)
    if not key or key in known_keys[column]:
        return key
    if key in known_keys["observation"]:
        raise ValueError("is an observation id, not an image. Move it to a column observation_id")
    if key in known_keys["image_id"]:
        raise ValueError("is an image, not an observation id. Move it to a column image_id")
    kind = "image" if column == "image_id" else "observation"
    raise ValueError(f"is not an {kind} of {table_name} (closest: {find_closest_match(key, known_keys[column])})")


def _parse_labels(reader: TableReader, classes: Classes, allow_renumbering: bool) -> np.ndarray:
    """Return each row's class id. If a row has both a class id and a species, they must agree."""
    class_names = dict(zip(classes.ids, classes.names, strict=True))
    # A leading apostrophe is the escape against spreadsheet formulas.
    listed_names = {text.removeprefix("'") for field in ("class", "species") for text in reader.get_text(field)}
    ids_by_name = find_candidate_ids(listed_names, class_names)

    def parse_name(text: str) -> set[int]:
        name = text.removeprefix("'")
        if ids_by_name[name] or not name:
            return set(ids_by_name[name])
        if name.casefold() == "unknown":
            return {UNKNOWN}
        if not any(classes.names):
            raise ValueError("cannot be matched, because the classes have no names. Specify only the class id")
        raise ValueError(f"is not a class (closest: {find_closest_match(name, [*classes.names, 'unknown'])})")

    def parse_id_or_name(text: str) -> set[int]:
        try:
            label = parse_integer(text)
        except ValueError:
            return parse_name(text)
        if label != UNKNOWN and label not in class_names:
            closest_id = min(classes.ids, key=lambda class_id: abs(class_id - label))
            raise ValueError(f"is not a class id (closest: {closest_id}; -1 means unknown)")
        return {label}

    # Both are arrays of sets: the candidate class ids of each row according to one column.
    species_candidates = reader.parse_column("species", parse_name)
    if allow_renumbering and _is_renumbered(reader, species_candidates):
        logger.info("The class ids of %s differ from those of the data. Using its species column.", reader.name)
        class_candidates = species_candidates
    else:
        class_candidates = reader.parse_column("class", parse_id_or_name)

    labels = []
    for key, class_ids, species_ids in zip(reader.get_text("key"), class_candidates, species_candidates, strict=True):
        candidates = class_ids & species_ids if class_ids and species_ids else class_ids | species_ids
        if len(candidates) != 1:
            reason = _describe_ambiguous_label(class_ids, species_ids)
            raise UserError(f"{reader.name}, the row of {key or 'an observation'}: {reason}")
        labels.extend(candidates)
    return np.array(labels)


def _is_renumbered(reader: TableReader, species_candidates: np.ndarray) -> bool:
    """Return True if class ids and species map one to one, but not as in the data. A manual edit breaks the mapping."""
    if not reader.is_numeric("class") or not all(species_candidates):
        return False
    class_ids = reader.parse_column("class", parse_integer, np.int64)
    species = reader.get_text("species")
    pairs = set(zip(class_ids, species, strict=True))
    is_one_to_one = len(pairs) == len(set(class_ids)) == len(set(species))
    return is_one_to_one and any(
        class_id not in candidates for class_id, candidates in zip(class_ids, species_candidates, strict=True)
    )


def _describe_ambiguous_label(class_ids: set[int], species_ids: set[int]) -> str:
    if not class_ids and not species_ids:
        return "the class is missing. Fill it in, or delete the row."
    if class_ids and species_ids and not class_ids & species_ids:
        return (
            f"it has class {format_items(class_ids)}, but its species is class {format_items(species_ids)}. "
            "Clear one of the two cells."
        )
    return f"its species matches the classes {format_items(sorted(class_ids | species_ids))}. Specify the class id."
