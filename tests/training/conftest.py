import pytest

from fungiclef.data.dataset import Dataset
from fungiclef.training.datasets import CheckedDataset
from fungiclef.training.initialization import RunInputs, build_initial_model
from fungiclef.training.trainer import Trainer
from support import CPU_RUNTIME, create_tiny_config


@pytest.fixture(scope="session")
def checked_dataset(data_directory):
    return CheckedDataset(Dataset(data_directory))


@pytest.fixture(scope="session")
def create_trainer(checked_dataset):
    """Return a function that builds a Trainer for the tiny config with the given overrides."""

    def create(*overrides, runtime=CPU_RUNTIME):
        inputs = RunInputs.from_config(create_tiny_config(*overrides), checked_dataset)
        return Trainer(build_initial_model(inputs), inputs.splits.train, runtime, inputs.splits.validation)

    return create
