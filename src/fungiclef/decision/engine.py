"""The interface of the three decision engines, and the rejection threshold that they have in common.

The engines are `policy.Policy`, `rules.WinnerEngine` and `rules.EntropyRule`.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field

import numpy as np
from scipy.special import logit

from fungiclef.competition.editions import Edition
from fungiclef.decision.functional import softmax
from fungiclef.scores import Scores

DEFAULT_REJECT_FRACTION = 0.025  # the 2022 winner rejected about 1,500 of 59,420 observations
MAX_UNKNOWN_PROBABILITY = 0.5  # not fitted, because validation may hold fewer unknowns than the test table
MIN_TABLE_SIZE = 100
"""A table with fewer observations is too small to estimate statistics from. It uses those of a reference table."""
MAX_PROBABILITY_SCORE_NAME = "max class probability"

_PERCENTILE_LEVELS = np.linspace(0, 1, 101)
_CONFIDENCE_EPSILON = 1e-4


@dataclass(frozen=True)
class DecisionResult:
    """The predictions for one table. The arrays have one row per observation with a readable image.

    Attributes:
        observation_ids: `(num_observations,)`.
        predictions: Class ids, or -1 for unknown, `(num_observations, top_k)`.
        confidence: The score of the first prediction, on the scale of `top_scores`.
        top_scores: The score of the top known class, whether or not it is predicted.
        unknown_scores: Larger where the class is more likely to be unknown.
        score_name: The quantity that `top_scores` and `threshold` measure.
        threshold: The rejection threshold on `top_scores`, if one was used.
        warnings: Messages that every user should see.
        details: Diagnostics for tuning the decision.
        precision: The probability that the first prediction is correct, if it was calibrated on validation scores.
    """

    observation_ids: np.ndarray
    predictions: np.ndarray
    confidence: np.ndarray
    top_scores: np.ndarray
    unknown_scores: np.ndarray
    score_name: str
    threshold: float | None = None
    warnings: list[str] = field(default_factory=list)
    details: list[str] = field(default_factory=list)
    precision: np.ndarray | None = None


class DecisionEngine(ABC):
    """Converts an ensemble's per-image scores to per-observation predictions."""

    @abstractmethod
    def predict(self, scores: Scores, edition: Edition) -> DecisionResult:
        """Return the predictions in the format of `edition`: its number of ranks, and -1 only in an open set."""

    def predict_proba(self, scores: Scores) -> np.ndarray:
        """Return `(num_observations, num_classes + 1)` probabilities, with the unknown class last.

        The default is the softmax of the mean logits, and 0 for the unknown class.
        """
        probabilities = softmax(scores.observations.mean_pool(scores.logits))
        return np.column_stack([probabilities, np.zeros(len(probabilities), np.float32)])

    def convert_confidence_to_logit(self, confidence: np.ndarray) -> np.ndarray:
        """Map `DecisionResult.confidence` to an unbounded scale. The default is for probabilities."""
        return logit(np.clip(confidence, _CONFIDENCE_EPSILON, 1 - _CONFIDENCE_EPSILON))


def compute_percentiles(values: np.ndarray) -> list[float]:
    """Return the percentiles 0 to 100, which a decision stores for `compute_reject_threshold`."""
    return np.quantile(values, _PERCENTILE_LEVELS).tolist()


def compute_reject_threshold(
    values: np.ndarray, reject_fraction: float, reference_percentiles: list[float] | None = None
) -> float:
    """Return the threshold that `reject_fraction` of `values` do not exceed, or -inf if that rounds to no value.

    For fewer than `MIN_TABLE_SIZE` values, it is interpolated from `reference_percentiles` if they are given.
    """
    if reference_percentiles and len(values) < MIN_TABLE_SIZE and 0 < reject_fraction < 1:
        return float(np.interp(reject_fraction, _PERCENTILE_LEVELS, reference_percentiles))
    reject_count = round(reject_fraction * len(values))
    return float(np.sort(values)[reject_count - 1]) if reject_count else -np.inf
