"""Each split is read from the intended files, and an ambiguous directory raises an error that names the override."""

import pytest

from data_support import CLASS_IMAGES, TEST_CSV, TRAIN_CSV, create_files, get_image_directories, list_class_names
from fungiclef.data.dataset import Dataset
from fungiclef.errors import UserError


@pytest.mark.parametrize("pattern", ["{} - Copy.csv", "{} (1).csv", "Copy of {}.csv", "backup/{}.csv", "~${}.csv"])
@pytest.mark.parametrize("stem", ["FungiCLEF2022_test_metadata", "test"])
def test_original_table_takes_precedence_over_copy(stem, pattern, tmp_path):
    create_files(tmp_path, **{stem: TEST_CSV, pattern.format(stem): "filename\nold.jpg\n"})
    assert Dataset(tmp_path).table_paths == {"test": tmp_path / f"{stem}.csv"}


@pytest.mark.parametrize(
    ("first_stem", "second_stem", "expected"),
    [
        ("train_v1", "train_v2", "train_table=FILE"),
        ("spring", "autumn", "train_table=FILE"),
        ("DF20-train_metadata_PROD", "DF20M-train_metadata_PROD", "train_table=FILE"),
        ("DF20-train_metadata", "FungiCLEF2023_train_metadata_PRODUCTION", "edition=NAME"),
    ],
)
def test_ambiguous_tables_require_override(first_stem, second_stem, expected, tmp_path):
    create_files(tmp_path, **{first_stem: TRAIN_CSV, second_stem: TRAIN_CSV + "10.jpg,cep\n"})
    with pytest.raises(UserError, match=expected):
        Dataset(tmp_path)
    assert len(Dataset(tmp_path, {"train_table": f"{second_stem}.csv"}).get_table("train")) == 11


def test_few_shot_tables_are_selected_from_fungitastic(tmp_path):
    subsets = ["Train", "ClosedSet-Val", "OpenSet-Test", "Mini-Train", "FewShot-Train", "FewShot-Val"]
    dataset = Dataset(create_files(tmp_path, **{f"FungiTastic-{subset}": TRAIN_CSV + subset for subset in subsets}))
    assert dataset.edition.name == "2025"
    stems = [path.stem for path in dataset.table_paths.values()]
    assert stems == ["FungiTastic-FewShot-Train", "FungiTastic-FewShot-Val"]


def test_fungiclef_outputs_are_ignored(tmp_path):
    outputs = {
        "runs/a/run.json": "{}",
        "runs/a/test.csv": TEST_CSV,
        "test.csv": TEST_CSV,
        "test.record.json": "{}",
        "names.csv": "photo,class_id,species,probability,unknown_probability\nx.jpg,0,cep,0.9,0.1\n",
    }
    dataset = Dataset(create_files(tmp_path, *CLASS_IMAGES, "runs/a/plot.png", "test.png", **outputs))
    assert dataset.splits == ["train"]
    assert list_class_names(dataset) == ["cep", "morel"]


def test_explicit_table_takes_precedence_over_inherited_overrides(tmp_path):
    create_files(tmp_path, "public/", "private/", "test/", public=TEST_CSV, private=TEST_CSV)
    inherited = {"test_table": "public.csv", "test_photos": "public", "label": "taxon", "train_table": "missing.csv"}
    for dataset in (
        Dataset(tmp_path / "private.csv", inherited_overrides=inherited),
        Dataset(tmp_path, {"test_table": "private.csv"}, inherited),
    ):
        assert dataset.splits == ["test"]
        assert get_image_directories(dataset, "test") == {"private"}
    assert get_image_directories(Dataset(tmp_path, inherited_overrides=inherited), "test") == {"public"}


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ({"observation": "fnd_id"}, "observation=fnd_id.*find_id"),
        ({"test_table": "tset.csv"}, "test_table=tset.csv"),
        ({"train_photos": "jpgs"}, "train_photos=jpgs"),
        ({"train_photos": "train.csv"}, "train_photos=train.csv"),
        ({"train_tabel": "train.csv"}, "train_tabel.*train_table"),
    ],
)
def test_invalid_override_raises(overrides, expected, tmp_path):
    create_files(tmp_path, train="filename,label,find_id\n0.jpg,cep,1\n")
    with pytest.raises(UserError, match=expected):
        Dataset(tmp_path, overrides).get_table("train")


def test_split_column_partitions_table(tmp_path):
    splits = ["train"] * 4 + ["Valid", "test"]
    rows = "".join(f"{index}.jpg,{index % 2},{split}\n" for index, split in enumerate(splits))
    create_files(tmp_path, "images/", photos="filepaths,labels,data set\n" + rows)
    dataset = Dataset(tmp_path, {"photo": "filepaths"})
    assert [len(dataset.get_table(split)) for split in dataset.splits] == [4, 1, 1]

    create_files(tmp_path, photos="path,label,split\n" + rows.replace("test", "holdout"))
    with pytest.raises(UserError, match="'holdout'"):
        Dataset(tmp_path)


def test_train_table_combines_with_test_directory(tmp_path):
    dataset = Dataset(create_files(tmp_path, "train/", "test/", train=TRAIN_CSV))
    assert dataset.splits == ["train", "test"]
    assert get_image_directories(dataset, "test") == {"test"}


def test_class_directories_combine_with_test_table(tmp_path):
    dataset = Dataset(create_files(tmp_path, *(f"train/{path}" for path in CLASS_IMAGES), "pictures/", test=TEST_CSV))
    assert list_class_names(dataset) == ["cep", "morel"]
    assert get_image_directories(dataset, "test") == {"pictures"}


def test_partial_table_next_to_class_directories_requires_override(tmp_path):
    create_files(tmp_path, "cep/", "morel/", fixes="path,label\ncep/0.jpg,morel\n")
    with pytest.raises(UserError, match="class_level=1"):
        Dataset(tmp_path)
    assert len(Dataset(tmp_path, {"class_level": "1"}).get_table("train")) == 20


@pytest.mark.parametrize(("file_name", "text"), [("labels.csv", "pic,kind\n0.jpg,x"), ("labels.xlsx", "PK\3\4")])
def test_unreadable_only_table_raises(file_name, text, tmp_path):
    create_files(tmp_path, "images/", **{file_name: text})
    with pytest.raises(UserError, match=file_name):
        Dataset(tmp_path).get_table("test")
