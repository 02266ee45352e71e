"""The items that the overlap report shows with their images, and the context that it shows for each."""

from dataclasses import dataclass
from zlib import crc32

import cv2
import numpy as np
import pandas as pd

from fungiclef.reports.class_analysis import ClassInfo
from fungiclef.reports.html import load_thumbnail
from fungiclef.reports.overlap import OverlapAnalysis
from fungiclef.taxonomy import parse_genera

_MAX_TABLE_ROWS = 15  # of the hardest classes, and of the confusions
_ITEMS_PER_TABLE_ROW = 3
_EXAMPLES_PER_CLASS = 3
_EXAMPLE_CANDIDATES_PER_CLASS = 3 * _EXAMPLES_PER_CLASS  # an entry skips the candidates from its observation
_FEW_SHOT_MAX_IMAGES = 5
_HINT_IMAGE_SIZE = 112
_MIN_MEAN_BRIGHTNESS = 45
_MIN_LAPLACIAN_VARIANCE = 40  # a sharpness measure, at _HINT_IMAGE_SIZE


@dataclass(frozen=True)
class ItemSelection:
    """One option of the gallery's filter.

    Attributes:
        item_indices: The items that the page shows.
        total_count: The number of matches before truncation.
        top_confused_class: The class index that is predicted most often for the matching items.
    """

    item_indices: list[int]
    total_count: int
    top_confused_class: int | None = None


@dataclass(frozen=True)
class ClassExamples:
    """Reference images of a class, from other observations than the entry's."""

    class_name: str
    training_image_count: int | None
    image_paths: list[str]


@dataclass(frozen=True)
class ModelPrediction:
    class_name: str
    probability: float
    is_correct: bool


@dataclass(frozen=True)
class GalleryEntry:
    """What the page shows for one item. `image_ids` lists its whole observation, with the item's image first."""

    item_id: str
    observation_id: str
    image_ids: list[str]
    image_paths: list[str]
    labeled_class: ClassExamples
    predicted_class: ClassExamples
    predictions: list[ModelPrediction]
    hints: list[str]


class Gallery:
    """The item selections of the Labels and Gallery sections, and an entry for each selected item.

    Args:
        analysis: The models' predictions.
        class_info: The class names and training image counts.
        tables: The report's tables. "label_errors", "classes" and "confusions" are used.
        max_items: The size limit of `hard_sample` and of `label_errors`.

    Attributes:
        hard_sample: A uniform sample of the hard items, so that its tag fractions estimate those of all hard items.
        label_errors: The likely label errors, one per observation.
        by_class: Errors of the hardest classes, by class index.
        by_confusion: Errors of the top confusions, by (target, prediction) class indices.
        item_indices: The union of `hard_sample`, `by_class` and `by_confusion`.
        entries: By item index, for `item_indices` and `label_errors`.
    """

    def __init__(
        self, analysis: OverlapAnalysis, class_info: ClassInfo, tables: dict[str, pd.DataFrame], max_items: int
    ) -> None:
        self._analysis = analysis
        self._class_info = class_info
        # Sorting by a hash of the id gives a random order that is stable across reports on different models.
        id_hashes = [crc32(item_id.encode()) for item_id in analysis.item_ids.tolist()]
        self._shuffled_indices = np.argsort(id_hashes, kind="stable")

        hard_indices = self._get_shuffled_indices(analysis.is_hard)
        self.hard_sample = ItemSelection(hard_indices[:max_items].tolist(), len(hard_indices))
        label_error_indices = self._deduplicate_observations(tables["label_errors"].index.to_numpy())
        self.label_errors = ItemSelection(label_error_indices[:max_items].tolist(), len(label_error_indices))

        imperfect_classes = tables["classes"][tables["classes"]["accuracy"] < 1]
        hardest_classes = imperfect_classes.head(_MAX_TABLE_ROWS).sort_values("accuracy", kind="stable")
        self.by_class = {
            class_index: self._select_errors((analysis.targets == class_index) & (analysis.confused_classes >= 0))
            for class_index in hardest_classes.index
        }
        self.by_confusion = {
            (target, prediction): self._select_errors(
                analysis.is_majority_error & (analysis.targets == target) & (analysis.confused_classes == prediction)
            )
            for target, prediction in tables["confusions"].index[:_MAX_TABLE_ROWS]
        }
        selections = [self.hard_sample, *self.by_class.values(), *self.by_confusion.values()]
        self.item_indices = list(dict.fromkeys(index for selection in selections for index in selection.item_indices))

        self._images_by_observation = analysis.comparison.image_table.groupby("observation")
        self._example_candidates = _find_example_candidates(analysis, analysis.observation_ids[label_error_indices])
        shown_indices = {*self.item_indices, *self.label_errors.item_indices}
        self.entries = {item_index: self._create_entry(item_index) for item_index in shown_indices}

    def _get_shuffled_indices(self, item_mask: np.ndarray) -> np.ndarray:
        return self._shuffled_indices[item_mask[self._shuffled_indices]]

    def _deduplicate_observations(self, item_indices: np.ndarray) -> np.ndarray:
        """Keep the first item of each observation, since its entry already shows all images of the observation."""
        return item_indices[~pd.Index(self._analysis.observation_ids[item_indices]).duplicated()]

    def _select_errors(self, item_mask: np.ndarray) -> ItemSelection:
        """Select a few masked items: those with the top confused class first, then in ascending order of overlap."""
        item_indices = self._get_shuffled_indices(item_mask)
        confused_classes = self._analysis.confused_classes[item_indices]
        top_confused_class = int(np.bincount(confused_classes).argmax())
        order = np.lexsort((self._analysis.overlap[item_indices], confused_classes != top_confused_class))
        item_indices = self._deduplicate_observations(item_indices[order])
        return ItemSelection(item_indices[:_ITEMS_PER_TABLE_ROW].tolist(), len(item_indices), top_confused_class)

    def _create_entry(self, item_index: int) -> GalleryEntry:
        analysis = self._analysis
        target = analysis.targets[item_index]
        observation_id = analysis.observation_ids[item_index]
        images = self._images_by_observation.get_group(observation_id)
        images = images.iloc[np.argsort(images["image_id"] != analysis.image_ids[item_index], kind="stable")]
        image_paths = [path for path in images["path"] if path]

        labeled_class = self._get_class_examples(target, observation_id)
        predicted_class = self._get_class_examples(analysis.confused_classes[item_index], observation_id)
        model_outputs = zip(analysis.predictions[:, item_index], analysis.confidences[:, item_index], strict=True)
        predictions = [
            ModelPrediction(self._class_info.names[class_index], confidence, class_index == target)
            for class_index, confidence in model_outputs
        ]
        hints = _get_class_hints(labeled_class, predicted_class)
        if image_paths:
            hints += _compute_quality_hints(image_paths[0])
        return GalleryEntry(
            item_id=analysis.item_ids[item_index],
            observation_id=observation_id,
            image_ids=images["image_id"].tolist(),
            image_paths=image_paths,
            labeled_class=labeled_class,
            predicted_class=predicted_class,
            predictions=predictions,
            hints=hints,
        )

    def _get_class_examples(self, class_index: int, excluded_observation_id: str) -> ClassExamples:
        candidates = self._example_candidates.get(class_index, [])
        paths = [path for path, observation_id in candidates if observation_id != excluded_observation_id]
        image_counts = self._class_info.training_image_counts
        image_count = None if image_counts is None else image_counts[class_index]
        return ClassExamples(self._class_info.names[class_index], image_count, paths[:_EXAMPLES_PER_CLASS])


