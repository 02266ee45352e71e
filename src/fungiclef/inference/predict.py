"""Computes the scores of a table with one model or an ensemble, decoding each image once.

`predict_scores` runs `engine.run_inference`. For each chunk, `EnsemblePredictor` averages over members and folds,
`TTAPredictor` averages over views, and `engine.BatchRunner` runs the forward passes.
"""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch
from scipy.special import softmax
from torch import Tensor

from fungiclef.checkpoints.checkpoint import Checkpoint, EnsembleMember
from fungiclef.data.annotations import to_string_array
from fungiclef.data.image_io import decode_image
from fungiclef.data.metadata import get_row_arrays
from fungiclef.errors import UserError
from fungiclef.inference import engine
from fungiclef.inference.cache import Arrays, InferenceCheckpoint
from fungiclef.inference.dataloader import Chunk, ChunkSpec, ImageReader, split_by_observation
from fungiclef.inference.embed import FeatureExtractor, get_embedding_feature_names
from fungiclef.inference.engine import BatchRunner, InferenceOutputs, MapBatches
from fungiclef.inference.views import TTA, ResizeSpec, View, create_views, describe_tta
from fungiclef.models.classifier import Classifier
from fungiclef.models.model import Model
from fungiclef.models.probe import Probe
from fungiclef.provenance import ModelIdentity, Provenance
from fungiclef.runtime import Runtime
from fungiclef.scores import ObservationGroups, Scores

# The "auto" level evaluates more views where the top-1 and top-2 probabilities differ by less than this. That includes
# the observations near the unknown threshold, whose top-1 probability is itself below this value.
LOW_MARGIN_THRESHOLD = 0.3
_TIME_RESERVE_FRACTION = 0.1  # for slow chunks, and for writing the submission


@dataclass(frozen=True)
class PredictOptions:
    tta: TTA | None = None
    """A key of `TTA_LEVELS`, or a `ttach.Compose`. By default, each model's `infer.tta`."""
    batch_size: int | None = None
    """By default, it depends on the device."""
    embeddings: bool = False
    """Include each image's embedding in the scores."""
    deadline: float | None = None
    """A value of `time.monotonic()`. The number of views is reduced to meet it."""
    read_image: ImageReader = decode_image
    inference_checkpoint: InferenceCheckpoint | None = None
    """Stores finished chunks, so that an interrupted call can resume."""
    progress: bool = True
    should_stop: Callable[[], bool] | None = None
    """Polled after each chunk. If it returns True, `Paused` is raised."""


def predict_scores(
    ensemble: Sequence[EnsembleMember | Model],
    table: pd.DataFrame,
    runtime: Runtime,
    options: PredictOptions = PredictOptions(),
    weights: Sequence[float] | None = None,
) -> Scores:
    """Return the weighted mean of the members' logits for each readable image.

    Under torchrun the work is split, and every rank gets all rows.

    Args:
        ensemble: The members. They are aligned to one class order.
        table: The annotation table.
        runtime: The device and the process group.
        options: The TTA, the batch size and the time limit.
        weights: One per member, with a sum of 1. By default they are uniform.

    Raises:
        UserError: If too many images are unreadable, or if a logit is not finite.
    """
    members = [member if isinstance(member, EnsembleMember) else EnsembleMember([member]) for member in ensemble]
    members = Checkpoint(members).members
    weights = weights or [1 / len(members)] * len(members)
    predictor = EnsemblePredictor(members, weights, table, runtime, options)

    checkpoint = options.inference_checkpoint
    outputs = InferenceOutputs(len(table))
    if checkpoint:
        for _, rows, arrays in checkpoint.iter_shards():
            outputs.add(rows, arrays)

    chunk_size = engine.get_chunk_size(predictor.min_batch_size, runtime)
    chunk_rows = split_by_observation(ObservationGroups(table["observation"].to_numpy()), chunk_size)
    chunk_specs = [
        ChunkSpec(rows, predictor.get_resize_specs(rows))
        for rows in chunk_rows[runtime.rank :: runtime.world_size]
        if not outputs.is_done[rows].all()
    ]
    budget = TimeBudget(options.deadline, image_count=sum(len(spec.rows) for spec in chunk_specs))

    def process_chunk(chunk: Chunk, map_batches: MapBatches) -> Arrays:
        arrays, view_count = predictor.predict(chunk, map_batches, budget.limit_views(predictor.max_views))
        budget.record_chunk(len(chunk.rows), view_count)
        if checkpoint:
            checkpoint.add(chunk.rows, arrays)
        return arrays

    rows, arrays = engine.run_inference(
        process_chunk,
        chunk_specs,
        table,
        runtime,
        outputs=outputs,
        stores=[checkpoint, *(model_predictor.extractor.cache for model_predictor in predictor.model_predictors)],
        read_image=options.read_image,
        should_stop=options.should_stop,
        progress=options.progress,
    )
    return _build_scores(table, rows, arrays, members, _create_provenance(members, weights, options.tta))


