from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from data_support import create_files, get_row_names
from fungiclef.data.annotations import add_content_hashes, compute_rows_digest, read_annotations
from fungiclef.data.dataset import Dataset
from support import write_file

GBIF_ROWS = [
    ("1.jpg", "Russula adusta (Pers.) Fr.", "Russula adusta"),
    ("2.jpg", "Russula nigricans (Bull.) Fr.", "Russula adusta"),
    ("3.jpg", "Amanita muscaria (L.) Lam.", "Amanita muscaria"),
    ("4.jpg", "Cortinarius (Pers.) Gray", ""),
]


def write_gbif_table(path, rows, **columns):
    create_files(path.parent, *(row[0] for row in rows))
    pd.DataFrame(rows, columns=["image_path", "scientificName", "species"]).assign(**columns).to_csv(path, index=False)


@pytest.mark.parametrize(
    ("text", "overrides", "expected"),
    [
        ("path,label,species\na.jpg,7,cep", {}, [7, "cep"]),
        ("path,label,scientificName\na.jpg,edible,cep", {}, ["edible"]),
        ("path,class_id,genus\na.jpg,7,Boletus", {"label": "genus"}, ["Boletus"]),
        ("path,class,species\na.jpg,Agaricomycetes,cep", {}, ["cep"]),
    ],
)
def test_values_determine_whether_labels_are_ids_or_names(text, overrides, expected, tmp_path):
    table = read_annotations(write_file(tmp_path / "table.csv", text), overrides)
    assert table.filter(["label", "name"]).iloc[0].tolist() == expected


def test_dataframe_equals_its_csv_file(tmp_path):
    dataframe = pd.DataFrame(
        {
            "Image Path": [Path("a/1.jpg"), Path("a/2.jpg")],
            "find": [3008822340.0, 3008822341.0],
            "class_id": pd.array([0, -1], "Int64"),
            "date": pd.to_datetime(["2019-09-04 10:30", None]).tz_localize("CET"),
            "habitat": pd.Categorical(["Bog", None]),
            "lat": [55.5, np.nan],
            "poisonous": [True, False],
        },
        index=["x", "x"],
    )
    table = read_annotations(dataframe, {"observation": "find"})
    path = write_file(tmp_path / "table.csv", dataframe.to_csv(index=False))
    pd.testing.assert_frame_equal(table, read_annotations(path, {"observation": "find"}))
    assert table[["observation", "day", "habitat"]].iloc[0].tolist() == ["3008822340", 4, "bog"]


def test_rows_digest_is_stable_and_depends_on_content_but_not_on_location(tmp_path):
    text = "path,gbifID,class_id,species,eventDate,habitat\na.jpg,7,0,cep,2019-09-04,bog\nb.jpg,8,1,morel,,\n"
    create_files(tmp_path, "a.jpg", "b.jpg", train=text)
    table = Dataset(tmp_path).train_val_table
    expected = (
        "d40fe3b08aafd0a977fe2493"  # run directories store this digest, so a change would prevent them from resuming
    )
    assert compute_rows_digest(add_content_hashes(table)) == expected
    assert compute_rows_digest(add_content_hashes(table).assign(path="moved", poisonous=True)) == expected
    write_file(tmp_path / "a.jpg", "edited")
    assert compute_rows_digest(add_content_hashes(table)) != expected


def test_gbif_synonyms_are_merged(tmp_path):
    write_gbif_table(tmp_path / "train.csv", GBIF_ROWS)
    write_gbif_table(tmp_path / "val.csv", [("5.jpg", "Agaricus muscarius L.", "Amanita muscaria")])
    dataset = Dataset(tmp_path)
    assert dataset.class_names == {0: "Amanita muscaria", 1: "Cortinarius (Pers.) Gray", 2: "Russula adusta"}
    assert dataset.train_val_table["label"].tolist() == [2, 2, 0, 1, 0]
    assert dataset.get_field_columns("train")["name"] == "species"
    assert "species" not in dataset.train_val_table


@pytest.mark.parametrize(
    ("file_name", "rows", "columns", "overrides"),
    [
        ("DF20-train_metadata_PROD.csv", GBIF_ROWS, {}, {}),
        ("train.csv", GBIF_ROWS, {"ImageUniqueID": "1"}, {}),
        ("train.csv", GBIF_ROWS, {"class_id": range(4)}, {}),
        ("train.csv", GBIF_ROWS, {}, {"name": "scientificName"}),
        ("train.csv", GBIF_ROWS, {}, {"label": "scientificName"}),
        ("train.csv", GBIF_ROWS, {"species": ["Blackening brittlegill"] * 2 + ["muscaria", ""]}, {}),
        ("train.csv", GBIF_ROWS[::2], {}, {}),
    ],
    ids=["edition", "Danish Fungi", "class ids", "name", "label", "common names", "no synonyms"],
)
def test_scientific_name_remains_class_name(tmp_path, file_name, rows, columns, overrides):
    write_gbif_table(tmp_path / file_name, rows, **columns)
    assert get_row_names(Dataset(tmp_path, overrides)) == [row[1] for row in rows]


def test_reserved_name_is_not_merged(tmp_path):
    write_gbif_table(tmp_path / "train.csv", GBIF_ROWS[:2])
    dataset = Dataset(tmp_path, reserved_names=["Russula nigricans"])
    assert get_row_names(dataset) == ["Russula adusta", GBIF_ROWS[1][1]]


def test_taxonomy_columns_are_read_and_excluded_from_the_digest():
    source = pd.DataFrame({"image": ["a.jpg", "b.jpg"], "label": [0, 1]})
    plain_table = read_annotations(source)
    table = read_annotations(source.assign(Genus=["Amanita", "NA"], rank5=["Amanitaceae", ""]), {"family": "rank5"})
    assert table[["genus", "family"]].to_numpy().tolist() == [["Amanita", "Amanitaceae"], ["", ""]]
    assert plain_table["genus"].tolist() == ["", ""]
    assert compute_rows_digest(table) == compute_rows_digest(plain_table.drop(columns=["genus", "family"]))
