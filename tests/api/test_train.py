"""Cross-validation, sweeps, the leaderboard, and the routes by which settings reach the data."""

import shutil
import sys

import numpy as np
import pandas as pd
import pytest

import fungiclef
from fungiclef.api import train as train_module
from fungiclef.data.dataset import Dataset
from fungiclef.errors import Paused, UserError
from fungiclef.scores import Scores
from support import (
    PROJECT_ROOT,
    TINY_OVERRIDES,
    assert_same_weights,
    build_train_arguments,
    create_tiny_config,
    infer_scores,
    read_predictions,
    run_command,
    run_process,
    train_run,
)

CROSS_VALIDATION_ARGUMENTS = ("--cv", "data.folds=3", "data.unknown_share=0.15")


@pytest.fixture(scope="module")
def cross_validated_run(data_directory, tmp_path_factory):
    return train_run(data_directory, tmp_path_factory.mktemp("cv"), *CROSS_VALIDATION_ARGUMENTS)


def center_logits(scores):
    """Return the logits relative to their mean over the classes that the model was trained on."""
    return scores.logits - scores.logits[:, scores.class_counts > 0].mean(1, keepdims=True)


def test_cross_validation_scores_every_labeled_image(cross_validated_run, data_directory):
    validation = Scores.load(cross_validated_run / "val.npz")
    assert sorted(validation.image_ids) == sorted(Dataset(data_directory).train_val_table["image_id"])
    assert set(validation.folds) == {0, 1, 2}
    assert (validation.labels == -1).any()


def test_cross_validated_run_is_one_member_that_covers_every_class(
    cross_validated_run, trained_run_pair, data_directory, tmp_path
):
    scores = infer_scores(cross_validated_run, data_directory, tmp_path / "cv.csv", "--tta", "centre")
    assert scores.class_counts.all()
    fold_scores = [
        fungiclef.load(cross_validated_run / f"fold{fold}").score(data_directory, tta="centre") for fold in range(3)
    ]
    for class_index in range(6):
        fold_logits = [center_logits(fold)[:, class_index] for fold in fold_scores if fold.class_counts[class_index]]
        assert np.corrcoef(np.mean(fold_logits, axis=0), scores.logits[:, class_index])[0, 1] > 0.8

    single_run = trained_run_pair[0]
    answers = fungiclef.decide([scores, single_run], fit=[cross_validated_run, single_run], out=tmp_path / "a.csv")
    assert len(answers.decision.weights) == 2
    fungiclef.load(single_run, cross_validated_run, decision=answers.decision).export(tmp_path / "export")
    infer_scores(tmp_path / "export", data_directory, tmp_path / "b.csv", "--tta", "centre")
    assert read_predictions(tmp_path / "b.csv") == read_predictions(tmp_path / "a.csv")


