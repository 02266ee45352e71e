"""A dry run of a plugin's method or loss, so that a violated contract is reported before training and not after."""

import copy

import torch
from torch import Tensor

from fungiclef.config.plugins import is_plugin
from fungiclef.errors import UserError, format_items
from fungiclef.models.classifier import Classifier
from fungiclef.models.model import Model
from fungiclef.runtime import Runtime
from fungiclef.training.losses import BatchCriterion, ClassificationLoss

_BATCH_SIZE = 3


def check_plugins(model: Model, runtime: Runtime) -> None:
    """Run a copy of the network on random images. Neither the model nor the random state changes.

    Raises:
        UserError: If an output has the wrong shape, or the method cannot support the run's settings.
    """
    config = model.config
    has_plugin_loss = is_plugin("train.loss", config.train.loss)
    if not has_plugin_loss and not is_plugin("model.method", config.model.method):
        return
    network = copy.deepcopy(model.network).to(runtime.device)
    loss = ClassificationLoss(config.train, len(model.classes)).to(runtime.device)
    image_size = config.data.image_size
    with torch.random.fork_rng([runtime.device] if runtime.is_cuda else []):
        pixels = torch.randint(256, (_BATCH_SIZE, 3, image_size, image_size), dtype=torch.uint8, device=runtime.device)
        metadata = torch.zeros(_BATCH_SIZE, sum(model.metadata_encoder.group_dims), device=runtime.device)
        labels = torch.arange(_BATCH_SIZE, device=runtime.device) % len(model.classes)
        logits = _check_prediction(model, network, network.normalize(pixels), metadata, runtime)
        if has_plugin_loss:
            losses = loss.loss_function(logits.float(), labels, loss.counts + 1, config.train)
            _check_shape(losses, (_BATCH_SIZE,), f"train.loss={config.train.loss} must return one loss per image")
        with runtime.autocast():
            total_loss = network.train()(pixels, metadata, BatchCriterion(loss, labels))
    _check_shape(total_loss, (), f"`loss` of model.method={config.model.method} must return a scalar")
    if not total_loss.requires_grad:
        raise UserError(f"The loss of model.method={config.model.method}, train.loss={config.train.loss} is detached.")
    # A fold that one rank trains alone is checked too, because a later fold may use all ranks.
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        total_loss.backward()
        _check_gradients(network, config.model.method)


@torch.no_grad()
def _check_prediction(model: Model, network: Classifier, images: Tensor, metadata: Tensor, runtime: Runtime) -> Tensor:
    """Check `predict`, and the `head` that a warm start fits. Return the logits."""
    method = f"model.method={model.config.model.method}"
    logits_shape = (_BATCH_SIZE, len(model.classes))
    with runtime.autocast():
        outputs = network.eval().predict(images, metadata)
    if not isinstance(outputs, tuple) or len(outputs) != 2:
        raise UserError(f"`predict` of {method} must return a tuple (logits, embeddings).")
    logits, embeddings = outputs
    _check_shape(logits, logits_shape, f"`predict` of {method} must return one logit per image and class")
    if embeddings.ndim != 2:
        raise UserError(f"The embeddings of {method} must have 2 dimensions, but have {tuple(embeddings.shape)}.")

    if model.config.train.warm_start and network.supports_prototypes:
        try:
            is_head_compatible = network.head(embeddings.float()).shape == logits_shape
        except (AttributeError, RuntimeError, TypeError):
            is_head_compatible = False
        if not is_head_compatible:
            raise UserError(
                f"train.warm_start fits `head`, but in {method} `head(embeddings)` does not return the logits. "
                "Set train.warm_start=false train.head_lr_factor=10."
            )
    return logits


def _check_shape(value: object, expected_shape: tuple[int, ...], requirement: str) -> None:
    actual = tuple(value.shape) if isinstance(value, Tensor) else type(value).__name__
    if actual != expected_shape:
        raise UserError(f"{requirement}, a tensor of shape {expected_shape} here, but returned {actual}.")


def _check_gradients(network: Classifier, method: str) -> None:
    """DDP waits for the gradient of every trainable parameter."""
    parameters = network.named_parameters()
    unused_names = [name for name, parameter in parameters if parameter.requires_grad and parameter.grad is None]
    if unused_names:
        raise UserError(
            f"The loss of model.method={method} does not use {format_items(unused_names)}, which several ranks "
            "require. Use these parameters, or set requires_grad=False on them in `build`."
        )
