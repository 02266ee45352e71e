"""The rule-based engines of the FungiCLEF 2022 and 2023 winners. Neither is fitted to labels.

The 2022 rules threshold the max mean logit, with exceptions for *hard-tail* classes (rare classes that the model never
predicts) and for observations with microscope images. The 2023 rule thresholds the entropy.
"""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from scipy.special import entr

from fungiclef.class_index import UNKNOWN
from fungiclef.competition.editions import Edition
from fungiclef.decision.engine import (
    DEFAULT_REJECT_FRACTION,
    MAX_PROBABILITY_SCORE_NAME,
    MIN_TABLE_SIZE,
    DecisionEngine,
    DecisionResult,
    compute_percentiles,
    compute_reject_threshold,
)
from fungiclef.decision.functional import softmax
from fungiclef.decision.serialization import StoredModel, stored_as
from fungiclef.errors import UserError, format_items
from fungiclef.scores import Scores

WINNER_OPTIONS = ("reject_share", "threshold", "slack", "margin", "single_photo_level", "hard_tail")
"""The options of `fungiclef.decide` that `WinnerRules` accepts."""
RULE_NAMES = (
    "hard-tail class in one image",
    "hard-tail class within the slack",
    "hard-tail class within the margin",
    "above the threshold",
    "one confident image",
    "unknown",
)

_MAX_LOGIT_SCORE_NAME = "max mean logit"
# In standard deviations of the max mean logit.
_DEFAULT_SLACK = 0.25
_DEFAULT_MARGIN = 0.4
_NUM_CLASSES_2023 = 1604


@dataclass(frozen=True)
class PooledLogits:
    """The top classes of each observation, under mean pooling and under max pooling of its images.

    Attributes:
        top_indices: The top classes of the mean logits, `(num_observations, k)`.
        top_logits: Their mean logits, `(num_observations, k)`.
        peak_indices: The class with the largest logit in any image, `(num_observations,)`.
        peak_logits: That logit, `(num_observations,)`.
        image_counts: `(num_observations,)`.
    """

    top_indices: np.ndarray
    top_logits: np.ndarray
    peak_indices: np.ndarray
    peak_logits: np.ndarray
    image_counts: np.ndarray

    @classmethod
    def from_scores(cls, scores: Scores, k: int = 3) -> Self:
        observations = scores.observations
        k = min(k, len(scores.class_ids))
        top_indices = np.empty((len(observations), k), int)
        top_logits = np.empty((len(observations), k))
        peak_indices = np.empty(len(observations), int)
        peak_logits = np.empty(len(observations))
        for rows, logits in observations.iter_blocks(scores.logits):  # (block_size, num_images, num_classes)
            block_rows = np.arange(len(rows))
            max_logits = logits.max(1)
            peak_indices[rows] = max_logits.argmax(1)
            peak_logits[rows] = max_logits[block_rows, peak_indices[rows]]
            mean_logits = logits.mean(1)
            for rank in range(k):  # for a small k, repeated argmax is faster than argpartition
                class_indices = mean_logits.argmax(1)
                top_indices[rows, rank] = class_indices
                top_logits[rows, rank] = mean_logits[block_rows, class_indices]
                mean_logits[block_rows, class_indices] = -np.inf
        return cls(top_indices, top_logits, peak_indices, peak_logits, observations.sizes)

    @property
    def max_mean_logits(self) -> np.ndarray:
        return self.top_logits[:, 0]


def predict_top_classes(scores: Scores, k: int) -> DecisionResult:
    """Return each observation's top `k` classes by mean logit. Both rule engines reduce to this in a closed set."""
    pooled = PooledLogits.from_scores(scores, k)
    return _create_max_logit_result(scores, pooled, scores.class_ids[pooled.top_indices])


