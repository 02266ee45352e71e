import logging
from unittest.mock import Mock

import numpy as np
import pandas as pd
import pytest

import fungiclef
from fungiclef.data.dataset import Dataset
from fungiclef.errors import UserError
from fungiclef.inference import engine


@pytest.fixture
def image_paths(data_directory):
    return Dataset(data_directory).get_table("test")["path"][:3].tolist()


def test_model_trained_from_dataframe_predicts_and_embeds(data_directory, tmp_path):
    annotations = Dataset(data_directory).train_val_table
    dataframe = annotations[["path", "name", "observation"]].rename(columns={"name": "label"})
    overrides = {"data.image_size": 32, "train.epochs": 2}
    run = fungiclef.train("demo_convnext", data=dataframe, out=tmp_path, overrides=overrides)
    assert len(run.metrics) == 2

    predictor = fungiclef.load(run)
    image_paths = dataframe["path"][:3].tolist()
    predictions = predictor.predict(image_paths)
    assert len(predictions) == 3
    assert {"class_id", "species", "probability", "unknown_probability"} <= set(predictions)
    np.testing.assert_allclose(predictor.embed(image_paths[::-1]), predictor.embed(image_paths)[::-1], atol=0.05)


def test_network_is_optimized_once(trained_run, image_paths, monkeypatch):
    optimize = Mock(wraps=engine.optimize_for_inference)
    monkeypatch.setattr(engine, "optimize_for_inference", optimize)
    predictor = fungiclef.load(trained_run)
    pd.testing.assert_frame_equal(predictor.predict(image_paths[0]), predictor.predict(image_paths[0]))
    assert optimize.call_count == 1


def test_embed_rejects_duplicate_images(trained_run, image_paths):
    with pytest.raises(UserError, match="source"):
        fungiclef.load(trained_run).embed([*image_paths, image_paths[0]])


def test_log_level_silences_the_api(trained_run, data_directory, tmp_path, capsys):
    logging.getLogger("fungiclef").setLevel(logging.ERROR)
    fungiclef.load(trained_run).submit(data_directory, tmp_path / "submission.csv", tta="centre")
    assert tuple(capsys.readouterr()) == ("", "")
