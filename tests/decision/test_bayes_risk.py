import numpy as np
import pytest

from fungiclef.competition.metrics import compute_costs
from fungiclef.decision.bayes_risk import minimize_expected_cost


@pytest.mark.parametrize("metric", ["track1", "track2", "track3", "track4"])
def test_prediction_has_minimum_bayes_risk(metric):
    class_ids = np.array([0, 1, 2, 3, -1])
    probabilities = np.random.default_rng(0).dirichlet(np.full(5, 0.1), 200)
    cost_matrix = np.array([compute_costs(metric, class_ids, np.full(5, prediction), [1]) for prediction in class_ids])
    risks = probabilities @ cost_matrix.T

    class_indices = minimize_expected_cost(probabilities, metric, is_poisonous=class_ids[:4] == 1)

    np.testing.assert_allclose(risks[np.arange(200), class_indices], risks.min(1), atol=2e-4)