class WinnerRules(StoredModel):
    """The constants of the 2022 rules. None is derived from the scores, so no default depends on the logit scale."""

    reject_fraction: float = stored_as("reject_share", default=DEFAULT_REJECT_FRACTION, ge=0, le=1)
    """Determines `threshold` if that is None."""
    threshold: float | None = None
    """An observation whose max mean logit does not exceed this is unknown."""
    slack: float | None = None
    """Lowers the threshold for hard-tail classes."""
    margin: float | None = None
    """A hard-tail class replaces the top class if its mean logit is less than this far below."""
    single_image_level: float | None = stored_as("single_photo_level", default=None)
    """A logit above this in one of several images prevents rejection."""
    hard_tail: list[int] | None = None
    """Class ids."""
    trust_small_tables: bool = False
    """Detect hard-tail classes in a table of any size. Only the migration of stored decisions sets it."""


class ReferenceStatistics(StoredModel):
    """The table statistics that determine the default `WinnerRules`. A large table's are stored for small tables."""

    percentiles: list[float]
    """Of the max mean logit."""
    std: float = stored_as("spread")
    """Of the max mean logit."""
    median_peak: float
    hard_tail: list[int] = []

    @classmethod
    def from_pooled(cls, pooled: PooledLogits) -> Self:
        return cls(
            percentiles=compute_percentiles(pooled.max_mean_logits),
            std=pooled.max_mean_logits.std(),
            median_peak=np.median(pooled.peak_logits),
        )


@dataclass(frozen=True)
class WinnerEngine(DecisionEngine):
    """Applies the 2022 winner's rules."""

    rules: WinnerRules
    reference: ReferenceStatistics | None = None

    def predict(self, scores: Scores, edition: Edition) -> DecisionResult:
        if not edition.open_set:
            return predict_top_classes(scores, edition.top_k)
        pooled = PooledLogits.from_scores(scores)
        rules = self.resolve_rules(pooled, scores)
        predictions, rule_indices = apply_rules(rules, pooled, scores.class_ids)
        warnings = []
        if rules.threshold == -np.inf and rules.reject_fraction:
            warnings.append(
                f"Cannot estimate a rejection threshold from {len(predictions)} observations. "
                "Pass validation scores with --val."
            )
        return _create_max_logit_result(
            scores,
            pooled,
            predictions[:, None],
            threshold=rules.threshold,
            warnings=warnings,
            details=_describe_rules(rules, pooled, scores.class_ids, predictions, rule_indices),
        )

    def convert_confidence_to_logit(self, confidence: np.ndarray) -> np.ndarray:
        return confidence

    def compute_reference(self, scores: Scores) -> ReferenceStatistics:
        """Return the statistics of `scores`, including its hard-tail classes."""
        pooled = PooledLogits.from_scores(scores)
        reference = ReferenceStatistics.from_pooled(pooled)
        reference.hard_tail = self.resolve_rules(pooled, scores).hard_tail or []
        return reference

    def resolve_rules(self, pooled: PooledLogits, scores: Scores) -> WinnerRules:
        """Return the rules with every None derived from the table, or from `reference` if the table is small.

        Raises:
            UserError: If `hard_tail` holds an id that is not a class of `scores`.
        """
        rules = self.rules
        observation_count = len(pooled.image_counts)
        if self.reference and observation_count < MIN_TABLE_SIZE:
            statistics = self.reference
        else:
            statistics = ReferenceStatistics.from_pooled(pooled)
        threshold = rules.threshold
        if threshold is None:
            percentiles = self.reference.percentiles if self.reference else None
            threshold = compute_reject_threshold(pooled.max_mean_logits, rules.reject_fraction, percentiles)
        defaults = {
            "threshold": threshold,
            "slack": _DEFAULT_SLACK * statistics.std,
            "margin": _DEFAULT_MARGIN * statistics.std,
            "single_image_level": max(threshold + statistics.std, statistics.median_peak),
            "hard_tail": [],
        }
        missing = {name: value for name, value in defaults.items() if getattr(rules, name) is None}
        resolved = rules.model_copy(update=missing)

        if rules.hard_tail is not None:
            invalid_ids = sorted(set(rules.hard_tail) - set(scores.class_ids.tolist()))
            if invalid_ids:
                raise UserError(
                    f"--hard-tail holds ids that are not classes of the scores: {format_items(invalid_ids)}."
                )
        elif rules.trust_small_tables or observation_count >= max(MIN_TABLE_SIZE, len(scores.class_ids)):
            predictions, _ = apply_rules(resolved, pooled, scores.class_ids)
            resolved.hard_tail = _find_hard_tail_classes(scores, predictions)
        elif self.reference:
            resolved.hard_tail = self.reference.hard_tail
        return resolved


