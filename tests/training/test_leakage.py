import numpy as np
import pandas as pd
import pytest
from PIL import Image

from fungiclef.data.dataset import Dataset
from fungiclef.training.datasets import CheckedDataset, TrainingSplits
from support import create_tiny_config


def save_random_image(path, seed):
    path.parent.mkdir(parents=True, exist_ok=True)
    pixels = np.random.default_rng(seed).integers(256, size=(6, 6, 3), dtype=np.uint8)
    Image.fromarray(pixels).resize((48, 48)).save(path)


def get_added_images(checked_dataset, split, *overrides):
    train_table = TrainingSplits.from_config(create_tiny_config(*overrides), checked_dataset).train
    return train_table["image_id"][train_table["split"] == split].tolist()


def test_extra_rows_are_dropped_by_observation_id_and_file_name(checked_dataset, tmp_path):
    first, second, third = checked_dataset.dataset.get_table("val").drop_duplicates("observation")[:3].itertuples()
    rows = [
        ("other_view.jpg", first.observation, first.name),
        (second.image_id.replace(".JPG", ".png"), "11", first.name),
        ("same_observation.jpg", "11", first.name),
        (f"{third.observation}_9.jpg", "12", third.name),
        ("unrelated.jpg", "4000000001", first.name),
    ]
    for seed, (file_name, _, _) in enumerate(rows):
        save_random_image(tmp_path / file_name, seed)
    pd.DataFrame(rows, columns=["image_path", "gbifID", "species"]).to_csv(tmp_path / "extra.csv", index=False)
    assert get_added_images(checked_dataset, "extra", f"data.extra={tmp_path}/extra.csv") == ["extra/unrelated.jpg"]


@pytest.mark.parametrize("overrides", [[], ["data.fold=1"], ["probe.heads=[prototypes]", "data.train_on_val=true"]])
def test_renamed_and_reencoded_validation_images_are_dropped(overrides, checked_dataset, tmp_path):
    validation = TrainingSplits.from_config(create_tiny_config(*overrides), checked_dataset).validation
    scored_rows = validation if len(validation) else checked_dataset.labeled_table
    for index, row in enumerate(scored_rows[:12].itertuples()):
        (tmp_path / row.name).mkdir(exist_ok=True)
        image = Image.open(row.path).resize((60, 60)).rotate(90 * index)
        image.save(tmp_path / row.name / f"{index}.jpg", quality=50)
    for index, path in enumerate(checked_dataset.test_table["path"][:12]):
        Image.open(path).save(tmp_path / row.name / f"unrelated{index}.jpg")
    added_images = get_added_images(checked_dataset, "extra", f"data.extra={tmp_path}", *overrides)
    assert len(added_images) == 12
    assert all("unrelated" in image_id for image_id in added_images)


def test_generic_names_are_kept_and_pseudo_labeled_duplicate_is_dropped(tmp_path):
    names = [f"{species}/{stem}.jpg" for species in ("cep", "morel") for stem in ("1", "IMG_0002", "00000003")]
    paths = [f"{directory}/{name}" for directory in ("data/train", "data/val", "extra") for name in names]
    for seed, path in enumerate([*paths, "data/test/1.jpg"]):
        save_random_image(tmp_path / path, seed)
    Image.open(tmp_path / "data/val/cep/1.jpg").save(tmp_path / "data/test/2.png")
    checked_dataset = CheckedDataset(Dataset(tmp_path / "data"))
    test_images = checked_dataset.test_table["image_id"].tolist()
    pd.DataFrame({"image_path": test_images, "class_id": 0}).to_csv(tmp_path / "pseudo.csv", index=False)

    assert len(get_added_images(checked_dataset, "extra", f"data.extra={tmp_path}/extra")) == len(names)
    assert get_added_images(checked_dataset, "test", f"data.pseudo_labels={tmp_path}/pseudo.csv") == test_images[:1]
