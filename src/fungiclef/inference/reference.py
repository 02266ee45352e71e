"""The entries of `Model.reference`: what a trained model stores, besides its weights, for classifying new images.

They are a calibration, an outlier detector and a sample of the validation scores. Each is optional: a converted
checkpoint has none, and a model without validation images has no validation sample.
"""

import io
import json
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from fungiclef.checkpoints.checkpoint import EnsembleMember
from fungiclef.class_index import Classes
from fungiclef.config.schema import StrictModel
from fungiclef.data.annotations import to_string_array
from fungiclef.decision.open_set.calibrator import OpenSetCalibrator
from fungiclef.decision.open_set.scores import ScoreInputs
from fungiclef.decision.parts.base import Part
from fungiclef.decision.parts.pooling import Pooling
from fungiclef.decision.parts.unknown import UnknownDetection
from fungiclef.decision.policy import Policy
from fungiclef.inference.migrations import migrate_calibration
from fungiclef.models.model import Model
from fungiclef.scores import Scores, iter_row_blocks

UNVALIDATED_MAX_PROBABILITY = 0.9
MAX_VALIDATION_LOGITS = 1 << 22  # 16 MB
_VALIDATION_ARRAYS = (
    "logits",
    "image_ids",
    "observation_ids",
    "labels",
    "closeness",
    "groups",
    "folds",
    "class_ids",
    "class_names",
    "class_counts",
)
_MAX_BANK_DIMENSIONS = 128
_NUM_NEIGHBORS = 3
_OUTLIER_LOG_ODDS_RANGE = 12  # the difference in log-odds between the distance threshold and the median distance


class Calibration(StrictModel):
    """Converts one model's logits to probabilities."""

    classes: Classes
    """The class order of `policy`. An ensemble may load the model in another order."""
    policy: Policy
    """The temperature and the `OpenSetCalibrator`."""
    max_probability: float = UNVALIDATED_MAX_PROBABILITY
    """The highest class probability that the validation accuracy supports."""
    is_validated: bool = False

    @classmethod
    def from_parameters(
        cls,
        classes: Classes,
        calibrator: OpenSetCalibrator | None = None,
        inverse_temperature: float = 1,
        **fields: Any,
    ) -> Self:
        """Create a calibration without fitting. Without a `calibrator`, it has no unknown class."""
        parts: list[Part] = [Pooling()]
        if calibrator:
            parts.append(UnknownDetection(calibrator=calibrator))
        policy = Policy(metric="track1", class_ids=classes.ids, inverse_temperature=inverse_temperature, parts=parts)
        return cls(classes=classes, policy=policy, **fields)

    def to_tensors(self) -> dict[str, Tensor]:
        return {"calibration": _encode_bytes(self.model_dump_json().encode())}


