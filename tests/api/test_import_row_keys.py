"""`import_scores` on a dataset whose image ids and observation ids are the same numbers."""

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import fungiclef
from fungiclef.data.dataset import Dataset
from fungiclef.errors import UserError
from fungiclef.scores import Scores

IMAGE_IDS = np.array([1, 2, 3, 4, 5, 6])
OBSERVATION_IDS = np.array([2, 3, 4, 5, 6, 1])
LOGITS = np.random.default_rng(0).normal(0, 2, (6, 3)).astype(np.float32)
PERMUTATION = [4, 0, 5, 2, 1, 3]


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    directory = tmp_path_factory.mktemp("numeric_ids")
    for split, offset in (("train", 10), ("test", 0)):
        (directory / split).mkdir()
        table = pd.DataFrame({"image_id": IMAGE_IDS, "observation_id": OBSERVATION_IDS}) + offset
        for image_id in table["image_id"]:
            Image.new("RGB", (8, 8), (10 * image_id, 0, 0)).save(directory / split / f"{image_id}.png")
        if split == "train":
            table["class_id"] = [0, 1, 2] * 2
        table.to_csv(directory / f"{split}.csv", index=False)
    return Dataset(directory)


def import_test_logits(source, dataset, output_directory):
    fungiclef.import_scores(data=dataset, out=output_directory / "run", test=source)
    return Scores.load(output_directory / "run" / "test.npz").logits


def create_dataframe(**key_columns):
    return pd.DataFrame(LOGITS).assign(**key_columns)


@pytest.mark.parametrize(
    "dataframe",
    [
        create_dataframe(image_id=IMAGE_IDS).iloc[PERMUTATION],
        create_dataframe(observation_id=OBSERVATION_IDS).iloc[PERMUTATION],
        create_dataframe(observation_id=OBSERVATION_IDS).set_index("observation_id"),
        create_dataframe(image_id=IMAGE_IDS).set_index("image_id", drop=False).iloc[::-1],
        pd.DataFrame(LOGITS).iloc[PERMUTATION],
        pd.DataFrame(LOGITS).iloc[::-1, ::-1],
        pd.DataFrame(LOGITS, index=range(6, 12)).iloc[PERMUTATION],
    ],
)
@pytest.mark.parametrize("as_csv", [False, True])
def test_rows_are_matched_by_header_and_index(dataframe, as_csv, dataset, tmp_path):
    source = dataframe
    if as_csv:
        source = tmp_path / "test.csv"
        dataframe.to_csv(source, index=dataframe.index.name not in dataframe)
    np.testing.assert_allclose(import_test_logits(source, dataset, tmp_path), LOGITS)


def test_rows_are_matched_by_npz_array_name(dataset, tmp_path):
    np.savez(tmp_path / "test.npz", logits=LOGITS, observation_ids=OBSERVATION_IDS.astype(float))
    np.testing.assert_allclose(import_test_logits(tmp_path / "test.npz", dataset, tmp_path), LOGITS)


@pytest.mark.parametrize(
    ("dataframe", "expected"),
    [
        (create_dataframe(id=OBSERVATION_IDS), "image_id or observation_id"),
        (pd.DataFrame(LOGITS, index=OBSERVATION_IDS), "image_id or observation_id"),
        (pd.DataFrame(LOGITS, index=[0, 1, 2, 0, 1, 2]), "index"),
        (pd.DataFrame(LOGITS, index=range(900, 906)), "900"),
    ],
)
def test_ambiguous_keys_are_rejected(dataframe, expected, dataset, tmp_path):
    with pytest.raises(UserError, match=expected):
        import_test_logits(dataframe, dataset, tmp_path)


def test_file_name_of_two_images_is_rejected(tmp_path):
    for index, name in enumerate(["cep/1.png", "cep/2.png", "morel/1.png", "morel/3.png"]):
        path = tmp_path / "data" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (8, 8), (index, 0, 0)).save(path)
    dataframe = pd.DataFrame(LOGITS[:2, :2], index=["1.png", "2.png"])
    with pytest.raises(UserError, match=r"1\.png"):
        fungiclef.import_scores(data=tmp_path / "data", out=tmp_path / "run", val=dataframe)
