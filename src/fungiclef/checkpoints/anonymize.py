"""Removal of local file system paths from a checkpoint, without changing its predictions or its model ids."""

import hashlib
import json
import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path, PureWindowsPath
from typing import Any

import torch
from torch import Tensor

from fungiclef.checkpoints.checkpoint import Checkpoint
from fungiclef.competition.editions import SPLITS
from fungiclef.config.schema import Config
from fungiclef.models.hub import LOCAL_PREFIX
from fungiclef.models.model import Model
from fungiclef.provenance import ModelIdentity, Provenance
from fungiclef.scores import TEST_SCORES_FILE, VALIDATION_SCORES_FILE, Scores

logger = logging.getLogger(__name__)

_PATH_OVERRIDE_KEYS = {f"{split}_{kind}" for split in SPLITS for kind in ("table", "photos")}
_HASH_PREFIX = "sha256:"


def anonymize_checkpoint(checkpoint: Checkpoint, source_paths: Sequence[Path]) -> Checkpoint:
    """Return a copy of `checkpoint` without paths. The networks are not copied.

    Args:
        checkpoint: The checkpoint to export.
        source_paths: The files that it was loaded from. Their runs' data directories are used to relativize paths.
    """
    members = [
        replace(
            member,
            models=[_anonymize_model(model, source_paths) for model in member.models],
            identity=_anonymize_identity(member.identity),
        )
        for member in checkpoint.members
    ]
    decision = checkpoint.decision
    if decision:
        # Notes are informational. A path with spaces has no recognizable end, so the entire note is dropped.
        notes = [note for note in decision.notes if not _has_separator(note)]
        identities = [_anonymize_identity(identity) for identity in decision.models]
        decision = decision.model_copy(update={"notes": notes, "models": identities})
    return replace(checkpoint, members=members, decision=decision)


def anonymize_backbone(backbone: str) -> str:
    """Reduce the path in a `local-dir:` backbone name to its basename."""
    if backbone.startswith(LOCAL_PREFIX):
        return LOCAL_PREFIX + _get_basename(backbone.removeprefix(LOCAL_PREFIX))
    return backbone


def hash_image_id(image_id: str) -> str:
    """Return the hash that an export stores for `image_id`, since an id can be a path. Idempotent."""
    if image_id.startswith(_HASH_PREFIX):
        return image_id
    return _HASH_PREFIX + hashlib.sha256(image_id.encode(errors="replace")).hexdigest()[:16]


def find_external_overrides(overrides: Mapping[str, str]) -> dict[str, str]:
    """Return the table and image paths among `overrides` that can point outside the data directory."""
    return {key: value for key, value in overrides.items() if key in _PATH_OVERRIDE_KEYS and _is_external_path(value)}


def _is_external_path(value: str) -> bool:
    """Return True if `value`, joined to a directory on any operating system, can point outside that directory."""
    path = PureWindowsPath(value)  # accepts both separators
    return bool(path.anchor) or value.startswith("~") or ".." in path.parts


def get_trusted_overrides(overrides: dict[str, str], checkpoint_path: Path) -> dict[str, str]:
    """Return a checkpoint's `data.overrides`, without external paths unless the file is in a run directory.

    A standalone checkpoint may be untrusted, and must not select arbitrary files as the tables or the images.
    """
    if any(checkpoint_path.with_name(filename).exists() for filename in ("run.json", "stages.json")):
        return overrides
    external_overrides = find_external_overrides(overrides)
    for key, value in external_overrides.items():
        logger.warning(
            "Ignoring data.overrides.%s of %s. To use it, pass --set %s=%s.", key, checkpoint_path, key, value
        )
    return {key: value for key, value in overrides.items() if key not in external_overrides}


def read_run_provenance(run_directory: Path) -> Provenance:
    """Return the provenance of a run's scores, which names its dataset. It is empty if the run has no scores."""
    for path in (run_directory / VALIDATION_SCORES_FILE, run_directory / TEST_SCORES_FILE):
        if path.is_file():
            return Scores.load(path, logits=False).origin
    return {}


def _anonymize_model(model: Model, source_paths: Sequence[Path]) -> Model:
    settings = _strip_directories(model.config.model_dump())
    settings["model"]["backbone"] = anonymize_backbone(model.config.model.backbone)
    # A plugin's option may contain a slash without being a path, and its network may depend on the exact value.
    settings["model"]["method_options"] = _strip_directories(model.config.model.method_options, _is_external_path)
    settings["data"]["overrides"] = _relativize_overrides(model.config.data.overrides, source_paths)
    return replace(model, config=Config.model_validate(settings), reference=_anonymize_reference(model.reference))


def _strip_directories(value: Any, is_path: Callable[[str], bool] = bool) -> Any:
    """Reduce the paths in nested settings to their basenames. By default every string counts, so none is overlooked."""
    if isinstance(value, dict):
        return {key: _strip_directories(item, is_path) for key, item in value.items()}
    if isinstance(value, list):
        return [_strip_directories(item, is_path) for item in value]
    return _get_basename(value) if isinstance(value, str) and is_path(value) else value


def _relativize_overrides(overrides: dict[str, str], source_paths: Sequence[Path]) -> dict[str, str]:
    """Make table and image paths relative to the data directory, where inference resolves them. Drop other paths."""
    external_overrides = find_external_overrides(overrides)
    if not external_overrides:
        return overrides
    provenances = [read_run_provenance(path.parent) for path in source_paths]
    data_locations = [Path(provenance["data"]) for provenance in provenances if "data" in provenance]
    data_directories = [location.parent if location.is_file() else location for location in data_locations]

    relative_overrides = {key: value for key, value in overrides.items() if key not in external_overrides}
    for key, value in external_overrides.items():
        path = Path(value)
        candidates = [path.relative_to(directory) for directory in data_directories if path.is_relative_to(directory)]
        if candidates and not _is_external_path(str(candidates[0])):
            relative_overrides[key] = candidates[0].as_posix()
        else:
            logger.warning("The export omits data.overrides.%s. Where it is needed, pass --set %s=%s.", key, key, value)
    return relative_overrides


def _anonymize_reference(reference: dict[str, Tensor]) -> dict[str, Tensor]:
    """Hash the image ids in the JSON header of the kNN reference bank."""
    if "header" not in reference:
        return reference
    header = json.loads(reference["header"].numpy().tobytes())
    header.pop("paths", None)  # stored by format 2
    header["photos"] = [hash_image_id(image_id) for image_id in header["photos"]]
    return reference | {"header": torch.frombuffer(bytearray(json.dumps(header), "ascii"), dtype=torch.uint8)}


def _anonymize_identity(identity: ModelIdentity) -> ModelIdentity:
    members = tuple(map(_anonymize_identity, identity.members))
    name = _get_basename(identity.name)
    if members and name != identity.name:  # an ensemble's name lists those of its members
        name = ModelIdentity.from_members(members, identity.weights, identity.averaging).name
    return replace(identity, name=name, members=members)


def _has_separator(text: str) -> bool:
    return "/" in text or "\\" in text


def _get_basename(text: str) -> str:
    return PureWindowsPath(text).name if _has_separator(text) else text
