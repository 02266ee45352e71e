"""Submission files, the ground-truth files that have the same format, and the record beside each submission.

A record, NAME.record.json, holds the command and the models that produced NAME.csv, and its scores.
"""

import csv
import io
import json
import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd

from fungiclef.class_index import (
    UNKNOWN,
    assign_class_ids,
    describe_unmatched_name,
    find_candidate_ids,
    match_names,
    normalize_name,
)
from fungiclef.competition.editions import Edition
from fungiclef.competition.metrics import NO_PREDICTION
from fungiclef.data.annotations import FIELD_ALIASES, IMAGE_FIELD, find_label_fields, to_string_array
from fungiclef.data.cell_parsers import parse_class_id, parse_class_name, parse_identifier
from fungiclef.data.csv_reader import TableReader, TableSource, find_column_indices, get_source_name
from fungiclef.data.dataset import Dataset
from fungiclef.data.sample_submission import check_class_columns, infer_submission_aliases, read_submission_header
from fungiclef.errors import UserError, format_items
from fungiclef.io import write_text
from fungiclef.output_paths import RECORD_SUFFIX
from fungiclef.provenance import SubmissionFormat

logger = logging.getLogger(__name__)

UNKNOWN_NAME = "unknown"


@dataclass(frozen=True)
class Submission:
    """The ranked class ids of each observation: predictions, or targets if the source is a ground-truth file."""

    observation_ids: np.ndarray
    predictions: np.ndarray
    """(num_observations, k), class ids, best first and padded with NO_PREDICTION."""
    class_names: Mapping[int, str] = field(default_factory=dict)
    """Empty if the source has only ids."""
    has_class_ids: bool = True
    """False if the source has only names, so that the ids mean nothing outside it."""
    is_keyed_by_image: bool = False
    """True if the source's id column is an image column, such as image_id."""
    has_ambiguous_ids: bool = False
    """True if an observation id is also the id of an image of another observation."""

    def get_predictions(self, observation_ids: np.ndarray, name: object) -> np.ndarray:
        """Return the predictions in the order of `observation_ids`.

        Raises:
            UserError: If an observation is missing or unexpected. The message calls this submission `name`.
        """
        rows = pd.Index(self.observation_ids).get_indexer(observation_ids)
        missing_ids = observation_ids[rows < 0]
        if len(missing_ids):
            raise UserError(f"{name} lacks {len(missing_ids)} observations: {format_items(missing_ids)}.")
        unexpected_ids = sorted(set(self.observation_ids.tolist()) - set(observation_ids.tolist()))
        if unexpected_ids:
            raise UserError(
                f"{name} has {len(unexpected_ids)} unexpected observations: {format_items(unexpected_ids)}."
            )
        return self.predictions[rows]

    def remap_class_ids(self, class_names: Mapping[int, str], unmatched_as_unknown: bool = False) -> Self:
        """Return this submission under the ids of `class_names`, matching by name. Without names it is unchanged.

        Args:
            class_names: The target numbering.
            unmatched_as_unknown: Map a species that `class_names` lacks to UNKNOWN, instead of to a new id.
        """
        if not self.class_names or not any(class_names.values()):
            return self
        candidates = find_candidate_ids(self.class_names.values(), class_names)
        new_names = dict(class_names)
        new_ids = {UNKNOWN: UNKNOWN, NO_PREDICTION: NO_PREDICTION}
        unmatched_names = []
        for old_id, name in self.class_names.items():
            if len(candidates[name]) == 1:
                new_ids[old_id] = candidates[name][0]
            elif self.has_class_ids and old_id in candidates[name]:  # several classes have this name
                new_ids[old_id] = old_id
            elif name.casefold() == UNKNOWN_NAME:
                new_ids[old_id] = UNKNOWN
            elif unmatched_as_unknown:
                unmatched_names.append(name)
            else:
                new_id = max(new_names) + 1
                new_ids[old_id] = new_id
                new_names[new_id] = name
        if unmatched_names:
            examples = format_items((describe_unmatched_name(name, class_names) for name in unmatched_names), 3)
            logger.warning("%d species match no class and count as unknown: %s.", len(unmatched_names), examples)

        old_ids, inverse_indices = np.unique(self.predictions, return_inverse=True)
        lookup_table = np.array([new_ids.get(old_id, UNKNOWN) for old_id in old_ids.tolist()])
        predictions = lookup_table[inverse_indices].reshape(self.predictions.shape)
        return replace(self, predictions=predictions, class_names=new_names, has_class_ids=True)


