"""Fits the entries of `Model.reference`, as the last stage of training."""

import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image
from scipy.special import betaincinv, logit, stdtrit
from torch import Tensor

from fungiclef.checkpoints.checkpoint import EnsembleMember
from fungiclef.class_index import UNKNOWN
from fungiclef.data.annotations import create_annotation_table
from fungiclef.data.image_io import decode_image
from fungiclef.decision.fitting import fit_calibration
from fungiclef.decision.functional import softmax
from fungiclef.decision.open_set.calibrator import OpenSetCalibrator
from fungiclef.decision.parts.unknown import UnknownDetection
from fungiclef.inference.dataloader import ImageReader
from fungiclef.inference.embed import extract_embeddings
from fungiclef.inference.reference import (
    Calibration,
    OutlierDetector,
    ReferenceBank,
    create_outlier_calibrator,
    encode_validation_sample,
    l2_normalize,
)
from fungiclef.models.model import Model
from fungiclef.runtime import Runtime
from fungiclef.scores import Scores

UNKNOWN_PRIOR = 0.2  # Fixed, because an estimate would make the predictions of one call depend on each other.
_MAX_PROBABILITY_RANGE = (0.5, 0.99)
_MAX_DISTANCE_SAMPLES = 300

_TARGET_BANK_SIZE = 1000
_MIN_BANK_IMAGES_PER_CLASS = 4
_MAX_BANK_IMAGES_PER_CLASS = 24

_SOLID_COLORS = (
    (255, 255, 255),
    (127, 127, 127),
    (0, 0, 0),
    (200, 40, 40),
    (70, 140, 60),
    (110, 160, 230),
    (150, 110, 70),
)
_NOISE_CONTRASTS = (1, 1 / 2, 1 / 4, 1 / 8, 1 / 16, 1 / 32)  # Downscaling lowers the contrast of a large noise image.
_COARSE_NOISE_SIZES = (2, 6, 20, 64)  # Upscaling turns these into gradients and low-frequency patterns.


def fit_reference(
    member: EnsembleMember,
    train_table: pd.DataFrame,
    validation_scores: Scores | None,
    runtime: Runtime,
    read_image: ImageReader = decode_image,
) -> None:
    """Set `reference` on the member's first model. Under torchrun, every rank must call it.

    Args:
        member: One model, or the folds of a cross-validation.
        train_table: The images that the member was trained on.
        validation_scores: Its validation or out-of-fold scores. Without them, the temperature is not fitted.
        runtime: The device and the process group.
        read_image: Decodes one image.
    """
    model = member.models[0]
    detector = _fit_outlier_detector(member, train_table, validation_scores, runtime, read_image)
    calibration = Calibration.from_parameters(model.classes, _create_prior_calibrator())
    model.reference = detector.to_tensors() | calibration.to_tensors()
    if validation_scores:
        model.reference |= fit_validation_tensors(validation_scores)


def fit_validation_tensors(validation: Scores) -> dict[str, Tensor]:
    """Return the entries of `Model.reference` that depend only on the validation scores."""
    tensors = encode_validation_sample(validation)
    fitted = fit_calibration(validation, UNKNOWN_PRIOR)
    if fitted is None:
        return tensors
    policy, sample = fitted
    if not policy.get_part(UnknownDetection):
        policy.parts.append(UnknownDetection(calibrator=_create_prior_calibrator()))

    assert sample.labels is not None
    known_scores = sample.take(np.flatnonzero(sample.labels != UNKNOWN))
    logits = policy.compute_logits(known_scores).logits
    confidence = softmax(logits).max(1)
    is_correct = known_scores.class_ids[logits.argmax(1)] == known_scores.labels
    max_probability = fit_max_probability(confidence, is_correct)
    calibration = Calibration(classes=sample.classes, policy=policy, max_probability=max_probability, is_validated=True)
    return tensors | calibration.to_tensors()


def fit_max_probability(confidence: np.ndarray, is_correct: np.ndarray) -> float:
    """Return the best one-sided 90% lower bound on the accuracy of the top k predictions by confidence, over all k."""
    is_correct = is_correct[np.argsort(-confidence)]
    lower_bounds = betaincinv(1 + np.cumsum(is_correct), 1 + np.cumsum(~is_correct), 0.1)
    return float(np.clip(lower_bounds.max(), *_MAX_PROBABILITY_RANGE))


def select_reference_images(train_table: pd.DataFrame) -> pd.DataFrame:
    """Sample a bounded number of rows per class. Prefer distinct groups, because a group's images are correlated."""
    images_per_class = np.clip(
        _TARGET_BANK_SIZE // train_table["label"].nunique(), _MIN_BANK_IMAGES_PER_CLASS, _MAX_BANK_IMAGES_PER_CLASS
    )
    shuffled = train_table.sample(frac=1, random_state=0)
    index_in_group = shuffled.groupby("group").cumcount().to_numpy()
    interleaved = shuffled.iloc[np.argsort(index_in_group, kind="stable")]
    return interleaved.groupby("label").head(images_per_class).sort_index().reset_index(drop=True)


