"""Metric reports, closed-set validation, and the format check of submissions. See docs/evaluation.md."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd

from fungiclef.class_index import UNKNOWN, ClassIndex
from fungiclef.competition import metrics
from fungiclef.competition.editions import get_edition_from_origin, load_editions
from fungiclef.data.annotations import to_string_array
from fungiclef.data.dataset import Dataset
from fungiclef.data.sample_submission import read_submission_header
from fungiclef.decision.rules import PooledLogits
from fungiclef.errors import UserError, format_items
from fungiclef.evaluation.submission import Submission, read_recorded_class_names, read_submission
from fungiclef.scores import Scores

VALIDATION_TOP_K = 5
VALIDATION_PROTOCOL = "closed-set"


def compute_report(
    metric: str,
    targets: np.ndarray,
    predictions: np.ndarray,
    other_predictions: np.ndarray | None,
    groups: np.ndarray,
    poisonous_ids: Collection[int] | None,
    target_classes_only: bool = False,
) -> dict[str, Any]:
    """Return all metrics, a confidence interval for `metric`, and a paired comparison with `other_predictions`.

    Args:
        metric: The primary metric, a key of `METRICS`.
        targets: (num_observations,), class ids.
        predictions: (num_observations, k), class ids, best first. The comparison calls them A.
        other_predictions: The same for B, or None for no comparison.
        groups: (num_observations,), the clusters of the bootstrap.
        poisonous_ids: None if there is no poison list.
        target_classes_only: See `compute_macro_f1`.

    Returns:
        The result of `compute_all_metrics`, with the keys `metric`, `interval`, `observations` and, if there are
        `other_predictions`, `comparison`.
    """
    score, interval = metrics.compute_metric_with_interval(
        metric, targets, predictions, groups, poisonous_ids, target_classes_only
    )
    report: dict[str, Any] = metrics.compute_all_metrics(targets, predictions, poisonous_ids, target_classes_only)
    report |= {metric: score, "metric": metric, "interval": interval, "observations": len(targets)}
    if other_predictions is None:
        return report

    def compute_score(ranking: np.ndarray, sample_weight: np.ndarray | None = None) -> float:
        return metrics.compute_metric(metric, targets, ranking, poisonous_ids or (), sample_weight, target_classes_only)

    def compute_difference(sample_weight: np.ndarray) -> float:
        return compute_score(other_predictions, sample_weight) - compute_score(predictions, sample_weight)

    # A paired bootstrap: both are scored on the same resamples, which cancels their common sampling noise.
    low, high = metrics.compute_bootstrap_interval(compute_difference, groups)
    if low <= 0 <= high:
        verdict = "too close to call"
    elif (low > 0) != metrics.is_cost(metric):
        verdict = "B beats A"
    else:
        verdict = "A beats B"
    other_score = compute_score(other_predictions)
    report["comparison"] = {
        "score": other_score,
        "difference": other_score - score,
        "interval": (low, high),
        "verdict": verdict,
    }
    return report


@dataclass(frozen=True)
class ValidationPredictions:
    """Closed-set predictions: the top classes of the mean logits, for the observations of trained classes.

    Macro-F1 is averaged over the target classes only. A class that is excluded from training, or is too rare to have
    a validation observation, does not count.

    Attributes:
        observation_ids: (num_observations,).
        targets: (num_observations,), class ids.
        predictions: (num_observations, k), class ids, best first.
        groups: (num_observations,), the clusters of the bootstrap.
        class_index: The classes that the ids refer to.
        poisonous_ids: None if the scores have no poison list.
        metric: The default primary metric.
    """

    observation_ids: np.ndarray
    targets: np.ndarray
    predictions: np.ndarray
    groups: np.ndarray
    class_index: ClassIndex
    poisonous_ids: set[int] | None
    metric: str

    @classmethod
    def from_scores(cls, scores: Scores) -> Self:
        """Pool labeled scores by observation. Raise UserError if they have no labels."""
        if scores.labels is None:
            raise UserError(f"There are no labels in {scores.get_name()}. Pass --truth.")
        first_images = scores.observations.first_image_indices
        is_ranking_task = get_edition_from_origin(scores.origin).top_k > 1
        all_observations = cls(
            observation_ids=scores.observations.ids,
            targets=scores.labels[first_images],
            predictions=predict_top_class_ids(scores),
            groups=np.arange(len(first_images)) if scores.groups is None else scores.groups[first_images],
            class_index=scores.class_index,
            poisonous_ids=None if scores.poisonous is None else set(scores.class_ids[scores.poisonous].tolist()),
            # Never a track's cost, which rewards a cost-sensitive decision and would misjudge argmax predictions.
            metric="recall_at_5" if is_ranking_task else "macro_f1",
        )
        trained_ids = scores.class_ids if scores.class_counts is None else scores.class_ids[scores.class_counts > 0]
        return all_observations.take(np.flatnonzero(np.isin(all_observations.targets, trained_ids)))

    def __len__(self) -> int:
        return len(self.targets)

    def compute_metrics(self) -> dict[str, float]:
        """Return `macro_f1`, and the accuracies `top1` and `top3`."""
        is_correct = self.predictions == self.targets[:, None]
        return {
            "macro_f1": metrics.compute_macro_f1(self.targets, self.predictions[:, 0], target_classes_only=True),
            "top1": float(is_correct[:, 0].mean()),
            "top3": float(is_correct[:, :3].any(1).mean()),
        }

    def compute_report(self, metric: str, other: "ValidationPredictions | None" = None) -> dict[str, Any]:
        """Return every competition metric, an interval for `metric`, and a paired comparison with `other`."""
        report = compute_report(
            metric,
            self.targets,
            self.predictions,
            None if other is None else other.predictions,
            self.groups,
            self.poisonous_ids,
            target_classes_only=True,
        )
        return report | {"protocol": VALIDATION_PROTOCOL}

    def take(self, rows: np.ndarray) -> Self:
        """Return the observations at the indices `rows`."""
        return replace(
            self,
            observation_ids=self.observation_ids[rows],
            targets=self.targets[rows],
            predictions=self.predictions[rows],
            groups=self.groups[rows],
        )

    def align_classes(self, class_index: ClassIndex) -> Self:
        """Return these predictions under the class ids of `class_index`."""
        translate = partial(class_index.translate_labels, source=self.class_index)
        poisonous_ids = self.poisonous_ids
        if poisonous_ids:
            poisonous_ids = set(translate(np.array(list(poisonous_ids))).tolist())
        return replace(
            self,
            targets=translate(self.targets),
            predictions=translate(self.predictions),
            class_index=class_index,
            poisonous_ids=poisonous_ids,
        )


def align_validation_predictions(models: Sequence[ValidationPredictions]) -> list[ValidationPredictions]:
    """Restrict the models to their common validation observations, in one order and with one class numbering.

    A class that any model's poison list marks is poisonous for all.
    """
    common_ids = pd.Index(models[0].observation_ids)
    for model in models[1:]:
        common_ids = common_ids.intersection(model.observation_ids)
    class_index = reduce(ClassIndex.extend, [model.class_index for model in models])
    aligned_models = []
    for model in models:
        rows = pd.Index(model.observation_ids).get_indexer(common_ids)
        aligned_models.append(model.take(rows).align_classes(class_index))
    poison_lists = [model.poisonous_ids for model in aligned_models if model.poisonous_ids is not None]
    poisonous_ids = set.union(*poison_lists) if poison_lists else None
    return [replace(model, poisonous_ids=poisonous_ids) for model in aligned_models]


def predict_top_class_ids(scores: Scores) -> np.ndarray:
    """Return each observation's best class ids by mean logit, (num_observations, VALIDATION_TOP_K)."""
    return scores.class_ids[PooledLogits.from_scores(scores, VALIDATION_TOP_K).top_indices]


