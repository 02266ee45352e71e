"""Fit a `Decision` on validation scores, estimate its metric by nested cross-validation, and transfer it.

A part that does not improve the out-of-fold metric stays disabled, and `Decision.notes` records each result.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from fungiclef.class_index import UNKNOWN
from fungiclef.competition.editions import Edition, get_edition
from fungiclef.decision.calibration import MIN_KNOWN_GROUPS, MIN_TERM_WEIGHT
from fungiclef.decision.decision import Decision
from fungiclef.decision.engine import MIN_TABLE_SIZE
from fungiclef.decision.ensemble import combine_scores, normalize_weights
from fungiclef.decision.fitter import fit_policy, gather_member_terms
from fungiclef.decision.local_score import compute_local_score, get_targets_and_groups
from fungiclef.decision.open_set.scores import compute_margin
from fungiclef.decision.parts.base import FitSettings
from fungiclef.decision.parts.unknown import UnknownDetection
from fungiclef.decision.policy import ENSEMBLE_WEIGHTS, PART_NAMES, Policy
from fungiclef.decision.rules import WinnerRules
from fungiclef.decision.sampling import ValidationSampler, align_to_sample, sample_test_scores
from fungiclef.decision.significance import NUM_FOLDS, assign_group_folds, is_significant_improvement
from fungiclef.errors import UserError
from fungiclef.scores import Scores

_MIN_SINGLE_SPLIT_OBSERVATIONS = 9000  # from this size, one fit on a third replaces the cross-validation
_EXTRA_MEMBER_MIN_Z_SCORE = 2

type _MemberScores = list[Scores]
"""Each model's scores of the same images."""


@dataclass(frozen=True)
class OutOfFoldPredictions:
    """Predictions for validation observations, each by a policy that was fitted on other observations.

    Attributes:
        scores: The images of those observations, with their labels.
        predictions: Class ids, `(num_observations, top_k)`.
        confidence: As in `DecisionResult`.
        unknown_scores: As in `DecisionResult`.
    """

    scores: Scores
    predictions: np.ndarray
    confidence: np.ndarray
    unknown_scores: np.ndarray


def fit_decision(
    validation: Sequence[Scores], settings: FitSettings, tests: Sequence[Scores] | None = None
) -> Decision:
    """Fit the ensemble weights and a policy, and compute the local estimate.

    Args:
        validation: Each model's labeled validation scores. They may cover different images.
        settings: The options of the fit.
        tests: The same models' test scores, for label-shift estimation. Their labels are never read.

    Returns:
        The fitted decision, or the 2022 winner's rules if there are too few observations to fit on.

    Raises:
        UserError: If `settings.disabled_parts` has an invalid name, or `validation` has no usable labels.
    """
    decision, _ = fit_out_of_fold(validation, settings, tests)
    return decision


def fit_out_of_fold(
    validation: Sequence[Scores], settings: FitSettings, tests: Sequence[Scores] | None = None
) -> tuple[Decision, OutOfFoldPredictions | None]:
    """Return the result of `fit_decision`, and the predictions of its local estimate (None if nothing was fitted)."""
    _validate_part_names(settings.disabled_parts)
    test_samples = sample_test_scores(tests) if tests else []
    test_image_counts = settings.test_image_counts
    if test_samples and len(test_samples[0].observations) >= MIN_TABLE_SIZE:
        test_image_counts = test_samples[0].observations.sizes
    else:
        test_samples = []
    decision, draws = _fit_on_sample(ValidationSampler(validation, test_image_counts), settings, test_samples)
    if decision.policy is None:
        return decision, None

    edition = settings.get_edition(draws[0][0])
    out_of_fold = _predict_out_of_fold(draws, settings, edition)
    scores = out_of_fold.scores
    class_indices = scores.class_index.encode_labels(out_of_fold.predictions)
    unknown_scores = out_of_fold.unknown_scores if decision.policy.get_part(UnknownDetection) else None
    decision.local = compute_local_score(settings.metric, scores, class_indices, unknown_scores, edition.open_set)
    decision.fit_precision(scores, out_of_fold.predictions, out_of_fold.confidence, settings.metric, edition.open_set)
    return decision, out_of_fold


def fit_ensemble_weights(validation: Sequence[Scores]) -> list[float]:
    """Return each model's weight in the mean of the logits. The weights sum to 1."""
    settings = FitSettings(disabled_parts=[name for name in PART_NAMES if name != ENSEMBLE_WEIGHTS])
    decision, _ = _fit_on_sample(ValidationSampler(validation), settings, tests=[])
    return decision.get_weights(len(validation))


