"""Temperature scaling (Guo et al., 2017), generalized to a weighted sum of several logit terms.

A *term* is one model's logits or one logit adjustment. The weights minimize the validation log loss. With a single
term, the weight is the inverse temperature.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from fungiclef.decision.functional import find_top_k, safe_log, softmax
from fungiclef.decision.significance import assign_group_folds, is_significant_improvement

MIN_KNOWN_GROUPS = 12
"""Nothing is fitted on fewer validation groups of known classes."""
MIN_TERM_WEIGHT = 1e-6
"""Keeps the predictions of an uninformative model from collapsing to ties."""

_NUM_CANDIDATES = 96
_MAX_OBSERVATIONS = 4000  # enough for a dozen weights
_L2_PENALTY = 1e-4  # keeps the weights finite when every prediction is correct


@dataclass(frozen=True)
class TopKCandidates:
    """Validation observations of known classes, each restricted to its target class and its hardest negatives.

    The methods take terms of shape `(num_rows, num_candidates)`, as `gather` returns them.

    Attributes:
        rows: Indices of the selected observations, `(num_rows,)`.
        class_indices: The candidate classes, `(num_rows, num_candidates)`. The target is at index 0.
        sample_weight: Class-balancing weights with a mean of 1, `(num_rows,)`.
        folds: Cross-validation fold indices, `(num_rows,)`.
    """

    rows: np.ndarray
    class_indices: np.ndarray
    sample_weight: np.ndarray
    folds: np.ndarray

    @classmethod
    def from_logits(cls, logits: np.ndarray, targets: np.ndarray, groups: np.ndarray, class_balance: float) -> Self:
        """Select the candidates.

        Args:
            logits: Ranks the negative classes, `(num_observations, num_classes)`.
            targets: Class indices, or -1 for an unknown class, `(num_observations,)`.
            groups: Observations with equal values are assigned to the same fold, `(num_observations,)`.
            class_balance: The exponent of the inverse class frequency: 0 weights observations equally, 1 classes.
        """
        rows = np.flatnonzero(targets >= 0)
        if len(rows) > _MAX_OBSERVATIONS:
            rows = np.sort(np.random.default_rng(0).choice(rows, _MAX_OBSERVATIONS, replace=False))
        # Rare classes often have no validation target. As negatives only, they would bias the fit against rarity.
        target_classes, target_indices, class_sizes = np.unique(targets[rows], return_inverse=True, return_counts=True)
        ranking_logits = logits[np.ix_(rows, target_classes)]
        ranking_logits[np.arange(len(rows)), target_indices] = np.inf
        sample_weight = class_sizes[target_indices] ** -float(class_balance)
        return cls(
            rows=rows,
            class_indices=target_classes[find_top_k(ranking_logits, _NUM_CANDIDATES)],
            sample_weight=sample_weight / sample_weight.mean(),
            folds=assign_group_folds(groups[rows]),
        )

    def gather(self, logits: np.ndarray) -> np.ndarray:
        """Reduce `(num_observations, num_classes)` to a float64 term of shape `(num_rows, num_candidates)`."""
        return logits[self.rows[:, None], self.class_indices].astype(np.float64)

    def fit_weights(self, terms: Sequence[np.ndarray], allow_negative: Sequence[bool] | None = None) -> np.ndarray:
        """Return the maximum-likelihood weight of each term: non-negative, unless `allow_negative` is set for it."""
        return _minimize_log_loss(np.stack(terms), self.sample_weight, allow_negative)

    def cross_validate(self, terms: Sequence[np.ndarray], allow_negative: Sequence[bool] | None = None) -> np.ndarray:
        """Return each row's weighted log loss under term weights fitted on the other folds, `(num_rows,)`."""
        stacked_terms = np.stack(terms)
        losses = np.zeros(len(self.rows))
        weights = None
        for fold in np.unique(self.folds):
            is_test = self.folds == fold
            is_train = is_test if is_test.all() else ~is_test
            weights = _minimize_log_loss(
                stacked_terms[:, is_train], self.sample_weight[is_train], allow_negative, initial_weights=weights
            )
            probabilities = softmax(np.tensordot(weights, stacked_terms[:, is_test], 1))
            losses[is_test] = -safe_log(probabilities[:, 0])
        return losses * self.sample_weight

    def compute_calibrated_losses(self, logits: np.ndarray) -> np.ndarray:
        """Return the out-of-fold log losses of `logits`, `(num_observations, num_classes)`, at a fitted temperature."""
        return self.cross_validate([self.gather(logits)])

    def fit_sparse_weights(self, terms: Sequence[np.ndarray]) -> np.ndarray:
        """Return the maximum-likelihood weights of the terms that forward selection keeps, and 0 for the others."""
        selected = self._select_terms(terms)
        weights = np.zeros(len(terms))
        weights[selected] = self.fit_weights([terms[index] for index in selected])
        weights[selected[0]] = max(weights[selected[0]], MIN_TERM_WEIGHT)
        return weights

    def _select_terms(self, terms: Sequence[np.ndarray]) -> list[int]:
        """Add terms greedily while the out-of-fold log loss improves significantly. Return their indices."""
        if len(terms) == 1:
            return [0]
        selected: list[int] = []
        remaining = list(range(len(terms)))
        baseline_losses = None
        while remaining:
            selected_terms = [terms[index] for index in selected]
            losses = {index: self.cross_validate([*selected_terms, terms[index]]) for index in remaining}
            best_index = min(remaining, key=lambda index: losses[index].mean())
            if baseline_losses is not None and not is_significant_improvement(baseline_losses, losses[best_index]):
                break
            selected.append(best_index)
            remaining.remove(best_index)
            baseline_losses = losses[best_index]
        return selected


def _minimize_log_loss(
    terms: np.ndarray,
    sample_weight: np.ndarray,
    allow_negative: Sequence[bool] | None,
    initial_weights: np.ndarray | None = None,
) -> np.ndarray:
    """Return the weights of `terms`, `(num_terms, num_rows, num_candidates)`. The target is candidate 0."""
    from scipy.optimize import minimize  # slow to import, and not needed for prediction

    sample_weight = sample_weight / sample_weight.sum()
    std = terms.std(2).mean(1) + 1e-9
    standardized_terms = terms / std[:, None, None]

    def compute_loss_and_gradient(weights: np.ndarray) -> tuple[float, np.ndarray]:
        probabilities = softmax(np.tensordot(weights, standardized_terms, 1))
        loss = -sample_weight @ safe_log(probabilities[:, 0]) + _L2_PENALTY * weights @ weights
        residuals = probabilities
        residuals[:, 0] -= 1
        gradient = np.tensordot(standardized_terms, residuals * sample_weight[:, None], 2) + 2 * _L2_PENALTY * weights
        return loss, gradient

    bounds = [(None if is_signed else 0, None) for is_signed in allow_negative or [False] * len(terms)]
    start = np.zeros(len(terms)) if initial_weights is None else initial_weights * std
    result = minimize(
        compute_loss_and_gradient, start, jac=True, method="L-BFGS-B", bounds=bounds, options={"ftol": 1e-6}
    )
    return result.x / std
