"""Submissions and ground truth for datasets other than the competition's editions."""

import os
import sys

import numpy as np
import pandas as pd
import pytest

from data_support import TRAIN_CSV, create_files, get_image_directories, list_missing_images
from fungiclef.data.dataset import Dataset
from fungiclef.evaluation.submission import (
    Submission,
    align_class_ids,
    format_submission,
    read_ground_truth,
    read_submission,
)
from support import write_file


@pytest.mark.parametrize(
    ("sample", "expected"),
    [
        ("image_id,label\n2.jpg,cep\n0.jpg,cep\n", "image_id,label\n2.jpg,morel\n0.jpg,cep\n"),
        ("Id,Expected\n2,0\n0,0\n", "Id,Expected\n2,morel\n0,cep\n"),
        ("species,file\n,2.jpg\n,0.jpg\n", "species,file\nmorel,2.jpg\ncep,0.jpg\n"),
        ("id,morel,cep\n2,0.5,0.5\n0,0.5,0.5\n", "id,morel,cep\n2,1,0\n0,0,1\n"),
    ],
)
@pytest.mark.parametrize("tables", [{}, {"test": "filename\n0.jpg\n2.jpg\n"}])
def test_kaggle_submission_follows_sample_format(sample, expected, tables, tmp_path):
    create_files(tmp_path, "train_images/", "test_images/", train=TRAIN_CSV, sample_submission=sample, **tables)
    dataset = Dataset(tmp_path)
    assert dataset.inference_split == "test"
    assert get_image_directories(dataset, "test") == {"test_images"}

    submission = Submission(dataset.get_table("test")["observation"].to_numpy(str), np.array([[1], [0]]))
    provenance = dataset.get_provenance_fields("test")
    classes = dataset.classes
    assert format_submission(submission, dataset.edition, provenance, classes.ids, classes.names) == expected


def test_submission_of_names_is_aligned_with_ground_truth_of_names(tmp_path):
    ground_truth = read_ground_truth(pd.DataFrame({"Id": [1, 2, 3], "Expected": ["cep", "morel", "morel"]}))
    submission = read_submission(write_file(tmp_path / "submission.csv", "Id,Expected\n1,Morel\n2,morel\n3,agaric\n"))
    ground_truth, submission = align_class_ids(ground_truth, submission, {})
    assert (ground_truth.predictions == submission.predictions).ravel().tolist() == [False, True, False]


def test_class_directories_are_matched_to_model_classes_by_name(tmp_path):
    ground_truth = read_ground_truth(create_files(tmp_path, "morel/0.jpg", "truffle/0.jpg"))
    submission = Submission(ground_truth.observation_ids, np.array([[2], [0]]))
    ground_truth, _ = align_class_ids(ground_truth, submission, {0: "agaric", 1: "cep", 2: "Morel"})
    assert ground_truth.predictions.ravel().tolist() == [2, -1]


@pytest.mark.skipif(sys.platform != "linux", reason="other systems reject these file names")
@pytest.mark.parametrize("has_table", [False, True])
def test_ids_of_non_utf8_and_backslash_file_names_round_trip(has_table, tmp_path):
    create_files(tmp_path, os.fsdecode(b"cep/Qu\xe9l.jpg"), "morel/a\\b.jpg", "cafe\u0301/c.jpg")
    if has_table:
        create_files(tmp_path, labels="path,label\ncep/Quél.jpg,0\nmorel/a\\b.jpg,1\ncafé/c.jpg,2\n")
    dataset = Dataset(tmp_path)
    assert not list_missing_images(dataset, "train")

    submission = Submission(dataset.get_table("train")["observation"].to_numpy(str), np.zeros((3, 1), int))
    path = write_file(tmp_path / "out.csv", format_submission(submission, dataset.edition, {}, [], []))
    assert set(read_submission(path).observation_ids) == set(read_ground_truth(tmp_path).observation_ids)
