"""Conversion of an annotation table to arrays: metadata features for a model, and the row arrays of a scores file."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd

from fungiclef.data.annotations import CATEGORICAL_FIELDS, CUSTOM_COLUMN_PREFIX, to_string_array

EARTH_RADIUS_KM = 6371
LOCATION_CELLS_PER_DEGREE = 10
"""The resolution of the locations in scores files, exports and decisions, which must not reveal exact sites."""

_LOCATION_WAVELENGTHS_KM = (2430, 810, 270, 90, 30)
_MAX_KNOTS = 32
_MAX_CUSTOM_CATEGORIES = 256
_CONTINUOUS_GROUP_COLUMNS = {"date": "month", "location": "latitude"}
# The annotation column of each optional `Scores` field.
_OPTIONAL_ROW_COLUMNS = {"labels": "label", "groups": "group", "folds": "fold", "content_keys": "content_hash"}


@dataclass(frozen=True)
class MetadataEncoder:
    """Encodes the date cyclically, the location at several scales, categories one-hot, and numbers piecewise linearly.

    A value that is missing, or that did not occur in training, is encoded as zeros.
    """

    groups: dict[str, list[str]]
    """The parameters of each feature group: its categories, a numeric column's knots, or the location's wavelengths
    in km. The date has none. A location without wavelengths is only the point on the unit sphere."""

    @classmethod
    def fit(cls, train_table: pd.DataFrame, test_table: pd.DataFrame | None = None) -> Self:
        """Build the vocabularies from `train_table`.

        A group that `test_table` lacks, as that of 2022 lacks coordinates, is omitted: the model would depend on it.
        """
        groups = list_available_groups(train_table)
        if test_table is not None:
            test_groups = list_available_groups(test_table)
            groups = [group for group in groups if group in test_groups]
        return cls({group: _fit_group(group, train_table) for group in groups})

    def without_location_scales(self) -> Self:
        """Return the encoder of formats 1 and 2, which has no wavelengths."""
        return type(self)({group: [] if group == "location" else values for group, values in self.groups.items()})

    @property
    def group_dims(self) -> list[int]:
        """The number of features of each group."""
        continuous_dims = {"date": 4, "location": 3 + 6 * len(self.groups.get("location", []))}
        return [continuous_dims.get(group, len(vocabulary)) for group, vocabulary in self.groups.items()]

    def encode(self, table: pd.DataFrame) -> np.ndarray:
        """Return the float32 features of `table`, shape `(num_rows, sum(group_dims))`."""
        features = [np.zeros((len(table), 0))]
        for group, vocabulary in self.groups.items():
            if group == "date":
                features.append(_encode_date(table))
            elif group == "location":
                features.append(_encode_location(table, np.array(vocabulary, float)))
            elif group in CATEGORICAL_FIELDS:
                features.append(_encode_one_hot(table[group], vocabulary))
            else:
                features.append(_encode_custom_column(_get_custom_values(table, group), vocabulary))
        return np.nan_to_num(np.concatenate(features, axis=1, dtype=np.float32), copy=False)


def list_available_groups(table: pd.DataFrame) -> list[str]:
    """Return the feature groups for which at least one row of `table` has a value."""
    groups = []
    for group in ("date", *CATEGORICAL_FIELDS, "location"):
        has_value = (
            table[group] != "" if group in CATEGORICAL_FIELDS else table[_CONTINUOUS_GROUP_COLUMNS[group]].notna()
        )
        if has_value.any():
            groups.append(group)
    return groups + [name for name in _list_custom_columns(table) if (_get_custom_values(table, name) != "").any()]


def get_prior_fields(table: pd.DataFrame) -> dict[str, np.ndarray]:
    """Return the metadata that the decision's priors use, as string arrays of shape `(num_rows,)`.

    `date` is YYYYMMDD, and `location` is the "ROW COLUMN" of a grid cell. A missing value is an empty string, and a
    field without any value is omitted.
    """
    month_strings = np.array(["", *map(str, range(1, 13))])
    months = month_strings[table["month"].fillna(0).to_numpy(int)]
    dates = (10_000 * table["year"].fillna(0) + 100 * table["month"] + table["day"]).fillna(0).to_numpy(int)
    fields = {"month": months, "date": np.where(dates, dates.astype("U8"), "")}
    fields |= {name: to_string_array(table[name]) for name in CATEGORICAL_FIELDS}
    fields["location"] = _format_location_cells(table)
    fields |= {name: _get_custom_values(table, name) for name in _list_custom_columns(table)}
    return {name: values for name, values in fields.items() if (values != "").any()}


def get_row_arrays(table: pd.DataFrame) -> dict[str, Any]:
    """Return the per-image fields of `Scores` for the rows of `table`, as keyword arguments."""
    arrays = {
        "image_ids": to_string_array(table["image_id"]),
        "observation_ids": to_string_array(table["observation"]),
        "paths": to_string_array(table["path"]),
        "metadata": get_prior_fields(table),
    }
    for name, column in _OPTIONAL_ROW_COLUMNS.items():
        if column in table:
            arrays[name] = table[column].to_numpy(np.int64)
    return arrays


def parse_numbers(values: np.ndarray | list[str]) -> np.ndarray:
    """Convert strings to floats, with NaN for those that are not numbers."""
    return pd.to_numeric(pd.Series(values, dtype=object), errors="coerce").to_numpy(float)


def is_numeric(values: np.ndarray | list[str]) -> bool:
    """Return True if every string of `values` is a number or empty."""
    return bool(np.isfinite(parse_numbers([value for value in set(values) if value])).all())


def fit_custom_vocabulary(values: np.ndarray) -> list[str]:
    """Return the ascending knots of a numeric column, or else the most frequent categories.

    The knots are quantiles, or all values if they are few. Numeric class codes thus stay separate categories.
    """
    counts = pd.Series(values[values != ""]).value_counts().sort_index()
    if not is_numeric(counts.index.tolist()):
        return sorted(counts.nlargest(_MAX_CUSTOM_CATEGORIES).index)
    knots = parse_numbers(counts.index.tolist())
    if len(knots) > _MAX_KNOTS:
        knots = np.quantile(np.repeat(knots, counts.to_numpy()), np.linspace(0, 1, _MAX_KNOTS), method="nearest")
    return [f"{knot:.12g}" for knot in np.unique(knots)]


def compute_knot_positions(values: np.ndarray, knots: list[str]) -> np.ndarray:
    """Return each value's fractional index among `knots`, clipped to their range. It is NaN for a missing value."""
    numbers = parse_numbers(values)
    return np.where(np.isnan(numbers), np.nan, np.interp(numbers, parse_numbers(knots), np.arange(len(knots))))


