"""Reconstruction of what run directories and parent checkpoints of formats 1 and 2 do not store."""

import json
from typing import Any

import numpy as np

from fungiclef.checkpoints.checkpoint import Checkpoint, EnsembleMember
from fungiclef.checkpoints.migrations import resolve_format_2_model_args
from fungiclef.class_index import Classes
from fungiclef.config.schema import ModelConfig
from fungiclef.errors import UserError
from fungiclef.training.datasets import CheckedDataset, TrainingSplits, get_trained_hashes
from fungiclef.training.run_directory import RunDirectory


def check_format_1_run(run_directory: RunDirectory, classes: Classes) -> None:
    """Raise a UserError if `run_directory` contains a format 1 run that was trained on different data.

    Format 1 records no input digests, so the per-class image counts in its checkpoint are compared instead.
    `RunDirectory.claim` then adds the digests to its record.
    """
    is_format_1 = run_directory.record_path.exists() and "inputs" not in run_directory.read_record()
    if not is_format_1 or not run_directory.checkpoint_path.exists():
        return
    stored_classes = Checkpoint.load(run_directory.checkpoint_path, allow_unfinished=True).models[0].classes
    if stored_classes.names != classes.names or stored_classes.counts != classes.counts:
        raise UserError(f"{run_directory} contains a run with different inputs (data). Use a different --out.")


def load_training_hashes(parent: EnsembleMember, data: CheckedDataset) -> np.ndarray | None:
    """Return the content hashes of the images that `parent` was trained on, or None if they are unknown.

    Format 1 does not store them. If the parent has classes in common with `data`, its split is recomputed.
    """
    if parent.training_hashes is not None:
        return parent.training_hashes
    if (data.dataset.classes.index.find_indices(parent.classes.index) < 0).all():
        return None
    config = parent.config.model_copy(deep=True)
    # Paths that are stored in a checkpoint are never read.
    config.data.pseudo_labels = None
    config.data.extra = None
    config.data.corrected = None
    return get_trained_hashes(TrainingSplits.from_config(config, data).train)


def load_model_args(run_directory: RunDirectory, config: ModelConfig) -> dict[str, Any]:
    """Return the backbone arguments that a paused run started with. Formats 1 and 2 do not store them."""
    if run_directory.model_args_path.exists():
        return json.loads(run_directory.model_args_path.read_bytes())
    return resolve_format_2_model_args(config)
