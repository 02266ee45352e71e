"""Grouped cross-validation folds, and the significance tests that decide whether a fitted part is enabled."""

from collections.abc import Callable

import numpy as np

NUM_FOLDS = 3
_MIN_LOSS_REDUCTION = 1e-3
_NUM_BOOTSTRAP_SAMPLES = 100


def assign_group_folds(groups: np.ndarray) -> np.ndarray:
    """Return a deterministic fold index for each row. All rows of a group get the same fold."""
    unique_groups, group_indices = np.unique(groups, return_inverse=True)
    group_folds = np.random.default_rng(0).permutation(len(unique_groups)) % NUM_FOLDS
    return group_folds[group_indices]


def is_significant_improvement(
    baseline_losses: np.ndarray, candidate_losses: np.ndarray, min_z_score: float = 1.0
) -> bool:
    """Return True if the mean paired loss reduction exceeds `min_z_score` standard errors and is not negligible."""
    reductions = baseline_losses - candidate_losses
    standard_error = reductions.std() / np.sqrt(len(reductions))
    return bool(reductions.mean() > max(_MIN_LOSS_REDUCTION, min_z_score * standard_error))


def bootstrap_statistic(statistic: Callable[[np.ndarray], float], num_groups: int) -> tuple[float, float]:
    """Return a statistic that is not a mean over rows, such as macro-F1, and its cluster-bootstrap standard error.

    Args:
        statistic: Computes the value from group weights, `(num_groups,)`.
        num_groups: The number of groups to resample.
    """
    probabilities = np.full(num_groups, 1 / num_groups)
    resampled_weights = np.random.default_rng(0).multinomial(num_groups, probabilities, _NUM_BOOTSTRAP_SAMPLES)
    value = statistic(np.ones(num_groups))
    standard_error = float(np.std([statistic(weights) for weights in resampled_weights]))
    return value, standard_error
