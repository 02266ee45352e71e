"""Conversion of the 2022 winner's fine-tuned MetaFormer and ConvNeXt checkpoints, including their heads."""

import json
import math
import re
from pathlib import Path

import pandas as pd
import torch

from fungiclef.class_index import Classes
from fungiclef.config.schema import Config, ModelConfig
from fungiclef.data.annotations import FIELD_ALIASES
from fungiclef.data.cell_parsers import parse_category, parse_integer, parse_poison_flags
from fungiclef.data.csv_reader import TableReader
from fungiclef.data.metadata import MetadataEncoder
from fungiclef.errors import UserError
from fungiclef.models.metaformer import METAFORMER_CONFIGS
from fungiclef.models.model import Model, create_model
from fungiclef.models.serialization import StateDict, strip_prefix
from fungiclef.models.weights import load_metaformer_weights, load_timm_weights, read_state_dict

# A variant is identified by its embedding dimension and the depth of its third stage.
CONVNEXT_VARIANTS = {
    (768, 9): "convnext_tiny",
    (768, 27): "convnext_small",
    (1024, 27): "convnext_base",
    (1536, 27): "convnext_large",
    (2048, 27): "convnext_xlarge",
}
_METAFORMER_VARIANTS = {(config.dims[3], config.depths[2]): name for name, config in METAFORMER_CONFIGS.items()}
_CONVNEXT_IMAGE_SIZE = 384
# The winner's metadata vector is the date, followed by one-hot encodings of these columns, in this order.
_ONE_HOT_COLUMNS = {"country": "countryCode", "substrate": "Substrate", "habitat": "Habitat"}
_MISSING_DATE_VALUE = -2


def convert_checkpoint(
    weights_path: Path, class_list_path: Path, vocabularies_path: Path | None = None, image_size: int | None = None
) -> Model:
    """Return a model that computes the same logits as the winner's checkpoint.

    Args:
        weights_path: The winner's `.pth` file.
        class_list_path: A table with one row per class, or the training table, which also gives the class counts.
        vocabularies_path: A JSON object with the values of each one-hot column, in the order used in training.
            Required if the checkpoint uses metadata.
        image_size: Defaults to the size implied by a MetaFormer's bias tables, and to 384 for a ConvNeXt.

    Raises:
        UserError: If the architecture is not supported, or the classes or the vocabularies do not match it.
    """
    state_dict = _read_network_state_dict(weights_path)
    backbone_name = _infer_backbone_name(state_dict, weights_path)
    classes = _read_classes(class_list_path)
    num_outputs = len(state_dict["head.weight"])
    if classes.ids != list(range(num_outputs)):
        raise UserError(
            f"{weights_path} has {num_outputs:,} classes, but {class_list_path} lists {len(classes):,}, with ids "
            f"{classes.ids[0]} to {classes.ids[-1]}. Pass its training classes, numbered from 0, as --classes."
        )
    metadata_encoder = _create_metadata_encoder(state_dict, weights_path, vocabularies_path)
    model_config = ModelConfig(backbone=backbone_name, pretrained=False, metadata=bool(metadata_encoder.groups))
    data_config = {"image_size": image_size or _infer_image_size(state_dict)}
    config = Config.model_validate({"model": model_config, "data": data_config})

    model = create_model(config, classes, metadata_encoder)
    network = model.network.eval()
    with torch.no_grad():
        if backbone_name in METAFORMER_CONFIGS:
            load_metaformer_weights(network.backbone.network, weights_path, network.head)
        else:
            load_timm_weights(network.backbone.network, backbone_name, weights_path)
            network.head.load_state_dict({"weight": state_dict["head.weight"], "bias": state_dict["head.bias"]})
    if metadata_encoder.groups:
        network.backbone.model_args["missing_date"] = _MISSING_DATE_VALUE
    return model