def _find_example_candidates(
    analysis: OverlapAnalysis, flagged_observation_ids: np.ndarray
) -> dict[int, list[tuple[str, str]]]:
    """Return (path, observation id) pairs by class index, taken round-robin from the class's observations.

    The observations in `flagged_observation_ids` may be mislabeled, so they come last.
    """
    comparison = analysis.comparison
    table = comparison.train_val_table
    if table is not None:
        labels = comparison.translate_dataset_labels(table["label"].to_numpy())
        class_indices = comparison.reference.class_index.encode_labels(labels)
    else:
        table = comparison.image_table.set_index("image_id").loc[analysis.image_ids]
        class_indices = analysis.targets

    table = table[["path", "observation"]].assign(class_index=class_indices).query("path != ''")
    table["is_flagged"] = table["observation"].isin(flagged_observation_ids)
    table["index_in_observation"] = table.groupby("observation").cumcount()
    table = table.sort_values(["is_flagged", "index_in_observation"], kind="stable")

    candidates: dict[int, list[tuple[str, str]]] = {}
    for row in table.groupby("class_index").head(_EXAMPLE_CANDIDATES_PER_CLASS).itertuples():
        candidates.setdefault(row.class_index, []).append((row.path, row.observation))
    return candidates


def _get_class_hints(labeled_class: ClassExamples, predicted_class: ClassExamples) -> list[str]:
    hints = []
    labeled_genus, predicted_genus = parse_genera([labeled_class.class_name, predicted_class.class_name])
    if labeled_genus and labeled_genus == predicted_genus:
        hints.append("same genus")
    if labeled_class.training_image_count is not None and labeled_class.training_image_count <= _FEW_SHOT_MAX_IMAGES:
        hints.append("few training images")
    return hints


def _compute_quality_hints(path: str) -> list[str]:
    image = load_thumbnail(path, _HINT_IMAGE_SIZE)
    if image is None:
        return []
    grayscale = cv2.cvtColor(image, cv2.COLOR_RGB2GRAY)
    hints = []
    if grayscale.mean() < _MIN_MEAN_BRIGHTNESS:
        hints.append("dark")
    if cv2.Laplacian(grayscale, cv2.CV_32F).var() < _MIN_LAPLACIAN_VARIANCE:
        hints.append("blurred")
    return hints
