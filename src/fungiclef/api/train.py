"""`fungiclef.train` and `fungiclef.sweep`: train one run, or one per combination of settings."""

import itertools
import logging
import re
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from fungiclef.api.arguments import StrPath
from fungiclef.api.dataset_argument import DataSource, open_dataset
from fungiclef.api.runs import Run, leaderboard
from fungiclef.config.loading import (
    Overrides,
    apply_overrides,
    find_config_file,
    format_overrides,
    load_config,
    parse_overrides,
    validate_config,
)
from fungiclef.config.schema import Config
from fungiclef.data.transforms import TrainTransform
from fungiclef.errors import UserError, get_registered
from fungiclef.inference.views import TTA_LEVELS
from fungiclef.io import compute_digest
from fungiclef.log import with_console_logging
from fungiclef.models.backbones import fetch_pretrained_weights
from fungiclef.models.methods import METHODS
from fungiclef.output_paths import TRAINING_RUN, prepare_output_path
from fungiclef.runtime import Runtime, malloc_trim_disabled
from fungiclef.training.datasets import CheckedDataset
from fungiclef.training.losses import LOSSES
from fungiclef.training.metrics_log import Callback
from fungiclef.training.run import run_training

logger = logging.getLogger(__name__)

MIN_TIME_LIMIT_MINUTES = 1e-6
"""The `runtime.max_minutes` that stands for an expired time limit, because 0 would disable it."""
_MAX_RUN_NAME_LENGTH = 100


@with_console_logging
@malloc_trim_disabled()
def train(
    config: StrPath | Config,
    *,
    data: DataSource | CheckedDataset,
    out: StrPath,
    overrides: Overrides = (),
    cv: bool = False,
    callbacks: Sequence[Callback] = (),
) -> Run:
    """Fine-tune a model or fit a probe. See docs/training.md.

    Repeating the call resumes an interrupted run, and does nothing for a finished one.

    Args:
        config: A YAML file, or the name of a built-in config.
        data: A data directory, a CSV file, or a DataFrame of image paths and labels.
        out: The run directory.
        overrides: Settings that replace the config's, as {"train.epochs": 8} or ["train.epochs=8"].
        cv: Train one model for each of `data.folds` folds.
        callbacks: Functions that receive a dict with the metrics of each step and each epoch. See docs/plugins.md.

    Raises:
        UserError: If a setting or the data is invalid, or if `out` contains a different run.
        Paused: On SIGINT or SIGTERM, or after `runtime.max_minutes`. The training state is saved first.

    Example:
        >>> run = fungiclef.train("finetune", data="DATA", out="runs/a", overrides={"train.epochs": 8})
        >>> run.metrics
    """
    start_time = time.monotonic()
    if not isinstance(callbacks, Sequence) or not all(map(callable, callbacks)):
        raise UserError(f"callbacks must be a list of functions, but is {callbacks!r}.")
    overrides = parse_overrides(overrides)
    if cv:
        overrides["data.cv"] = True
    config = resolve_config(config, overrides)
    dataset = open_dataset(data.dataset if isinstance(data, CheckedDataset) else data, config.data.overrides)
    output_directory = prepare_output_path(out, TRAINING_RUN, dataset=dataset)
    runtime = Runtime.initialize(config.train.precision)
    if not isinstance(data, CheckedDataset) or data.dataset is not dataset:
        data = CheckedDataset(dataset)
    run_training(config, data, output_directory, runtime, start_time, callbacks=callbacks)
    return Run(out)