@dataclass(frozen=True)
class ModelOutputs:
    logits: np.ndarray
    """`(num_images, num_classes)`"""
    embeddings: np.ndarray
    """`(num_images, num_features)`, of the first view."""
    max_similarity: np.ndarray | None
    """A probe's max prototype similarity, `(num_images,)`, of the first view."""
    view_count: int
    """The number of views that were evaluated, summed over the images."""


class TTAPredictor:
    """Averages one model's logits over the views of each image."""

    def __init__(
        self, model: Model, table: pd.DataFrame, runtime: Runtime, tta: TTA | None, batch_size: int | None
    ) -> None:
        config = model.config
        if tta is None or tta == "":
            tta = config.infer.tta
        self.model = model
        self.views = create_views(tta, config.data.image_size, config.infer.scale)
        self.runner = BatchRunner(model, table, runtime, batch_size)
        self.extractor = FeatureExtractor(self.runner, table, get_embedding_feature_names(model), model.embedding_key)
        self._is_adaptive = tta == "auto"
        self._observation_indices = pd.factorize(table["observation"])[0]
        self._is_untrained_class = np.array(model.classes.counts) == 0

    def predict(self, chunk: Chunk, map_batches: MapBatches, max_views: int) -> ModelOutputs:
        """Return the outputs for all images of `chunk`, from at most `max_views` views each."""
        sum_views = self._sum_probe_views if isinstance(self.model.network, Probe) else self._sum_network_views
        indices = np.arange(len(chunk.rows))
        first_outputs = sum_views(chunk, indices, self.views[:1], map_batches)
        logits = first_outputs.logits

        extra_views = self.views[1:max_views]
        if extra_views and self._is_adaptive:
            indices = self._find_low_margin_images(chunk.rows, logits)
        if extra_views and len(indices):
            logit_sum = logits[indices] + sum_views(chunk, indices, extra_views, map_batches).logits
            mean_logits = logit_sum / np.float32(1 + len(extra_views))
            logits[indices] = _match_std(mean_logits, logits[indices]) if self._is_adaptive else mean_logits

        if self.model.output_indices is not None:
            logits = logits.take(self.model.output_indices, axis=1)
        if self._is_untrained_class.any():
            logits[:, self._is_untrained_class] = logits.min(1, keepdims=True)
        view_count = len(logits) + len(extra_views) * len(indices)
        return ModelOutputs(logits, first_outputs.embeddings, first_outputs.max_similarity, view_count)

    def _sum_network_views(
        self, chunk: Chunk, indices: np.ndarray, views: Sequence[View], map_batches: MapBatches
    ) -> ModelOutputs:
        logits, embeddings = self.runner.run(_read_out_logits, chunk, indices, views, map_batches)
        return ModelOutputs(logits.sum(0), embeddings[0], None, len(views) * len(indices))

    def _sum_probe_views(
        self, chunk: Chunk, indices: np.ndarray, views: Sequence[View], map_batches: MapBatches
    ) -> ModelOutputs:
        """Apply the probe's head to the backbone's features, which may come from the embedding cache."""
        device = self.runner.runtime.device
        head = self.model.network.head.to(device)
        view_features = [self.extractor.extract(chunk, indices, view, map_batches) for view in views]
        head_outputs = [
            head({name: torch.from_numpy(values).to(device) for name, values in features.items()})
            for features in view_features
        ]
        view_logits, view_similarities = zip(*head_outputs, strict=True)
        return ModelOutputs(
            logits=torch.stack(view_logits).sum(0).cpu().numpy(),
            embeddings=np.hstack(list(view_features[0].values())),
            max_similarity=view_similarities[0].cpu().numpy(),
            view_count=len(views) * len(indices),
        )

    def _find_low_margin_images(self, rows: np.ndarray, logits: np.ndarray) -> np.ndarray:
        """Return the indices of the images whose observation has a margin below `LOW_MARGIN_THRESHOLD`."""
        observations = ObservationGroups(self._observation_indices[rows])
        probabilities = softmax(observations.mean_pool(logits), 1)
        top2, top1 = np.partition(probabilities, -2)[:, -2:].T
        is_low_margin = top1 - top2 < LOW_MARGIN_THRESHOLD
        return np.flatnonzero(is_low_margin[observations.observation_indices])