def apply_rules(rules: WinnerRules, pooled: PooledLogits, class_ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Apply the first matching rule to each observation. `rules` must be resolved.

    Returns:
        The predicted class ids and the indices into `RULE_NAMES`, both `(num_observations,)`.
    """
    assert rules.threshold is not None and rules.slack is not None
    tail_threshold = rules.threshold - rules.slack
    is_tail_class = np.isin(class_ids, rules.hard_tail or [])
    is_tail = is_tail_class[pooled.top_indices]  # (num_observations, k)
    top_logits = pooled.top_logits
    top_indices = pooled.top_indices[:, 0]

    has_tail_peak = is_tail_class[pooled.peak_indices] & ~is_tail[:, 0] & (pooled.peak_logits > tail_threshold)
    has_tail_top = is_tail[:, 0] & (top_logits[:, 0] > tail_threshold)
    is_within_margin = top_logits[:, :1] - top_logits < rules.margin
    is_tail_runner_up = is_tail & ~is_tail[:, :1] & (top_logits > tail_threshold) & is_within_margin
    runner_up_indices = np.take_along_axis(pooled.top_indices, is_tail_runner_up.argmax(1)[:, None], axis=1)[:, 0]
    # Microscope images lower an observation's mean logits.
    has_confident_image = (pooled.image_counts > 1) & (pooled.peak_logits > rules.single_image_level)

    cases = [
        (has_tail_peak, pooled.peak_indices),
        (has_tail_top, top_indices),
        (is_tail_runner_up.any(1), runner_up_indices),
        (top_logits[:, 0] > rules.threshold, top_indices),
        (has_confident_image, pooled.peak_indices),
    ]
    conditions = [condition for condition, _ in cases]
    predictions = np.select(conditions, [class_ids[indices].astype(int) for _, indices in cases], UNKNOWN)
    rule_indices = np.select(conditions, range(len(cases)), len(cases))
    return predictions, rule_indices


class EntropyRule(StoredModel, DecisionEngine):
    """Applies the 2023 winner's rule. The limits are fractions of log(num_classes), so they suit any class count."""

    limit: float = 4 / np.log(_NUM_CLASSES_2023)
    """An observation whose entropy reaches this is unknown."""
    rare_limit: float = 6 / np.log(_NUM_CLASSES_2023)
    """Replaces `limit` where the top class is rare."""
    rare_fraction: float = stored_as("rare_share", default=37 / _NUM_CLASSES_2023)
    """The fraction of classes that are rare, in ascending order of training images."""
    reject_fraction: float | None = stored_as("reject_share", default=None, ge=0, le=1)
    """Reject this fraction of a table instead of applying the limits."""
    percentiles: list[float] = []
    """Of a large table's negative entropies. They convert `reject_fraction` to a limit for a small table."""

    def predict(self, scores: Scores, edition: Edition) -> DecisionResult:
        if not edition.open_set:
            return predict_top_classes(scores, edition.top_k)
        observations = scores.observations
        top_indices = np.empty(len(observations), int)
        top_probabilities = np.empty(len(observations))
        entropies = np.empty(len(observations))
        for rows, logits in observations.iter_blocks(scores.logits):
            probabilities = softmax(logits.mean(1))
            top_indices[rows] = probabilities.argmax(1)
            top_probabilities[rows] = probabilities.max(1)
            entropies[rows] = entr(probabilities).sum(1)

        limit, rare_limit = self._compute_limits(entropies, len(scores.class_ids))
        is_rejected = entropies >= np.where(self._compute_rare_mask(scores)[top_indices], rare_limit, limit)
        predictions = np.where(is_rejected, UNKNOWN, scores.class_ids[top_indices].astype(int))
        return DecisionResult(
            observations.ids,
            predictions=predictions[:, None],
            confidence=top_probabilities,
            top_scores=top_probabilities,
            unknown_scores=entropies,
            score_name=MAX_PROBABILITY_SCORE_NAME,
            details=[f"Entropy threshold: {limit:.2f} ({rare_limit:.2f} for rare classes)."],
        )

    def _compute_limits(self, entropies: np.ndarray, num_classes: int) -> tuple[float, float]:
        """Return the limits for common and for rare classes, in nats."""
        if self.reject_fraction is None:
            max_entropy = np.log(num_classes)
            return self.limit * max_entropy, self.rare_limit * max_entropy
        limit = -compute_reject_threshold(-entropies, self.reject_fraction, self.percentiles)
        return limit, limit

    def _compute_rare_mask(self, scores: Scores) -> np.ndarray:
        is_rare = np.zeros(len(scores.class_ids), bool)
        if scores.class_counts is not None:
            trained_indices = np.flatnonzero(scores.class_counts)
            names = np.array(scores.class_index.names)  # break ties independently of the class order
            order = np.lexsort((names[trained_indices], scores.class_counts[trained_indices]))
            rare_count = round(self.rare_fraction * len(is_rare))
            is_rare[trained_indices[order[:rare_count]]] = True
        return is_rare


def _create_max_logit_result(
    scores: Scores, pooled: PooledLogits, predictions: np.ndarray, **fields: Any
) -> DecisionResult:
    return DecisionResult(
        scores.observations.ids,
        predictions=predictions,
        confidence=pooled.max_mean_logits,
        top_scores=pooled.max_mean_logits,
        unknown_scores=-pooled.max_mean_logits,
        score_name=_MAX_LOGIT_SCORE_NAME,
        **fields,
    )


def _find_hard_tail_classes(scores: Scores, predictions: np.ndarray) -> list[int]:
    """Return the ids of the trained classes of at most median size that do not occur in `predictions`."""
    counts = np.ones(len(scores.class_ids)) if scores.class_counts is None else scores.class_counts
    is_rare = (counts > 0) & (counts <= np.median(counts))
    return scores.class_ids[is_rare & ~np.isin(scores.class_ids, predictions)].tolist()


def _describe_rules(
    rules: WinnerRules, pooled: PooledLogits, class_ids: np.ndarray, predictions: np.ndarray, rule_indices: np.ndarray
) -> list[str]:
    """Return the constants, and the number of predictions that each rule decided and changed.

    A rejection is a change from the top class. Any other change is relative to plain thresholding.
    """
    top_ids = class_ids[pooled.top_indices[:, 0]].astype(int)
    thresholded_ids = np.where(pooled.max_mean_logits > rules.threshold, top_ids, UNKNOWN)
    is_changed = (predictions == UNKNOWN) | (predictions != thresholded_ids)
    lines = [
        f"threshold {rules.threshold:.3f}, slack {rules.slack:.3f}, margin {rules.margin:.3f}, "
        f"single-image level {rules.single_image_level:.3f}, {len(rules.hard_tail or [])} hard-tail classes"
    ]
    for index, name in enumerate(RULE_NAMES):
        is_decided = rule_indices == index
        lines.append(f"{name}: decided {is_decided.sum()}, changed {(is_decided & is_changed).sum()}")
    return lines
