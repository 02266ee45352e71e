"""Accuracy of the equal-weight ensembles of subsets of the models, and the best subset of each size."""

import shlex
from itertools import combinations

import numpy as np
import pandas as pd

from fungiclef.decision.ensemble import convert_to_votes
from fungiclef.reports.overlap import ModelSubset, OverlapAnalysis, count_correct_subsets

MAX_MODELS_FOR_EXHAUSTIVE_SEARCH = 12
EVALUATED_METHODS = ("vote", "probabilities")
_SELECTION_SPLIT = 0
_SPLIT_COUNT = 2


class EnsembleSearch:
    """The vote and mean-probability ensembles of all subsets, or of a greedy forward selection among many models.

    The items are split in half. One half selects the best subset and the other evaluates it, to avoid selection bias.
    The column names of the tables are those of the report's CSV files.
    """

    def __init__(self, analysis: OverlapAnalysis) -> None:
        self._analysis = analysis
        model_count = analysis.model_count
        self.all_models = tuple(range(model_count))
        self._split_indices = _split_groups_in_half(analysis.group_ids)
        self._item_counts_by_overlap = np.bincount(analysis.overlap, minlength=model_count + 1)
        self._top_k_subsets = [tuple(sorted(analysis.model_ranking[:k])) for k in range(1, model_count + 1)]
        # Each value has the shape (num_methods, num_splits, num_models + 1); the last axis is the items' overlap.
        self._correct_counts: dict[ModelSubset, np.ndarray] = {}

        is_exhaustive = model_count <= MAX_MODELS_FOR_EXHAUSTIVE_SEARCH
        sizes = range(1, model_count + 1) if is_exhaustive else (1, 2, model_count)
        subsets = [subset for size in sizes for subset in combinations(self.all_models, size)]
        self._evaluate_subsets(list(dict.fromkeys(subsets + self._top_k_subsets)))
        if not is_exhaustive:
            self._run_forward_selection()

    def compute_accuracies(self, method: str) -> dict[ModelSubset, float]:
        """Return the accuracy of each evaluated subset on all items. `method` is one of `EVALUATED_METHODS`."""
        method_index = EVALUATED_METHODS.index(method)
        return {
            subset: counts[method_index].sum() / self._analysis.item_count
            for subset, counts in self._correct_counts.items()
        }

    def build_subset_table(self) -> pd.DataFrame:
        """Return one row per evaluated subset, with its accuracies overall and for each overlap."""
        subsets = list(self._correct_counts)
        exclusive_counts = count_correct_subsets(self._analysis)
        columns = {
            "models": [self._format_subset(subset) for subset in subsets],
            "size": [len(subset) for subset in subsets],
            "only_these_right": [exclusive_counts[subset] for subset in subsets],
            "oracle": [self._compute_oracle_accuracy(subset) for subset in subsets],
        }
        for method in EVALUATED_METHODS:
            columns[method] = list(self.compute_accuracies(method).values())

        # (num_subsets, num_methods, num_models + 1)
        correct_counts = np.stack(list(self._correct_counts.values())).sum(2)
        for method_index, method in enumerate(EVALUATED_METHODS):
            for overlap in np.flatnonzero(self._item_counts_by_overlap):
                accuracies = correct_counts[:, method_index, overlap] / self._item_counts_by_overlap[overlap]
                columns[f"{method}_overlap_{overlap}"] = accuracies
        return pd.DataFrame(columns).sort_values(["size", "probabilities"], ascending=[True, False], kind="stable")

    def build_top_k_table(self) -> pd.DataFrame:
        """Return one row per k, with the accuracies of the top-k models' ensemble and the index of the k-th model."""
        columns: dict[str, list[int] | list[float]] = {
            "model_index": self._analysis.model_ranking,
            "oracle": [self._compute_oracle_accuracy(subset) for subset in self._top_k_subsets],
        }
        for method in EVALUATED_METHODS:
            accuracies = self.compute_accuracies(method)
            columns[method] = [accuracies[subset] for subset in self._top_k_subsets]
        return pd.DataFrame(columns)

    def build_overlap_accuracy_table(self) -> pd.DataFrame:
        """Return one row per overlap, with the accuracies of the ensemble of all models on those items."""
        item_counts = pd.Series(self._item_counts_by_overlap)  # pandas divides 0 by 0 without a warning
        table = pd.DataFrame({"models_right": item_counts.index, "items": item_counts})
        for method, correct_counts in zip(EVALUATED_METHODS, self._correct_counts[self.all_models].sum(1), strict=True):
            table[method] = correct_counts / item_counts
        return table

    def build_best_subset_table(self) -> pd.DataFrame:
        """Return the best ensemble of each size, with its accuracy on both splits and its ensemble.py command."""
        split_sizes = pd.Series(np.bincount(self._split_indices, minlength=_SPLIT_COUNT))
        rows = []
        for size in range(1, len(self.all_models) + 1):
            subset, method = self._select_best_ensemble(size)
            correct_counts = self._correct_counts[subset][EVALUATED_METHODS.index(method)].sum(1)
            selection_accuracy, evaluation_accuracy = correct_counts / split_sizes
            paths = [str(self._analysis.comparison.paths[model_index]) for model_index in subset]
            command = ["python", "ensemble.py", *paths, "--method", method, "--out", "ensemble.npz"]
            rows.append(
                {
                    "size": size,
                    "models": self._format_subset(subset),
                    "kind": method,
                    "choosing_half": selection_accuracy,
                    "scoring_half": evaluation_accuracy,
                    "command": shlex.join(command),
                }
            )
        return pd.DataFrame(rows)

    def _format_subset(self, subset: ModelSubset) -> str:
        return " + ".join(self._analysis.model_names[model_index].file_name for model_index in subset)

    def _compute_oracle_accuracy(self, subset: ModelSubset) -> float:
        """Return the fraction of items that at least one model of `subset` classifies correctly."""
        return float(self._analysis.is_correct[list(subset)].any(0).mean())

    def _select_best_ensemble(self, size: int) -> tuple[ModelSubset, str]:
        """Return the subset and method with the best accuracy on the selection split. "probabilities" wins a tie."""

        def count_correct(candidate: tuple[ModelSubset, str]) -> int:
            subset, method = candidate
            return self._correct_counts[subset][EVALUATED_METHODS.index(method), _SELECTION_SPLIT].sum()

        subsets = [subset for subset in self._correct_counts if len(subset) == size]
        candidates = [(subset, method) for method in reversed(EVALUATED_METHODS) for subset in subsets]
        return max(candidates, key=count_correct)

    def _run_forward_selection(self) -> None:
        """Extend the best subset of each size by each remaining model, starting from the pairs."""
        for size in range(2, len(self.all_models) - 1):
            best_subset, _ = self._select_best_ensemble(size)
            remaining_models = [model_index for model_index in self.all_models if model_index not in best_subset]
            self._evaluate_subsets([tuple(sorted((*best_subset, model_index))) for model_index in remaining_models])

    def _evaluate_subsets(self, subsets: list[ModelSubset]) -> None:
        """Add the subsets to `_correct_counts`.

        The counts are exact, although each item sums only over the classes that could outscore its target.
        """
        analysis = self._analysis
        model_count = analysis.model_count
        membership = np.array([np.isin(self.all_models, subset) for subset in subsets], np.float32)
        correct_counts = np.zeros((len(EVALUATED_METHODS), _SPLIT_COUNT, model_count + 1, len(subsets)), int)

        # Every ensemble is correct where every model is.
        is_easy = analysis.overlap == model_count
        correct_counts[:, :, model_count] = np.bincount(self._split_indices[is_easy], minlength=_SPLIT_COUNT)[:, None]

        for item_indices, block in analysis.iter_probabilities():
            for item_index, probabilities in zip(item_indices, block, strict=True):
                if is_easy[item_index]:
                    continue
                target = analysis.targets[item_index]
                overlap = analysis.overlap[item_index]
                vote_counts, mean_probability_counts = correct_counts[:, self._split_indices[item_index], overlap]
                if overlap:  # a vote needs at least one correct model
                    voted_classes = np.unique(analysis.predictions[:, item_index])
                    votes = membership @ convert_to_votes(probabilities[:, voted_classes])
                    vote_counts += voted_classes[votes.argmax(1)] == target
                mean_probability_counts += _is_mean_probability_correct(membership, probabilities, target)
        self._correct_counts.update(zip(subsets, np.moveaxis(correct_counts, -1, 0), strict=True))


