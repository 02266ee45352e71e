"""`Classifier`: a backbone with a linear head. It is the `plain` method and the base class of every other method."""

from collections.abc import Sequence
from functools import cached_property
from types import FunctionType
from typing import Any, ClassVar, Protocol, cast

import pandas as pd
import torch
from torch import Tensor, nn

from fungiclef.class_index import Classes
from fungiclef.errors import UserError
from fungiclef.models.backbones import Backbone
from fungiclef.models.heads import LinearHead, create_metadata_head

_ADAPTER_PREFIX = "logit_adapter."


class Criterion(Protocol):
    """The run's classification loss, bound to the labels and the mixup coefficients of the current batch."""

    @property
    def labels(self) -> Tensor:
        """Class indices of shape `(batch_size,)`, negative for unknown species."""

    def __call__(self, logits: Tensor) -> Tensor:
        """Return the scalar loss of `logits`, which has shape `(batch_size, num_classes)`."""


class LogitAdapter(LinearHead):
    """Computes `scale * logits + linear(embeddings)`, to adjust a trained head of any architecture."""

    scale: Tensor

    def __init__(self, in_features: int, num_classes: int) -> None:
        super().__init__(in_features, num_classes)
        nn.init.zeros_(self.weight)
        self.register_buffer("scale", torch.ones(()))


class Classifier(nn.Module):
    """A backbone and a classification head.

    A method overrides `build` to create its layers, `embed` to change the features, `predict` to add test-time
    views, and `loss` to add loss terms or training views. These hooks take normalized `images` of shape
    `(batch_size, 3, height, width)` and encoded `metadata` of shape `(batch_size, sum(metadata_dims))`.

    Args:
        backbone: The feature extractor.
        classes: One class per logit.
        metadata_dims: Number of values in each metadata group. Empty if the model uses no metadata.
        options: The config's `model.method_options`, which override `defaults`.

    Attributes:
        defaults: The method's options and their default values, of any JSON type.
        views_per_photo: Backbone forward passes per training image, for estimates of the training time.
        supports_prototypes: Whether `train.warm_start` and `train.prototype_blend` can use the embeddings. They cannot
            if those pass through untrained layers, or have too many features to whiten.
    """

    defaults: ClassVar[dict[str, Any]] = {}
    views_per_photo: ClassVar[int] = 1
    supports_prototypes: ClassVar[bool] = True
    head: nn.Module
    logit_adapter: LogitAdapter | None
    mean: Tensor
    std: Tensor

    def __init__(
        self, backbone: Backbone, classes: Classes, metadata_dims: Sequence[int], options: dict[str, Any]
    ) -> None:
        super().__init__()
        _validate_options(options, self.defaults)
        self.backbone = backbone
        self.num_classes = len(classes)
        self._classes = classes
        self.options = self.defaults | options
        for name in ("mean", "std"):
            # Not in the state dict, so it needs real values even if the model is built on the meta device.
            statistic = 255 * torch.tensor(backbone.model_args[name], device="cpu").view(3, 1, 1)
            self.register_buffer(name, statistic, persistent=False)
        self.metadata_head = None
        if metadata_dims and backbone.model_args.get("metadata_head", not backbone.accepts_metadata):
            self.metadata_head = create_metadata_head(metadata_dims, self.num_classes)
        self.logit_adapter = None
        self.register_load_state_dict_pre_hook(_create_stored_adapter)
        self.build()

    @cached_property
    def class_table(self) -> pd.DataFrame:
        """One row per logit, with the columns `class_id`, `species`, `genus` and `family`, among others."""
        return self._classes.to_table()

    @property
    def has_linear_head(self) -> bool:
        """Whether the logits are those of `head`, and that is a plain linear layer."""
        return type(getattr(self, "head", None)) is LinearHead and type(self).predict is Classifier.predict

    @classmethod
    def overrides_only_loss(cls) -> bool:
        """Return True if the method's network and predictions are those of `Classifier`."""
        members = {name: getattr(Classifier, name) for name in dir(Classifier) if name != "loss"}
        functions = {name: member for name, member in members.items() if isinstance(member, FunctionType | property)}
        return all(getattr(cls, name) is function for name, function in functions.items())

    def forward(self, pixels: Tensor, metadata: Tensor, criterion: Criterion) -> Tensor:
        """Return the training loss of uint8 `pixels`. It is computed here because DDP tracks only `forward`."""
        return self.loss(self.normalize(pixels), metadata, criterion)

    def normalize(self, pixels: Tensor) -> Tensor:
        """Convert uint8 `pixels` of shape `(batch_size, 3, height, width)` to the backbone's input."""
        return (pixels.to(torch.float32, memory_format=torch.channels_last) - self.mean) / self.std

    def build(self) -> None:
        """Create `head` and any other layers."""
        self.head = LinearHead(self.backbone.num_features, self.num_classes)

    def embed(self, images: Tensor, metadata: Tensor) -> Tensor:
        """Return the input of `head`, of shape `(batch_size, num_features)`."""
        return self.backbone(images, metadata)

    def predict(self, images: Tensor, metadata: Tensor) -> tuple[Tensor, Tensor]:
        """Return the logits, of shape `(batch_size, num_classes)`, and the embeddings."""
        embeddings = self.embed(images, metadata)
        return self.add_metadata_logits(self.head(embeddings), metadata), embeddings

    def loss(self, images: Tensor, metadata: Tensor, criterion: Criterion) -> Tensor:
        """Return the scalar training loss."""
        logits, _ = self.predict(images, metadata)
        return criterion(logits)

    def infer(self, images: Tensor, metadata: Tensor) -> tuple[Tensor, Tensor]:
        """Return the result of `predict`, with the adjustments that were fitted after training."""
        logits, embeddings = self.predict(images, metadata)
        adapter = self.logit_adapter
        if adapter is None:
            return logits, embeddings
        # Only the image's logits are scaled, as when a linear head's weights are.
        metadata_logits = self.add_metadata_logits(torch.zeros_like(logits, dtype=torch.float32), metadata)
        return torch.lerp(metadata_logits, logits.float(), adapter.scale) + adapter(embeddings), embeddings

    def add_metadata_logits(self, logits: Tensor, metadata: Tensor) -> Tensor:
        """Add the metadata head's logits: Bayes' rule, if image and metadata are independent given the class."""
        return logits if self.metadata_head is None else logits + self.metadata_head(metadata)

    def add_to_logits(self, class_indices: Tensor, weight: Tensor, bias: Tensor) -> None:
        """Make `infer` add `embeddings @ weight.T + bias` to the logits of `class_indices`."""
        self._get_output_layer(weight.shape[1]).add_to_classes(class_indices, weight, bias)

    @torch.no_grad()
    def blend_logits(self, weight: Tensor, bias: Tensor, fraction: float) -> None:
        """Interpolate the image's logits toward `embeddings @ weight.T + bias`, by `fraction`."""
        layer = self._get_output_layer(weight.shape[1])
        layer.weight.copy_(weight.to(layer.weight).lerp(layer.weight, 1 - fraction))
        layer.bias.copy_(bias.to(layer.bias).lerp(layer.bias, 1 - fraction))
        if isinstance(layer, LogitAdapter):
            layer.scale *= 1 - fraction

    def _get_output_layer(self, num_features: int) -> LinearHead:
        """Return the linear layer that adjustments are written to: `head` if possible, else the adapter."""
        if self.has_linear_head:
            return cast(LinearHead, self.head)
        if self.logit_adapter is None:
            self.logit_adapter = LogitAdapter(num_features, self.num_classes).to(self.mean.device)
        return self.logit_adapter


