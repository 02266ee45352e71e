"""`Answers`: the predictions of a decision for a table, and how they are saved as a submission with its record."""

import logging
from dataclasses import dataclass, replace
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import Self

import numpy as np
import pandas as pd

from fungiclef.class_index import UNKNOWN
from fungiclef.competition.editions import Edition, get_edition_from_origin
from fungiclef.decision.decision import Decision
from fungiclef.decision.engine import DecisionResult
from fungiclef.decision.pseudo_labels import create_pseudo_labels
from fungiclef.decision.rules import predict_top_classes
from fungiclef.evaluation.submission import (
    UNKNOWN_NAME,
    Submission,
    format_submission,
    pad_ranking,
    read_record,
    update_record,
)
from fungiclef.io import compute_digest, lock_for_writing, rotate_file, write_text
from fungiclef.output_paths import (
    DECISION_SUFFIX,
    SUBMISSION,
    SUBMISSION_WITH_SCORES,
    prepare_output_path,
)
from fungiclef.scores import Scores

logger = logging.getLogger(__name__)

_ABSENT_LOGIT_MARGIN = 50  # below the lowest logit: more than any fitted prior adds


@dataclass(frozen=True, repr=False)
class Answers:
    """The predictions of a decision for each observation of a table.

    Attributes:
        scores: The logits that the decision was applied to.
        decision: The decision. `decision.local` is its estimate of the score, if it was fitted on validation data.
        edition: The edition, which sets the submission format.
        result: The predictions and confidences of the observations that have a readable image.

    Example:
        >>> answers = fungiclef.decide("runs/a/test.npz", fit="runs/a")
        >>> answers.table.head()
        >>> answers.save("submissions/a.csv")
    """

    scores: Scores
    decision: Decision
    edition: Edition
    result: DecisionResult

    @classmethod
    def from_scores(cls, scores: Scores, decision: Decision, edition: Edition) -> Self:
        """Apply `decision` to `scores`. The predictions use the class ids of `scores`."""
        scores_classes = scores.class_index
        decision_classes = scores_classes
        if decision.classes:
            decision_classes = decision.classes.index.merge(scores_classes, scores.get_name("the model"))
        result = decision.predict(_mask_absent_classes(scores, edition).align_classes(decision_classes), edition)
        predictions = scores_classes.translate_labels(result.predictions, decision_classes)
        predictions = _replace_absent_classes(predictions, scores, edition)
        return cls(scores, decision, edition, replace(result, predictions=predictions))

    def __repr__(self) -> str:
        top1 = self.submission.predictions[:, 0]
        return f"{len(top1):,} observations, {(top1 == UNKNOWN).sum():,} unknown"

    @cached_property
    def submission(self) -> Submission:
        """The predictions for all observations of the table, including those without a readable image."""
        return build_submission(self.scores, self.result.predictions, self.edition)

    @property
    def table(self) -> pd.DataFrame:
        """A row for each observation: `observation_id`, `class_id` (-1 for unknown), `species` and `confidence`."""
        confidence = pd.Series(self.result.confidence, self.result.observation_ids)
        table = pd.DataFrame({"observation_id": self.submission.observation_ids})
        table["class_id"] = self.submission.predictions[:, 0]
        table["species"] = table["class_id"].map(self.scores.species | {UNKNOWN: UNKNOWN_NAME})
        table["confidence"] = table["observation_id"].map(confidence)
        return table

    def pseudo_labels(self, share: float = 0.5, balanced: bool = False) -> pd.DataFrame:
        """Return the images of the most confident predictions, as a table for `data.pseudo_labels`.

        Args:
            share: The fraction of the observations to keep.
            balanced: Select that fraction within each class, instead of over all classes.
        """
        return create_pseudo_labels(self.scores, self.result, share, balanced)

    def save(self, out: str | PathLike[str], command: str = "", with_scores: bool = False) -> None:
        """Write the submission, its decision and its record. A different previous one is renamed to NAME.1.csv.

        Args:
            out: The path of the submission, NAME.csv.
            command: The command line to store in the record.
            with_scores: Also write the scores, to NAME.npz.
        """
        path = Path(out)
        scores = self.scores
        local_score = self.decision.local
        output_kind = SUBMISSION_WITH_SCORES if with_scores else SUBMISSION
        csv_text = format_submission(self.submission, self.edition, scores.origin, scores.class_ids, scores.class_names)
        decision_json = self.decision.model_dump_json()
        record = {
            "command": command,
            "origin": scores.origin,
            "local": local_score.model_dump() if local_score else None,
            "classes": scores.species,
            "digest": compute_digest(csv_text, decision_json, with_scores and scores.origin),
            "has_ambiguous_ids": self.submission.has_ambiguous_ids,
        }
        with lock_for_writing(path):
            # Under the lock: while another writer renames a submission, it has no record and looks like a user's file.
            prepare_output_path(path, output_kind)
            has_same_text = path.is_file() and path.read_bytes() == csv_text.encode()
            if not has_same_text or read_record(path).get("digest") != record["digest"]:
                rotate_file(path, list(output_kind.sidecars))
            update_record(path, record)  # first, because the record marks the other files as outputs of fungiclef
            if with_scores:
                scores.save(path.with_suffix(".npz"))
            write_text(path.with_suffix(DECISION_SUFFIX), decision_json)
            write_text(path, csv_text)

        unreadable_count = len(self.submission.predictions) - len(self.result.predictions)
        unreadable_note = f", {unreadable_count} without a readable image" if unreadable_count else ""
        logger.info("Wrote %s: %s%s", path, self, unreadable_note)
        if local_score:
            logger.info("Local estimate: %s", local_score)


