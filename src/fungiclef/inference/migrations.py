"""Reads the calibration of checkpoint format 2, which is an entry of the reference header. Format 1 has none."""

from dataclasses import dataclass
from typing import Any

from fungiclef.decision.open_set.calibrator import OpenSetCalibrator


@dataclass(frozen=True)
class MigratedCalibration:
    """The parameters from which the current `Calibration` and outlier calibrator are built."""

    calibrator: OpenSetCalibrator
    inverse_temperature: float
    max_probability: float
    is_validated: bool
    median_distance: float
    distance_threshold: float


def migrate_calibration(header: dict[str, Any]) -> MigratedCalibration | None:
    """Return the calibration in a reference header of format 2, or None for a later format."""
    stored = header.get("calibration")
    if not stored:
        return None
    # Format 2 stored a logistic regression on the unscaled max logit and the kNN distance.
    logit_weight, distance_weight, intercept = stored["unseen_weights"]
    coefficients = {"max_logit": -logit_weight / stored["scale"], "knn_distance": distance_weight}
    return MigratedCalibration(
        calibrator=OpenSetCalibrator(coefficients=coefficients, intercept=intercept),
        inverse_temperature=stored["scale"],
        max_probability=stored["ceiling"],
        is_validated=stored["held_out"] > 0,
        median_distance=stored["typical_distance"],
        distance_threshold=stored["distance_limit"],
    )
