"""Fitting a fine-tuned model's head outside the training loop: from prototypes, and for withheld classes."""

from dataclasses import replace

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fungiclef.class_index import UNKNOWN
from fungiclef.errors import UserError
from fungiclef.inference.embed import extract_embeddings
from fungiclef.inference.predict import predict_scores
from fungiclef.models.backbones import OUTPUT_FEATURE
from fungiclef.models.heads import LinearHead
from fungiclef.models.model import Model
from fungiclef.runtime import Runtime
from fungiclef.training.batches import create_image_reader, create_validation_options
from fungiclef.training.datasets import TrainingSplits
from fungiclef.training.probe_data import EmbeddingDataset
from fungiclef.training.probe_heads import ScatterMatrices, WhiteningConfig, fit_prototype_head
from fungiclef.training.signals import StopPredicate

_MAX_PROTOTYPE_IMAGES = 50_000
_MIN_PROTOTYPE_IMAGES_PER_CLASS = 4
_NORM_SAMPLE_COUNT = 4096
_PROTOTYPE_WHITENING = WhiteningConfig(shrinkage=0.5, damping=0)
_PROTOTYPE_LOGIT_SCALE = 10

_DISTILLATION_STEPS = 500
_DISTILLATION_BATCH_SIZE = 256
_DISTILLATION_LR_PER_RMS = 0.1
_MIN_PARAMETER_RMS = 0.01  # for parameters that start at 0

_IMAGES_PER_TRAINED_CLASS = 4  # these serve only as negatives for the withheld classes
_IMAGES_PER_WITHHELD_CLASS = 64
_WITHHELD_L2_PENALTY = 1e-3
_WITHHELD_MAX_ITERATIONS = 50


def check_prototype_support(model: Model) -> None:
    """Raise a UserError if the config uses class prototypes, and the method's embeddings cannot give any."""
    config = model.config
    settings = [f"train.{name}" for name in ("warm_start", "prototype_blend") if getattr(config.train, name)]
    if settings and not model.network.supports_prototypes:
        raise UserError(
            f"{' and '.join(settings)} cannot be used with model.method={config.model.method}. "
            "Set train.warm_start=false train.prototype_blend=0 train.head_lr_factor=10."
        )


def init_head_from_prototypes(
    model: Model, train_table: pd.DataFrame, runtime: Runtime, should_stop: StopPredicate | None = None
) -> None:
    """Make the head a classifier by whitened class prototypes (`train.warm_start`), so that a few epochs suffice."""
    dataset = _embed_training_sample(model, train_table, runtime, should_stop)
    weight, bias = compute_prototype_weights(dataset)
    head = model.network.head
    if type(head) is LinearHead:
        head.load_state_dict({"weight": weight, "bias": bias})
    else:
        distill_linear_classifier(head.to(runtime.device), dataset.get_features()[OUTPUT_FEATURE], weight, bias)


@torch.no_grad()
def blend_head_with_prototypes(model: Model, train_table: pd.DataFrame, runtime: Runtime) -> None:
    """Interpolate the trained head toward the prototypes by `train.prototype_blend`.

    A trained head overfits the rare classes, whereas prototypes treat all classes equally.
    """
    weight, bias = compute_prototype_weights(_embed_training_sample(model, train_table, runtime))
    model.network.blend_logits(weight, bias, model.config.train.prototype_blend)


@torch.enable_grad()
def distill_linear_classifier(head: nn.Module, embeddings: Tensor, weight: Tensor, bias: Tensor) -> None:
    """Train `head`, which may be any module, to reproduce the class probabilities of a linear layer.

    Args:
        head: Maps embeddings to logits.
        embeddings: (num_images, num_features).
        weight: (num_classes, num_features).
        bias: (num_classes,).
    """
    parameters = [parameter for parameter in head.parameters() if parameter.requires_grad]
    # Adam's step is independent of the gradient's scale, so it must follow that of each parameter.
    rms_values = [max(parameter.detach().square().mean().sqrt().item(), _MIN_PARAMETER_RMS) for parameter in parameters]
    groups = [
        {"params": [parameter], "lr": _DISTILLATION_LR_PER_RMS * rms}
        for parameter, rms in zip(parameters, rms_values, strict=True)
    ]
    if not groups:
        return
    optimizer = torch.optim.Adam(groups, fused=True)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, _DISTILLATION_STEPS)
    head.train()
    for _ in range(_DISTILLATION_STEPS):
        batch = embeddings[torch.randint(len(embeddings), (_DISTILLATION_BATCH_SIZE,))].float()
        targets = F.linear(batch, weight, bias).softmax(1)
        F.cross_entropy(head(batch), targets).backward()
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()


