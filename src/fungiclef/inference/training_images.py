"""Locates the training images that names.html shows. A checkpoint is untrusted, so it never supplies a path."""

import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
import pandas as pd

from fungiclef.checkpoints.anonymize import find_external_overrides, hash_image_id, read_run_provenance
from fungiclef.checkpoints.checkpoint import EnsembleMember, resolve_checkpoint_path
from fungiclef.data.dataset import Dataset
from fungiclef.errors import UserError
from fungiclef.inference.reference import load_outlier_detector
from fungiclef.io import compute_content_hashes, write_text
from fungiclef.models.serialization import open_tensor_file, strip_prefix

REFERENCE_PATHS_FILE = "exemplars.json"


def save_reference_paths(member: EnsembleMember, table: pd.DataFrame, run_directory: Path) -> None:
    """Write the paths of the images in the member's reference bank, which are rows of `table`, to `run_directory`."""
    detector = load_outlier_detector(member.models[0])
    assert detector
    bank_table = table[table["image_id"].isin(detector.bank.image_ids)]
    paths = {image_id: str(Path(path).absolute()) for image_id, path in _get_paths_by_id(bank_table).items()}
    write_text(run_directory / REFERENCE_PATHS_FILE, json.dumps(paths, indent=0))


def find_training_images(
    image_ids: Sequence[str], dataset: Dataset | None, checkpoints: Sequence[Path]
) -> list[str | None]:
    """Return the path of each training image, or None if it is not found.

    A run directory can be untrusted too, so a file that it lists is accepted only if the model was trained on that
    content hash. An attacker cannot know the hash of a file that they do not have.

    Args:
        image_ids: The ids in the reference bank, plain or hashed.
        dataset: The data that the user passed, which is searched first.
        checkpoints: The run directories or checkpoint files that the user passed.
    """
    checkpoint_paths = [resolve_checkpoint_path(location) for location in checkpoints]
    training_hashes = _read_training_hashes(checkpoint_paths)
    hashed_ids = [hash_image_id(image_id) for image_id in image_ids]
    found_paths: dict[str, str] = {}
    for paths, is_trusted in _iter_path_sources(dataset, checkpoint_paths):
        missing_ids = set(hashed_ids) - found_paths.keys()
        for image_id, path in paths.items():
            hashed_id = hash_image_id(image_id)
            is_candidate = hashed_id in missing_ids and Path(path).is_file()
            if is_candidate and (is_trusted or compute_content_hashes([path])[0] in training_hashes):
                found_paths[hashed_id] = path
        if found_paths.keys() == set(hashed_ids):
            break
    return [found_paths.get(hashed_id) for hashed_id in hashed_ids]


def _iter_path_sources(dataset: Dataset | None, checkpoint_paths: list[Path]) -> Iterator[tuple[dict[str, str], bool]]:
    """Yield paths by image id, and whether they depend only on the user's input."""
    if dataset:
        # The inherited overrides come from the checkpoint, and can redirect a table or an image directory.
        is_trusted = not find_external_overrides(dataset.inherited_overrides)
        yield _get_paths_by_id(dataset.train_val_table), is_trusted
    for checkpoint_path in checkpoint_paths:
        directory = checkpoint_path.parent
        recipe_runs = sorted(directory.glob("runs/*/")) if (directory / "stages.json").exists() else []
        for run_directory in (directory, *recipe_runs):
            yield _read_run_paths(run_directory), False


def _read_run_paths(run_directory: Path) -> dict[str, str]:
    """Return the paths in the run's `REFERENCE_PATHS_FILE`, or else those of the data set that its scores name."""
    paths_file = run_directory / REFERENCE_PATHS_FILE
    with suppress(UserError, OSError, ValueError):  # The page reports how many images were not found.
        if paths_file.exists():
            return dict(json.loads(paths_file.read_bytes()))
        if dataset := Dataset.from_provenance(read_run_provenance(run_directory)):
            return _get_paths_by_id(dataset.train_val_table)
    return {}


def _get_paths_by_id(table: pd.DataFrame) -> dict[str, str]:
    return dict(zip(table["image_id"].tolist(), table["path"].tolist(), strict=True))


def _read_training_hashes(checkpoint_paths: list[Path]) -> np.ndarray:
    hashes = [np.empty(0, np.int64)]
    for path in checkpoint_paths:
        with open_tensor_file(path) as (_, tensors):
            hashes += [tensor.numpy() for tensor in strip_prefix(tensors, "trained_on.").values()]
    return np.concatenate(hashes)
