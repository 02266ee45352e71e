"""Checkpoints: one safetensors file with one or more models and, if one was fitted, their decision."""

import logging
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch

from fungiclef.checkpoints.migrations import migrate_checkpoint
from fungiclef.class_index import Classes, ClassIndex
from fungiclef.config.loading import validate_stored_config
from fungiclef.config.schema import Config
from fungiclef.data.metadata import MetadataEncoder
from fungiclef.decision.decision import Decision
from fungiclef.decision.ensemble import normalize_weights
from fungiclef.decision.matching import resolve_member_weights
from fungiclef.errors import UserError
from fungiclef.models.methods import METHODS
from fungiclef.models.model import MethodPlugin, Model, create_empty_model, with_plain_method
from fungiclef.models.serialization import (
    CHECKPOINT_FILENAME,
    StateDict,
    compute_weights_digest,
    open_tensor_file,
    save_tensor_file,
    strip_prefix,
)
from fungiclef.provenance import ModelIdentity, compute_config_digest, get_code_version

logger = logging.getLogger(__name__)


@dataclass
class EnsembleMember:
    """A unit that gets one ensemble weight: a single model, or the folds of a cross-validated run.

    Attributes:
        training_hashes: Content hashes of the images that it and its ancestors were trained on. None if unknown.
    """

    models: list[Model]
    identity: ModelIdentity = field(default_factory=ModelIdentity)
    training_hashes: np.ndarray | None = None

    @classmethod
    def from_models(
        cls, models: list[Model], name: str, training_hashes: np.ndarray | None = None, **identity_fields: Any
    ) -> Self:
        """Create a member whose identity is computed from the models' current weights.

        Args:
            models: One model, or one per fold.
            name: The name in messages, usually that of the run directory.
            training_hashes: See the attribute.
            identity_fields: Further fields of `ModelIdentity`, such as `ancestors` and `finished`.
        """
        identity = ModelIdentity(
            name=name,
            id=compute_weights_digest(model.network.state_dict() for model in models),
            settings=compute_config_digest(models[0].config.model_dump(exclude={"runtime"})),
            code=get_code_version(),
        )
        return cls(models, replace(identity, **identity_fields), training_hashes)

    @property
    def config(self) -> Config:
        return self.models[0].config

    @property
    def classes(self) -> Classes:
        """The classes with their maximum count over the folds, so a class is trained if any fold was trained on it."""
        counts = np.max([model.classes.counts for model in self.models], 0)
        return replace(self.models[0].classes, counts=counts.tolist())


@dataclass
class Checkpoint:
    """Ensemble members and an optional decision, aligned to one class order, numbering and poison list.

    The order and the ids are the decision's, whose fitted parameters depend on them, or else the first model's.
    """

    members: list[EnsembleMember]
    decision: Decision | None = None

    def __post_init__(self) -> None:
        decision_classes = self.decision.classes if self.decision else None
        classes = decision_classes or self.models[0].classes
        target = _merge_classes(classes, self.members)
        self.members = [
            replace(member, models=[model.align_classes(target, member.identity) for model in member.models])
            for member in self.members
        ]
        if self.decision:
            self.decision = self.decision.model_copy(update={"classes": classes.align(target, "The decision")})

    @classmethod
    def from_model(cls, model: Model, name: str = "a model") -> Self:
        return cls([EnsembleMember.from_models([model], name)])

    @property
    def models(self) -> list[Model]:
        return [model for member in self.members for model in member.models]

    def save(self, path: Path) -> None:
        """Write the checkpoint to the file `path` atomically."""
        models = [model.to_network_order() for model in self.models]
        tensors: StateDict = {}
        for index, model in enumerate(models):
            tensors |= {f"{index}.{name}": tensor for name, tensor in model.network.state_dict().items()}
            tensors |= {f"reference.{index}.{name}": tensor for name, tensor in model.reference.items()}
        for index, member in enumerate(self.members):
            if member.training_hashes is not None:
                tensors[f"trained_on.{index}"] = torch.tensor(member.training_hashes)
        header = {
            "models": [_build_model_header(model) for model in models],
            "members": [
                {"identity": member.identity.to_dict(), "models": len(member.models)} for member in self.members
            ],
            "decision": self.decision.model_dump() if self.decision else None,
        }
        save_tensor_file(path, tensors, header)

    @classmethod
    def load(cls, location: Path | str, allow_unfinished: bool = False) -> Self:
        """Load a checkpoint of any format version, with its networks on the CPU in eval mode.

        Args:
            location: A checkpoint file or a run directory.
            allow_unfinished: Accept a model whose training has not finished.

        Raises:
            UserError: If the file is missing, corrupt, incompatible or unfinished.
        """
        path = resolve_checkpoint_path(location)
        with open_tensor_file(path) as (header, tensors):
            header, tensors = migrate_checkpoint(header, tensors, path)
            models = [
                _load_model(model_header, tensors, index, path) for index, model_header in enumerate(header["models"])
            ]
            members = _load_members(header["members"], models, tensors)
            decision = Decision.model_validate(header["decision"]) if header["decision"] else None
            checkpoint = cls(members, decision)
        if not allow_unfinished and not all(member.identity.finished for member in members):
            raise UserError(
                f"The training of {location} has not finished. Repeat its train.py command to resume it, "
                "or pass --unfinished to infer.py to use the current weights."
            )
        return checkpoint

    @classmethod
    def load_ensemble(
        cls,
        locations: Sequence[Path | str],
        decision: Decision | None = None,
        weights: Sequence[float] | None = None,
        allow_unfinished: bool = False,
    ) -> Self:
        """Load several checkpoints as one ensemble, without the members whose weight is zero.

        Args:
            locations: Checkpoint files or run directories.
            decision: Replaces the decision stored in the checkpoints.
            weights: One weight per member. Defaults to the decision's weights, or else to equal weights.
            allow_unfinished: See `load`.
        """
        checkpoints = [cls.load(location, allow_unfinished) for location in locations]
        if len(checkpoints) > 1 and decision is None and any(checkpoint.decision for checkpoint in checkpoints):
            raise UserError(
                "A checkpoint that contains a decision cannot be combined with other checkpoints. "
                "Combine their scores files with ensemble.py."
            )
        members = [member for checkpoint in checkpoints for member in checkpoint.members]
        decision = decision or checkpoints[0].decision
        if decision is None and weights is None:
            return cls(members)

        if decision is not None and (decision.models or weights is None):
            # Also with explicit weights, because it checks that the decision was fitted for these members.
            fitted_weights = resolve_member_weights(decision, [member.identity for member in members])
            weights = weights or fitted_weights
        member_weights = normalize_weights(weights, len(members))
        # Aligning before filtering keeps the poison flags of a member whose weight is zero.
        aligned = cls(members, decision or Decision(has_weights_only=True))
        assert aligned.decision
        active_members = [member for member, weight in zip(aligned.members, member_weights, strict=True) if weight]
        updated_fields = {
            "models": [member.identity for member in active_members],
            "weights": [weight for weight in member_weights if weight],
        }
        return cls(active_members, aligned.decision.model_copy(update=updated_fields))


