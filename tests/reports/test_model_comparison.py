"""The selection of the compared images and of their labels."""

from dataclasses import replace

import numpy as np
import pytest

from fungiclef.errors import UserError
from fungiclef.reports.model_comparison import ModelComparison
from fungiclef.scores import Scores
from reports_support import LABELS, NUM_IMAGES, write_scores_files
from support import create_scores, save_scores, write_file


def test_files_without_common_images_are_rejected(tmp_path):
    paths = write_scores_files(tmp_path, signals=(1, 1))
    for path, image_indices in zip(paths, np.split(np.arange(NUM_IMAGES), 2), strict=True):
        save_scores(Scores.load(path).take(image_indices), path)
    with pytest.raises(UserError, match=r"m1\.npz"):
        ModelComparison(paths)


def test_unlabeled_scores_require_truth_option(tmp_path):
    with pytest.raises(UserError, match="--truth"):
        ModelComparison([save_scores(create_scores(np.eye(2)), tmp_path / "a.npz")])


@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
def test_images_that_favor_one_model_are_excluded(order, tmp_path):
    paths = write_scores_files(tmp_path, signals=(1, 2))
    without_class_0 = replace(Scores.load(paths[0]), labels=np.where(LABELS == 0, -1, LABELS))
    save_scores(without_class_0.take(np.arange(480)), paths[0])
    save_scores(replace(Scores.load(paths[1]), trained_on=np.arange(NUM_IMAGES) < 120), paths[1])

    comparison = ModelComparison([paths[index] for index in order])

    expected_ids = [f"{index}.jpg" for index in range(120, 480) if LABELS[index] != 0]
    assert [member.image_ids.tolist() for member in comparison.members] == [expected_ids, expected_ids]
    for note, expected_count in zip(comparison.notes, ["480", "120", "30"], strict=True):
        assert expected_count in note.split()


def test_truth_header_selects_image_or_observation_ids(tmp_path):
    """Image n belongs to observation n + 1, so the two kinds of id coincide."""
    indices = np.arange(40)
    labels = indices % 4
    scores = create_scores(np.eye(4)[labels], (indices + 1) % 40, image_ids=indices.astype(str))
    paths = [save_scores(scores, tmp_path / "a.npz")]
    rows = "".join(f"{index},{label}\n" for index, label in enumerate(labels))

    def read_labels(id_header):
        truth_path = write_file(tmp_path / "truth.csv", f"{id_header},class_id\n{rows}")
        return ModelComparison(paths, truth_path).reference.labels.tolist()

    assert read_labels("image_id") == labels.tolist()
    assert read_labels("observation_id") == np.roll(labels, -1).tolist()
    with pytest.raises(UserError, match="observation_id"):
        read_labels("id")
