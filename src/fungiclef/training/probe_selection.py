"""Out-of-fold model selection for a probe: its features, their whitening, its heads' weights, and the genus prior."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from fungiclef.decision.calibration import TopKCandidates
from fungiclef.decision.significance import is_significant_improvement
from fungiclef.models.probe import BlendedHead
from fungiclef.training.probe_data import EmbeddingDataset, FoldHeads, ProbeFolds
from fungiclef.training.probe_heads import (
    ScatterMatrices,
    WhiteningConfig,
    add_refined_prototypes,
    fit_prototype_head,
    refit_prototypes,
)

_MAX_FEATURES = 3  # bounds the memory for a large dataset
_WHITENING_CANDIDATES = (
    WhiteningConfig(),
    WhiteningConfig(shrinkage=0.1),
    WhiteningConfig(shrinkage=0.8),
    WhiteningConfig(shrinkage=0.1, damping=0),
)
_DEFAULT_LOGIT_SCALE = 20.0  # without enough validation data to fit one


@dataclass(frozen=True)
class FeatureSelection:
    weights: dict[str, float]
    """By feature name. They sum to 1."""
    whitening: WhiteningConfig = _WHITENING_CANDIDATES[0]

    def fit_prototypes(
        self, dataset: EmbeddingDataset, scatters: dict[str, ScatterMatrices] | None = None
    ) -> BlendedHead:
        """Fit the whitening and the prototypes. `scatters` may hold the precomputed matrices of `dataset`."""
        scatters = scatters or {name: ScatterMatrices(dataset, name) for name in self.weights}
        whiteners = {
            name: scatters[name].create_whitener(self.whitening, weight) for name, weight in self.weights.items()
        }
        return fit_prototype_head(dataset.select_features(*whiteners), whiteners)

    def __str__(self) -> str:
        return ", ".join(f"{name} (weight {weight:.2f})" for name, weight in self.weights.items())


@dataclass(frozen=True)
class HeadSelection:
    weights: dict[str, float]
    """By head name. They also scale the cosine similarities to calibrated logits."""
    refinement_scale: float | None = None
    """The logit scale for refining the prototypes on the test images, or None for no refinement."""
    has_genus_prior: bool = False
    """Whether the prototypes are shrunk toward their genus."""

    def __str__(self) -> str:
        heads = ", ".join(f"{name} (weight {weight:.1f})" for name, weight in self.weights.items())
        return f"{heads}, with a genus prior" if self.has_genus_prior else heads


def select_features(dataset: EmbeddingDataset, rows: pd.DataFrame, fallback: Sequence[str]) -> FeatureSelection:
    """Select features by forward selection over their separate prototype scores, and then select the whitening.

    Args:
        dataset: The embeddings of all candidate features.
        rows: Their annotations, as `ProbeFolds` takes them.
        fallback: The features to weight equally if there are too few validation observations.
    """
    folds = ProbeFolds(dataset.drop_absent_classes(), rows)
    if not folds.supports_selection:
        return FeatureSelection(dict.fromkeys(fallback, 1 / len(set(fallback))))
    scatters = {
        fold: {name: ScatterMatrices(train_set, name) for name in dataset.embeddings}
        for fold, train_set in folds.train_sets.items()
    }

    def compute_scores(selection: FeatureSelection) -> np.ndarray:
        heads = {
            fold: selection.fit_prototypes(train_set, scatters[fold]) for fold, train_set in folds.train_sets.items()
        }
        return folds.compute_selection_scores(heads)

    scores_by_feature = {name: compute_scores(FeatureSelection({name: 1})) for name in dataset.embeddings}
    candidates = folds.create_candidates(np.mean(list(scores_by_feature.values()), 0))
    weights = _fit_sparse_weights(candidates, scores_by_feature)
    selected_names = sorted(weights, key=weights.__getitem__, reverse=True)[:_MAX_FEATURES]
    total_weight = sum(weights[name] for name in selected_names)
    selected_weights = {name: weights[name] / total_weight for name in selected_names}

    selections = [FeatureSelection(selected_weights, whitening) for whitening in _WHITENING_CANDIDATES]
    return min(selections, key=lambda selection: candidates.compute_calibrated_losses(compute_scores(selection)).mean())


def select_heads(
    folds: ProbeFolds, heads: FoldHeads, head_names: Sequence[str], allow_refinement: bool
) -> HeadSelection:
    """Fit the weights of `head_names`, and decide whether refined prototypes replace the prototypes.

    With `allow_refinement`, refined prototypes may be added to `heads`.
    """
    if not folds.supports_selection:
        return HeadSelection({head_names[0]: _DEFAULT_LOGIT_SCALE})
    scores = {name: folds.compute_selection_scores(heads, name) for name in head_names}
    candidates = folds.create_candidates(scores[head_names[0]])
    weights = _fit_sparse_weights(candidates, scores)
    if not allow_refinement or "prototypes" not in weights:
        return HeadSelection(weights)

    baseline_errors = _compute_weighted_errors(candidates, scores, weights)
    prototype_scores = candidates.gather(scores.pop("prototypes"))
    logit_scale = float(candidates.fit_weights([prototype_scores])[0])
    for fold, head in heads.items():
        add_refined_prototypes(head, folds.train_sets[fold], folds.get_unlabeled_set(fold), logit_scale)
    scores["refined prototypes"] = folds.compute_selection_scores(heads, "refined prototypes")
    refined_weights = _fit_sparse_weights(candidates, scores)
    if "refined prototypes" in refined_weights:
        # Compare errors, not likelihoods: an observation attracts its predicted prototype, which inflates confidence.
        refined_errors = _compute_weighted_errors(candidates, scores, refined_weights)
        if is_significant_improvement(baseline_errors, refined_errors):
            return HeadSelection(refined_weights, logit_scale)
    return HeadSelection(weights)


def select_genus_prior(
    folds: ProbeFolds, heads: FoldHeads, selection: HeadSelection, genera: Sequence[str]
) -> HeadSelection:
    """Return a selection with the genus prior if that makes significantly fewer errors, or else `selection`.

    This is the last step, so that the prior has to add to the refinement and cannot displace it.

    Args:
        folds: The validation folds.
        heads: The heads after `select_heads`. They are not modified.
        selection: The result of `select_heads`.
        genera: The genus of each class, or "".
    """
    prototype_name = "prototypes" if selection.refinement_scale is None else "refined prototypes"
    known_genera = [genus for genus in genera if genus]
    has_relatives = len(set(known_genera)) < len(known_genera)
    if not (has_relatives and folds.supports_selection and prototype_name in selection.weights):
        return selection
    scores = {name: folds.compute_selection_scores(heads, name) for name in selection.weights}
    candidates = folds.create_candidates(scores[prototype_name])
    baseline_errors = _compute_weighted_errors(candidates, scores, selection.weights)

    genus_heads = refit_fold_heads(folds, heads, selection, genera)
    scores[prototype_name] = folds.compute_selection_scores(genus_heads, prototype_name)
    term_weights = candidates.fit_weights([candidates.gather(values) for values in scores.values()])
    weights = {name: weight for name, weight in zip(scores, term_weights.tolist(), strict=True) if weight}
    if prototype_name in weights:
        genus_errors = _compute_weighted_errors(candidates, scores, weights)
        if is_significant_improvement(baseline_errors, genus_errors):
            return HeadSelection(weights, selection.refinement_scale, has_genus_prior=True)
    return selection


def refit_fold_heads(folds: ProbeFolds, heads: FoldHeads, selection: HeadSelection, genera: Sequence[str]) -> FoldHeads:
    """Return `heads` with prototypes that are shrunk toward their genus, and refined if `selection` has that."""
    genus_heads = {}
    for fold, head in heads.items():
        train_set = folds.train_sets[fold].with_genera(genera)
        genus_heads[fold] = refit_prototypes(head, train_set)
        if selection.refinement_scale is not None:
            unlabeled_set = folds.get_unlabeled_set(fold)
            add_refined_prototypes(genus_heads[fold], train_set, unlabeled_set, selection.refinement_scale)
    return genus_heads


def _fit_sparse_weights(candidates: TopKCandidates, scores: dict[str, np.ndarray]) -> dict[str, float]:
    """Return the nonzero weights of a sparse linear combination of `scores`."""
    weights = candidates.fit_sparse_weights([candidates.gather(values) for values in scores.values()])
    return {name: weight for name, weight in zip(scores, weights.tolist(), strict=True) if weight}


def _compute_weighted_errors(
    candidates: TopKCandidates, scores: dict[str, np.ndarray], weights: dict[str, float]
) -> np.ndarray:
    logits = np.sum([weight * candidates.gather(scores[name]) for name, weight in weights.items()], 0)
    return candidates.sample_weight * (logits.argmax(1) != 0)  # candidate 0 is the target
