"""Manual review in the overlap report: the user's error-class tags, and the JSON that the page's scripts read."""

import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pandas as pd

from fungiclef.class_index import UNKNOWN
from fungiclef.data.cell_parsers import parse_category, parse_identifier
from fungiclef.data.csv_reader import TableReader, read_cells
from fungiclef.errors import UserError
from fungiclef.io import compute_digest
from fungiclef.reports.class_analysis import ClassInfo
from fungiclef.reports.model_comparison import ModelComparison
from fungiclef.reports.overlap import OverlapAnalysis

# The taxonomy of Anderson et al. The keys are stored in users' browsers and tags.csv files.
ERROR_CLASSES = {
    "similar class confusion": "The image is good, but another species is visually almost identical.",
    "non-target subject": "Another object is more salient, such as a hand, a plant or another fungus.",
    "inadequate representation": "The training images do not cover this age, form or viewpoint of the species.",
    "poor quality": "The image is blurred, dark or too distant, or the diagnostic features are occluded.",
    "other": "None of the above applies. This includes label errors.",
}

_TAG_FIELD_ALIASES = {"id": ["id"], "error_class": ["error_class"], "per": ["per"]}
_EXPORT_ID_COLUMN = "export_id"
_SUGGESTION_COLUMN = "least_confidence"  # only label_errors.csv has it
_KNOWN_HEADERS = ("id", "error_class", "image_path", "class_id", _EXPORT_ID_COLUMN, _SUGGESTION_COLUMN)


def read_tags(path: Path, analysis: OverlapAnalysis) -> dict[str, str]:
    """Read a tags.csv as error classes by item id, including the items that are not hard or not in `analysis`."""
    reader = TableReader(path, _TAG_FIELD_ALIASES, required_fields=["id", "error_class"])
    # Numeric image ids can coincide with observation ids, so the ids alone do not reveal a mismatch.
    mismatched_units = set(reader.get_text("per")) - {"", analysis.per}
    if mismatched_units:
        raise UserError(f"{path} has per={min(mismatched_units)}, but the report has --per {analysis.per}.")

    item_ids = reader.parse_column("id", parse_identifier)
    error_classes = reader.parse_column("error_class", _parse_error_class)
    if not analysis.comparison.image_table[analysis.id_column].isin(item_ids).any():
        raise UserError(f"No id in {path} is a scored {analysis.unit}. Check that it matches --per {analysis.per}.")

    tags: dict[str, str] = {}
    for item_id, error_class in zip(item_ids, error_classes, strict=True):
        if not error_class:
            continue
        if tags.get(item_id, error_class) != error_class:
            raise UserError(f"{path} tags {item_id} as both '{tags[item_id]}' and '{error_class}'. Keep one row.")
        tags[item_id] = error_class
    return tags


def _parse_error_class(text: str) -> str:
    error_class = parse_category(text)
    if error_class and error_class not in ERROR_CLASSES:
        raise ValueError(f"is not one of: {', '.join(ERROR_CLASSES)}")
    return error_class


def build_error_class_table(tags: Mapping[str, str], analysis: OverlapAnalysis) -> pd.DataFrame:
    """Return the count and fraction of each error class among the tagged hard items."""
    hard_item_tags = pd.Series(tags).reindex(analysis.item_ids[analysis.is_hard])
    counts = hard_item_tags.value_counts().reindex(list(ERROR_CLASSES), fill_value=0)
    fractions = counts / max(counts.sum(), 1)
    return pd.DataFrame({"error_class": counts.index, "tagged": counts.array, "share": fractions.array})


def build_review_data(
    analysis: OverlapAnalysis,
    class_info: ClassInfo,
    label_error_table: pd.DataFrame,
    tags: Mapping[str, str],
    tags_path: Path | None,
    corrections_path: Path | None,
) -> dict[str, Any]:
    """Return the JSON for review.js. It identifies classes by display name, which is stable when class ids change."""
    comparison = analysis.comparison
    classes = comparison.classes
    display_names = dict(zip(classes.ids, class_info.names, strict=True)) | {UNKNOWN: "unknown"}
    exported_names = dict(zip(classes.ids, classes.names, strict=True)) | {UNKNOWN: "unknown"}
    review_data: dict[str, Any] = {
        "scopes": _compute_storage_scopes(comparison, class_info),
        "per": analysis.per,
        "hardItemIds": analysis.item_ids[analysis.is_hard].tolist(),
        "classes": [(display_names[class_id], (class_id, name)) for class_id, name in exported_names.items()],
    }
    if tags_path:
        review_data["tagsFile"] = _describe_input_file(tags_path, tags, suggestions={}, is_persistent=True)
    if corrections_path:
        corrections = comparison.corrections.map(display_names).to_dict()
        suggested_names = label_error_table.set_index(analysis.id_header)["answered_name"]
        item_id_by_image = comparison.image_table.set_index("image_id", drop=False)[analysis.id_column]
        suggestions = item_id_by_image.map(suggested_names).dropna().to_dict()
        # Tentative corrections, such as an unreviewed label_errors.csv, must not propagate to other reports.
        review_data["correctionsFile"] = _describe_input_file(
            corrections_path, corrections, suggestions, is_persistent=False
        )
    return review_data


def _compute_storage_scopes(comparison: ModelComparison, class_info: ClassInfo) -> list[str]:
    """Return the scopes of the localStorage keys. Users' browsers hold data under them, so they must not change.

    The class names still match after the dataset has moved, and the location after it has gained a class.
    """
    locations = [comparison.dataset and comparison.dataset.location, comparison.provenances[0].get("data")]
    fingerprints = [sorted(class_info.names), *filter(None, locations)]
    return list(dict.fromkeys(compute_digest(fingerprint, comparison.is_test_split) for fingerprint in fingerprints))


def _describe_input_file(
    path: Path, rows: Mapping[str, str], suggestions: Mapping[str, str], is_persistent: bool
) -> dict[str, Any]:
    """Return the argument of `AnnotationStore.#mergeFile` in annotation_store.js.

    Args:
        path: The file that was passed as --tags or --corrected.
        rows: The file's values by id.
        suggestions: The report's suggested values by id. In a label_errors.csv, only rows that differ are user edits.
        is_persistent: Whether the browser stores the rows for other reports. It always does for an exported file.
    """
    header, cells = read_cells(path, _KNOWN_HEADERS)
    export_ids = []
    if _EXPORT_ID_COLUMN in header.names:
        export_id_cells = cells[header.names.index(_EXPORT_ID_COLUMN)]
        export_ids = sorted(set(export_id_cells.dropna()) - {""})
    initial_base = []
    if _SUGGESTION_COLUMN in header.names:
        initial_base = [(row_id, value) for row_id, value in suggestions.items() if row_id in rows]
    return {
        "rows": list(rows.items()),
        "sourceIds": export_ids or [compute_digest(path.resolve())],
        "reportTime": time.time(),
        "initialBase": initial_base,
        "isPersistent": is_persistent or bool(export_ids),
    }
