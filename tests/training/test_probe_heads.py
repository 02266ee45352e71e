"""Whitening, heads and model selection, on synthetic embeddings."""

import numpy as np
import pandas as pd
import pytest
import torch
import torch.nn.functional as F

from fungiclef.training import probe_data, probe_fit
from fungiclef.training.head_init import compute_prototype_weights
from fungiclef.training.probe_data import EmbeddingDataset, ProbeFolds
from fungiclef.training.probe_heads import (
    WhiteningConfig,
    add_configured_heads,
    add_genus_prior,
    add_refined_prototypes,
)
from fungiclef.training.probe_selection import (
    FeatureSelection,
    HeadSelection,
    select_features,
    select_genus_prior,
    select_heads,
)
from support import CPU_RUNTIME, create_tiny_config

ALL_HEADS_OVERRIDES = (
    "probe.heads=[prototypes,projection,neighbours,linear]",
    "probe.projection_hidden=64",
    "probe.projection_width=32",
    "probe.projection_batch_size=32",
)
STRONG_WHITENING = WhiteningConfig(shrinkage=0.02, damping=0)


def create_clusters(seed, num_images=160, num_classes=8):
    """Return embeddings whose `output` separates the classes only in low-variance directions, plus pure `noise`."""
    rng = np.random.default_rng(seed)
    labels = np.arange(num_images) % num_classes
    is_informative = np.arange(16) >= 4
    class_means = np.random.default_rng(0).normal(0, 0.5, (num_classes, 16)) * is_informative
    output = 20 + class_means[labels] + rng.normal(0, np.where(is_informative, 0.3, 4), (num_images, 16))
    embeddings = {"noise": rng.normal(size=(num_images, 1, 8)), "output": output[:, None]}
    return EmbeddingDataset.from_arrays(embeddings, labels, np.arange(num_images), num_classes, CPU_RUNTIME.device)


def fit_head(dataset, *overrides, whitening=STRONG_WHITENING):
    dataset = dataset.select_features("output")
    head = FeatureSelection({"output": 1}, whitening).fit_prototypes(dataset)
    add_configured_heads(head, dataset, create_tiny_config(*overrides), torch.float32)
    return head


def compute_accuracy(scores, dataset):
    return (scores.argmax(1) == dataset.labels).float().mean()


def create_fold_rows(dataset):
    indices = np.arange(len(dataset))
    return pd.DataFrame({"fold": indices % 3, "observation": indices})


@pytest.mark.parametrize("infonce_weight", [0, 1])
def test_every_head_classifies_clusters(infonce_weight):
    overrides = ("probe.projection_dropout=0", "probe.projection_lr=0.02", f"probe.projection_infonce={infonce_weight}")
    head = fit_head(create_clusters(1), *ALL_HEADS_OVERRIDES, *overrides)
    test_set = create_clusters(2)
    assert len(head.heads) == 4
    for name in head.heads:
        assert compute_accuracy(head.compute_scores(name, test_set.get_features()), test_set) > 0.8


def test_prototypes_without_whitening_miss_low_variance_directions():
    head = fit_head(create_clusters(1), whitening=WhiteningConfig(shrinkage=1, damping=0))
    test_set = create_clusters(2)
    assert compute_accuracy(head.compute_scores("prototypes", test_set.get_features()), test_set) < 0.7


def test_prototype_weights_approximate_whitened_prototypes():
    train_set = create_clusters(1).select_features("output")
    features = create_clusters(2).get_features()
    head = fit_head(train_set, whitening=WhiteningConfig(shrinkage=0.5, damping=0))
    expected = head.compute_scores("prototypes", features).argmax(1)
    logits = F.linear(features["output"].float(), *compute_prototype_weights(train_set))
    assert (logits.argmax(1) == expected).float().mean() > 0.9


def test_fit_is_independent_of_chunk_size(monkeypatch):
    train_set = create_clusters(1)
    expected = fit_head(train_set).state_dict()
    monkeypatch.setattr(probe_data, "CHUNK_SIZE", 7)
    torch.testing.assert_close(fit_head(train_set).state_dict(), expected, atol=1e-3, rtol=1e-3)


def test_selection_finds_informative_feature_and_its_whitening():
    dataset = create_clusters(1)
    selection = select_features(dataset, create_fold_rows(dataset), fallback=["noise"])
    assert selection.weights == {"output": 1}
    assert selection.whitening.shrinkage == 0.1


