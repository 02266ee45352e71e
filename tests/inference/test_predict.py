import shutil
import time
from pathlib import Path

import numpy as np
import pytest
from scipy.special import softmax

from fungiclef.errors import Paused
from fungiclef.inference import engine, predict
from fungiclef.inference.cache import InferenceCheckpoint
from fungiclef.inference.predict import PredictOptions, TimeBudget, predict_scores
from fungiclef.scores import Scores
from support import CPU_RUNTIME, infer_scores, read_predictions, run_command, train_run


def test_auto_tta_adds_views_only_for_low_margin_observations(model, test_table, monkeypatch):
    center_scores = predict_scores([model], test_table, CPU_RUNTIME, PredictOptions("centre"))
    observations = center_scores.observations
    top2, top1 = np.sort(softmax(observations.mean_pool(center_scores.logits), 1))[:, -2:].T
    threshold = np.median(top1 - top2) + 1e-5
    monkeypatch.setattr(predict, "LOW_MARGIN_THRESHOLD", threshold)

    auto_scores = predict_scores([model], test_table, CPU_RUNTIME, PredictOptions("auto"))
    is_changed = (auto_scores.logits != center_scores.logits).any(1)
    assert is_changed.tolist() == (top1 - top2 < threshold)[observations.observation_indices].tolist()
    np.testing.assert_allclose(auto_scores.logits.std(1), center_scores.logits.std(1), rtol=1e-4)


def test_logits_do_not_depend_on_the_batch(model, test_table):
    all_scores = predict_scores([model], test_table, CPU_RUNTIME)
    subset = test_table[test_table["observation"].isin(test_table["observation"].unique()[::7])][::-1]
    subset_scores = predict_scores([model], subset, CPU_RUNTIME, PredictOptions(batch_size=1))
    np.testing.assert_allclose(subset_scores.logits, all_scores.logits[subset.index], atol=1e-4)


@pytest.mark.usefixtures("cache_directory")
def test_paused_calls_resume_from_the_inference_checkpoint(model, test_table, monkeypatch):
    monkeypatch.setattr(engine, "get_chunk_size", lambda *_: 6)
    table = test_table[:12].assign(observation=np.arange(12).astype(str))
    options = PredictOptions(inference_checkpoint=InferenceCheckpoint("key"), should_stop=lambda: True)
    with pytest.raises(Paused, match="6 of 12"):
        predict_scores([model], table, CPU_RUNTIME, options)
    resumed = predict_scores([model], table, CPU_RUNTIME, options)
    np.testing.assert_array_equal(resumed.logits, predict_scores([model], table, CPU_RUNTIME).logits)


def test_time_budget_uses_the_available_time_and_meets_the_deadline(monkeypatch):
    now = 0.0
    monkeypatch.setattr(time, "monotonic", lambda: now)
    budget = TimeBudget(deadline=500, image_count=1000)
    for _ in range(100):
        views_per_image = budget.limit_views(30)
        now += 10 * (0.05 + 0.1 * views_per_image)
        budget.record_chunk(image_count=10, view_count=10 * views_per_image)
    assert 430 < now <= 500


def test_expired_deadline_scores_every_image_with_one_view(trained_run, data_directory, tmp_path):
    limited = infer_scores(trained_run, data_directory, tmp_path / "a.csv", "--tta", "multi-scale", "--minutes", 1e-6)
    expected = infer_scores(trained_run, data_directory, tmp_path / "b.csv", "--tta", "centre")
    np.testing.assert_array_equal(limited.logits, expected.logits)


def test_joint_inference_equals_the_ensemble_of_separate_scores(trained_run, data_directory, tmp_path):
    other_run = train_run(data_directory, tmp_path / "other", "train.epochs=1", "data.image_size=48")
    infer_scores(trained_run, data_directory, tmp_path / "a.csv")
    infer_scores(other_run, data_directory, tmp_path / "b.csv")
    run_command("ensemble", tmp_path / "a.npz", tmp_path / "b.npz", "--out", tmp_path / "mean.npz")
    joint_scores = infer_scores(trained_run, data_directory, tmp_path / "joint.csv", "--ckpt", other_run)
    np.testing.assert_allclose(joint_scores.logits, Scores.load(tmp_path / "mean.npz").logits, atol=1e-4)


def test_inference_needs_no_training_table_and_no_metadata(trained_run, test_table, tmp_path):
    shutil.copytree(Path(test_table["path"][0]).parent, tmp_path / "data" / "DF21")
    table_path = tmp_path / "data" / "FungiCLEF2022_test_metadata.csv"
    test_table[["observation", "image_id"]].to_csv(table_path, header=["observation", "photo"], index=False)
    infer_scores(trained_run, tmp_path / "data", tmp_path / "submission.csv")
    assert list(read_predictions(tmp_path / "submission.csv")) == test_table["observation"].unique().tolist()
