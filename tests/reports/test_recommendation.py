"""The recommended submission agrees with the commands that the report prints."""

import shlex
import shutil
from dataclasses import replace

import pandas as pd
import pytest

from fungiclef.competition.metrics import compute_macro_f1
from fungiclef.data.dataset import Dataset
from fungiclef.decision.decision import Decision
from reports_support import LABELS, NUM_IMAGES, NUM_OBSERVATIONS, run_report, write_run_directories, write_scores_files
from support import create_noisy_logits, create_scores, get_warnings, run_command, save_scores


def run_printed_command(line):
    _, script, *arguments = shlex.split(line)
    run_command(script.removesuffix(".py"), *arguments)


def test_ensemble_score_equals_local_estimate_of_printed_command(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    advice = run_report(write_run_directories(tmp_path, signals=(1, 1.2)), tmp_path / "out")["advice"]

    assert advice["protocol"] == "local estimate"
    assert advice["models"] == ["run 1", "run 0"]
    assert "test_convnext, lr=0.002 + test_convnext, lr=0.001" in advice["verdict"]
    lower_bound, upper_bound = advice["difference_interval"]
    assert 0 < lower_bound < advice["score"] - advice["best_single_score"] < upper_bound

    for line in advice["commands"]:
        run_printed_command(line)
    assert len(pd.read_csv("submissions/ensemble.csv")) == NUM_OBSERVATIONS
    decision = Decision.load(tmp_path / "submissions" / "ensemble.decision.json")
    assert advice["score"] == pytest.approx(decision.local.score)


def test_single_model_is_recommended_if_no_ensemble_is_better(tmp_path):
    advice = run_report(write_run_directories(tmp_path, signals=(0, 1.5)), tmp_path / "out")["advice"]
    assert advice["models"] == ["run 1"]
    assert advice["score"] == advice["best_single_score"]
    assert "run 0" not in " ".join(advice["commands"])


def test_report_supports_one_model_without_errors(tmp_path):
    summary = run_report(write_scores_files(tmp_path, signals=[20]), tmp_path / "out")
    assert summary["overlap_counts"] == [0, NUM_IMAGES]
    assert summary["advice"]["models"] == ["m0"]


def test_test_scores_use_winner_rules_and_competition_metric(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    paths = write_scores_files(tmp_path, signals=(1.2, 0, 1.2), origin={"split": "test"})
    advice = run_report(paths, tmp_path / "out")["advice"]

    assert advice["protocol"] == "competition"
    assert sorted(advice["models"]) == ["m0", "m2"]
    (line,) = advice["commands"]
    assert "--fit" not in line

    run_printed_command(line)
    predictions = pd.read_csv("submissions/ensemble.csv").iloc[:, 1].to_numpy()
    assert advice["score"] == pytest.approx(compute_macro_f1(LABELS[:NUM_OBSERVATIONS], predictions))


def test_moved_dataset_warns_and_data_option_reaches_printed_command(data_copy, tmp_path, caplog):
    dataset = Dataset(data_copy)
    table = dataset.train_val_table
    logits = create_noisy_logits(table["label"], 6, signal=2, seed=0)
    origin = dataset.get_provenance_fields("val")
    scores = create_scores(logits, table["observation"], labels=table["label"], origin=origin)
    path = save_scores(replace(scores, image_ids=table["image_id"].to_numpy(str)), tmp_path / "a.npz")
    moved_directory = shutil.move(data_copy, tmp_path / "moved")

    warning = run_report([path], tmp_path / "out", "--gallery", 1)["advice"]["data_warning"]
    assert str(data_copy) in warning
    assert "--data" in warning
    assert warning in get_warnings(caplog)
    assert 'id="data-warning"' in (tmp_path / "out" / "index.html").read_text()

    advice = run_report([path], tmp_path / "out", "--gallery", 1, "--data", moved_directory)["advice"]
    assert not advice["data_warning"]
    arguments = shlex.split(advice["commands"][-1])
    assert arguments[arguments.index("--data") + 1] == str(moved_directory)
