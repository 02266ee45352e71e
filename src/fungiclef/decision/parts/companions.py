"""The part `companions`: logit smoothing across similar observations of one day, which are often one species."""

from collections.abc import Iterator
from typing import Literal

import numpy as np
import pandas as pd

from fungiclef.decision.logistic import PlattScaler
from fungiclef.decision.parts.base import FitContext, FitResult, LogitAdjustment, ObservationLogits
from fungiclef.scores import Scores

_MAX_OBSERVATIONS_PER_DAY = 2000  # a date with more is a placeholder


class SameDaySmoothing(LogitAdjustment):
    """Moves an observation's logits toward the affinity-weighted mean over the observations of its day."""

    name: Literal["companions"] = "companions"
    same_species: PlattScaler
    """Maps the correlation of two observations' logits to the probability that they are of the same species."""

    @classmethod
    def fit(cls, context: FitContext) -> FitResult:
        """Fit nothing: this part makes predictions depend on each other, and exists only in stored decisions."""
        return FitResult()

    def evidence(self, state: ObservationLogits) -> np.ndarray:
        shifts = np.zeros_like(state.pooled_logits)
        for rows in iter_same_day_rows(state.scores):
            logits = state.pooled_logits[rows]
            affinities = self.same_species.predict_proba(_compute_correlations(logits))
            np.fill_diagonal(affinities, 1)
            shifts[rows] = affinities @ logits / affinities.sum(1, keepdims=True) - logits
        return shifts


def iter_same_day_rows(scores: Scores) -> Iterator[np.ndarray]:
    """Yield the observation indices of each date that has several observations."""
    if "date" not in scores.metadata:
        return
    image_indices = scores.observations.first_image_indices
    # Folds are kept separate, because another fold's model was trained on this observation's label.
    folds = 0 if scores.folds is None else scores.folds[image_indices]
    keys = pd.DataFrame({"date": scores.metadata["date"][image_indices], "fold": folds})
    for (date, _), rows in keys.groupby(["date", "fold"]).indices.items():
        if date and 1 < len(rows) <= _MAX_OBSERVATIONS_PER_DAY:
            yield rows


def _compute_correlations(logits: np.ndarray) -> np.ndarray:
    """Return the Pearson correlation of each pair of rows, `(num_rows, num_rows)`."""
    centered = logits - logits.mean(1, keepdims=True)
    normalized = centered / (np.linalg.norm(centered, axis=1, keepdims=True) + 1e-9)
    return normalized @ normalized.T
