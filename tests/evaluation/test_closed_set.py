"""A closed set never gets -1: not for an unreadable observation, and not for a class that the dataset lacks."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import fungiclef
from fungiclef.data.class_mapping import create_class_mapper
from fungiclef.data.dataset import Dataset
from support import create_noisy_logits, create_scores, read_predictions, save_scores


def map_identity_scores(dataset, classes):
    """Return the scores of a model with `classes`, mapped to the classes of `dataset`."""
    scores = replace(create_scores(np.eye(len(classes))), **classes.to_arrays())
    return create_class_mapper(dataset, pd.DataFrame(), classes)(scores)


@pytest.mark.parametrize(
    ("origin", "expected"),
    [
        ({"edition": "kaggle"}, "1"),
        ({"edition": "2025"}, "1 2 0"),
        ({"edition": "plain", "open_set": False}, "1"),
        ({"edition": "2022"}, "-1"),
    ],
)
def test_unreadable_observation_gets_most_frequent_classes(origin, expected, tmp_path):
    origin = origin | {"unanswered_before": [1]}
    scores = create_scores(np.eye(3), class_counts=[1, 9, 5], unanswered=["unreadable"], origin=origin)
    path = save_scores(scores, tmp_path / "scores.npz")
    fungiclef.decide([path, path]).save(tmp_path / "submission.csv")
    assert list(read_predictions(tmp_path / "submission.csv").items())[1] == ("unreadable", expected)


@pytest.mark.parametrize(
    "origin", [{"edition": "kaggle"}, {"edition": "2025"}, {"edition": "plain", "open_set": False}]
)
@pytest.mark.parametrize("is_fitted", [False, True])
def test_absent_class_is_replaced_by_next_best_class(origin, is_fitted):
    labels = np.arange(60) % 4
    validation = create_scores(create_noisy_logits(labels, 4, signal=3, seed=0), labels=labels, origin=origin)
    test = create_scores([[0, 3, 6, 9], [6, 3, 0, 9]], origin=origin | {"absent_classes": [3]}, unanswered=["other"])
    answers = fungiclef.decide(test, fit=validation if is_fitted else None)
    assert answers.table["class_id"].tolist()[:2] == [2, 0]
    assert not np.isin(answers.submission.predictions, [-1, 3]).any()


def test_absent_classes_are_remapped_and_excluded_from_pseudo_labels():
    first = create_scores(9 * np.eye(3), class_names=list("abc"))
    second = replace(first, class_ids=np.array([2, 1, 0]), origin={"absent_classes": [0]})
    answers = fungiclef.decide([first, second], threshold=0)
    assert answers.table["class_id"].tolist() == [0, 1, -1]
    assert answers.pseudo_labels(1)["class_id"].tolist() == [0, 1]


@pytest.mark.parametrize("first_id", [0, 1])
def test_extra_model_class_is_absent_under_any_class_ids(first_id, data_directory):
    dataset = Dataset(data_directory)
    names = [*dataset.classes.names, "Amanita phalloides"]
    classes = replace(dataset.classes, ids=list(range(first_id, first_id + 7)), names=names, counts=[1] * 7)
    scores = map_identity_scores(dataset, classes)
    assert scores.class_ids[:6].tolist() == dataset.classes.ids
    assert scores.class_names[scores.is_absent].tolist() == names[6:]


def test_scores_adopt_dataset_spelling_and_synonyms_keep_their_id(data_directory):
    dataset = Dataset(data_directory)
    names = [f"{name} (L.) Lam." for name in dataset.classes.names[:5]] + ["Amanita phalloides"]
    scores = map_identity_scores(dataset, replace(dataset.classes, names=names))
    assert scores.class_names.tolist() == [*dataset.classes.names[:5], names[5]]
    assert scores.class_ids.tolist() == dataset.classes.ids
    assert not scores.is_absent.any()