def test_cross_validation_resumes_and_distributes_folds_over_ranks(cross_validated_run, data_directory, tmp_path):
    with pytest.raises(Paused):
        train_run(data_directory, tmp_path, *CROSS_VALIDATION_ARGUMENTS, "runtime.max_minutes=1e-6")
    launcher = (sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2")
    _, *arguments = build_train_arguments(data_directory, tmp_path, *CROSS_VALIDATION_ARGUMENTS)
    result = run_process(*launcher, PROJECT_ROOT / "train.py", *arguments)
    assert result.returncode == 0, result.stderr
    assert result.stdout.count(str(tmp_path / "model.safetensors")) == 1  # only rank 0 logs the result
    for fold in ("fold0", "fold1"):  # each was trained by a single rank
        assert_same_weights(tmp_path / fold, cross_validated_run / fold, tolerance=5e-3)


def test_single_fold_does_not_shrink_the_ranking_of_cross_validated_runs(cross_validated_run, trained_run_pair):
    alone = fungiclef.leaderboard(cross_validated_run)
    table = fungiclef.leaderboard([*trained_run_pair, cross_validated_run])
    assert table["group"].tolist() == [0, 1, 1]
    assert table["run"][0] == str(cross_validated_run)
    assert table["score"][0] == alone["score"][0]
    assert table["observations"][0] == alone["observations"][0] > table["observations"][1] == table["observations"][2]
    assert table.attrs["note"] and not alone.attrs["note"]


def test_comparison_names_both_runs(trained_run_pair, capsys):
    run_command("evaluate", *trained_run_pair)
    lines = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert ["A", str(trained_run_pair[0])] in lines
    assert ["B", str(trained_run_pair[1])] in lines


def test_sweep_ranks_runs_and_lists_their_differing_settings(data_directory, tmp_path, capsys, caplog):
    run_command(*build_train_arguments(data_directory, tmp_path), "--sweep", "train.lr=1e-9,2e-3")
    assert caplog.text.count("Edition") == 1  # the data is checked once
    printed = capsys.readouterr().out

    table = fungiclef.leaderboard(tmp_path)
    assert [column for column in table if "." in column] == ["train.lr"]
    assert sorted(table["train.lr"]) == [1e-9, 2e-3]
    assert table["score"].is_monotonic_decreasing
    assert (table["low"] <= table["score"]).all()
    assert (table["minutes"] > 0).all()
    best_run, worst_run = table["run"]
    assert printed.rindex(best_run) < printed.rindex(worst_run)
    assert "train.lr=0.002" in printed[printed.rindex(best_run) :]
    assert table["score"][0] == pytest.approx(fungiclef.Run(best_run).metrics["macro_f1"].iloc[-1], abs=1e-5)

    report = fungiclef.evaluate(worst_run, best_run)
    assert [report["comparison"]["score"], report["macro_f1"]] == table["score"].tolist()
    assert report["comparison"]["difference"] >= 0


def test_unknown_loss_is_rejected_before_training(data_directory, tmp_path):
    with pytest.raises(UserError, match=r"train\.loss.*hinge"):
        fungiclef.train("demo_convnext", data=data_directory, out=tmp_path / "run", overrides=["train.loss=hinge"])
    assert not (tmp_path / "run").exists()


def test_extra_images_and_corrections_affect_only_the_training_split(trained_run, data_directory, tmp_path, caplog):
    dataset = Dataset(data_directory)
    new_image_paths = dataset.get_table("test")["path"][:2].tolist()
    extra_images = {
        "synthetica0_verna": new_image_paths[0],
        "Synthetica0 vrena": new_image_paths[1],  # a misspelled class name
        "Synthetica1 verna": dataset.get_table("val")["path"][0],  # a duplicate of a validation image
    }
    for class_name, path in extra_images.items():
        (tmp_path / "extra" / class_name).mkdir(parents=True)
        shutil.copy(path, tmp_path / "extra" / class_name)
    mislabeled_row = dataset.get_table("train").query("label == 5").drop_duplicates("observation", keep=False).iloc[0]
    corrections = pd.DataFrame({"image_path": [mislabeled_row["image_id"]], "class_id": 4})
    corrections.to_csv(tmp_path / "corrections.csv", index=False)

    overrides = [
        *TINY_OVERRIDES,
        "train.epochs=1",
        f"data.extra={tmp_path}/extra",
        f"data.corrected={tmp_path}/corrections.csv",
    ]
    actual = fungiclef.train("demo_convnext", data=data_directory, out=tmp_path / "run", overrides=overrides).held_out
    baseline = Scores.load(trained_run / "val.npz")
    assert (actual.class_counts - baseline.class_counts).tolist() == [1, 0, 0, 0, 1, -1]
    assert actual.image_ids.tolist() == baseline.image_ids.tolist()
    assert "Synthetica0 vrena" in caplog.text


@pytest.fixture
def train_row_counts(data_copy, monkeypatch):
    """Write a.csv and b.csv, and record the size of each run's train table instead of training."""
    table = pd.read_csv(data_copy / "DF20-train_metadata.csv")
    table[:30].to_csv(data_copy / "a.csv", index=False)
    table[:40].to_csv(data_copy / "b.csv", index=False)
    row_counts = []

    def record_row_count(config, data, *_, **__):
        row_counts.append(len(data.dataset.get_table("train")))

    monkeypatch.setattr(train_module, "run_training", record_row_count)
    monkeypatch.setattr(train_module, "leaderboard", list)
    return row_counts


def test_sweep_reads_each_train_table(train_row_counts, data_copy, tmp_path):
    values = {"data.overrides.train_table": ["a.csv", "b.csv"]}
    fungiclef.sweep("demo_convnext", values, data=data_copy, out=tmp_path / "sweep")
    assert train_row_counts == [30, 40]


def test_overrides_apply_to_dataset_object(train_row_counts, data_copy, tmp_path):
    overrides = ["data.overrides.train_table=b.csv"]
    fungiclef.train("demo_convnext", data=Dataset(data_copy), out=tmp_path / "run", overrides=overrides)
    assert train_row_counts == [40]

    conflicting_dataset = Dataset(data_copy, {"train_table": "a.csv"})
    with pytest.raises(UserError, match="train_table"):
        fungiclef.train("demo_convnext", data=conflicting_dataset, out=tmp_path / "other", overrides=overrides)


def test_numeric_overrides_keep_their_decimal_value():
    config = create_tiny_config("train.epochs=010", "data.overrides.edition=2023")
    assert config.train.epochs == 10
    assert config.data.overrides == {"edition": "2023"}
