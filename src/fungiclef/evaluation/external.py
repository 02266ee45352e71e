"""Read the predictions of another program: a matrix, with optional row keys and column names."""

import io
import logging
import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import mode
from typing import Any, Literal

import numpy as np
import pandas as pd

from fungiclef.class_index import Classes, match_names
from fungiclef.data.annotations import FIELD_ALIASES, IMAGE_FIELD
from fungiclef.data.cell_parsers import parse_identifier
from fungiclef.data.csv_reader import normalize_header, read_header, read_text
from fungiclef.data.filesystem import normalize_image_id
from fungiclef.errors import UserError, format_items
from fungiclef.io import read_npy, read_npz

logger = logging.getLogger(__name__)

type KeyKind = Literal["image", "observation", "position"]

# What the values under each normalized header may be. The most specific headers come first.
_KEY_KINDS: dict[str, tuple[KeyKind, ...]] = {
    **{normalize_header(header): ("image",) for header in FIELD_ALIASES[IMAGE_FIELD] if header != "id"},
    **{normalize_header(header): ("observation",) for header in FIELD_ALIASES["observation"]},
    **dict.fromkeys(("id", "name"), ("image", "observation")),
    **dict.fromkeys(("index", "indices", "idx"), ("image", "observation", "position")),
}
# Array names in an .npz file, by priority. They are compared without a final "s".
_MATRIX_ARRAYS = ("logits", "probabilities", "probs", "predictions", "preds", "scores")
_CLASS_ARRAYS = ("class_names", "classes", "species", "class_ids", "columns")
# Columns that are often saved beside the predictions, such as those that `fungiclef split` writes.
_IGNORED_HEADERS = (
    "label",
    "target",
    "class_id",
    "category_id",
    "species",
    "fold",
    "split",
    "held_out",
    "pred",
    "prediction",
)
_UNNAMED_HEADER = re.compile(r"Unnamed: \d+|level_0|")
_NUMBERED_HEADER = re.compile(r"(?P<prefix>(?:[^\W\d]+[ _-]?)?)(?P<number>\d+)(?:\.0)?")
_DECIMAL_NUMBER = re.compile(r"-?\d*[.,]\d+(e[-+]?\d+)?", re.IGNORECASE)
_MIN_PROBABILITY = 1e-12
_PROBABILITY_TOLERANCE = 0.01  # above 1, bfloat16 has steps of 0.008
_ROW_SUM_TOLERANCE = 0.005


@dataclass(frozen=True)
class RowKeys:
    """The column, array or index that identifies the rows of a matrix."""

    header: str
    values: np.ndarray
    kinds: tuple[KeyKind, ...]
    """What the header allows the values to be."""


@dataclass(frozen=True)
class ExternalPredictions:
    """A matrix of logits or probabilities, as another program saved it."""

    name: str
    """The name of the source in messages."""
    values: np.ndarray
    """(num_rows, num_columns)."""
    row_keys: RowKeys | None = None
    column_names: list[str] | None = None

    @classmethod
    def read(cls, source: Path | np.ndarray | pd.DataFrame) -> "ExternalPredictions":
        """Read an array, a DataFrame, or an .npy, .npz or CSV file."""
        if isinstance(source, np.ndarray):
            predictions = cls("The array", source)
        elif isinstance(source, pd.DataFrame):
            predictions = _read_dataframe(source, "The DataFrame")
        elif source.suffix.lower() == ".npy":
            with source.open("rb") as file:
                predictions = cls(str(source), read_npy(file, str(source)))
        elif source.suffix.lower() == ".npz":
            predictions = _read_npz_file(source)
        else:
            predictions = _read_csv_file(source)
        values = predictions.values
        if values.ndim != 2 or values.dtype.kind not in "fiu" or not values.size:
            raise UserError(
                f"{predictions.name} must be numeric with shape (num_images, num_classes), "
                f"but has dtype {values.dtype} and shape {values.shape}."
            )
        return predictions

    def to_logits(self, classes: Classes) -> np.ndarray:
        """Return logits of shape (num_rows, len(classes)), in the order of `classes`.

        Probabilities become log-probabilities, and a class without a column gets -inf.
        """
        class_indices = self._find_class_indices(classes)
        logits = np.full((len(self.values), len(classes)), -np.inf, np.float32)
        logits[:, class_indices] = _convert_to_logits(self.values, self.name)
        return logits

    def _find_class_indices(self, classes: Classes) -> np.ndarray:
        """Return the index in `classes` of each column."""
        column_count = self.values.shape[1]
        if not self.column_names:
            if column_count != len(classes):
                raise UserError(
                    f"{self.name} has {column_count:,} columns, but the data has {len(classes):,} classes. "
                    "Provide one column for each class in the order of the ids, or name the columns."
                )
            return np.arange(column_count)

        class_indices = _match_column_names(self.column_names, classes, self.name)
        unmatched_names = [name for name, index in zip(self.column_names, class_indices, strict=True) if index < 0]
        if unmatched_names:
            raise UserError(
                f"{self.name} has columns that match no class id or species: {format_items(unmatched_names)}."
            )
        is_duplicate = pd.Index(class_indices).duplicated(keep=False)
        if is_duplicate.any():
            duplicate_names = format_items(np.array(self.column_names)[is_duplicate])
            raise UserError(f"{self.name} has several columns for one class: {duplicate_names}.")
        missing_count = len(classes) - column_count
        if missing_count:
            logger.warning("%s has no column for %d classes, which it will never predict.", self.name, missing_count)
        return class_indices


