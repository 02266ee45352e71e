"""`fungiclef.evaluate`: score a submission, a scores file or a run, and compare two of them."""

import logging
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any, TypeGuard

import numpy as np
import pandas as pd

from fungiclef.api.arguments import ScoresSource, StrPath, open_test_scores, open_validation_scores
from fungiclef.api.dataset_argument import DataSource, open_dataset
from fungiclef.class_index import ClassIndex
from fungiclef.data.class_mapping import resolve_poison_flags
from fungiclef.data.dataset import Dataset
from fungiclef.data.poison_list import read_poisonous_ids
from fungiclef.errors import UserError
from fungiclef.evaluation.answers import Answers, predict_top_k
from fungiclef.evaluation.evaluate import (
    VALIDATION_TOP_K,
    ValidationPredictions,
    align_validation_predictions,
    compute_report,
    validate_submission,
)
from fungiclef.evaluation.submission import (
    Submission,
    align_class_ids,
    read_ground_truth,
    read_recorded_class_names,
    read_submission,
)
from fungiclef.log import with_console_logging
from fungiclef.scores import Scores

logger = logging.getLogger(__name__)

type PredictionSource = ScoresSource | Answers | pd.DataFrame
"""A submission, or scores, whose top classes count as their predictions."""

# Above this fraction of differing labels, two validation sets come from different datasets.
_MAX_LABEL_MISMATCH_FRACTION = 0.5


@with_console_logging
def evaluate(
    entry: PredictionSource,
    rival: PredictionSource | None = None,
    *,
    truth: DataSource | None = None,
    data: DataSource | None = None,
    poison: StrPath | None = None,
    metric: str | None = None,
) -> dict[str, Any]:
    """Compute the metrics of a set of predictions, and optionally compare it with another. See docs/evaluation.md.

    Without `truth`, runs and scores are evaluated on their validation labels, and a submission file's format is
    validated.

    Args:
        entry: A submission (file, DataFrame or `Answers`), `Scores`, a scores file or a run.
        rival: A second set of predictions, for a paired comparison with `entry`.
        truth: The ground truth: a solution file, a DataFrame or labeled data.
        data: The dataset that supplies the poison list, the default metric and the expected format.
        poison: A poison list, which the metrics of tracks 2 and 3 require.
        metric: The metric of the confidence interval and of the comparison.

    Returns:
        Each metric by name, the 95% `interval` of `metric`, a `comparison` if `rival` is given, and the `protocol`
        that defines the metrics: "competition" with `truth`, else "closed-set". The metrics are those of `entry`,
        which the comparison calls A.

    Example:
        >>> fungiclef.evaluate("submissions/a.csv", truth="solution.csv")["macro_f1"]
        >>> fungiclef.evaluate("runs/a", "runs/b")["comparison"]
    """
    sources = [entry] if rival is None else [entry, rival]
    dataset = None if data is None else open_dataset(data)
    scores_sources = [source for source in sources if _is_scores_source(source)]
    if truth is not None:
        report = _evaluate_on_ground_truth(sources, truth, dataset, poison, metric)
    elif len(scores_sources) == len(sources):
        report = _evaluate_on_validation(scores_sources, poison, metric)
    elif rival is None and isinstance(entry, str | PathLike):
        return validate_submission(Path(entry), dataset)
    else:
        raise UserError("Scoring a submission requires --truth. Only runs and scores files contain labels.")
    if rival is not None:
        report["comparison"] |= {"A": _get_source_name(entry, "entry"), "B": _get_source_name(rival, "rival")}
    return report


def _get_source_name(source: PredictionSource, default: str) -> str:
    return str(source) if isinstance(source, str | PathLike) else default


