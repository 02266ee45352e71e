"""Exports an ensemble and its decision as one checkpoint file."""

import logging
import shutil
from collections.abc import Sequence
from itertools import count
from pathlib import Path

from fungiclef.checkpoints.anonymize import anonymize_checkpoint
from fungiclef.checkpoints.checkpoint import Checkpoint
from fungiclef.errors import UserError
from fungiclef.inference.submission_2024 import write_2024_submission
from fungiclef.io import rotate_file
from fungiclef.models.serialization import is_checkpoint_file
from fungiclef.output_paths import SUBMISSION_2024, FileKind, prepare_checkpoint_path, prepare_output_path

logger = logging.getLogger(__name__)

EXPORT = FileKind("export", (".safetensors",), is_checkpoint_file)


def export_checkpoint(
    checkpoint: Checkpoint, output_path: Path, sources: Sequence[Path], edition: str | None = None
) -> Path:
    """Write `checkpoint` without any local path, and return the file's path. A different previous export is kept.

    Args:
        checkpoint: The models and their decision.
        output_path: A directory or a .safetensors file.
        sources: The files that `checkpoint` was read from.
        edition: "2024" also writes that edition's script and packages to the directory `output_path`.
    """
    if edition not in (None, "2024"):
        raise UserError(f"--edition must be 2024, the only edition whose submission is a model, got {edition}.")
    if edition:
        prepare_output_path(output_path, SUBMISSION_2024)
    path = prepare_checkpoint_path(output_path, EXPORT, inputs=sources)
    checkpoint = anonymize_checkpoint(checkpoint, sources)
    if path.exists() and not _has_same_content(path, checkpoint):
        if edition:  # The entire directory is uploaded, so the previous export must leave it.
            _move_out_of_directory(path)
        else:
            rotate_file(path)
    checkpoint.save(path)
    member_count = len(checkpoint.members)
    size_mb = path.stat().st_size / 1e6
    logger.info("Wrote %s: %d model%s, %s MB.", path, member_count, "s" * (member_count > 1), f"{size_mb:,.0f}")
    if edition:
        write_2024_submission(output_path)
    return path


def _has_same_content(path: Path, checkpoint: Checkpoint) -> bool:
    """Return True if the export at `path` holds the models and the decision of the anonymized `checkpoint`."""
    previous = anonymize_checkpoint(Checkpoint.load(path, allow_unfinished=True), [])
    return _serialize_content(previous) == _serialize_content(checkpoint)


def _serialize_content(checkpoint: Checkpoint) -> tuple[list[str | None], str | None]:
    decision_json = checkpoint.decision.model_dump_json() if checkpoint.decision else None
    return [member.identity.id for member in checkpoint.members], decision_json


def _move_out_of_directory(path: Path) -> None:
    """Move DIRECTORY/model.safetensors to the first unused name of the form DIRECTORY.N.safetensors."""
    directory = path.resolve().parent
    candidates = (directory.with_name(f"{directory.name}.{number}{path.suffix}") for number in count(1))
    destination = next(candidate for candidate in candidates if not candidate.exists())
    shutil.move(path, destination)
    logger.info("Moved the previous %s to %s.", path.name, destination)