def _match_column_names(column_names: list[str], classes: Classes, source_name: str) -> np.ndarray:
    """Return the class index of each column, or -1. The names are species, class ids or class indices."""
    ids_by_name = match_names(column_names, dict(zip(classes.ids, classes.names, strict=True)))
    indices_by_name = classes.index.encode_labels(np.array([ids_by_name.get(name, -1) for name in column_names]))
    numbers = _parse_column_numbers(column_names)
    if sorted(numbers) == list(range(len(classes))):
        indices_by_number = np.array(numbers)
    else:
        indices_by_number = classes.index.encode_labels(np.array(numbers or [-1] * len(column_names)))

    matches_name = indices_by_name >= 0
    matches_number = indices_by_number >= 0
    is_all_digits = all(name.isdigit() for name in column_names)
    if is_all_digits and matches_name.all() and matches_number.all() and (indices_by_name != indices_by_number).any():
        raise UserError(
            f"The columns of {source_name} ({format_items(column_names)}) match both the class names and the class "
            "ids, in different orders. Write the ids with a prefix, as in prob_17."
        )
    # All columns follow one convention, so that a mistyped name such as sp_7 is never read as an id.
    is_mostly_names = matches_name.mean() > 0.5 and not is_all_digits
    return indices_by_name if is_mostly_names or matches_name.sum() >= matches_number.sum() else indices_by_number


def _parse_column_numbers(names: list[str]) -> list[int]:
    """Return the number in each name, with -1 for a name that lacks the most common prefix, or [] if none has one."""
    matches = [_NUMBERED_HEADER.fullmatch(name) for name in names]
    prefixes = [match["prefix"] for match in matches if match]
    if not prefixes:
        return []
    prefix = mode(prefixes)
    return [int(match["number"]) if match and match["prefix"] == prefix else -1 for match in matches]


def _convert_to_logits(matrix: np.ndarray, name: str) -> np.ndarray:
    """Return float32 logits for a matrix of logits, log-probabilities, probabilities or multiples of probabilities."""
    with np.errstate(over="ignore"):
        values = matrix.astype(np.float32)
    if np.isnan(values).any() or np.isposinf(values).any():
        raise UserError(f"{name} has values that are NaN or infinite.")
    scale = _infer_probability_scale(values, name)
    if scale is None:
        return values

    values /= scale
    # A zero is a probability below the file's resolution, not an impossible class.
    resolution = values.min(where=values > 0, initial=1)
    min_probability = max(min(resolution / 2, _PROBABILITY_TOLERANCE / values.shape[1]), _MIN_PROBABILITY)
    return np.log(np.maximum(values, np.float32(min_probability)))