class EnsemblePredictor:
    """Averages logits over the folds of each member, and then over the members, which must have one class order."""

    def __init__(
        self,
        members: Sequence[EnsembleMember],
        weights: Sequence[float],
        table: pd.DataFrame,
        runtime: Runtime,
        options: PredictOptions,
    ) -> None:
        self._members = members
        self._weights = np.array(weights, np.float32)
        self._with_embeddings = options.embeddings
        self._with_similarity = any(member.config.probe.heads for member in members)
        self._fold_predictors = [
            [TTAPredictor(model, table, runtime, options.tta, options.batch_size) for model in member.models]
            for member in members
        ]
        self.model_predictors = [predictor for folds in self._fold_predictors for predictor in folds]
        self.max_views = max(len(predictor.views) for predictor in self.model_predictors)
        self.min_batch_size = min(predictor.runner.batch_size for predictor in self.model_predictors)

    def get_resize_specs(self, rows: np.ndarray) -> set[ResizeSpec]:
        """Return the resized images that any model needs for `rows`."""
        resize_specs = set()
        for predictor in self.model_predictors:
            resize_specs |= predictor.extractor.get_resize_specs(rows, predictor.views)
        return resize_specs

    def predict(self, chunk: Chunk, map_batches: MapBatches, max_views: int) -> tuple[Arrays, int]:
        """Return the chunk's arrays under their names in `Scores`, and the largest `view_count` of any member."""
        logits = np.zeros((len(chunk.rows), len(self._members[0].classes)), np.float32)
        max_similarity = np.zeros(len(chunk.rows), np.float32)
        embeddings = []
        view_count = 0
        for member, weight, predictors in zip(self._members, self._weights, self._fold_predictors, strict=True):
            fold_outputs = [predictor.predict(chunk, map_batches, max_views) for predictor in predictors]
            outputs = _average_folds(fold_outputs, member)
            logits += weight * outputs.logits
            if outputs.max_similarity is not None:
                max_similarity += weight * outputs.max_similarity
            embeddings.append(outputs.embeddings)
            view_count = max(view_count, outputs.view_count)
        if not np.isfinite(logits).all():
            raise UserError("The model's logits contain NaN or infinity. If it overflows fp16, use --precision fp32.")

        arrays: dict[str, np.ndarray] = {"logits": logits}
        if self._with_similarity:
            arrays["closeness"] = max_similarity
        if self._with_embeddings:
            arrays["embeddings"] = np.hstack(embeddings)
        return arrays, view_count


class TimeBudget:
    """Limits the number of views per image, so that `image_count` images finish before `deadline`."""

    def __init__(self, deadline: float | None, image_count: int) -> None:
        self._deadline = deadline
        self._remaining_images = image_count
        self._chunk_start_time = time.monotonic()
        self._decayed_seconds = 0.0
        self._decayed_view_count = 0.0

    def limit_views(self, max_views: int) -> int:
        """Return the number of views per image for the next chunk. The first chunk gets one, to measure the speed."""
        if self._deadline is None:
            return max_views
        if not self._decayed_view_count:
            return 1
        remaining_seconds = (1 - _TIME_RESERVE_FRACTION) * (self._deadline - time.monotonic())
        seconds_per_view = self._decayed_seconds / self._decayed_view_count
        views_per_image = math.floor(remaining_seconds / seconds_per_view / max(1, self._remaining_images))
        return max(1, min(max_views, views_per_image))

    def record_chunk(self, image_count: int, view_count: int) -> None:
        """Update the speed estimate with the chunk that just finished.

        Earlier chunks decay, because the first includes the warm-up and amortizes its decoding over a single view.
        """
        now = time.monotonic()
        self._remaining_images -= image_count
        self._decayed_seconds = self._decayed_seconds / 2 + now - self._chunk_start_time
        self._decayed_view_count = self._decayed_view_count / 2 + view_count
        self._chunk_start_time = now