def _read_network_state_dict(weights_path: Path) -> StateDict:
    """Return the tensors that have the same key prefix as the head, without that prefix."""
    state_dict = read_state_dict(weights_path)
    for name in state_dict:
        match = re.fullmatch(r"(.+\.)?head\.weight", name)
        if match:
            return strip_prefix(state_dict, match[1] or "")
    raise UserError(f"{weights_path} has no head.weight. To train from it, set model.weights={weights_path}.")


def _infer_backbone_name(state_dict: StateDict, weights_path: Path) -> str:
    num_features = state_dict["head.weight"].shape[1]
    variants_by_block_key = {
        r"stage_3\.\d+\.norm1\.bias": _METAFORMER_VARIANTS,
        r"stages\.2\.\d+\.gamma": CONVNEXT_VARIANTS,
    }
    for block_key_pattern, variants in variants_by_block_key.items():
        depth = sum(bool(re.fullmatch(block_key_pattern, name)) for name in state_dict)
        if (num_features, depth) in variants:
            return variants[num_features, depth]
    raise UserError(
        f"{weights_path} is not a MetaFormer or a ConvNeXt in the 2022 winner's format. "
        f"To train from it, set model.weights={weights_path}."
    )


def _infer_image_size(state_dict: StateDict) -> int:
    bias_table = state_dict.get("stage_3.0.attn.relative_position_bias_table")
    if bias_table is None:
        return _CONVNEXT_IMAGE_SIZE
    # MetaFormer's third stage has a stride of 16, and its table has (2 * grid_size - 1) ** 2 + 1 rows.
    num_offsets_per_axis = math.isqrt(len(bias_table) - 1)
    return 16 * (num_offsets_per_axis + 1) // 2


def _read_classes(path: Path) -> Classes:
    aliases = {field: FIELD_ALIASES[field] for field in ("label", "name", "poisonous")}
    reader = TableReader(path, aliases, required_fields=["label"])
    table = pd.DataFrame({"label": reader.parse_column("label", parse_integer, int)})
    table["name"] = reader.parse_column("name", lambda text: " ".join(text.split()))
    if "poisonous" in reader:
        table["poisonous"] = parse_poison_flags(reader, allow_missing=True)
    return Classes.from_table(table)


def _create_metadata_encoder(
    state_dict: StateDict, weights_path: Path, vocabularies_path: Path | None
) -> MetadataEncoder:
    embedder_keys = sorted(name for name in state_dict if re.fullmatch(r"meta_\d_head_1\.0\.weight", name))
    if not embedder_keys:
        return MetadataEncoder({})
    if vocabularies_path is None:
        raise UserError(f"{weights_path} uses metadata. Pass --vocabularies, with the values in their training order.")
    metadata_encoder = MetadataEncoder({"date": []} | _read_vocabularies(vocabularies_path))
    expected_dims = [state_dict[name].shape[1] for name in embedder_keys]
    if metadata_encoder.group_dims != expected_dims:
        raise UserError(
            f"{weights_path} expects metadata groups of sizes {expected_dims}, but the date and {vocabularies_path} "
            f"give {metadata_encoder.group_dims}. Pass its training vocabularies as --vocabularies."
        )
    return metadata_encoder


def _read_vocabularies(path: Path) -> dict[str, list[str]]:
    """Return each group's values in file order, normalized like the cells of an annotation table."""
    try:
        content = json.loads(path.read_bytes())
        vocabularies = {group: list(map(parse_category, content[column])) for group, column in _ONE_HOT_COLUMNS.items()}
    except (ValueError, LookupError, TypeError, AttributeError):
        columns = ", ".join(_ONE_HOT_COLUMNS.values())
        raise UserError(f"{path} must be a JSON object with a list of values for each of {columns}.") from None
    for group, values in vocabularies.items():
        if len(set(values)) < len(values):
            raise UserError(f"{path} has duplicate values in {_ONE_HOT_COLUMNS[group]} (compared case-insensitively).")
    return vocabularies
