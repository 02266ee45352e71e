"""Builders for the tests of the overlap report."""

import json
from dataclasses import replace

import numpy as np

from fungiclef.scores import Scores
from support import create_noisy_logits, create_scores, create_tiny_config, run_command, save_scores

NUM_CLASSES = 12
NUM_IMAGES = 600
NUM_OBSERVATIONS = 300
LABELS = np.arange(NUM_IMAGES) % NUM_CLASSES


def write_scores_files(directory, signals=(1, 2, 1.5, 0.5), labels=LABELS, **fields):
    """Write m0.npz, m1.npz and so on, with two images per observation. A larger signal gives a more accurate model."""
    directory.mkdir(exist_ok=True)
    observation_ids = np.arange(NUM_IMAGES) % NUM_OBSERVATIONS
    paths = []
    for model_index, signal in enumerate(signals):
        logits = 2 * create_noisy_logits(labels, NUM_CLASSES, signal, seed=model_index)
        scores = replace(create_scores(logits, observation_ids, **fields), labels=labels)
        paths.append(save_scores(scores, directory / f"m{model_index}.npz"))
    return paths


def run_report(paths, output_directory, *options):
    """Run analyze-overlap, and return the content of summary.json."""
    run_command("analyze-overlap", *paths, "--out", output_directory, *options)
    return json.loads((output_directory / "summary.json").read_text())


def write_run_directories(directory, signals):
    """Write run directories that differ in their learning rate, and whose test scores equal their validation scores."""
    run_directories = []
    for run_index, path in enumerate(write_scores_files(directory, signals)):
        config = create_tiny_config(f"train.lr={run_index + 1}e-3")
        scores = replace(Scores.load(path), origin={"config": config.model_dump()})
        run_directory = directory / f"run {run_index}"  # the space requires quoting in the printed commands
        save_scores(scores, run_directory / "val.npz")
        save_scores(replace(scores, labels=None), run_directory / "test.npz")
        run_directories.append(run_directory)
    return run_directories
