"""Fit one `Policy` on one validation sample: the ensemble weights, the temperature, and then each part in turn."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from fungiclef.decision.calibration import TopKCandidates
from fungiclef.decision.ensemble import combine_scores, normalize_weights
from fungiclef.decision.local_score import get_targets_and_groups
from fungiclef.decision.parts.base import (
    FitContext,
    FitResult,
    FitSettings,
    LogitAdjustment,
    ObservationLogits,
    Proposal,
)
from fungiclef.decision.parts.pooling import Pooling
from fungiclef.decision.policy import ENSEMBLE_WEIGHTS, PARTS, Policy
from fungiclef.decision.significance import is_significant_improvement
from fungiclef.scores import Scores

_MIN_POOLING_WEIGHT = 1e-3  # the images must always contribute
_DISABLED_NOTE = "off (--without)"


@dataclass(frozen=True)
class FittedPolicy:
    """The output of `fit_policy`.

    Attributes:
        policy: The fitted engine, without reference statistics.
        weights: The ensemble weights, with a sum of 1.
        notes: One line per decision that the fit made.
        reference_scores: The ensemble's test scores if they were given, or else its validation scores.
    """

    policy: Policy
    weights: list[float]
    notes: list[str]
    reference_scores: Scores


def fit_policy(
    members: Sequence[Scores],
    settings: FitSettings,
    tests: Sequence[Scores] = (),
    resamples: Sequence[Sequence[Scores]] = (),
) -> FittedPolicy:
    """Fit the ensemble weights and a policy.

    Args:
        members: Each model's labeled scores of the same validation images.
        settings: The options of the fit.
        tests: Each model's scores of the same test images. Their labels are never read.
        resamples: Further samples like `members`, with other images of the same observations.
    """
    if ENSEMBLE_WEIGHTS in settings.disabled_parts:
        weights = None
        notes = [f"{ENSEMBLE_WEIGHTS}: {_DISABLED_NOTE}"]
    else:
        candidates, terms = gather_member_terms(members, settings.class_balance)
        weights = candidates.fit_sparse_weights(terms).tolist()
        notes = []
    weights = normalize_weights(weights, len(members))

    fitter = PolicyFitter(members, weights, settings, tests, resamples)
    notes += fitter.fit_parts()
    return FittedPolicy(fitter.policy, weights, notes, fitter.test or fitter.validation.scores)


def gather_member_terms(members: Sequence[Scores], class_balance: float) -> tuple[TopKCandidates, list[np.ndarray]]:
    """Return candidates that all `members` rank with equal influence, and each member's mean logits on them."""
    member_logits = [member.observations.mean_pool(member.logits) for member in members]
    ranking_logits = np.zeros_like(member_logits[0])
    for logits in member_logits:
        ranking_logits += logits / (logits.std() + 1e-9)
    targets, groups = get_targets_and_groups(members[0])
    candidates = TopKCandidates.from_logits(ranking_logits, targets, groups, class_balance)
    return candidates, [candidates.gather(logits) for logits in member_logits]


@dataclass(frozen=True)
class _Term:
    """A logit adjustment with its validation values: `dense` for all classes, and `gathered` for the candidates."""

    part: LogitAdjustment
    dense: np.ndarray
    gathered: np.ndarray