def _embed_training_sample(
    model: Model, train_table: pd.DataFrame, runtime: Runtime, should_stop: StopPredicate | None = None
) -> EmbeddingDataset:
    num_classes = len(model.classes)
    images_per_class = max(_MIN_PROTOTYPE_IMAGES_PER_CLASS, _MAX_PROTOTYPE_IMAGES // num_classes)
    sample = _sample_per_class(train_table, images_per_class).sort_index()
    read_image = create_image_reader(model.config)  # fills the training cache, so that no image is decoded twice
    rows, embeddings = extract_embeddings(model, sample, runtime, should_stop=should_stop, read_image=read_image)
    return EmbeddingDataset.from_arrays(
        embeddings={OUTPUT_FEATURE: embeddings[:, None]},
        labels=model.classes.index.encode_labels(rows["label"].to_numpy()),
        groups=rows["group"].to_numpy(),
        num_classes=num_classes,
        device=runtime.device,
    )


def compute_prototype_weights(dataset: EmbeddingDataset) -> tuple[Tensor, Tensor]:
    """Approximate a whitened prototype classifier by a linear layer, replacing its two L2 norms by their means.

    Returns:
        The weight (num_classes, num_features) and the bias (num_classes,).
    """
    whitener = ScatterMatrices(dataset, OUTPUT_FEATURE).create_whitener(_PROTOTYPE_WHITENING)
    prototypes = fit_prototype_head(dataset, {OUTPUT_FEATURE: whitener}).heads["prototypes"].get_buffer("vectors")
    stride = max(1, len(dataset) // _NORM_SAMPLE_COUNT)
    embeddings = dataset.get_features(slice(None, None, stride))[OUTPUT_FEATURE].float()
    whitened = (F.normalize(embeddings) - whitener.mean) @ whitener.whitening
    weight = _PROTOTYPE_LOGIT_SCALE * prototypes @ whitener.whitening.T / whitened.norm(dim=1).mean()
    bias = -weight @ whitener.mean
    return weight / embeddings.norm(dim=1).mean(), bias


def fit_withheld_classes(model: Model, splits: TrainingSplits, runtime: Runtime) -> None:
    """Fit the head's rows for the classes that were withheld to give validation unknown species.

    The logits of all other classes are unchanged, so the validation scores remain valid.
    """
    negatives = _sample_per_class(splits.train, _IMAGES_PER_TRAINED_CLASS)
    positives = _sample_per_class(splits.withheld, _IMAGES_PER_WITHHELD_CLASS)
    sample = pd.concat([negatives, positives], ignore_index=True)
    unmasked_model = replace(model, classes=model.classes.with_counts(sample))  # a count of 0 masks a class's logit
    options = replace(create_validation_options(model.config), embeddings=True)
    scores = predict_scores([unmasked_model], sample, runtime, options)
    assert scores.labels is not None and scores.embeddings is not None
    withheld_indices = torch.tensor(scores.class_index.encode_labels(np.unique(splits.withheld["label"])))
    weight, bias = _fit_logit_residuals(
        embeddings=torch.tensor(scores.embeddings).float(),
        logits=torch.tensor(scores.logits),
        labels=torch.tensor(scores.class_index.encode_labels(scores.labels)),
        withheld_indices=withheld_indices,
    )
    device = runtime.device
    model.network.add_to_logits(withheld_indices.to(device), weight.to(device), bias.to(device))


def _sample_per_class(table: pd.DataFrame, max_count: int) -> pd.DataFrame:
    """Return a deterministic random sample of at most `max_count` rows of each known class."""
    known_rows = table[table["label"] != UNKNOWN]
    return known_rows.sample(frac=1, random_state=0).groupby("label").head(max_count)


def _fit_logit_residuals(
    embeddings: Tensor, logits: Tensor, labels: Tensor, withheld_indices: Tensor
) -> tuple[Tensor, Tensor]:
    """Fit a multinomial logistic regression of the withheld classes against the trained classes, pooled into one.

    Args:
        embeddings: (num_images, num_features).
        logits: (num_images, num_classes).
        labels: Class indices, (num_images,).
        withheld_indices: (num_withheld,).

    Returns:
        The weight (num_withheld, num_features) and the bias (num_withheld,) to add to the head.
    """
    num_withheld = len(withheld_indices)
    # The target logit of a training image is inflated, so every image's pooled logit excludes its target.
    negative_logits = logits.scatter(1, labels[:, None], -torch.inf).index_fill(1, withheld_indices, -torch.inf)
    pooled_logit = negative_logits.logsumexp(1, keepdim=True)
    is_withheld_class = labels[:, None] == withheld_indices  # (num_images, num_withheld)
    targets = torch.where(is_withheld_class.any(1), is_withheld_class.int().argmax(1), num_withheld)
    sample_weight = 1 / torch.bincount(labels)[labels]
    mean = embeddings.mean(0)
    scale = embeddings.std(0).norm()
    inputs = (embeddings - mean) / scale

    weight = torch.zeros(num_withheld, embeddings.shape[1], requires_grad=True)
    bias = torch.zeros(num_withheld, requires_grad=True)
    optimizer = torch.optim.LBFGS([weight, bias], max_iter=_WITHHELD_MAX_ITERATIONS, line_search_fn="strong_wolfe")

    def closure() -> Tensor:
        optimizer.zero_grad()
        withheld_logits = logits[:, withheld_indices] + inputs @ weight.T + bias
        losses = F.cross_entropy(torch.cat([withheld_logits, pooled_logit], 1), targets, reduction="none")
        loss = sample_weight @ losses + _WITHHELD_L2_PENALTY * weight.square().sum()
        loss.backward()
        return loss

    optimizer.step(closure)
    unscaled_weight = weight.detach() / scale
    return unscaled_weight, bias.detach() - unscaled_weight @ mean