def resolve_checkpoint_path(location: Path | str) -> Path:
    """Return the checkpoint file in the run directory `location`, or else `location` itself."""
    path = Path(location)
    return path / CHECKPOINT_FILENAME if path.is_dir() else path


def _merge_classes(classes: Classes, members: Sequence[EnsembleMember]) -> ClassIndex:
    """Return the index of `classes` with every model's names and poison flags. Other species are a UserError."""
    merged = classes.index
    for member in members:
        for model in member.models:
            merged = merged.merge(model.classes.index, member.identity)
    return replace(merged, poisonous=classes.index.poisonous) if classes.overrides_poison_lists else merged


def _build_model_header(model: Model) -> dict[str, Any]:
    return {
        "config": model.config.model_dump(exclude={"runtime"}),
        "blueprint": model.network.backbone.model_args,
        "classes": asdict(model.classes),
        "metadata": list(model.metadata_encoder.groups.items()),
        "embedding_key": model.embedding_key,
        "plugin": asdict(model.plugin) if model.plugin else None,
    }


def _load_model(model_header: dict[str, Any], tensors: StateDict, model_index: int, path: Path) -> Model:
    config, dropped_keys = validate_stored_config(Config, model_header["config"])
    dropped_inference_keys = [key for key in dropped_keys if key.startswith(("model.", "probe.", "infer."))]
    if dropped_inference_keys:
        logger.warning("Ignoring unsupported settings in %s: %s.", path, ", ".join(dropped_inference_keys))
    # dict() rejects None, with which `create_model` would read config.model.weights or contact the hub.
    model_args = dict(model_header["blueprint"])
    classes = Classes(**model_header["classes"])
    metadata_encoder = MetadataEncoder(dict(model_header["metadata"]))
    plugin = MethodPlugin(**model_header["plugin"]) if model_header.get("plugin") else None

    model = create_empty_model(_get_network_config(config, plugin, path), classes, metadata_encoder, model_args)
    model = replace(model, config=config, plugin=plugin)
    try:
        model.network.load_state_dict(strip_prefix(tensors, f"{model_index}."), assign=True)
    except RuntimeError as error:
        if plugin is None:
            raise
        raise UserError(
            f"The weights of {path} do not fit the registered model.method={config.model.method}. "
            f"Use the version of the plugin that trained it. {' '.join(str(error).split())}"
        ) from None
    model.network.eval()
    model.reference = strip_prefix(tensors, f"reference.{model_index}.")
    if model_header["embedding_key"]:
        # The key names a cache directory, so the stored value is not trusted.
        model.embedding_key = model.compute_embedding_key()
    return model


def _get_network_config(config: Config, plugin: MethodPlugin | None, path: Path) -> Config:
    """Return the config to build the network from. Raise UserError if that needs a plugin that is not loaded."""
    if plugin is None:
        return config
    if plugin.overrides_only_loss:
        return with_plain_method(config)
    if config.model.method not in METHODS:
        source = f"the plugin {plugin.filename}" if plugin.filename else "a notebook or a script"
        raise UserError(
            f"{path} requires model.method={config.model.method}, which {source} defines. "
            f"Pass --plugin {plugin.filename or 'FILE.py'}, or in Python run that code before loading the model."
        )
    return config


def _load_members(
    member_headers: list[dict[str, Any]], models: list[Model], tensors: StateDict
) -> list[EnsembleMember]:
    members = []
    model_iterator = iter(models)
    for index, member_header in enumerate(member_headers):
        member_models = [next(model_iterator) for _ in range(member_header["models"])]
        identity = ModelIdentity.from_dict(member_header["identity"])
        training_hashes = tensors.get(f"trained_on.{index}")
        members.append(
            EnsembleMember(member_models, identity, None if training_hashes is None else training_hashes.numpy())
        )
    return members
