"""Correction files as users write them by hand, including their typos."""

import pandas as pd
import pytest

from fungiclef.class_index import Classes
from fungiclef.data.corrections import apply_corrections
from fungiclef.errors import UserError
from support import write_file

CLASSES = Classes([0, 1, 5], ["Amanita muscaria", "Boletus edulis", "Russula vesca"], [2, 1, 1])
TABLE = pd.DataFrame(
    {
        "image_id": ["a-0.jpg", "a-1.jpg", "b.jpg", "c.jpg"],
        "observation": ["70", "70", "71", "72"],
        "label": [0, 0, 1, 5],
        "name": ["Amanita muscaria", "Amanita muscaria", "Boletus edulis", "Russula vesca"],
    }
)


@pytest.mark.parametrize(
    ("text", "expected_labels"),
    [
        ("image_path,class_id\na-1.jpg,5\nb.jpg,1", [0, 5, 1, 5]),
        ("observation_id;species\n70;boletus EDULIS\n72;unknown", [1, 1, 1, -1]),
        ("image_path,observation_id,class_id,species\n,70,5,\na-0.jpg,70,,Boletus edulis", [1, 5, 1, 5]),
    ],
)
def test_rows_refer_to_images_or_observations_and_class_ids_or_species(text, expected_labels, tmp_path):
    table, summary = apply_corrections(TABLE, write_file(tmp_path / "c.csv", text), CLASSES)
    assert table["label"].tolist() == expected_labels
    assert table["name"][1] == CLASSES.names[CLASSES.ids.index(expected_labels[1])]
    assert "c.csv: 2." in summary


@pytest.mark.parametrize(
    ("rows", "expected_pattern"),
    [
        pytest.param("b.jpg,0,\na-1.jgp,1,", r"line 3.*a-1\.jpg", id="misspelled image"),
        pytest.param("b.jpg,6,", r"6.*\b5\b", id="invalid class id"),
        pytest.param("b.jpg,,Rusula vesca", "Russula vesca", id="misspelled species"),
        pytest.param("b.jpg,0,Russula vesca", "class 0.*class 5", id="class id contradicts species"),
        pytest.param("b.jpg,0,\nb.jpg,5,", r"c\.csv.*b\.jpg", id="conflicting rows"),
        pytest.param("b.jpg,,", r"c\.csv.*b\.jpg", id="missing class"),
    ],
)
def test_invalid_rows_are_rejected(rows, expected_pattern, tmp_path):
    path = write_file(tmp_path / "c.csv", f"image_path,class_id,species\n{rows}")
    with pytest.raises(UserError, match=expected_pattern):
        apply_corrections(TABLE, path, CLASSES)
