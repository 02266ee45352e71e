"""Computes calibrated class and unknown probabilities for new images, bounded away from 0 and 1."""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from fungiclef.checkpoints.checkpoint import Checkpoint, EnsembleMember
from fungiclef.decision.ensemble import combine_scores, normalize_weights
from fungiclef.decision.functional import softmax
from fungiclef.decision.parts.unknown import UnknownDetection
from fungiclef.inference.predict import PredictOptions, predict_scores
from fungiclef.inference.reference import (
    UNVALIDATED_MAX_PROBABILITY,
    Calibration,
    ReferenceBank,
    load_calibration,
    load_outlier_detector,
)
from fungiclef.runtime import Runtime
from fungiclef.scores import Scores

# No image rules out an unseen look-alike, or proves that its species is unknown. The unknown probability is therefore
# mapped into [0.05, 0.99] through these knots. The map is strictly increasing, whereas clipping would create ties.
_UNKNOWN_KNOTS = (0, 0.1, 0.9, 1)
_BOUNDED_UNKNOWN_KNOTS = (0.05, 0.1, 0.9, 0.99)


@dataclass(frozen=True)
class Probabilities:
    """The probabilities of each observation with a readable image. Its class and unknown probabilities sum to 1."""

    observation_ids: np.ndarray
    image_ids: np.ndarray
    class_probabilities: np.ndarray
    """`(num_observations, num_classes)`"""
    unknown_probabilities: np.ndarray
    """`(num_observations,)`. NaN if the checkpoint has no unknown score."""
    is_outlier: np.ndarray
    """`(num_observations,)`. True if all images of the observation are out of distribution."""
    is_calibrated: bool
    bank: ReferenceBank | None
    """That of the member with the largest weight."""
    vectors: np.ndarray | None
    """The embeddings projected by `bank`, `(num_images, num_dimensions)`."""


@dataclass(frozen=True)
class _MemberOutputs:
    """One ensemble member's outputs. Rows are observations, except in `scores` and `vectors`, where they are images."""

    scores: Scores
    calibration: Calibration
    class_probabilities: np.ndarray
    """Conditional on the class being known."""
    unknown_probabilities: np.ndarray | None
    outlier_probabilities: np.ndarray | None
    bank: ReferenceBank | None
    vectors: np.ndarray | None


def predict_probabilities(
    checkpoint: Checkpoint, table: pd.DataFrame, runtime: Runtime, options: PredictOptions
) -> Probabilities:
    """Return the probabilities of the checkpoint's fitted decision, or else the weighted mean of its members'.

    An observation's probabilities never depend on the other rows of `table`.
    """
    decision = checkpoint.decision
    policy = decision.policy if decision else None
    weights = normalize_weights(decision.weights if decision else None, len(checkpoint.members))
    outputs = []
    for member in checkpoint.members:
        outputs.append(_predict_member(member, table, runtime, options))
        table = table[table["image_id"].isin(outputs[-1].scores.image_ids)]  # Log an unreadable image only once.

    unknown = _average_available([output.unknown_probabilities for output in outputs], weights)
    if policy:
        combined_scores = combine_scores([output.scores for output in outputs], weights)
        observation_logits = policy.drop_companions().compute_logits(combined_scores)
        class_probabilities = softmax(observation_logits.logits)
        if policy.open_set_calibrator or (policy.get_part(UnknownDetection) and unknown is None):
            unknown = observation_logits.unknown_probability
    else:
        weighted_probabilities = [
            np.float32(weight) * output.class_probabilities for output, weight in zip(outputs, weights, strict=True)
        ]
        class_probabilities = np.sum(weighted_probabilities, axis=0)
    if unknown is None:
        unknown = np.full(len(class_probabilities), np.nan)

    # The kNN distance separates species poorly, so it must not reorder the observations that are in distribution.
    outlier = _average_available([output.outlier_probabilities for output in outputs], weights)
    is_outlier = np.zeros(len(class_probabilities), bool)
    if outlier is not None:
        is_outlier = outlier > 0.5
        unknown = np.where(is_outlier, outlier + (1 - outlier) * unknown, unknown)
    unknown = np.interp(unknown, _UNKNOWN_KNOTS, _BOUNDED_UNKNOWN_KNOTS)

    max_probabilities = [output.calibration.max_probability for output in outputs if output.calibration.is_validated]
    cap_probabilities(class_probabilities, max(max_probabilities, default=UNVALIDATED_MAX_PROBABILITY))
    class_probabilities *= 1 - np.nan_to_num(unknown)[:, None]

    bank_weights = [weight if output.bank else 0 for output, weight in zip(outputs, weights, strict=True)]
    bank_output = outputs[np.argmax(bank_weights)]
    return Probabilities(
        observation_ids=outputs[0].scores.observations.ids,
        image_ids=outputs[0].scores.image_ids,
        class_probabilities=class_probabilities,
        unknown_probabilities=unknown,
        is_outlier=is_outlier,
        is_calibrated=bool(policy) or len(max_probabilities) == len(outputs),
        bank=bank_output.bank,
        vectors=bank_output.vectors,
    )


def cap_probabilities(probabilities: np.ndarray, max_probability: float) -> None:
    """Mix each row with the uniform distribution, in place, until its maximum is at most `max_probability`.

    The order and the sum of each row are preserved.
    """
    uniform = 1 / probabilities.shape[1]
    max_probability = max(max_probability, 1.2 * uniform)  # A uniform row would lose its order.
    row_max = probabilities.max(1, keepdims=True)
    mixing_weight = (max_probability - uniform) / (np.maximum(row_max, max_probability) - uniform)
    probabilities *= mixing_weight
    probabilities += (1 - mixing_weight) * uniform


def _predict_member(
    member: EnsembleMember, table: pd.DataFrame, runtime: Runtime, options: PredictOptions
) -> _MemberOutputs:
    detector = load_outlier_detector(member.models[0])
    calibration = load_calibration(member.models[0])
    scores = predict_scores([member], table, runtime, replace(options, embeddings=detector is not None))

    vectors = knn_distances = outlier_probabilities = None
    if detector:
        assert scores.embeddings is not None
        observations = scores.observations
        vectors = detector.bank.project(scores.embeddings)
        image_distances = detector.bank.compute_knn_distances(vectors)
        knn_distances = observations.mean_pool(image_distances[:, None])[:, 0]
        # One in-distribution image makes its observation an inlier.
        image_probabilities = pd.Series(detector.predict_proba(scores, image_distances))
        outlier_probabilities = image_probabilities.groupby(observations.observation_indices).min().to_numpy()
    scores = replace(scores, embeddings=None)

    policy = calibration.policy
    policy_classes = calibration.classes.index
    observation_logits = policy.compute_logits(scores.align_classes(policy_classes), knn_distances)
    return _MemberOutputs(
        scores=scores,
        calibration=calibration,
        class_probabilities=softmax(observation_logits.logits)[:, scores.class_index.find_indices(policy_classes)],
        unknown_probabilities=observation_logits.unknown_probability if policy.get_part(UnknownDetection) else None,
        outlier_probabilities=outlier_probabilities,
        bank=detector.bank if detector else None,
        vectors=vectors,
    )


def _average_available(arrays: list[np.ndarray | None], weights: list[float]) -> np.ndarray | None:
    """Return the weighted mean of the arrays that are not None."""
    available = [(array, weight) for array, weight in zip(arrays, weights, strict=True) if array is not None]
    if not available:
        return None
    available_arrays, available_weights = zip(*available, strict=True)
    return np.average(available_arrays, 0, available_weights)
