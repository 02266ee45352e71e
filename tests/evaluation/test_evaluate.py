"""Metric reports, paired comparisons, closed-set validation and the format check."""

import json

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import f1_score

import fungiclef
from fungiclef.decision.local_score import compute_local_score
from fungiclef.errors import UserError
from fungiclef.evaluation.evaluate import compute_validation_metrics
from support import create_noisy_logits, create_scores, run_command, save_scores, write_file


def write_submission(path, labels):
    rows = "".join(f"{index},{label}\n" for index, label in enumerate(labels))
    return write_file(path, "ObservationId,ClassId\n" + rows)


def test_track_costs_for_each_kind_of_error(tmp_path, capsys):
    truth_path = write_submission(tmp_path / "truth.csv", [0, 1, -1, 2, 2, -1])
    submission_path = write_submission(tmp_path / "submission.csv", [1, 0, 2, -1, 2, -1])
    poison_path = write_file(tmp_path / "poison.csv", "class_id,poisonous\n0,1\n1,0\n2,0\n")
    run_command("evaluate", submission_path, "--truth", truth_path, "--poison", poison_path, "--json")
    report = json.loads(capsys.readouterr().out)
    expected = {
        "track1": 4 / 6,
        "track2": 101 / 6,
        "track3": 105 / 6,
        "track4": 12.1 / 6,
        "known_accuracy": 1 / 4,
        "unknown_precision": 0.5,
        "unknown_recall": 0.5,
    }
    assert {name: report[name] for name in expected} == pytest.approx(expected)


def test_recall_at_5_ignores_lower_ranks(tmp_path):
    submission_path = write_submission(tmp_path / "submission.csv", ["0 1 2 3 4 5", "0 1 2 3 4 5", "7"])
    truth_path = write_submission(tmp_path / "truth.csv", [4, 5, 7])
    assert fungiclef.evaluate(submission_path, truth=truth_path)["recall_at_5"] == pytest.approx(2 / 3)


@pytest.mark.parametrize(("corrected_count", "expected_verdict"), [(30, "B beats A"), (1, "too close to call")])
def test_paired_comparison_detects_only_significant_differences(corrected_count, expected_verdict, tmp_path):
    targets = np.arange(600) % 10

    def write_with_errors(name, error_count):
        return write_submission(tmp_path / name, np.where(np.arange(600) < error_count, (targets + 1) % 10, targets))

    report = fungiclef.evaluate(
        write_with_errors("a.csv", 300),
        write_with_errors("b.csv", 300 - corrected_count),
        truth=write_with_errors("truth.csv", 0),
    )
    assert report["interval"][0] < report["macro_f1"] == 0.5 < report["interval"][1]
    assert report["comparison"]["verdict"] == expected_verdict


@pytest.mark.parametrize(
    ("text", "expected_pattern"),
    [
        ("ObservationId,ClassId\n77,2\n77,2\n", r"a\.csv.*77"),
        ("ObservationId,ClassId\n1,2.5\n", r"a\.csv.*2\.5"),
        ("ObservationId,ClassId\n1,\n", r"a\.csv.*class_id"),
        ("gbifID,class_id\n1,2\n", r"gbifID,class_id.*ObservationId,ClassId"),
    ],
    ids=["duplicate", "fraction", "empty", "header"],
)
def test_invalid_submission_is_rejected_without_ground_truth(text, expected_pattern, tmp_path):
    with pytest.raises(UserError, match=expected_pattern):
        fungiclef.evaluate(write_file(tmp_path / "a.csv", text))


def test_error_names_the_missing_observation(tmp_path):
    truth = pd.DataFrame({"ObservationId": [0, 4711], "ClassId": [0, 1]})
    with pytest.raises(UserError, match=r"a\.csv.*4711"):
        fungiclef.evaluate(write_submission(tmp_path / "a.csv", [0]), truth=truth)


def test_run_has_the_same_macro_f1_in_every_command(trained_run, tmp_path):
    scores = fungiclef.Run(trained_run).held_out
    is_known = scores.labels >= 0
    targets = pd.Series(scores.labels[is_known]).groupby(scores.observation_ids[is_known]).first()
    mean_logits = pd.DataFrame(scores.logits[is_known]).groupby(scores.observation_ids[is_known]).mean()
    predictions = scores.class_ids[mean_logits.to_numpy().argmax(1)]
    expected = f1_score(targets, predictions, labels=targets.unique(), average="macro")

    run_command("analyze-overlap", trained_run, "--out", tmp_path, "--gallery", 1)
    report = fungiclef.evaluate(trained_run)
    values = {
        "metrics.csv": fungiclef.Run(trained_run).metrics["macro_f1"].iloc[-1],
        "runs": fungiclef.leaderboard(trained_run)["score"][0],
        "evaluate": report["macro_f1"],
        "models.csv": pd.read_csv(tmp_path / "models.csv")["macro_f1"][0],
    }
    assert values == pytest.approx(dict.fromkeys(values, expected), abs=1e-5)
    assert report["protocol"] == "closed-set"


