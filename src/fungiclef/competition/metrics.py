"""The competition's metrics over observations, and their bootstrap confidence intervals.

`targets` are class ids of shape (num_observations,). `predictions` are class ids of shape (num_observations, k), best
first, unless a function says otherwise.

AUROC comes from scikit-learn. Macro-F1 does not, because the bootstrap and the threshold search evaluate it hundreds
of times, and `f1_score` validates and encodes its input on each call. The tests check it against `f1_score`. Accuracy,
precision and recall are one masked mean each, which takes less time than importing scikit-learn.
"""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import partial

import numpy as np
import pandas as pd

from fungiclef.class_index import UNKNOWN
from fungiclef.errors import UserError, get_registered

NO_PREDICTION = -2  # pads a ranking that has fewer than k classes

POISON_COST = 100.0  # a poisonous species predicted as edible
EDIBLE_COST = 1.0  # an edible species predicted as poisonous
MISSED_UNKNOWN_COST = 10.0  # an unknown species predicted as known
FALSE_UNKNOWN_COST = 0.1  # a known species predicted as unknown

_NUM_BOOTSTRAP_SAMPLES = 400
_Z_95 = 1.96


def compute_macro_f1(
    targets: np.ndarray,
    predictions: np.ndarray,
    sample_weight: np.ndarray | None = None,
    target_classes_only: bool = False,
) -> float:
    """Return the mean F1 over the union of the target and predicted classes. UNKNOWN counts as a class.

    Args:
        targets: (num_observations,).
        predictions: (num_observations,).
        sample_weight: (num_observations,).
        target_classes_only: Average over the target classes only, as validation does. A class without a target has an
            F1 of 0 if it is ever predicted and an undefined one otherwise, so it says nothing about the model.
    """
    class_indices, class_ids = pd.factorize(np.concatenate([targets, predictions]))
    target_indices, predicted_indices = np.split(class_indices, 2)
    if sample_weight is None:
        sample_weight = np.ones(len(targets))
    is_correct = target_indices == predicted_indices
    true_positives = np.bincount(target_indices, sample_weight * is_correct, len(class_ids))
    support = np.bincount(target_indices, sample_weight, len(class_ids))
    predicted_counts = np.bincount(predicted_indices, sample_weight, len(class_ids))
    denominators = support + predicted_counts
    is_averaged = support > 0 if target_classes_only else denominators > 0
    return float(np.mean(2 * true_positives[is_averaged] / denominators[is_averaged]))


def compute_auroc(is_unknown: np.ndarray, unknown_scores: np.ndarray) -> float:
    """Return the AUROC of unknown detection, for scores that are larger for unknown observations."""
    from sklearn.metrics import roc_auc_score  # slow to import

    return float(roc_auc_score(is_unknown, unknown_scores))


def _compute_top1_errors(targets: np.ndarray, predictions: np.ndarray, _: Collection[int]) -> np.ndarray:
    return (targets != predictions[:, 0]).astype(float)


def _compute_poison_costs(targets: np.ndarray, predictions: np.ndarray, poisonous_ids: Collection[int]) -> np.ndarray:
    is_poisonous = np.isin(targets, list(poisonous_ids))
    is_predicted_poisonous = np.isin(predictions[:, 0], list(poisonous_ids))
    is_false_negative = is_poisonous & ~is_predicted_poisonous
    is_false_positive = ~is_poisonous & is_predicted_poisonous
    return POISON_COST * is_false_negative + EDIBLE_COST * is_false_positive


def _compute_error_and_poison_costs(
    targets: np.ndarray, predictions: np.ndarray, poisonous_ids: Collection[int]
) -> np.ndarray:
    errors = _compute_top1_errors(targets, predictions, poisonous_ids)
    return errors + _compute_poison_costs(targets, predictions, poisonous_ids)


def _compute_open_set_costs(targets: np.ndarray, predictions: np.ndarray, _: Collection[int]) -> np.ndarray:
    top1 = predictions[:, 0]
    error_costs = np.select([targets == UNKNOWN, top1 == UNKNOWN], [MISSED_UNKNOWN_COST, FALSE_UNKNOWN_COST], 1)
    return error_costs * (targets != top1)


def _is_in_top5(targets: np.ndarray, predictions: np.ndarray, _: Collection[int]) -> np.ndarray:
    return (predictions[:, :5] == targets[:, None]).any(1)


@dataclass(frozen=True)
class Metric:
    """An entry of `METRICS`.

    Attributes:
        per_observation: Maps (targets, predictions, poisonous_ids) to the (num_observations,) values whose mean is the
            metric. None for macro-F1, which is not a mean over observations.
        is_cost: Whether lower is better.
        needs_poison_list: Whether the metric is undefined without a list of poisonous classes.
        needs_ranks: Whether it is undefined for top-1 predictions.
    """

    per_observation: Callable[[np.ndarray, np.ndarray, Collection[int]], np.ndarray] | None
    is_cost: bool = False
    needs_poison_list: bool = False
    needs_ranks: bool = False


