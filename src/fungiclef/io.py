"""File utilities: atomic writes, locks, digests, the cache directory, and NumPy files read without running pickles."""

import hashlib
import json
import logging
import os
import pickle
import shutil
import uuid
import zipfile
import zlib
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from typing import IO, Any

import numpy as np

from fungiclef.errors import UserError

logger = logging.getLogger(__name__)

DISK_RESERVE_BYTES = 2 << 30  # caches leave this much free space for checkpoints
MISSING_CONTENT_HASH = 0  # the content hash of an unreadable file
TEMPORARY_SUFFIX = ".draft"
_DIGEST_LENGTH = 24
_JPEG_MAGIC = b"\xff\xd8"
_JPEG_SAMPLE_BYTES = 8192
_ZIP_MAGIC = b"PK"


@contextmanager
def atomic_write(path: Path, durable: bool = True) -> Iterator[Path]:
    """Yield a temporary path, and rename it to `path` if the block succeeds.

    Args:
        path: The destination. Its directory is created.
        durable: Call fsync before the rename, so that the file also survives a power failure.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}{TEMPORARY_SUFFIX}")
    try:
        yield temporary_path
        if durable:
            with temporary_path.open("rb+") as file:
                os.fsync(file.fileno())
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    """Write UTF-8 text atomically, without newline translation."""
    with atomic_write(path) as temporary_path:
        temporary_path.write_text(text, encoding="utf-8", newline="")


def rotate_file(path: Path, sidecar_suffixes: Sequence[str] = ()) -> None:
    """Rename NAME.csv and its sidecar files to NAME.N.csv and so on, with the lowest N that is free for all."""
    suffixes = [*sidecar_suffixes, path.suffix]
    existing_suffixes = [suffix for suffix in suffixes if path.with_suffix(suffix).is_file()]
    if not existing_suffixes:
        return
    for number in count(1):
        backup_path = path.with_suffix(f".{number}{path.suffix}")
        if not any(backup_path.with_suffix(suffix).exists() for suffix in suffixes):
            break
    for suffix in existing_suffixes:
        path.with_suffix(suffix).rename(backup_path.with_suffix(suffix))
    suffix = existing_suffixes[-1]
    logger.info("Renamed the previous %s to %s.", path.with_suffix(suffix).name, backup_path.with_suffix(suffix))


def write_text_with_rotation(path: Path, text: str) -> None:
    """Write `text` atomically. An existing file with other content is rotated, not overwritten."""
    with lock_for_writing(path):
        if path.is_file() and path.read_bytes() != text.encode():
            rotate_file(path)
        write_text(path, text)


@contextmanager
def lock_for_writing(path: Path) -> Iterator[None]:
    """Block until no other process writes `path` or its sidecar files, and hold the lock."""
    from filelock import FileLock  # slow to import

    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(path.with_name(".writing.lock")):
        yield


@contextmanager
def lock_directory(directory: Path) -> Iterator[None]:
    """Lock `directory` for this process, and delete the temporary files that a killed process left in it.

    The operating system releases the lock however the process exits.

    Raises:
        UserError: If another process holds the lock.
    """
    from filelock import FileLock, Timeout  # slow to import, and only long commands lock

    directory.mkdir(parents=True, exist_ok=True)
    lock = FileLock(directory / ".lock", blocking=False)
    try:
        lock.acquire()
    except Timeout:
        raise UserError(f"{directory} is in use by another process. Wait for it, or pass another --out.") from None
    try:
        for stale_path in directory.glob(f".*{TEMPORARY_SUFFIX}"):
            stale_path.unlink()
        yield
    finally:
        lock.release()


def compute_digest(*values: object) -> str:
    """Return a short SHA-256 of the values' JSON form. Objects that JSON cannot encode are converted with `str`."""
    serialized = json.dumps(values, default=str, sort_keys=True)
    return hashlib.sha256(serialized.encode()).hexdigest()[:_DIGEST_LENGTH]


def compute_stat_digest(path: str | Path) -> str:
    """Return a digest of a file's absolute path, size and modification time, without reading the file."""
    stat = Path(path).stat()
    return compute_digest(str(Path(path).absolute()), stat.st_size, stat.st_mtime_ns)


def compute_file_digest(path: str | Path) -> str:
    """Return a short SHA-256 of a file's entire content."""
    with Path(path).open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:_DIGEST_LENGTH]


