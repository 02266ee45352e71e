"""Combine the scores of several models, or of several folds.

This module must not import pandas or SciPy, which would dominate the run time of ensemble.py.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, Literal, cast, get_args

import numpy as np

from fungiclef.class_index import UNKNOWN
from fungiclef.decision.functional import safe_log, softmax
from fungiclef.errors import UserError
from fungiclef.provenance import DATASET_KEYS, ModelIdentity, Provenance
from fungiclef.scores import Scores, ScoresCollection, iter_row_blocks

EnsembleMethod = Literal["logits", "probabilities", "vote"]
ENSEMBLE_METHODS = get_args(EnsembleMethod)

_VOTE_TIE_BREAK_WEIGHT = 1e-3  # a tied vote goes to the class with the larger probability
_CONCATENATED_ARRAYS = (
    "logits",
    "image_ids",
    "observation_ids",
    "labels",
    "paths",
    "closeness",
    "groups",
    "content_keys",
    "trained_on",
)
_OPTIONAL_ARRAYS = (
    "labels",
    "paths",
    "groups",
    "folds",
    "class_names",
    "class_counts",
    "poisonous",
    "unanswered",
    "content_keys",
    "trained_on",
)


def normalize_weights(weights: Sequence[float] | None, model_count: int) -> list[float]:
    """Scale `weights` to sum to 1. None gives uniform weights.

    Raises:
        UserError: If there are not `model_count` weights, or one is negative or not finite, or all are zero.
    """
    weights = weights or [1.0] * model_count
    is_valid = all(0 <= weight < np.inf for weight in weights) and any(weights)
    if len(weights) != model_count or not is_valid:
        raise UserError(
            f"Invalid weights {list(weights)}: expected {model_count} finite, non-negative values, "
            "one per model and not all zero."
        )
    total = sum(weights)
    return [weight / total for weight in weights]


def convert_to_votes(probabilities: np.ndarray) -> np.ndarray:
    """Return one-hot votes plus a small tie-breaking term, `(num_rows, num_classes)`."""
    votes = probabilities * _VOTE_TIE_BREAK_WEIGHT
    votes[np.arange(len(votes)), probabilities.argmax(1)] += 1
    return votes


def combine_scores(
    members: Iterable[Scores],
    weights: Sequence[float],
    method: EnsembleMethod = "logits",
    overwrite_first: bool = False,
) -> Scores:
    """Return the weighted mean of the members' scores, joined by image id.

    Args:
        members: Scores of the same images and classes, in any order. Only one is held in memory at a time.
        weights: One per member, with a sum of 1.
        method: The quantity to average. For "probabilities" and "vote", the result holds the log of the mean.
        overwrite_first: Accumulate in the first member's logits, which saves one allocation.
    """
    combined: Scores | None = None
    weighted_similarities = []
    origins = []
    identities = []
    # zip and enumerate would keep the previous member alive while the next one is loaded.
    member_iterator = iter(members)
    for index, weight in enumerate(weights):
        member = next(member_iterator)
        if combined is None:
            logits = member.logits if overwrite_first else np.empty(member.logits.shape, np.float32)
            combined = replace(member, logits=logits, embeddings=None)
        member = member.align_to(combined, member.get_name(f"Model {index + 1}"))
        for rows in iter_row_blocks(*combined.logits.shape):
            term = np.float32(weight) * _transform_logits(member.logits[rows], method)
            np.add(term, combined.logits[rows] if index > 0 else 0, out=combined.logits[rows])
        if member.closeness is not None and weight:
            weighted_similarities.append(np.float32(weight) * member.closeness)
        origins.append(member.origin)
        identities.append(member.identity)
        combined = merge_optional_arrays(combined, member)
        del member
    assert combined is not None

    if method != "logits":
        for rows in iter_row_blocks(*combined.logits.shape):
            combined.logits[rows] = safe_log(combined.logits[rows])
    # In reverse, so that the first member's entries take precedence.
    provenance = {key: origin.get(key) for origin in reversed(origins) for key in DATASET_KEYS if key in origin}
    provenance["ensemble"] = method
    provenance["model"] = ModelIdentity.from_members(identities, weights, method).to_dict()
    max_similarity = np.sum(weighted_similarities, 0) if weighted_similarities else None
    return replace(combined, closeness=max_similarity, origin=cast(Provenance, provenance))


def combine_collection(
    members: ScoresCollection, weights: Sequence[float] | None = None, method: EnsembleMethod = "logits"
) -> Scores:
    """Apply `combine_scores` to a collection, with `weights` on any scale. In-memory members are not modified."""
    weights = normalize_weights(weights, len(members))
    if len(members) == 1 and method == "logits":
        return members[0]
    is_first_on_disk = not isinstance(members.sources[0], Scores)
    return combine_scores(members, weights, method, overwrite_first=is_first_on_disk)


def concatenate_folds(folds: Sequence[Scores]) -> Scores:
    """Concatenate the validation scores of cross-validation folds into out-of-fold scores.

    Raises:
        UserError: If an image occurs in more than one fold.
    """
    folds = list(ScoresCollection(folds))  # aligns the classes
    arrays: dict[str, Any] = {}
    for name in _CONCATENATED_ARRAYS:
        values = [getattr(fold, name) for fold in folds]
        arrays[name] = None if any(value is None for value in values) else np.concatenate(values)
    duplicate_count = len(arrays["image_ids"]) - len(set(arrays["image_ids"]))
    if duplicate_count:
        raise UserError(f"The folds overlap ({duplicate_count} duplicate image ids), so they are not of one split.")

    first = folds[0]
    common_fields = [name for name in first.metadata if all(name in fold.metadata for fold in folds)]
    class_counts = [fold.class_counts for fold in folds if fold.class_counts is not None]
    identity = ModelIdentity.from_members([fold.identity for fold in folds], normalize_weights(None, len(folds)))
    return replace(
        first,
        **arrays,
        embeddings=None,
        origin=first.origin | {"model": identity.to_dict()},
        class_counts=np.max(class_counts, 0) if class_counts else None,
        folds=np.repeat(np.arange(len(folds)), [len(fold.logits) for fold in folds]),
        metadata={name: np.concatenate([fold.metadata[name] for fold in folds]) for name in common_fields},
    )


def merge_optional_arrays(combined: Scores, member: Scores) -> Scores:
    """Return `combined` with the optional arrays that only `member` has, and the union of their flags and labels."""
    arrays = {name: getattr(member, name) for name in _OPTIONAL_ARRAYS if getattr(combined, name) is None}
    if combined.poisonous is not None and member.poisonous is not None:
        arrays["poisonous"] = np.logical_or(combined.poisonous, member.poisonous)
    if combined.trained_on is not None and member.trained_on is not None:
        arrays["trained_on"] = combined.trained_on | member.trained_on
    if combined.labels is not None and member.labels is not None:
        # A species is unknown to the ensemble only if no member was trained on it.
        arrays["labels"] = np.where(combined.labels == UNKNOWN, member.labels, combined.labels)
    return replace(combined, **arrays, metadata=member.metadata | combined.metadata)


def _transform_logits(logits: np.ndarray, method: EnsembleMethod) -> np.ndarray:
    """Return the quantity that `method` averages."""
    if method == "logits":
        return logits
    probabilities = softmax(logits)
    return convert_to_votes(probabilities) if method == "vote" else probabilities
