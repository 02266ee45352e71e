"""The parts `pooling` and `count`, which reduce the logits of an observation's images to one row."""

from typing import ClassVar, Literal, get_args

import numpy as np

from fungiclef.decision.functional import safe_log, softmax
from fungiclef.decision.parts.base import FitContext, FitResult, LogitAdjustment, ObservationLogits, Proposal
from fungiclef.decision.significance import is_significant_improvement

PoolingMethod = Literal["mean logits", "mean probabilities", "peak logits"]


class Pooling(LogitAdjustment):
    """Pools the temperature-scaled logits of an observation's images. It is the first part of every policy."""

    name: Literal["pooling"] = "pooling"
    method: PoolingMethod = "mean logits"

    @classmethod
    def fit(cls, context: FitContext) -> FitResult:
        part = cls()
        if context.scores.observations.sizes.max() > 1:
            losses = {
                method: context.candidates.compute_calibrated_losses(cls(method=method).evidence(context.validation))
                for method in get_args(PoolingMethod)
            }
            best_method = min(losses, key=lambda method: losses[method].mean())
            if is_significant_improvement(losses[part.method], losses[best_method]):
                part = cls(method=best_method)
        return FitResult(part, note=part.method)

    @classmethod
    def fit_fallback(cls, context: FitContext) -> FitResult:
        return FitResult(cls())

    def evidence(self, state: ObservationLogits) -> np.ndarray:
        if self.method == "mean logits":
            return state.mean_logits
        pooled_logits = np.empty_like(state.logits)
        for rows, logits in state.scores.observations.iter_blocks(state.scores.logits):
            scaled_logits = state.inverse_temperature * logits  # (block_size, num_images, num_classes)
            if self.method == "peak logits":
                pooled_logits[rows] = scaled_logits.max(1)
            else:
                pooled_logits[rows] = safe_log(softmax(scaled_logits).mean(1))
        return pooled_logits

    def apply(self, state: ObservationLogits) -> None:
        state.pooled_logits = self.evidence(state)
        state.logits += np.float32(self.weight) * state.pooled_logits


class ImageCountScaling(LogitAdjustment):
    """Makes the inverse temperature linear in the log of the observation's image count."""

    allow_negative_weight: ClassVar[bool] = True
    name: Literal["count"] = "count"

    @classmethod
    def fit(cls, context: FitContext) -> FitResult:
        if context.scores.observations.sizes.max() == 1:
            return FitResult(note="off (every observation has one image)")
        return FitResult(proposals=[Proposal(cls())])

    def evidence(self, state: ObservationLogits) -> np.ndarray:
        log_image_counts = np.log(state.scores.observations.sizes, dtype=np.float32)
        return state.pooled_logits * log_image_counts[:, None]
