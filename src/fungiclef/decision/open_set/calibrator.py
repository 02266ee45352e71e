"""The calibrator that maps open-set scores to the probability of an unknown class."""

from typing import Literal, Self

import numpy as np
import pandas as pd
from scipy.special import expit, logit

from fungiclef.config.schema import StrictModel
from fungiclef.decision.logistic import fit_logistic_regression
from fungiclef.decision.open_set.class_offsets import fit_class_offsets
from fungiclef.decision.open_set.examples import OpenSetExamples
from fungiclef.decision.open_set.label_shift import LabelShift, estimate_label_shift, reweight_by_rarity
from fungiclef.decision.open_set.scores import SCORE_FUNCTIONS, OpenSetScores, ScoreInputs, compute_scores
from fungiclef.decision.significance import assign_group_folds
from fungiclef.errors import UserError

_L2_PENALTY = 3
_TRANSFER_QUANTILES = np.linspace(0.025, 0.975, 20)


class OpenSetCalibrator(StrictModel):
    """A logistic regression on open-set scores, with non-negative coefficients and a monotonic prior correction."""

    coefficients: dict[Literal[*SCORE_FUNCTIONS], float] = {}  # type: ignore[valid-type]
    intercept: float
    class_offsets: list[float] = []
    """Subtracted from the log-odds, by predicted class."""
    withheld_indices: list[int] = []
    """The classes that were unknown in validation, and that a model learned afterwards."""
    corrections: list[tuple[float, float]] = []
    """Knots (log-odds, correction) of the piecewise linear term that adapts the log-odds to the test distribution."""

    @classmethod
    def fit(cls, examples: OpenSetExamples, rows: np.ndarray | slice = slice(None)) -> Self:
        """Fit the regression on all of `examples.scores`, using the examples selected by `rows`."""
        features = np.empty((len(examples), len(examples.scores)))
        for index, values in enumerate(examples.scores.values()):
            features[:, index] = values
        slopes, intercept = fit_logistic_regression(
            features[rows], examples.is_unknown[rows], examples.sample_weight[rows], _L2_PENALTY
        )
        coefficients = {name: slope for name, slope in zip(examples.scores, slopes, strict=True) if slope}
        return cls(coefficients=coefficients, intercept=intercept)

    @classmethod
    def cross_validate(cls, examples: OpenSetExamples) -> tuple[float, float]:
        """Return the out-of-fold AUROC of the regression, and its standard error over the unknown examples."""
        folds = assign_group_folds(examples.groups)
        is_unknown = examples.is_unknown
        # DeLong's placement values: the fraction of the fold's known examples that have a lower score.
        placements = np.full(len(examples), 0.5)
        for fold in np.unique(folds):
            log_odds = cls.fit(examples, folds != fold)._combine_scores(examples.scores, len(examples))
            is_known_in_fold = (folds == fold) & ~is_unknown
            is_unknown_in_fold = (folds == fold) & is_unknown
            if is_known_in_fold.any():
                comparisons = (np.sign(log_odds[is_unknown_in_fold, None] - log_odds[is_known_in_fold]) + 1) / 2
                known_weights = examples.sample_weight[is_known_in_fold]
                placements[is_unknown_in_fold] = np.average(comparisons, axis=1, weights=known_weights)
        placements = placements[is_unknown]
        weights = examples.sample_weight[is_unknown]
        auroc = np.average(placements, weights=weights)
        standard_error = np.linalg.norm(weights * (placements - auroc)) / weights.sum()
        return float(auroc), float(standard_error)

    def predict_proba(self, inputs: ScoreInputs) -> np.ndarray:
        """Return each observation's probability of being unknown, in float64 so that saturation causes no ties.

        Raises:
            UserError: If `inputs` lacks an array that a fitted score function needs.
        """
        return expit(self._apply_corrections(self._compute_log_odds(inputs)))

    def adapt(self, examples: OpenSetExamples, training_counts: np.ndarray, test: ScoreInputs | None) -> LabelShift:
        """Fit the class offsets and the label-shift correction, and return the estimate for `test`.

        Args:
            examples: Those given to `fit`.
            training_counts: Training images, `(num_models, num_classes)`. It has no rows if no model reports them.
            test: The unlabeled table to adapt to. Without one, the prior stays that of `examples`.
        """
        log_odds = self._combine_scores(examples.scores, len(examples))
        offsets, log_odds = fit_class_offsets(examples, log_odds, num_classes=training_counts.shape[1])
        self.class_offsets = offsets.tolist()
        self.withheld_indices = np.flatnonzero((training_counts == 0).any(0)).tolist()

        test_log_odds = np.zeros(0)
        sample_weight = examples.sample_weight
        if test:
            self._align_withheld_classes(test)
            test_log_odds = self._compute_log_odds(test)
            if len(training_counts):
                sample_weight = reweight_by_rarity(examples, test.predicted_indices, training_counts.max(0))
        shift = estimate_label_shift(log_odds, examples.is_unknown, sample_weight, test_log_odds)
        self.corrections = shift.corrections
        return shift

    def set_prior(self, examples: OpenSetExamples, prior: float) -> None:
        """Replace the label-shift correction by the constant that moves the prior of `examples` to `prior`."""
        fitted_prior = np.average(examples.is_unknown, weights=examples.sample_weight)
        self.corrections = [(0, float(logit(prior) - logit(fitted_prior)))]

    def transfer(self, source: ScoreInputs, target: ScoreInputs) -> None:
        """Match the log-odds of `target` to those of `source`, by class and then by quantile.

        Both describe the same observations: `source` by the fitted models, and `target` by their successors.
        """
        predicted_indices = target.predicted_indices
        is_comparable = ~np.isin(predicted_indices, self.withheld_indices)  # those were unknown to the source
        if not is_comparable.any():
            return
        source_log_odds = self._compute_log_odds(source)
        source_quantiles = np.quantile(self._apply_corrections(source_log_odds)[is_comparable], _TRANSFER_QUANTILES)

        changes = pd.Series(self._compute_log_odds(target) - source_log_odds)[is_comparable]
        by_class = (changes - changes.median()).groupby(predicted_indices[is_comparable])
        shrunken_changes = by_class.median() * by_class.size() / (by_class.size() + 1)
        offset_changes = shrunken_changes.reindex(range(target.logits.shape[1]), fill_value=0).to_numpy()
        self.class_offsets = np.add(self.class_offsets or 0, offset_changes).tolist()
        self._align_withheld_classes(target)

        target_quantiles = np.quantile(self._compute_log_odds(target)[is_comparable], _TRANSFER_QUANTILES)
        corrections = source_quantiles - target_quantiles
        self.corrections = list(zip(target_quantiles.tolist(), corrections.tolist(), strict=True))

    def _combine_scores(self, scores: OpenSetScores, row_count: int) -> np.ndarray:
        log_odds = np.full(row_count, self.intercept)
        for name, coefficient in self.coefficients.items():
            log_odds += coefficient * scores[name]
        return log_odds

    def _compute_log_odds(self, inputs: ScoreInputs) -> np.ndarray:
        """Return the log-odds after the class offsets and before the corrections."""
        scores = compute_scores(inputs, self.coefficients)
        missing_names = sorted(self.coefficients.keys() - scores.keys())
        if missing_names:
            raise UserError(f"The decision was fitted on {', '.join(missing_names)}, which these scores lack.")
        log_odds = self._combine_scores(scores, len(inputs.logits))
        if self.class_offsets:
            log_odds -= np.array(self.class_offsets)[inputs.predicted_indices]
        return log_odds

    def _apply_corrections(self, log_odds: np.ndarray) -> np.ndarray:
        if not self.corrections:
            return log_odds
        knots, corrections = np.transpose(self.corrections)
        return log_odds + np.interp(log_odds, knots, corrections)

    def _align_withheld_classes(self, test: ScoreInputs) -> None:
        """Give the withheld classes the median log-odds of the others: validation did not measure their offsets."""
        is_withheld = np.isin(test.predicted_indices, self.withheld_indices)
        if 0 < is_withheld.sum() < len(is_withheld):
            log_odds = self._compute_log_odds(test)
            offsets = np.array(self.class_offsets)
            offsets[self.withheld_indices] += np.median(log_odds[is_withheld]) - np.median(log_odds[~is_withheld])
            self.class_offsets = offsets.tolist()
