"""Expected-F1 maximization: the joint predictions for a table that maximize its expected macro-F1.

The unknown class has the index `num_classes`, and counts in the macro average like any other class.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from fungiclef.decision.functional import find_top_k
from fungiclef.decision.serialization import StoredModel, stored_as

DEFAULT_TOP_K = 8
_NUM_SWEEPS = 4
_SUPPORT_SMOOTHING = 0.5  # a class's true support is uncertain, which matters most where it is near zero


@dataclass(frozen=True)
class TopKProbabilities:
    """The sparse form of a table's probabilities, which is all that prediction needs.

    Attributes:
        class_indices: The `k` most probable classes in descending order, then unknown, `(num_observations, k + 1)`.
        probabilities: Their probabilities, `(num_observations, k + 1)`.
        expected_support: The expected number of observations of each class, `(num_classes + 1,)`.
    """

    class_indices: np.ndarray
    probabilities: np.ndarray
    expected_support: np.ndarray

    @classmethod
    def from_dense(cls, probabilities: np.ndarray, k: int = DEFAULT_TOP_K) -> Self:
        """Reduce `probabilities`, `(num_observations, num_classes + 1)`."""
        unknown_indices = np.full(len(probabilities), probabilities.shape[1] - 1)
        class_indices = np.column_stack([find_top_k(probabilities[:, :-1], k), unknown_indices])
        return cls(
            class_indices=class_indices,
            probabilities=np.take_along_axis(probabilities, class_indices, axis=1),
            expected_support=probabilities.sum(0, dtype=float),
        )

    @classmethod
    def from_blocks(cls, blocks: list[Self], order: np.ndarray) -> Self:
        """Concatenate `blocks`, and permute the rows by `order`."""
        return cls(
            class_indices=np.concatenate([block.class_indices for block in blocks])[order],
            probabilities=np.concatenate([block.probabilities for block in blocks])[order],
            expected_support=np.sum([block.expected_support for block in blocks], 0),
        )

    @property
    def top_indices(self) -> np.ndarray:
        """The most probable known class of each observation."""
        return self.class_indices[:, 0]

    @property
    def top_probabilities(self) -> np.ndarray:
        return self.probabilities[:, 0]

    @property
    def unknown_probabilities(self) -> np.ndarray:
        return self.probabilities[:, -1]

    def get_probabilities(self, class_indices: np.ndarray) -> np.ndarray:
        """Return the probability of one class per observation, or 0 where that class is not in the top k."""
        return (self.probabilities * (self.class_indices == class_indices[:, None])).sum(1)


class F1Statistics(StoredModel):
    """A table's expected sufficient statistics for per-class F1. Each list has `num_classes + 1` entries."""

    support: list[float] = stored_as("class_sizes")
    prediction_counts: list[float] = stored_as("answers")
    true_positives: list[float] = stored_as("hits")

    @classmethod
    def from_predictions(cls, top_k: TopKProbabilities, class_indices: np.ndarray) -> Self:
        size = len(top_k.expected_support)
        probabilities = top_k.get_probabilities(class_indices)
        return cls(
            support=top_k.expected_support.tolist(),
            prediction_counts=np.bincount(class_indices, minlength=size).astype(float).tolist(),
            true_positives=np.bincount(class_indices, weights=probabilities, minlength=size).tolist(),
        )

    def add_weighted(self, other: Self, weight: float) -> Self:
        """Return `self + weight * other`."""
        sums = {name: np.array(values) + weight * np.array(getattr(other, name)) for name, values in self}
        return type(self)(**{name: values.tolist() for name, values in sums.items()})


def maximize_expected_f1(
    top_k: TopKProbabilities,
    allow_unknown: bool = True,
    background: F1Statistics | None = None,
    background_weight: float = 1,
) -> np.ndarray:
    """Maximize the table's expected macro-F1 by coordinate ascent over the observations.

    A prediction gains most in a class with few predictions, and an uncertain one costs least as unknown. The first
    prediction of a class that may be absent risks adding an F1 of zero to the macro average.

    Args:
        top_k: The table's probabilities.
        allow_unknown: Whether the unknown class may be predicted.
        background: Observations that are scored together with the table, and whose predictions are fixed.
        background_weight: The factor for the counts in `background`.

    Returns:
        Class indices, `(num_observations,)`.
    """
    statistics = F1Statistics.from_predictions(top_k, top_k.top_indices)
    if background:
        statistics = statistics.add_weighted(background, background_weight)
    # The inner loop works on scalars, for which lists are faster than arrays.
    true_positives = statistics.true_positives
    prediction_counts = statistics.prediction_counts
    support = [size + _SUPPORT_SMOOTHING for size in statistics.support]
    absence_probabilities = np.exp(-np.array(statistics.support)).tolist()  # of a Poisson count

    def compute_gain(candidate: tuple[int, float]) -> float:
        index, probability = candidate
        denominator = support[index] + prediction_counts[index]
        f1_gain = 2 * ((true_positives[index] + probability) / (denominator + 1) - true_positives[index] / denominator)
        zero_f1_probability = absence_probabilities[index] * max(0, 1 - prediction_counts[index])
        return f1_gain - macro_f1 * zero_f1_probability

    allowed = slice(None if allow_unknown else -1)
    class_indices = top_k.class_indices[:, allowed].tolist()
    probabilities = top_k.probabilities[:, allowed].tolist()
    predictions = list(zip(top_k.top_indices.tolist(), top_k.top_probabilities.tolist(), strict=True))
    # Sweeping in order of confidence makes the result independent of the row order.
    row_order = np.argsort(-top_k.top_probabilities, kind="stable").tolist()
    for _ in range(_NUM_SWEEPS):
        scored_class_count = np.where(prediction_counts, 1, 1 - np.array(absence_probabilities)).sum()
        class_f1 = 2 * np.array(true_positives) / np.add(support, prediction_counts)
        macro_f1 = float(class_f1.sum() / scored_class_count)
        for row in row_order:
            index, probability = predictions[row]
            true_positives[index] -= probability
            prediction_counts[index] -= 1
            predictions[row] = max(zip(class_indices[row], probabilities[row], strict=True), key=compute_gain)
            index, probability = predictions[row]
            true_positives[index] += probability
            prediction_counts[index] += 1
    return np.array([index for index, _ in predictions])