@dataclass(frozen=True)
class ReferenceBank:
    """A kNN reference bank: the embeddings of a few training images per class, projected to a low-rank basis."""

    basis: np.ndarray
    """The top right singular vectors of the normalized embeddings, `(num_features, num_dimensions)`."""
    vectors: np.ndarray
    """`(bank_size, num_dimensions)`"""
    class_indices: np.ndarray
    """`(bank_size,)`"""
    image_ids: np.ndarray
    """`(bank_size,)`, hashed in an export. Checkpoints get published, so the bank holds neither pixels nor paths."""

    @classmethod
    def from_embeddings(cls, table: pd.DataFrame, embeddings: np.ndarray, classes: Classes) -> Self:
        """Create a bank from the rows of `table` and their `embeddings`, `(len(table), num_features)`."""
        normalized = l2_normalize(embeddings)
        num_dimensions = min(_MAX_BANK_DIMENSIONS, *normalized.shape)
        with torch.random.fork_rng([]):  # The SVD is randomized, and the bank must be reproducible.
            torch.default_generator.manual_seed(0)
            _, _, singular_vectors = torch.svd_lowrank(torch.from_numpy(normalized), num_dimensions, niter=4)
        basis = singular_vectors.numpy()
        class_indices = classes.index.encode_labels(table["label"].to_numpy())
        return cls(basis, normalized @ basis, class_indices, to_string_array(table["image_id"]))

    def project(self, embeddings: np.ndarray) -> np.ndarray:
        """Return `(num_images, num_dimensions)`. The component outside the basis is lost, and counts as distance."""
        blocks = [l2_normalize(embeddings[rows]) @ self.basis for rows in iter_row_blocks(*embeddings.shape)]
        return np.concatenate(blocks)

    def compute_knn_distances(self, vectors: np.ndarray, is_excluded: np.ndarray | None = None) -> np.ndarray:
        """Return each image's mean cosine distance to its k nearest neighbors in the bank.

        Args:
            vectors: The output of `project`.
            is_excluded: The pairs to ignore, `(num_images, bank_size)`.
        """
        k = min(_NUM_NEIGHBORS, len(self.vectors))
        distances = np.empty(len(vectors), np.float32)
        for rows in iter_row_blocks(len(vectors), len(self.vectors)):
            similarities = vectors[rows] @ self.vectors.T
            if is_excluded is not None:
                similarities[is_excluded[rows]] = 0
            top_similarities = np.partition(similarities, -k, axis=1)[:, -k:]
            distances[rows] = 1 - top_similarities.mean(1)
        return distances

    def rank_class_images(self, vectors: np.ndarray, class_index: int) -> np.ndarray:
        """Return the bank indices of one class, in descending order of their max similarity to any of `vectors`."""
        bank_indices = np.flatnonzero(self.class_indices == class_index)
        similarities = (vectors @ self.vectors[bank_indices].T).max(0)
        return bank_indices[np.argsort(-similarities)]


@dataclass(frozen=True)
class OutlierDetector:
    """Detects out-of-distribution images by their kNN distance to the training images.

    Logits cannot detect such an image, because they may be high for any input.
    """

    bank: ReferenceBank
    calibrator: OpenSetCalibrator
    synthetic_outliers: np.ndarray
    """L2-normalized embeddings, `(num_outliers, num_features)`."""

    def predict_proba(self, scores: Scores, knn_distances: np.ndarray) -> np.ndarray:
        """Return each image's outlier probability. It is 1 if a synthetic outlier is closer than its kNN distance."""
        assert scores.embeddings is not None
        probabilities = self.calibrator.predict_proba(ScoreInputs(scores.logits, knn_distances=knn_distances))
        for rows in iter_row_blocks(*scores.embeddings.shape):
            outlier_distances = 1 - (l2_normalize(scores.embeddings[rows]) @ self.synthetic_outliers.T).max(1)
            probabilities[rows][outlier_distances < knn_distances[rows]] = 1
        return probabilities

    def to_tensors(self) -> dict[str, Tensor]:
        header = {"outlier_calibrator": self.calibrator.model_dump(), "photos": self.bank.image_ids.tolist()}
        return {
            "header": _encode_bytes(json.dumps(header).encode()),
            "basis": torch.tensor(self.bank.basis, dtype=torch.float16),
            "vectors": torch.tensor(self.bank.vectors, dtype=torch.float16),
            "columns": torch.tensor(self.bank.class_indices, dtype=torch.int32),
            "decoys": torch.tensor(self.synthetic_outliers, dtype=torch.float16),
        }


def create_outlier_calibrator(median_distance: float, distance_threshold: float) -> OpenSetCalibrator:
    """Return a calibrator whose probability is 0.5 at a kNN distance of `distance_threshold`."""
    slope = _OUTLIER_LOG_ODDS_RANGE / max(distance_threshold - median_distance, 1e-6)
    return OpenSetCalibrator(coefficients={"knn_distance": slope}, intercept=-slope * distance_threshold)


