"""Probes: classification heads on the features of a frozen backbone. `training/probe_fit.py` fits them."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fungiclef.models.backbones import OUTPUT_FEATURE
from fungiclef.models.classifier import Classifier
from fungiclef.models.serialization import StateDict

type Features = Mapping[str, Tensor]
"""Tensors of shape `(num_images, feature_dim)`, by feature name."""


class FittedModule(nn.Module):
    """A module whose buffers are passed to the constructor, because their shapes depend on the data.

    Attributes:
        weight: The module's scalar weight among the features or the heads of a `BlendedHead`. Defaults to 1.
        stored_keys: The state-dict key of each buffer whose key differs from its name.
    """

    stored_keys: ClassVar[dict[str, str]] = {}
    weight: Tensor

    def __init__(self, **buffers: Tensor) -> None:
        super().__init__()
        for name, buffer in ({"weight": torch.tensor(1.0)} | buffers).items():
            self.register_buffer(name, buffer)

    @classmethod
    def create_empty(cls, state_dict: StateDict) -> "FittedModule":
        """Create a module with uninitialized buffers, into which `state_dict` can be loaded."""
        buffer_names = {key: name for name, key in cls.stored_keys.items()}
        return cls(**{buffer_names.get(key, key): torch.empty_like(tensor) for key, tensor in state_dict.items()})

    def _save_to_state_dict(self, destination: StateDict, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        for name, key in self.stored_keys.items():
            destination[prefix + key] = destination.pop(prefix + name)

    def _load_from_state_dict(self, state_dict: StateDict, prefix: str, *args: Any) -> None:
        for name, key in self.stored_keys.items():
            state_dict[prefix + name] = state_dict.pop(prefix + key)
        super()._load_from_state_dict(state_dict, prefix, *args)


class FeatureWhitener(FittedModule):
    """L2-normalizes, centers and optionally whitens one feature. The output's squared norm is `weight`."""

    stored_keys: ClassVar = {"mean": "centre"}
    mean: Tensor  # (feature_dim,)
    whitening: Tensor  # (feature_dim, feature_dim)

    def forward(self, values: Tensor, whiten: bool) -> Tensor:
        values = F.normalize(values.float()) - self.mean
        if whiten:
            values = values @ self.whitening
        return self.weight.sqrt() * F.normalize(values)


class ClassVectorHead(FittedModule):
    """Scores a class by the dot product with its vector: a prototype, or the weights of a logistic regression."""

    vectors: Tensor  # (num_classes, num_features)

    def forward(self, whitened_features: Tensor) -> Tensor:
        return whitened_features @ self.vectors.T


class KNNHead(FittedModule):
    """Scores a class by the maximum cosine similarity to its stored training embeddings."""

    stored_keys: ClassVar = {"embeddings": "exemplars", "num_classes": "classes"}
    embeddings: Tensor  # (num_stored_images, num_features)
    labels: Tensor  # (num_stored_images,)
    num_classes: Tensor

    def forward(self, whitened_features: Tensor) -> Tensor:
        similarities = whitened_features @ self.embeddings.float().T
        scores = whitened_features.new_zeros(len(whitened_features), int(self.num_classes))
        return scores.scatter_reduce_(1, self.labels.expand_as(similarities), similarities, "amax", include_self=False)


class ProjectionHead(FittedModule):
    """Scores a class by the cosine similarity to its prototype in the output space of a trained two-layer MLP."""

    hidden_weight: Tensor
    hidden_bias: Tensor
    output_weight: Tensor
    output_bias: Tensor
    prototypes: Tensor  # (num_classes, output_dim)

    def project(self, centered_features: Tensor) -> Tensor:
        inputs = centered_features * centered_features.shape[1] ** 0.5  # from unit norm to unit variance
        hidden = F.relu(F.linear(inputs, self.hidden_weight, self.hidden_bias))
        return F.normalize(F.linear(hidden, self.output_weight, self.output_bias).float())

    def forward(self, centered_features: Tensor) -> Tensor:
        return self.project(centered_features) @ self.prototypes.T


