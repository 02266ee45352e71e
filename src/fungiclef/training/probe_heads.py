"""Fitting a probe's whitening and heads on labeled embeddings."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fungiclef.config.schema import Config, ProbeConfig
from fungiclef.models.probe import BlendedHead, ClassVectorHead, Features, FeatureWhitener, KNNHead, ProjectionHead
from fungiclef.training.probe_data import CHUNK_SIZE, EmbeddingDataset, FeatureTransform

_MAX_IMAGES_PER_CLASS = 32  # for the kNN and linear heads, whose cost would otherwise grow with the dataset
_MAX_KNN_IMAGES = 16_384
_LINEAR_LOGIT_SCALE = 30.0
_LINEAR_L2_PENALTY = 1e-2
_LINEAR_MAX_ITERATIONS = 15
_LINEAR_HISTORY_SIZE = 5
_PROJECTION_LOGIT_SCALE = 10
_INFONCE_TEMPERATURE = 0.07
_REFINEMENT_OUTLIER_FRACTION = 0.25
_GENUS_PRIOR_WEIGHT = 2  # in images


@dataclass(frozen=True)
class WhiteningConfig:
    """Regularization of within-class covariance normalization (WCCN)."""

    shrinkage: float = 0.4
    """Interpolates the within-class covariance toward the identity. 1 disables whitening."""
    damping: float = 1
    """Attenuates the directions whose total variance is below this multiple of the mean, as they are mainly noise."""


class ScatterMatrices:
    """The within-class and between-class scatter of one L2-normalized feature."""

    def __init__(self, dataset: EmbeddingDataset, feature_name: str) -> None:
        def normalize_feature(features: Features) -> Tensor:
            return F.normalize(features[feature_name].float())

        dataset = dataset.select_features(feature_name)
        sample_weight = dataset.sample_weight
        class_weights = sample_weight.new_zeros(dataset.num_classes).index_add_(0, dataset.labels, sample_weight)
        class_means = dataset.compute_class_sums(normalize_feature) / class_weights[:, None].clamp_min(1e-9)
        self.mean = class_means[class_weights > 0].mean(0)  # (num_features,)

        class_offsets = (class_means - self.mean) * class_weights[:, None].sqrt()
        self.between_class = class_offsets.T @ class_offsets  # (num_features, num_features)
        self.within_class = torch.zeros_like(self.between_class)
        for chunk in dataset.iter_chunks():
            for view in range(dataset.num_views):
                residuals = normalize_feature(dataset.get_features(chunk, view)) - class_means[dataset.labels[chunk]]
                residuals *= sample_weight[chunk, None].sqrt()
                self.within_class.addmm_(residuals.T, residuals, alpha=1 / dataset.num_views)

    def create_whitener(self, config: WhiteningConfig, weight: float = 1) -> FeatureWhitener:
        """Return the map that suppresses within-class variation. `weight` is the feature's weight in the probe."""
        identity = torch.eye(len(self.mean), device=self.mean.device)
        covariance = torch.lerp(_scale_to_unit_variance(self.within_class), identity, config.shrinkage)
        whitening = torch.linalg.solve_triangular(torch.linalg.cholesky(covariance), identity, upper=False).T
        if config.damping:
            # A Wiener filter: a direction of variance v is scaled by v / (v + damping).
            total_scatter = self.within_class + self.between_class
            total_covariance = _scale_to_unit_variance(whitening.T @ total_scatter @ whitening)
            inverse = torch.cholesky_inverse(torch.linalg.cholesky(total_covariance + config.damping * identity))
            whitening = whitening - config.damping * whitening @ inverse
        return FeatureWhitener(mean=self.mean, whitening=whitening.contiguous(), weight=self.mean.new_tensor(weight))


def fit_prototype_head(dataset: EmbeddingDataset, whiteners: Mapping[str, FeatureWhitener]) -> BlendedHead:
    """Return a nearest-class-mean classifier on the whitened features. All other heads are added to it."""
    head = BlendedHead()
    head.features.update(whiteners)
    head.heads["prototypes"] = ClassVectorHead(vectors=F.normalize(_compute_whitened_class_sums(head, dataset)))
    return head


def refit_prototypes(head: BlendedHead, dataset: EmbeddingDataset) -> BlendedHead:
    """Return a head that has the prototypes of `dataset`, and shares the whitening and the other heads with `head`."""
    refitted = fit_prototype_head(dataset, {name: cast(FeatureWhitener, head.features[name]) for name in head.features})
    refitted.heads.update({name: module for name, module in head.heads.items() if name != "prototypes"})
    return refitted