def compute_validation_metrics(scores: Scores, per_image: bool = False) -> dict[str, float]:
    """Return the closed-set `macro_f1`, `top1` and `top3` of labeled scores, or {} if no label is a trained class.

    Args:
        scores: The logits and labels of each image.
        per_image: Score each image by itself instead of each observation by its mean logits. The keys then have
            the prefix `image_`.
    """
    if per_image:
        image_metrics = compute_validation_metrics(replace(scores, observation_ids=scores.image_ids))
        return {f"image_{name}": value for name, value in image_metrics.items()}
    predictions = ValidationPredictions.from_scores(scores)
    return predictions.compute_metrics() if len(predictions) else {}


def format_validation_metrics(values: Mapping[str, float]) -> str:
    """Format the result of `compute_validation_metrics` as a log line."""
    return f"{VALIDATION_PROTOCOL} validation: " + "  ".join(f"{name} {value:.4f}" for name, value in values.items())


def validate_submission(path: Path, dataset: Dataset | None = None) -> dict[str, Any]:
    """Check the header and the number of ranks of a submission and, given a `dataset`, its observations and classes.

    Returns:
        `valid` (always True), the number of `observations`, and the names of the `editions` that have this header.

    Raises:
        UserError: If the submission is invalid.
    """
    submission = read_submission(path)
    header = list(read_submission_header(path))
    if dataset:
        expected_headers = {dataset.edition.name: list(dataset.submission_header)}
    else:
        expected_headers = {name: list(edition.submission_columns) for name, edition in load_editions().items()}
    edition_names = [name for name, expected_header in expected_headers.items() if expected_header == header]
    if not edition_names:
        valid_headers = dict.fromkeys(",".join(expected_header) for expected_header in expected_headers.values())
        raise UserError(f"{path} has the header {','.join(header)}. Expected {' or '.join(valid_headers)}.")

    rank_count = submission.predictions.shape[1]
    top_k = load_editions()[edition_names[0]].top_k
    if rank_count > top_k:
        raise UserError(f"{path} has {rank_count} class ids for an observation, but the edition allows {top_k}.")

    if dataset:
        observation_ids = dataset.get_table(dataset.inference_split)["observation"].drop_duplicates()
        submission.get_predictions(to_string_array(observation_ids), path)  # raises if the observations differ
        if "train" in dataset.splits:
            _check_class_ids(submission, path, dataset)
    return {"valid": True, "observations": len(submission.predictions), "editions": edition_names}


def _check_class_ids(submission: Submission, path: Path, dataset: Dataset) -> None:
    """Raise UserError if a predicted id is not in `dataset`, or the record shows that it means another species."""
    classes = dataset.classes
    predicted_ids = set(np.unique(submission.remap_class_ids(dataset.class_names).predictions).tolist())
    invalid_ids = predicted_ids - {UNKNOWN, metrics.NO_PREDICTION, *classes.ids}
    if invalid_ids:
        raise UserError(f"{path} predicts class ids that the data lacks: {format_items(sorted(invalid_ids))}.")
    if submission.class_names:
        return

    recorded_names = read_recorded_class_names(path)
    class_indices = ClassIndex.from_ids(recorded_names, recorded_names.values()).find_indices(classes.index)
    renumbered_names = [
        name
        for (class_id, name), index in zip(recorded_names.items(), class_indices, strict=True)
        if index >= 0 and classes.ids[index] != class_id
    ]
    if renumbered_names:
        raise UserError(
            f"{path} was created for data with other class ids for {format_items(renumbered_names)}. "
            "Run infer.py on this data."
        )
