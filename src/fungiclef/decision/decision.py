"""`Decision`, the saved object that converts the models' scores to a submission's predictions."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import numpy as np
from pydantic import model_validator

from fungiclef.class_index import UNKNOWN, Classes
from fungiclef.competition.editions import Edition
from fungiclef.config.loading import validate_config
from fungiclef.config.schema import StrictModel
from fungiclef.decision.engine import MIN_TABLE_SIZE, DecisionEngine, DecisionResult, compute_percentiles
from fungiclef.decision.ensemble import normalize_weights
from fungiclef.decision.local_score import LocalScore, compute_local_score
from fungiclef.decision.logistic import PlattScaler
from fungiclef.decision.migrations import migrate_decision
from fungiclef.decision.policy import Policy
from fungiclef.decision.rules import EntropyRule, ReferenceStatistics, WinnerEngine, WinnerRules
from fungiclef.errors import UserError
from fungiclef.provenance import ModelIdentity
from fungiclef.scores import Scores

FORMAT_VERSION = 3
_MIN_PRECISION_SAMPLES = 12


class Decision(StrictModel):
    """The ensemble weights and a decision engine, with the models and the classes that they are valid for."""

    format_version: int = FORMAT_VERSION
    models: list[ModelIdentity] = []
    """In the order of `weights`. If it is empty, models are matched by position."""
    classes: Classes | None = None
    """Those of the scores that the decision was created for."""
    weights: list[float] | None = None
    has_weights_only: bool = False
    """True for an ensemble that was given weights but no engine. One is created when a submission is written."""
    policy: Policy | None = None
    entropy: EntropyRule | None = None
    rules: WinnerRules = WinnerRules()
    reference: ReferenceStatistics | None = None
    """The statistics that `rules` use for a small table."""
    precision: PlattScaler | None = None
    """Maps a prediction's confidence to the probability that it is correct."""
    local: LocalScore | None = None
    """The local estimate of the metric."""
    notes: list[str] = []
    """The log of the fit."""

    @model_validator(mode="before")
    @classmethod
    def _migrate(cls, stored: Any) -> Any:
        return migrate_decision(stored) if isinstance(stored, dict) else stored

    @classmethod
    def load(cls, path: Path) -> Self:
        """Read a `.decision.json` of any released format.

        Raises:
            UserError: If the file is truncated, invalid, or of a newer format.
        """
        try:
            stored = json.loads(path.read_bytes())
            is_newer = stored["format_version"] > FORMAT_VERSION
        except (ValueError, TypeError, KeyError):
            raise UserError(f"{path} is truncated, or is not a decision file.") from None
        if is_newer:
            raise UserError(
                f"{path} has format_version {stored['format_version']}, but this version of fungiclef reads up to "
                f"{FORMAT_VERSION}. Upgrade fungiclef."
            )
        return validate_config(cls, stored, str(path))

    @property
    def engine(self) -> DecisionEngine:
        """The fitted policy, or else the entropy rule, or else the 2022 winner's rules."""
        return self.policy or self.entropy or WinnerEngine(self.rules, self.reference)

    def get_weights(self, model_count: int) -> list[float]:
        """Return the normalized ensemble weights, which are uniform if none are stored."""
        return normalize_weights(self.weights, model_count)

    def with_reject_fraction(self, fraction: float) -> Self:
        """Return a copy that rejects `fraction` of a table. It has no local estimate, which would be invalid."""
        decision = self.model_copy(update={"local": None}, deep=True)
        engine_settings = decision.policy or decision.entropy or decision.rules
        engine_settings.reject_fraction = fraction
        decision.rules.threshold = None
        return decision

    def predict(self, scores: Scores, edition: Edition) -> DecisionResult:
        """Return the predictions for the ensemble's `scores`, in the format of `edition`."""
        result = self.engine.predict(scores, edition)
        if self.precision:
            confidence_logits = self.engine.convert_confidence_to_logit(result.confidence)
            result = replace(result, precision=self.precision.predict_proba(confidence_logits))
        return result

    def predict_proba(self, scores: Scores) -> np.ndarray:
        """Return `(num_observations, num_classes + 1)` probabilities. The last is unknown's: 0 unless fitted."""
        return self.engine.predict_proba(scores)

    def fit_precision(
        self, validation: Scores, predictions: np.ndarray, confidence: np.ndarray, metric: str, open_set: bool
    ) -> None:
        """Fit `precision` on the predicted class ids, `(num_observations, top_k)`, if enough are of known classes."""
        assert validation.labels is not None
        labels = validation.labels[validation.observations.first_image_indices]
        is_included = predictions[:, 0] != UNKNOWN
        if metric == "recall_at_5" or not open_set:  # the test table has no unknown classes
            is_included &= labels != UNKNOWN
        if is_included.sum() >= _MIN_PRECISION_SAMPLES:
            is_correct = predictions[:, 0] == labels
            confidence_logits = self.engine.convert_confidence_to_logit(confidence)
            self.precision = PlattScaler.fit(confidence_logits[is_included], is_correct[is_included])


def create_winner_decision(
    rules: WinnerRules, edition: Edition, validation: Scores | None = None, test: Scores | None = None
) -> Decision:
    """Return a decision that applies the 2022 winner's rules.

    Args:
        rules: The constants. Those that are None are derived from each table.
        edition: The edition of the test table.
        validation: The ensemble's validation scores, for the local estimate and for the constants of small tables.
        test: The ensemble's test scores. If the table is large enough, it provides those constants instead.
    """
    reference_scores = _select_reference_scores(validation, test)
    reference = WinnerEngine(rules).compute_reference(reference_scores) if reference_scores else None
    decision = Decision(rules=rules, reference=reference)
    _add_validation_estimates(decision, edition, validation)
    return decision


def create_entropy_decision(
    edition: Edition, validation: Scores | None = None, test: Scores | None = None, reject_fraction: float | None = None
) -> Decision:
    """Return a decision that applies the 2023 winner's rule. See `create_winner_decision` for the arguments."""
    if not edition.open_set:  # nothing is rejected, so both engines agree
        return create_winner_decision(WinnerRules(), edition, validation)
    rule = EntropyRule(reject_fraction=reject_fraction)
    reference_scores = _select_reference_scores(validation, test)
    if reference_scores:
        entropies = rule.predict(reference_scores, edition).unknown_scores
        rule.percentiles = compute_percentiles(-entropies)
    decision = Decision(entropy=rule)
    _add_validation_estimates(decision, edition, validation)
    return decision


def _select_reference_scores(validation: Scores | None, test: Scores | None) -> Scores | None:
    """Return the table whose statistics are stored for small tables."""
    if test and len(test.observations) >= MIN_TABLE_SIZE:
        return test
    if test and validation and len(validation.observations) < len(test.observations):
        return None
    return validation


def _add_validation_estimates(decision: Decision, edition: Edition, validation: Scores | None) -> None:
    """Set `local` and `precision` of a rule-based decision, if `validation` is labeled."""
    if validation is None or validation.labels is None:
        return
    result = decision.predict(validation, edition)
    class_indices = validation.class_index.encode_labels(result.predictions)
    decision.local = compute_local_score(
        edition.metric, validation, class_indices, result.unknown_scores, edition.open_set
    )
    decision.fit_precision(validation, result.predictions, result.confidence, edition.metric, edition.open_set)