def _evaluate_on_ground_truth(
    sources: list[PredictionSource],
    ground_truth_source: DataSource,
    dataset: Dataset | None,
    poison_path: StrPath | None,
    metric: str | None,
) -> dict[str, Any]:
    if not isinstance(ground_truth_source, pd.DataFrame | Dataset):
        ground_truth_source = Path(ground_truth_source)
    ground_truth = read_ground_truth(ground_truth_source)

    predictions = []  # per source: (num_observations, top_k)
    class_names: dict[int, str] = {}
    for source in sources:
        submission, source_class_names = _read_predictions(source)
        if class_names and source_class_names and class_names != source_class_names and not submission.class_names:
            # The second source assigns different class ids than the first, so its classes are matched by name.
            submission = replace(submission, class_names=source_class_names)
        class_names = class_names or source_class_names
        ground_truth, submission = align_class_ids(ground_truth, submission, class_names)
        class_names = class_names or dict(ground_truth.class_names)  # the second source must not remap the targets
        name = source if isinstance(source, str | PathLike) else "The submission"
        predictions.append(submission.get_predictions(ground_truth.observation_ids, name))

    poisonous_ids = _get_poisonous_ids(dataset, class_names) if dataset else None
    if poison_path:
        poisonous_ids = read_poisonous_ids(Path(poison_path), ground_truth.class_names or class_names)
    if metric is None and dataset and poisonous_ids is not None:
        metric = dataset.edition.metric
    is_ranked_submission = predictions[0].shape[1] > 1 and not _is_scores_source(sources[0])
    metric = metric or ("recall_at_5" if is_ranked_submission else "macro_f1")

    targets = ground_truth.predictions[:, 0]
    other_predictions = predictions[1] if len(predictions) > 1 else None
    report = compute_report(
        metric, targets, predictions[0], other_predictions, ground_truth.observation_ids, poisonous_ids
    )
    return report | {"protocol": "competition"}


def _get_poisonous_ids(dataset: Dataset, class_names: dict[int, str]) -> set[int] | None:
    """Return the dataset's poisonous classes as ids of `class_names`, or as the dataset's ids if that has no names."""
    if not any(class_names.values()):
        return dataset.poisonous_ids
    class_index = ClassIndex.from_ids(class_names, class_names.values())
    is_poisonous = resolve_poison_flags(dataset, class_index)
    return None if is_poisonous is None else set(np.array(class_index.ids)[is_poisonous].tolist())


def _evaluate_on_validation(
    sources: list[ScoresSource], poison_path: StrPath | None, metric: str | None
) -> dict[str, Any]:
    models = []
    for source in sources:
        scores = open_validation_scores(source)[0]  # one collection each, because their classes may differ
        if scores.trained_on is not None and scores.trained_on.any():
            logger.warning(
                f"The model was trained on {scores.trained_on.sum():,} of these images, so its metrics are optimistic."
            )
        models.append(ValidationPredictions.from_scores(scores))

    first, *others = align_validation_predictions(models)
    if not len(first):
        raise UserError("The scores have no validation observation of a known class in common.")
    if others and (others[0].targets != first.targets).mean() > _MAX_LABEL_MISMATCH_FRACTION:
        raise UserError("The two scores have different labels for most observations, so they are not of the same data.")
    if poison_path:
        first = replace(first, poisonous_ids=read_poisonous_ids(Path(poison_path), first.class_index.names_by_id))
    return first.compute_report(metric or first.metric, *others)


def _read_predictions(source: Any) -> tuple[Submission, dict[int, str]]:
    """Return the predictions of a `PredictionSource`, and the class names of their ids if those are known."""
    if isinstance(source, Answers):
        return source.submission, source.scores.species
    if isinstance(source, pd.DataFrame):
        return read_submission(source), {}
    if _is_scores_source(source):
        scores = open_test_scores(source)[0]
        return predict_top_k(scores, VALIDATION_TOP_K), scores.species
    return read_submission(Path(source)), read_recorded_class_names(Path(source))


def _is_scores_source(source: PredictionSource) -> TypeGuard[ScoresSource]:
    if isinstance(source, str | PathLike):
        return Path(source).is_dir() or Path(source).suffix == ".npz"
    return isinstance(source, Scores)