def _infer_probability_scale(values: np.ndarray, name: str) -> float | None:
    """Return the value that represents a probability of 1, or None if `values` are logits or log-probabilities."""
    row_minima = values.min(1)
    row_maxima = values.max(1)
    row_sums = values.sum(1, dtype=np.float64)
    is_nonnegative = row_minima >= -_PROBABILITY_TOLERANCE
    is_in_unit_range = is_nonnegative & (row_maxima <= 1 + _PROBABILITY_TOLERANCE)
    if is_in_unit_range.all():
        if (row_sums > 1.5).any():
            logger.info("%s has values from 0 to 1 whose rows sum to more than 1. Each row is normalized.", name)
        return 1

    is_distribution = is_in_unit_range & (abs(row_sums - 1) <= _PROBABILITY_TOLERANCE)
    if is_distribution.mean() >= 0.5 or is_in_unit_range.mean() >= 0.9:
        row = np.argmin(is_in_unit_range)
        raise UserError(
            f"{name} contains probabilities, but row {row + 1} has values from {row_minima[row]:g} to "
            f"{row_maxima[row]:g}. Provide probabilities from 0 to 1 in all rows, or logits in all rows."
        )
    if not is_nonnegative.all():
        return None

    if (row_minima > 0).any() and (abs(np.exp(-values).sum(1) - 1) <= _ROW_SUM_TOLERANCE).all():
        raise UserError(f"{name} contains negative log-probabilities, in which the best class is lowest. Negate them.")
    rounding_step = next((step for step in (1, 0.1, 0.01) if _is_rounded_to(values, step)), 0)
    rounding_error = min(rounding_step * values.shape[1] / 2, 25)
    if (abs(row_sums - 100) <= 100 * _ROW_SUM_TOLERANCE + rounding_error).all():
        logger.info("The rows of %s sum to 100, so its values are read as percentages.", name)
        return 100
    # Logits have equal row sums only if they follow a template, as scaled one-hot rows do.
    median_sum = float(np.median(row_sums))
    if np.allclose(row_sums, median_sum, rtol=_ROW_SUM_TOLERANCE / 5) and len(np.unique(row_maxima)) > 2:
        logger.info("The rows of %s all sum to %.4g, so its values are read as scaled probabilities.", name, median_sum)
        return median_sum
    return None


def _is_rounded_to(values: np.ndarray, step: float) -> bool:
    multiples = values[:1000] / step
    return bool(np.allclose(multiples, multiples.round(), rtol=0, atol=0.01))


def _normalize_array_name(name: str) -> str:
    return normalize_header(name).removesuffix("s")


def _read_npz_file(path: Path) -> ExternalPredictions:
    arrays = {_normalize_array_name(name): array for name, array in read_npz(path).items()}
    matrices = {name: array for name, array in arrays.items() if array.ndim == 2}
    known_names = [name for name in map(_normalize_array_name, _MATRIX_ARRAYS) if name in matrices]
    if not known_names and len(matrices) != 1:
        raise UserError(f"{path} has {len(matrices)} matrices. Expected one, or one named logits or probabilities.")
    matrix = matrices[known_names[0]] if known_names else next(iter(matrices.values()))
    row_count, column_count = matrix.shape

    def get_vectors(names: Iterable[str], length: int) -> dict[str, np.ndarray]:
        """Return the arrays with these `names` that have `length` entries, not all of them empty, as strings."""
        vectors = {}
        for name in names:
            vector = arrays.get(_normalize_array_name(name))
            if vector is None or vector.ndim != 1:
                continue
            if len(vector) not in (row_count, column_count):
                raise UserError(
                    f"{path}: the array {name} has {len(vector):,} entries, but the matrix has {row_count:,} rows "
                    f"and {column_count:,} columns."
                )
            strings = vector.astype(str)
            if len(strings) == length and (strings != "").any():
                vectors[name] = strings
        return vectors

    row_keys = _select_row_keys(list(get_vectors(_KEY_KINDS, row_count).items()), str(path))
    # `labels` names the classes only if it cannot be the target of each row.
    class_arrays = _CLASS_ARRAYS if row_count == column_count else (*_CLASS_ARRAYS, "labels", "names")
    column_names = next((vector.tolist() for vector in get_vectors(class_arrays, column_count).values()), None)
    return ExternalPredictions(str(path), matrix, row_keys, column_names)


