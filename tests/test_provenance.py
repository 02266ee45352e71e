"""Scores, decisions and checkpoints are joined by model identity, and no model is validated on its training images."""

import shutil

import numpy as np
import pandas as pd
import pytest
import torch

import fungiclef
from fungiclef.data.dataset import Dataset
from fungiclef.errors import Paused, UserError
from fungiclef.provenance import ModelIdentity, match_identities
from fungiclef.scores import Scores
from fungiclef.training import run_directory
from support import create_scores, get_warnings, infer_scores, load_weights, read_predictions, run_command, train_run


def get_model_id(run):
    """Return the abbreviated id by which messages name the model of a run."""
    return Scores.load(run / "val.npz", logits=False).identity.id[:6]


def test_identities_are_matched_by_digest_then_name_then_order():
    expected = [ModelIdentity(), ModelIdentity("imported"), ModelIdentity(id="a"), ModelIdentity(id="missing")]
    candidates = [ModelIdentity(id="a"), ModelIdentity("imported"), ModelIdentity(id="b")]
    assert match_identities(expected, candidates) == [2, 1, 0, None]


@pytest.mark.parametrize("option", ["--fit", "--val"])
def test_validation_scores_of_another_model_are_rejected(option, trained_run_pair, tmp_path):
    run_a, run_b = trained_run_pair
    with pytest.raises(UserError) as error:
        run_command("postprocess", run_a / "test.npz", option, run_b / "val.npz", "--out", tmp_path / "a.csv")
    assert get_model_id(run_a) in str(error.value)
    assert get_model_id(run_b) in str(error.value)
    assert not (tmp_path / "a.csv").exists()


def test_decision_of_another_model_is_rejected(trained_run_pair, data_directory, tmp_path):
    run_a, run_b = trained_run_pair
    run_command("postprocess", run_b, "--fit", run_b, "--out", tmp_path / "b.csv")
    for arguments in (
        ["postprocess", run_a],
        ["infer", "--ckpt", run_a, "--data", data_directory],
        ["export", "--ckpt", run_a, run_b],
    ):
        with pytest.raises(UserError, match=get_model_id(run_b)):
            run_command(*arguments, "--decision", tmp_path / "b.decision.json", "--out", tmp_path / "a.csv")
    assert not (tmp_path / "a.csv").exists()


def test_validation_scores_are_matched_in_any_order(trained_run_pair):
    runs = list(trained_run_pair)
    in_order = fungiclef.decide(runs, fit=runs, without=["weights"])
    reversed_order = fungiclef.decide(runs, fit=runs[::-1], without=["weights"])
    assert in_order.decision == reversed_order.decision


def test_export_applies_ensemble_weights_in_any_checkpoint_order(trained_run_pair, data_directory, tmp_path):
    run_a, run_b = trained_run_pair
    ensemble_path = tmp_path / "ensemble.npz"
    decision_path = tmp_path / "submission.decision.json"
    run_command("ensemble", run_a, run_b, "--weights", 9, 1, "--out", ensemble_path)
    run_command("postprocess", ensemble_path, "--out", tmp_path / "submission.csv")
    run_command("export", "--ckpt", run_b, run_a, "--decision", decision_path, "--out", tmp_path / "bundle")

    scores = infer_scores(tmp_path / "bundle", data_directory, tmp_path / "exported.csv", "--tta", "centre")
    np.testing.assert_allclose(scores.logits, Scores.load(ensemble_path).logits, atol=1e-4)
    assert read_predictions(tmp_path / "exported.csv") == read_predictions(tmp_path / "submission.csv")
    with pytest.raises(UserError, match="weights"):
        fungiclef.decide(fungiclef.ensemble([run_a, run_b]), decision=decision_path)


def test_format_1_scores_are_identified_by_their_config():
    def create_format_1_scores(lr, **origin):
        return create_scores(np.eye(3), labels=range(3), origin={"config": {"train": {"lr": lr}}} | origin)

    scores = create_format_1_scores(lr=1)
    assert len(fungiclef.decide(scores, fit=create_format_1_scores(lr=1.0)).table) == 3
    with pytest.raises(UserError):
        fungiclef.decide(scores, fit=create_format_1_scores(lr=2))
    with pytest.raises(UserError, match="train"):
        fungiclef.decide(scores, fit=create_format_1_scores(lr=1, split="train", checkpoints=["run"]))


def test_decision_is_not_fitted_on_training_images(trained_run_pair, data_copy):
    run = trained_run_pair[0]
    (data_copy / "DF20-train_metadata.csv").replace(data_copy / "DF20-val_metadata.csv")
    training_scores = fungiclef.load(run).score(data_copy, "val", tta="centre")
    assert training_scores.trained_on.any()
    with pytest.raises(UserError, match="train"):
        fungiclef.decide(run, fit=training_scores)


def test_decision_transfer_needs_the_parent_test_scores(trained_run_pair, data_directory, tmp_path):
    parent = shutil.copytree(trained_run_pair[0], tmp_path / "parent")
    overrides = (f"model.init={parent}", "data.train_on_val=true", "train.epochs=1")
    child = train_run(data_directory, tmp_path / "child", *overrides)
    child_scores = infer_scores(child, data_directory, child / "test.csv", "--tta", "centre")

    decision = fungiclef.decide(child, fit=parent).decision
    assert list(decision.models) == [child_scores.identity]
    assert decision.models[0].name == "child"
    moved_path = (parent / "test.npz").rename(tmp_path / "moved.npz")
    assert fungiclef.decide(child, fit=parent, via=moved_path).decision == decision
    with pytest.raises(UserError, match="--via"):
        fungiclef.decide(child, fit=parent)


