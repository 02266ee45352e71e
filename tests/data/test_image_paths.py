import pytest

from data_support import TEST_CSV, TRAIN_CSV, create_files, get_image_directories, list_missing_images
from fungiclef.data.dataset import Dataset
from fungiclef.errors import UserError


@pytest.mark.parametrize(
    "directories",
    [
        ("train", "val", "test"),
        ("train_images", "val_images", "test_images"),
        ("images/Training", "images/valid", "images/Testing"),
        ("train/train", "val/images", "test/test"),
        ("images", "val", "test"),
    ],
)
def test_missing_image_does_not_change_split_directory(directories, tmp_path):
    create_files(tmp_path, *(f"{name}/" for name in directories), train=TRAIN_CSV, val=TRAIN_CSV, test=TEST_CSV)
    (tmp_path / directories[2] / "7.jpg").unlink()
    dataset = Dataset(tmp_path)
    assert [get_image_directories(dataset, split) for split in dataset.splits] == [{name} for name in directories]
    assert list_missing_images(dataset, "test") == ["7.jpg"]
    description = dataset.describe_split("test")
    assert "test.csv" in description
    assert description.endswith(directories[2])


def test_test_table_does_not_resolve_to_train_images(tmp_path):
    create_files(tmp_path, "train/", train=TRAIN_CSV, test=TEST_CSV)
    with pytest.raises(UserError, match="test_photos=DIR"):
        Dataset(tmp_path).get_table("test")


def test_val_table_split_from_train_table_uses_train_directory(tmp_path):
    header, *rows = TRAIN_CSV.splitlines(keepends=True)
    train_csv = header + "".join(rows[:6])
    val_csv = header + "".join(rows[6:])
    create_files(tmp_path, "train/", "test/", train=train_csv, val=val_csv, test=TEST_CSV)
    assert get_image_directories(Dataset(tmp_path), "val") == {"train"}


def test_directories_with_same_file_names_require_override(tmp_path):
    create_files(tmp_path, "sharp/", "blurred/", labels=TRAIN_CSV)
    with pytest.raises(UserError, match=r"train_photos=DIR.\n.*blurred\n.*sharp"):
        Dataset(tmp_path).get_table("train")
    assert get_image_directories(Dataset(tmp_path, {"train_photos": "sharp"}), "train") == {"sharp"}


@pytest.mark.parametrize(
    "prefix", ["", "DF20/", "/home/ann/set/", "C:\\Users\\ann\\set\\", "../input/set/", "./PHOTOS/"]
)
@pytest.mark.parametrize("pattern", ["{}.jpg", "{}/0.jpg"])
def test_paths_from_another_machine_are_resolved(prefix, pattern, tmp_path):
    paths = [pattern.format(name) for name in ("cep", "morel")]
    rows = "".join(f"{prefix}{path},{path[0]}\n" for path in paths)
    create_files(tmp_path, *(f"photos/{path}" for path in paths), labels="path,label\n" + rows)
    assert Dataset(tmp_path).get_table("train")["path"].tolist() == [str(tmp_path / "photos" / path) for path in paths]


def test_sharded_images_are_resolved_without_suffix(tmp_path):
    image_paths = [f"part{index // 4}/{index}.JPG" for index in range(10)]
    create_files(tmp_path, *image_paths, labels=TRAIN_CSV.replace(".jpg", ""))
    assert not list_missing_images(Dataset(tmp_path), "train")


def test_missing_image_does_not_resolve_to_file_of_another_row(tmp_path):
    create_files(tmp_path, "a.jpg", "cep/0.jpg", labels="path,label\na.jpg,x\na.png,y\ncep/0.jpg,x\nmorel/0.jpg,y\n")
    assert list_missing_images(Dataset(tmp_path), "train") == ["a.png", "0.jpg"]