def create_model_provenance(model: Model) -> Provenance:
    """Return the provenance that describes `model` in a scores file."""
    return {"config": model.config.model_dump(exclude={"runtime"})}


def _read_out_logits(network: Classifier, images: Tensor, metadata: Tensor) -> tuple[Tensor, Tensor]:
    logits, embeddings = network.infer(images, metadata)
    return logits.float(), embeddings.half()


def _match_std(averaged_logits: np.ndarray, single_view_logits: np.ndarray) -> np.ndarray:
    """Restore each row's std, which averaging reduces, so that one threshold suits any number of views."""
    mean = averaged_logits.mean(1, keepdims=True)
    target_std = single_view_logits.std(1, keepdims=True)
    return mean + (averaged_logits - mean) * target_std / (averaged_logits.std(1, keepdims=True) + 1e-12)


def _average_folds(fold_outputs: list[ModelOutputs], member: EnsembleMember) -> ModelOutputs:
    """Average each class's logit over the folds that were trained on that class. Keep the first fold's embeddings."""
    first_outputs = fold_outputs[0]
    if len(fold_outputs) == 1:
        return first_outputs
    logits = np.stack([outputs.logits for outputs in fold_outputs])  # (num_folds, num_images, num_classes)
    is_trained = np.array([model.classes.counts for model in member.models])[:, None] > 0  # (num_folds, 1, num_classes)
    is_trained_by_any = is_trained.any(0)
    fold_counts = np.maximum(is_trained.sum(0), 1).astype(np.float32)

    fold_means = logits.mean(2, where=is_trained, keepdims=True)
    target_std = logits.std(2, where=is_trained, keepdims=True).mean(0)
    averaged = (logits - fold_means).sum(0, where=is_trained) / fold_counts
    # Averaging reduces the std. Restoring it keeps the logits on the scale of the out-of-fold scores.
    averaged *= target_std / (averaged.std(1, where=is_trained_by_any, keepdims=True) + 1e-12)
    averaged = np.where(is_trained_by_any, averaged, averaged.min(1, keepdims=True)) + fold_means.mean(0)

    similarities = [outputs.max_similarity for outputs in fold_outputs if outputs.max_similarity is not None]
    max_similarity = np.mean(similarities, 0) if similarities else None
    return ModelOutputs(averaged, first_outputs.embeddings, max_similarity, first_outputs.view_count)


def _create_provenance(members: Sequence[EnsembleMember], weights: Sequence[float], tta: TTA | None) -> Provenance:
    identity = ModelIdentity.from_members([member.identity for member in members], weights)
    provenance: Provenance = {"model": identity.to_dict()}
    if len(members) == 1:
        provenance |= create_model_provenance(members[0].models[0])
        provenance["tta"] = describe_tta(tta) or members[0].config.infer.tta
    return provenance


def _build_scores(
    table: pd.DataFrame, rows: np.ndarray, arrays: Arrays, members: Sequence[EnsembleMember], provenance: Provenance
) -> Scores:
    scored_table = table.iloc[rows]
    observation_ids = table["observation"].drop_duplicates()
    is_scored = observation_ids.isin(scored_table["observation"]).to_numpy()
    if not is_scored.all():
        provenance["unanswered_before"] = np.cumsum(is_scored)[~is_scored].tolist()

    training_hashes = [member.training_hashes for member in members if member.training_hashes is not None]
    is_training_image = None
    if training_hashes and "content_hash" in scored_table:
        is_training_image = np.isin(scored_table["content_hash"], np.concatenate(training_hashes))

    return Scores(
        logits=arrays["logits"],
        closeness=arrays.get("closeness"),
        embeddings=arrays.get("embeddings"),
        trained_on=is_training_image,
        unanswered=to_string_array(observation_ids[~is_scored]),
        origin=provenance,
        **get_row_arrays(scored_table),
        **members[0].classes.to_arrays(),
    )
