"""A fitted decision: from an ensemble's scores to probabilities per observation, and on to answers."""

from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated, Union

import numpy as np
from pydantic import Field

from fungiclef.competition import metrics
from fungiclef.competition.editions import Edition
from fungiclef.config.section import Section
from fungiclef.decision.expected import CANDIDATES, Candidates, cheapest
from fungiclef.decision.outcome import Outcome
from fungiclef.decision.parts.base import Beliefs, Part
from fungiclef.decision.parts.companions import Companions, same_day_observations
from fungiclef.decision.parts.expected import Expected
from fungiclef.decision.parts.photos import Count, Pooling
from fungiclef.decision.parts.priors import Priors
from fungiclef.decision.parts.tail import Tail
from fungiclef.decision.parts.unknown import Unknown
from fungiclef.decision.parts.weights import Weights
from fungiclef.decision.rejection import percentiles_of, threshold_for
from fungiclef.decision.unknowns.calibrator import OpenSetCalibrator
from fungiclef.errors import UserError
from fungiclef.scores import UNKNOWN, Scores

PARTS: tuple[type[Part], ...] = (Weights, Pooling, Count, Companions, Tail, Priors, Unknown, Expected)
"""In the order in which they are fitted and applied."""
PART_NAMES = {part.model_fields["name"].default: part for part in PARTS}
_BLOCK_VALUES = 1 << 22  # observations x classes that are worked on at once

if TYPE_CHECKING:
    SavedPart = Part
else:
    SavedPart = Annotated[Union[PARTS], Field(discriminator="name")]  # noqa: UP007


