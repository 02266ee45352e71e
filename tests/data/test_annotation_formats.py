import json

import pytest

from data_support import create_files, get_row_names
from fungiclef.data.dataset import Dataset
from fungiclef.errors import UserError

CATEGORIES = [{"id": 0, "name": "Amanita muscaria", "class": "Agaricomycetes"}, {"id": 7, "name": "Boletus edulis"}]


def write_coco(path, category_ids_by_file, image_root, **image_fields):
    create_files(image_root, *category_ids_by_file)
    images = [{"id": 10 + index, "file_name": name, **image_fields} for index, name in enumerate(category_ids_by_file)]
    annotations = [
        {"image_id": image["id"], "category_id": category_id}
        for image in reversed(images)
        for category_id in category_ids_by_file[image["file_name"]]
    ]
    document = {"images": images, "categories": CATEGORIES}
    if annotations:
        document["annotations"] = annotations
    path.write_text(json.dumps(document))


def test_inaturalist_layout(tmp_path):
    train_files = {"train_val2019/Fungi/0/a.jpg": [0], "train_val2019/Fungi/7/b.jpg": [7]}
    metadata = {"date": "2019-09-14 20:19:00+00:00", "latitude": 55.5, "longitude": float("nan")}
    write_coco(tmp_path / "train2019.json", train_files, tmp_path, **metadata)
    write_coco(tmp_path / "val2019.json", {"train_val2019/Fungi/7/c.jpg": [7]}, tmp_path)
    write_coco(tmp_path / "test2019.json", {"test2019/d.jpg": [], "test2019/e.jpg": []}, tmp_path)
    (tmp_path / "train2019_locations.json").write_text('[{"id": 10, "lat": 1}]')
    (tmp_path / "kaggle_sample_submission.csv").write_text("id,predicted\n11,0\n10,0\n")

    dataset = Dataset(tmp_path)
    assert dataset.class_names == {0: "Amanita muscaria", 7: "Boletus edulis"}
    train_table = dataset.get_table("train")
    assert train_table[["label", "month", "latitude"]].to_numpy().tolist() == [[0, 9, 55.5], [7, 9, 55.5]]
    assert dataset.get_table("val")["path"].tolist() == [str(tmp_path / "train_val2019/Fungi/7/c.jpg")]
    test_table = dataset.get_table("test")
    assert test_table["observation"].tolist() == ["11", "10"]
    assert test_table["image_id"].tolist() == ["test2019/e.jpg", "test2019/d.jpg"]
    assert "label" not in test_table


def test_coco_boxes_of_one_class_and_images_without_annotations(tmp_path):
    for split in ("train", "valid", "test"):
        files = {f"{split}1.jpg": [7, 7], f"{split}2.jpg": [], f"{split}3.jpg": [0]}
        write_coco(tmp_path / split / "_annotations.coco.json", files, tmp_path / split)
    dataset = Dataset(tmp_path)
    assert dataset.train_val_table["label"].tolist() == [7, 0, 7, 0]
    assert dataset.train_val_table["observation"].is_unique
    assert dataset.get_table("test")["label"].tolist() == [7, -1, 0]


@pytest.mark.parametrize(
    ("category_ids", "edit", "expected"),
    [
        ([0, 7], str, "a.jpg.*Amanita muscaria.*Boletus edulis"),
        ([5], str, "category_id 5"),
        ([0], lambda text: text[:-5], "train.json.*JSON"),
        ([0], lambda text: text.replace('"image_id"', '"image"'), "image_id"),
        ([0], lambda text: text.replace('"id": 11', '"id": 10'), "id 10"),
    ],
)
def test_invalid_coco_raises(tmp_path, category_ids, edit, expected):
    path = tmp_path / "train.json"
    write_coco(path, {"a.jpg": category_ids, "b.jpg": [7]}, tmp_path)
    path.write_text(edit(path.read_text()))
    with pytest.raises(UserError, match=expected):
        Dataset(tmp_path).get_table("train")


def test_csv_table_and_class_level_take_precedence_over_coco(tmp_path):
    write_coco(tmp_path / "train.json", {"cat/a.jpg": [0], "dog/b.jpg": [7]}, tmp_path)
    assert get_row_names(Dataset(tmp_path)) == ["Amanita muscaria", "Boletus edulis"]
    assert get_row_names(Dataset(tmp_path, {"class_level": "1"})) == ["cat", "dog"]
    (tmp_path / "labels.csv").write_text("path,label\ncat/a.jpg,x\ndog/b.jpg,y\n")
    assert get_row_names(Dataset(tmp_path)) == ["x", "y"]


def test_roboflow_one_hot_tables(tmp_path):
    create_files(tmp_path, *(f"train/{name}.jpg" for name in "abcd"), "valid/e.jpg")
    rows = "a.jpg, 0, 0, 1\nb.jpg, 0, 1, 0\nc.jpg, 1, 0, 0\nd.jpg, 0, 0, 0\n"
    (tmp_path / "train/_classes.csv").write_text("filename, Unlabeled, edible, poisonous\n" + rows)
    (tmp_path / "valid/_classes.csv").write_text("filename,poisonous\ne.jpg,1\n")
    dataset = Dataset(tmp_path)
    assert dataset.class_names == {0: "edible", 1: "poisonous"}
    assert dataset.train_val_table["image_id"].tolist() == ["a.jpg", "b.jpg", "e.jpg"]
    assert dataset.train_val_table["label"].tolist() == [1, 0, 1]
    assert dataset.unlabeled_image_ids == {"train": ["c.jpg", "d.jpg"]}


@pytest.mark.parametrize(
    ("row", "expected"), [("b.jpg,1,1", "b.jpg.*line 3.*cat.*dog"), ("b.jpg,0,2", "line 3.*dog.*2")]
)
def test_invalid_one_hot_row_raises(tmp_path, row, expected):
    (tmp_path / "_classes.csv").write_text(f"filename,cat,dog\na.jpg,1,0\n{row}\n")
    with pytest.raises(UserError, match=expected):
        Dataset(tmp_path).get_table("train")


def test_one_hot_table_is_detected_by_values(tmp_path):
    (tmp_path / "train.csv").write_text("image_id,3,rust\na,1.0,0.0\nb,FALSE,1e+00\n")
    (tmp_path / "test.csv").write_text("image_id,width,height\nc,1,200\n")
    dataset = Dataset(tmp_path)
    assert get_row_names(dataset) == ["3", "rust"]
    assert "label" not in dataset.get_table("test")


def test_roboflow_file_name_with_label_column_is_not_one_hot(tmp_path):
    (tmp_path / "_classes.csv").write_text("filename,label\na.jpg,1\nb.jpg,0\n")
    assert Dataset(tmp_path).get_table("train")["label"].tolist() == [1, 0]
