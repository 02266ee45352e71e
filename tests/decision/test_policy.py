import numpy as np
import pytest

from decision_support import NUM_CLASSES, fit_without_estimate, predict_class_ids, sample_labels, simulate_scores
from fungiclef.competition.editions import get_edition
from fungiclef.decision import policy
from fungiclef.decision.logistic import PlattScaler
from fungiclef.decision.parts.companions import SameDaySmoothing
from fungiclef.decision.parts.expected import ExpectedF1


@pytest.mark.parametrize("reject_fraction", [None, 0.2])
def test_single_observation_tables_match_full_table(reject_fraction):
    validation = simulate_scores(sample_labels(0, 300, unknown_fraction=0.2), signal=2.5, seed=5)
    test = simulate_scores(sample_labels(1, 300, unknown_fraction=0.2), signal=2.5, seed=6)
    decision = fit_without_estimate(validation, reject_fraction=reject_fraction, disabled_parts=["expected"])
    # Enable expected-F1 maximization regardless of its validation gain.
    decision.policy.min_probability = None
    decision.policy.max_unknown_probability = None
    decision.policy.parts.append(ExpectedF1())
    decision.policy.fit_reference(validation)

    expected = predict_class_ids(decision, test)
    actual = np.concatenate([predict_class_ids(decision, test.take([row])) for row in range(300)])

    assert np.mean(actual == expected) > 0.9
    assert np.mean(actual == -1) == pytest.approx(np.mean(expected == -1), abs=0.05)


def test_probabilities_are_independent_of_block_size(monkeypatch):
    labels = np.repeat(sample_labels(0, 100), 3)
    scores = simulate_scores(labels, signal=2, seed=1, metadata={"date": (np.arange(300) // 3 % 50).astype(str)})
    decision = fit_without_estimate(scores)
    decision.policy.parts.insert(1, SameDaySmoothing(same_species=PlattScaler(slope=5, intercept=-2)))
    expected = decision.predict_proba(scores)

    monkeypatch.setattr(policy, "_MAX_BLOCK_VALUES", 7 * NUM_CLASSES)

    np.testing.assert_allclose(decision.predict_proba(scores), expected, atol=1e-6)


def test_track3_without_poison_list_warns_and_predicts():
    scores = simulate_scores(sample_labels(0, 200), signal=5, seed=1)
    result = fit_without_estimate(scores, metric="track3").predict(scores, get_edition("2024"))
    assert "--poison" in result.warnings[0]
    assert np.mean(result.predictions[:, 0] == scores.labels) > 0.9