class MapClassifier(Classifier):
    """Base class of the methods that read a CNN's last feature map, through `backbone.forward_features`.

    Attributes:
        num_channels: Number of channels in that feature map.
    """

    def __init__(
        self, backbone: Backbone, classes: Classes, metadata_dims: Sequence[int], options: dict[str, Any]
    ) -> None:
        network = backbone.network
        if backbone.accepts_metadata or hasattr(network, "patch_embed") or isinstance(network, nn.Sequential):
            raise UserError(
                f"This model.method requires a convolutional timm model.backbone, but got a {type(network).__name__}."
            )
        # timm's head, which may keep a norm or a hidden layer, is skipped, and DDP would wait for its gradients.
        unused_prefixes: tuple[str, ...] = ("head.", "pre_logits.")
        if backbone.num_features != network.num_features:  # as in MobileNet, whose last convolution follows pooling
            unused_prefixes += ("conv_head.", "norm_head.")
        for name, parameter in network.named_parameters():
            if name.startswith(unused_prefixes):
                parameter.requires_grad_(False)
        self.num_channels: int = network.num_features  # `build` reads it during `super().__init__`
        super().__init__(backbone, classes, metadata_dims, options)


def remove_adapter(state_dict: dict[str, Tensor]) -> dict[str, Tensor]:
    """Return `state_dict` without the adapter, which further training would invalidate."""
    return {name: tensor for name, tensor in state_dict.items() if not name.startswith(_ADAPTER_PREFIX)}


def _create_stored_adapter(network: Classifier, state_dict: dict[str, Tensor], prefix: str, *_: object) -> None:
    """Create the adapter before its weights are loaded. Only they tell the size of a method's embeddings."""
    weight = state_dict.get(f"{prefix}{_ADAPTER_PREFIX}weight")
    if weight is not None and network.logit_adapter is None:
        network.logit_adapter = LogitAdapter(weight.shape[1], network.num_classes).to(network.mean.device)


def _validate_options(options: dict[str, Any], defaults: dict[str, Any]) -> None:
    for name, value in options.items():
        if name not in defaults:
            raise UserError(
                f"Unknown option model.method_options.{name}. "
                f"Valid options of this method: {', '.join(defaults) or 'none'}."
            )
        if isinstance(defaults[name], int | float) and not isinstance(value, int | float):
            raise UserError(f"model.method_options.{name}={value} must have the type of its default, {defaults[name]}.")