class PolicyFitter:
    """Builds a policy from the `FitResult` of each part. The constructor fits the temperature.

    See `fit_policy` for the arguments.
    """

    def __init__(
        self,
        members: Sequence[Scores],
        weights: list[float],
        settings: FitSettings,
        tests: Sequence[Scores],
        resamples: Sequence[Sequence[Scores]],
    ) -> None:
        self._weights = weights
        self._settings = settings
        self._resamples = resamples
        self._targets, self._groups = get_targets_and_groups(members[0])
        class_counts = [member.class_counts for member in members if member.class_counts is not None]
        self._training_counts = np.reshape(class_counts, (-1, len(members[0].class_ids)))
        self._terms: list[_Term] = []
        self._baseline_losses: np.ndarray | None = None

        scores = combine_scores(members, weights)
        mean_logits = scores.observations.mean_pool(scores.logits)
        self._candidates = TopKCandidates.from_logits(mean_logits, self._targets, self._groups, settings.class_balance)
        inverse_temperature = self._candidates.fit_sparse_weights([self._candidates.gather(mean_logits)]).item()

        self.validation = ObservationLogits(scores, inverse_temperature)
        self.test = combine_scores(tests, weights) if tests else None
        self.policy = Policy(
            metric=settings.metric,
            class_ids=scores.class_ids.tolist(),
            inverse_temperature=inverse_temperature,
            reject_fraction=settings.reject_fraction,
            open_set=settings.get_edition(members[0]).open_set,
        )
        if scores.poisonous is not None:
            self.policy.poisonous_ids = scores.class_ids[scores.poisonous.astype(bool)].tolist()

    def fit_parts(self) -> list[str]:
        """Fit each of `PARTS` into `policy`, and return the notes."""
        notes = []
        for part_type in PARTS:
            name = part_type.get_name()
            context = self._create_context()
            if name in self._settings.disabled_parts:
                self._apply_result(part_type.fit_fallback(context))
                part_notes = [_DISABLED_NOTE]
            else:
                part_notes = self._apply_result(part_type.fit(context))
            notes += [f"{name}: {note}" for note in part_notes]
        return notes

    def _create_context(self) -> FitContext:
        return FitContext(
            settings=self._settings,
            validation=self.validation,
            targets=self._targets,
            groups=self._groups,
            candidates=self._candidates,
            training_counts=self._training_counts,
            open_set=self.policy.open_set,
            allow_unknown=self.policy.allow_unknown,
            compute_test_logits=self._compute_test_logits,
            compute_resampled_logits=self._compute_resampled_logits,
        )

    def _compute_test_logits(self) -> ObservationLogits | None:
        return self.policy.compute_logits(self.test) if self.test else None

    def _compute_resampled_logits(self) -> list[ObservationLogits]:
        return [self.policy.compute_logits(combine_scores(members, self._weights)) for members in self._resamples]

    def _apply_result(self, result: FitResult) -> list[str]:
        """Update the policy and the validation state, and return the notes."""
        if isinstance(result.part, LogitAdjustment):
            self._add_term(self._create_term(result.part))
        elif result.part:
            self.policy.parts.append(result.part)
        for name, value in result.policy_fields.items():
            setattr(self.policy, name, value)
        if result.unknown_probability is not None:
            self.validation.unknown_probability = result.unknown_probability
        notes = [self._test_proposal(proposal) for proposal in result.proposals]
        return [*notes, result.note] if result.note else notes

    def _test_proposal(self, proposal: Proposal) -> str:
        """Enable the proposed part if it significantly lowers the out-of-fold log loss. Return the note."""
        term = self._create_term(proposal.part, proposal.validation_term)
        if self._baseline_losses is None:
            self._baseline_losses = self._cross_validate(self._terms)
        baseline_losses = self._baseline_losses
        losses = self._cross_validate([*self._terms, term])
        is_enabled = is_significant_improvement(baseline_losses, losses)
        if is_enabled:
            self._add_term(term)
            self._baseline_losses = losses
        status = "on" if is_enabled else "off"
        return f"{proposal.label} {status} (log loss {np.mean(losses - baseline_losses):+.3f})".strip()

    def _create_term(self, part: LogitAdjustment, dense: np.ndarray | None = None) -> _Term:
        if dense is None:
            dense = part.evidence(self.validation)
        return _Term(part, dense, self._candidates.gather(dense))

    def _cross_validate(self, terms: list[_Term]) -> np.ndarray:
        return self._candidates.cross_validate(
            [term.gathered for term in terms], [term.part.allow_negative_weight for term in terms]
        )

    def _add_term(self, new_term: _Term) -> None:
        """Enable a logit adjustment, refit the weights of all, and recompute the validation logits."""
        self.policy.parts.append(new_term.part)
        self._terms.append(new_term)
        self._baseline_losses = None
        if isinstance(new_term.part, Pooling):
            self.validation.pooled_logits = new_term.dense

        weights = self._candidates.fit_weights(
            [term.gathered for term in self._terms], [term.part.allow_negative_weight for term in self._terms]
        )
        weights[0] = max(weights[0], _MIN_POOLING_WEIGHT)
        self.validation.logits[:] = 0
        for term, weight in zip(self._terms, weights.tolist(), strict=True):
            term.part.weight = weight
            self.validation.logits += np.float32(weight) * term.dense
