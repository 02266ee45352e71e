"""Extracts embeddings from any model. Those of a frozen backbone are read from and added to the embedding cache."""

from collections.abc import Callable, Sequence

import numpy as np
import pandas as pd
from torch import Tensor

from fungiclef.data.image_io import decode_image, needs_color_conversion
from fungiclef.errors import UserError
from fungiclef.inference import engine
from fungiclef.inference.cache import Arrays, EmbeddingCache, merge_blocks
from fungiclef.inference.dataloader import Chunk, ChunkSpec, ImageReader
from fungiclef.inference.engine import BatchRunner, MapBatches
from fungiclef.inference.views import ResizeSpec, View, create_views
from fungiclef.io import compute_content_hashes, compute_digest
from fungiclef.models.backbones import OUTPUT_FEATURE
from fungiclef.models.classifier import Classifier
from fungiclef.models.model import Model
from fungiclef.models.probe import Probe
from fungiclef.runtime import Runtime


def extract_embeddings(
    model: Model,
    table: pd.DataFrame,
    runtime: Runtime,
    *,
    should_stop: Callable[[], bool] | None = None,
    batch_size: int | None = None,
    read_image: ImageReader = decode_image,
    progress: bool = True,
) -> tuple[pd.DataFrame, np.ndarray]:
    """Extract the model's embedding of each image's first view. See `extract_features` for the arguments.

    Returns:
        The readable rows of `table` with a new index, and their float16 embeddings, `(num_images, num_features)`.
    """
    config = model.config
    views = create_views(config.infer.tta, config.data.image_size, config.infer.scale)
    readable_table, features = extract_features(
        model,
        table,
        runtime,
        views[:1],
        get_embedding_feature_names(model),
        should_stop=should_stop,
        batch_size=batch_size,
        read_image=read_image,
        progress=progress,
    )
    if not features:
        return readable_table, np.empty((0, 0), np.float16)
    return readable_table, np.hstack([values[:, 0] for values in features.values()])


def extract_features(
    model: Model,
    table: pd.DataFrame,
    runtime: Runtime,
    views: Sequence[View],
    feature_names: Sequence[str],
    *,
    should_stop: Callable[[], bool] | None = None,
    batch_size: int | None = None,
    read_image: ImageReader = decode_image,
    progress: bool = True,
) -> tuple[pd.DataFrame, Arrays]:
    """Extract features for several views of each image. Under torchrun the work is split, and every rank gets all rows.

    Args:
        model: The model to run.
        table: The annotation table.
        runtime: The device and the process group.
        views: The views of each image.
        feature_names: Any features of a probe's backbone. Other models have only `OUTPUT_FEATURE`.
        should_stop: Polled after each chunk. If given, the features are cached even for a trainable backbone.
        batch_size: By default, it depends on the device.
        read_image: Decodes one image.
        progress: Show a progress bar.

    Returns:
        The readable rows of `table` with a new index, and each feature as float16,
        `(num_images, num_views, num_features)`.

    Raises:
        Paused: If `should_stop` returned True. The finished features are in the cache, so the next call resumes.
    """
    runner = BatchRunner(model, table, runtime, batch_size)
    cache_name = model.embedding_key or (model.compute_embedding_key() if should_stop else None)
    extractor = FeatureExtractor(runner, table, feature_names, cache_name)

    chunk_size = engine.get_chunk_size(runner.batch_size, runtime)
    rank_rows = np.array_split(np.arange(len(table)), runtime.world_size)[runtime.rank]
    chunk_rows = [rank_rows[start : start + chunk_size] for start in range(0, len(rank_rows), chunk_size)]
    chunk_specs = [ChunkSpec(rows, extractor.get_resize_specs(rows, views)) for rows in chunk_rows]

    def process_chunk(chunk: Chunk, map_batches: MapBatches) -> Arrays:
        indices = np.arange(len(chunk.rows))
        view_features = [extractor.extract(chunk, indices, view, map_batches) for view in views]
        return {name: np.stack([features[name] for features in view_features], axis=1) for name in feature_names}

    rows, features = engine.run_inference(
        process_chunk,
        chunk_specs,
        table,
        runtime,
        stores=[extractor.cache],
        read_image=read_image,
        should_stop=should_stop,
        progress=progress,
    )
    return table.iloc[rows].reset_index(drop=True), features


