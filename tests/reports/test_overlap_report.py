"""The tables and the summary of the overlap report."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy.special import softmax

from fungiclef.errors import UserError
from fungiclef.evaluation.evaluate import compute_validation_metrics
from fungiclef.reports.overlap_report import write_overlap_report
from fungiclef.scores import Scores
from reports_support import (
    LABELS,
    NUM_CLASSES,
    NUM_IMAGES,
    NUM_OBSERVATIONS,
    run_report,
    write_run_directories,
    write_scores_files,
)
from support import create_noisy_logits, create_scores, create_tiny_config, save_scores, write_file

pytestmark = pytest.mark.usefixtures("stub_recommendation")


@pytest.mark.parametrize("per", ["photo", "observation"])
def test_summary_equals_direct_computation_on_known_classes(per, tmp_path):
    labels = np.where(LABELS == 11, -1, LABELS)
    paths = write_scores_files(tmp_path, labels=labels)
    logits = np.stack([Scores.load(path).logits for path in paths])
    save_scores(Scores.load(paths[1]).take(np.arange(NUM_IMAGES)[::-1]), paths[1])  # files are joined by image id
    if per == "observation":
        logits = logits.reshape(len(paths), 2, NUM_OBSERVATIONS, NUM_CLASSES).mean(1)
        labels = labels[:NUM_OBSERVATIONS]
    is_known = labels >= 0
    logits = logits[:, is_known]
    labels = labels[is_known]

    summary = run_report(paths, tmp_path / "out", "--per", per)

    assert summary["unknown_set_aside"] == (~is_known).sum()
    assert summary["overlap_counts"] == np.bincount((logits.argmax(2) == labels).sum(0)).tolist()
    expected_accuracy = (softmax(logits, 2).mean(0).argmax(1) == labels).mean()
    assert summary["mean_probability_accuracy"] == pytest.approx(expected_accuracy)


def test_model_table_equals_validation_metrics(tmp_path):
    """Class 3 has no training image, and class 4 has no validation image."""
    labels = np.arange(40) % 4
    logits = create_noisy_logits(labels, 5, signal=1, seed=0)
    scores = create_scores(logits, np.arange(40) % 20, labels=labels, class_counts=[5, 5, 5, 0, 5])
    expected = compute_validation_metrics(scores) | compute_validation_metrics(scores, per_image=True)

    summary = write_overlap_report([save_scores(scores, tmp_path / "a.npz")], tmp_path / "out", gallery=0)

    for row in (summary["models"][0], pd.read_csv(tmp_path / "out" / "models.csv").iloc[0]):
        assert row["macro_f1"] == pytest.approx(expected["macro_f1"], abs=1e-5)
        assert row["image_macro_f1"] == pytest.approx(expected["image_macro_f1"], abs=1e-5)
        assert row["accuracy"] == pytest.approx(expected["image_top1"], abs=1e-5)


def test_seeds_are_grouped_by_config_or_methods_option(tmp_path):
    paths = write_scores_files(tmp_path)
    for seed, (path, method) in enumerate(zip(paths, ["plain", "plain", "dcl", "dcl"], strict=True)):
        config = create_tiny_config(f"train.seed={seed}", f"model.method={method}")
        save_scores(replace(Scores.load(path), origin={"config": config.model_dump()}), path)

    summary = run_report(paths, tmp_path / "out")

    assert [row["method"] for row in summary["methods"]] == ["test_convnext", "test_convnext dcl"]
    seed_accuracies = [row["accuracy"] for row in summary["models"][:2]]
    assert summary["methods"][0]["accuracy"] == pytest.approx(np.mean(seed_accuracies))
    assert summary["methods"][0]["accuracy_2sd"] == pytest.approx(2 * np.std(seed_accuracies, ddof=1))
    assert summary["pairs"].keys() == {"within", "between"}

    summary = run_report(paths, tmp_path / "out", "--methods", "a", "a", "a", "b")
    assert [row["seeds"] for row in summary["methods"]] == [3, 1]


def test_detected_label_errors_are_valid_corrections(tmp_path):
    paths = write_scores_files(tmp_path, signals=(9, 9))
    noisy_labels = np.append([5, 5, 5], LABELS[3:])
    table = pd.DataFrame({"image_path": [f"{index}.jpg" for index in range(NUM_IMAGES)], "class_id": noisy_labels})
    truth_path = write_file(tmp_path / "truth.csv", table.to_csv(index=False))

    assert run_report(paths, tmp_path / "out", "--truth", truth_path)["likely_label_errors"] == 3
    assert pd.read_csv(tmp_path / "out" / "classes.csv")["class_id"][0] == 5

    random_paths = write_scores_files(tmp_path / "second", signals=(0, 0))
    options = ["--truth", truth_path, "--corrected", tmp_path / "out" / "label_errors.csv", "--second", *random_paths]
    row = run_report(paths, tmp_path / "corrected", *options)["models"][0]
    assert row["accuracy"] == (NUM_IMAGES - 3) / NUM_IMAGES
    assert row["corrected_accuracy"] == 1
    assert row["second_accuracy"] < 0.15


def test_second_files_are_matched_by_model_identity(tmp_path):
    weak_run, strong_run, other_run = write_run_directories(tmp_path, signals=(0.5, 3, 1))
    runs = [weak_run, strong_run]

    rows = run_report(runs, tmp_path / "out", "--second", strong_run / "val.npz", weak_run / "val.npz")["models"]
    assert [row["second_accuracy"] for row in rows] == [row["accuracy"] for row in rows]

    with pytest.raises(UserError, match="--second"):
        run_report(runs, tmp_path / "out", "--second", weak_run / "val.npz", other_run / "val.npz")


def test_rerun_preserves_files_edited_by_user(tmp_path):
    paths = write_scores_files(tmp_path, signals=(1, 1))
    output_directory = tmp_path / "out"
    run_report(paths, output_directory)
    edited_text = "image_path,class_id\n0.jpg,3\n"
    edited_path = write_file(output_directory / "label_errors.csv", edited_text)

    run_report(paths[:1], output_directory)
    summary = run_report(paths[:1], output_directory, "--corrected", edited_path)

    assert edited_path.read_text() == edited_text
    assert [path.name for path in output_directory.glob("*.new.*")] == ["label_errors.new.csv"]
    assert len(pd.read_csv(output_directory / "models.csv")) == 1
    assert f"{edited_path}: 1." in summary["notes"][0]
    assert "label_errors.new.csv" in summary["notes"][1]


def test_tags_for_another_unit_are_rejected(tmp_path):
    """Image 3 and observation 3 both exist, so only the `per` column reveals the mismatch."""
    paths = write_scores_files(tmp_path, signals=[1], image_ids=np.arange(NUM_IMAGES).astype(str))
    tags_path = write_file(tmp_path / "tags.csv", "id,error_class,per\n3,other,observation\n")
    with pytest.raises(UserError, match="--per"):
        write_overlap_report(paths, tmp_path / "out", tags=tags_path)
