import itertools

import numpy as np

from fungiclef.competition.metrics import compute_macro_f1
from fungiclef.decision.expected_f1 import TopKProbabilities, maximize_expected_f1


def test_maximization_beats_argmax_in_exact_expectation():
    probabilities = np.array([[0.85, 0.15, 0]] * 6 + [[0.55, 0.45, 0]])

    def compute_expected_f1(predictions):
        expectation = 0
        for targets in map(np.array, itertools.product(range(2), repeat=7)):
            expectation += probabilities[np.arange(7), targets].prod() * compute_macro_f1(targets, predictions)
        return expectation

    predictions = maximize_expected_f1(TopKProbabilities.from_dense(probabilities))

    assert predictions.tolist() == [0] * 6 + [1]
    assert compute_expected_f1(predictions) > compute_expected_f1(probabilities.argmax(1))
