"""The part `tail`: post-hoc logit adjustment for long-tailed classes (Menon et al., 2021)."""

from typing import ClassVar, Literal

import numpy as np

from fungiclef.decision.parts.base import FitContext, FitResult, LogitAdjustment, ObservationLogits, Proposal
from fungiclef.decision.serialization import stored_as


class TailAdjustment(LogitAdjustment):
    """Adds a multiple of each class's log training count. A negative weight removes a bias toward head classes."""

    allow_negative_weight: ClassVar[bool] = True
    name: Literal["tail"] = "tail"
    log_counts: list[float]
    """Those of the validation scores. They apply to scores that have no `class_counts`."""
    use_fitted_counts: bool = stored_as("always_these_counts", default=False)
    """Apply `log_counts` to all scores. Only the migration of stored decisions sets it."""

    @classmethod
    def fit(cls, context: FitContext) -> FitResult:
        class_counts = context.scores.class_counts
        if class_counts is None:
            return FitResult(note="off (the scores have no class_counts)")
        part = cls(log_counts=_compute_log_counts(class_counts).tolist())
        return FitResult(proposals=[Proposal(part)])

    def evidence(self, state: ObservationLogits) -> np.ndarray:
        class_counts = state.scores.class_counts
        if class_counts is None or self.use_fitted_counts:
            log_counts = np.array(self.log_counts, np.float32)
        else:
            log_counts = _compute_log_counts(class_counts).astype(np.float32)
        return np.broadcast_to(log_counts, state.logits.shape)

    def transfer(self, source: ObservationLogits, target: ObservationLogits) -> None:
        self.use_fitted_counts = False


def _compute_log_counts(class_counts: np.ndarray) -> np.ndarray:
    """Return the log counts. An untrained class gets their mean, or a negative weight would favor it above all."""
    is_trained = class_counts > 0
    log_counts = np.log(np.maximum(class_counts, 1))
    mean_log_count = log_counts.sum() / max(is_trained.sum(), 1)
    return np.where(is_trained, log_counts, mean_log_count)
