"""Resolving the inputs of a run, and building the model that it starts from."""

import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
import torch
from torch import Tensor

from fungiclef.checkpoints.anonymize import anonymize_backbone
from fungiclef.checkpoints.checkpoint import Checkpoint, EnsembleMember
from fungiclef.class_index import Classes
from fungiclef.config.schema import Config, ModelConfig
from fungiclef.data.annotations import compute_rows_digest
from fungiclef.data.image_io import ImageDecodeError, decode_image
from fungiclef.data.metadata import MetadataEncoder
from fungiclef.errors import UserError
from fungiclef.io import compute_digest, compute_file_digest, write_text
from fungiclef.models.backbones import Backbone, validate_weights_source
from fungiclef.models.classifier import remove_adapter
from fungiclef.models.heads import LinearHead
from fungiclef.models.model import Model, create_empty_model, create_model, uses_plugin_method, with_plain_method
from fungiclef.models.serialization import is_checkpoint_file
from fungiclef.models.weights import copy_state_dict, find_weights_file
from fungiclef.training.datasets import CheckedDataset, TrainingSplits
from fungiclef.training.metadata_init import restore_metadata_encoder
from fungiclef.training.migrations import load_model_args, load_training_hashes
from fungiclef.training.run_directory import InputDigests, RunDirectory

_IMAGE_SIZE_SAMPLE_COUNT = 50
_CONVNET_STRIDE = 32
_CLASS_CENTERS_KEY = "centres"  # WS-DAN's per-class feature centers


@dataclass(frozen=True)
class RunInputs:
    """Everything that a run reads. Resolving it trains and writes nothing."""

    config: Config
    data: CheckedDataset
    splits: TrainingSplits
    metadata_encoder: MetadataEncoder
    parent: EnsembleMember | None
    """The fungiclef model that `model.init` or `model.weights` refers to."""
    parent_hashes: np.ndarray | None
    """The content hashes of the images that `parent` was trained on."""
    weights_digest: str | None
    """Identifies the initial weights, if they come from a local file."""

    @classmethod
    def from_config(cls, config: Config, data: CheckedDataset) -> Self:
        parent, weights_digest = _load_parent(config.model)
        parent_hashes = load_training_hashes(parent, data) if parent else None
        splits = TrainingSplits.from_config(config, data, parent_hashes)
        metadata_encoder = MetadataEncoder({})
        if config.model.metadata:
            test_table = data.dataset.get_table("test") if "test" in data.dataset.splits else None
            metadata_encoder = MetadataEncoder.fit(splits.train, test_table)
        return cls(config, data, splits, metadata_encoder, parent, parent_hashes, weights_digest)

    def compute_digests(self) -> InputDigests:
        classes = self.splits.classes
        test_table = self.data.test_table if self.config.probe.heads and self.config.probe.refine else None
        return {
            "data": compute_rows_digest(self.splits.train, self.splits.validation),
            "classes or metadata": compute_digest(classes.ids, classes.names, list(self.metadata_encoder.groups)),
            "starting weights": self.weights_digest,
            "test photos": None if test_table is None else compute_rows_digest(test_table),
        }


def build_initial_model(inputs: RunInputs, run_directory: RunDirectory | None = None) -> Model:
    """Seed torch and build the model that training starts from.

    Args:
        inputs: The run's inputs.
        run_directory: If given, the backbone arguments are pinned there, so that a paused run resumes with the
            normalization and pooling that it started with.
    """
    config = inputs.config
    torch.manual_seed(config.train.seed)
    if inputs.parent is not None and config.model.init is not None:
        return _build_from_parent(config, inputs.splits.classes, inputs.parent.models[0].to_network_order())
    config = resolve_image_size(config, inputs.splits.labeled["path"].tolist())
    metadata_encoder = restore_metadata_encoder(inputs.metadata_encoder, run_directory)
    model = create_model(config, inputs.splits.classes, metadata_encoder)
    return model if run_directory is None else _pin_model_args(model, run_directory)


