"""Loading scores files, and collections of them."""

from dataclasses import replace

import numpy as np
import pytest

from fungiclef.errors import UserError
from fungiclef.provenance import compute_config_digest
from fungiclef.scores import Scores, ScoresCollection
from support import create_scores, save_scores


def reload_with_origin(origin, directory):
    return Scores.load(save_scores(create_scores(np.eye(2), origin=origin), directory / "scores.npz"))


def test_format_1_overrides_are_loaded_as_inherited(tmp_path):
    overrides = {"photo": "file"}
    assert reload_with_origin({"overrides": overrides}, tmp_path).origin == {"overrides": {}, "remembered": overrides}
    current_origin = {"overrides": overrides, "remembered": {}}
    assert reload_with_origin(current_origin, tmp_path).origin == current_origin


def test_format_1_ensemble_has_an_identity_only_if_it_recorded_weights(tmp_path):
    configs = [{"train": {"lr": lr}} for lr in (1, 2)]
    origin = {"members": [{"config": config} for config in configs], "ensemble": "logits"}
    assert reload_with_origin(origin, tmp_path).identity.is_anonymous
    identity = reload_with_origin(origin | {"weights": [0.25, 0.75]}, tmp_path).identity
    assert identity.weights == (0.25, 0.75)
    assert [member.settings for member in identity.members] == list(map(compute_config_digest, configs))


def test_collection_aligns_classes_and_applies_transforms_in_order(tmp_path):
    first = create_scores([[1, 2]], class_names=["a", "b"])
    second_path = save_scores(create_scores([[4, 3]], class_names=["b", "a"]), tmp_path / "second.npz")
    collection = ScoresCollection([first, second_path])
    collection = collection.map(lambda scores: replace(scores, logits=scores.logits + 1))
    collection = collection.map(lambda scores: replace(scores, logits=scores.logits * 10))
    assert [scores.logits.tolist() for scores in collection] == [[[20, 30]], [[40, 50]]]
    assert collection[1:][0].class_names.tolist() == ["a", "b"]
    assert collection.names[1] == str(second_path)


def test_collection_error_names_the_file_with_other_classes(tmp_path):
    first = create_scores([[1, 2]], class_names=["Amanita", "Boletus"])
    second_path = save_scores(create_scores([[1, 2]], class_names=["Amanita", "Russula"]), tmp_path / "second.npz")
    with pytest.raises(UserError, match=r"second\.npz.*Boletus.*Russula"):
        ScoresCollection([first, second_path])[0]
