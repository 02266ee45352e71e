"""`fungiclef.import_scores`: create a run from the predictions of an external trainer."""

import hashlib
import logging
from collections.abc import Iterable, Sequence
from dataclasses import replace
from os import PathLike
from pathlib import Path

import numpy as np
import pandas as pd

from fungiclef.api.arguments import StrPath
from fungiclef.api.dataset_argument import DataSource, open_dataset
from fungiclef.api.runs import Run
from fungiclef.api.split import split_labeled_rows
from fungiclef.class_index import UNKNOWN
from fungiclef.data.dataset import Dataset
from fungiclef.data.metadata import get_row_arrays
from fungiclef.data.splits import mark_unseen_classes_unknown
from fungiclef.errors import UserError, format_items
from fungiclef.evaluation.external import ExternalPredictions
from fungiclef.evaluation.row_matching import match_rows
from fungiclef.log import with_console_logging
from fungiclef.output_paths import IMPORTED_RUN, prepare_output_path
from fungiclef.provenance import ModelIdentity
from fungiclef.scores import Scores, replace_masked_logits

logger = logging.getLogger(__name__)

type MatrixSource = StrPath | np.ndarray | pd.DataFrame
"""Logits or probabilities of shape (num_images, num_classes): a .npy, .npz or CSV file, an array or a DataFrame."""


@with_console_logging
def import_scores(
    *,
    data: DataSource,
    out: StrPath,
    val: MatrixSource | Sequence[MatrixSource] = (),
    test: MatrixSource | Sequence[MatrixSource] = (),
    folds: int = 5,
    unknown_share: float = 0,
) -> Run:
    """Convert an external model's logits or probabilities to a run, which can then join an ensemble.

    Rows without image ids must be in the order of `fungiclef.split`.

    Args:
        data: The dataset that the predictions belong to.
        out: The run directory, which receives val.npz and test.npz.
        val: The validation predictions, of shape (num_images, num_classes). Several are the folds, in order.
        test: The test predictions. Several are averaged.
        folds: The value that was passed to `fungiclef.split`.
        unknown_share: The value that was passed to `fungiclef.split`.

    Raises:
        UserError: If the rows or classes do not match `data`, or if `out` contains different predictions.

    Example:
        >>> run = fungiclef.import_scores(data="DATA", val="oof.npy", test="test.npy", out="runs/external")
        >>> fungiclef.decide(["runs/a", run])
    """
    dataset = open_dataset(data)
    run = Run(prepare_output_path(out, IMPORTED_RUN, dataset=dataset))
    validation_predictions = _read_predictions(val)
    test_predictions = _read_predictions(test)
    if not validation_predictions and not test_predictions:
        raise UserError("There is nothing to import. Pass --val, --test or both.")

    scores_by_path = {}
    if validation_predictions:
        labeled = split_labeled_rows(dataset, folds, unknown_share)
        scores_by_path[run.validation_scores_path] = _build_validation_scores(validation_predictions, labeled, dataset)
    if test_predictions:
        scores_by_path[run.test_scores_path] = _build_test_scores(test_predictions, dataset)
    for path, scores in scores_by_path.items():
        if path.exists() and not np.array_equal(Scores.load(path).logits, scores.logits):
            raise UserError(f"{path} contains other imported predictions, which would be lost. Use another --out.")

    # Files that are imported separately may or may not come from one model, so they get no model id.
    model_id = _compute_model_id(scores_by_path.values()) if validation_predictions and test_predictions else None
    identity = ModelIdentity(run.path.absolute().name, model_id)
    run.write_record({"settings": {}, "finished": True})
    for path, scores in scores_by_path.items():
        provenance = dataset.get_provenance_fields(split=path.stem) | {"model": identity.to_dict()}
        replace(scores, origin=provenance).save(path)
        logger.info(f"Wrote {path}: {len(scores.logits):,} images, {len(scores.class_ids):,} classes")
    return run


def _read_predictions(sources: MatrixSource | Sequence[MatrixSource]) -> list[ExternalPredictions]:
    source_list = [sources] if isinstance(sources, str | PathLike | np.ndarray | pd.DataFrame) else sources
    return [
        ExternalPredictions.read(Path(source) if isinstance(source, str | PathLike) else source)
        for source in source_list
    ]


def _compute_model_id(split_scores: Iterable[Scores]) -> str:
    digests = [hashlib.sha256(scores.logits.data).digest() for scores in split_scores]
    return hashlib.sha256(b"".join(digests)).hexdigest()[:24]


def _list_candidate_subsets(labeled: pd.DataFrame) -> dict[str, pd.DataFrame]:
    """Return the row subsets that a single validation matrix may cover, by their names in error messages."""
    subsets = {
        "all labeled images": labeled,
        "the validation images": labeled[labeled["is_validation"]],
        "the val table": labeled[labeled["split"] == "val"],
    }
    return subsets | {f"fold {fold}": rows for fold, rows in labeled.groupby("fold")}


def _build_validation_scores(
    fold_predictions: list[ExternalPredictions], labeled: pd.DataFrame, dataset: Dataset
) -> Scores:
    classes = dataset.classes
    field_columns = dataset.get_field_columns(dataset.splits[0])
    tables = []
    logits = []
    for fold, predictions in enumerate(fold_predictions):
        if len(fold_predictions) == 1:
            subsets = _list_candidate_subsets(labeled)
        else:
            subsets = {f"fold {fold}": labeled[labeled["fold"] == fold]}
        rows, row_indices = match_rows(predictions, labeled, subsets, field_columns)
        tables.append(rows if len(rows) == len(labeled) else rows.assign(fold=fold))
        logits.append(replace_masked_logits(predictions.to_logits(classes), predictions.name)[row_indices])

    table = pd.concat(tables)
    if table.index.has_duplicates:
        raise UserError("The --val predictions have images in common, so they are not the folds of one split.")
    for _, rows in table.groupby("fold"):  # a class with all its images in this fold is unknown to the fold's model
        table.loc[rows.index, "label"] = mark_unseen_classes_unknown(labeled.drop(rows.index), rows)["label"]
    if (table["label"] == UNKNOWN).all():
        raise UserError(f"{fold_predictions[0].name} contains no image of a class that its model was trained on.")
    return Scores(np.concatenate(logits), **get_row_arrays(table), **classes.to_arrays())


def _build_test_scores(model_predictions: list[ExternalPredictions], dataset: Dataset) -> Scores:
    test_table = dataset.get_table("test")
    classes = dataset.classes
    mean_logits = np.zeros((len(test_table), len(classes)), np.float32)
    for predictions in model_predictions:
        rows, row_indices = match_rows(
            predictions,
            test_table,
            {"the test table": test_table},
            dataset.get_field_columns("test"),
            max_offset=len(dataset.train_val_table),
        )
        if len(rows) < len(test_table):
            missing_ids = test_table.drop(rows.index)["image_id"]
            raise UserError(f"{predictions.name} lacks {len(missing_ids):,} test images: {format_items(missing_ids)}.")
        logits = replace_masked_logits(predictions.to_logits(classes), predictions.name)
        mean_logits += logits[row_indices] / len(model_predictions)
    return Scores(mean_logits, **get_row_arrays(test_table), **classes.to_arrays())