def load_outlier_detector(model: Model) -> OutlierDetector | None:
    """Return the stored outlier detector, or None if the model has none."""
    header = _read_header(model)
    if not header:
        return None
    tensors = model.reference
    bank = ReferenceBank(
        basis=tensors["basis"].float().numpy(),
        vectors=tensors["vectors"].float().numpy(),
        class_indices=tensors["columns"].numpy(),
        image_ids=np.array(header["photos"]),
    )
    if migrated := migrate_calibration(header):
        calibrator = create_outlier_calibrator(migrated.median_distance, migrated.distance_threshold)
    else:
        calibrator = OpenSetCalibrator.model_validate(header["outlier_calibrator"])
    return OutlierDetector(bank, calibrator, tensors["decoys"].float().numpy())


def load_calibration(model: Model) -> Calibration:
    """Return the stored calibration, or else a plain softmax without an unknown class."""
    if "calibration" in model.reference:
        return Calibration.model_validate_json(_decode_bytes(model.reference["calibration"]))
    if migrated := migrate_calibration(_read_header(model)):
        return Calibration.from_parameters(
            model.classes,
            migrated.calibrator,
            migrated.inverse_temperature,
            max_probability=migrated.max_probability,
            is_validated=migrated.is_validated,
        )
    return Calibration.from_parameters(model.classes)


def encode_validation_sample(validation: Scores) -> dict[str, Tensor]:
    """Return a bounded sample of entire observations, so that a checkpoint outside its run can still fit a decision.

    The sample is selected by the hashed ids, so the samples of models with the same validation images overlap.
    """
    sample = anonymize_scores(validation)
    max_rows = min(MAX_VALIDATION_LOGITS // len(sample.class_ids), len(sample.logits))
    last_observation_id = np.sort(sample.observation_ids)[max_rows - 1]
    sample = sample.take(np.flatnonzero(sample.observation_ids <= last_observation_id))
    arrays = {name: getattr(sample, name) for name in _VALIDATION_ARRAYS if getattr(sample, name) is not None}
    arrays |= {f"metadata_{name}": values for name, values in sample.metadata.items() if name != "date"}
    buffer = io.BytesIO()
    np.savez_compressed(buffer, **arrays)
    return {"validation": _encode_bytes(buffer.getvalue())}


def has_validation_sample(member: EnsembleMember) -> bool:
    return "validation" in member.models[0].reference


def load_validation_sample(member: EnsembleMember) -> Scores:
    """Return the scores that `encode_validation_sample` stored. Their ids are hashed."""
    source_name = f"the validation sample of {member.identity}"
    with np.load(io.BytesIO(_decode_bytes(member.models[0].reference["validation"]))) as arrays:
        sample = Scores.from_arrays(dict(arrays), source_name)
    return replace(sample, origin={"model": member.identity.to_dict(), "file": source_name})


def anonymize_scores(scores: Scores) -> Scores:
    """Return `scores` with hashed ids and without paths. An id may be a local path, and checkpoints get published."""
    return replace(
        scores, image_ids=hash_ids(scores.image_ids), observation_ids=hash_ids(scores.observation_ids), paths=None
    )


def hash_ids(ids: np.ndarray) -> np.ndarray:
    """Return a 64-bit hash of each id, as 16 hexadecimal digits."""
    return np.char.mod("%016x", pd.util.hash_array(ids.astype(object)))


def l2_normalize(embeddings: np.ndarray) -> np.ndarray:
    return torch.nn.functional.normalize(torch.tensor(embeddings, dtype=torch.float32)).numpy()


def _read_header(model: Model) -> dict[str, Any]:
    return json.loads(_decode_bytes(model.reference["header"])) if "header" in model.reference else {}


def _encode_bytes(content: bytes) -> Tensor:
    return torch.frombuffer(bytearray(content), dtype=torch.uint8)


def _decode_bytes(tensor: Tensor) -> bytes:
    return tensor.numpy().tobytes()
