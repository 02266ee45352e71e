"""The inference loop, and the forward passes inside it.

`run_inference` iterates over chunks of images, and serves scoring, embedding and classification alike. Within a chunk,
`BatchRunner` runs one model on batches whose size and parallelism suit the device.
"""

import logging
import math
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cached_property, partial
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor
from tqdm import tqdm

from fungiclef.data.image_io import check_unreadable_limit, decode_image
from fungiclef.errors import Paused
from fungiclef.inference.cache import Arrays, ShardStore
from fungiclef.inference.dataloader import Chunk, ChunkSpec, ImageReader, load_chunks
from fungiclef.inference.optimize import optimize_for_inference, should_compile
from fungiclef.inference.views import View
from fungiclef.log import is_progress_enabled
from fungiclef.models.classifier import Classifier
from fungiclef.models.model import Model
from fungiclef.runtime import Runtime
from fungiclef.scores import iter_row_blocks

logger = logging.getLogger(__name__)

type MapBatches = Callable[[Callable[[Any], Any], Sequence[Any]], list[Any]]
"""Applies a forward pass to each batch, without gradients and under autocast, and returns the outputs in order."""

type Readout = Callable[[Classifier, Tensor, Tensor], Sequence[Tensor]]
"""Computes outputs from a network, a batch of normalized images and their metadata."""

# Pixels per batch on one CPU core. Half precision is memory-bound, so its batch must fit in the CPU cache.
# fp32 is bound by its matrix products.
_CPU_BATCH_PIXELS_HALF = 4 * 224**2
_CPU_BATCH_PIXELS_FP32 = 4 * 384**2
_MAX_CPU_PIXELS_IN_FLIGHT = 16 * 384**2  # over all cores, to bound the memory
_CPU_BATCHES_PER_CORE = 8  # in one chunk
_GPU_BATCH_PIXELS_PER_GB = 4 * 384**2
_MAX_GPU_BATCH_SIZE = 256
_MAX_GPU_BATCH_SHAPES = 8


class InferenceOutputs:
    """Accumulates the output arrays of a table, chunk by chunk and in any order."""

    def __init__(self, row_count: int) -> None:
        self.is_done = np.zeros(row_count, bool)
        self.unreadable: dict[str, str] = {}
        self._arrays: Arrays = {}

    def add(self, rows: np.ndarray, arrays: Arrays) -> None:
        self.is_done[rows] = True
        for name, values in arrays.items():
            if name not in self._arrays:
                self._arrays[name] = np.empty((len(self.is_done), *values.shape[1:]), values.dtype)
            self._arrays[name][rows] = values

    def finalize(self) -> tuple[np.ndarray, Arrays]:
        """Return the finished rows in ascending order and their arrays, and reset this object's arrays."""
        rows = np.flatnonzero(self.is_done)
        arrays = self._arrays
        self._arrays = {}
        if len(rows) < len(self.is_done):
            # Compact in place, because a copy would double the memory of a large table's features.
            for values in arrays.values():
                compacted = values[: len(rows)]
                for block in iter_row_blocks(len(rows), values[0].size):
                    compacted[block] = values[rows[block]]
        return rows, {name: values[: len(rows)] for name, values in arrays.items()}


