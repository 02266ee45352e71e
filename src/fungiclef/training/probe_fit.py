"""Fitting a probe: embed the images, select features and heads out of fold, then refit on all training images."""

import logging
from collections.abc import Sequence

import numpy as np
import pandas as pd

from fungiclef.class_index import UNKNOWN
from fungiclef.config.schema import Config
from fungiclef.data.metadata import get_row_arrays
from fungiclef.data.splits import assign_folds
from fungiclef.errors import get_registered
from fungiclef.inference.embed import extract_features
from fungiclef.inference.predict import create_model_provenance
from fungiclef.inference.views import View, create_views
from fungiclef.models.backbones import OUTPUT_FEATURE
from fungiclef.models.model import Model
from fungiclef.models.probe import BlendedHead
from fungiclef.runtime import Runtime
from fungiclef.scores import Scores
from fungiclef.training.datasets import TrainingSplits
from fungiclef.training.probe_data import EmbeddingDataset, FoldHeads, ProbeFolds
from fungiclef.training.probe_heads import add_configured_heads, add_refined_prototypes
from fungiclef.training.probe_selection import (
    FeatureSelection,
    refit_fold_heads,
    select_features,
    select_genus_prior,
    select_heads,
)
from fungiclef.training.signals import StopPredicate

logger = logging.getLogger(__name__)

# These bound the memory and the time for any dataset size.
_MAX_EMBEDDINGS = 150_000  # images x views; the first view is always used
_MAX_SELECTION_IMAGES = 6000
_MAX_SELECTION_VIEWS = 2
_MAX_SELECTION_IMAGES_PER_CLASS_AND_FOLD = 12
_MAX_REFINEMENT_OBSERVATIONS = 10_000


def fit_probe(
    model: Model,
    splits: TrainingSplits,
    test_table: pd.DataFrame | None,
    runtime: Runtime,
    should_stop: StopPredicate | None = None,
) -> Scores | None:
    """Fit the head of `model` on the features of its frozen backbone.

    Args:
        model: A probe. Its head is replaced.
        splits: The training and validation rows.
        test_table: Unlabeled rows, which `probe.refine` may use to refine the prototypes.
        runtime: The device and the process group. Every rank calls this function.
        should_stop: Polled while embedding.

    Returns:
        The out-of-fold scores, or None if there are no validation rows.

    Raises:
        Paused: If `should_stop` returned True. The finished embeddings are cached.
    """
    config = model.config
    model.embedding_key = model.compute_embedding_key()

    def embed_rows(
        table: pd.DataFrame, views: Sequence[View], feature_names: Sequence[str]
    ) -> tuple[pd.DataFrame, EmbeddingDataset]:
        """Return the rows of `table` with readable images, and their embeddings."""
        table, embeddings = extract_features(model, table, runtime, views, feature_names, should_stop=should_stop)
        labels = model.classes.index.encode_labels(table["label"].to_numpy())
        groups = table["group"].to_numpy()
        return table, EmbeddingDataset.from_arrays(embeddings, labels, groups, len(model.classes), runtime.device)

    rows = _assign_probe_folds(config, splits)
    views = get_training_views(config, len(rows))

    sample, dataset = embed_rows(_sample_selection_rows(rows), views[:_MAX_SELECTION_VIEWS], _list_features(model))
    features = select_features(dataset, sample, fallback=config.probe.features or [OUTPUT_FEATURE])
    features = runtime.all_gather_object(features)[0]  # rounding errors must not make the ranks diverge
    if len(rows) <= _MAX_SELECTION_IMAGES and len(views) <= _MAX_SELECTION_VIEWS:
        rows = sample
        dataset = dataset.select_features(*features.weights)
    else:
        rows, dataset = embed_rows(rows, views, sorted(features.weights))

    folds = ProbeFolds(dataset, rows)
    fold_heads: FoldHeads = {
        fold: _fit_head(train_set, features, config, runtime) for fold, train_set in folds.train_sets.items()
    }
    unlabeled_rows = _select_refinement_rows(test_table, folds) if config.probe.refine else None
    heads = select_heads(folds, fold_heads, config.probe.heads, allow_refinement=unlabeled_rows is not None)
    heads = runtime.all_gather_object(heads)[0]
    genera = model.classes.get_taxa("genus")
    heads = runtime.all_gather_object(select_genus_prior(folds, fold_heads, heads, genera))[0]

    train_set = dataset.select_rows((rows["is_train"] & (rows["label"] != UNKNOWN)).to_numpy())
    if heads.has_genus_prior:
        train_set = train_set.with_genera(genera)
        fold_heads = refit_fold_heads(folds, fold_heads, heads, genera)
    final_head = _fit_head(train_set, features, config, runtime)
    if heads.refinement_scale is not None:
        assert unlabeled_rows is not None
        _, unlabeled_set = embed_rows(unlabeled_rows, views[:1], final_head.feature_names)
        add_refined_prototypes(final_head, train_set, unlabeled_set, heads.refinement_scale)
    for head in (final_head, *fold_heads.values()):
        head.set_head_weights(heads.weights)
    model.network.head = final_head
    logger.info("Selected features: %s. Heads: %s.", features, heads)

    return _predict_out_of_fold(model, rows, folds, fold_heads) if fold_heads else None