def fit_calibration(validation: Scores, unknown_prior: float) -> tuple[Policy, Scores] | None:
    """Fit only the temperature and the open-set calibrator, for new images that are classified one by one.

    Returns:
        The policy and the sample that it was fitted on, or None if `validation` is too small. The sample has one
        image per observation, because a calibration on pooled images would be overconfident for single ones.
    """
    (sample,) = ValidationSampler([validation], test_image_counts=np.ones(1, int)).sample([0])
    if _count_known_groups([sample]) < MIN_KNOWN_GROUPS:
        return None
    settings = FitSettings(
        metric="track1",
        disabled_parts=[name for name in PART_NAMES if name != UnknownDetection.get_name()],
        edition=get_edition("plain"),  # a new image may be of any species, even if the dataset was a closed set
        unknown_prior=unknown_prior,
    )
    return fit_policy([sample], settings).policy, sample


def transfer_decision(
    decision: Decision, source_members: Sequence[Scores], target_members: Sequence[Scores]
) -> Decision:
    """Transfer `decision` to the successors of its models, which have no validation set.

    Further training changes the scale of the logits, but not which observations are unknown. Each successor is
    therefore scaled to the median margin of its source model, and the unknown probabilities are quantile-matched.

    Args:
        decision: The decision for the source models. It is not modified.
        source_members: The test scores of the models that it was fitted on.
        target_members: Their successors' scores of the same images, in the same order of models.
    """
    if decision.policy is None:
        return decision.model_copy(update={"reference": None, "precision": None}, deep=True)
    source_weights = decision.get_weights(len(source_members))
    sources = sample_test_scores(source_members)
    targets = [align_to_sample(target_members[index], sources[0]) for index in range(len(target_members))]
    scaled_weights = [
        weight * (_compute_median_margin(source) / _compute_median_margin(target))
        for weight, source, target in zip(source_weights, sources, targets, strict=True)
    ]
    target_weights = normalize_weights(scaled_weights, len(targets))
    source_ensemble = combine_scores(sources, source_weights)
    target_ensemble = combine_scores(targets, target_weights)
    policy = decision.policy.transfer(source_ensemble, target_ensemble, logit_scale=sum(scaled_weights))
    observation_count = len(target_ensemble.observations)
    if observation_count >= MIN_TABLE_SIZE:
        policy.fit_reference(target_ensemble)
    note = f"Transferred the calibration to the final models, using {observation_count:,} test observations."
    return decision.model_copy(update={"weights": target_weights, "policy": policy, "notes": [*decision.notes, note]})


def _validate_part_names(names: Sequence[str]) -> None:
    invalid_names = [name for name in names if name not in PART_NAMES]
    if invalid_names:
        raise UserError(f"Invalid --without {', '.join(invalid_names)}. Valid parts: {', '.join(PART_NAMES)}.")


def _fit_on_sample(
    sampler: ValidationSampler, settings: FitSettings, tests: _MemberScores
) -> tuple[Decision, list[_MemberScores]]:
    """Return a decision without a local estimate, and each draw of validation images that its policy was fitted on."""
    all_indices = list(range(len(sampler)))
    base_indices = all_indices if ENSEMBLE_WEIGHTS in settings.disabled_parts else sampler.find_overlapping_members()
    members = sampler.sample(base_indices)
    known_group_count = _count_known_groups(members)
    if known_group_count < MIN_KNOWN_GROUPS:
        rules = WinnerRules()
        if settings.reject_fraction is not None:
            rules = WinnerRules(reject_fraction=settings.reject_fraction)
        note = (
            f"Nothing was fitted: validation has {known_group_count} independent observations of known classes, "
            f"and {MIN_KNOWN_GROUPS} are required."
        )
        return Decision(rules=rules, notes=[note]), []

    draws = [members, *sampler.resample(base_indices)]
    if not settings.get_edition(members[0]).open_set:
        draws = [[_drop_unknown_observations(member) for member in draw] for draw in draws]
    base_tests = [tests[index] for index in base_indices] if tests else []
    fitted = fit_policy(draws[0], settings, base_tests, resamples=draws[1:])
    fitted.policy.fit_reference(fitted.reference_scores)
    weights = np.zeros(len(sampler))
    weights[base_indices] = fitted.weights
    decision = Decision(weights=weights.tolist(), policy=fitted.policy, notes=fitted.notes)
    del fitted  # frees the ensemble's scores

    for index in sorted(set(all_indices) - set(base_indices)):
        note = _add_member_if_significant(decision, index, sampler, settings, tests)
        decision.notes.append(f"{ENSEMBLE_WEIGHTS}: {sampler.names[index]} has a different validation set: {note}")
    if len(sampler) > 1:
        decision.notes.insert(0, _describe_weights(sampler.names, decision.get_weights(len(sampler))))
    return decision, draws


