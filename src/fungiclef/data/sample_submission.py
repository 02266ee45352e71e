"""A competition's sample submission, which defines the columns and the row order of a submission."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np
import pandas as pd

from fungiclef.class_index import normalize_name
from fungiclef.data.annotations import FIELD_ALIASES, IMAGE_FIELD
from fungiclef.data.cell_parsers import parse_identifier
from fungiclef.data.csv_reader import TableReader, TableSource, find_column_indices, list_aliases, read_header
from fungiclef.data.filesystem import normalize_image_id
from fungiclef.errors import UserError, format_items
from fungiclef.provenance import SubmissionFormat

SUBMISSION_ALIASES: dict[str, tuple[str, ...]] = {
    "observation": (*FIELD_ALIASES["observation"], *FIELD_ALIASES[IMAGE_FIELD]),
    "label": ("class_id", "category_id", "predictions", *FIELD_ALIASES["label"], "prediction", "predicted", "expected"),
    "name": FIELD_ALIASES["name"],
}


class SampleSubmission:
    """A file with an id column, and either one prediction column or one column per class."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.header = read_submission_header(path)
        reader = TableReader(path, infer_submission_aliases(self.header), required_fields=["observation"])
        self.id_column = reader.headers["observation"]
        self.ids = reader.parse_column("observation", parse_identifier)
        prediction_field = "label" if "label" in reader else "name"
        self._prediction_column = reader.headers.get(prediction_field)
        self._has_class_names = any(reader.get_text(prediction_field)) and not reader.is_numeric(prediction_field)

    def get_format(self, has_only_names: bool) -> SubmissionFormat:
        """Return what is needed to write a submission without this file.

        With `has_only_names`, the training data has no class ids, so the predictions are written as names.
        """
        return {
            "columns": self.header,
            "id": self.id_column,
            "answer": self._prediction_column,
            "by_name": has_only_names or self._has_class_names,
        }

    def check_class_columns(self, class_names: Iterable[str]) -> None:
        """Raise UserError if the file has one column per class, but none for one of `class_names`."""
        if self._prediction_column is None:
            check_class_columns(self.header, class_names)

    def align_test_table(self, table: pd.DataFrame) -> pd.DataFrame:
        """Return the test table in this file's row order, with its ids as observation ids.

        `table` is returned unchanged if the file does not list all of its rows.
        """
        ids = pd.unique(self.ids)
        id_index = pd.Index(list(map(normalize_image_id, ids)))
        candidates = (id_index.get_indexer(keys) for keys in _list_candidate_keys(table))
        sample_indices = max(candidates, key=lambda indices: (indices >= 0).sum())
        if (sample_indices < 0).any():  # only a few example rows, or the sample of another test table
            return table
        missing_ids = np.delete(ids, sample_indices)
        if len(missing_ids):
            raise UserError(
                f"{self.path} lists {len(missing_ids):,} ids that the test table lacks: {format_items(missing_ids)}."
            )
        order = np.argsort(sample_indices, kind="stable")
        return table.assign(observation=ids[sample_indices]).iloc[order].reset_index(drop=True)


def check_class_columns(header: list[str], class_names: Iterable[str]) -> None:
    """Raise UserError unless `header` has a column for each of `class_names`."""
    columns = set(map(normalize_name, header))
    missing_names = [name for name in class_names if normalize_name(name) not in columns]
    if missing_names:
        raise UserError(
            f"The sample submission has no prediction column among {format_items(header)}, and no column for the "
            f"classes {format_items(missing_names)}. Rename its prediction column to label."
        )


def read_submission_header(source: TableSource) -> list[str]:
    """Return the column names of a submission or a ground truth file."""
    if isinstance(source, pd.DataFrame):
        return list(map(str, source.columns))
    return read_header(source, list_aliases(SUBMISSION_ALIASES)).names


def infer_submission_aliases(header: list[str]) -> dict[str, tuple[str, ...]]:
    """Return `SUBMISSION_ALIASES`, adapted to a competition's arbitrary column names.

    An unrecognized first column is the id. Of two columns, the remaining unrecognized one is the prediction.
    """
    names = [name for name in header if name]
    field_columns = {field: names[index] for field, index in find_column_indices(names, SUBMISSION_ALIASES).items()}
    unrecognized = [name for name in names if name not in field_columns.values() and not name[0].isdigit()]
    aliases = dict(SUBMISSION_ALIASES)
    if "observation" not in field_columns and unrecognized and unrecognized[0] == names[0] and len(names) > 1:
        aliases["observation"] = (unrecognized.pop(0),)
    if len(names) == 2 and unrecognized and not field_columns.keys() & {"label", "name"}:
        aliases["label"] = (unrecognized[0],)
    return aliases


def _list_candidate_keys(table: pd.DataFrame) -> list[pd.Series]:
    """Return the keys by which a sample may refer to test/7.jpg: its observation id, test/7.jpg, 7.jpg and 7."""
    file_names = table["image_id"].str.rpartition("/")[2]
    stems = file_names.str.replace(r"\.\w+$", "", regex=True)
    return [table["observation"], table["image_id"], file_names, stems]
