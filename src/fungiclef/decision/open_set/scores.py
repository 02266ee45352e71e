"""Open-set score functions. A larger score always means that the class is more likely to be unknown."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np
from scipy.special import logsumexp

from fungiclef.decision.functional import safe_log, softmax

_MARGIN_CLASS_COUNT = 10

type OpenSetScores = dict[str, np.ndarray]


@dataclass(frozen=True)
class ScoreInputs:
    """The arrays that score functions read, with one row per observation. None marks an unavailable array.

    Attributes:
        logits: Temperature-scaled mean logits, `(num_observations, num_classes)`.
        adjusted_logits: The logits after pooling, logit adjustment and metadata priors.
        prototype_distances: A probe's minimum cosine distance to a class prototype, `(num_observations,)`.
        knn_distances: The mean cosine distance to the k nearest neighbors in the training set, `(num_observations,)`.
    """

    logits: np.ndarray
    adjusted_logits: np.ndarray | None = None
    prototype_distances: np.ndarray | None = None
    knn_distances: np.ndarray | None = None

    @property
    def predicted_indices(self) -> np.ndarray:
        return self.logits.argmax(1)


def compute_margin(logits: np.ndarray) -> np.ndarray:
    """Return each row's max logit minus the mean of its `_MARGIN_CLASS_COUNT` largest logits."""
    k = min(_MARGIN_CLASS_COUNT, logits.shape[1])
    top_logits = np.partition(logits, -k, axis=1)[:, -k:]
    return top_logits.max(1) - top_logits.mean(1)


def _compute_entropy(inputs: ScoreInputs) -> np.ndarray | None:
    if inputs.adjusted_logits is None:
        return None
    probabilities = softmax(inputs.adjusted_logits)
    return -np.einsum("ij,ij->i", probabilities, safe_log(probabilities))


SCORE_FUNCTIONS: dict[str, Callable[[ScoreInputs], np.ndarray | None]] = {
    "max_logit": lambda inputs: -inputs.logits.max(1),  # Hendrycks et al., 2022
    "margin": lambda inputs: -compute_margin(inputs.logits),
    "energy": lambda inputs: -logsumexp(inputs.logits, 1),  # Liu et al., 2020
    "entropy": _compute_entropy,
    "prototype_distance": lambda inputs: inputs.prototype_distances,
    "knn_distance": lambda inputs: inputs.knn_distances,  # Sun et al., 2022
}


def compute_scores(inputs: ScoreInputs, names: Iterable[str] = SCORE_FUNCTIONS) -> OpenSetScores:
    """Return the scores in `names` whose inputs are available."""
    scores = {name: SCORE_FUNCTIONS[name](inputs) for name in names}
    return {name: values for name, values in scores.items() if values is not None}
