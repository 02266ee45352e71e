"""Safetensors files with a fungiclef JSON header: the container of checkpoints and of resume state."""

import hashlib
import json
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from fungiclef.errors import UserError
from fungiclef.io import atomic_write

type StateDict = dict[str, Tensor]

FORMAT_VERSION = 3
CHECKPOINT_FILENAME = "model.safetensors"
_HEADER_KEY = "fungiclef"


def save_tensor_file(path: Path, tensors: Mapping[str, Tensor], header: dict[str, Any]) -> None:
    """Write `tensors` and the JSON-serializable `header` to `path` atomically."""
    # safetensors rejects channels-last tensors.
    contiguous_tensors = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    metadata = {_HEADER_KEY: json.dumps({"format_version": FORMAT_VERSION} | header)}
    with atomic_write(path) as temporary_path:
        temporary_path.touch()
        default_mode = temporary_path.stat().st_mode  # safetensors ignores the umask and creates a private file
        try:
            save_file(contiguous_tensors, temporary_path, metadata)
        except SafetensorError as error:
            raise UserError(
                f"Failed to write {path}: {error}. The previous version is intact. Free disk space and rerun."
            ) from None
        temporary_path.chmod(default_mode)


@contextmanager
def open_tensor_file(path: Path) -> Iterator[tuple[dict[str, Any], StateDict]]:
    """Yield the header and the tensors of a file that `save_tensor_file` wrote.

    Raises:
        UserError: If the file is missing, corrupt, not a fungiclef file or of a newer format. Also if the `with`
            block fails to interpret the contents, which means that a modified version of the code wrote them.
    """
    if not path.is_file():
        raise UserError(f"The checkpoint {path} does not exist.")
    try:
        with safe_open(path, "pt") as file:
            header = _read_header(file)
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118 - not iterable
    except SafetensorError as error:
        if _has_safetensors_signature(path):
            raise UserError(f"{path} is truncated or corrupt ({error}). Copy it again.") from None
        header = {}
    if "format_version" not in header:
        raise UserError(f"{path} is not a fungiclef checkpoint. To train from it, set model.weights={path}.")
    if header["format_version"] > FORMAT_VERSION:
        raise UserError(
            f"{path} has format_version {header['format_version']}, but this version of fungiclef reads formats up "
            f"to {FORMAT_VERSION}. Upgrade fungiclef."
        )
    try:
        yield header, tensors
    except (ValueError, LookupError, TypeError, RuntimeError) as error:
        cause = " ".join(str(error).split())[:300]
        raise UserError(
            f"{path} is intact but incompatible with this code ({cause}). Load it with the code that wrote it."
        ) from None


def is_checkpoint_file(path: Path) -> bool:
    """Return True if `path` is a fungiclef checkpoint. Only the header is read."""
    try:
        with safe_open(path, "pt") as file:
            return "models" in _read_header(file)
    except (SafetensorError, OSError):
        return False


def strip_prefix(tensors: Mapping[str, Tensor], prefix: str) -> StateDict:
    """Return the tensors whose names start with `prefix`, without that prefix."""
    return {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}


def to_byte_array(tensor: Tensor) -> np.ndarray:
    """Return the raw bytes of `tensor` in row-major order, for hashing."""
    return tensor.detach().cpu().contiguous().flatten().view(torch.uint8).numpy()


def compute_weights_digest(state_dicts: Iterable[Mapping[str, Tensor]]) -> str:
    """Return the digest that identifies a model, or the folds of a cross-validated run, by its weights."""
    hasher = hashlib.sha256()
    for state_dict in state_dicts:
        for name in sorted(state_dict):
            hasher.update(to_byte_array(state_dict[name]).data)
    return hasher.hexdigest()[:24]


def _read_header(file: safe_open) -> dict[str, Any]:
    metadata = file.metadata() or {}
    return json.loads(metadata.get(_HEADER_KEY, "{}"))


def _has_safetensors_signature(path: Path) -> bool:
    """Return True if JSON follows the 8-byte header length, or if the file ends before that."""
    with path.open("rb") as file:
        return file.read(9)[8:] in (b"{", b"")
