"""Minimum-Bayes-risk predictions for the cost metrics, track1 to track4."""

import numpy as np

from fungiclef.competition import metrics

_TRACK2_ERROR_COST = 1e-4  # track2 ignores the species, so this only breaks ties in favor of the most probable one


def minimize_expected_cost(
    probabilities: np.ndarray, metric: str, is_poisonous: np.ndarray, allow_unknown: bool = True
) -> np.ndarray:
    """Return the class index with the lowest Bayes risk for each observation, `(num_observations,)`.

    Args:
        probabilities: `(num_observations, num_classes + 1)`. Index `num_classes` is the unknown class.
        metric: "track1", "track2", "track3" or "track4".
        is_poisonous: `(num_classes,)`.
        allow_unknown: Whether the unknown class may be predicted.
    """
    risks = _compute_risks(probabilities, metric, is_poisonous)
    if not allow_unknown:
        risks = risks[:, :-1]
    return risks.argmin(1)


def _compute_risks(probabilities: np.ndarray, metric: str, is_poisonous: np.ndarray) -> np.ndarray:
    """Return the expected cost of each possible prediction, in the shape of `probabilities`."""
    error_probabilities = 1 - probabilities
    if metric == "track1":
        return error_probabilities
    if metric == "track4":
        unknown_probability = probabilities[:, -1:]
        risks = error_probabilities + (metrics.MISSED_UNKNOWN_COST - 1) * unknown_probability
        risks[:, -1:] = metrics.FALSE_UNKNOWN_COST * (1 - unknown_probability)
        return risks
    is_poisonous = np.append(is_poisonous, False)  # the metric treats the unknown class as edible
    poison_probability = probabilities[:, is_poisonous].sum(1, keepdims=True)
    poison_risks = np.where(
        is_poisonous, metrics.EDIBLE_COST * (1 - poison_probability), metrics.POISON_COST * poison_probability
    )
    error_cost = 1 if metric == "track3" else _TRACK2_ERROR_COST
    return poison_risks + error_probabilities * error_cost
