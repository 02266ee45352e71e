import pandas as pd
import pytest

from fungiclef.errors import UserError
from fungiclef.inference.image_table import create_image_table
from inference_support import save_white_image
from support import write_file

DATE_AND_LOCATION = ["year", "month", "day", "latitude", "longitude"]


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".webp"])
def test_date_and_location_are_read_from_exif(tmp_path, suffix):
    gps = ("S", (33.0, 30.0, 0.0), "W", (70.0, 15.0, 36.0))
    table = create_image_table(save_white_image(tmp_path / f"a{suffix}", "2019:09:14 10:30:00", gps))
    assert table[DATE_AND_LOCATION].iloc[0].tolist() == pytest.approx([2019, 9, 14, -33.5, -70.26])


def test_all_zero_exif_values_are_missing(tmp_path):
    gps = ("N", (0.0, 0.0, 0.0), "E", (0.0, 0.0, 0.0))
    table = create_image_table(save_white_image(tmp_path / "a.jpg", "0000:00:00 00:00:00", gps))
    assert table[DATE_AND_LOCATION].isna().all(axis=None)


def test_metadata_precedence_is_table_then_argument_then_exif(tmp_path):
    gps = ("N", (55.0, 0.0, 0.0), "E", (12.0, 0.0, 0.0))
    for name in "abc":
        save_white_image(tmp_path / f"{name}.jpg", "2019:09:14 10:30:00", gps)
    table_path = write_file(
        tmp_path / "images.csv", "path,observation,date,habitat\na.jpg,7,2020-05-06,Bog\nb.jpg,7,,\nc.jpg,8,,\n"
    )
    table = create_image_table(table_path, metadata={"date": "2021-10-02", "habitat": "Lawn"})
    assert table["observation"].tolist() == ["7", "7", "8"]
    assert table["habitat"].tolist() == ["bog", "lawn", "lawn"]
    assert table[DATE_AND_LOCATION].to_numpy().tolist() == [[2020, 5, 6, 55, 12], *[[2021, 10, 2, 55, 12]] * 2]
    assert create_image_table(table_path)["month"].tolist() == [5, 9, 9]


def test_images_are_grouped_into_observations(tmp_path):
    paths = [save_white_image(tmp_path / name) for name in ("one/a.jpg", "one/b.jpg", "two/a.jpg")]
    cases = [
        (create_image_table([tmp_path, paths[0]]), [0, 1, 2]),
        (create_image_table(tmp_path, one_observation=True), [0, 0, 0]),
        (create_image_table(tmp_path, per_directory=True), [0, 0, 1]),
        (create_image_table(pd.DataFrame({"path": paths, "observation_id": [5, 6, 6]})), [0, 1, 1]),
    ]
    for table, expected_groups in cases:
        assert table["path"].tolist() == list(map(str, paths))
        assert pd.factorize(table["observation"])[0].tolist() == expected_groups


def test_table_and_directory_are_merged_without_dropping_rows(tmp_path):
    paths = [save_white_image(tmp_path / "new" / f"{name}.jpg") for name in "abc"]
    table_path = write_file(tmp_path / "images.csv", "filename,label,habitat\na.jpg,,bog\nb.jpg,Boletus edulis,lawn\n")
    table = create_image_table([tmp_path / "new", table_path])
    assert table["path"].tolist() == list(map(str, paths))
    assert table["habitat"].tolist() == ["bog", "lawn", ""]


@pytest.mark.parametrize(
    ("metadata", "message"),
    [
        ({"habbitat": "bog"}, "habitat"),
        ({"latitude": 55}, "longitude"),
        ({"date": "01/02/2020"}, "metadata.*date.*01/02/2020"),
    ],
)
def test_invalid_metadata_is_rejected(tmp_path, metadata, message):
    with pytest.raises(UserError, match=message):
        create_image_table(save_white_image(tmp_path / "a.jpg"), metadata=metadata)
