"""`fungiclef.split`: export the cross-validation folds for an external trainer."""

import logging
from pathlib import Path

import numpy as np
import pandas as pd

from fungiclef.api.arguments import StrPath
from fungiclef.api.dataset_argument import DataSource, open_dataset
from fungiclef.data.annotations import add_content_hashes
from fungiclef.data.checks import find_unreadable_images
from fungiclef.data.csv_reader import format_spreadsheet_csv
from fungiclef.data.dataset import Dataset
from fungiclef.data.splits import assign_folds, compute_validation_mask, group_observations
from fungiclef.errors import UserError
from fungiclef.io import write_text_with_rotation
from fungiclef.log import with_console_logging
from fungiclef.output_paths import SPLIT_TABLE, prepare_output_path

logger = logging.getLogger(__name__)

# The exported columns of the annotation table, with their public names.
_OUTPUT_COLUMNS = {
    "image_id": "image_id",
    "path": "file",
    "observation": "observation_id",
    "label": "class_id",
    "name": "species",
    "split": "split",
    "fold": "fold",
    "is_validation": "held_out",
}


@with_console_logging
def split(data: DataSource, *, folds: int = 5, unknown_share: float = 0, out: StrPath | None = None) -> pd.DataFrame:
    """Return the split that training uses, with one row per image: first the labeled images, then the test images.

    Args:
        data: A data directory, a CSV file or a DataFrame.
        folds: The number of folds, as `data.folds` in training.
        unknown_share: The value of `data.unknown_share` in training, from 0 to 0.5.
        out: The CSV file to write.

    Returns:
        The columns image_id, file, observation_id, class_id, species, split, fold and held_out. `fold` is the image's
        validation fold under `--cv`, and `held_out` marks the validation images of a run without `--cv`.

    Example:
        >>> table = fungiclef.split("DATA", folds=5)
        >>> train_rows = table[table["fold"] > 0]
    """
    dataset = open_dataset(data)
    if out is not None:
        prepare_output_path(out, SPLIT_TABLE, dataset=dataset)
    labeled = split_labeled_rows(dataset, folds, unknown_share)
    tables = [labeled]
    if "test" in dataset.splits:
        test_table = dataset.get_table("test")
        tables.append(test_table.assign(split="test", label=None, name="", fold=None, is_validation=False))
    table = pd.concat([rows[list(_OUTPUT_COLUMNS)] for rows in tables], ignore_index=True)
    table = table.astype({"label": "Int64", "fold": "Int64"}).rename(columns=_OUTPUT_COLUMNS)
    if out is not None:
        write_text_with_rotation(Path(out), format_spreadsheet_csv(table))
        logger.info(f"Wrote {out}: {len(table):,} images, of which {len(labeled):,} are labeled, in {folds} folds")
    return table


def split_labeled_rows(dataset: Dataset, num_folds: int, unknown_fraction: float) -> pd.DataFrame:
    """Return the readable train and val rows, with the `group`, `fold` and `is_validation` that training assigns."""
    if num_folds < 2:
        raise UserError(f"--folds must be at least 2, not {num_folds}.")
    if not 0 <= unknown_fraction <= 0.5:
        raise UserError(f"--unknown-share must be between 0 and 0.5, not {unknown_fraction}.")
    unreadable_paths = set(find_unreadable_images(dataset.train_val_table["path"].tolist()))
    table = add_content_hashes(dataset.train_val_table, unreadable_paths)
    return table.assign(
        group=group_observations(table),
        fold=assign_folds(table, num_folds, unknown_fraction).astype(np.int64),
        is_validation=compute_validation_mask(table, num_folds, None, unknown_fraction),
    )
