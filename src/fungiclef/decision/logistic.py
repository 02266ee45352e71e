"""Logistic regression with non-negative coefficients.

The constraint keeps a small sample from reversing the known direction of a feature. scikit-learn does not support it.
"""

from typing import Self

import numpy as np
from scipy.special import expit, log_expit

from fungiclef.config.schema import StrictModel

_INTERCEPT_L2_PENALTY = 0.01  # keeps the intercept finite when all targets are equal


class PlattScaler(StrictModel):
    """Platt scaling: a probability that is a non-decreasing sigmoid of one value."""

    slope: float
    intercept: float

    @classmethod
    def fit(cls, values: np.ndarray, targets: np.ndarray) -> Self:
        """Fit on `values` and boolean `targets`, both `(num_samples,)`."""
        coefficients, intercept = fit_logistic_regression(values[:, None], targets, l2_penalty=0.1)
        return cls(slope=coefficients.item(), intercept=intercept)

    def predict_proba(self, values: np.ndarray) -> np.ndarray:
        return expit(self.slope * values + self.intercept)


def fit_logistic_regression(
    features: np.ndarray, targets: np.ndarray, sample_weight: np.ndarray | None = None, l2_penalty: float = 1
) -> tuple[np.ndarray, float]:
    """Return the non-negative coefficients, `(num_features,)`, and the intercept.

    Args:
        features: `(num_samples, num_features)`.
        targets: Booleans, `(num_samples,)`.
        sample_weight: `(num_samples,)`. The default is 1.
        l2_penalty: Applies to the coefficients of the standardized features.
    """
    from scipy.optimize import minimize  # slow to import, and not needed for prediction

    num_samples, num_features = features.shape
    weights = np.ones(num_samples) if sample_weight is None else sample_weight
    mean = features.mean(0, dtype=float)
    std = features.std(0, dtype=float) + 1e-9
    design_matrix = np.column_stack([(features - mean) / std, np.ones(num_samples)])
    penalties = np.append(np.full(num_features, l2_penalty), _INTERCEPT_L2_PENALTY)

    def compute_loss_and_gradient(parameters: np.ndarray) -> tuple[float, np.ndarray]:
        log_odds = design_matrix @ parameters
        losses = -log_expit(np.where(targets, log_odds, -log_odds))
        residuals = expit(log_odds) - targets
        loss = weights @ losses + penalties @ parameters**2 / 2
        gradient = (weights * residuals) @ design_matrix + penalties * parameters
        return loss, gradient

    bounds = [*[(0, None)] * num_features, (None, None)]
    result = minimize(compute_loss_and_gradient, np.zeros(len(bounds)), jac=True, method="L-BFGS-B", bounds=bounds)
    coefficients = result.x[:-1] / std
    return coefficients, float(result.x[-1] - coefficients @ mean)
