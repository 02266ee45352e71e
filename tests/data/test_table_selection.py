"""Explicit table, directory and column names, and datasets that consist of one table."""

import pytest

from api_support import write_layout
from fungiclef.data.dataset import Dataset
from fungiclef.errors import UserError


def test_overrides_select_table_directory_and_columns(data_directory, tmp_path):
    write_layout(data_directory, tmp_path, {"train": ("a/custom.csv", "b/c/d", {"image_id": "shot", "label": "taxon"})})
    overrides = {"train_table": "a/custom.csv", "train_photos": "b/c/d", "photo": "shot", "label": "taxon"}
    table = Dataset(tmp_path, overrides).get_table("train")
    assert table["label"].tolist() == Dataset(data_directory).get_table("train")["label"].tolist()
    assert table["path"].str.contains("b/c/d/.*jpg").all()
    with pytest.raises(UserError, match="train_table"):
        Dataset(tmp_path, {"train_tabel": "x"})


def test_single_table_is_training_data_regardless_of_its_name(data_directory):
    dataset = Dataset(data_directory / "DF20-val_metadata.csv")
    assert len(dataset.train_val_table) == len(Dataset(data_directory).get_table("val"))
    with pytest.raises(UserError, match="test_table"):
        dataset.get_table("test")
