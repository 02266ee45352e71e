import numpy as np
import pandas as pd
import pytest

from fungiclef.config.schema import DataConfig
from fungiclef.data.annotations import create_annotation_table
from fungiclef.data.checks import check_dataset
from fungiclef.data.dataset import Dataset
from fungiclef.data.metadata import MetadataEncoder, get_prior_fields
from fungiclef.errors import UserError
from fungiclef.inference.image_table import create_image_table

TRAIN_TABLE = create_annotation_table(["a", "b"]).assign(habitat=["bog", "lawn"], month=[3.0, 6.0], day=31.0)


def test_missing_and_unseen_values_are_encoded_as_zeros():
    table = create_annotation_table(["c", "d"]).assign(habitat=["lawn", "moon"], month=[3, np.nan])
    features = MetadataEncoder.fit(TRAIN_TABLE).encode(table)
    np.testing.assert_allclose(features, [[1, 0, 0, 0, 0, 1], [0] * 6], atol=1e-6)


def test_encoder_without_metadata_has_no_features():
    assert MetadataEncoder.fit(create_annotation_table(["a"])).encode(TRAIN_TABLE).shape == (2, 0)


def test_group_missing_from_test_table_is_omitted():
    encoder = MetadataEncoder.fit(TRAIN_TABLE, create_annotation_table(["c"]).assign(habitat="bog"))
    assert encoder.groups == {"habitat": ["bog", "lawn"]}
    assert encoder.group_dims == [2]


@pytest.fixture
def table_path(tmp_path):
    for name in "abc":
        (tmp_path / f"{name}.jpg").touch()
    columns = {"Elevation": ["10.0", "30", "NA"], "land cover": ["Bog", "", "heath"], "habitat": "x", "order": "y"}
    pd.DataFrame({"image": ["a.jpg", "b.jpg", "c.jpg"], "label": [0, 1, 1], **columns}).to_csv(
        tmp_path / "train.csv", index=False
    )
    return tmp_path / "train.csv"


def test_location_scales_separate_nearby_sites():
    table = create_annotation_table(["a", "b", "c"]).assign(latitude=[55.0, 55.2, np.nan], longitude=10.0)
    encoder = MetadataEncoder.fit(table)
    features = encoder.encode(table)
    assert features.shape == (3, *encoder.group_dims)
    assert np.linalg.norm(features[0] - features[1]) > 1
    assert not features[2].any()
    np.testing.assert_array_equal(encoder.without_location_scales().encode(table), features[:, :3])


def test_prior_fields_contain_only_grid_cells():
    table = create_annotation_table(list("abc")).assign(latitude=[55.6789, -0.01, 1], longitude=[12.3456, 0, np.nan])
    assert get_prior_fields(table)["location"].tolist() == ["556 123", "-1 0", ""]


def test_custom_columns_are_interpolated_or_one_hot(table_path):
    config = DataConfig(metadata_columns=["elevation", "Land Cover"])
    encoder = MetadataEncoder.fit(Dataset(table_path, config.overrides).get_table("train"))
    assert encoder.groups == {"habitat": ["x"], "elevation": ["10", "30"], "landcover": ["bog", "heath"]}

    image_path = table_path.with_name("a.jpg")
    metadata = {"elevation": 15, "land cover": "Heath"}
    table = create_image_table(image_path, metadata=metadata, metadata_columns=config.metadata_columns)
    assert encoder.encode(table).tolist() == [[0, 0.75, 0.25, 0, 1]]
    assert not encoder.encode(create_image_table(image_path)).any()


def test_metadata_columns_are_stored_once():
    config = DataConfig(overrides={"metadata_columns": "elevation, landcover"})
    assert config.model_dump(include={"overrides", "metadata_columns"}) == {
        "overrides": {},
        "metadata_columns": ["elevation", "landcover"],
    }
    assert DataConfig.model_validate(config.model_dump()) == config


@pytest.mark.parametrize("column", ["altitude", "label", "order", "habitat", "image"])
def test_invalid_metadata_column_is_rejected(table_path, column):
    with pytest.raises(UserError, match=f"data.metadata_columns={column}"):
        Dataset(table_path, {"metadata_columns": column})


def test_inherited_metadata_column_may_be_absent(table_path):
    table = Dataset(table_path, inherited_overrides={"metadata_columns": "altitude"}).get_table("train")
    assert "altitude" not in get_prior_fields(table)


def test_check_lists_ignored_columns(table_path):
    dataset = Dataset(table_path, {"metadata_columns": "elevation"})
    assert dataset.list_ignored_columns("train") == ["land cover", "order"]
    lines = check_dataset(dataset, splits=()).summary_lines
    assert any("data.metadata_columns" in line and "land cover" in line and "order" not in line for line in lines)