def get_training_views(config: Config, num_images: int) -> list[View]:
    """Return the views to fit a probe on: those of `infer.tta`, truncated to bound the memory."""
    views = create_views(config.infer.tta, config.data.image_size, config.infer.scale)
    max_views = 1 if config.infer.tta == "auto" else max(1, _MAX_EMBEDDINGS // num_images)
    return views[:max_views]


def _fit_head(train_set: EmbeddingDataset, features: FeatureSelection, config: Config, runtime: Runtime) -> BlendedHead:
    head = features.fit_prototypes(train_set)
    add_configured_heads(head, train_set, config, runtime.dtype)
    return head


def _assign_probe_folds(config: Config, splits: TrainingSplits) -> pd.DataFrame:
    """Return the rows to embed, with `fold` (-1 if never validated on) and `is_train` (used for the final head)."""
    train = splits.train.assign(fold=-1, is_train=True)
    if config.data.train_on_val and not config.model.init:
        # A backbone that was never trained on these labels can be scored out of fold on every labeled image.
        folds = assign_folds(splits.labeled, config.data.folds, config.data.unknown_share)
        added_rows = train[train["split"].isin(["test", "extra"])]
        return pd.concat([splits.labeled.assign(fold=folds, is_train=True), added_rows], ignore_index=True)

    # The final head is also fitted on the withheld classes, which occur only in the validation rows.
    withheld_labels_by_path = dict(zip(splits.withheld["path"], splits.withheld["label"], strict=True))
    withheld_labels = splits.validation["path"].map(withheld_labels_by_path)
    labels = withheld_labels.fillna(splits.validation["label"]).astype(int)
    validation = splits.validation.assign(fold=0, label=labels, is_train=withheld_labels.notna())
    return pd.concat([train, validation], ignore_index=True)


def _list_features(model: Model) -> list[str]:
    """Return the candidate features: `probe.features`, or else the backbone's defaults."""
    backbone = model.network.backbone
    available = {name: name for name in backbone.list_features()}
    requested = {get_registered(name, available, "probe.features") for name in model.config.probe.features}
    return sorted(requested or backbone.list_default_features())


def _sample_selection_rows(rows: pd.DataFrame) -> pd.DataFrame:
    """Return the rows for feature selection: all of a small table, or else a capped sample of a subset of classes."""
    if len(rows) <= _MAX_SELECTION_IMAGES:
        return rows
    shuffled_rows = rows.sample(frac=1, random_state=0)
    capped_rows = shuffled_rows.groupby(["label", "fold"]).head(_MAX_SELECTION_IMAGES_PER_CLASS_AND_FOLD)
    class_stats = capped_rows.groupby("label")["fold"].agg(["size", "nunique"]).sample(frac=1, random_state=0)
    # Only a class that spans several folds is known when it is validated on, so those classes come first.
    class_stats = class_stats.sort_values("nunique", key=lambda fold_counts: fold_counts == 1, kind="stable")
    selected_labels = class_stats.index[class_stats["size"].cumsum() <= _MAX_SELECTION_IMAGES]
    return capped_rows[capped_rows["label"].isin(selected_labels)].sort_index()


def _select_refinement_rows(test_table: pd.DataFrame | None, folds: ProbeFolds) -> pd.DataFrame | None:
    """Return the test rows to refine the prototypes on, or None if refinement cannot be validated.

    Validation simulates the test set with one fold, which is not representative of a much smaller test set.
    """
    if test_table is None or not folds.supports_selection:
        return None
    if test_table["observation"].nunique() < min(folds.observations_per_fold / 2, _MAX_REFINEMENT_OBSERVATIONS):
        return None
    observation_indices = pd.factorize(test_table["observation"])[0]
    unlabeled_rows = test_table.assign(label=UNKNOWN, group=observation_indices)
    return unlabeled_rows[observation_indices < _MAX_REFINEMENT_OBSERVATIONS]


def _predict_out_of_fold(model: Model, rows: pd.DataFrame, folds: ProbeFolds, heads: FoldHeads) -> Scores:
    logits, max_similarity = folds.predict(heads)
    class_ids = np.append(model.classes.ids, UNKNOWN)  # a target of UNKNOWN (-1) indexes the last entry
    validation_rows = rows[folds.is_validation].assign(label=class_ids[folds.targets])
    return Scores(
        logits=logits,
        closeness=max_similarity,
        origin=create_model_provenance(model),
        **get_row_arrays(validation_rows),
        **model.classes.to_arrays(),
    )