@with_console_logging
def sweep(
    config: StrPath | Config,
    values: Mapping[str, Sequence[Any]],
    *,
    data: DataSource,
    out: StrPath,
    overrides: Overrides = (),
    cv: bool = False,
    callbacks: Sequence[Callback] = (),
) -> pd.DataFrame:
    """Train one run for each combination of `values` (a grid search), and return their leaderboard.

    A run that fails is logged and skipped. `runtime.max_minutes` limits the whole sweep.

    Args:
        config: A YAML file, or the name of a built-in config.
        values: The candidate values of each setting.
        data: A data directory, a CSV file, or a DataFrame of image paths and labels.
        out: The parent directory of the runs.
        overrides: Settings for all runs.
        cv: Cross-validate each run.
        callbacks: See `train`.

    Example:
        >>> fungiclef.sweep("finetune", {"train.lr": [1e-4, 3e-4]}, data="DATA", out="runs/sweep")
    """
    common_overrides = parse_overrides(overrides)
    combinations = _list_combinations(values)
    configs = [resolve_config(config, common_overrides | combination) for combination in combinations]
    runs = [Run(Path(out, _format_run_name(combination))) for combination in combinations]
    datasets = _prepare_sweep(configs, runs, data)

    start_time = time.monotonic()
    finished_runs = []
    for combination, run_config, run, dataset in zip(combinations, configs, runs, datasets, strict=True):
        logger.info("[sweep] %s", " ".join(format_overrides(combination)))
        if run_config.runtime.max_minutes:
            remaining_minutes = run_config.runtime.max_minutes - (time.monotonic() - start_time) / 60
            run_config.runtime.max_minutes = max(remaining_minutes, MIN_TIME_LIMIT_MINUTES)
        try:
            finished_runs.append(train(run_config, data=dataset, out=run.path, cv=cv, callbacks=callbacks))
        except UserError as error:  # one diverging learning rate must not abort the other runs
            if not finished_runs and run is runs[-1]:
                raise
            logger.warning("%s failed, and the sweep continues: %s", run, error)
    return leaderboard(finished_runs)


def resolve_config(config: StrPath | Config, overrides: Overrides = ()) -> Config:
    """Load `config`, apply `overrides`, and validate the registry names and augmentations before any work starts."""
    if isinstance(config, Config):
        config = validate_config(Config, apply_overrides(config.model_dump(), overrides), "Invalid settings")
    else:
        config = load_config(Config, find_config_file(Path(config)), overrides)
    try:
        get_registered(config.model.method, METHODS, "model.method")
        get_registered(config.train.loss, LOSSES, "train.loss")
    except UserError as error:
        raise UserError(f"{error} For a name that your own file registers, pass --plugin FILE.py.") from None
    get_registered(config.infer.tta, TTA_LEVELS, "infer.tta")
    TrainTransform(config.augment, config.data.image_size)
    return config


def _list_combinations(values: Mapping[str, Sequence[Any]]) -> list[dict[str, Any]]:
    for key, candidates in values.items():
        if isinstance(candidates, str):
            raise UserError(f"The values of {key} must be a list, not the string '{candidates}'.")
    combinations = [dict(zip(values, selection, strict=True)) for selection in itertools.product(*values.values())]
    if not values or not combinations:
        raise UserError("A sweep requires at least one value for each setting, as in train.lr=1e-4,3e-4.")
    return combinations


def _prepare_sweep(configs: list[Config], runs: list[Run], data: DataSource) -> list[CheckedDataset]:
    """Validate the data, weights and output path of every run before the first starts, and return their datasets."""
    keys = [compute_digest(config.data.overrides) for config in configs]  # equal overrides need only one dataset
    overrides_by_key = {key: config.data.overrides for key, config in zip(keys, configs, strict=True)}
    datasets = {key: open_dataset(data, overrides) for key, overrides in overrides_by_key.items()}
    for key, run in zip(keys, runs, strict=True):
        prepare_output_path(run.path, TRAINING_RUN, dataset=datasets[key])
    Runtime.initialize()
    checked_datasets = {key: CheckedDataset(dataset) for key, dataset in datasets.items()}
    for config, run in zip(configs, runs, strict=True):
        if not run.checkpoint_path.exists():  # a finished run does not need its pretrained weights
            fetch_pretrained_weights(config.model)
    return [checked_datasets[key] for key in keys]


def _format_run_name(combination: dict[str, Any]) -> str:
    """Return a directory name such as "lr=0.001,epochs=8". A sanitized name gets a digest, which keeps it unique."""
    name = ",".join(f"{key.partition('.')[2]}={value}" for key, value in combination.items())
    sanitized_name = re.sub(r"[^\w.,=+-]+", "_", name)[:_MAX_RUN_NAME_LENGTH]
    return name if sanitized_name == name else f"{sanitized_name}-{compute_digest(combination)[:4]}"
