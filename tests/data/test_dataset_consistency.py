"""What `check_dataset` reports about unused files, duplicate images and contradictory labels."""

import shutil

import pytest

from data_support import CLASS_IMAGES, TRAIN_CSV, create_files
from fungiclef.data.checks import check_dataset
from fungiclef.data.dataset import Dataset
from fungiclef.data.unused_files import find_unused_files


def test_unused_files_are_reported(tmp_path):
    dataset = Dataset(create_files(tmp_path, *CLASS_IMAGES, "loose.jpg", "raw/0.CR2", "cep/0.xmp", notes="a,b\n1,2\n"))
    report = find_unused_files(dataset)
    table_note, suffix_note = report.notes
    image_warning, directory_warning = report.warnings
    assert "notes.csv" in table_note
    assert "1 .xmp" in suffix_note
    assert "loose.jpg" in image_warning
    assert "raw" in directory_warning

    result = check_dataset(dataset)
    assert set(report.notes) <= set(result.summary_lines)
    assert set(report.warnings) <= set(result.warnings)
    assert "cep, morel" in "\n".join(result.summary_lines)


def test_duplicates_across_labels_and_splits_are_reported(tmp_path):
    create_files(tmp_path, *(f"{split}/{path}" for split in ("train", "val") for path in CLASS_IMAGES))
    shutil.copy(tmp_path / "train/cep/0.jpg", tmp_path / "train/morel/1.jpg")
    shutil.copy(tmp_path / "train/morel/0.jpg", tmp_path / "val/morel/2.jpg")
    warnings = check_dataset(Dataset(tmp_path)).warnings
    assert any("cep/0.jpg (train, cep), train/morel/1.jpg (train, morel)" in warning for warning in warnings)
    assert any("train/morel/0.jpg (train, morel), val/morel/2.jpg (val, morel)" in warning for warning in warnings)


@pytest.mark.parametrize(
    ("val_row", "expected"),
    [
        ("c.jpg,0,Russula emetica,0", ": 0"),
        ("c.jpg,2,boletus_edulis Bull.,0", "edulis"),
        ("a.jpg,1,Morchella elata,0", "a.jpg"),
        ("c.jpg,0,Boletus edulis,1", "poisonous"),
        ("c.jpg,-1,Boletus edulis,0", "Boletus edulis"),
        ("c.jpg,1,Boletus edulis,0", "Boletus edulis"),
    ],
    ids=["two names", "two classes", "two labels", "poison flag", "known and unknown", "other numbering"],
)
def test_contradictory_labels_are_reported(val_row, expected, tmp_path):
    header = "path,class_id,species,poisonous\n"

    def list_problems(val_row):
        train_csv = header + "a.jpg,0,Boletus edulis,0\nb.jpg,1,Morchella elata,0\n"
        result = check_dataset(Dataset(create_files(tmp_path, train=train_csv, val=header + val_row)), splits=())
        return result.warnings + result.errors

    new_problems = set(list_problems(val_row)) - set(list_problems("c.jpg,0,Boletus edulis,0"))
    assert expected in "\n".join(new_problems)


def test_blank_label_is_reported(tmp_path):
    dataset = Dataset(create_files(tmp_path, train=TRAIN_CSV + "10.jpg,\n"))
    assert "10.jpg" in check_dataset(dataset, splits=()).warnings[0]