def format_submission(
    submission: Submission,
    edition: Edition,
    origin: Mapping[str, Any],
    class_ids: Sequence[int] | np.ndarray,
    class_names: Sequence[str] | np.ndarray | None,
) -> str:
    """Return CSV text in the edition's format or, for generic data, that of the sample submission in `origin`.

    `class_ids` and `class_names` are used if the sample submission has names instead of ids.
    """
    layout = _get_submission_format(edition, origin)
    names_by_id = {}
    if layout["by_name"] and class_names is not None:
        names_by_id = {UNKNOWN: UNKNOWN_NAME} | dict(zip(map(int, class_ids), map(str, class_names), strict=False))
    labels = [
        " ".join(names_by_id.get(class_id) or str(class_id) for class_id in ranking if class_id != NO_PREDICTION)
        for ranking in submission.predictions[:, : edition.top_k].tolist()
    ]

    if layout["answer"]:
        columns = {header: [""] * len(labels) for header in layout["columns"]}
        columns[layout["answer"]] = labels
    else:
        columns = _encode_one_hot(labels, layout["columns"])
    columns[layout["id"]] = submission.observation_ids.tolist()

    buffer = io.StringIO()
    writer = csv.writer(buffer, lineterminator="\n")
    writer.writerow(columns)
    writer.writerows(zip(*columns.values(), strict=True))
    return buffer.getvalue()


def _get_submission_format(edition: Edition, origin: Mapping[str, Any]) -> SubmissionFormat:
    if not edition.tables and origin.get("form"):
        return origin["form"]
    id_column, prediction_column = edition.submission_columns
    return {"columns": [id_column, prediction_column], "id": id_column, "answer": prediction_column, "by_name": False}


def _encode_one_hot(labels: list[str], headers: list[str]) -> dict[str, list[str]]:
    """Return a 0/1 column for each header. Only the unknown label may lack a column."""
    normalized_labels = {label: normalize_name(label) for label in set(labels)}
    check_class_columns(headers, sorted(normalized_labels.keys() - {UNKNOWN_NAME, str(UNKNOWN)}))
    columns = {}
    for header in headers:
        normalized_header = normalize_name(header)
        columns[header] = ["1" if normalized_labels[label] == normalized_header else "0" for label in labels]
    return columns


def read_submission(source: TableSource) -> Submission:
    """Read a submission file or DataFrame, which must have one row for each observation."""
    submission = _read_rows(source)
    duplicate_ids = submission.observation_ids[pd.Index(submission.observation_ids).duplicated()]
    if len(duplicate_ids):
        raise UserError(
            f"{get_source_name(source)} must have one row per observation, but has {len(duplicate_ids)} duplicate "
            f"rows: {format_items(dict.fromkeys(duplicate_ids))}."
        )
    record = read_record(source) if isinstance(source, Path) else {}
    return replace(submission, has_ambiguous_ids=record.get("has_ambiguous_ids", False))


def read_ground_truth(source: TableSource | Dataset) -> Submission:
    """Read one target for each observation.

    Args:
        source: A solution file, a table with a class for each image, or a data set whose last split has labels.
    """
    if isinstance(source, Path) and source.is_dir():
        source = Dataset(source)
    rows = _read_dataset_labels(source) if isinstance(source, Dataset) else _read_rows(source)
    table = pd.DataFrame({"observation": rows.observation_ids, "label": rows.predictions[:, 0]}).drop_duplicates()
    conflicting_ids = table["observation"][table["observation"].duplicated()]
    if len(conflicting_ids):
        name = source if isinstance(source, Dataset) else get_source_name(source)
        raise UserError(f"{name} has conflicting labels for the observations {format_items(conflicting_ids)}.")
    return replace(rows, observation_ids=to_string_array(table["observation"]), predictions=table[["label"]].to_numpy())


def align_class_ids(
    ground_truth: Submission, submission: Submission, model_class_names: Mapping[int, str]
) -> tuple[Submission, Submission]:
    """Return both under one class numbering: the model's if its class names are known, else the ground truth's.

    Raises:
        UserError: If the two cannot be joined unambiguously.
    """
    if ground_truth.is_keyed_by_image and submission.has_ambiguous_ids:
        raise UserError(
            "The ground truth is keyed by image and the submission by observation, and the same ids occur as both. "
            "Add an observation_id column to the ground truth."
        )
    if any(model_class_names.values()):
        ground_truth = ground_truth.remap_class_ids(model_class_names, unmatched_as_unknown=True)
        submission = submission.remap_class_ids(model_class_names)
    elif not submission.has_class_ids:
        submission = submission.remap_class_ids(ground_truth.class_names)
    if not submission.has_class_ids:
        raise UserError("The submission has class names, but --truth has only class ids. Add a species column to it.")
    return ground_truth, submission


