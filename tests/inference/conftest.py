"""Read-only fixtures for the inference tests."""

import pytest

from fungiclef.checkpoints.checkpoint import Checkpoint
from fungiclef.data.dataset import Dataset
from fungiclef.training.datasets import CheckedDataset, TrainingSplits


@pytest.fixture(scope="session")
def checkpoint(trained_run):
    return Checkpoint.load(trained_run)


@pytest.fixture(scope="session")
def model(checkpoint):
    return checkpoint.models[0]


@pytest.fixture(scope="session")
def train_table(data_directory, model):
    return TrainingSplits.from_config(model.config, CheckedDataset(Dataset(data_directory))).train


@pytest.fixture(scope="session")
def validation_table(data_directory):
    return Dataset(data_directory).get_table("val")


@pytest.fixture(scope="session")
def test_table(data_directory):
    return Dataset(data_directory).get_table("test")


@pytest.fixture
def cache_directory(tmp_path, monkeypatch):
    """An empty cache directory."""
    monkeypatch.setenv("FUNGICLEF_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"
