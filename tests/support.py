"""Constants, builders and assertions that the tests of several packages use."""

import logging
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from safetensors.torch import load_file

from fungiclef.class_index import Classes
from fungiclef.cli import execute
from fungiclef.config.loading import find_config_file, load_config
from fungiclef.config.schema import Config
from fungiclef.data.dataset import Dataset
from fungiclef.data.metadata import MetadataEncoder
from fungiclef.models.model import create_model
from fungiclef.runtime import Runtime
from fungiclef.scores import Scores

PROJECT_ROOT = Path(__file__).parents[1]
FIXTURE_DIRECTORY = PROJECT_ROOT / "tests" / "fixtures"
CPU_RUNTIME = Runtime(torch.device("cpu"), torch.float32)
TINY_OVERRIDES = ("data.image_size=32", "train.epochs=2", "train.batch_size=16", "train.precision=fp32")
METAFORMER_OVERRIDE = "model.backbone=metaformer_nano"
RESNET_OVERRIDE = "model.backbone=test_resnet"
FUNGICLEF_COMMAND = (sys.executable, "-m", "fungiclef")
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="requires forked workers or prctl")

_PROCESS_TIMEOUT_SECONDS = 280
_VISIBLE_DEVICES = os.environ.get("CUDA_VISIBLE_DEVICES")


def get_gpu_environment():
    """Return the environment in which a child process sees the GPUs that conftest.py hides."""
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": _VISIBLE_DEVICES}
    return {name: value for name, value in environment.items() if value is not None}


def run_command(*arguments):
    """Run a fungiclef command in this process."""
    execute(list(map(str, arguments)))


def run_process(*arguments, **kwargs):
    """Run a program in a child process and capture its output."""
    command = list(map(str, arguments))
    return subprocess.run(
        command, capture_output=True, text=True, check=False, timeout=_PROCESS_TIMEOUT_SECONDS, **kwargs
    )


def get_warnings(caplog):
    return [record.getMessage() for record in caplog.records if record.levelno == logging.WARNING]


def build_train_arguments(data_directory, output_directory, *overrides):
    paths = ["--data", str(data_directory), "--out", str(output_directory)]
    return ["train", "--config", "demo_convnext", *paths, *TINY_OVERRIDES, *overrides]


def train_run(data_directory, output_directory, *overrides):
    """Train a tiny model and return its run directory."""
    run_command(*build_train_arguments(data_directory, output_directory, *overrides))
    return output_directory


def infer_scores(checkpoint, data_directory, output_path, *options):
    """Run the infer command and return the scores that it writes beside `output_path`."""
    run_command("infer", "--ckpt", checkpoint, "--data", data_directory, "--out", output_path, *options)
    return Scores.load(output_path.with_suffix(".npz"))


def create_tiny_config(*overrides):
    return load_config(Config, find_config_file("demo_convnext"), [*TINY_OVERRIDES, *overrides])


def create_tiny_model(*overrides, num_classes=5):
    torch.manual_seed(0)
    classes = Classes(list(range(num_classes)), [""] * num_classes, [1] * num_classes)
    metadata_encoder = MetadataEncoder({"date": [], "habitat": ["bog", "lawn"]})
    return create_model(create_tiny_config(*overrides), classes, metadata_encoder)


def create_model_and_dataset(data_directory, *overrides):
    """Return an untrained tiny model and the `BatchDataset` of its training split."""
    from fungiclef.training.batches import BatchDataset
    from fungiclef.training.datasets import CheckedDataset
    from fungiclef.training.initialization import RunInputs, build_initial_model

    inputs = RunInputs.from_config(create_tiny_config(*overrides), CheckedDataset(Dataset(data_directory)))
    model = build_initial_model(inputs)
    return model, BatchDataset(inputs.splits.train, model)


def load_weights(run_directory):
    return load_file(run_directory / "model.safetensors")


def assert_same_weights(first, second, tolerance=0):
    """Assert that two runs' checkpoints hold the same tensors, within an absolute `tolerance`.

    A nonzero `tolerance` excludes the reference tensors, which hold text and principal axes of arbitrary sign.
    """
    state_dicts = [load_weights(first), load_weights(second)]
    if tolerance:
        state_dicts = [
            {name: tensor for name, tensor in state_dict.items() if not name.startswith("reference.")}
            for state_dict in state_dicts
        ]
    torch.testing.assert_close(*state_dicts, rtol=0, atol=tolerance)


def create_scores(logits, observation_ids=None, **fields):
    """Return `Scores` for `logits` of shape (num_images, num_classes), by default with one image per observation."""
    logits = np.asarray(logits, np.float32)
    num_images, num_classes = logits.shape
    if observation_ids is None:
        observation_ids = range(num_images)
    defaults = {
        "image_ids": np.array([f"{index}.jpg" for index in range(num_images)]),
        "observation_ids": np.array(list(observation_ids)).astype(str),
        "class_ids": np.arange(num_classes),
    }
    fields = {name: value if isinstance(value, dict) else np.asarray(value) for name, value in fields.items()}
    return Scores(logits, **defaults | fields)


def create_noisy_logits(labels, num_classes, signal, seed):
    """Return logits that are calibrated when multiplied by `signal`. Rows labeled -1 are pure noise."""
    noise = np.random.default_rng(seed).standard_normal((len(labels), num_classes))
    return noise + signal * (np.asarray(labels)[:, None] == np.arange(num_classes))


def save_scores(scores, path):
    scores.save(path)
    return path


def write_file(path, text):
    """Write `text` without newline translation, creating the parent directories, and return `path`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(text.encode())
    return path


def read_predictions(path):
    """Return a two-column submission as a mapping from observation id to prediction."""
    return dict(pd.read_csv(path, dtype=str).to_numpy().tolist())