class Policy(Section):
    metric: str
    class_ids: list[int]
    scale: float = 1
    """Calibrates the ensemble's logits before they are pooled."""
    parts: list[SavedPart] = []
    """Those that are switched on."""
    min_probability: float | None = None
    """For macro-F1 without the part `expected`: a best class that is no likelier than this is rejected."""
    max_unknown_probability: float | None = None
    """Rejects above this unknown probability, if `expected` is off or the table appears to have no unknowns."""
    reject_share: float | None = None
    """Rejects this share of a table in place of the fitted choice."""
    percentiles: list[float] = []
    """Of the best class's probability in a large table. They turn a share into a threshold for a small one."""
    poisonous: list[int] | None = None
    """Class ids, for scores that do not say which classes are poisonous."""
    open_set: bool = True
    """False if the policy was fitted for a closed data set."""

    @property
    def may_reject(self) -> bool:
        """Whether a low class probability may lead to rejection. Two other rules replace that choice."""
        return self.open_set and self.reject_share is None and self.max_unknown_probability is None

    @property
    def open_set_calibrator(self) -> OpenSetCalibrator | None:
        """The calibrator of the part `unknown`, unless that part is off or is a constant prior."""
        unknown = self.part(Unknown)
        return unknown.calibrator if unknown and unknown.calibrator.coefficients else None

    def part[T: Part](self, kind: type[T]) -> T | None:
        return next((part for part in self.parts if isinstance(part, kind)), None)

    def drop_companions(self) -> "Policy":
        """Return this policy without the only part that lets observations affect each other's probabilities."""
        return self.model_copy(update={"parts": [part for part in self.parts if not isinstance(part, Companions)]})

    def beliefs(self, scores: Scores, knn_distances: np.ndarray | None = None) -> Beliefs:
        if scores.class_ids.tolist() != self.class_ids:
            raise UserError("The decision was fitted on other classes than these scores have, or in another order.")
        beliefs = Beliefs(scores, self.scale, knn_distances)
        for part in self.parts:
            part.apply(beliefs)
        return beliefs

    def probabilities(self, scores: Scores) -> np.ndarray:
        """Observations x (classes, then unknown)."""
        probabilities = np.empty((len(scores.observations), len(self.class_ids) + 1), np.float32)
        for rows, block in self._blocks(scores):
            probabilities[rows] = self.beliefs(block).probabilities()
        return probabilities

    def apply(self, scores: Scores, edition: Edition) -> Outcome:
        ranks = max(edition.answers, 5 if self.metric == "recall_at_5" else 1)
        is_poisonous, notes = self._poisonous(scores)
        candidates, cheapest_columns = self._candidates(scores, max(ranks, CANDIDATES), is_poisonous)
        top_scores = candidates.probabilities[:, 0]
        threshold = None
        if ranks > 1 or (self.open_set and not edition.open_set):
            columns = candidates.columns[:, :-1][:, :ranks]
        else:
            answers, threshold = self._choose(candidates, cheapest_columns, edition.open_set)
            columns = answers[:, None]
        is_known = columns[:, 0] < len(self.class_ids)
        moved = (is_known & (columns[:, 0] != candidates.columns[:, 0])).sum()
        return Outcome(
            scores.observations.ids,
            answers=np.append(scores.class_ids, UNKNOWN)[columns].astype(int),
            confidence=candidates.probability_of(columns[:, 0]),
            top_scores=top_scores,
            unknown_scores=candidates.probabilities[:, -1] if self.open_set_calibrator else 1 - top_scores,
            quantity="probability of the best class",
            threshold=threshold,
            notes=notes,
            details=[f"{moved:,} observations are answered with another class than their likeliest."],
        )

    def remember(self, large_table: Scores) -> None:
        """Keeps what a small table could not show of itself."""
        candidates, _ = self._candidates(large_table, CANDIDATES, self._poisonous(large_table)[0])
        self.percentiles = percentiles_of(candidates.probabilities[:, 0])
        if expected := self.part(Expected):
            expected.remember(candidates, self.may_reject)

    def carried_over(self, before: Scores, after: Scores, scale: float) -> "Policy":
        """This policy for other models, given the old and the new ensemble's scores of the same observations.

        The new logits, multiplied by `scale`, must be on the scale of the old ones.
        """
        policy = self.model_copy(update={"scale": self.scale * float(scale)}, deep=True)
        old_beliefs, new_beliefs = self.beliefs(before), policy.beliefs(after)
        for part in policy.parts:
            part.carry_over(old_beliefs, new_beliefs)
        return policy

    def _choose(
        self, candidates: Candidates, cheapest_columns: np.ndarray, open_set: bool
    ) -> tuple[np.ndarray, float | None]:
        """One column for each observation, and the threshold if one was used."""
        unknown, likeliest, top_scores = len(self.class_ids), candidates.columns[:, 0], candidates.probabilities[:, 0]
        columns, threshold = likeliest, self.min_probability
        if metrics.is_cost(self.metric):
            columns = cheapest_columns
        else:
            if expected := self.part(Expected):
                columns = expected.answers(candidates, self.may_reject)
            if self.max_unknown_probability is not None:
                columns = np.where(candidates.probabilities[:, -1] > self.max_unknown_probability, unknown, columns)
        if not open_set:
            return columns, None
        if self.reject_share is not None:
            columns = np.where(columns == unknown, likeliest, columns)
            threshold = threshold_for(top_scores, self.reject_share, self.percentiles)
        if threshold is not None:
            columns = np.where(top_scores > threshold, columns, unknown)
        return columns, threshold

    def _candidates(self, scores: Scores, count: int, is_poisonous: np.ndarray) -> tuple[Candidates, np.ndarray]:
        """The likeliest classes and, if the metric is a cost, the cheapest column of each observation."""
        blocks, block_rows, cheapest_columns = [], [], np.zeros(len(scores.observations), int)
        for rows, block in self._blocks(scores):
            probabilities = self.beliefs(block).probabilities()
            blocks.append(Candidates.of(probabilities, count))
            block_rows.append(rows)
            if metrics.is_cost(self.metric):
                cheapest_columns[rows] = cheapest(probabilities, self.metric, is_poisonous, self.open_set)
        return Candidates.joined(blocks, np.argsort(np.concatenate(block_rows))), cheapest_columns

    def _blocks(self, scores: Scores) -> Iterator[tuple[np.ndarray, Scores]]:
        """The table in pieces, each with the rows of its observations. Companions stay together."""
        observations = scores.observations
        leader = np.arange(len(observations))
        if self.part(Companions):
            for day in same_day_observations(scores):
                leader[day] = day[0]
        observations_up_to = np.cumsum(np.bincount(leader))
        block_numbers = observations_up_to[leader] // max(1, _BLOCK_VALUES // len(self.class_ids))
        block_of_photo = block_numbers[observations.of_photo]
        scores = replace(scores, embeddings=None, paths=None)
        for number in np.unique(block_numbers):
            yield np.flatnonzero(block_numbers == number), scores.take(np.flatnonzero(block_of_photo == number))

    def _poisonous(self, scores: Scores) -> tuple[np.ndarray, list[str]]:
        """Whether each class is poisonous, and a note if that matters and is not known."""
        if scores.poisonous is not None:
            return scores.poisonous.astype(bool), []
        notes = []
        if self.poisonous is None and self.metric in ("track2", "track3"):
            notes.append(
                f"There is no list of poisonous species, so the answers ignore the poison cost of {self.metric}. "
                "Give one with --poison poison_status_list.csv."
            )
        return np.isin(self.class_ids, self.poisonous or []), notes
