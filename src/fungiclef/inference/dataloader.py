"""Loads a table's images in chunks. Each image is decoded once for all views and models."""

from collections import deque
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import NamedTuple

import cv2
import numpy as np
import torch
from torch import Tensor

from fungiclef.data.image_io import ImageDecodeError, resize_center_crop
from fungiclef.inference.views import ResizeSpec
from fungiclef.runtime import Runtime
from fungiclef.scores import ObservationGroups

type ImageReader = Callable[[str, int], np.ndarray]
"""Maps a path and a minimum size to RGB pixels, or raises `ImageDecodeError`."""

_GPU_PREFETCH_CHUNKS = 2


class ChunkSpec(NamedTuple):
    """The rows of one chunk, and the resized images that they need. Without `resize_specs`, nothing is decoded."""

    rows: np.ndarray
    resize_specs: Collection[ResizeSpec]


@dataclass(frozen=True)
class Chunk:
    rows: np.ndarray
    """The table rows of the readable images, `(num_images,)`. An index into the chunk is an index into this array."""
    images: dict[ResizeSpec, Tensor]
    """uint8 tensors on the device, `(num_images, 3, size, size)`."""
    unreadable: dict[str, str]
    """The decoding error of each other image, by path."""


def split_by_observation(observations: ObservationGroups, chunk_size: int) -> list[np.ndarray]:
    """Split the rows into chunks of about `chunk_size` images, keeping each observation in one chunk."""
    observation_offsets = np.cumsum(observations.sizes) - observations.sizes
    rows = np.argsort(observations.observation_indices, kind="stable")
    chunk_indices = observation_offsets[observations.observation_indices[rows]] // chunk_size
    return np.split(rows, np.flatnonzero(np.diff(chunk_indices)) + 1)


def load_chunks(
    chunk_specs: Sequence[ChunkSpec], paths: Sequence[str], read_image: ImageReader, runtime: Runtime
) -> Iterator[Chunk]:
    """Decode and resize the images of each chunk in a thread pool.

    On a GPU, the next chunks are decoded during the forward passes. On a CPU, decoding and forward passes alternate,
    and each uses all cores.
    """

    def load_image(path: str, resize_specs: Collection[ResizeSpec]) -> dict[ResizeSpec, np.ndarray]:
        image = read_image(path, max(spec.size for spec in resize_specs))
        return {spec: _resize_image(image, spec) for spec in resize_specs}

    def collate(chunk_spec: ChunkSpec, futures: list[Future]) -> Chunk:
        if not chunk_spec.resize_specs:
            return Chunk(chunk_spec.rows, images={}, unreadable={})
        resized_by_row = {}
        unreadable = {}
        for row, future in zip(chunk_spec.rows.tolist(), futures, strict=True):
            try:
                resized_by_row[row] = future.result()
            except ImageDecodeError as error:
                unreadable[paths[row]] = str(error)
        images = {}
        if resized_by_row:
            for spec in chunk_spec.resize_specs:
                images[spec] = _stack_on_device([resized[spec] for resized in resized_by_row.values()], runtime)
        return Chunk(np.array(list(resized_by_row), int), images, unreadable)

    prefetch_count = _GPU_PREFETCH_CHUNKS if runtime.is_cuda else 0
    pending: deque[tuple[ChunkSpec, list[Future]]] = deque()
    with ThreadPoolExecutor(runtime.num_cpu_cores) as executor:
        for chunk_spec in chunk_specs:
            rows, resize_specs = chunk_spec
            futures = [executor.submit(load_image, paths[row], resize_specs) for row in rows] if resize_specs else []
            pending.append((chunk_spec, futures))
            if len(pending) > prefetch_count:
                yield collate(*pending.popleft())
        while pending:
            yield collate(*pending.popleft())


def _resize_image(image: np.ndarray, spec: ResizeSpec) -> np.ndarray:
    size = spec.size
    if spec.stretch:
        interpolation = cv2.INTER_AREA if size <= min(image.shape[:2]) else cv2.INTER_CUBIC
        image = cv2.resize(image, (size, size), interpolation=interpolation)
    else:
        image = resize_center_crop(image, size)
    if spec.rotation:
        center = (size - 1) / 2
        rotation_matrix = cv2.getRotationMatrix2D((center, center), spec.rotation, 1)
        image = cv2.warpAffine(image, rotation_matrix, (size, size))
    return image


def _stack_on_device(images: list[np.ndarray], runtime: Runtime) -> Tensor:
    batch = torch.empty(len(images), *images[0].shape, dtype=torch.uint8, pin_memory=runtime.is_cuda)
    np.stack(images, out=batch.numpy())
    return batch.to(runtime.device, non_blocking=True).permute(0, 3, 1, 2)