def predict_top_k(scores: Scores, k: int) -> Submission:
    """Return each observation's `k` best classes by mean logit, without a decision."""
    edition = get_edition_from_origin(scores.origin)
    predictions = predict_top_classes(_mask_absent_classes(scores, edition), k).predictions
    return build_submission(scores, _replace_absent_classes(predictions, scores, edition), edition)


def build_submission(scores: Scores, predictions: np.ndarray, edition: Edition) -> Submission:
    """Complete `predictions` with the observations that have no readable image, at their rows in the table.

    An open set predicts UNKNOWN for them. A closed set has no such label, and predicts its most frequent classes.

    Args:
        scores: The scores that were decided on.
        predictions: (num_observations, k), class ids in the order of `scores.observations`.
        edition: Says whether the data is an open set.
    """
    observation_ids = scores.observations.ids
    if scores.unanswered is not None and len(scores.unanswered):
        fallback = [UNKNOWN] if edition.open_set else _rank_classes_by_frequency(scores)
        rows = scores.origin.get("unanswered_before", [len(observation_ids)] * len(scores.unanswered))
        # As objects, because a fixed-length string dtype would truncate a longer id.
        observation_ids = np.insert(observation_ids.astype(object), rows, scores.unanswered).astype(str)
        predictions = np.insert(predictions, rows, pad_ranking(fallback, predictions.shape[1]), axis=0)
    other_image_ids = scores.image_ids[scores.image_ids != scores.observation_ids]
    has_ambiguous_ids = not set(observation_ids.tolist()).isdisjoint(other_image_ids.tolist())
    return Submission(observation_ids, predictions, has_ambiguous_ids=has_ambiguous_ids)


def _mask_absent_classes(scores: Scores, edition: Edition) -> Scores:
    """Mask the classes that closed-set data lacks. In an open set their logits stay, because they indicate UNKNOWN."""
    if edition.open_set or not scores.is_absent.any():
        return scores
    masked_logits = scores.logits.min(1, keepdims=True) - _ABSENT_LOGIT_MARGIN
    return replace(scores, logits=np.where(scores.is_absent, masked_logits, scores.logits))


def _replace_absent_classes(predictions: np.ndarray, scores: Scores, edition: Edition) -> np.ndarray:
    """Remove the classes that the data lacks from `predictions`, class ids of shape (num_observations, k)."""
    is_absent = np.isin(predictions, scores.class_ids[scores.is_absent])
    if not is_absent.any():
        return predictions
    if edition.open_set:
        return np.where(is_absent, UNKNOWN, predictions)
    # Masked classes still appear at the end of a ranking that is longer than the data's class list, or by ties at 0.
    predictions = predictions.copy()
    rank_count = predictions.shape[1]
    fallback = _rank_classes_by_frequency(scores)[:rank_count]
    for row in np.flatnonzero(is_absent.any(1)):
        ranking = dict.fromkeys([*predictions[row, ~is_absent[row]].tolist(), *fallback])
        predictions[row] = pad_ranking(list(ranking), rank_count)
    return predictions


def _rank_classes_by_frequency(scores: Scores) -> list[int]:
    """Return the data's class ids by descending training count. The mean logit breaks ties, not the class order."""
    counts = np.zeros(len(scores.class_ids)) if scores.class_counts is None else scores.class_counts
    indices = np.lexsort((scores.logits.mean(0), counts))[::-1]
    return scores.class_ids[indices[~scores.is_absent[indices]]].tolist()