def run_inference(
    process_chunk: Callable[[Chunk, MapBatches], Arrays],
    chunk_specs: Sequence[ChunkSpec],
    table: pd.DataFrame,
    runtime: Runtime,
    *,
    outputs: InferenceOutputs | None = None,
    stores: Sequence[ShardStore | None] = (),
    read_image: ImageReader = decode_image,
    should_stop: Callable[[], bool] | None = None,
    progress: bool = True,
) -> tuple[np.ndarray, Arrays]:
    """Apply `process_chunk` to this rank's chunks, and gather the outputs of all ranks. Every rank must call it.

    Args:
        process_chunk: Returns named arrays with one entry per image of a non-empty chunk.
        chunk_specs: This rank's chunks.
        table: The annotation table. Only its `path` column is read.
        runtime: The device and the process group.
        outputs: The outputs that were restored from an interrupted call, if any.
        stores: The stores that `process_chunk` adds to. They are flushed even if an exception is raised.
        read_image: Decodes one image.
        should_stop: Polled after each chunk.
        progress: Show a progress bar.

    Returns:
        The rows of the readable images in ascending order, and the arrays, with one entry for each of those rows.

    Raises:
        Paused: If `should_stop` returned True on any rank before all images were processed.
        UserError: If too many images are unreadable.
    """
    outputs = outputs or InferenceOutputs(len(table))
    progress_bar = tqdm(
        total=sum(len(spec.rows) for spec in chunk_specs),
        unit=" images",
        disable=None if progress and is_progress_enabled() else True,
        leave=False,
    )
    try:
        with open_batch_executor(runtime) as map_batches, progress_bar:
            for chunk in load_chunks(chunk_specs, table["path"].tolist(), read_image, runtime):
                outputs.unreadable |= chunk.unreadable
                check_unreadable_limit(outputs.unreadable, len(table))
                if len(chunk.rows):
                    outputs.add(chunk.rows, process_chunk(chunk, map_batches))
                progress_bar.update(len(chunk.rows) + len(chunk.unreadable))
                # Never stop after a fully cached chunk, so that each resumed call makes progress.
                if chunk.images and should_stop and should_stop():
                    break
    finally:
        for store in filter(None, stores):
            store.flush()
    _check_completion(outputs, table, runtime)
    return _gather_outputs(outputs, runtime)


def _check_completion(outputs: InferenceOutputs, table: pd.DataFrame, runtime: Runtime) -> None:
    """Log the unreadable images of all ranks, or raise on every rank if any rank stopped early."""
    is_done = np.zeros(len(table), bool)
    unreadable: dict[str, str] = {}
    for rank_is_done, rank_unreadable in runtime.all_gather_object((outputs.is_done, outputs.unreadable)):
        is_done |= rank_is_done
        unreadable |= rank_unreadable
    check_unreadable_limit(unreadable, len(table))
    if not table["path"][~is_done].isin(list(unreadable)).all():
        raise Paused(f"Processed {is_done.sum():,} of {len(table):,} images. Run the same command to resume.")
    for path, reason in unreadable.items():
        logger.warning("Skipped the unreadable image %s: %s.", path, reason)


def _gather_outputs(outputs: InferenceOutputs, runtime: Runtime) -> tuple[np.ndarray, Arrays]:
    if runtime.world_size == 1:
        return outputs.finalize()
    gathered = InferenceOutputs(len(outputs.is_done))
    for rows, arrays in runtime.all_gather_object(outputs.finalize()):
        gathered.add(rows, arrays)
    return gathered.finalize()


class BatchRunner:
    """Runs one model's forward passes over views of a chunk's images."""

    def __init__(self, model: Model, table: pd.DataFrame, runtime: Runtime, batch_size: int | None = None) -> None:
        self.model = model
        self.runtime = runtime
        self.batch_size = batch_size or get_default_batch_size(model.config.data.image_size, runtime)
        self.metadata = model.metadata_encoder.encode(table)
        self._compiled_batch_size = self.batch_size if should_compile(len(table), runtime) else None

    @cached_property
    def _network(self) -> Classifier:
        """The optimized network. It is created lazily, because a probe with cached embeddings never needs it."""
        networks = {} if self.model.optimized_networks is None else self.model.optimized_networks
        key = (self.runtime, self._compiled_batch_size)
        if key not in networks:
            networks[key] = optimize_for_inference(self.model.network, self.runtime, self._compiled_batch_size)
        return networks[key]

    def run(
        self, readout: Readout, chunk: Chunk, indices: np.ndarray, views: Sequence[View], map_batches: MapBatches
    ) -> list[np.ndarray]:
        """Return each output of `readout` for the images at `indices`, as `(len(views), len(indices), size)`."""
        network = self._network
        device = self.runtime.device
        metadata = torch.from_numpy(self.metadata[chunk.rows]).to(device, non_blocking=True)

        def forward(task: tuple[View, Tensor]) -> list[Tensor]:
            view, batch_indices = task
            padded_indices = pad_batch(batch_indices, self.batch_size, self.runtime)
            images = view.apply(chunk.images[view.resize][padded_indices], network.normalize)
            outputs = readout(network, images, metadata[padded_indices])
            return [output[: len(batch_indices)] for output in outputs]

        device_indices = torch.from_numpy(indices).to(device, non_blocking=True)
        batches = split_batches(device_indices, self.batch_size, self.runtime)
        batch_outputs = map_batches(forward, [(view, batch) for view in views for batch in batches])
        outputs = [torch.cat(tensors) for tensors in zip(*batch_outputs, strict=True)]
        return [output.unflatten(0, (len(views), len(indices))).cpu().numpy() for output in outputs]


