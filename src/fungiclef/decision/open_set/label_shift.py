"""Label-shift estimation: the unknown fraction of an unlabeled table, and the matching correction of the log-odds.

The table's unknown log-odds are modeled as a mixture of three densities: validation's known observations, its unknown
ones, and *near* unknowns that are interpolated between the two. The third is needed because validation's few unknown
classes may all be far from the known ones. The log-odds may also have a common *drift*, because the final model was
trained on more images or uses more views. The posterior is evaluated on a grid, with priors centered on validation, so
the estimates stay near validation's where the table cannot separate these effects. A Bayes factor compares the mixture
with the hypothesis that the table is a closed set.
"""

from dataclasses import dataclass

import numpy as np
from scipy.special import expit, log_expit, log_softmax, logit, logsumexp, softmax

from fungiclef.decision.logistic import fit_logistic_regression
from fungiclef.decision.open_set.examples import OpenSetExamples

# Priors and grid
_FRACTION_PRIOR_STD = 1.0  # of the log-odds of the unknown fraction
_DRIFT_PRIOR_STD = 0.25  # in standard deviations of the known examples' log-odds
_NEAR_PRIOR_COUNT = 20  # with this many unknown examples, the prior mean of the near fraction is about 1/3
_CLOSED_SET_PRIOR = 0.25  # the probability that a table has no unknown observation
_MIN_UNKNOWN_FRACTION = 1e-3  # for a closed set, so that a clearly unknown observation is still rejected
_GRID_Z_SCORES = np.linspace(-3, 3, 25)
_GRID_NEAR_FRACTIONS = np.linspace(0, 0.9, 10)

# Likelihood
_NUM_BINS = 200
_NUM_QUANTILES = 2000
_OUTLIER_MASS = 0.01
_MAX_EFFECTIVE_SAMPLE_SIZE = 500  # tempers the likelihood, because the densities are only estimates
_RARITY_QUANTILES = (0.2, 0.4, 0.6, 0.8)

# Correction
_KNOT_OFFSETS = np.array([0, 2, 4, 8, 16])  # in median absolute deviations of the known examples' log-odds
_MAX_PIECEWISE_LOSS_RATIO = 0.95  # relative to the linear fit
_CORRECTION_WEIGHT = 0.95  # below 1, so that a flat segment preserves the ranking


@dataclass(frozen=True)
class LabelShift:
    """The estimated shift from validation to an unlabeled table.

    Attributes:
        unknown_fraction: The posterior estimate for the table.
        corrections: Knots (log-odds, correction) of the piecewise linear term that adapts the log-odds to the table.
        is_closed_set: Whether the table more probably has no unknown observation than any. False for an empty table.
    """

    unknown_fraction: float
    corrections: list[tuple[float, float]]
    is_closed_set: bool


def estimate_label_shift(
    log_odds: np.ndarray, is_unknown: np.ndarray, sample_weight: np.ndarray, test_log_odds: np.ndarray
) -> LabelShift:
    """Estimate the shift from the validation examples to a table.

    Args:
        log_odds: The unknown log-odds of the validation examples, `(num_examples,)`.
        is_unknown: Their labels, `(num_examples,)`.
        sample_weight: Their weights, `(num_examples,)`.
        test_log_odds: Those of the table, `(num_observations,)`. If it is empty, the result follows from the priors.
    """
    known = _compute_weighted_quantiles(log_odds[~is_unknown], sample_weight[~is_unknown])
    unknown = _compute_weighted_quantiles(log_odds[is_unknown], sample_weight[is_unknown])
    rng = np.random.default_rng(0)
    near = known + rng.random(_NUM_QUANTILES) * (rng.permutation(unknown) - known)

    # The grid has the shape (unknown fraction, near fraction of the unknowns, drift).
    fraction_log_odds = logit(np.average(is_unknown, weights=sample_weight)) + _FRACTION_PRIOR_STD * _GRID_Z_SCORES
    drifts = _DRIFT_PRIOR_STD * known.std() * _GRID_Z_SCORES
    near_prior_strength = sample_weight[is_unknown].sum() / _NEAR_PRIOR_COUNT
    gaussian_log_prior = -(_GRID_Z_SCORES[:, None, None] ** 2 + _GRID_Z_SCORES**2) / 2
    log_posterior = gaussian_log_prior + near_prior_strength * np.log(1 - _GRID_NEAR_FRACTIONS[:, None])

    closed_set_probability = 0.0
    if len(test_log_odds):
        estimate_density = _BinnedKernelDensity(log_odds, bandwidth=known.std() * len(log_odds) ** -0.2)  # Scott's rule
        known_density = estimate_density(known)
        far_densities = np.outer(1 - _GRID_NEAR_FRACTIONS, estimate_density(unknown))
        near_densities = np.outer(_GRID_NEAR_FRACTIONS, estimate_density(near))
        fractions = expit(fraction_log_odds)[:, None, None]
        densities = fractions * (far_densities + near_densities) + (1 - fractions) * known_density
        densities += _OUTLIER_MASS / _NUM_BINS
        observed = np.column_stack([estimate_density(test_log_odds - drift) for drift in drifts])  # (bins, drifts)
        sample_size = min(1 / (1 / len(test_log_odds) + 1 / sample_weight.sum()), _MAX_EFFECTIVE_SAMPLE_SIZE)
        log_posterior = log_softmax(log_posterior) + sample_size * np.log(densities) @ observed

        # The closed-set model has only the drift axis.
        closed_log_likelihoods = sample_size * np.log(known_density + _OUTLIER_MASS / _NUM_BINS) @ observed
        closed_log_marginal = logsumexp(log_softmax(-(_GRID_Z_SCORES**2) / 2) + closed_log_likelihoods)
        log_bayes_factor = closed_log_marginal - logsumexp(log_posterior)
        closed_set_probability = float(expit(logit(_CLOSED_SET_PRIOR) + log_bayes_factor))

    posterior = softmax(log_posterior)
    fraction = float(expit(posterior.sum((1, 2)) @ fraction_log_odds))
    is_closed_set = closed_set_probability > 0.5
    if is_closed_set:
        fraction = max((1 - closed_set_probability) * fraction, _MIN_UNKNOWN_FRACTION)
    near_fraction = posterior.sum((0, 2)) @ _GRID_NEAR_FRACTIONS
    drift = posterior.sum((0, 1)) @ drifts

    component_weights = [1 - fraction, fraction * (1 - near_fraction), fraction * near_fraction]
    corrections = _fit_corrections(
        log_odds=np.concatenate([known, unknown, near]) + drift,
        is_unknown=np.repeat([False, True, True], _NUM_QUANTILES),
        sample_weight=np.repeat(component_weights, _NUM_QUANTILES),
    )
    return LabelShift(fraction, corrections, is_closed_set)


