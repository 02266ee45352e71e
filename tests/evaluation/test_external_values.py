"""How `ExternalPredictions` maps columns to classes, and distinguishes probabilities from logits."""

import numpy as np
import pandas as pd
import pytest

from fungiclef.class_index import Classes
from fungiclef.errors import UserError
from fungiclef.evaluation.external import ExternalPredictions

CLASSES = Classes([0, 1, 2], ["cep", "morel", "puffball"], [2, 2, 2])
LOGITS = np.random.default_rng(0).normal(0, 2, (6, 3)).astype(np.float32)
PROBABILITIES = np.exp(LOGITS) / np.exp(LOGITS).sum(axis=1, keepdims=True)


def read_logits(source, classes=CLASSES):
    return ExternalPredictions.read(source).to_logits(classes)


def test_shuffled_column_indices_map_to_other_class_ids():
    classes = Classes([10, 20, 30], [""] * 3, [1] * 3)
    np.testing.assert_allclose(read_logits(pd.DataFrame(LOGITS)[[2, 0, 1]], classes), LOGITS)


def test_unknown_class_name_is_not_read_as_id():
    classes = Classes([0, 1, 2], ["sp_5", "sp_6", "sp_7"], [1] * 3)
    with pytest.raises(UserError, match="sp_2"):
        read_logits(pd.DataFrame(LOGITS, columns=["sp_5", "sp_6", "sp_2"]), classes)


@pytest.mark.parametrize(
    "transform",
    [
        lambda values: np.where(values == 1, 1.0000001, values),
        lambda values: np.where(values == 0, -1e-7, values),
        lambda values: values.round(2),
        lambda values: values.astype(np.float16),
        lambda values: 100 * values,
        lambda values: (100 * values).round().astype(int),
        lambda values: 5 * values,
        lambda values: np.log(np.maximum(values, 1e-9)),
    ],
    ids=["above 1", "below 0", "rounded", "float16", "percent", "integer percent", "sum of 5", "log"],
)
def test_probabilities_are_detected_at_any_scale_and_precision(transform):
    expected = np.vstack([PROBABILITIES, [1, 0, 0]])
    np.testing.assert_allclose(np.exp(read_logits(transform(expected))), expected, atol=0.01)


@pytest.mark.parametrize("logits", [LOGITS, LOGITS - LOGITS.min(), 10 * np.eye(3), 20 + LOGITS])
def test_logits_are_unchanged(logits):
    np.testing.assert_allclose(read_logits(logits), logits)


@pytest.mark.parametrize(
    ("values", "expected"), [(np.vstack([PROBABILITIES, [7, 0, 0]]), "row 7"), (-np.log(PROBABILITIES), "log-prob")]
)
def test_ambiguous_values_are_rejected(values, expected):
    with pytest.raises(UserError, match=expected):
        read_logits(values)