@contextmanager
def open_batch_executor(runtime: Runtime) -> Iterator[MapBatches]:
    """Yield a function that maps a forward pass over batches.

    On a CPU, each core runs entire batches in one thread, which is faster than intra-op parallelism.
    """

    def run_batch(forward: Callable[[Any], Any], batch: Any) -> Any:
        with torch.no_grad(), runtime.autocast():  # Both are thread-local.
            return forward(batch)

    if runtime.is_cuda:
        yield lambda forward, batches: [run_batch(forward, batch) for batch in batches]
        return
    num_threads = torch.get_num_threads()
    num_workers = min(num_threads, runtime.num_cpu_cores)
    try:
        with ThreadPoolExecutor(num_workers, initializer=torch.set_num_threads, initargs=(1,)) as executor:
            yield lambda forward, batches: list(executor.map(partial(run_batch, forward), batches))
    finally:
        torch.set_num_threads(num_threads)


def get_default_batch_size(image_size: int, runtime: Runtime) -> int:
    """Return the number of images per forward pass: per core on a CPU, and by its memory on a GPU."""
    if runtime.is_cuda:
        memory_gb = torch.cuda.get_device_properties(runtime.device).total_memory / 2**30
        batch_pixels = int(memory_gb * _GPU_BATCH_PIXELS_PER_GB)
        return min(_MAX_GPU_BATCH_SIZE, max(1, batch_pixels // image_size**2))
    optimal_pixels = _CPU_BATCH_PIXELS_FP32 if runtime.dtype == torch.float32 else _CPU_BATCH_PIXELS_HALF
    max_pixels = max(_CPU_BATCH_PIXELS_HALF, _MAX_CPU_PIXELS_IN_FLIGHT // runtime.num_cpu_cores)
    return max(1, min(optimal_pixels, max_pixels) // image_size**2)


def get_chunk_size(batch_size: int, runtime: Runtime) -> int:
    """Return the number of images that are decoded and held together."""
    return 2 * batch_size if runtime.is_cuda else _CPU_BATCHES_PER_CORE * batch_size * runtime.num_cpu_cores


def split_batches(indices: Tensor, batch_size: int, runtime: Runtime) -> Sequence[Tensor]:
    """Split `indices` into batches. On a CPU the load is balanced, so that no core idles during the last batch."""
    if runtime.is_cuda:
        return indices.split(batch_size)
    batches_per_core = math.ceil(len(indices) / (batch_size * runtime.num_cpu_cores))
    return indices.tensor_split(min(len(indices), batches_per_core * runtime.num_cpu_cores))


def pad_batch(indices: Tensor, batch_size: int, runtime: Runtime) -> Tensor:
    """On a GPU, repeat the last index up to one of a few lengths, because cuDNN autotunes for each shape."""
    step = math.ceil(batch_size / _MAX_GPU_BATCH_SHAPES) if runtime.is_cuda else 1
    padded_length = min(batch_size, math.ceil(len(indices) / step) * step)
    return torch.cat([indices, indices[-1:].expand(padded_length - len(indices))])
