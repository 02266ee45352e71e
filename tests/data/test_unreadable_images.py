"""Unreadable images in the header check, in training and in inference."""

import time
from pathlib import Path

import pytest
from PIL import Image

from fungiclef.data.checks import find_unreadable_images
from fungiclef.data.dataset import Dataset
from fungiclef.data.image_io import MISSING_REASON
from fungiclef.errors import UserError
from support import infer_scores, read_predictions, train_run


@pytest.mark.parametrize("is_slow_disk", [False, True])
def test_every_header_is_checked_on_fast_and_slow_disks(is_slow_disk, tmp_path, monkeypatch):
    monkeypatch.setattr(time, "thread_time", (lambda: 0) if is_slow_disk else time.perf_counter)
    missing_paths = [str(tmp_path / f"{index}.jpg") for index in range(2500)]
    valid_path = missing_paths.pop(1200)
    Image.new("RGB", (8, 8)).save(valid_path)
    assert find_unreadable_images([*missing_paths, valid_path]) == dict.fromkeys(missing_paths, MISSING_REASON)


def test_inference_logs_and_skips_unreadable_images(trained_run, data_copy, tmp_path, caplog):
    table = Dataset(data_copy).get_table("test")
    image_counts = table.groupby("observation")["image_id"].transform("size")
    single_image_row = table[image_counts == 1].iloc[0]
    two_image_row = table[image_counts == 2].iloc[0]
    Path(single_image_row["path"]).write_bytes(b"")
    Path(two_image_row["path"]).unlink()
    unreadable_ids = {single_image_row["image_id"], two_image_row["image_id"]}

    scores = infer_scores(trained_run, data_copy, tmp_path / "submission.csv")
    assert set(table["image_id"]) - set(scores.image_ids) == unreadable_ids
    assert all(image_id in caplog.text for image_id in unreadable_ids)
    predictions = read_predictions(tmp_path / "submission.csv")
    assert predictions.keys() == set(table["observation"])
    assert predictions[single_image_row["observation"]] == "-1"


def test_too_many_unreadable_images_stop_training_and_inference(trained_run, data_copy, tmp_path):
    for directory_name in ("DF20", "DF21"):
        for path in sorted((data_copy / directory_name).iterdir())[:20]:
            path.write_bytes(b"text")
    with pytest.raises(UserError, match="DF21"):
        infer_scores(trained_run, data_copy, tmp_path / "submission.csv")
    assert not (tmp_path / "submission.csv").exists()
    with pytest.raises(UserError, match="DF20"):
        train_run(data_copy, tmp_path / "run")