def _add_member_if_significant(
    decision: Decision, new_index: int, sampler: ValidationSampler, settings: FitSettings, tests: _MemberScores
) -> str:
    """Add a model with a small validation set to `decision` if it improves the log loss there. Return the note."""
    assert decision.policy
    weights = np.array(decision.weights)
    current_indices = np.flatnonzero(weights).tolist()
    current_weights = weights[current_indices].tolist()
    extended_indices = [*current_indices, new_index]
    samples = sampler.sample(extended_indices)
    if _count_known_groups(samples) < MIN_KNOWN_GROUPS:
        return "off (too few common observations)"

    ensemble = combine_scores(samples[:-1], current_weights)
    summary = f"{len(ensemble.observations):,} common observations"
    candidates, terms = gather_member_terms([ensemble, samples[-1]], settings.class_balance)
    baseline_losses = candidates.cross_validate(terms[:1])
    if not is_significant_improvement(baseline_losses, candidates.cross_validate(terms), _EXTRA_MEMBER_MIN_Z_SCORE):
        return f"off (no significant gain on {summary})"

    baseline_weight = max(candidates.fit_weights(terms[:1]).item(), MIN_TERM_WEIGHT)
    ensemble_weight, member_weight = candidates.fit_weights(terms)
    extended_weights = weights * max(ensemble_weight, MIN_TERM_WEIGHT)
    extended_weights[new_index] = member_weight
    decision.weights = normalize_weights(extended_weights.tolist(), len(sampler))

    members = [tests[index] for index in extended_indices] if tests else samples
    source = combine_scores(members[:-1], current_weights)
    target = combine_scores(members, [decision.weights[index] for index in extended_indices])
    decision.policy = decision.policy.transfer(source, target, logit_scale=extended_weights.sum() / baseline_weight)
    if tests:
        decision.policy.fit_reference(target)
    return f"on ({summary}; excluded from the local estimate)"


def _describe_weights(names: list[str], weights: list[float]) -> str:
    entries = [f"{name} {weight:.2f}" if weight else f"{name} off" for name, weight in zip(names, weights, strict=True)]
    return f"{ENSEMBLE_WEIGHTS}: {', '.join(entries)}"


def _predict_out_of_fold(draws: list[_MemberScores], settings: FitSettings, edition: Edition) -> OutOfFoldPredictions:
    """Run nested cross-validation: repeat the entire fit, including its selections, without the predicted fold."""
    members = draws[0]
    observations = members[0].observations
    _, groups = get_targets_and_groups(members[0])
    folds = assign_group_folds(groups)
    if len(folds) >= _MIN_SINGLE_SPLIT_OBSERVATIONS:
        test_masks = [folds > 0]
    else:
        test_masks = [folds == fold for fold in range(NUM_FOLDS)]

    predictions = []
    confidence = []
    unknown_scores = []
    for is_test in test_masks:
        test_ids = observations.ids[is_test]
        annotations = settings.annotations
        if annotations is not None:
            annotations = annotations[~annotations["observation"].isin(test_ids)]
        train_draws = [[_drop_observations(member, test_ids) for member in draw] for draw in draws]
        fitted = fit_policy(train_draws[0], replace(settings, annotations=annotations), resamples=train_draws[1:])
        # All observations are predicted, because expected-F1 maximization depends on the table size.
        result = fitted.policy.predict(combine_scores(members, fitted.weights), edition)
        predictions.append(result.predictions[is_test])
        confidence.append(result.confidence[is_test])
        unknown_scores.append(result.unknown_scores[is_test])

    rows = np.concatenate([np.flatnonzero(is_test) for is_test in test_masks])
    order = np.argsort(rows)
    scores = members[0].take(np.flatnonzero(np.isin(observations.observation_indices, rows)))
    poisonous = next((member.poisonous for member in members if member.poisonous is not None), None)
    return OutOfFoldPredictions(
        scores=replace(scores, poisonous=poisonous),
        predictions=np.concatenate(predictions)[order],
        confidence=np.concatenate(confidence)[order],
        unknown_scores=np.concatenate(unknown_scores)[order],
    )


def _drop_observations(scores: Scores, observation_ids: np.ndarray) -> Scores:
    return scores.take(np.flatnonzero(~np.isin(scores.observation_ids, observation_ids)))


def _drop_unknown_observations(scores: Scores) -> Scores:
    """Return `scores` without the withheld classes' observations, which a closed test set does not have."""
    targets, _ = get_targets_and_groups(scores)
    return _drop_observations(scores, scores.observations.ids[targets == UNKNOWN])


def _count_known_groups(members: _MemberScores) -> int:
    if not members:
        return 0
    targets, groups = get_targets_and_groups(members[0])
    return len(np.unique(groups[targets >= 0]))


def _compute_median_margin(scores: Scores) -> float:
    margins = compute_margin(scores.observations.mean_pool(scores.logits))
    return float(np.median(margins)) + 1e-9
