"""Per-class offsets of the unknown log-odds: a model is systematically more confident in some classes."""

import numpy as np
import pandas as pd

from fungiclef.decision.open_set.examples import OpenSetExamples

_PSEUDO_COUNTS = (0.25, 1, 4)  # candidate strengths of the shrinkage toward an offset of 0
_MIN_SEPARATION_RATIO = 1.3


def fit_class_offsets(
    examples: OpenSetExamples, log_odds: np.ndarray, num_classes: int
) -> tuple[np.ndarray, np.ndarray]:
    """Estimate each class's offset as the shrunken mean residual of its correctly classified examples.

    All offsets are 0 unless subtracting them increases the separation of the unknown examples by a factor of
    `_MIN_SEPARATION_RATIO`.

    Returns:
        The offsets, `(num_classes,)`, and `log_odds` minus the leave-one-group-out offset of each predicted class.
    """
    offsets = np.zeros(num_classes)
    is_correct = examples.predicted_indices == examples.targets
    if not is_correct.any():
        return offsets, log_odds

    residuals = is_correct * (log_odds - log_odds[is_correct].mean())
    statistics = pd.DataFrame({"sum": residuals, "count": is_correct.astype(int)})
    by_class = statistics.groupby(examples.predicted_indices)
    by_class_and_group = statistics.groupby([examples.predicted_indices, examples.groups])
    out_of_group = by_class.transform("sum") - by_class_and_group.transform("sum")
    class_totals = by_class.sum().reindex(range(num_classes), fill_value=0)

    best_log_odds = log_odds
    best_separation = _MIN_SEPARATION_RATIO * abs(_compute_separation(log_odds, examples.is_unknown))
    for pseudo_count in _PSEUDO_COUNTS:
        candidate = log_odds - (out_of_group["sum"] / (out_of_group["count"] + pseudo_count)).to_numpy()
        separation = _compute_separation(candidate, examples.is_unknown)
        if separation > best_separation:
            offsets = (class_totals["sum"] / (class_totals["count"] + pseudo_count)).to_numpy(copy=True)
            best_log_odds = candidate
            best_separation = separation
    return offsets, best_log_odds


def _compute_separation(log_odds: np.ndarray, is_unknown: np.ndarray) -> float:
    """Return the unknown minus the known mean, in units of the known examples' mean absolute deviation."""
    known = log_odds[~is_unknown]
    deviation = np.abs(known - np.median(known)).mean()
    return (log_odds[is_unknown].mean() - known.mean()) / (deviation + 1e-9)
