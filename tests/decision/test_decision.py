import json
from dataclasses import replace

import numpy as np
import pytest

from decision_support import OPEN_EDITION, predict_class_ids, sample_labels, simulate_scores
from fungiclef.competition.editions import get_edition
from fungiclef.decision.decision import Decision, create_entropy_decision, create_winner_decision
from fungiclef.decision.expected_f1 import F1Statistics
from fungiclef.decision.parts.expected import ExpectedF1
from fungiclef.decision.parts.priors import NaiveBayesPrior
from fungiclef.decision.parts.tail import TailAdjustment
from fungiclef.decision.policy import Policy
from fungiclef.decision.rules import EntropyRule, ReferenceStatistics, WinnerRules
from fungiclef.errors import UserError
from fungiclef.evaluation.answers import Answers
from support import read_predictions, run_command, save_scores, write_file


@pytest.fixture(params=["policy", "winner", "entropy"])
def decision(request, fitted_decision, unseen_scores):
    """A decision with each engine."""
    if request.param == "winner":
        return create_winner_decision(WinnerRules(hard_tail=[]), OPEN_EDITION, test=unseen_scores)
    if request.param == "entropy":
        return create_entropy_decision(OPEN_EDITION, test=unseen_scores)
    return fitted_decision


def test_with_reject_fraction_overrides_every_engine(decision, unseen_scores):
    predictions = predict_class_ids(decision.with_reject_fraction(0.4), unseen_scores)
    assert np.mean(predictions == -1) == pytest.approx(0.4)


def test_every_engine_predicts_in_format_of_given_edition(decision, unseen_scores):
    scores = replace(unseen_scores, unanswered=np.array(["unreadable"]))
    predictions = Answers.from_scores(scores, decision, get_edition("2025")).submission.predictions
    assert predictions.shape == (2001, 10)
    assert (predictions != -1).all()


def test_json_round_trip_preserves_decision(decision, tmp_path):
    path = write_file(tmp_path / "a.decision.json", decision.model_dump_json())
    assert Decision.load(path).model_dump_json() == decision.model_dump_json()


@pytest.mark.parametrize(
    ("model_type", "expected_keys"),
    [
        (Policy, {"scale", "reject_share", "poisonous"}),
        (WinnerRules, {"reject_share", "single_photo_level"}),
        (ReferenceStatistics, {"spread"}),
        (EntropyRule, {"rare_share", "reject_share"}),
        (TailAdjustment, {"always_these_counts"}),
        (NaiveBayesPrior, {"strength"}),
        (ExpectedF1, {"large_table"}),
        (F1Statistics, {"class_sizes", "answers", "hits"}),
    ],
)
def test_stored_keys_are_stable(model_type, expected_keys):
    model = model_type.model_construct(**dict.fromkeys(model_type.model_fields))
    assert expected_keys <= model.model_dump(warnings=False).keys()


@pytest.mark.parametrize("content", ['{"format_version": 3, "pol', "[]", "{}", json.dumps({"format_version": 99})])
def test_load_rejects_invalid_or_newer_file(content, tmp_path):
    with pytest.raises(UserError, match=r"a\.decision\.json"):
        Decision.load(write_file(tmp_path / "a.decision.json", content))


def test_saved_decision_reproduces_submission_without_test_labels(tmp_path):
    validation = simulate_scores(sample_labels(0, unknown_fraction=0.2), signal=3, seed=1)
    test = simulate_scores(sample_labels(2), signal=3, seed=3, origin={"split": "test"})
    validation_path = save_scores(validation, tmp_path / "val.npz")
    test_path = save_scores(test, tmp_path / "test.npz")
    unlabeled_path = save_scores(replace(test, labels=None, origin={}), tmp_path / "unlabeled.npz")

    run_command("postprocess", test_path, "--fit", validation_path, "--out", tmp_path / "a.csv")
    run_command("postprocess", unlabeled_path, "--decision", tmp_path / "a.decision.json", "--out", tmp_path / "b.csv")

    assert read_predictions(tmp_path / "a.csv") == read_predictions(tmp_path / "b.csv")
    with pytest.raises(UserError, match=r"test\.npz.*val\.npz"):
        run_command("postprocess", test_path, "--fit", test_path, "--out", tmp_path / "c.csv")