def test_report_has_separate_per_image_and_per_observation_macro_f1(tmp_path):
    labels = np.repeat(np.arange(60) % 5, 3)
    scores = create_scores(create_noisy_logits(labels, 6, 1, seed=0), np.arange(180) // 3, labels=labels)
    run_command("analyze-overlap", save_scores(scores, tmp_path / "val.npz"), "--out", tmp_path / "report")
    row = pd.read_csv(tmp_path / "report" / "models.csv").iloc[0]
    image_macro_f1 = f1_score(labels, scores.logits.argmax(1), labels=range(5), average="macro")
    assert row["image_macro_f1"] == pytest.approx(image_macro_f1, abs=1e-5)
    assert row["macro_f1"] == pytest.approx(fungiclef.evaluate(scores)["macro_f1"], abs=1e-5)
    assert row["macro_f1"] > row["image_macro_f1"]


@pytest.mark.parametrize(("untrained_label", "class_counts"), [(-1, [5, 5, 5]), (2, [5, 5, 0])])
def test_untrained_class_is_excluded_from_the_macro_average(untrained_label, class_counts):
    # In cross-validation the other folds are trained on class 2, and may predict it.
    predictions = [0, 2, 1, 1, 0]
    scores = create_scores(np.eye(3)[predictions], labels=[0, 0, 1, 1, untrained_label], class_counts=class_counts)
    expected = (2 / 3 + 1) / 2
    assert fungiclef.evaluate(scores)["macro_f1"] == pytest.approx(expected)
    assert compute_validation_metrics(scores) == pytest.approx({"macro_f1": expected, "top1": 0.75, "top3": 1})


def test_local_score_of_closed_set_data_equals_the_closed_set_metric():
    predictions = np.array([0, 2, 1, 1, 0])
    scores = create_scores(np.eye(3)[predictions], labels=[0, 0, 1, 1, -1])
    closed_set = compute_local_score("macro_f1", scores, predictions[:, None], None, open_set=False)
    assert closed_set.score == compute_validation_metrics(scores)["macro_f1"]
    assert closed_set.observations == 4
    open_set = compute_local_score("macro_f1", scores, predictions[:, None], None)
    assert open_set.score == pytest.approx((1 / 2 + 1 + 0) / 3)


def test_competition_macro_f1_includes_classes_that_are_only_predicted():
    truth = pd.DataFrame({"ObservationId": range(4), "ClassId": [0, 0, 1, 1]})
    report = fungiclef.evaluate(create_scores(np.eye(3)[[0, 2, 1, 1]]), truth=truth)
    assert report["macro_f1"] == pytest.approx((2 / 3 + 1 + 0) / 3)
    assert report["protocol"] == "competition"


def test_comparisons_match_classes_by_name(tmp_path, capsys):
    names = np.array(["a", "b", "c"])
    labels = np.array([0, 1, 2, 2])
    predictions = np.array([0, 1, 2, 0])
    first = create_scores(np.eye(3)[predictions], labels=labels, class_names=names)
    second = create_scores(np.eye(3)[2 - predictions], labels=2 - labels, class_names=names[::-1], poisonous=[1, 0, 0])
    report = fungiclef.evaluate(first, second, metric="track2")
    assert report["track2"] == 25
    assert report["comparison"]["difference"] == 0

    path_without_record = write_submission(tmp_path / "plain.csv", predictions)
    truth = pd.DataFrame({"ObservationId": range(4), "ClassId": labels, "species": names[labels]})
    assert fungiclef.evaluate(path_without_record, second, truth=truth)["known_accuracy"] == 0.75

    for name, scores in {"first": first, "second": second}.items():
        fungiclef.decide(scores, threshold=-1, hard_tail=[], out=tmp_path / f"{name}.csv")
    run_command("submissions", "--compare", tmp_path / "first.csv", tmp_path / "second.csv")
    assert " 0 of 4 " in capsys.readouterr().out