def _read_dataset_labels(dataset: Dataset) -> Submission:
    """Return a row for each image of the data set's last split."""
    table = dataset.get_table(dataset.inference_split)
    observation_ids = to_string_array(table["observation"])
    names = table["name"].to_numpy()
    if "label" not in table and "train" not in dataset.splits and (names != "").all():
        return _create_from_names(observation_ids, names)
    labels = dataset.get_labeled_table(dataset.inference_split)["label"].to_numpy()
    class_names = dataset.class_names | _collect_class_names(labels, names)
    return Submission(observation_ids, labels[:, None], class_names, dataset.has_class_ids)


def _read_rows(source: TableSource) -> Submission:
    """Read a table of class ids, class names or both. Observation ids may repeat."""
    aliases = infer_submission_aliases(read_submission_header(source))
    reader = TableReader(source, aliases, required_fields=["observation"])
    observation_ids = reader.parse_column("observation", parse_identifier).astype(str)
    image_aliases = {IMAGE_FIELD: FIELD_ALIASES[IMAGE_FIELD]}
    is_keyed_by_image = bool(find_column_indices([reader.headers["observation"]], image_aliases))

    id_field, name_field = find_label_fields(reader)
    if not id_field:
        if not name_field:
            raise UserError(f"{reader.name} has no non-empty column class_id, predictions or label.")
        names = reader.parse_column(name_field, _parse_required_class_name)
        return replace(_create_from_names(observation_ids, names), is_keyed_by_image=is_keyed_by_image)

    names = reader.parse_column(name_field, parse_class_name) if name_field else np.full(len(reader), "", object)
    rankings = reader.parse_column(id_field, _parse_ranking)
    rank_count = max(map(len, rankings))
    predictions = np.array([pad_ranking(ranking, rank_count) for ranking in rankings])
    class_names = _collect_class_names(predictions[:, 0], names)
    return Submission(observation_ids, predictions, class_names, is_keyed_by_image=is_keyed_by_image)


def pad_ranking(ranking: list[int], rank_count: int) -> list[int]:
    """Truncate `ranking` to `rank_count` class ids, or pad it with NO_PREDICTION."""
    return (ranking + [NO_PREDICTION] * rank_count)[:rank_count]


def _create_from_names(observation_ids: np.ndarray, names: np.ndarray) -> Submission:
    distinct_names = pd.unique(names).tolist()
    class_names = assign_class_ids(distinct_names)
    ids_by_name = match_names(distinct_names, class_names)
    predictions = np.array([[ids_by_name[name]] for name in names])
    return Submission(observation_ids, predictions, class_names, has_class_ids=False)


def _collect_class_names(labels: np.ndarray, names: np.ndarray) -> dict[int, str]:
    return {label: name for label, name in zip(labels.tolist(), names, strict=True) if name and label != UNKNOWN}


def _parse_required_class_name(text: str) -> str:
    name = parse_class_name(text)
    if not name:
        raise ValueError("is not a class name")
    return name


def _parse_ranking(text: str) -> list[int]:
    return [parse_class_id(token) for token in text.split() or [""]]  # an empty cell gets parse_class_id's error


def read_record(submission_path: Path) -> dict[str, Any]:
    """Return the record of a submission, or {} if it has none."""
    record_path = submission_path.with_suffix(RECORD_SUFFIX)
    if not record_path.is_file():
        return {}
    try:
        return json.loads(record_path.read_bytes())
    except ValueError as error:
        raise UserError(f"{record_path} is not valid JSON: {error}.") from None


def read_recorded_class_names(submission_path: Path) -> dict[int, str]:
    """Return the species of a submission's class ids, or {} if it has no record."""
    return {int(class_id): name for class_id, name in read_record(submission_path).get("classes", {}).items()}


def update_record(submission_path: Path, entries: dict[str, Any]) -> None:
    """Merge `entries` and the current time into the record of a submission."""
    _merge_into_record(submission_path, {"time": datetime.now().isoformat(" ", "seconds")} | entries)


def record_leaderboard_score(submission_path: Path, score: float) -> None:
    """Add a leaderboard score to the record of an existing submission. Its time is unchanged."""
    if not submission_path.is_file():
        raise UserError(f"The submission {submission_path} does not exist.")
    _merge_into_record(submission_path, {"leaderboard": score})


def find_recorded_submissions(directories: Sequence[Path]) -> list[Path]:
    """Return the submissions under `directories` that have a record, oldest first."""
    record_paths = {path for directory in directories for path in directory.rglob(f"*{RECORD_SUFFIX}")}
    paths = [path.with_name(path.name.removesuffix(RECORD_SUFFIX) + ".csv") for path in record_paths]
    return sorted(filter(Path.is_file, paths), key=lambda path: (read_record(path).get("time", ""), path))


def _merge_into_record(submission_path: Path, entries: dict[str, Any]) -> None:
    record = read_record(submission_path) | entries
    write_text(submission_path.with_suffix(RECORD_SUFFIX), json.dumps(record, indent=1) + "\n")