METRICS = {
    "macro_f1": Metric(None),
    "track1": Metric(_compute_top1_errors, is_cost=True),
    "track2": Metric(_compute_poison_costs, is_cost=True, needs_poison_list=True),
    "track3": Metric(_compute_error_and_poison_costs, is_cost=True, needs_poison_list=True),
    "track4": Metric(_compute_open_set_costs, is_cost=True),
    "recall_at_5": Metric(_is_in_top5, needs_ranks=True),
}


def get_metric(name: str) -> Metric:
    """Return the entry of `METRICS`, or raise a UserError that lists the valid names."""
    return get_registered(name, METRICS, "metric")


def is_cost(metric: str) -> bool:
    """Return True if lower values of `metric` are better."""
    return get_metric(metric).is_cost


def get_metric_bounds(metric: str) -> tuple[float, float]:
    """Return the lowest and highest possible value of `metric`."""
    return (0, np.inf) if is_cost(metric) else (0, 1)


def compute_costs(
    metric: str, targets: np.ndarray, predictions: np.ndarray, poisonous_ids: Collection[int] = ()
) -> np.ndarray:
    """Return each observation's cost under a track's metric, for top-1 `predictions` of shape (num_observations,)."""
    per_observation = METRICS[metric].per_observation
    assert per_observation is not None, f"{metric} is not a mean over observations"
    return per_observation(targets, predictions[:, None], poisonous_ids)


def compute_metric(
    metric: str,
    targets: np.ndarray,
    predictions: np.ndarray,
    poisonous_ids: Collection[int] = (),
    sample_weight: np.ndarray | None = None,
    target_classes_only: bool = False,
) -> float:
    """Return the value of one metric in `METRICS`. `target_classes_only` applies to macro-F1."""
    per_observation = METRICS[metric].per_observation
    if per_observation is None:
        return compute_macro_f1(targets, predictions[:, 0], sample_weight, target_classes_only)
    return float(np.average(per_observation(targets, predictions, poisonous_ids), weights=sample_weight))


def compute_all_metrics(
    targets: np.ndarray,
    predictions: np.ndarray,
    poisonous_ids: Collection[int] | None,
    target_classes_only: bool = False,
) -> dict[str, float | None]:
    """Return every metric in `METRICS`, the known-class accuracy, and the precision and recall of UNKNOWN.

    A metric that is undefined for these inputs is None.
    """
    values: dict[str, float | None] = {}
    for name, metric in METRICS.items():
        lacks_poison_list = metric.needs_poison_list and poisonous_ids is None
        lacks_ranks = metric.needs_ranks and predictions.shape[1] == 1
        if lacks_poison_list or lacks_ranks:
            values[name] = None
        else:
            values[name] = compute_metric(name, targets, predictions, poisonous_ids or (), None, target_classes_only)

    is_correct = targets == predictions[:, 0]
    masks = {
        "known_accuracy": targets != UNKNOWN,
        "unknown_precision": predictions[:, 0] == UNKNOWN,
        "unknown_recall": targets == UNKNOWN,
    }
    for name, mask in masks.items():
        values[name] = float(is_correct[mask].mean()) if mask.any() else None
    return values


def compute_metric_with_interval(
    metric: str,
    targets: np.ndarray,
    predictions: np.ndarray,
    groups: np.ndarray,
    poisonous_ids: Collection[int] | None,
    target_classes_only: bool = False,
) -> tuple[float, tuple[float, float]]:
    """Return the value of `metric` and its 95% confidence interval. Observations of one group are resampled together.

    Raises:
        UserError: If `metric` is unknown, or needs a poison list and `poisonous_ids` is None.
    """
    if get_metric(metric).needs_poison_list and poisonous_ids is None:
        raise UserError(f"The metric {metric} needs a poison list. Pass --poison poison_status_list.csv.")
    statistic = partial(
        compute_metric, metric, targets, predictions, poisonous_ids or (), target_classes_only=target_classes_only
    )
    return statistic(), compute_bootstrap_interval(statistic, groups, get_metric_bounds(metric))


def compute_bootstrap_interval(
    statistic: Callable[[np.ndarray], float], groups: np.ndarray, bounds: tuple[float, float] = (-np.inf, np.inf)
) -> tuple[float, float]:
    """Return a 95% confidence interval from a cluster bootstrap with a fixed seed.

    Resampling drops rare classes, which biases macro-F1. The interval is therefore not a percentile interval, but the
    bootstrap standard error around the statistic of the full sample.

    Args:
        statistic: A function of the sample weights, (num_observations,).
        groups: (num_observations,), the cluster of each observation.
        bounds: The interval is clipped to this range.
    """
    _, group_indices = np.unique(groups, return_inverse=True)
    num_groups = group_indices.max() + 1
    rng = np.random.default_rng(0)
    replicates = []
    for _ in range(_NUM_BOOTSTRAP_SAMPLES):
        group_counts = np.bincount(rng.integers(num_groups, size=num_groups), minlength=num_groups)
        replicates.append(statistic(group_counts[group_indices]))
    estimate = statistic(np.ones(len(group_indices)))
    low, high = np.clip(estimate + np.std(replicates) * np.array([-_Z_95, _Z_95]), *bounds)
    return float(low), float(high)
