"""Answers chosen for their expected macro-F1."""

from functools import cached_property
from typing import TYPE_CHECKING, Literal

import numpy as np

from fungiclef.competition.metrics import macro_f1
from fungiclef.decision.expected import Candidates, Tally, best_for_macro_f1
from fungiclef.decision.gate import FOLDS, gain_with_error, group_folds
from fungiclef.decision.local_score import truth_and_groups
from fungiclef.decision.parts.base import Beliefs, Part
from fungiclef.decision.rejection import MAX_UNKNOWN_PROBABILITY, SMALL_TABLE

if TYPE_CHECKING:
    from fungiclef.decision.fit import Fit
    from fungiclef.decision.policy import Policy

_THRESHOLDS = np.linspace(0, 0.6, 13)
_ENOUGH_PER_CLASS = 3


class Expected(Part):
    """Gives the table the answers with the best expected macro-F1.

    Switched off, the answer is the likeliest class, unless it falls under a fitted threshold or unknown is likelier.
    """

    name: Literal["expected"] = "expected"
    large_table: Tally | None = None
    """Stands in for the rest of a table that is too small to show how large each class is."""

    @classmethod
    def fit(cls, fit: "Fit") -> None:
        if fit.policy.metric != "macro_f1":
            return
        # Which photos are drawn moves macro-F1 by about as much as this part does, so the draws are averaged.
        contests = [_Contest(beliefs, fit.policy) for beliefs in fit.beliefs_by_draw()]
        gained, standard_error = gain_with_error(
            lambda weights: float(np.mean([contest.gain(weights) for contest in contests])), len(set(fit.groups))
        )
        measured = f"macro-F1 {gained:+.3f} ± {standard_error:.3f} against a threshold"
        if gained > standard_error:
            fit.policy.parts.append(cls())
            fit.note(cls, f"on ({measured})")
        else:
            _set_thresholds(fit.policy, contests)
            fit.note(cls, f"off ({measured}); the threshold is {fit.policy.min_probability:.2f}")

    @classmethod
    def leave_off(cls, fit: "Fit") -> None:
        if fit.policy.metric == "macro_f1":
            _set_thresholds(fit.policy, [_Contest(beliefs, fit.policy) for beliefs in fit.beliefs_by_draw()])

    def answers(self, candidates: Candidates, may_reject: bool) -> np.ndarray:
        if self.large_table is None:
            return best_for_macro_f1(candidates, may_reject)
        enough = max(SMALL_TABLE, _ENOUGH_PER_CLASS * len(candidates.class_sizes))
        enough = min(enough, round(sum(self.large_table.answers)))
        share_missing = max(0, 1 - len(candidates.columns) / enough)
        return best_for_macro_f1(candidates, may_reject, self.large_table, share_missing)

    def remember(self, candidates: Candidates, may_reject: bool) -> None:
        self.large_table = Tally.of(candidates, best_for_macro_f1(candidates, may_reject))


class _Contest:
    """Both ways to answer, among the classes that could be held out: an answer in any other could only be wrong."""

    def __init__(self, beliefs: Beliefs, policy: "Policy") -> None:
        truth, groups = truth_and_groups(beliefs.scores)
        present = np.unique(truth[truth >= 0])
        self._unknown_column = len(present)
        self._truth = np.where(truth >= 0, np.searchsorted(present, truth), self._unknown_column)
        self._group_numbers = np.unique(groups, return_inverse=True)[1]
        self._may_reject = policy.may_reject
        probabilities = beliefs.probabilities()
        self._top_probability = probabilities[:, :-1].max(1)
        known, unknown = probabilities[:, present], probabilities[:, -1:]
        known *= (1 - unknown) / (known.sum(1, keepdims=True) + 1e-30)
        self._candidates = Candidates.of(np.hstack([known, unknown]))

    def gain(self, group_weights: np.ndarray) -> float:
        """Of the expected-F1 answers over a threshold, in macro-F1."""
        weights = group_weights[self._group_numbers]
        return macro_f1(self._truth, self._by_expectation, weights) - macro_f1(self._truth, self._by_threshold, weights)

    def score_of_each_threshold(self, rows: np.ndarray | slice = slice(None)) -> list[float]:
        return [macro_f1(self._truth[rows], self._answers_above(threshold)[rows]) for threshold in _THRESHOLDS]

    @cached_property
    def _by_expectation(self) -> np.ndarray:
        return best_for_macro_f1(self._candidates, self._may_reject)

    @cached_property
    def _by_threshold(self) -> np.ndarray:
        """Each fold's threshold is chosen on the other folds."""
        folds = group_folds(self._group_numbers)
        best = [np.argmax(self.score_of_each_threshold(folds != fold)) for fold in range(FOLDS)]
        return self._answers_above(_THRESHOLDS[best][folds])

    def _answers_above(self, threshold: float | np.ndarray) -> np.ndarray:
        is_unsure = self._top_probability <= threshold
        seems_unknown = self._candidates.probabilities[:, -1] > MAX_UNKNOWN_PROBABILITY
        rejected = self._may_reject & (is_unsure | seems_unknown)
        return np.where(rejected, self._unknown_column, self._candidates.columns[:, 0])


def _set_thresholds(policy: "Policy", contests: list[_Contest]) -> None:
    scores = np.mean([contest.score_of_each_threshold() for contest in contests], 0)
    policy.min_probability = float(_THRESHOLDS[scores.argmax()])
    policy.max_unknown_probability = MAX_UNKNOWN_PROBABILITY
