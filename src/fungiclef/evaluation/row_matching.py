"""Match the rows of external predictions to the rows of an annotation table."""

from collections.abc import Mapping
from itertools import chain

import numpy as np
import pandas as pd

from fungiclef.data.annotations import IMAGE_FIELD
from fungiclef.data.csv_reader import normalize_header
from fungiclef.data.filesystem import normalize_image_id
from fungiclef.errors import UserError, format_items
from fungiclef.evaluation.external import ExternalPredictions, KeyKind, RowKeys

_KIND_DESCRIPTIONS = {"image": "image ids", "observation": "observation ids", "position": "row numbers"}
_MAX_PATH_DEPTH = 3


def match_rows(
    predictions: ExternalPredictions,
    table: pd.DataFrame,
    subsets: Mapping[str, pd.DataFrame],
    table_headers: Mapping[str, str],
    max_offset: int = 1,
) -> tuple[pd.DataFrame, np.ndarray]:
    """Return the rows of `table` that are predicted, and for each its row index in `predictions`.

    Args:
        predictions: The imported matrix.
        table: The rows that may be predicted, with a RangeIndex.
        subsets: The subsets of `table` that a matrix without ids may cover, by description.
        table_headers: The header of each field in the data set's annotation file.
        max_offset: The highest number at which consecutive row numbers may start.

    Raises:
        UserError: If the row keys have duplicates, are not all in `table`, or can be interpreted in several ways.
    """
    keys = predictions.row_keys
    if keys is None:
        subset = _select_subset_by_size(predictions, subsets)
        return subset, np.arange(len(subset))
    duplicate_keys = keys.values[pd.Index(keys.values).duplicated()]
    if len(duplicate_keys):
        raise UserError(
            f"{predictions.name} has duplicate values of {keys.header}: {format_items(duplicate_keys)}. "
            "Give each row a unique image_id."
        )

    # For each interpretation of the keys: the prediction row of each table row, or -1.
    kinds = _get_key_kinds(keys, table_headers)
    matches: dict[KeyKind, np.ndarray] = {}
    if "image" in kinds:
        matches["image"] = _match_images(keys.values, table)
    if "observation" in kinds:
        matches["observation"] = pd.Index(keys.values).get_indexer(table["observation"])
    if "position" in kinds:
        matches["position"] = _match_positions(predictions, keys.values, table, subsets, max_offset)

    unmatched_keys = {kind: np.delete(keys.values, rows[rows >= 0]) for kind, rows in matches.items()}
    complete_kinds = [kind for kind in matches if not len(unmatched_keys[kind])]
    if not complete_kinds:
        unmatched = min(unmatched_keys.values(), key=len)
        raise UserError(
            f"{predictions.name} has {len(unmatched):,} values of {keys.header} that are not among the unique "
            f"{' or '.join(_KIND_DESCRIPTIONS[kind] for kind in matches)} of this table: {format_items(unmatched)}."
        )
    prediction_rows = matches[complete_kinds[0]]
    if any((matches[kind] != prediction_rows).any() for kind in complete_kinds):
        raise UserError(
            f"The values of {keys.header} in {predictions.name} could be "
            f"{' or '.join(_KIND_DESCRIPTIONS[kind] for kind in complete_kinds)}, which select different rows. "
            "Put the ids in a column named image_id or observation_id."
        )
    is_predicted = prediction_rows >= 0
    return table[is_predicted], prediction_rows[is_predicted]


def _get_key_kinds(keys: RowKeys, table_headers: Mapping[str, str]) -> tuple[KeyKind, ...]:
    """Return what the keys may be. A header that the annotation file also has can keep its meaning from there."""
    key_header = normalize_header(keys.header)
    fields = [field for field, header in table_headers.items() if normalize_header(header) == key_header]
    if "observation" in fields:
        return ("image", "observation") if keys.kinds == ("image",) else ("observation",)
    if IMAGE_FIELD in fields:
        return ("image",)
    return keys.kinds


def _select_subset_by_size(predictions: ExternalPredictions, subsets: Mapping[str, pd.DataFrame]) -> pd.DataFrame:
    """Return the only distinct subset that has as many rows as `predictions`."""
    row_count = len(predictions.values)
    candidates = {tuple(subset.index): subset for subset in subsets.values() if len(subset) == row_count}
    if len(candidates) != 1:
        sizes = ", ".join(f"{name} {len(subset):,}" for name, subset in subsets.items() if len(subset))
        raise UserError(
            f"{predictions.name} has no row ids, and its row count ({row_count:,}) does not identify one subset of the "
            f"data ({sizes}). Add a column image_id, as in the table of `fungiclef split`."
        )
    return next(iter(candidates.values()))


def _match_images(keys: np.ndarray, table: pd.DataFrame) -> np.ndarray:
    """Return for each row of `table` the index of its key, or -1. A key is an image id, a path or a path suffix."""
    paths = list(map(normalize_image_id, table["path"].tolist()))
    exact_pairs = [(pd.Index(keys), pd.Index(column)) for column in (table["image_id"], paths)]
    suffix_pairs = (
        (_get_path_suffixes(keys.tolist(), depth), _get_path_suffixes(paths, depth))
        for depth in range(1, _MAX_PATH_DEPTH + 1)
    )
    best_rows = np.full(len(table), -1)
    best_match_count = 0
    for prediction_keys, table_keys in chain(exact_pairs, suffix_pairs):
        if not prediction_keys.is_unique:
            continue
        # A file name that several images have identifies none of them.
        rows = np.where(table_keys.duplicated(keep=False), -1, prediction_keys.get_indexer(table_keys))
        match_count = (rows >= 0).sum()
        if match_count > best_match_count:
            best_rows = rows
            best_match_count = match_count
        if best_match_count == len(keys):
            break
    return best_rows


def _get_path_suffixes(paths: list[str], depth: int) -> pd.Index:
    """Return the last `depth` components of each path, without the extension."""
    suffixes = pd.Index(["/".join(path.split("/")[-depth:]) for path in paths])
    return suffixes.str.replace(r"\.[A-Za-z]\w{2,3}$", "", regex=True)


def _match_positions(
    predictions: ExternalPredictions,
    keys: np.ndarray,
    table: pd.DataFrame,
    subsets: Mapping[str, pd.DataFrame],
    max_offset: int,
) -> np.ndarray:
    """Return for each row of `table` the index of its key, or -1, if the keys are the row numbers of a subset."""
    prediction_rows = np.full(len(table), -1)
    if not all(key.isdecimal() and len(key) < 10 for key in keys):
        return prediction_rows
    positions = keys.astype(int)
    order = np.argsort(positions)
    is_subset_index = any(np.array_equal(subset.index, positions[order]) for subset in subsets.values())
    is_consecutive = np.ptp(positions) == len(positions) - 1 and positions.min() <= max_offset
    if is_subset_index:
        prediction_rows[positions[order]] = order
    elif is_consecutive and any(len(subset) == len(keys) for subset in subsets.values()):
        prediction_rows[_select_subset_by_size(predictions, subsets).index] = order
    return prediction_rows