def _read_csv_file(path: Path) -> ExternalPredictions:
    header = read_header(path, _KEY_KINDS)
    has_header = not any(_DECIMAL_NUMBER.fullmatch(name) for name in header.names)
    text = read_text(path)
    has_decimal_comma = header.delimiter != "," and re.search(r"\d,\d", text[:100_000])
    try:
        table = pd.read_csv(
            io.StringIO(text),
            sep=header.delimiter,
            decimal="," if has_decimal_comma else ".",
            skiprows=header.line_number - 1,
            header=0 if has_header else None,
            dtype={name: str for name in header.names if normalize_header(name) in _KEY_KINDS},
            skipinitialspace=True,
        )
    except (pd.errors.ParserError, pd.errors.EmptyDataError) as error:
        raise UserError(f"{path} is not a table of predictions: {str(error).strip()}") from None
    empty_headers = [name for name in table if str(name).startswith("Unnamed: ") and table[name].isna().all()]
    # If the header is one name short, pandas reads the row keys into the index.
    has_default_index = table.index.equals(pd.RangeIndex(len(table)))
    table = table.drop(columns=empty_headers).dropna(how="all")
    if has_default_index:
        table = table.reset_index(drop=True)
    predictions = _read_dataframe(table, str(path))
    return predictions if has_header else replace(predictions, column_names=None)


def _read_dataframe(table: pd.DataFrame, name: str) -> ExternalPredictions:
    table = table.set_axis([str(header).strip() for header in table.columns], axis=1)
    if table.columns.has_duplicates:
        raise UserError(f"{name} has several columns named {table.columns[table.columns.duplicated()][0]}.")
    key_headers = [
        header for header in table if normalize_header(header) in _KEY_KINDS or _UNNAMED_HEADER.fullmatch(header)
    ]
    ignored_names = set(map(normalize_header, _IGNORED_HEADERS))
    ignored_headers = [header for header in table if normalize_header(header) in ignored_names]
    matrix = table.drop(columns=[*key_headers, *ignored_headers]).infer_objects()

    text_headers = matrix.select_dtypes(exclude=["number", "bool"]).columns.tolist()
    has_id_column = any(normalize_header(header) in _KEY_KINDS for header in key_headers)
    if text_headers and not has_id_column and text_headers == matrix.columns[:1].tolist():
        # A single leading text column holds the row keys, whatever its header.
        key_headers.insert(0, text_headers.pop())
        matrix = matrix.iloc[:, 1:]
    invalid_headers = text_headers or matrix.columns[matrix.isna().any()].tolist()
    if invalid_headers:
        raise UserError(
            f"{name} must contain only numbers, but has text or empty cells in the columns "
            f"{format_items(invalid_headers)}."
        )

    key_candidates = [(header, table[header].to_numpy()) for header in key_headers]
    for level, level_name in enumerate(table.index.names):
        header = "index" if level_name is None else str(level_name)
        key_candidates.append((header, table.index.get_level_values(level).to_numpy()))
    with np.errstate(over="ignore"):
        values = matrix.to_numpy(np.float32)
    return ExternalPredictions(name, values, _select_row_keys(key_candidates, name), matrix.columns.tolist())


def _select_row_keys(candidates: list[tuple[str, np.ndarray]], name: str) -> RowKeys | None:
    """Return the most specific of the (header, values) `candidates` that is unique, or None if all are counters.

    If none is unique, the most specific one is returned, for `match_rows` to report its duplicates.
    """
    ranks = {header: rank for rank, header in enumerate(_KEY_KINDS)}

    def get_rank(header: str) -> float:
        if _UNNAMED_HEADER.fullmatch(header):
            return ranks["index"]
        return ranks.get(normalize_header(header), ranks["index"] - 0.5)

    fallback: RowKeys | None = None
    for header, values in sorted(candidates, key=lambda candidate: get_rank(candidate[0])):
        is_index = get_rank(header) >= ranks["index"]
        if is_index and fallback:
            break  # an index never outranks an id column, even one with duplicates
        try:
            keys = np.array([_parse_row_key(value) for value in values.tolist()], object)
        except ValueError as error:
            raise UserError(f"{name}: a value of {header} {error}.") from None
        if is_index and keys.tolist() == list(map(str, range(len(keys)))):
            continue  # pandas' default index
        kinds = _KEY_KINDS["index"] if is_index else _KEY_KINDS.get(normalize_header(header), _KEY_KINDS["id"])
        row_keys = RowKeys(header, keys, kinds)
        if pd.Index(keys).is_unique:
            return row_keys
        fallback = fallback or row_keys
    return fallback


def _parse_row_key(value: Any) -> str:
    text = "" if pd.isna(value) else str(value).strip()
    return normalize_image_id(parse_identifier(text))