def test_one_image_per_class_is_classified_correctly():
    dataset = create_clusters(1, num_images=8)
    head = fit_head(dataset, *ALL_HEADS_OVERRIDES, whitening=WhiteningConfig())
    folds = ProbeFolds(dataset, create_fold_rows(dataset))
    head.set_head_weights(select_heads(folds, {}, ["prototypes", "projection"], allow_refinement=False).weights)
    logits, max_similarity = head(dataset.get_features())
    assert (folds.targets == -1).all()
    assert compute_accuracy(logits, dataset) == 1
    assert max_similarity.isfinite().all()


def test_refinement_improves_accuracy_and_keeps_max_similarity():
    train_set = create_clusters(1, num_images=24).select_features("output")
    test_set = create_clusters(2)
    head = fit_head(train_set)
    logits, max_similarity = head(test_set.get_features())
    add_refined_prototypes(head, train_set, test_set, logit_scale=20)
    head.set_head_weights({"refined prototypes": 1})
    refined_logits, refined_max_similarity = head(test_set.get_features())
    assert compute_accuracy(refined_logits, test_set) > compute_accuracy(logits, test_set)
    assert torch.equal(refined_max_similarity, max_similarity)


def test_refinement_skips_tiny_test_table():
    dataset = create_clusters(1)
    folds = ProbeFolds(dataset, create_fold_rows(dataset))
    test_table = pd.DataFrame({"observation": np.arange(60)})
    assert len(probe_fit._select_refinement_rows(test_table, folds)) == 60
    assert probe_fit._select_refinement_rows(test_table[:1], folds) is None


def create_genus_clusters(num_genera=40, species_per_genus=4):
    """Return three noisy images per species, whose means are close within a genus, and each species' genus."""
    rng = np.random.default_rng(0)
    genus_indices = np.arange(num_genera).repeat(species_per_genus)
    class_means = rng.normal(size=(num_genera, 32))[genus_indices] + rng.normal(0, 0.5, (len(genus_indices), 32))
    labels = np.arange(len(class_means)).repeat(3)
    embeddings = {"output": (class_means[labels] + rng.normal(0, 1.3, (len(labels), 32)))[:, None]}
    groups = np.arange(len(labels))
    dataset = EmbeddingDataset.from_arrays(embeddings, labels, groups, len(class_means), CPU_RUNTIME.device)
    return dataset, [f"Genus{index}" for index in genus_indices]


@pytest.mark.parametrize("refinement_scale", [None, 10])
def test_genus_prior_is_selected_only_if_it_helps(refinement_scale):
    dataset, genera = create_genus_clusters()
    folds = ProbeFolds(dataset, create_fold_rows(dataset))
    heads = {fold: fit_head(train_set, whitening=WhiteningConfig()) for fold, train_set in folds.train_sets.items()}
    for fold, head in heads.items():
        add_refined_prototypes(head, folds.train_sets[fold], folds.get_unlabeled_set(fold), logit_scale=10)
    baseline = HeadSelection({"refined prototypes" if refinement_scale else "prototypes": 10}, refinement_scale)
    baseline_logits, _ = folds.predict(heads)
    shuffled_genera = np.random.default_rng(0).permutation(genera).tolist()

    selection = select_genus_prior(folds, heads, baseline, genera)
    assert (selection.has_genus_prior, selection.refinement_scale) == (True, refinement_scale)
    assert select_genus_prior(folds, heads, baseline, shuffled_genera) == baseline
    assert select_genus_prior(folds, heads, baseline, [""] * len(genera)) == baseline
    assert np.array_equal(folds.predict(heads)[0], baseline_logits)


def test_classes_without_a_genus_are_unrelated():
    dataset = create_clusters(1, num_classes=4)
    assert dataset.with_genera(["", "A", "", "A"]).genus_indices.tolist() == [0, 1, 2, 1]


def test_genus_prior_moves_rare_classes_and_keeps_them_distinct():
    class_sums = torch.diag(torch.tensor([1.0, 1, 100, 1, 0, 3]))
    shrunk = add_genus_prior(class_sums, genus_indices=torch.tensor([0, 0, 1, 1, 1, 2]))
    prototypes = F.normalize(shrunk)
    torch.testing.assert_close(shrunk.norm(dim=1), class_sums.norm(dim=1))
    torch.testing.assert_close(shrunk[4:], class_sums[4:])
    torch.testing.assert_close(prototypes[:2, :2], F.normalize(torch.tensor([[2.0, 1], [1, 2]])))
    assert prototypes[2, 3] < 0.01 < 0.4 < prototypes[3, 2]
