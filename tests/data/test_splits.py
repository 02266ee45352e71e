import numpy as np
import pandas as pd
import pytest

from fungiclef.class_index import UNKNOWN
from fungiclef.data.annotations import create_annotation_table
from fungiclef.data.splits import assign_folds, compute_validation_mask, mark_unseen_classes_unknown


@pytest.fixture
def table():
    """400 observations of 40 classes with two images each. The split is random per image."""
    rng = np.random.default_rng(0)
    observation_indices = np.repeat(np.arange(400), 2)
    splits = np.where(rng.random(800) < 0.3, "val", "train")
    labels = rng.integers(40, size=400)[observation_indices]
    table = create_annotation_table([f"{index}.jpg" for index in range(800)])
    return table.assign(observation=observation_indices.astype(str), label=labels, split=splits)


def test_folds_group_observations_and_withhold_classes(table):
    table["fold"] = assign_folds(table, num_folds=5, unknown_fraction=0.1)
    assert (table.groupby("observation")["fold"].nunique() == 1).all()
    out_of_fold = pd.concat(
        mark_unseen_classes_unknown(table[table["fold"] != fold], table[table["fold"] == fold]) for fold in range(5)
    )
    assert 0.1 <= (out_of_fold["label"] == UNKNOWN).mean() < 0.14


def test_observation_in_both_splits_is_excluded_from_validation(table):
    is_validation = compute_validation_mask(table, num_folds=5, fold=None, unknown_fraction=0)
    assert 0 < is_validation.sum() < (table["split"] == "val").sum()
    assert set(table["observation"][is_validation]).isdisjoint(table["observation"][~is_validation])
