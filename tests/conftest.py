"""Fixtures that the tests of several packages use."""

import logging
import os
import shutil

import pytest
from hypothesis import settings

from fungiclef.data.synthetic import generate_synthetic_dataset
from support import PROJECT_ROOT, infer_scores, train_run

# Bitwise-equal results and two ranks require the CPU, so only the tests marked `gpu` see the GPUs.
os.environ["CUDA_VISIBLE_DEVICES"] = ""
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def isolated_environment(tmp_path_factory):
    """Keep the tests and their child processes from downloading anything and from using the user's cache."""
    os.environ["FUNGICLEF_CACHE"] = str(tmp_path_factory.mktemp("cache"))
    os.environ["HF_HUB_OFFLINE"] = "1"
    os.environ["PYTHONPATH"] = str(PROJECT_ROOT / "src")


@pytest.fixture(autouse=True)
def default_log_level():
    """Reset the log level, which an earlier test's --verbose may have changed."""
    logging.getLogger("fungiclef").setLevel(logging.INFO)


@pytest.fixture(scope="session")
def data_directory(tmp_path_factory):
    """Six known and three unknown species in the 2022 layout. Read-only: use `data_copy` to modify it."""
    directory = tmp_path_factory.mktemp("data")
    generate_synthetic_dataset(directory, num_species=6, max_observations=10)
    return directory


@pytest.fixture
def data_copy(data_directory, tmp_path):
    """A writable copy of `data_directory`."""
    return shutil.copytree(data_directory, tmp_path / "data")


@pytest.fixture(scope="session")
def trained_run(data_directory, tmp_path_factory):
    """The directory of a finished run. Read-only."""
    return train_run(data_directory, tmp_path_factory.mktemp("run"), "train.epochs=4")


@pytest.fixture(scope="session")
def trained_run_pair(trained_run, data_directory, tmp_path_factory):
    """Two run directories that contain test.npz. Read-only."""
    directory = tmp_path_factory.mktemp("pair")
    first_run = shutil.copytree(trained_run, directory / "a")
    second_run = train_run(data_directory, directory / "b", "train.epochs=3", "train.seed=1")
    for run_directory in (first_run, second_run):
        infer_scores(run_directory, data_directory, run_directory / "test.csv", "--tta", "centre")
    return first_run, second_run
