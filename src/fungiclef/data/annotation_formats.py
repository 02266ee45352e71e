"""Conversion of COCO JSON files and one-hot tables to tables with one row and one class per image.

iNaturalist's competitions, CVAT and Roboflow write COCO JSON. Roboflow's `_classes.csv` is a one-hot table.
"""

import json
import mmap
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from fungiclef.class_index import UNKNOWN
from fungiclef.data.csv_reader import read_cells
from fungiclef.data.filesystem import parse_split_name, tokenize_name
from fungiclef.errors import UserError, format_items

_COCO_IMAGE_KEYS = ("file_name", "date", "latitude", "longitude")
_ONE_HOT_FILE_WORDS = {"classes", "labels", "truth", "groundtruth"}
_ONE_HOT_SAMPLE_ROWS = 100
_FLAG_WORDS = {"true": 1.0, "false": 0.0, "": 0.0}


# COCO JSON


def is_json_file(path: Path) -> bool:
    return path.suffix.lower() == ".json"


def is_coco_file(path: Path) -> bool:
    """Return True for a JSON file with COCO's keys. It is not parsed, because it may list millions of images."""
    return is_json_file(path) and _contains_key(path, "images") and _contains_key(path, "file_name")


def read_coco_header(path: Path) -> list[str]:
    """Return the column names that `read_coco` produces."""
    if _contains_key(path, "category_id"):
        return [*_COCO_IMAGE_KEYS, "category_id", "class_name"]
    return list(_COCO_IMAGE_KEYS)


def read_coco(path: Path, is_test_split: bool = False) -> pd.DataFrame:
    """Return one row per image. Boxes and masks are ignored.

    Args:
        path: The annotation file.
        is_test_split: Keep images without an annotation, labeled -1, and use each image's `id` as its observation id,
            as a submission does. Other splits cannot use the ids, which may restart from 0 in each file.
    """
    try:
        return _build_coco_table(json.loads(path.read_bytes()), path, is_test_split)
    except (json.JSONDecodeError, UnicodeDecodeError) as error:
        raise UserError(f"{path} is not valid JSON: {error}.") from None
    except KeyError as error:
        raise UserError(f"{path} is not in COCO format: an object lacks the key {error}.") from None
    except (TypeError, AttributeError):
        raise UserError(
            f"{path} is not in COCO format: images, annotations and categories must be lists of objects."
        ) from None


def _build_coco_table(document: dict[str, Any], path: Path, is_test_split: bool) -> pd.DataFrame:
    images = _index_by_id(document["images"], f"{path}: images")
    table = pd.DataFrame({key: [image.get(key) for image in images.values()] for key in _COCO_IMAGE_KEYS})
    if is_test_split:
        table["observation_id"] = list(images)
    if not document.get("annotations"):
        return table

    categories = _index_by_id(document["categories"], f"{path}: categories")
    category_by_image: dict[str, str] = {}
    for annotation in document["annotations"]:
        image_id = str(annotation["image_id"])
        category_id = str(annotation["category_id"])
        if image_id not in images:
            raise UserError(f"{path} has an annotation with image_id {image_id}, which is not in images.")
        if category_id not in categories:
            raise UserError(f"{path} has an annotation with category_id {category_id}, which is not in categories.")
        previous_id = category_by_image.setdefault(image_id, category_id)
        if previous_id != category_id:
            names = [categories[previous_id]["name"], categories[category_id]["name"]]
            raise UserError(
                f"{path} assigns several classes to {images[image_id]['file_name']} ({format_items(names)}). "
                "Classification needs one class per image: crop the objects, or keep one class."
            )

    category_ids = [category_by_image.get(image_id) for image_id in images]
    table["category_id"] = [category_id or str(UNKNOWN) for category_id in category_ids]
    table["class_name"] = [categories[category_id]["name"] if category_id else "" for category_id in category_ids]
    return table if is_test_split else table[pd.notna(category_ids)]


