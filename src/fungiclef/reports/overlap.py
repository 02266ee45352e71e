"""Prediction overlap of several models (Anderson et al., "Facing the Hard Problems in FGVC").

An *item* is an image or an observation. Its *overlap* is the number of models that classify it correctly, and it is
*hard* if that number is 0. The column names of the tables are those of the report's CSV files.
"""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from itertools import combinations
from typing import IO

import numpy as np
import pandas as pd

from fungiclef.decision.functional import softmax
from fungiclef.errors import UserError
from fungiclef.evaluation.evaluate import compute_validation_metrics
from fungiclef.reports.model_comparison import ModelComparison
from fungiclef.reports.model_names import create_model_names
from fungiclef.scores import iter_row_blocks

type ModelSubset = tuple[int, ...]
"""Model indices in ascending order."""

_ITEMS_PER_BLOCK = 256


class OverlapAnalysis:
    """The predictions of several models on the same labeled items.

    Items of species that are unknown to the models are excluded, because no model can classify them correctly.

    Args:
        comparison: The models' scores and the labels.
        per: "photo" or "observation", the value of `--per`.
        scratch_file: Holds the probabilities, which do not fit in memory for many models. It must be open whenever
            `iter_probabilities` is used.
        methods: Each model's method name. None derives the names from the configs.

    Attributes:
        item_ids: Shape (num_items,).
        image_ids: Shape (num_items,). Each item's image, or the first image of its observation.
        observation_ids: Shape (num_items,).
        targets: Shape (num_items,). Class indices.
        predictions: Shape (num_models, num_items). The top-1 class indices.
        confidences: Shape (num_models, num_items). The top-1 probabilities.
        is_correct: Shape (num_models, num_items).
        overlap: Shape (num_items,). The number of correct models.
        ensemble_predictions: Shape (num_items,). The top-1 class indices of the mean probabilities.
    """

    def __init__(
        self, comparison: ModelComparison, per: str, scratch_file: IO[bytes], methods: Sequence[str] | None = None
    ) -> None:
        self.comparison = comparison
        self.per = per
        self.model_names = create_model_names(comparison.paths, comparison.provenances, methods)
        self._scratch_file = scratch_file

        reference = comparison.reference
        assert reference.labels is not None
        if self.is_per_image:
            image_indices = np.arange(len(reference.labels))
        else:
            image_indices = reference.observations.first_image_indices
        targets = reference.class_index.encode_labels(reference.labels[image_indices])
        self._is_known = (targets >= 0) & comparison.is_trained_class[targets]
        if not self._is_known.any():
            raise UserError(
                f"None of the labels is a class of {comparison.paths[0]}. Check that they belong to the same dataset."
            )
        self.unknown_item_count = int((~self._is_known).sum())
        self.targets = targets[self._is_known]

        image_indices = image_indices[self._is_known]
        self.class_ids = reference.class_ids
        self.image_ids = reference.image_ids[image_indices]
        self.observation_ids = reference.observation_ids[image_indices]
        self.item_ids = self.image_ids if self.is_per_image else self.observation_ids
        self.group_ids = self.observation_ids if reference.groups is None else reference.groups[image_indices]

        model_outputs = [self._process_model(model_index) for model_index in range(self.model_count)]
        predictions, confidences, self.validation_metrics = zip(*model_outputs, strict=True)
        self.predictions = np.stack(predictions)
        self.confidences = np.stack(confidences)
        self.is_correct = self.predictions == self.targets
        self.overlap = self.is_correct.sum(0)
        self.is_hard = self.overlap == 0
        self.ensemble_predictions = np.concatenate([block.sum(1).argmax(1) for _, block in self.iter_probabilities()])

    @property
    def model_count(self) -> int:
        return len(self.model_names)

    @property
    def item_count(self) -> int:
        return len(self.targets)

    @property
    def is_per_image(self) -> bool:
        return self.per == "photo"

    @property
    def unit(self) -> str:
        """The noun for an item in messages."""
        return "image" if self.is_per_image else "observation"

    @property
    def id_column(self) -> str:
        """The column of `ModelComparison.image_table` that contains the item ids."""
        return "image_id" if self.is_per_image else "observation"

    @property
    def id_header(self) -> str:
        """The header of the item ids in the report's CSV files."""
        return "image_path" if self.is_per_image else "observation_id"

    @property
    def model_ranking(self) -> list[int]:
        """The model indices in descending order of accuracy."""
        return np.argsort(-self.is_correct.sum(1), kind="stable").tolist()

    @property
    def models_by_method(self) -> dict[str, list[int]]:
        """The model indices of each method's seeds."""
        model_indices: dict[str, list[int]] = {}
        for model_index, name in enumerate(self.model_names):
            model_indices.setdefault(name.method, []).append(model_index)
        return model_indices

    @property
    def is_majority_error(self) -> np.ndarray:
        """Shape (num_items,). Whether at least half of the models misclassify the item."""
        return 2 * self.overlap <= self.model_count

    @cached_property
    def confused_classes(self) -> np.ndarray:
        """Shape (num_items,). The incorrect prediction with the highest total confidence, or -1 if there is none."""
        # (num_models, num_items): the summed confidence of the models that agree with each prediction
        total_confidences = np.stack(
            [((self.predictions == predictions) * self.confidences).sum(0) for predictions in self.predictions]
        )
        model_indices = np.where(self.is_correct, -1, total_confidences).argmax(0)
        confused_classes = self.predictions[model_indices, np.arange(self.item_count)]
        return np.where(self.is_correct.all(0), -1, confused_classes)

    def iter_probabilities(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield blocks of item indices with their probabilities of shape (block_size, num_models, num_classes)."""
        row_count = len(self._is_known)  # the scratch file also has rows for the excluded items
        num_classes = len(self.class_ids)
        item_indices = np.cumsum(self._is_known) - 1
        for start in range(0, row_count, _ITEMS_PER_BLOCK):
            rows = slice(start, start + _ITEMS_PER_BLOCK)
            is_known = self._is_known[rows]
            block = np.empty((self.model_count, len(is_known), num_classes), np.float32)
            for model_index, model_block in enumerate(block):
                self._scratch_file.seek((model_index * row_count + start) * num_classes * block.itemsize)
                self._scratch_file.readinto(model_block.data)  # type: ignore[attr-defined]
            yield item_indices[rows][is_known], block.swapaxes(0, 1)[is_known]

    def _process_model(self, model_index: int) -> tuple[np.ndarray, np.ndarray, dict[str, float]]:
        """Append the model's probabilities to the scratch file, and return its predictions, confidences and metrics."""
        scores = self.comparison.members[model_index]
        metrics = compute_validation_metrics(scores) | compute_validation_metrics(scores, per_image=True)
        logits = scores.logits if self.is_per_image else self.comparison.reference.observations.mean_pool(scores.logits)
        probabilities = logits  # overwritten block by block, so that no second array is allocated
        for rows in iter_row_blocks(*logits.shape):
            probabilities[rows] = softmax(logits[rows])
        self._scratch_file.write(np.ascontiguousarray(probabilities).data)
        return probabilities.argmax(1)[self._is_known], probabilities.max(1)[self._is_known], metrics


def build_model_table(analysis: OverlapAnalysis) -> pd.DataFrame:
    """Return one row per model. `accuracy` is per item; `macro_f1` and `top1` are per observation, as in train.py."""
    table = pd.DataFrame(
        {
            "model": [name.file_name for name in analysis.model_names],
            "method": [name.method for name in analysis.model_names],
            "accuracy": analysis.is_correct.mean(1),
        }
    )
    metrics = pd.DataFrame(analysis.validation_metrics, columns=["macro_f1", "top1", "image_macro_f1"], dtype=float)
    return table.join(metrics)


def build_method_table(model_table: pd.DataFrame) -> pd.DataFrame:
    """Return one row per method, with the mean and two standard deviations of each metric over its seeds."""
    by_method = model_table.drop(columns="model").groupby("method", sort=False)
    seed_counts = by_method.size().rename("seeds")
    two_std = 2 * by_method.std().add_suffix("_2sd")
    return pd.concat([seed_counts, by_method.mean(), two_std], axis=1).reset_index()


def build_prediction_table(analysis: OverlapAnalysis, class_names: np.ndarray) -> pd.DataFrame:
    """Return one row per item, with its label and the class ids that the ensemble and each model predict."""
    columns = {
        analysis.id_header: analysis.item_ids,
        "class_id": analysis.class_ids[analysis.targets],
        "name": class_names[analysis.targets],
        "models_right": analysis.overlap,
        "ensemble_answer": analysis.class_ids[analysis.ensemble_predictions],
    }
    for name, predictions in zip(analysis.model_names, analysis.predictions, strict=True):
        columns[f"answer of {name.file_name}"] = analysis.class_ids[predictions]
    return pd.DataFrame(columns)


def compute_overlap_distributions(
    analysis: OverlapAnalysis, item_masks: Mapping[str, np.ndarray]
) -> dict[str, dict[str, np.ndarray]]:
    """Compute the distribution of the overlap for all models, within each method, and between methods.

    Args:
        analysis: The models' predictions.
        item_masks: Named subsets of the items, each of shape (num_items,).

    Returns:
        `result[mask_name][group_name][n]`, the fraction of those items that exactly n of the group's models classify
        correctly.
    """
    models_by_method = analysis.models_by_method
    multi_seed_methods = [method for method, model_indices in models_by_method.items() if len(model_indices) > 1]
    # Each name has a list of model groups, over which the distributions are averaged.
    model_groups = {"all models": [list(range(analysis.model_count))]}
    for method in multi_seed_methods:
        model_groups[f"within {method}"] = [models_by_method[method]]
    if len(models_by_method) > 1 or not multi_seed_methods:
        model_groups["between methods"] = _create_cross_method_groups(models_by_method)

    def compute_distribution(model_indices: list[int], item_mask: np.ndarray) -> np.ndarray:
        overlap = analysis.is_correct[model_indices][:, item_mask].sum(0)
        return np.bincount(overlap, minlength=len(model_indices) + 1) / item_mask.sum()

    distributions: dict[str, dict[str, np.ndarray]] = {}
    for mask_name, item_mask in item_masks.items():
        distributions[mask_name] = {
            group_name: np.mean([compute_distribution(group, item_mask) for group in groups], 0)
            for group_name, groups in model_groups.items()
        }
    return distributions


def _create_cross_method_groups(models_by_method: Mapping[str, list[int]]) -> list[list[int]]:
    """Return groups with one model of each method: all first seeds, all second seeds, and so on, cyclically."""
    max_seed_count = max(map(len, models_by_method.values()))
    return [
        [model_indices[seed_index % len(model_indices)] for model_indices in models_by_method.values()]
        for seed_index in range(max_seed_count)
    ]


def build_overlap_table(distributions: Mapping[str, Mapping[str, np.ndarray]]) -> pd.DataFrame:
    """Convert the result of `compute_overlap_distributions` to long format."""
    rows = [
        (mask_name, group_name, overlap, fraction)
        for mask_name, by_group in distributions.items()
        for group_name, fractions in by_group.items()
        for overlap, fraction in enumerate(fractions)
    ]
    return pd.DataFrame(rows, columns=["classes", "team", "models_right", "share"])


def count_correct_subsets(analysis: OverlapAnalysis) -> Counter[ModelSubset]:
    """Count the items by the exact subset of models that classifies them correctly."""
    patterns, counts = np.unique(analysis.is_correct, axis=1, return_counts=True)
    subsets = [tuple(np.flatnonzero(pattern).tolist()) for pattern in patterns.T]
    return Counter(dict(zip(subsets, counts.tolist(), strict=True)))


def build_pair_table(analysis: OverlapAnalysis, ensemble_accuracies: Mapping[ModelSubset, float]) -> pd.DataFrame:
    """Return one row per pair of models, with their disagreement and their ensemble's accuracy."""
    rows = []
    for index_a, index_b in combinations(range(analysis.model_count), 2):
        name_a = analysis.model_names[index_a]
        name_b = analysis.model_names[index_b]
        is_correct_a = analysis.is_correct[index_a]
        is_correct_b = analysis.is_correct[index_b]
        rows.append(
            {
                "a": name_a.file_name,
                "b": name_b.file_name,
                "same_method": name_a.method == name_b.method,
                "only_a_right": (is_correct_a & ~is_correct_b).mean(),
                "only_b_right": (is_correct_b & ~is_correct_a).mean(),
                "both_wrong": (~is_correct_a & ~is_correct_b).mean(),
                "single": (is_correct_a.mean() + is_correct_b.mean()) / 2,
                "ensemble": ensemble_accuracies[index_a, index_b],
            }
        )
    return pd.DataFrame(rows)


def summarize_pairs(pair_table: pd.DataFrame) -> dict[str, dict[str, float]]:
    """Average `pair_table` over the pairs within a method and over those between methods.

    Pairs make the two comparable: a larger group has fewer hard items regardless of its members.
    """
    if pair_table.empty:
        return {}
    means = pair_table.groupby("same_method")[["single", "both_wrong", "ensemble"]].mean()
    return {"within" if is_same_method else "between": row.to_dict() for is_same_method, row in means.iterrows()}


def compute_complementarity(analysis: OverlapAnalysis) -> np.ndarray:
    """Return a (num_models, num_models) matrix: the fraction of model i's errors that model j classifies correctly."""
    is_error = (~analysis.is_correct).astype(float)
    return is_error @ analysis.is_correct.T / np.maximum(is_error.sum(1, keepdims=True), 1)