def resolve_image_size(config: Config, image_paths: Sequence[str]) -> Config:
    """Return `config` with a probe's `data.image_size` lowered to satisfy `probe.max_enlargement`.

    Upscaling small images costs time and adds no detail.
    """
    max_enlargement = config.probe.max_enlargement
    max_size = config.data.image_size
    if not config.probe.heads or max_enlargement is None or config.model.init:
        return config
    short_edges = []
    for path in image_paths[:: max(1, len(image_paths) // _IMAGE_SIZE_SAMPLE_COUNT)]:
        with suppress(ImageDecodeError):
            image = decode_image(path, round(max_size / max_enlargement))
            short_edges.append(min(image.shape[:2]))
    target_size = max_enlargement * np.median(short_edges or [max_size])
    if target_size >= max_size:
        return config
    stride = _get_stride(config)
    config = config.model_copy(deep=True)
    config.data.image_size = min(max_size, stride * max(2, int(target_size / stride)))
    return config


def build_empty_backbone(config: Config) -> Backbone:
    """Build the backbone's modules without loading or initializing their weights."""
    config = config.model_copy(deep=True)
    config.model.pretrained = False
    config.model.weights = None
    if uses_plugin_method(config):  # its `build` may require the real classes
        config = with_plain_method(config)
    return create_empty_model(config, Classes([0, 1], [], []), MetadataEncoder({})).network.backbone


def _get_stride(config: Config) -> int:
    """Return a ViT's patch size, or the output stride of any other network."""
    network = build_empty_backbone(config).network
    is_vit = hasattr(network, "cls_token") and hasattr(getattr(network, "patch_embed", None), "patch_size")
    return network.patch_embed.patch_size[0] if is_vit else _CONVNET_STRIDE


def _load_parent(config: ModelConfig) -> tuple[EnsembleMember | None, str | None]:
    """Return the fungiclef model that the run starts from, if any, and a digest of the local initial weights."""
    validate_weights_source(config)
    location: str | Path | None = config.init or config.weights
    if location is None:
        return None, None
    if not config.init:
        weights_path = find_weights_file(Path(location))
        assert weights_path  # checked by validate_weights_source
        if not is_checkpoint_file(weights_path):
            return None, compute_file_digest(weights_path)
        location = weights_path
    members = Checkpoint.load(location).members
    if len(members) > 1:
        setting = "model.init" if config.init else "model.weights"
        raise UserError(f"{setting}={location} is an ensemble of {len(members)} runs. Set it to one of those runs.")
    return members[0], members[0].identity.id


def _build_from_parent(config: Config, classes: Classes, parent: Model) -> Model:
    """Build a model with the backbone weights of `parent`, and with its head too if that is compatible."""
    parent_backbone = parent.config.model.backbone
    if anonymize_backbone(parent_backbone) != anonymize_backbone(config.model.backbone):
        raise UserError(
            f"model.backbone={config.model.backbone} differs from the backbone of model.init={config.model.init}. "
            f"Set model.backbone={parent_backbone}."
        )
    model = create_model(config, classes, parent.metadata_encoder, parent.network.backbone.model_args)
    parent_indices = classes.index.find_indices(parent.classes.index)  # -1 for a new class
    is_head_compatible = (
        not config.probe.heads
        and not parent.config.probe.heads
        and parent.config.model.method == config.model.method
        and (parent_indices >= 0).any()
        and _can_remap_classes(parent, model)
    )
    if is_head_compatible:
        target = model.network.state_dict()
        source = _remap_class_parameters(parent, model, parent_indices)
        # A warm start would overwrite the inherited head.
        model.config = config.model_copy(update={"train": config.train.model_copy(update={"warm_start": False})})
    else:
        target = model.network.backbone.state_dict()
        source = parent.network.backbone.state_dict()
    copy_state_dict(target, source, str(config.model.init))
    return model


def _can_remap_classes(parent: Model, model: Model) -> bool:
    """Return False if the classes differ, and a plugin's parameters have a layout that only it knows."""
    has_unknown_layout = model.plugin is not None and not model.plugin.overrides_only_loss
    same_order = model.classes.index.find_indices(parent.classes.index).tolist() == list(range(len(parent.classes)))
    return same_order or not has_unknown_layout


def _remap_class_parameters(parent: Model, model: Model, parent_indices: np.ndarray) -> dict[str, Tensor]:
    """Return the state dict of `parent` in the class order of `model`. New classes keep their initial values."""
    state = remove_adapter(parent.network.state_dict())
    initial_state = model.network.state_dict()
    head_names = {name for name, module in model.network.named_modules() if isinstance(module, LinearHead)}
    is_inherited = parent_indices >= 0
    for name in state.keys() & initial_state.keys():
        is_per_class = name.rpartition(".")[0] in head_names or name == _CLASS_CENTERS_KEY
        if is_per_class and len(state[name]) == len(parent.classes) and len(initial_state[name]) == len(model.classes):
            remapped = initial_state[name].clone()
            remapped[is_inherited] = state[name][parent_indices[is_inherited]]
            state[name] = remapped
    return state


def _pin_model_args(model: Model, run_directory: RunDirectory) -> Model:
    """Record the `model_args` of a new run, or return `model` with those that the paused run started with."""
    model_args = model.network.backbone.model_args
    if not run_directory.resume_path.exists():
        write_text(run_directory.model_args_path, json.dumps(model_args))
        return model
    pinned_args = load_model_args(run_directory, model.config.model)
    if json.dumps(pinned_args) == json.dumps(model_args):
        return model
    pinned_model = create_model(model.config, model.classes, model.metadata_encoder, pinned_args)
    # train.lr=auto is computed from the initial weights, before the saved state replaces them.
    initial_weights = model.network.backbone.state_dict()
    copy_state_dict(pinned_model.network.backbone.state_dict(), initial_weights, model.config.model.backbone)
    return pinned_model
