"""The argument type for datasets. It is separate from `arguments` because it imports pandas."""

from collections.abc import Mapping
from pathlib import Path

import pandas as pd

from fungiclef.api.arguments import StrPath
from fungiclef.data.dataset import Dataset

type DataSource = StrPath | pd.DataFrame | Dataset
"""A data directory, a CSV file, or a DataFrame of image paths and labels."""


def open_dataset(
    data: DataSource,
    overrides: Mapping[str, str] | None = None,
    inherited_overrides: Mapping[str, str] | None = None,
) -> Dataset:
    """Return `data` as a `Dataset`.

    Args:
        data: The dataset, or its location.
        overrides: The `--set` values of this call.
        inherited_overrides: The `--set` values stored in a checkpoint or scores file, used where they match `data`.
    """
    if isinstance(data, Dataset):
        return data.with_overrides(overrides or {}, inherited_overrides or {})
    location = data if isinstance(data, pd.DataFrame) else Path(data)
    return Dataset(location, overrides, inherited_overrides=inherited_overrides)
