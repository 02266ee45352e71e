"""The training set of the open-set calibrator: weighted examples of known and unknown classes."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from fungiclef.class_index import UNKNOWN
from fungiclef.decision.open_set.scores import OpenSetScores, ScoreInputs, compute_scores

_MIN_SIMULATED_PRIOR = 0.05
_MAX_IMAGE_COUNT_STRATUM = 3
_STRATUM_PSEUDO_COUNT = 5


@dataclass(frozen=True)
class OpenSetExamples:
    """Labeled open-set scores. Every array has the shape `(num_examples,)`.

    Attributes:
        scores: The values of each available score function.
        targets: Class indices, or -1 for an unknown class.
        predicted_indices: The top class of the mean logits.
        sample_weight: Their weighted unknown fraction is the prior that the calibrator learns.
        groups: Examples with equal values are assigned to the same fold.
    """

    scores: OpenSetScores
    targets: np.ndarray
    predicted_indices: np.ndarray
    sample_weight: np.ndarray
    groups: np.ndarray

    @classmethod
    def from_validation(
        cls, inputs: ScoreInputs, targets: np.ndarray, groups: np.ndarray, image_counts: np.ndarray
    ) -> Self:
        """Use the validation observations, weighted so that being unknown is independent of the image count.

        Withheld classes come from the training table, whose observations may have more images than the others.
        """
        is_unknown = targets < 0
        prior = is_unknown.mean()
        strata = np.minimum(image_counts, _MAX_IMAGE_COUNT_STRATUM)
        unknown_counts = np.bincount(strata, weights=is_unknown) + _STRATUM_PSEUDO_COUNT * prior
        stratum_priors = unknown_counts / (np.bincount(strata) + _STRATUM_PSEUDO_COUNT)
        propensities = stratum_priors[strata]
        return cls(
            scores=compute_scores(inputs),
            targets=targets,
            predicted_indices=inputs.predicted_indices,
            sample_weight=np.where(is_unknown, prior / propensities, (1 - prior) / (1 - propensities)),
            groups=groups,
        )

    @classmethod
    def from_masked_targets(cls, logits: np.ndarray, targets: np.ndarray, groups: np.ndarray) -> Self:
        """Use each known observation twice: unchanged, and as a simulated unknown with its target logit masked."""
        known_rows = np.flatnonzero(targets >= 0)
        known_count = len(known_rows)
        masked_logits = logits[known_rows]
        masked_logits[np.arange(known_count), targets[known_rows]] = masked_logits.min(1)
        inputs = ScoreInputs(np.concatenate([logits[known_rows], masked_logits]))
        prior = max(float(np.mean(targets < 0)), _MIN_SIMULATED_PRIOR)
        return cls(
            scores=compute_scores(inputs),
            targets=np.concatenate([targets[known_rows], np.full(known_count, UNKNOWN)]),
            predicted_indices=inputs.predicted_indices,
            sample_weight=np.repeat([1 - prior, prior], known_count),
            groups=np.tile(groups[known_rows], 2),
        )

    def __len__(self) -> int:
        return len(self.targets)

    @property
    def is_unknown(self) -> np.ndarray:
        return self.targets < 0
