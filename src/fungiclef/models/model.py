"""`Model`: a network with the config, classes and metadata encoder that define its inputs and outputs."""

import zlib
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np
import torch
from torch import Tensor

from fungiclef.class_index import Classes, ClassIndex
from fungiclef.config.plugins import get_plugin_file, is_plugin
from fungiclef.config.schema import Config
from fungiclef.data.metadata import MetadataEncoder
from fungiclef.errors import get_registered
from fungiclef.io import compute_digest
from fungiclef.models.backbones import create_backbone
from fungiclef.models.classifier import Classifier
from fungiclef.models.hub import ModelArgs
from fungiclef.models.methods import METHODS
from fungiclef.models.probe import Probe
from fungiclef.models.serialization import to_byte_array


@dataclass(frozen=True)
class MethodPlugin:
    """What a checkpoint records about a plugin's method. It is never used to import code."""

    filename: str | None
    """The name of the plugin's file, or None for a notebook or a script."""
    overrides_only_loss: bool
    """Whether the model can be loaded as a plain `Classifier`."""


@dataclass
class Model:
    """A network and everything that is needed to prepare its inputs and to interpret its outputs.

    Attributes:
        embedding_key: The key of a frozen backbone in the embedding cache. None disables caching.
        reference: The serialized kNN reference bank and calibration of `inference/reference.py`.
        optimized_networks: Cache of `optimize_for_inference` results. None while the weights may still change.
        output_indices: For each of `classes`, the index of its logit. None if the two orders are equal.
        plugin: Set if a plugin defines the method.
    """

    network: Classifier
    config: Config
    classes: Classes
    metadata_encoder: MetadataEncoder
    embedding_key: str | None = None
    reference: dict[str, Tensor] = field(default_factory=dict)
    optimized_networks: dict[object, Classifier] | None = None
    output_indices: np.ndarray | None = None
    plugin: MethodPlugin | None = None

    def compute_embedding_key(self) -> str:
        """Return a digest of the weights and the settings that the embeddings depend on."""
        checksum = 0
        for name, tensor in self.network.state_dict().items():
            if not name.startswith(("head.", "metadata_head.")):
                checksum = zlib.crc32(to_byte_array(tensor), checksum)
        config = self.config.model
        model_args = self.network.backbone.model_args
        return compute_digest(checksum, model_args, config.method, config.class_tokens, config.output_stride)

    def align_classes(self, target: ClassIndex, source: object) -> Self:
        """Return a model with the same network, in the class order and numbering of `target`.

        The outputs are permuted rather than the weights, because only a method knows its per-class parameters.

        Raises:
            UserError: If the species differ. The message refers to this model as `source`.
        """
        if self.classes.index == target:
            return self
        permutation = target.find_permutation(self.classes.index, source)
        reference = dict(self.reference)
        if "columns" in reference:  # the stored key of the reference images' class indices
            inverse_permutation = torch.tensor(np.argsort(permutation), dtype=torch.int32)
            reference["columns"] = inverse_permutation[reference["columns"]]
        output_indices = permutation if self.output_indices is None else self.output_indices[permutation]
        is_network_order = np.array_equal(output_indices, np.arange(len(target)))
        return replace(
            self,
            classes=self.classes.align(target, source),
            reference=reference,
            output_indices=None if is_network_order else output_indices,
        )

    def to_network_order(self) -> Self:
        """Return this model with `classes` in the order of the network's outputs, for code that reads the weights."""
        if self.output_indices is None:
            return self
        permutation = np.argsort(self.output_indices)
        target = ClassIndex.from_ids(np.take(self.classes.ids, permutation), np.take(self.classes.names, permutation))
        return self.align_classes(target, "The model")


def create_model(
    config: Config, classes: Classes, metadata_encoder: MetadataEncoder, model_args: ModelArgs | None = None
) -> Model:
    """Create a probe if `config.probe.heads` is set, or else the classifier that `config.model.method` names.

    Args:
        config: The run's config.
        classes: One class per logit.
        metadata_encoder: Defines the metadata groups that the network receives.
        model_args: A checkpoint's stored backbone arguments. If given, no pretrained weights are loaded.

    Raises:
        UserError: If the method or the backbone is invalid, or the pretrained weights cannot be loaded.
    """
    classifier_type = Probe if config.probe.heads else get_registered(config.model.method, METHODS, "model.method")
    metadata_dims = metadata_encoder.group_dims
    backbone = create_backbone(config.model, config.data.image_size, metadata_dims, model_args)
    is_warm_start = model_args is None and config.train.warm_start and not config.probe.heads
    if is_warm_start and metadata_dims and backbone.accepts_metadata:
        backbone.model_args["metadata_head"] = True  # a short run cannot train MetaFormer's metadata tokens
    network = classifier_type(backbone, classes, metadata_dims, config.model.method_options)
    plugin = None
    if uses_plugin_method(config):
        path = get_plugin_file("model.method", config.model.method)
        plugin = MethodPlugin(path.name if path else None, classifier_type.overrides_only_loss())
    return Model(network, config, classes, metadata_encoder, plugin=plugin)


def uses_plugin_method(config: Config) -> bool:
    return not config.probe.heads and is_plugin("model.method", config.model.method)


def with_plain_method(config: Config) -> Config:
    model_config = config.model.model_copy(update={"method": "plain", "method_options": {}})
    return config.model_copy(update={"model": model_config})


def create_empty_model(
    config: Config, classes: Classes, metadata_encoder: MetadataEncoder, model_args: ModelArgs | None = None
) -> Model:
    """Call `create_model` on the meta device if possible, since random initialization is slower than loading weights.

    Load the weights with `load_state_dict(..., assign=True)`.
    """
    if uses_plugin_method(config):  # its `build` may compute tensors that are not in the state dict
        return create_model(config, classes, metadata_encoder, model_args)
    with suppress(RuntimeError), torch.device("meta"):  # RegNet computes its channel counts with tensors
        model = create_model(config, classes, metadata_encoder, model_args)
        state_dict = model.network.state_dict()
        buffers = model.network.named_buffers()
        has_unloadable_buffer = any(buffer.is_meta and name not in state_dict for name, buffer in buffers)
        if not has_unloadable_buffer:
            return model
    return create_model(config, classes, metadata_encoder, model_args)
