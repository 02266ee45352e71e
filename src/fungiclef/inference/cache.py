"""Inference results in the cache directory: the embedding cache, and the checkpoint of an interrupted inference."""

import io
import shutil
import time
import uuid
import zipfile
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO, ClassVar

import numpy as np

from fungiclef.io import get_cache_directory, write_cache_file

type Arrays = dict[str, np.ndarray]
"""Named arrays whose first axis has one entry per image."""

_FLUSH_INTERVAL_SECONDS = 15
_MAX_BUFFER_BYTES = 32 << 20


class ShardStore(ABC):
    """An append-only store of per-image arrays under integer keys, in a directory of shard files.

    Each process writes new shards and modifies none, so neither concurrent ranks nor a kill can corrupt the store.
    A subclass defines the file format.
    """

    suffix: ClassVar[str]
    key_field: ClassVar[str]
    """The name of the keys in a shard."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._buffer: list[Arrays] = []
        self._buffer_bytes = 0
        self._last_flush_time = time.monotonic()

    def add(self, keys: np.ndarray, arrays: Arrays) -> None:
        """Buffer one entry per key, and flush the buffer if it has reached its size or time limit."""
        entries = {self.key_field: keys, **arrays}
        self._buffer.append(entries)
        self._buffer_bytes += sum(array.nbytes for array in entries.values())
        elapsed_seconds = time.monotonic() - self._last_flush_time
        if self._buffer_bytes > _MAX_BUFFER_BYTES or elapsed_seconds > _FLUSH_INTERVAL_SECONDS:
            self.flush()

    def flush(self) -> None:
        """Write the buffered entries as a new shard, unless the disk is nearly full."""
        if self._buffer:
            arrays = {name: np.concatenate([entries[name] for entries in self._buffer]) for name in self._buffer[0]}
            file = io.BytesIO()
            self._write_shard(file, arrays)
            write_cache_file(self._directory / f"{uuid.uuid4().hex}{self.suffix}", file.getvalue())
        self._buffer = []
        self._buffer_bytes = 0
        self._last_flush_time = time.monotonic()

    def iter_shards(self) -> Iterator[tuple[Path, np.ndarray, Arrays]]:
        """Yield the path, the keys and the arrays of each intact shard."""
        for path in sorted(self._directory.glob(f"*{self.suffix}")):
            try:
                arrays = self._read_shard(path)
            except (OSError, ValueError, EOFError, zipfile.BadZipFile):
                continue  # A power failure truncated the shard, so its entries are computed again.
            keys = arrays.pop(self.key_field)
            yield path, keys, arrays

    def delete(self) -> None:
        shutil.rmtree(self._directory, ignore_errors=True)

    @abstractmethod
    def _write_shard(self, file: BinaryIO, arrays: Arrays) -> None: ...

    @abstractmethod
    def _read_shard(self, path: Path) -> Arrays: ...


class InferenceCheckpoint(ShardStore):
    """The outputs of an inference in progress, keyed by table row, from which it resumes after an interruption."""

    suffix = ".npz"
    key_field = "rows"

    def __init__(self, key: str) -> None:
        """Open the checkpoint of `key`, a digest of everything that determines the outputs."""
        super().__init__(get_cache_directory() / "unfinished" / key)

    def _write_shard(self, file: BinaryIO, arrays: dict[str, Any]) -> None:
        np.savez(file, **arrays)

    def _read_shard(self, path: Path) -> Arrays:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file) as archive:
            return dict(archive)


class EmbeddingCache(ShardStore):
    """A frozen backbone's features under 64-bit keys. Shards are memory-mapped, so only the keys stay in memory."""

    suffix = ".npy"
    key_field = "key"

    def __init__(self, name: str, feature_names: Sequence[str]) -> None:
        """Index the existing shards that hold all of `feature_names`. Entries added later are not indexed."""
        super().__init__(get_cache_directory() / "embeddings" / name)
        self._feature_names = feature_names
        self._shard_paths: list[Path] = []
        shard_keys = [np.empty(0, np.int64)]
        for path, keys, features in self.iter_shards():
            if features.keys() >= set(feature_names):
                self._shard_paths.append(path)
                shard_keys.append(keys.copy())
        self._shard_offsets = np.cumsum([len(keys) for keys in shard_keys])
        self._sorted_keys, self._entry_indices = np.unique(np.concatenate(shard_keys), return_index=True)

    def contains(self, keys: np.ndarray) -> np.ndarray:
        """Return whether each of `keys` is cached."""
        return np.searchsorted(self._sorted_keys, keys, "right") > np.searchsorted(self._sorted_keys, keys, "left")

    def get(self, keys: np.ndarray) -> Arrays:
        """Return the features of one or more cached keys, each of shape `(len(keys), num_features)`."""
        entry_indices = self._entry_indices[np.searchsorted(self._sorted_keys, keys)]
        shard_indices = np.searchsorted(self._shard_offsets, entry_indices, "right") - 1
        blocks = []
        for shard_index in np.unique(shard_indices):
            shard = self._read_shard(self._shard_paths[shard_index])
            rows = entry_indices[shard_indices == shard_index] - self._shard_offsets[shard_index]
            blocks.append({name: shard[name][rows] for name in self._feature_names})
        return merge_blocks(blocks, shard_indices)

    def _write_shard(self, file: BinaryIO, arrays: Arrays) -> None:
        fields = [(name, array.dtype, array.shape[1:]) for name, array in arrays.items()]
        np.save(file, np.rec.fromarrays(list(arrays.values()), dtype=fields))

    def _read_shard(self, path: Path) -> Arrays:
        records = np.load(path, mmap_mode="r")
        return {name: records[name] for name in records.dtype.names}


def merge_blocks(blocks: Sequence[Arrays], block_ids: np.ndarray) -> Arrays:
    """Restore the original order of entries that were grouped into `blocks` by ascending `block_ids`."""
    inverse_order = np.argsort(np.argsort(block_ids, kind="stable"))
    return {name: np.concatenate([block[name] for block in blocks])[inverse_order] for name in blocks[0]}
