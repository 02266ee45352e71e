from pathlib import Path

import pandas as pd
import pytest

from data_support import CLASS_IMAGES, TRAIN_CSV, create_files, get_row_names, list_missing_images
from fungiclef.competition.editions import get_edition_from_origin
from fungiclef.data.dataset import Dataset
from fungiclef.errors import UserError


@pytest.fixture
def image_folder(tmp_path):
    return create_files(tmp_path, "train/cat/1.jpg", "train/sea lion/2.jpg", "train/dog/3.jpg")


def test_spelling_variants_use_most_frequent_spelling(tmp_path):
    create_files(tmp_path, train=TRAIN_CSV.replace("0.jpg,cep", "0.jpg,CEP."))
    assert Dataset(tmp_path).classes.names == ["cep", "morel"]


def test_val_spelling_variants_match_train_classes(tmp_path):
    create_files(tmp_path, "train/Amanita_virosa/", "train/Boletus edulis/")
    create_files(tmp_path, "val/amanita virosa/", "val/Boletus edulis Bull./")
    assert len(Dataset(tmp_path).classes) == 2


def test_rows_with_blank_label_are_dropped(tmp_path):
    dataset = Dataset(create_files(tmp_path, train=TRAIN_CSV + "10.jpg,\n"))
    assert len(dataset.train_val_table) == 10
    assert dataset.unlabeled_image_ids == {"train": ["10.jpg"]}


@pytest.mark.parametrize("marker", ["no_label", "_unlabeled", "Not labelled"])
def test_unlabeled_marker_is_not_a_class(tmp_path, marker):
    create_files(tmp_path, *(f"{split}/{name}/1.jpg" for split in ("train", "test") for name in ("cat", "dog", marker)))
    dataset = Dataset(tmp_path)
    assert dataset.class_names == {0: "cat", 1: "dog"}
    assert len(dataset.get_table("test")) == 3
    assert dataset.edition.open_set
    dataframe = pd.DataFrame({"path": ["a.jpg", "b.jpg", "c.jpg"], "label": ["cat", marker, "dog"]})
    assert get_row_names(Dataset(dataframe)) == ["cat", "dog"]


def test_dataframe_paths_are_relative_to_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(create_files(tmp_path, *CLASS_IMAGES))
    dataset = Dataset(pd.DataFrame({"path": map(Path, CLASS_IMAGES), "label": ["cep", "morel"]}, index=[7, 7]))
    assert dataset.classes.names == ["cep", "morel"]
    assert not list_missing_images(dataset, "train")
    assert Dataset.from_provenance(dataset.get_provenance_fields("train")) is None


@pytest.mark.parametrize(
    ("file_name", "text"),
    [
        ("poison_status_list.csv", "class_id,poisonous\n0,0\n1,1\n"),
        ("poison_status_list.csv", "species,poisonous\nCep,no\nMOREL,yes\n"),
        ("poisonous.txt", "morel\ndeath cap\n"),
    ],
)
def test_poison_list_is_found_next_to_class_directories(file_name, text, tmp_path):
    create_files(tmp_path, *CLASS_IMAGES, **{file_name: text})
    assert Dataset(tmp_path).classes.poisonous == [False, True]


@pytest.mark.parametrize(
    ("test_images", "expected"),
    [
        (["test/cat/4.jpg", "test/Sea_Lion/5.jpg"], False),
        (["test/cat/4.jpg", "test/fox/5.jpg"], True),
        (["test/batch1/4.jpg", "test/batch2/5.jpg"], True),
        (["test/4.jpg", "test/5.jpg", "test/cat/6.jpg"], True),
        ([], True),
    ],
)
def test_test_directory_names_determine_open_set(image_folder, test_images, expected):
    dataset = Dataset(create_files(image_folder, *test_images))
    assert dataset.edition.open_set is expected
    assert get_edition_from_origin(dataset.get_provenance_fields("val")) == dataset.edition


def test_moving_image_between_test_directories_keeps_open_set(image_folder):
    create_files(image_folder, "test/cat/4.jpg", "test/fox/5.jpg")
    (image_folder / "test/fox/5.jpg").rename(image_folder / "test/cat/5.jpg")
    assert Dataset(image_folder).edition.open_set


def test_labels_in_test_table_do_not_imply_closed_set(image_folder):
    create_files(image_folder, "test/4.jpg", test="path,label\ntest/4.jpg,cat\n")
    assert Dataset(image_folder).edition.open_set


def test_open_set_override_precedence(image_folder):
    assert not Dataset(image_folder, inherited_overrides={"open_set": "false"}).edition.open_set
    create_files(image_folder, "test/cat/4.jpg")
    assert Dataset(image_folder, {"open_set": "true"}).edition.open_set
    assert Dataset(image_folder, inherited_overrides={"open_set": "true"}).edition.open_set
    create_files(image_folder, "test/fox/5.jpg")
    assert not Dataset(image_folder, {"open_set": False}).edition.open_set
    assert Dataset(image_folder, inherited_overrides={"open_set": "false"}).edition.open_set
    with pytest.raises(UserError, match="open_set=maybe"):
        Dataset(image_folder, {"open_set": "maybe"})
