import re

import pandas as pd
import pytest
import torch

from fungiclef.errors import UserError
from fungiclef.evaluation.evaluate import compute_validation_metrics
from fungiclef.io import lock_directory
from fungiclef.scores import Scores
from fungiclef.training.run_directory import RunDirectory
from support import METAFORMER_OVERRIDE, assert_same_weights, load_weights, run_command, train_run


def test_run_writes_config_and_metrics_per_epoch(trained_run):
    run_directory = RunDirectory(trained_run)
    metrics = run_directory.read_metrics()
    assert metrics["epoch"].tolist() == [1, 2, 3, 4]
    assert metrics["loss"].iloc[-1] < metrics["loss"].iloc[0]
    assert (metrics["top3"] >= metrics["top1"]).all()
    assert run_directory.read_config()["data"]["image_size"] == 32


def test_seed_determines_weights(data_directory, tmp_path):
    first, repeated, reseeded = (
        train_run(data_directory, tmp_path / name, "train.epochs=1", f"train.seed={seed}")
        for name, seed in [("first", 0), ("repeated", 0), ("reseeded", 1)]
    )
    assert_same_weights(first, repeated)
    assert not torch.equal(load_weights(reseeded)["0.head.weight"], load_weights(first)["0.head.weight"])


@pytest.mark.parametrize("backbone", [METAFORMER_OVERRIDE, "model.backbone=test_convnext"])
def test_metadata_improves_accuracy(backbone, create_trainer):
    def train_and_compute_accuracy(uses_metadata):
        # Single steps avoid the validation and the checkpoint of each epoch.
        trainer = create_trainer(backbone, "train.epochs=12", "train.lr=1e-3", f"model.metadata={uses_metadata}")
        for spec in trainer.dataset.iter_specs(0, 16):
            trainer.train_step([trainer.dataset[spec]])
        trainer.network.eval()
        return compute_validation_metrics(trainer.validate(trainer.model))["top1"]

    assert train_and_compute_accuracy("true") > train_and_compute_accuracy("false") + 0.15


def test_frozen_blocks_keep_parent_weights(trained_run, data_directory, tmp_path):
    run = train_run(data_directory, tmp_path, f"model.init={trained_run}", "train.freeze=0.5", "train.epochs=1")
    weights = load_weights(run)
    unchanged_names = [name for name, tensor in load_weights(trained_run).items() if torch.equal(tensor, weights[name])]
    assert "0.backbone.network.stem.0.weight" in unchanged_names
    assert "0.head.weight" not in unchanged_names


def test_unknown_weight_flattens_logits_of_unknown_images(data_copy, tmp_path):
    for table_path in data_copy.glob("DF20-*_metadata.csv"):
        table = pd.read_csv(table_path)
        table.assign(class_id=table["class_id"].replace(0, -1)).to_csv(table_path, index=False)

    def compute_unknown_logit_std(unknown_weight):
        overrides = ("train.epochs=4", "train.warm_start=true", f"train.unknown_weight={unknown_weight}")
        scores = Scores.load(train_run(data_copy, tmp_path / str(unknown_weight), *overrides) / "val.npz")
        return scores.logits[scores.labels == -1].std(1).mean()

    assert compute_unknown_logit_std(1) < 0.7 * compute_unknown_logit_std(0)


def test_fold_scores_cover_every_labeled_image(data_directory, checked_dataset, tmp_path):
    runs = [
        train_run(data_directory, tmp_path / str(fold), "train.epochs=1", "data.folds=2", f"data.fold={fold}")
        for fold in range(2)
    ]
    run_command("ensemble", *(run / "val.npz" for run in runs), "--folds", "--out", tmp_path / "all.npz")
    assert sorted(Scores.load(tmp_path / "all.npz").image_ids) == sorted(checked_dataset.labeled_table["image_id"])


def test_run_directory_rejects_different_settings_data_or_second_process(data_copy, tmp_path):
    run = train_run(data_copy, tmp_path / "run", "train.epochs=1")
    modification_time = (run / "model.safetensors").stat().st_mtime_ns
    moved_data = data_copy.rename(tmp_path / "moved")
    train_run(moved_data, run, "train.epochs=1", "runtime.workers=1")

    with pytest.raises(UserError, match=r"train\.epochs"):
        train_run(moved_data, run)
    with lock_directory(run), pytest.raises(UserError, match=re.escape(str(run))):
        train_run(moved_data, run, "train.epochs=1")
    table_path = moved_data / "DF20-train_metadata.csv"
    pd.read_csv(table_path)[1:].to_csv(table_path, index=False)
    with pytest.raises(UserError, match=r"\(data\).*--out"):
        train_run(moved_data, run, "train.epochs=1")
    assert (run / "model.safetensors").stat().st_mtime_ns == modification_time