def _create_prior_calibrator() -> OpenSetCalibrator:
    return OpenSetCalibrator(intercept=logit(UNKNOWN_PRIOR))


def _fit_outlier_detector(
    member: EnsembleMember,
    train_table: pd.DataFrame,
    validation_scores: Scores | None,
    runtime: Runtime,
    read_image: ImageReader,
) -> OutlierDetector:
    """Build the reference bank, and set the kNN distance threshold from in-distribution images."""
    model = member.models[0]
    is_pseudo_labeled = train_table["split"] == "test"
    bank_table = select_reference_images(train_table[(train_table["label"] != UNKNOWN) & ~is_pseudo_labeled])
    bank_table, embeddings = extract_embeddings(model, bank_table, runtime, read_image=read_image, progress=False)
    bank = ReferenceBank.from_embeddings(bank_table, embeddings, model.classes)
    bank_groups = bank_table["group"].to_numpy()

    table = _sample_validation_images(validation_scores, len(member.models)) if validation_scores else pd.DataFrame()
    has_validation_images = len(table) > 1
    if has_validation_images:
        table, embeddings = extract_embeddings(model, table, runtime, read_image=read_image, progress=False)
        vectors = bank.project(embeddings)
        groups = table["group"].to_numpy()
    else:
        indices = np.random.default_rng(0).permutation(len(bank_table))[:_MAX_DISTANCE_SAMPLES]
        vectors = bank.vectors[indices]
        groups = bank_groups[indices]
    # An out-of-fold image may itself be in the bank.
    inlier_distances = bank.compute_knn_distances(vectors, is_excluded=groups[:, None] == bank_groups)

    synthetic_outliers = _embed_synthetic_outliers(model, runtime)
    outlier_distances = bank.compute_knn_distances(bank.project(synthetic_outliers))
    threshold = _compute_midpoint_threshold(inlier_distances, outlier_distances)
    if has_validation_images:  # The distances between training images are too small for a prediction limit.
        threshold = min(threshold, _compute_prediction_limit(inlier_distances))
    calibrator = create_outlier_calibrator(float(np.median(inlier_distances)), threshold)
    return OutlierDetector(bank, calibrator, synthetic_outliers)


def _sample_validation_images(validation: Scores, num_folds: int) -> pd.DataFrame:
    """Return a table of images of known classes, with at most one per observation."""
    rows = np.random.default_rng(0).permutation(len(validation.logits))
    is_eligible = np.asarray(validation.labels) != UNKNOWN
    if num_folds > 1:  # The first model computes the embeddings, and it was trained on the other folds.
        is_eligible &= validation.folds == 0
    rows = rows[is_eligible[rows]]
    is_duplicate = pd.Index(validation.observation_ids[rows]).duplicated()
    sample = validation.take(rows[~is_duplicate][:_MAX_DISTANCE_SAMPLES])
    return create_annotation_table(sample.image_ids).assign(path=sample.paths, group=sample.groups)


def _compute_prediction_limit(distances: np.ndarray) -> float:
    """Return the one-sided 99.87% prediction limit: three standard deviations above the mean for a large sample."""
    sample_size = len(distances)
    t_value = stdtrit(sample_size - 1, 0.9987) * np.sqrt(1 + 1 / sample_size)
    return float(distances.mean() + t_value * distances.std(ddof=1))


def _compute_midpoint_threshold(inlier_distances: np.ndarray, outlier_distances: np.ndarray) -> float:
    """Return the midpoint between the 95th percentile of `inlier_distances` and the median of `outlier_distances`."""
    inlier_distance = float(np.quantile(inlier_distances, 0.95))
    outlier_distance = max(float(np.median(outlier_distances)), inlier_distance)
    return (inlier_distance + outlier_distance) / 2


def _embed_synthetic_outliers(model: Model, runtime: Runtime) -> np.ndarray:
    """Return the L2-normalized embeddings of images without any content."""
    image_size = int(model.config.data.image_size * model.config.infer.scale)
    with tempfile.TemporaryDirectory() as directory:
        paths = []
        for index, image in enumerate(_generate_synthetic_outliers(image_size)):
            paths.append(str(Path(directory, f"{index}.bmp")))
            Image.fromarray(image.astype(np.uint8).squeeze()).save(paths[-1])
        table = create_annotation_table(paths).assign(path=paths)
        _, embeddings = extract_embeddings(model, table, runtime, progress=False)
    return l2_normalize(embeddings)


def _generate_synthetic_outliers(image_size: int) -> list[np.ndarray]:
    """Return solid colors, and RGB and grayscale noise of several contrasts and resolutions."""
    rng = np.random.default_rng(0)
    images = [np.full((image_size, image_size, 3), color) for color in _SOLID_COLORS]
    for num_channels in (3, 1):
        noise = rng.uniform(-127, 127, (image_size, image_size, num_channels))
        images += [127 + contrast * noise for contrast in _NOISE_CONTRASTS]
        images += [rng.uniform(0, 255, (size, size, num_channels)) for size in _COARSE_NOISE_SIZES]
    return images