def compute_unit_vectors(coordinates: np.ndarray) -> np.ndarray:
    """Convert `(num_rows, 2)` latitudes and longitudes in degrees to `(num_rows, 3)` points on the unit sphere."""
    latitude, longitude = np.radians(coordinates).T
    x = np.cos(latitude) * np.cos(longitude)
    y = np.cos(latitude) * np.sin(longitude)
    z = np.sin(latitude)
    return np.stack([x, y, z], axis=1)


def _list_custom_columns(table: pd.DataFrame) -> list[str]:
    return [name.removeprefix(CUSTOM_COLUMN_PREFIX) for name in table if name.startswith(CUSTOM_COLUMN_PREFIX)]


def _get_custom_values(table: pd.DataFrame, name: str) -> np.ndarray:
    """Return a custom column as strings. Rows from a source without the column, such as a directory, are empty."""
    column = CUSTOM_COLUMN_PREFIX + name
    return to_string_array(table[column].fillna("")) if column in table else np.full(len(table), "")


def _fit_group(group: str, table: pd.DataFrame) -> list[str]:
    if group == "date":
        return []
    if group == "location":
        return list(map(str, _LOCATION_WAVELENGTHS_KM))
    if group in CATEGORICAL_FIELDS:
        return sorted(set(table[group].unique()) - {""})
    return fit_custom_vocabulary(_get_custom_values(table, group))


def _format_location_cells(table: pd.DataFrame) -> np.ndarray:
    cells = np.floor(LOCATION_CELLS_PER_DEGREE * table[["latitude", "longitude"]].to_numpy(float))
    codes, distinct_cells = pd.factorize(cells[:, 0] + 1j * cells[:, 1])  # -1 for NaN, which selects the last string
    return np.array([*(f"{int(cell.real)} {int(cell.imag)}" for cell in distinct_cells), ""])[codes]


def _encode_date(table: pd.DataFrame) -> np.ndarray:
    month_angle = 2 * np.pi * table["month"].to_numpy() / 12
    day_angle = 2 * np.pi * table["day"].to_numpy() / 31
    return np.stack([np.sin(month_angle), np.cos(month_angle), np.sin(day_angle), np.cos(day_angle)], axis=1)


def _encode_location(table: pd.DataFrame, wavelengths_km: np.ndarray) -> np.ndarray:
    """Return the point on the unit sphere, followed by the sine and cosine of its coordinates at each wavelength."""
    points = compute_unit_vectors(table[["latitude", "longitude"]].to_numpy())
    phases = np.kron(2 * np.pi * EARTH_RADIUS_KM / wavelengths_km, points).reshape(len(table), 3 * len(wavelengths_km))
    amplitude = 3**-0.5  # each wavelength has the norm of a one-hot group
    return np.hstack([points, amplitude * np.sin(phases), amplitude * np.cos(phases)])


def _encode_custom_column(values: np.ndarray, vocabulary: list[str]) -> np.ndarray:
    if not is_numeric(vocabulary):
        return _encode_one_hot(pd.Series(values), vocabulary)
    distances = np.abs(compute_knot_positions(values, vocabulary)[:, None] - np.arange(len(vocabulary)))
    return np.maximum(1 - distances, 0)


def _encode_one_hot(values: pd.Series, vocabulary: list[str]) -> np.ndarray:
    indices = pd.Index(vocabulary).get_indexer(values)  # -1 for a value outside the vocabulary
    return indices[:, None] == np.arange(len(vocabulary))