@pytest.mark.parametrize("key", ["model.init", "model.weights"])
def test_run_is_not_validated_on_training_images_of_its_parent(key, trained_run, data_directory, tmp_path):
    child = train_run(data_directory, tmp_path / "child", f"{key}={trained_run}", "data.fold=1", "train.epochs=1")
    validation_ids = set(Scores.load(child / "val.npz").image_ids)
    assert validation_ids
    assert validation_ids <= set(Scores.load(trained_run / "val.npz").image_ids)


def test_warm_start_keeps_inherited_head_and_changed_parent_is_rejected(trained_run_pair, data_directory, tmp_path):
    parent = shutil.copytree(trained_run_pair[0], tmp_path / "parent")
    overrides = (f"model.init={parent}", "train.warm_start=true", "train.lr=1e-9", "train.epochs=1")
    child = train_run(data_directory, tmp_path / "child", *overrides)
    torch.testing.assert_close(load_weights(child)["0.head.weight"], load_weights(parent)["0.head.weight"])

    shutil.copy(trained_run_pair[1] / "model.safetensors", parent)
    with pytest.raises(UserError, match=r"child.*weights"):
        train_run(data_directory, child, *overrides)


def test_duplicate_of_a_training_image_is_not_validated_on(data_copy):
    dataset = Dataset(data_copy)
    original = dataset.get_table("train").iloc[0]
    duplicate = dataset.get_table("val").iloc[0]
    shutil.copy(original["path"], duplicate["path"])
    table = fungiclef.split(data_copy).set_index("image_id")
    assert not table["held_out"][duplicate["image_id"]]
    assert table["fold"][duplicate["image_id"]] == table["fold"][original["image_id"]]


def test_model_predicts_species_that_were_withheld_for_validation(data_directory, tmp_path):
    run = fungiclef.Run(train_run(data_directory, tmp_path, "data.unknown_share=0.2", "train.epochs=8"))
    withheld_ids = run.held_out.class_ids[run.held_out.class_counts == 0]
    assert len(withheld_ids)
    assert (run.held_out.labels == -1).any()

    scores = fungiclef.load(run).score(data_directory)
    assert scores.class_counts.all()
    targets = read_predictions(data_directory / "solution.csv")
    is_withheld = np.isin([int(targets[observation_id]) for observation_id in scores.observation_ids], withheld_ids)
    is_predicted_withheld = np.isin(scores.logits.argmax(1), withheld_ids)
    # The threshold is low because each synthetic species has a second species with the same appearance.
    assert is_predicted_withheld[is_withheld].mean() > 0.25 > is_predicted_withheld[~is_withheld].mean()


def test_paused_run_is_unfinished_and_records_its_commit(data_directory, tmp_path, monkeypatch, caplog):
    run = tmp_path / "run"
    with pytest.raises(Paused):
        train_run(data_directory, run, "train.batch_size=500", "runtime.max_minutes=1e-6")
    with pytest.raises(UserError, match="finished"):
        fungiclef.load(run)
    with pytest.raises(UserError, match="finished"):
        train_run(data_directory, tmp_path / "child", f"model.init={run}")
    assert not infer_scores(run, data_directory, tmp_path / "a.csv", "--unfinished").identity.finished

    for code_version in ("abc123", "def456-dirty"):
        monkeypatch.setattr(run_directory, "get_code_version", lambda version=code_version: version)
        train_run(data_directory, run, "train.batch_size=500")
    assert any("abc123" in message and "def456-dirty" in message for message in get_warnings(caplog))


def test_image_directory_with_a_class_subset_is_scored_by_name(trained_run, data_directory, tmp_path):
    subset_directory = tmp_path / "subset"
    submission_path = tmp_path / "submission.csv"
    table = Dataset(data_directory).get_table("val")
    for row in table[table["label"] >= 3].itertuples():
        (subset_directory / row.name).mkdir(parents=True, exist_ok=True)
        shutil.copy(row.path, subset_directory / row.name)

    scores = fungiclef.load(trained_run).submit(subset_directory, submission_path).scores
    directory_names = [image_id.partition("/")[0] for image_id in scores.image_ids]
    assert directory_names == [scores.species[label] for label in scores.labels]
    predictions = read_predictions(submission_path)
    accuracy = np.mean([int(predictions[observation_id]) for observation_id in scores.observation_ids] == scores.labels)
    assert fungiclef.evaluate(submission_path, truth=subset_directory)["known_accuracy"] == accuracy > 0


def test_submission_uses_the_class_ids_of_renumbered_data(trained_run_pair, data_copy, tmp_path):
    run = trained_run_pair[0]
    original = fungiclef.decide(run, fit=run, out=tmp_path / "original.csv")
    for table_path in data_copy.glob("DF20-*.csv"):
        table = pd.read_csv(table_path)
        table.assign(class_id=(table["class_id"] + 1) % 6).to_csv(table_path, index=False)
    with pytest.raises(UserError, match=r"original\.csv.*infer\.py"):
        fungiclef.evaluate(tmp_path / "original.csv", data=data_copy)

    predictor = fungiclef.load(run, decision=original.decision)
    renumbered = predictor.submit(data_copy, tmp_path / "renumbered.csv", tta="centre")
    original_ids = original.table["class_id"]
    assert renumbered.table["class_id"].tolist() == np.where(original_ids < 0, -1, (original_ids + 1) % 6).tolist()
    assert fungiclef.evaluate(tmp_path / "renumbered.csv", data=data_copy)["valid"]
    np.testing.assert_allclose(fungiclef.ensemble([run, renumbered.scores]).logits, original.scores.logits, atol=1e-5)
