"""Stored files must load in every later release. `FIXTURE_DIRECTORY` has one sample of each format version."""

import json
import os
import re

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

import fungiclef
from fungiclef.checkpoints.checkpoint import Checkpoint
from fungiclef.data.annotations import create_annotation_table
from fungiclef.decision.decision import Decision
from fungiclef.errors import UserError
from fungiclef.inference.predict import predict_scores
from fungiclef.scores import Scores
from support import CPU_RUNTIME, FIXTURE_DIRECTORY, read_predictions, run_command, write_file

VERSIONS = sorted(path.name for path in FIXTURE_DIRECTORY.glob("v[0-9]*"))
FORMAT_1_DIRECTORY = FIXTURE_DIRECTORY / "v1"
LOADERS = {"model.safetensors": Checkpoint.load, "scores.npz": Scores.load, "decision.json": Decision.load}


def test_format_1_checkpoint_reproduces_its_scores():
    checkpoint = Checkpoint.load(FORMAT_1_DIRECTORY / "model.safetensors")
    expected = Scores.load(FORMAT_1_DIRECTORY / "scores.npz")
    image_path = FORMAT_1_DIRECTORY / "photo.png"
    table = create_annotation_table([image_path.name]).assign(
        path=str(image_path), month=3.0, day=9.0, habitat="meadow"
    )

    scores = predict_scores(checkpoint.models, table, CPU_RUNTIME, weights=checkpoint.decision.weights)
    np.testing.assert_allclose(scores.logits, expected.logits[:1], atol=1e-3)
    assert checkpoint.decision.policy == Decision.load(FORMAT_1_DIRECTORY / "decision.json").policy
    assert checkpoint.models[0].classes.names == expected.class_names.tolist()


@pytest.mark.parametrize("version", VERSIONS[1:])
def test_checkpoint_reproduces_its_scores_and_species(version):
    directory = FIXTURE_DIRECTORY / version
    checkpoint = Checkpoint.load(directory / "model.safetensors")
    expected = Scores.load(directory / "scores.npz")
    image_path = directory / "photo.jpg"
    metadata = {name: expected.metadata[name][0] for name in ("country", "substrate", "habitat")}
    table = create_annotation_table([image_path.name]).assign(path=str(image_path), month=11.0, day=4.0, **metadata)

    scores = predict_scores(checkpoint.models, table, CPU_RUNTIME)
    np.testing.assert_allclose(scores.logits, expected.logits[:1], atol=0.05)
    assert checkpoint.members[0].identity.id == expected.identity.id
    # Only the month separates this image's species from another.
    prediction = fungiclef.load(directory).predict(image_path, metadata={"month": 11})
    expected_class_id = read_predictions(directory / "submission.csv")[expected.observation_ids[0]]
    assert prediction["class_id"][0] == int(expected_class_id)


@pytest.mark.parametrize("version", VERSIONS)
def test_scores_and_decision_reproduce_their_submission(version, tmp_path):
    directory = FIXTURE_DIRECTORY / version
    output_path = tmp_path / "submission.csv"
    run_command(
        "postprocess", directory / "scores.npz", "--decision", directory / "decision.json", "--out", output_path
    )
    assert read_predictions(output_path) == read_predictions(directory / "submission.csv")


@pytest.mark.parametrize("filename", LOADERS)
@pytest.mark.parametrize("fraction", [0, 0.01, 0.6, 0.999])
def test_partial_file_is_reported_as_truncated(filename, fraction, tmp_path):
    content = (FORMAT_1_DIRECTORY / filename).read_bytes()
    (tmp_path / filename).write_bytes(content[: int(fraction * len(content))])
    with pytest.raises(UserError, match=f"{re.escape(filename)}.*truncated"):
        LOADERS[filename](tmp_path / filename)


@pytest.mark.parametrize("filename", LOADERS)
@pytest.mark.parametrize("header", [{"format_version": 99}, {}], ids=["future", "foreign"])
def test_future_or_foreign_file_is_rejected(filename, header, tmp_path):
    metadata = {"fungiclef": json.dumps(header)} if header else None
    save_file({"a": torch.zeros(1)}, tmp_path / "model.safetensors", metadata)
    np.savez(tmp_path / "scores.npz", a=0, **header)
    write_file(tmp_path / "decision.json", json.dumps(header))
    with pytest.raises(UserError, match=re.escape(filename)) as exception_info:
        LOADERS[filename](tmp_path / filename)
    assert ("upgrade" in str(exception_info.value).lower()) == bool(header)


def save_scores_with_object_arrays(path, image_id):
    image_ids = np.array([image_id], object)
    np.savez(path, logits=np.eye(1), image_ids=image_ids, observation_ids=np.array([7], object), class_ids=[0])
    return path


def test_scores_with_object_arrays_of_strings_load(tmp_path):
    scores = Scores.load(save_scores_with_object_arrays(tmp_path / "scores.npz", "a.jpg"))
    assert scores.image_ids.tolist() == ["a.jpg"]
    assert scores.observation_ids.tolist() == ["7"]


def test_scores_file_cannot_execute_code(tmp_path):
    marker_path = tmp_path / "marker"

    class DirectoryCreator:
        def __reduce__(self):
            return os.mkdir, (str(marker_path),)

    with pytest.raises(UserError, match="image_ids"):
        Scores.load(save_scores_with_object_arrays(tmp_path / "scores.npz", DirectoryCreator()))
    assert not marker_path.exists()


@pytest.mark.parametrize("mask_value", [np.finfo(np.float32).min, np.finfo(np.float64).min, -np.inf, -1e4])
def test_masked_logits_and_integer_poison_flags_are_normalized(mask_value, tmp_path):
    ids = {"image_ids": ["a", "b"], "observation_ids": ["1", "2"], "class_ids": [0, 1, 2]}
    np.savez(tmp_path / "scores.npz", logits=[[3, 1, mask_value], [0, 2, mask_value]], poisonous=[0, 0, 1], **ids)
    scores = Scores.load(tmp_path / "scores.npz")
    assert scores.logits.tolist() == [[3, 1, 1], [0, 2, 0]]
    assert scores.class_ids[scores.poisonous].tolist() == [2]