def add_configured_heads(head: BlendedHead, dataset: EmbeddingDataset, config: Config, dtype: torch.dtype) -> None:
    """Fit the heads in `probe.heads` other than the prototypes, and add them to `head`."""
    if "projection" in config.probe.heads:
        concatenate_features = partial(head.concatenate_features, whiten=False)
        head.heads["projection"] = _fit_projection_head(dataset, concatenate_features, config, dtype)
    if "neighbours" in config.probe.heads:
        images_per_class = min(_MAX_IMAGES_PER_CLASS, max(1, _MAX_KNN_IMAGES // dataset.num_classes))
        subset = dataset.sample_per_class(images_per_class)
        head.heads["neighbours"] = KNNHead(
            embeddings=_compute_whitened_embeddings(head, subset),
            labels=subset.labels,
            num_classes=torch.tensor(dataset.num_classes),
        )
    if "linear" in config.probe.heads:
        subset = dataset.sample_per_class(_MAX_IMAGES_PER_CLASS)
        weight = _fit_logistic_regression(_compute_whitened_embeddings(head, subset), subset.labels, subset.num_classes)
        head.heads["linear"] = ClassVectorHead(vectors=weight)


def add_refined_prototypes(
    head: BlendedHead, train_set: EmbeddingDataset, unlabeled_set: EmbeddingDataset, logit_scale: float
) -> None:
    """Refine the prototypes by one step of soft k-means on unlabeled observations, and add the result to `head`.

    The observations with the lowest max prototype similarity are excluded, since many are of unknown species.

    Args:
        head: A head that was fitted on `train_set`.
        train_set: The labeled embeddings.
        unlabeled_set: Embeddings whose groups are observations. Their labels are ignored.
        logit_scale: Converts the cosine similarities to the prototypes into logits.
    """
    _, observation_indices, image_counts = unlabeled_set.groups.unique(return_inverse=True, return_counts=True)
    class_sums = _compute_whitened_class_sums(head, train_set)
    observation_means = class_sums.new_zeros(len(image_counts), class_sums.shape[1])
    max_similarity = class_sums.new_zeros(len(image_counts))
    for chunk in unlabeled_set.iter_chunks():
        features = unlabeled_set.get_features(chunk)
        indices = observation_indices[chunk]
        whitened = head.concatenate_features(features, whiten=True)
        observation_means.index_add_(0, indices, whitened / image_counts[indices, None])
        max_similarity.index_add_(0, indices, head(features)[1] / image_counts[indices])

    is_inlier = max_similarity >= max_similarity.quantile(_REFINEMENT_OUTLIER_FRACTION)
    is_untrained_class = ~class_sums.any(1)
    for means in observation_means[is_inlier].split(CHUNK_SIZE):
        logits = logit_scale * head.heads["prototypes"](means)
        assignments = logits.masked_fill(is_untrained_class, -torch.inf).softmax(1)  # (len(means), num_classes)
        class_sums += assignments.T @ means
    head.heads["refined prototypes"] = ClassVectorHead(vectors=F.normalize(class_sums))


def add_genus_prior(class_sums: Tensor, genus_indices: Tensor) -> Tensor:
    """Shrink each class's sum toward the mean prototype of its genus, and keep its norm.

    The mean counts as `_GENUS_PRIOR_WEIGHT` images, so it barely moves a class with many. It includes the class
    itself, or two classes with one image each could get the same prototype.

    Args:
        class_sums: The weighted sums of unit vectors, (num_classes, num_features). A row of zeros stays zero.
        genus_indices: (num_classes,)
    """
    prototypes = F.normalize(class_sums)
    norms = class_sums.norm(dim=1, keepdim=True)
    num_genera = int(genus_indices.max()) + 1
    genus_sums = prototypes.new_zeros(num_genera, prototypes.shape[1]).index_add_(0, genus_indices, prototypes)
    genus_sizes = prototypes.new_zeros(num_genera, 1).index_add_(0, genus_indices, (norms > 0).float())
    genus_means = genus_sums / genus_sizes.clamp_min(1)
    return norms * F.normalize(class_sums + _GENUS_PRIOR_WEIGHT * genus_means[genus_indices])


def _scale_to_unit_variance(covariance: Tensor) -> Tensor:
    return covariance / covariance.diagonal().mean().clamp_min(1e-6)


def _compute_whitened_class_sums(head: BlendedHead, dataset: EmbeddingDataset) -> Tensor:
    """Return the unnormalized prototypes, (num_classes, num_features). That of a class without images is zero."""
    class_sums = dataset.compute_class_sums(partial(head.concatenate_features, whiten=True))
    return class_sums if dataset.genus_indices is None else add_genus_prior(class_sums, dataset.genus_indices)


def _compute_whitened_embeddings(head: BlendedHead, dataset: EmbeddingDataset) -> Tensor:
    """Return unit vectors in float16, (num_images, num_features)."""
    whiten = partial(head.concatenate_features, whiten=True)
    return torch.cat([F.normalize(dataset.average_views(whiten, chunk)).half() for chunk in dataset.iter_chunks()])


def _fit_logistic_regression(embeddings: Tensor, labels: Tensor, num_classes: int) -> Tensor:
    """Fit a class-balanced logistic regression without a bias, and return its weight, (num_classes, num_features)."""
    weight = torch.zeros(num_classes, embeddings.shape[1], device=embeddings.device, requires_grad=True)
    class_weights = 1 / torch.bincount(labels, minlength=num_classes).clamp_min(1)
    class_weights /= class_weights[labels].sum()
    optimizer = torch.optim.LBFGS(
        [weight], max_iter=_LINEAR_MAX_ITERATIONS, history_size=_LINEAR_HISTORY_SIZE, line_search_fn="strong_wolfe"
    )

    def closure() -> float:
        optimizer.zero_grad()
        penalty = _LINEAR_L2_PENALTY * weight.square().sum() / num_classes
        penalty.backward()
        total_loss = penalty.item()
        for chunk_embeddings, chunk_labels in zip(embeddings.split(CHUNK_SIZE), labels.split(CHUNK_SIZE), strict=True):
            logits = _LINEAR_LOGIT_SCALE * chunk_embeddings.float() @ weight.T
            loss = F.cross_entropy(logits, chunk_labels, class_weights, reduction="sum")
            loss.backward()
            total_loss += loss.item()
        return total_loss

    optimizer.step(closure)
    return weight.detach()


def _fit_projection_head(
    dataset: EmbeddingDataset, concatenate_features: FeatureTransform, config: Config, dtype: torch.dtype
) -> ProjectionHead:
    """Train a projection after the FungiCLEF 2025 winner's, and compute the class prototypes in its output space."""
    device = dataset.labels.device
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        torch.manual_seed(config.train.seed)
        projection = _train_projection(dataset, concatenate_features, config.probe, dtype)
    class_sums = dataset.compute_class_sums(lambda features: projection.project(concatenate_features(features)))
    projection.register_buffer("prototypes", F.normalize(class_sums))
    return projection


@torch.enable_grad()
def _train_projection(
    dataset: EmbeddingDataset, concatenate_features: FeatureTransform, config: ProbeConfig, dtype: torch.dtype
) -> ProjectionHead:
    """Train a two-layer MLP under a cosine classifier, which is then discarded."""
    device = dataset.labels.device
    in_features = sum(values.shape[2] for values in dataset.embeddings.values())
    hidden_layer = nn.Linear(in_features, config.projection_hidden, device=device)
    output_layer = nn.Linear(config.projection_hidden, config.projection_width, device=device)
    parameters: dict[str, Tensor] = {
        "hidden_weight": hidden_layer.weight,
        "hidden_bias": hidden_layer.bias,
        "output_weight": output_layer.weight,
        "output_bias": output_layer.bias,
    }
    projection = ProjectionHead(**parameters)
    class_vectors = nn.Parameter(0.02 * torch.randn(dataset.num_classes, config.projection_width, device=device))
    optimizer = torch.optim.AdamW([*parameters.values(), class_vectors], config.projection_lr, fused=True)

    permutations = (torch.randperm(len(dataset), device=device) for _ in range(config.projection_epochs))
    batches = (indices for permutation in permutations for indices in permutation.split(config.projection_batch_size))
    for indices in islice(batches, config.projection_max_updates):
        labels = dataset.labels[indices]
        views = torch.randint_like(indices, dataset.num_views)
        inputs = F.dropout(concatenate_features(dataset.get_features(indices, views)), config.projection_dropout)
        with torch.autocast(device.type, torch.bfloat16, enabled=dtype == torch.bfloat16):  # fp16 would need a scaler
            projected = projection.project(inputs)
            similarities = projected @ F.normalize(class_vectors).T
        losses = F.cross_entropy(_PROJECTION_LOGIT_SCALE * similarities.float(), labels, reduction="none")
        if config.projection_infonce:
            losses = losses + config.projection_infonce * _infonce_loss(projected, labels)
        optimizer.zero_grad()
        (dataset.sample_weight[indices] * losses).mean().backward()
        optimizer.step()
    return ProjectionHead(**{name: parameter.detach() for name, parameter in parameters.items()})


def _infonce_loss(embeddings: Tensor, labels: Tensor) -> Tensor:
    """Compute the supervised InfoNCE loss, (batch_size,). It is 0 for an image without a positive in the batch."""
    is_diagonal = torch.eye(len(labels), dtype=torch.bool, device=labels.device)
    logits = (embeddings @ embeddings.T / _INFONCE_TEMPERATURE).masked_fill(is_diagonal, -1e4)
    is_positive = (labels[:, None] == labels) & ~is_diagonal
    return -(logits.log_softmax(1) * is_positive).sum(1) / is_positive.sum(1).clamp_min(1)