def reweight_by_rarity(
    examples: OpenSetExamples, test_predicted_indices: np.ndarray, class_counts: np.ndarray
) -> np.ndarray:
    """Return sample weights under which `examples` predict rare classes as often as the table does.

    Rare classes get higher unknown scores, so a table with more of them would bias the unknown fraction upward.
    """
    edges = np.quantile(class_counts[examples.predicted_indices], _RARITY_QUANTILES)
    num_bins = len(edges) + 1
    class_bins = np.searchsorted(edges, class_counts)
    example_bins = class_bins[examples.predicted_indices]
    validation_mass = np.bincount(example_bins, weights=examples.sample_weight, minlength=num_bins)
    test_counts = np.bincount(class_bins[test_predicted_indices], minlength=num_bins)
    sample_weight = examples.sample_weight * (test_counts[example_bins] + 1) / validation_mass[example_bins]
    return sample_weight * examples.sample_weight.sum() / sample_weight.sum()


def _fit_corrections(
    log_odds: np.ndarray, is_unknown: np.ndarray, sample_weight: np.ndarray
) -> list[tuple[float, float]]:
    """Recalibrate `log_odds` with a non-decreasing function, and return the knots of the difference.

    The function is linear, unless a piecewise linear one fits much better, as it does when the true log-odds jump
    where the known examples end.
    """

    def fit_spline(knots: np.ndarray) -> tuple[np.ndarray, float]:
        """Return the fitted values at `knots`, and the log loss."""
        lower = knots[:-1]
        upper = knots[1:]
        slopes, intercept = fit_logistic_regression(np.clip(log_odds[:, None], lower, upper), is_unknown, sample_weight)
        values = np.clip(knots[:, None], lower, upper) @ slopes + intercept
        recalibrated = np.interp(log_odds, knots, values)
        return values, -sample_weight @ log_expit(np.where(is_unknown, recalibrated, -recalibrated))

    knots = np.array([log_odds.min(), log_odds.max()])
    values, linear_loss = fit_spline(knots)

    median = np.median(log_odds[~is_unknown])
    deviation = np.median(np.abs(log_odds[~is_unknown] - median))
    piecewise_knots = np.union1d(knots, np.clip(median + deviation * _KNOT_OFFSETS, *knots))
    piecewise_values, piecewise_loss = fit_spline(piecewise_knots)
    if piecewise_loss < _MAX_PIECEWISE_LOSS_RATIO * linear_loss:
        knots = piecewise_knots
        values = piecewise_values
    corrections = _CORRECTION_WEIGHT * (values - knots)
    return list(zip(knots.tolist(), corrections.tolist(), strict=True))


class _BinnedKernelDensity:
    """Gaussian kernel density estimates on fixed bins. Values outside the range count in the outermost bins."""

    def __init__(self, range_values: np.ndarray, bandwidth: float) -> None:
        bandwidth = max(bandwidth, 1e-6)
        self.edges = np.linspace(range_values.min() - 3 * bandwidth, range_values.max() + 3 * bandwidth, _NUM_BINS + 1)
        distances = (self.edges[1:, None] - self.edges[1:]) / bandwidth
        self.kernel = softmax(-(distances**2) / 2, axis=1)

    def __call__(self, values: np.ndarray) -> np.ndarray:
        """Return the probability mass of each bin, `(_NUM_BINS,)`."""
        counts, _ = np.histogram(np.clip(values, self.edges[0], self.edges[-1]), self.edges)
        return counts / len(values) @ self.kernel


def _compute_weighted_quantiles(values: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return `_NUM_QUANTILES` evenly spaced quantiles, which represent the weighted sample without weights."""
    order = np.argsort(values)
    cumulative_weights = np.cumsum(weights[order]) / weights.sum()
    levels = (np.arange(_NUM_QUANTILES) + 0.5) / _NUM_QUANTILES
    return values[order][np.searchsorted(cumulative_weights, levels)]
