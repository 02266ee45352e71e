"""Classifies new images: the top-k species of each observation, with their probabilities."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from fungiclef.checkpoints.checkpoint import Checkpoint
from fungiclef.class_index import UNKNOWN, Classes
from fungiclef.data.annotations import CATEGORICAL_FIELDS
from fungiclef.data.filesystem import normalize_image_id
from fungiclef.data.image_io import get_header_error
from fungiclef.decision.functional import find_top_k
from fungiclef.errors import UserError, format_items
from fungiclef.inference.predict import PredictOptions
from fungiclef.inference.probabilities import Probabilities, predict_probabilities
from fungiclef.inference.reference import ReferenceBank
from fungiclef.inference.taxon_fallback import Taxon, TaxonSelector
from fungiclef.reports.html import format_count
from fungiclef.runtime import Runtime
from fungiclef.scores import ObservationGroups

_MIN_POISONOUS_PROBABILITY = 0.01  # A poisonous species outside the top k is listed from this probability.


@dataclass(frozen=True)
class Candidate:
    class_id: int
    species: str
    probability: float
    is_poisonous: bool = False
    class_index: int | None = None
    """None for the unknown class."""


@dataclass(frozen=True)
class ObservationPrediction:
    """The prediction for one observation. Without a readable image, it has no candidates."""

    observation_id: str
    paths: list[str]
    """The readable images."""
    unreadable: dict[str, str]
    """The decoding error of each other image, by path."""
    candidates: list[Candidate]
    """The top-k known species, in descending order of probability."""
    is_outlier: bool = False
    unknown_probability: float = np.nan
    poisonous_candidates: tuple[Candidate, ...] = ()
    """The poisonous species that are in the top k or reach `_MIN_POISONOUS_PROBABILITY`."""
    poisonous_probability: float = np.nan
    """The sum over all poisonous species."""
    vectors: np.ndarray | None = None
    """The embeddings projected by the reference bank, `(len(paths), num_dimensions)`."""
    taxon: Taxon | None = None
    """The species, or else the genus or the family. None for an outlier, or if all of them are uncertain."""

    @property
    def notes(self) -> list[str]:
        notes = [f"Cannot read {normalize_image_id(path)}: {reason}." for path, reason in self.unreadable.items()]
        if self.is_outlier:
            notes.append("Out of distribution: it is unlike the training images, and may show something else.")
        return notes

    @property
    def is_unknown(self) -> bool:
        return not self.candidates or self.unknown_probability > 0.5

    @property
    def fallback_taxon(self) -> Taxon | None:
        """`taxon`, if it is a genus or a family."""
        return self.taxon if self.taxon and self.taxon.rank != "species" else None

    @property
    def unknown_candidate(self) -> Candidate:
        return Candidate(UNKNOWN, "unknown species", self.unknown_probability)

    @property
    def ranking(self) -> list[Candidate]:
        """The predicted class, which may be the unknown class, followed by the other candidates."""
        return [self.unknown_candidate, *self.candidates] if self.is_unknown else self.candidates


@dataclass(frozen=True)
class ClassificationResult:
    predictions: list[ObservationPrediction]
    notes: list[str]
    """Warnings that apply to all predictions."""
    top_k: int
    has_poison_list: bool
    bank: ReferenceBank | None

    @cached_property
    def table(self) -> pd.DataFrame:
        """The contents of names.csv, with one row per observation."""
        table = pd.DataFrame(map(self._build_row, self.predictions))
        nullable_columns = [f"class_id_{rank}" for rank in range(2, self.top_k + 1)]
        return table.astype(dict.fromkeys(nullable_columns, "Int64"))

    def _build_row(self, prediction: ObservationPrediction) -> dict[str, Any]:
        ranking = prediction.ranking
        row = {
            "observation_id": prediction.observation_id,
            "class_id": ranking[0].class_id,
            "species": ranking[0].species,
            "probability": ranking[0].probability,
            "unknown_probability": prediction.unknown_probability,
        }
        if self.has_poison_list:
            row["poisonous_candidates"] = "; ".join(candidate.species for candidate in prediction.poisonous_candidates)
            row["poisonous_probability"] = prediction.poisonous_probability
        for rank in range(2, self.top_k + 1):
            candidate = ranking[rank - 1] if prediction.candidates else None
            row[f"class_id_{rank}"] = candidate.class_id if candidate else None
            row[f"species_{rank}"] = candidate.species if candidate else ""
            row[f"probability_{rank}"] = candidate.probability if candidate else np.nan
        row |= {"photos": len(prediction.paths), "note": " ".join(prediction.notes)}
        taxon = prediction.taxon or Taxon(name="", rank="", probability=np.nan)
        row |= {"taxon": taxon.name, "taxon_rank": taxon.rank, "taxon_probability": taxon.probability}
        if self.has_poison_list:
            row["taxon_poisonous_species"] = "; ".join(taxon.poisonous_species)
        return row


def classify_images(
    checkpoint: Checkpoint, table: pd.DataFrame, runtime: Runtime, options: PredictOptions, *, top_k: int = 5
) -> ClassificationResult:
    """Return one prediction per observation, in the order of `table`, including those without a readable image.

    Args:
        checkpoint: The models and their decision.
        table: The result of `create_image_table`.
        runtime: The device and the process group.
        options: The TTA, the batch size and the time limit.
        top_k: The number of species to list per observation.

    Raises:
        UserError: If `top_k` is below 1, or if no image is readable.
    """
    if top_k < 1:
        raise UserError(f"top, the number of species to list, must be at least 1, got {top_k}.")
    table = table.copy(deep=False)
    skipped_files = table.attrs.pop("skipped_files", [])  # pandas would copy the list in every operation.
    header_errors = {path: error for path in table["path"].tolist() if (error := get_header_error(path))}
    if len(header_errors) == len(table):
        descriptions = (f"{path} ({error})" for path, error in header_errors.items())
        raise UserError(f"None of the images is readable: {format_items(descriptions)}.")

    probabilities = predict_probabilities(checkpoint, table[~table["path"].isin(header_errors)], runtime, options)
    # The members' classes are aligned, but an older checkpoint stores no taxonomy.
    classes = max((member.classes for member in checkpoint.members), key=lambda classes: len(classes.taxonomy))
    top_k = min(top_k, len(classes))
    notes = _create_calibration_notes(probabilities) + _create_metadata_notes(checkpoint, table)
    if skipped_files:
        file_count = format_count(len(skipped_files), "file")
        notes.append(f"Skipped {file_count} without a supported image format: {format_items(skipped_files)}.")
    return ClassificationResult(
        predictions=_build_predictions(table, probabilities, header_errors, classes, top_k),
        notes=notes,
        top_k=top_k,
        has_poison_list=classes.poisonous is not None,
        bank=probabilities.bank,
    )


def _build_predictions(
    table: pd.DataFrame, probabilities: Probabilities, header_errors: dict[str, str], classes: Classes, top_k: int
) -> list[ObservationPrediction]:
    observations = ObservationGroups(table["observation"].to_numpy())
    sorted_rows = np.argsort(observations.observation_indices, kind="stable")
    observation_rows = np.split(sorted_rows, np.cumsum(observations.sizes)[:-1])
    paths = table["path"].to_numpy()
    is_poisonous = np.array(classes.poisonous or [False] * len(classes))
    taxon_selector = TaxonSelector(classes)
    # Indices into `probabilities`. They are -1 for an unreadable image, and for an observation with only such images.
    image_indices = pd.Index(probabilities.image_ids).get_indexer(table["image_id"])
    observation_indices = pd.Index(probabilities.observation_ids).get_indexer(observations.ids)

    predictions = []
    for observation_id, rows, index in zip(
        observations.ids.tolist(), observation_rows, observation_indices, strict=True
    ):
        is_readable = image_indices[rows] >= 0
        readable_rows = rows[is_readable]
        unreadable = {path: header_errors.get(path, "corrupt image data") for path in paths[rows[~is_readable]]}
        prediction = ObservationPrediction(observation_id, paths[readable_rows].tolist(), unreadable, candidates=[])
        if index >= 0:
            class_probabilities = probabilities.class_probabilities[index]
            candidates, poisonous_candidates = _select_candidates(class_probabilities, classes, is_poisonous, top_k)
            is_outlier = bool(probabilities.is_outlier[index])
            unknown_probability = float(probabilities.unknown_probabilities[index])
            prediction = replace(
                prediction,
                candidates=candidates,
                is_outlier=is_outlier,
                unknown_probability=unknown_probability,
                poisonous_candidates=tuple(poisonous_candidates),
                poisonous_probability=float(class_probabilities[is_poisonous].sum()),
                vectors=None if probabilities.vectors is None else probabilities.vectors[image_indices[readable_rows]],
                taxon=None if is_outlier else taxon_selector.select_taxon(class_probabilities, unknown_probability),
            )
        predictions.append(prediction)
    return predictions


def _select_candidates(
    probabilities: np.ndarray, classes: Classes, is_poisonous: np.ndarray, top_k: int
) -> tuple[list[Candidate], list[Candidate]]:
    """Return one observation's top-k and poisonous candidates, each in descending order of probability."""

    def create_candidate(index: int) -> Candidate:
        class_id = classes.ids[index]
        species = classes.names[index] or f"class {class_id}"
        return Candidate(class_id, species, float(probabilities[index]), bool(is_poisonous[index]), index)

    top_indices = find_top_k(probabilities[None], top_k)[0]
    is_plausible = probabilities >= _MIN_POISONOUS_PROBABILITY
    is_plausible[top_indices] = True
    poisonous_candidates = [create_candidate(index) for index in np.flatnonzero(is_plausible & is_poisonous).tolist()]
    poisonous_candidates.sort(key=lambda candidate: -candidate.probability)
    return [create_candidate(index) for index in top_indices.tolist()], poisonous_candidates


def _create_calibration_notes(probabilities: Probabilities) -> list[str]:
    notes = []
    if not probabilities.is_calibrated:
        reason = "had too few validation images" if probabilities.bank else "was converted, or is of format 1"
        notes.append(f"The probabilities are not calibrated, because a model {reason}. Use only their ranking.")
    if probabilities.bank is None:
        notes.append("This checkpoint cannot detect images that show no fungus. Retrain the model to enable that.")
    return notes


def _create_metadata_notes(checkpoint: Checkpoint, table: pd.DataFrame) -> list[str]:
    """Report categorical values outside the models' vocabulary, so that a typo is not silently treated as missing."""
    notes = []
    for field in CATEGORICAL_FIELDS:
        vocabulary = {value for model in checkpoint.models for value in model.metadata_encoder.groups.get(field, [])}
        if not vocabulary:
            continue
        unseen_values = sorted(set(table[field].unique()) - vocabulary - {""})
        if unseen_values:
            notes.append(
                f"Ignored the {field} {format_items(unseen_values)}, which is not in the training data. "
                f"Known values: {format_items(sorted(vocabulary))}."
            )
    return notes
