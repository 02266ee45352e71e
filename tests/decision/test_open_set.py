from dataclasses import replace

import numpy as np
import pytest

from decision_support import NUM_CLASSES, fit_without_estimate, predict_class_ids, sample_labels, simulate_scores
from fungiclef.decision.fitting import FitSettings, fit_decision
from fungiclef.decision.open_set.scores import SCORE_FUNCTIONS, ScoreInputs, compute_scores
from support import create_noisy_logits, create_scores


def test_every_score_is_larger_for_less_confident_row():
    logits = np.array([[9.0, 0, 0], [1, 0.9, 0.8]])
    distances = np.array([0.1, 0.9])
    scores = compute_scores(ScoreInputs(logits, logits, distances, distances))
    assert scores.keys() == SCORE_FUNCTIONS.keys()
    assert all(uncertain > confident for confident, uncertain in scores.values())


def test_calibrator_uses_informative_prototype_distance():
    labels = sample_labels(0, unknown_fraction=0.2)
    similarities = (labels >= 0) + np.random.default_rng(1).normal(0, 0.2, len(labels))
    decision = fit_decision([simulate_scores(labels, signal=1, seed=2, closeness=similarities)], FitSettings())
    assert decision.policy.open_set_calibrator.coefficients["prototype_distance"] > 0
    assert decision.local.unknown_auroc > 0.98


def test_image_count_does_not_leak_into_unknown_probability():
    labels = sample_labels(0, unknown_fraction=0.2)
    has_three_images = np.random.default_rng(1).random(900) < np.where(labels < 0, 0.8, 0.2)
    observation_ids = np.repeat(np.arange(900), np.where(has_three_images, 3, 1))
    # The logits are independent of whether the label is unknown.
    logits = create_noisy_logits(sample_labels(0)[observation_ids], NUM_CLASSES, signal=1, seed=2)
    validation = create_scores(logits, observation_ids, labels=labels[observation_ids])

    probabilities = fit_without_estimate(validation).predict_proba(validation)[:, -1]

    assert probabilities[has_three_images].mean() == pytest.approx(probabilities[~has_three_images].mean(), abs=0.05)


def test_unknowns_are_simulated_if_validation_has_none():
    validation = simulate_scores(sample_labels(0), signal=5, seed=1)
    test = simulate_scores(sample_labels(1, unknown_fraction=0.3), signal=5, seed=2)
    is_rejected = predict_class_ids(fit_without_estimate(validation, test), test) == -1
    assert is_rejected[test.labels < 0].mean() > 0.8
    assert is_rejected[test.labels >= 0].mean() < 0.1


@pytest.mark.parametrize(("unknown_fraction", "drift"), [(0.02, 0), (0.5, 0), (0.15, 0.3), (0.15, -0.3)])
def test_label_shift_estimate_is_robust_to_logit_drift(unknown_fraction, drift):
    validation = simulate_scores(sample_labels(0, unknown_fraction=0.15), signal=4, seed=1)
    test = simulate_scores(sample_labels(1, unknown_fraction=unknown_fraction), signal=4, seed=2)
    test = replace(test, logits=test.logits + np.float32(drift))
    decision = fit_without_estimate(validation, test, disabled_parts=["expected"])
    assert decision.predict_proba(test)[:, -1].mean() == pytest.approx(unknown_fraction, abs=0.05)


def test_label_shift_estimate_is_robust_to_more_rare_classes():
    half = NUM_CLASSES // 2
    class_counts = np.repeat([5, 50], half)

    def create_table(rare_fraction, seed):
        rng = np.random.default_rng(seed)
        is_rare = rng.random(3000) < rare_fraction
        is_unknown = rng.random(3000) < 0.1
        labels = np.where(is_unknown, -1, rng.integers(half, size=3000) + half * ~is_rare)
        return simulate_scores(labels, np.where(is_rare, 2.6, 4)[:, None], seed + 10, class_counts=class_counts)

    test = create_table(rare_fraction=0.8, seed=1)
    decision = fit_without_estimate(create_table(rare_fraction=0.2, seed=0), test)
    assert decision.predict_proba(test)[:, -1].mean() == pytest.approx(0.1, abs=0.1)


def test_near_unknowns_are_detected_despite_class_dependent_confidence():
    def create_table(seed, unknown_logit):
        labels = sample_labels(seed, 200, unknown_fraction=0.15)
        top_classes = np.where(labels < 0, sample_labels(seed + 2, 200), labels)
        class_offsets = np.linspace(0, 3, NUM_CLASSES)
        logits = np.random.default_rng(seed).normal(0, 0.1, (200, NUM_CLASSES))
        logits[np.arange(200), top_classes] += class_offsets[top_classes] + np.where(labels < 0, unknown_logit, 8)
        return create_scores(logits, labels=labels)

    test = create_table(seed=1, unknown_logit=6.5)
    decision = fit_without_estimate(create_table(seed=0, unknown_logit=3), test)
    is_rejected = predict_class_ids(decision, test) == -1
    assert is_rejected[test.labels < 0].mean() > 0.8
    assert is_rejected[test.labels >= 0].mean() < 0.05
