"""Per-class results of an overlap analysis: the hardest classes, the top confusions and the likely label errors."""

from collections import Counter
from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd

from fungiclef.reports.overlap import OverlapAnalysis

FREQUENCY_TIERS = ("head", "middle", "tail")
_LABEL_ERROR_CONFIDENCE_THRESHOLD = 0.5
_MAX_CONFUSIONS_PER_CLASS = 3


@dataclass(frozen=True)
class ClassInfo:
    """Arrays of shape (num_classes,).

    Attributes:
        names: Display names, which are non-empty and unique.
        training_image_counts: None if neither the scores nor the dataset provide them.
        tier_indices: Indices into `FREQUENCY_TIERS`: terciles by training image count, or else by item count.
    """

    names: np.ndarray
    training_image_counts: np.ndarray | None
    tier_indices: np.ndarray

    @classmethod
    def from_analysis(cls, analysis: OverlapAnalysis) -> Self:
        classes = analysis.comparison.classes
        name_counts = Counter([*classes.names, "unknown"])  # the page reserves "unknown" for the open-set label
        names = []
        for class_id, name in zip(classes.ids, classes.names, strict=True):
            if not name:
                names.append(f"class {class_id}")
            elif name_counts[name] > 1:
                names.append(f"{name} (class {class_id})")
            else:
                names.append(name)

        training_image_counts = np.array(classes.counts) if classes.counts else None
        if training_image_counts is None:
            frequencies = np.bincount(analysis.targets, minlength=len(classes))
        else:
            frequencies = training_image_counts
        ranks = np.argsort(np.argsort(-frequencies, kind="stable"))
        return cls(np.array(names, object), training_image_counts, ranks * len(FREQUENCY_TIERS) // len(classes))

    def get_tier_masks(self, targets: np.ndarray) -> dict[str, np.ndarray]:
        """Return a mask over `targets` for "all" and for each frequency tier that occurs in them."""
        tier_indices = self.tier_indices[targets]
        tier_masks = {FREQUENCY_TIERS[tier_index]: tier_indices == tier_index for tier_index in np.unique(tier_indices)}
        return {"all": np.ones(len(targets), bool)} | tier_masks


def build_class_table(analysis: OverlapAnalysis, class_info: ClassInfo) -> pd.DataFrame:
    """Return one row per class with items, indexed by class index, the hardest class first."""
    item_table = pd.DataFrame({"accuracy": analysis.is_correct.mean(0), "hard": analysis.is_hard})
    statistics = item_table.groupby(analysis.targets).agg(
        items=("hard", "size"), accuracy=("accuracy", "mean"), hard=("hard", "sum")
    )
    # Laplace smoothing, so that a class does not rank first for one error on its only item.
    smoothed_accuracy = (statistics["accuracy"] * statistics["items"] + 1) / (statistics["items"] + 2)
    statistics = statistics.loc[smoothed_accuracy.sort_values(kind="stable").index]

    table = pd.DataFrame({"class_id": analysis.class_ids, "name": class_info.names})
    if class_info.training_image_counts is not None:
        table["training_photos"] = class_info.training_image_counts
    table = table.loc[statistics.index].join(statistics)
    return table.assign(taken_for=_format_top_confusions(analysis, class_info, statistics["items"]))


def _format_top_confusions(analysis: OverlapAnalysis, class_info: ClassInfo, item_counts: pd.Series) -> list[str]:
    """Describe each class of `item_counts` by its top incorrect predictions and their fraction of all predictions."""
    model_indices, item_indices = np.nonzero(~analysis.is_correct)
    errors = pd.DataFrame(
        {"target": analysis.targets[item_indices], "prediction": analysis.predictions[model_indices, item_indices]}
    )
    top_counts = errors.value_counts().groupby("target").head(_MAX_CONFUSIONS_PER_CLASS)
    descriptions: dict[int, list[str]] = {class_index: [] for class_index in item_counts.index}
    for (target, prediction), count in top_counts.items():
        fraction = count / analysis.model_count / item_counts[target]
        descriptions[target].append(f"{class_info.names[prediction]} {fraction:.0%}")
    return ["; ".join(class_descriptions) for class_descriptions in descriptions.values()]


def build_confusion_table(analysis: OverlapAnalysis, class_info: ClassInfo) -> pd.DataFrame:
    """Count the majority errors by (target, prediction) class indices, in descending order of count."""
    is_error = analysis.is_majority_error
    errors = pd.DataFrame({"target": analysis.targets[is_error], "prediction": analysis.confused_classes[is_error]})
    counts = errors.value_counts()
    targets = counts.index.get_level_values("target")
    predictions = counts.index.get_level_values("prediction")
    return pd.DataFrame(
        {
            "labelled_id": analysis.class_ids[targets],
            "labelled_name": class_info.names[targets],
            "answered_id": analysis.class_ids[predictions],
            "answered_name": class_info.names[predictions],
            "items": counts,
            "share_of_class": counts / np.bincount(analysis.targets)[targets],
        }
    )


def build_label_error_table(analysis: OverlapAnalysis, class_info: ClassInfo) -> pd.DataFrame:
    """Return the items on which all models confidently predict the same incorrect class, indexed by item index."""
    predictions = analysis.predictions[0]
    min_confidences = analysis.confidences.min(0)
    is_unanimous = (analysis.predictions == predictions).all(0)
    is_label_error = is_unanimous & analysis.is_hard & (min_confidences > _LABEL_ERROR_CONFIDENCE_THRESHOLD)
    table = pd.DataFrame(
        {
            analysis.id_header: analysis.item_ids,
            "labelled_id": analysis.class_ids[analysis.targets],
            "labelled_name": class_info.names[analysis.targets],
            "class_id": analysis.class_ids[predictions],  # this header makes the file valid as --corrected
            "answered_name": class_info.names[predictions],
            "least_confidence": min_confidences,
        }
    )
    return table[is_label_error].sort_values("least_confidence", ascending=False, kind="stable")
