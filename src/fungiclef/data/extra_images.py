"""Additional training images (`data.extra`), which are joined to the classes by species name."""

from collections.abc import Mapping
from pathlib import Path

import pandas as pd

from fungiclef.class_index import Classes, describe_unmatched_name, match_names
from fungiclef.config.schema import METADATA_COLUMNS_KEY
from fungiclef.data.annotations import select_column_overrides
from fungiclef.data.dataset import Dataset
from fungiclef.errors import UserError

_MAX_LISTED_NAMES = 20


def read_extra_images(
    path: Path, classes: Classes, overrides: Mapping[str, str] | None = None
) -> tuple[pd.DataFrame, list[str]]:
    """Read the images of another dataset whose species is one of `classes`.

    Args:
        path: A data directory or table.
        classes: The classes of the main dataset.
        overrides: Those of the main dataset. Its column names apply wherever the extra table has them too.

    Returns:
        An annotation table with the class ids of `classes` and with ids prefixed by "extra/", and messages about the
        images that were included and skipped.

    Raises:
        UserError: If no species matches a class.
    """
    column_overrides = select_column_overrides(overrides or {})
    if overrides and METADATA_COLUMNS_KEY in overrides:
        column_overrides[METADATA_COLUMNS_KEY] = overrides[METADATA_COLUMNS_KEY]
    dataset = Dataset(path, inherited_overrides=column_overrides, reserved_names=classes.names)
    table = pd.concat([dataset.get_table(split).assign(split=split) for split in dataset.splits], ignore_index=True)
    table = table.drop_duplicates("path")

    class_names = classes.index.names_by_id
    if not class_names:
        raise UserError(f"The images in {path} are joined by species name, but the data's classes have no names.")
    names = [name for name in table["name"].unique() if name]
    if not names:
        raise UserError(
            f"{path} has no species names. Use one directory per species, or a table with a column species."
        )
    class_ids = match_names(names, class_names)
    unmatched_lines = _format_unmatched_names([name for name in names if name not in class_ids], class_names)
    if not class_ids:
        raise UserError(f"No species in {path} matches a class of the data.{unmatched_lines}")

    matched = table[table["name"].isin(class_ids)].reset_index(drop=True)
    notes = [f"Using {len(matched):,} extra images of {len(set(class_ids.values())):,} species from {path}."]
    if skipped_count := len(table) - len(matched):
        notes.append(f"Skipped {skipped_count:,} extra images whose name matches no single class.{unmatched_lines}")

    prefix = "extra/" + (matched["split"] + "/" if len(dataset.splits) > 1 else "")
    labels = matched["name"].map(class_ids)
    matched = matched.assign(
        image_id=prefix + matched["image_id"],
        observation=prefix + matched["observation"],
        label=labels,
        name=labels.map(class_names),
    )
    return matched.drop(columns=["split", "poisonous"], errors="ignore"), notes


def get_source_observation_ids(table: pd.DataFrame) -> pd.Series:
    """Return the observation ids of `table` without the prefix that `read_extra_images` adds."""
    return table["observation"].str.replace(r"^extra/((train|val|test)/)?", "", regex=True)


def _format_unmatched_names(names: list[str], class_names: Mapping[int, str]) -> str:
    lines = [describe_unmatched_name(name, class_names) for name in names[:_MAX_LISTED_NAMES]]
    if len(names) > _MAX_LISTED_NAMES:
        lines.append(f"and {len(names) - _MAX_LISTED_NAMES:,} more")
    return "".join(f"\n  {line}" for line in lines)