def compute_content_hash(path: str | Path) -> int:
    """Return a signed 64-bit hash that identifies an image by its bytes, or MISSING_CONTENT_HASH if it is unreadable.

    Any edit of a JPEG changes its size or its first or last bytes, so the middle of a JPEG is not read.
    """
    try:
        with open(path, "rb", buffering=0) as file:  # noqa: PTH123 - creating 400,000 Path objects is slow
            size = os.fstat(file.fileno()).st_size
            head = file.read(_JPEG_SAMPLE_BYTES)
            if head.startswith(_JPEG_MAGIC) and size > 2 * _JPEG_SAMPLE_BYTES:
                file.seek(-_JPEG_SAMPLE_BYTES, os.SEEK_END)
            sha256 = hashlib.sha256(b"%d:" % size + head + file.read())
    except OSError:
        return MISSING_CONTENT_HASH
    return int.from_bytes(sha256.digest()[:8], signed=True)


def compute_content_hashes(paths: Sequence[str]) -> np.ndarray:
    """Return `compute_content_hash` of each path, as an int64 array."""
    return np.fromiter(map(compute_content_hash, paths), np.int64, len(paths))


def get_cache_directory() -> Path:
    """Return $FUNGICLEF_CACHE, or by default `fungiclef` in the user's cache directory."""
    user_cache_directory = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return Path(os.environ.get("FUNGICLEF_CACHE") or user_cache_directory / "fungiclef")


def write_cache_file(path: Path, content: bytes) -> bool:
    """Write a cache entry, and return whether it was written. A full or read-only disk is not an error."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        if shutil.disk_usage(path.parent).free - len(content) < DISK_RESERVE_BYTES:
            return False
        with atomic_write(path, durable=False) as temporary_path:
            temporary_path.write_bytes(content)
    except OSError:
        return False
    return True


def read_npz(path: Path, skip: Collection[str] = ()) -> dict[str, np.ndarray]:
    """Return the arrays of an .npz file by name. The arrays named in `skip` are not read, and are returned empty."""
    arrays = {}
    try:
        with zipfile.ZipFile(path) as archive:
            for entry in archive.namelist():
                name = entry.removesuffix(".npy")
                with archive.open(entry) as file:
                    arrays[name] = np.empty(0) if name in skip else read_npy(file, f"{path}: {name}")
    except (zipfile.BadZipFile, zlib.error, EOFError) as error:
        with path.open("rb") as file:
            is_zip_prefix = _ZIP_MAGIC.startswith(file.read(len(_ZIP_MAGIC)))
        if is_zip_prefix:
            raise UserError(f"{path} is truncated or corrupt ({error}). Copy it again.") from None
        raise UserError(f"{path} is not an .npz file. `fungiclef import` reads .npy and CSV files.") from None
    return arrays


def read_npy(file: IO[bytes], name: str) -> np.ndarray:
    """Read one .npy array, which error messages call `name`.

    NumPy pickles object arrays, such as the text columns of pandas. They are read by an unpickler that runs no code.
    """
    try:
        major_version, _ = np.lib.format.read_magic(file)
        if major_version == 1:
            shape, _, dtype = np.lib.format.read_array_header_1_0(file)
        else:
            shape, _, dtype = np.lib.format.read_array_header_2_0(file)
        if dtype.hasobject:
            return _unpickle_object_array(file).reshape(shape)
        file.seek(0)
        return np.lib.format.read_array(file, allow_pickle=False)
    except (ValueError, TypeError, AttributeError, LookupError, pickle.UnpicklingError) as error:
        raise UserError(f"{name} is not a complete array of numbers or strings ({error}).") from None


class _PickleStub:
    """A substitute for NumPy's array and dtype classes that only stores the pickled state."""

    def __init__(self, *_: object) -> None:
        self.state: Any = None

    def __setstate__(self, state: Any) -> None:
        self.state = state


class _RestrictedUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> type:
        if module.startswith("numpy") and name in ("_reconstruct", "ndarray", "dtype"):
            return _PickleStub
        raise pickle.UnpicklingError(f"it contains a pickled {module}.{name}")


def _unpickle_object_array(file: IO[bytes]) -> np.ndarray:
    values = _RestrictedUnpickler(file).load().state[-1]
    if not all(isinstance(value, str | int | float) for value in values):
        raise ValueError("it contains other Python objects")
    return np.array(values)
