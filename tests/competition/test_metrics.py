"""The metrics, against worked examples and scikit-learn."""

import numpy as np
import pytest
from sklearn.metrics import accuracy_score, f1_score, precision_score, recall_score

from fungiclef.competition.metrics import compute_all_metrics, compute_auroc, compute_macro_f1


def test_macro_f1_of_the_competition_example():
    assert compute_macro_f1(np.array([2, 1, 0, 0]), np.array([2, 1, 0, 1])) == pytest.approx(0.7778, abs=1e-4)


@pytest.mark.parametrize("is_weighted", [False, True])
@pytest.mark.parametrize("target_classes_only", [False, True])
def test_macro_f1_equals_scikit_learn(is_weighted, target_classes_only):
    rng = np.random.default_rng(0)
    targets, random_ids = rng.integers(-1, 90, (2, 100))
    predictions = np.where(rng.random(100) < 0.5, targets, random_ids)
    sample_weight = rng.uniform(0.5, 2, 100) if is_weighted else None
    labels = np.unique(targets) if target_classes_only else None
    expected = f1_score(targets, predictions, labels=labels, average="macro", sample_weight=sample_weight)
    assert compute_macro_f1(targets, predictions, sample_weight, target_classes_only) == pytest.approx(expected)


def test_open_set_metrics_equal_scikit_learn():
    targets, predictions = np.random.default_rng(0).integers(-1, 3, (2, 100))
    is_unknown = targets == -1
    values = compute_all_metrics(targets, predictions[:, None], None)
    assert values["known_accuracy"] == pytest.approx(accuracy_score(targets[~is_unknown], predictions[~is_unknown]))
    assert values["unknown_precision"] == pytest.approx(precision_score(is_unknown, predictions == -1))
    assert values["unknown_recall"] == pytest.approx(recall_score(is_unknown, predictions == -1))


def test_auroc_ranks_unknown_higher_and_counts_a_tie_as_half():
    is_unknown = np.array([False, False, True, True])
    assert compute_auroc(is_unknown, np.array([0.1, 0.5, 0.5, 0.9])) == pytest.approx(3.5 / 4)
