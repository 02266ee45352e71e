import shutil

import numpy as np
import pytest

from fungiclef.checkpoints.checkpoint import Checkpoint
from fungiclef.errors import Paused, UserError
from fungiclef.inference import engine
from fungiclef.scores import Scores
from fungiclef.training import probe_data, probe_fit
from support import infer_scores, train_run

PROBE_OVERRIDES = (
    "probe.heads=[prototypes,projection,neighbours,linear]",
    "probe.projection_hidden=64",
    "probe.projection_width=32",
    "probe.projection_batch_size=32",
    "probe.projection_epochs=3",
    "data.train_on_val=true",
    "infer.tta=centre",
)
PROTOTYPES_OVERRIDE = "probe.heads=[prototypes]"


def test_probe_is_scored_out_of_fold_and_caches_embeddings(data_directory, checked_dataset, tmp_path, monkeypatch):
    overrides = (*PROBE_OVERRIDES, "data.unknown_share=0.1", "infer.tta=whole-and-centre")
    run = train_run(data_directory, tmp_path / "probe", *overrides)
    validation_scores = Scores.load(run / "val.npz")
    is_known = validation_scores.labels >= 0
    assert len(is_known) == len(checked_dataset.labeled_table)
    assert 0.1 <= 1 - is_known.mean() < 0.4
    accuracy = (validation_scores.logits.argmax(1) == validation_scores.labels)[is_known].mean()
    assert 0.3 < accuracy < 0.75  # pairs of synthetic species differ only in their metadata

    test_scores = infer_scores(run, data_directory, tmp_path / "first.csv", "--embeddings", "--precision", "fp32")
    assert len(test_scores.embeddings) == len(test_scores.logits)
    assert 0.7 < test_scores.logits.max(1).mean() / validation_scores.logits.max(1).mean() < 1.4

    monkeypatch.setattr(engine, "optimize_for_inference", lambda *_: pytest.fail("The backbone ran again."))
    moved_data = shutil.copytree(data_directory, tmp_path / "moved")
    cached_run = train_run(moved_data, tmp_path / "cached", *overrides)
    cached_scores = infer_scores(cached_run, moved_data, tmp_path / "second.csv", "--precision", "fp32")
    np.testing.assert_array_equal(cached_scores.logits, test_scores.logits)


def test_large_table_is_sampled_and_small_images_lower_image_size(
    data_directory, checked_dataset, tmp_path, monkeypatch
):
    sample_selection_rows = probe_fit._sample_selection_rows
    samples = []

    def record_sample(rows):
        samples.append(sample_selection_rows(rows))
        return samples[-1]

    monkeypatch.setattr(probe_fit, "_sample_selection_rows", record_sample)
    monkeypatch.setattr(probe_fit, "_MAX_SELECTION_IMAGES", 70)
    monkeypatch.setattr(probe_data, "_MAX_FLOAT32_LOGITS", 0)
    overrides = ("model.backbone=test_vit", "data.image_size=224", "probe.max_enlargement=0.01")
    run = train_run(data_directory, tmp_path, *PROBE_OVERRIDES, *overrides)
    assert 0 < len(samples[0]) <= 70 < len(checked_dataset.labeled_table)
    assert len(Scores.load(run / "val.npz").logits) == len(checked_dataset.labeled_table)
    assert Checkpoint.load(run).models[0].config.data.image_size == 32


def test_unknown_feature_error_lists_available_features(data_directory, tmp_path):
    with pytest.raises(UserError, match=r"class-2.*output, stage-1"):
        train_run(data_directory, tmp_path, *PROBE_OVERRIDES, "probe.features=[class-2]")


def test_probe_on_fine_tuned_backbone_uses_parent_validation_split(trained_run, data_directory, tmp_path):
    run = train_run(data_directory, tmp_path, PROTOTYPES_OVERRIDE, f"model.init={trained_run}")
    assert Scores.load(run / "val.npz").image_ids.tolist() == Scores.load(trained_run / "val.npz").image_ids.tolist()


def test_probe_pauses_at_time_limit_and_resumes_from_cache(data_directory, checked_dataset, tmp_path, monkeypatch):
    monkeypatch.setenv("FUNGICLEF_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(engine, "get_chunk_size", lambda *_: len(checked_dataset.labeled_table) // 2 + 1)
    overrides = (PROTOTYPES_OVERRIDE, "runtime.max_minutes=1e-9")
    with pytest.raises(Paused):
        train_run(data_directory, tmp_path / "probe", *overrides)
    run = train_run(data_directory, tmp_path / "probe", *overrides)
    assert Checkpoint.load(run).models[0].network.head.heads


def test_final_head_includes_withheld_classes(data_directory, tmp_path):
    run = train_run(data_directory, tmp_path, PROTOTYPES_OVERRIDE, "data.unknown_share=0.2")
    prototypes = Checkpoint.load(run).models[0].network.head.heads["prototypes"].vectors
    assert (Scores.load(run / "val.npz").labels == -1).any()
    assert prototypes.any(1).all()