def _index_by_id(objects: list[dict[str, Any]], description: str) -> dict[str, dict[str, Any]]:
    objects_by_id: dict[str, dict[str, Any]] = {}
    for entry in objects:
        if objects_by_id.setdefault(str(entry["id"]), entry) != entry:
            raise UserError(f"{description} has two different entries with id {entry['id']}.")
    return objects_by_id


def _contains_key(path: Path, key: str) -> bool:
    try:
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
            # Windows PowerShell writes UTF-16, which json.loads reads too.
            return any(content.find(f'"{key}"'.encode(encoding)) >= 0 for encoding in ("utf-8", "utf-16-le"))
    except (OSError, ValueError):  # unreadable or empty
        return False


# One-hot tables


def is_roboflow_table(path: Path) -> bool:
    return path.stem.lower().startswith("_classes")


def is_one_hot_table(path: Path, image_column: str) -> bool:
    """Return True if the first rows contain only 0 and 1 besides `image_column`, and the majority exactly one 1.

    Only a file whose name refers to a split or to labels is read, because others may be large prediction tables.
    """
    if not parse_split_name(path.stem) and tokenize_name(path.stem).isdisjoint(_ONE_HOT_FILE_WORDS):
        return False
    _, flags = _read_flags(path, image_column, _ONE_HOT_SAMPLE_ROWS)
    values = _parse_flags(flags)
    row_count, class_count = values.shape
    is_binary = np.isin(values, (0, 1)).all()
    single_label_count = np.count_nonzero(values.sum(axis=1) == 1)
    return bool(is_binary and class_count > 1 and single_label_count > row_count / 2)


def read_one_hot_table(path: Path, image_column: str) -> pd.DataFrame:
    """Return the columns `image_column` and `class_name`. A row of zeros has an empty class name."""
    images, flags = _read_flags(path, image_column)
    values = _parse_flags(flags)

    is_invalid = ~np.isin(values, (0, 1))
    if is_invalid.any():
        row, column = np.argwhere(is_invalid)[0]
        raise UserError(
            f"{path}, line {flags.index[row]}: {flags.columns[column]} is '{flags.iat[row, column]}'. Expected 0 or 1."
        )

    is_set = values == 1
    is_multi_label = is_set.sum(axis=1) > 1
    if is_multi_label.any():
        row = is_multi_label.argmax()
        raise UserError(
            f"{path} assigns several classes to {is_multi_label.sum():,} images, such as {images.iloc[row]} in line "
            f"{flags.index[row]} ({format_items(flags.columns[is_set[row]])}). "
            "Classification needs one class per image."
        )
    names = np.where(is_set.any(axis=1), flags.columns[is_set.argmax(axis=1)], "")
    return pd.DataFrame({image_column: images, "class_name": names})


def _read_flags(path: Path, image_column: str, max_rows: int | None = None) -> tuple[pd.Series, pd.DataFrame]:
    """Return the image column and the class columns as text, indexed by line number."""
    header, cells = read_cells(path, [image_column])
    cells = cells.iloc[:max_rows].fillna("")
    image_index = header.names.index(image_column)
    is_data_row = (cells != "").any(axis=1) & (cells[image_index] != image_column)
    cells = cells[is_data_row]
    class_names = {index: name for index, name in enumerate(header.names) if name and index != image_index}
    flags = cells[list(class_names)].rename(columns=class_names)
    return cells[image_index], flags


def _parse_flags(flags: pd.DataFrame) -> np.ndarray:
    """Return the cells as floats, shape `(num_rows, num_classes)`, with NaN for text that is not a number."""
    codes, distinct_values = pd.factorize(flags.to_numpy().ravel())
    texts = [text.strip().lower().replace(",", ".") for text in distinct_values]
    values = pd.Series([_FLAG_WORDS.get(text, text) for text in texts], dtype=object)
    numbers = np.asarray(pd.to_numeric(values, errors="coerce"), float)
    return numbers[codes].reshape(flags.shape)
