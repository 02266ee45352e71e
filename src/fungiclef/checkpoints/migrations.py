"""Load-time migrations of the checkpoints and the paused runs of earlier format versions."""

import json
from pathlib import Path
from typing import Any

import torch
from timm.data import IMAGENET_INCEPTION_MEAN, IMAGENET_INCEPTION_STD

from fungiclef.config.schema import ModelConfig
from fungiclef.models import hub
from fungiclef.models.backbones import OUTPUT_FEATURE, resolve_model_args
from fungiclef.models.hub import ModelArgs
from fungiclef.models.metaformer import METAFORMER_CONFIGS
from fungiclef.models.serialization import CHECKPOINT_FILENAME, StateDict, compute_weights_digest, strip_prefix
from fungiclef.provenance import ModelIdentity, compute_config_digest


def migrate_checkpoint(header: dict[str, Any], tensors: StateDict, path: Path) -> tuple[dict[str, Any], StateDict]:
    """Return the header and the tensors of the checkpoint file `path` in the current layout.

    Format 1 has no members, and stores a probe's head as flat tensors. The decision and the reference bank are
    migrated by the modules that parse them.
    """
    if header["format_version"] > 1:
        return header, tensors

    name = path.absolute().parent.name if path.name == CHECKPOINT_FILENAME else path.stem
    is_finished = _is_format_1_run_finished(path)
    member_headers = []
    for index, model_header in enumerate(header["models"]):
        head_prefix = f"{index}.head."
        if f"{head_prefix}blend" in tensors:
            head_state_dict = migrate_probe_head(strip_prefix(tensors, head_prefix))
            tensors = {key: tensor for key, tensor in tensors.items() if not key.startswith(head_prefix)}
            tensors |= {head_prefix + key: tensor for key, tensor in head_state_dict.items()}
        identity = ModelIdentity(
            name=name,
            id=compute_weights_digest([strip_prefix(tensors, f"{index}.")]),
            settings=compute_config_digest(model_header["config"]),
            finished=is_finished,
        )
        member_headers.append({"identity": identity.to_dict(), "models": 1})
    return header | {"members": member_headers}, tensors


def _is_format_1_run_finished(checkpoint_path: Path) -> bool:
    """Read the flag from run.json, its only location in format 1. A file outside its run counts as finished."""
    record_path = checkpoint_path.with_name("run.json")
    if checkpoint_path.name != CHECKPOINT_FILENAME or not record_path.is_file():
        return True
    return json.loads(record_path.read_bytes())["finished"]


def migrate_probe_head(state_dict: StateDict) -> StateDict:
    """Convert the state dict of a format 1 probe head to that of a `BlendedHead`.

    Format 1 uses only the backbone's output, and stores empty tensors for the heads that were not fitted.
    """
    prototypes_weight, knn_weight, linear_weight = state_dict["blend"]
    migrated = {
        f"features.{OUTPUT_FEATURE}.weight": torch.tensor(1.0),
        f"features.{OUTPUT_FEATURE}.centre": state_dict["centre"],
        f"features.{OUTPUT_FEATURE}.whitening": state_dict["whitening"],
        "heads.prototypes.weight": prototypes_weight,
        "heads.prototypes.vectors": state_dict["prototypes"],
    }
    if len(state_dict["exemplars"]):
        migrated |= {
            "heads.neighbours.weight": knn_weight,
            "heads.neighbours.exemplars": state_dict["exemplars"],
            "heads.neighbours.labels": state_dict["exemplar_classes"],
            "heads.neighbours.classes": torch.tensor(len(state_dict["prototypes"])),
        }
    if len(state_dict["linear"]):
        migrated |= {"heads.linear.weight": linear_weight, "heads.linear.vectors": state_dict["linear"]}
    return migrated


def resolve_format_2_model_args(config: ModelConfig) -> ModelArgs:
    """Return the model arguments of a paused run of format 1 or 2, whose directory does not record them.

    Those formats keep timm's default pooling, ignore the statistics stored in `config.weights`, and default to a mean
    and a standard deviation of 0.5 for all of BVRA's architectures.
    """
    model_args = resolve_model_args(config.model_copy(update={"weights": None}))
    if config.backbone in METAFORMER_CONFIGS:
        return model_args
    if not hub.is_repository(config.backbone):
        return model_args | {"arguments": {}}

    repository_config = hub.read_repository_config(config.backbone)
    if hub.is_timm_config(repository_config):
        model_args["arguments"] = repository_config.get("model_args") or {}
        if hub.may_be_bvra_repository(config.backbone):
            pretrained_cfg = repository_config.get("pretrained_cfg", repository_config)
            model_args["mean"] = config.mean or pretrained_cfg.get("mean", IMAGENET_INCEPTION_MEAN)
            model_args["std"] = config.std or pretrained_cfg.get("std", IMAGENET_INCEPTION_STD)
    return model_args
