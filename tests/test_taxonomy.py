from dataclasses import asdict

import pandas as pd
import pytest

from fungiclef.class_index import Classes, ClassIndex
from fungiclef.errors import UserError
from fungiclef.taxonomy import parse_genera

TABLE = pd.DataFrame(
    [
        (7, "Lepista nuda", "", "Tricholomataceae"),
        (7, "Lepista nuda", "", None),
        (7, "Lepista nuda", "Collybia", None),
        (2, "Amanita muscaria", "", "Agaricaceae"),
        (2, "Amanita muscaria", "", "Amanitaceae"),
        (2, "Amanita muscaria", "", "Amanitaceae"),
        (4, "morel", "", ""),
        (-1, "", "Russula", "Russulaceae"),
    ],
    columns=["label", "name", "genus", "family"],
)


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (["Amanita muscaria (L.) Lam.", "boletus_edulis", "Trametes versicolor"], ["Amanita", "Boletus", "Trametes"]),
        (["Amanita muscaria", "golden retriever", "class 7", "Boletus", ""], ["Amanita", "", "", "", ""]),
        (["Golden retriever", "Golden eagle", "Giant panda"], ["", "", ""]),
        (["sp_5", "Class alpha1"], ["", ""]),
    ],
)
def test_genus_is_parsed_only_from_binomials(names, expected):
    assert parse_genera(names) == expected


@pytest.mark.parametrize("dtype", [object, "category"])
def test_taxa_are_the_majority_of_the_column_or_else_parsed(dtype):
    classes = Classes.from_table(TABLE.astype({"genus": dtype, "family": dtype}))
    assert classes.to_table().to_dict("list") == {
        "class_id": [2, 4, 7],
        "species": ["Amanita muscaria", "morel", "Lepista nuda"],
        "genus": ["Amanita", "", "Collybia"],
        "family": ["Amanitaceae", "", "Tricholomataceae"],
        "training_photos": [3, 1, 3],
    }


def test_taxonomy_follows_alignment_and_serialization():
    classes = Classes.from_table(TABLE)
    aligned = classes.align(ClassIndex.from_ids([0, 1, 2], ["Lepista nuda", "Amanita muscaria", "morel"]), "a model")
    assert Classes(**asdict(aligned)).get_taxa("family") == ["Tricholomataceae", "Amanitaceae", ""]


def test_classes_without_names_have_no_taxa():
    classes = Classes([0, 1], [], [])
    assert classes.get_taxa("genus") == classes.get_taxa("family") == ["", ""]
    assert list(classes.to_table()) == ["class_id", "species", "genus", "family"]
    with pytest.raises(UserError, match="rank"):
        classes.get_taxa("order")


def test_missing_family_is_that_of_the_genus():
    names = ["Amanita muscaria", "Amanita virosa", "morel", "cep"]
    classes = Classes([0, 1, 2, 3], names, [], taxonomy={"family": ["Amanitaceae", "", "Morchellaceae", ""]})
    assert classes.get_taxa("family") == ["Amanitaceae", "Amanitaceae", "Morchellaceae", ""]
