import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from decision_support import OPEN_EDITION, predict_class_ids
from fungiclef.competition.editions import get_edition
from fungiclef.decision.decision import create_entropy_decision, create_winner_decision
from fungiclef.decision.rules import RULE_NAMES, PooledLogits, WinnerEngine, WinnerRules, apply_rules
from fungiclef.errors import UserError
from support import create_noisy_logits, create_scores, read_predictions, run_command, save_scores

PUBLISHED_RULES = WinnerRules(threshold=9.8, slack=0.7, margin=1.2, single_image_level=15, hard_tail=[3])


def predict_with_rules(scores, rules=None):
    return WinnerEngine(rules or WinnerRules()).predict(scores, OPEN_EDITION)


def resolve_default_rules(scores):
    return WinnerEngine(WinnerRules()).resolve_rules(PooledLogits.from_scores(scores), scores)


def apply_published_rules(logits):
    """A scalar reference implementation of `PUBLISHED_RULES` for one observation."""
    mean_logits = logits.mean(0)
    max_logits = logits.max(0)
    top_indices = np.argsort(-mean_logits)[:3]
    top_index = top_indices[0]
    if max_logits.argmax() == 3 and top_index != 3 and max_logits.max() > 9.1:
        return 3
    if 3 in top_indices and mean_logits[3] > 9.1 and mean_logits[top_index] - mean_logits[3] < 1.2:
        return 3
    if mean_logits[top_index] > 9.8:
        return top_index
    return max_logits.argmax() if len(logits) > 1 and max_logits.max() > 15 else -1


@pytest.mark.parametrize(
    ("logits", "expected_class", "expected_rule"),
    [
        ([[9, 0, 0, 9.2], [9, 0, 0, 0]], 3, 0),
        ([[0, 0, 0, 9.2]], 3, 1),
        ([[0, 0, 0, 9.0]], -1, 5),
        ([[11, 0, 0, 10]], 3, 2),
        ([[11, 10.5, 0, 10]], 3, 2),
        ([[11, 10.5, 10.2, 10]], 0, 3),
        ([[11.3, 0, 0, 10]], 0, 3),
        ([[9.9, 0, 0, 0]], 0, 3),
        ([[0, 16, 0, 0], [2, 0, 0, 0]], 1, 4),
        ([[0, 14, 0, 0], [2, 0, 0, 0]], -1, 5),
        ([[9.7, 0, 0, 0]], -1, 5),
    ],
)
def test_first_matching_rule_decides(logits, expected_class, expected_rule):
    scores = create_scores(logits, ["a"] * len(logits))
    predictions, rule_indices = apply_rules(PUBLISHED_RULES, PooledLogits.from_scores(scores), scores.class_ids)
    assert predictions.tolist() == [expected_class]
    assert rule_indices.tolist() == [expected_rule]


@given(st.integers(0, 2**32))
def test_vectorized_rules_match_scalar_reference(seed):
    rng = np.random.default_rng(seed)
    scores = create_scores(rng.normal(6, 4, (80, 6)), rng.integers(40, size=80))
    result = predict_with_rules(scores, PUBLISHED_RULES)
    expected = [apply_published_rules(scores.logits[scores.observation_ids == key]) for key in result.observation_ids]
    assert result.predictions[:, 0].tolist() == expected


@given(st.integers(0, 2**32), st.sampled_from([1 / 64, 1 / 2, 32]), st.sampled_from([0, -8, 16]))
def test_default_rules_are_invariant_to_affine_logit_transforms(seed, scale, shift):
    rng = np.random.default_rng(seed)
    logits = rng.normal(0, 2, (300, 120))
    observation_ids = rng.integers(150, size=300)
    expected = predict_with_rules(create_scores(logits, observation_ids))
    actual = predict_with_rules(create_scores(scale * (logits + shift), observation_ids))
    np.testing.assert_array_equal(actual.predictions, expected.predictions)


def test_default_rules_find_hard_tail_classes_and_reject_the_fraction():
    logits = create_noisy_logits(np.arange(400) % 4, 6, signal=9, seed=0)
    scores = create_scores(logits, class_counts=[50, 50, 50, 2, 2, 90])
    assert resolve_default_rules(scores).hard_tail == [4]
    assert (predict_with_rules(scores, WinnerRules(reject_fraction=0.1)).predictions == -1).sum() == 40


def test_invalid_hard_tail_id_is_rejected():
    with pytest.raises(UserError, match=r"--hard-tail.*17"):
        predict_with_rules(create_scores(np.eye(3)), WinnerRules(hard_tail=[1, 17]))


def test_details_count_decided_and_changed_predictions():
    scores = create_scores([[11, 0, 0, 10], [1, 0, 0, 0], [12, 0, 0, 0]])
    details = predict_with_rules(scores, PUBLISHED_RULES).details
    assert f"{RULE_NAMES[2]}: decided 1, changed 1" in details
    assert f"{RULE_NAMES[3]}: decided 1, changed 0" in details


def test_postprocess_applies_constants_and_writes_histogram(tmp_path):
    scores = create_scores([[11, 0, 0, 10], [1, 0, 0, 0], [12, 0, 0, 0]], labels=[3, -1, 0])
    path = save_scores(scores, tmp_path / "scores.npz")
    constants = "--threshold", 9.8, "--slack", 0.7, "--margin", 1.2, "--single-photo-level", 15, "--hard-tail", 3
    run_command("postprocess", path, "--val", path, "--out", tmp_path / "submission.csv", *constants)
    assert read_predictions(tmp_path / "submission.csv") == {"0": "3", "1": "-1", "2": "0"}
    assert (tmp_path / "submission.png").read_bytes().startswith(b"\x89PNG")


def test_small_table_uses_validation_statistics():
    labels = np.arange(400) % 20
    validation = create_scores(create_noisy_logits(labels, 20, signal=6, seed=0), labels=labels)
    test_labels = [0, 1, 2, 3, 4, 5, 6, -1, -1]
    test = create_scores(create_noisy_logits(test_labels, 20, signal=7, seed=1))
    assert resolve_default_rules(test).hard_tail == []
    assert "--val" in predict_with_rules(test).warnings[0]

    result = create_winner_decision(WinnerRules(), OPEN_EDITION, validation, test).predict(test, OPEN_EDITION)

    assert result.predictions[:, 0].tolist() == test_labels
    assert result.precision is not None


@pytest.mark.parametrize(("num_classes", "support_sizes"), [(1604, (54, 55, 403, 404)), (100, (12, 13, 42, 43))])
def test_entropy_limits_scale_with_class_count(num_classes, support_sizes):
    # Each row is uniform over `size` classes, so its entropy is log(size).
    logits = np.array([np.where(np.arange(num_classes) < size, 50, 0) for size in support_sizes], float)
    logits[:2] = logits[:2, ::-1]  # the first two rows predict common classes
    scores = create_scores(logits, class_counts=1 + np.arange(num_classes))
    is_rejected = predict_class_ids(create_entropy_decision(get_edition("2023")), scores) == -1
    assert is_rejected.tolist() == [False, True, False, True]
