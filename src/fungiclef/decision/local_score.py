"""The local estimate: the competition metric of a decision on validation observations."""

from collections.abc import Callable
from functools import partial

import numpy as np

from fungiclef.class_index import UNKNOWN
from fungiclef.competition import metrics
from fungiclef.config.schema import StrictModel
from fungiclef.errors import UserError
from fungiclef.scores import Scores


class LocalScore(StrictModel):
    """A local estimate with its 95% bootstrap interval."""

    metric: str
    score: float
    interval: tuple[float, float]
    observations: int
    """The number of observations that were scored."""
    unknown_auroc: float | None = None

    def __str__(self) -> str:
        low, high = self.interval
        return f"{self.metric} {self.score:.3f} (95%: {low:.3f} to {high:.3f}) on {self.observations} observations"


def get_targets_and_groups(scores: Scores) -> tuple[np.ndarray, np.ndarray]:
    """Return each observation's target class index (-1 for unknown) and its group of correlated observations.

    Raises:
        UserError: If `scores` has no labels.
    """
    if scores.labels is None:
        raise UserError(f"{scores.get_name('The scores file')} has no labels to fit on. Use a run's val.npz.")
    image_indices = scores.observations.first_image_indices
    targets = scores.class_index.encode_labels(scores.labels[image_indices])
    groups = np.arange(len(image_indices)) if scores.groups is None else scores.groups[image_indices]
    return targets, groups


def create_local_metric(
    metric: str, scores: Scores, class_indices: np.ndarray, open_set: bool = True
) -> tuple[Callable[[np.ndarray], float], np.ndarray]:
    """Return the local estimate as a function of sample weights, and the bootstrap group of each weighted observation.

    Args:
        metric: A key of `metrics.METRICS`. Macro-F1 is averaged over the classes that have a validation target.
        scores: Labeled validation scores.
        class_indices: The predictions as indices into `scores.class_ids` or -1, `(num_observations, top_k)`.
        open_set: Whether the decision may predict unknown. If not, the observations of withheld classes are excluded:
            the test set has none, and they could only be misclassified.
    """
    targets, groups = get_targets_and_groups(scores)
    is_known = targets != UNKNOWN
    if is_known.any() and (not open_set or metrics.METRICS[metric].needs_ranks):
        targets = targets[is_known]
        class_indices = class_indices[is_known]
        groups = groups[is_known]
    poisonous_indices = [] if scores.poisonous is None else np.flatnonzero(scores.poisonous).tolist()
    compute_score = partial(
        metrics.compute_metric, metric, targets, class_indices, poisonous_indices, target_classes_only=True
    )
    return compute_score, groups


def compute_local_score(
    metric: str, validation: Scores, class_indices: np.ndarray, unknown_scores: np.ndarray | None, open_set: bool = True
) -> LocalScore:
    """Return the local estimate, and the AUROC of `unknown_scores`. See `create_local_metric` for the arguments."""
    compute_score, groups = create_local_metric(metric, validation, class_indices, open_set)
    targets, _ = get_targets_and_groups(validation)
    is_unknown = targets == UNKNOWN
    unknown_auroc = None
    if unknown_scores is not None and 0 < is_unknown.sum() < len(is_unknown):
        unknown_auroc = metrics.compute_auroc(is_unknown, unknown_scores)
    return LocalScore(
        metric=metric,
        score=compute_score(np.ones(len(groups))),
        interval=metrics.compute_bootstrap_interval(compute_score, groups, metrics.get_metric_bounds(metric)),
        observations=len(groups),
        unknown_auroc=unknown_auroc,
    )
