import pytest

from decision_support import OPEN_EDITION
from fungiclef.decision.pseudo_labels import create_pseudo_labels, describe_pseudo_labels
from fungiclef.decision.rules import WinnerEngine, WinnerRules
from support import create_scores


@pytest.mark.parametrize(
    ("fraction", "balanced", "expected_ids"), [(0.5, False, "034"), (1, False, "01345"), (0.25, True, "05")]
)
def test_pseudo_labels_are_most_confident_accepted_predictions(fraction, balanced, expected_ids):
    scores = create_scores([[9, 0], [6, 0], [1, 0], [8, 0], [7, 0], [0, 5]])
    result = WinnerEngine(WinnerRules(threshold=2)).predict(scores, OPEN_EDITION)
    table = create_pseudo_labels(scores, result, fraction, balanced)
    assert table["observation_id"].tolist() == list(expected_ids)


def test_pseudo_labels_without_validation_drop_low_probability_rows():
    scores = create_scores([[9] + [0] * 49, [0] + [10] * 49])
    result = WinnerEngine(WinnerRules()).predict(scores, OPEN_EDITION)
    table = create_pseudo_labels(scores, result, fraction=1, balanced=False)
    assert table["observation_id"].tolist() == ["0"]
    assert "precision" not in table
    assert "%" not in describe_pseudo_labels(table)


def test_estimated_precision_matches_actual_precision(fitted_decision, unseen_scores):
    result = fitted_decision.predict(unseen_scores, OPEN_EDITION)
    table = create_pseudo_labels(unseen_scores, result, fraction=1, balanced=True)
    is_correct = table["class_id"] == unseen_scores.labels[table["observation_id"].astype(int)]
    assert table["precision"].mean() == pytest.approx(is_correct.mean(), abs=0.03)
    assert table["precision"].min() >= 0.5
    assert f"{table['precision'].mean():.0%}" in describe_pseudo_labels(table)