# The names are stored in checkpoints.
_HEAD_TYPES: dict[str, type[FittedModule]] = {
    "prototypes": ClassVectorHead,
    "refined prototypes": ClassVectorHead,
    "linear": ClassVectorHead,
    "neighbours": KNNHead,
    "projection": ProjectionHead,
}


class BlendedHead(nn.Module):
    """Concatenates the selected features, and returns a weighted sum of several heads' scores.

    Attributes:
        features: A `FeatureWhitener` for each selected backbone feature, by feature name.
        heads: The fitted heads, by their names in `_HEAD_TYPES`.
    """

    def __init__(self) -> None:
        super().__init__()
        self.features = nn.ModuleDict()
        self.heads = nn.ModuleDict()

    @property
    def feature_names(self) -> list[str]:
        return sorted(self.features) or [OUTPUT_FEATURE]

    @property
    def similarity_head_name(self) -> str:
        """The head whose maximum score best separates known from unknown species. It is never fitted on test images."""
        return "projection" if "projection" in self.heads else "prototypes"

    def concatenate_features(self, features: Features, whiten: bool) -> Tensor:
        """Return one unit vector per image, of shape `(num_images, num_features)`."""
        return torch.cat([self.features[name](features[name], whiten) for name in self.feature_names], 1)

    def compute_scores(self, head_name: str, features: Features) -> Tensor:
        """Return the unweighted scores of one head, of shape `(num_images, num_classes)`."""
        return self.heads[head_name](self.concatenate_features(features, whiten=head_name != "projection"))

    def forward(self, features: Features) -> tuple[Tensor, Tensor]:
        """Return the logits, of shape `(num_images, num_classes)`, and each image's maximum prototype similarity."""
        scores = {name: self.compute_scores(name, features) for name in sorted(self.heads)}
        weighted_scores = [self.heads[name].get_buffer("weight") * values for name, values in scores.items()]
        return torch.stack(weighted_scores).sum(0), scores[self.similarity_head_name].amax(1)

    def set_head_weights(self, weights: Mapping[str, float]) -> None:
        """Set the heads' weights, and delete the heads with none, except the one that gives the similarity."""
        for name, head in list(self.heads.items()):
            head.weight = torch.tensor(weights.get(name, 0.0))
            if not head.weight and name != self.similarity_head_name:
                del self.heads[name]

    def _load_from_state_dict(self, state_dict: StateDict, prefix: str, *args: Any) -> None:
        """Create the submodules that `state_dict` names. torch then loads each of them."""
        module_states: dict[tuple[str, str], StateDict] = defaultdict(dict)
        for key, tensor in state_dict.items():
            container_name, module_name, buffer_key = key.removeprefix(prefix).split(".")
            module_states[container_name, module_name][buffer_key] = tensor
        for (container_name, module_name), module_state in module_states.items():
            if container_name == "features":
                self.features[module_name] = FeatureWhitener.create_empty(module_state)
            else:
                self.heads[module_name] = _HEAD_TYPES[module_name].create_empty(module_state)
        super()._load_from_state_dict(state_dict, prefix, *args)


class Probe(Classifier):
    """A frozen backbone with a `BlendedHead`."""

    head: BlendedHead

    def build(self) -> None:
        self.head = BlendedHead()
        self.metadata_head = None  # the decision's priors account for the metadata

    def predict(self, images: Tensor, metadata: Tensor) -> tuple[Tensor, Tensor]:
        names = self.head.feature_names
        # The embedding cache stores fp16, and the logits must not depend on whether it is used.
        features = [values.half() for values in self.backbone.extract_features(images, metadata, names)]
        with torch.autocast(images.device.type, enabled=False):
            logits, _ = self.head(dict(zip(names, features, strict=True)))
        return logits, torch.cat(features, 1)