def get_embedding_feature_names(model: Model) -> list[str]:
    """Return the features whose concatenation is the model's embedding."""
    return model.network.head.feature_names if isinstance(model.network, Probe) else [OUTPUT_FEATURE]


class FeatureExtractor:
    """Computes one model's features for chunks of a table. With a `cache_name`, it computes only the cache misses."""

    def __init__(
        self, runner: BatchRunner, table: pd.DataFrame, feature_names: Sequence[str], cache_name: str | None
    ) -> None:
        self._runner = runner
        self._feature_names = feature_names
        self.cache = None
        if cache_name:
            self.cache = EmbeddingCache(f"{cache_name}-{runner.runtime.dtype}", feature_names)
            self._image_keys = compute_image_keys(table, runner)

    def get_resize_specs(self, rows: np.ndarray, views: Sequence[View]) -> set[ResizeSpec]:
        """Return the resized images that `rows` need for those `views` that are not fully cached."""
        return {view.resize for view in views if not self._is_cached(rows, view).all()}

    def extract(self, chunk: Chunk, indices: np.ndarray, view: View, map_batches: MapBatches) -> Arrays:
        """Return each feature of the images at `indices` as float16, `(len(indices), num_features)`."""
        rows = chunk.rows[indices]
        is_cached = self._is_cached(rows, view)
        blocks = []
        if not is_cached.all():
            blocks.append(self._compute_features(chunk, indices[~is_cached], view, map_batches))
        if self.cache and is_cached.any():
            blocks.append(self.cache.get(self._get_cache_keys(rows[is_cached], view)))
        return merge_blocks(blocks, is_cached)

    def _compute_features(self, chunk: Chunk, indices: np.ndarray, view: View, map_batches: MapBatches) -> Arrays:
        outputs = self._runner.run(self._read_out_features, chunk, indices, [view], map_batches)
        if not all(np.isfinite(output).all() for output in outputs):
            raise UserError("The model's embeddings contain NaN or infinity. If it overflows fp16, use precision fp32.")
        features = {name: output[0] for name, output in zip(self._feature_names, outputs, strict=True)}
        if self.cache and view.is_cacheable:
            self.cache.add(self._get_cache_keys(chunk.rows[indices], view), features)
        return features

    def _read_out_features(self, network: Classifier, images: Tensor, metadata: Tensor) -> list[Tensor]:
        if isinstance(network, Probe):
            features = network.backbone.extract_features(images, metadata, self._feature_names)
            return [values.half() for values in features]
        _, embeddings = network.predict(images, metadata)
        return [embeddings.half()]

    def _is_cached(self, rows: np.ndarray, view: View) -> np.ndarray:
        if self.cache and view.is_cacheable:
            return self.cache.contains(self._get_cache_keys(rows, view))
        return np.zeros(len(rows), bool)

    def _get_cache_keys(self, rows: np.ndarray, view: View) -> np.ndarray:
        return self._image_keys[rows] ^ _hash_to_int(view.cache_key)


def compute_image_keys(table: pd.DataFrame, runner: BatchRunner) -> np.ndarray:
    """Return each image's content hash, combined with its metadata if the backbone accepts metadata."""
    paths = table["path"].tolist()
    has_content_hashes = "content_hash" in table and table["content_hash"].dtype == np.int64
    keys = table["content_hash"].to_numpy() if has_content_hashes else compute_content_hashes(paths)
    # An entry under the plain content hash may hold the embedding of pixels that were not converted to sRGB.
    is_converted = np.fromiter(map(needs_color_conversion, paths), bool, len(paths))
    keys = np.where(is_converted, keys ^ _hash_to_int("srgb"), keys)
    if runner.model.network.backbone.accepts_metadata:
        keys = keys ^ np.array([_hash_to_int(row.tolist()) for row in runner.metadata], np.int64)
    return keys


def _hash_to_int(value: object) -> int:
    """Return a 60-bit hash, which can be XORed with an int64 content hash."""
    return int(compute_digest(value)[:15], 16)