def _split_groups_in_half(group_ids: np.ndarray) -> np.ndarray:
    """Assign each item to split 0 or 1 at random, with all items of a group in the same split."""
    _, group_indices = np.unique(group_ids, return_inverse=True)
    permutation = np.random.default_rng(0).permutation(group_indices.max() + 1)
    return permutation[group_indices] % _SPLIT_COUNT


def _is_mean_probability_correct(membership: np.ndarray, probabilities: np.ndarray, target: int) -> np.ndarray:
    """Return whether the mean probability of each subset is highest for `target`.

    Args:
        membership: Shape (num_subsets, num_models). 1 where the subset contains the model, else 0.
        probabilities: Shape (num_models, num_classes). The probabilities of one item.
        target: The item's class index.
    """
    margins = probabilities[:, target, None] - probabilities  # (num_models, num_classes)
    # In most subsets a model's top-1 class already outscores the target, so those few classes are tested first.
    is_correct = (margins[:, probabilities.argmax(1)].T @ membership.T).min(0) >= 0
    # The remaining subsets are tested on the target and every class that any model ranks at least as high.
    candidate_classes = np.flatnonzero((margins <= 0).any(0))
    summed_probabilities = membership[is_correct] @ probabilities[:, candidate_classes]
    is_correct[is_correct] = candidate_classes[summed_probabilities.argmax(1)] == target
    return is_correct
