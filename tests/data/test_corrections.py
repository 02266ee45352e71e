"""Corrections and pseudo-labels for a table whose image ids and observation ids are the same numbers."""

import pandas as pd
import pytest

from fungiclef.class_index import Classes
from fungiclef.data.corrections import apply_corrections
from fungiclef.decision.pseudo_labels import read_pseudo_labels
from fungiclef.errors import UserError
from support import write_file

CLASSES = Classes([0, 1, 2], ["cep", "morel", "puffball"], [2, 2, 2])
TABLE = pd.DataFrame({"image_id": list("123456"), "observation": list("234561"), "label": [0, 1, 2] * 2, "name": ""})


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("image_id,class_id\n2,-1", [0, -1, 2, 0, 1, 2]),
        ("observation_id,class_id\n2,-1", [-1, 1, 2, 0, 1, 2]),
        ("image_id,observation_id,class_id\n2,,0\n,2,1", [1, 0, 2, 0, 1, 2]),
    ],
)
def test_header_determines_id_type(text, expected, tmp_path):
    corrected, _ = apply_corrections(TABLE, write_file(tmp_path / "corrections.csv", text), CLASSES)
    assert corrected["label"].tolist() == expected


@pytest.mark.parametrize(
    ("text", "expected"),
    [("id,class_id\n2,0", "image_id or observation_id"), ("image_id,observation_id,class_id\n2,5,0", "observation 5")],
)
def test_ambiguous_correction_is_rejected(text, expected, tmp_path):
    with pytest.raises(UserError, match=expected):
        apply_corrections(TABLE, write_file(tmp_path / "corrections.csv", text), CLASSES)


def test_pseudo_labels_by_observation_and_species(tmp_path):
    path = write_file(tmp_path / "pseudo.csv", "observation_id,species\n2,puffball")
    assert read_pseudo_labels(path, TABLE, CLASSES)[["image_id", "label"]].to_numpy().tolist() == [["1", 2]]


def test_pseudo_labels_with_another_numbering_use_species(tmp_path):
    path = write_file(tmp_path / "pseudo.csv", "image_path,class_id,species\n1,0,morel\n2,7,cep")
    assert read_pseudo_labels(path, TABLE, CLASSES)["label"].tolist() == [1, 0]


@pytest.mark.parametrize(("rows", "expected"), [("1,0,morel\n2,1,morel", "class 1"), ("1,9,", "'9'")])
def test_inconsistent_pseudo_labels_are_rejected(rows, expected, tmp_path):
    path = write_file(tmp_path / "pseudo.csv", f"image_path,class_id,species\n{rows}")
    with pytest.raises(UserError, match=expected):
        read_pseudo_labels(path, TABLE, CLASSES)
