"""A common interface for MetaFormer and timm's networks, and the factory that builds them from a `ModelConfig`."""

import inspect
import json
import pickle
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

import timm
import torch
import torch.nn.functional as F
from safetensors import SafetensorError
from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from timm.models import PretrainedCfg, get_pretrained_cfg, group_parameters
from torch import Tensor, nn

from fungiclef.config.schema import ModelConfig
from fungiclef.errors import UserError, find_closest_match
from fungiclef.models import hub
from fungiclef.models.hub import ModelArgs, format_error
from fungiclef.models.metaformer import METAFORMER_CONFIGS, MetaFormer
from fungiclef.models.serialization import is_checkpoint_file, open_tensor_file
from fungiclef.models.weights import find_weights_file, load_metaformer_weights, load_timm_weights

OUTPUT_FEATURE = "output"
_METAFORMER_WEIGHTS_HINT = (
    "Download the weights from https://github.com/dqshuai/MetaFormer#model-zoo and set model.weights=FILE, "
    "or train from scratch with model.pretrained=false."
)


class Backbone(nn.Module):
    """Maps normalized images and encoded metadata to embeddings of shape `(batch_size, num_features)`.

    Probes also read intermediate features by name. Blocks and stages are numbered from 1:

    - `output` is the embedding itself.
    - `class-N` and `patches-N` are the class token and the pooled patch tokens after block N of a ViT.
    - `stage-N` is the pooled feature map after stage N of any other timm network.

    Attributes:
        network: The wrapped timm network or `MetaFormer`.
        model_args: Saved in checkpoints, to rebuild the same network offline even if timm's defaults change.
        accepts_metadata: Whether the network uses the metadata. Otherwise `Classifier` adds a metadata head.
        num_class_tokens: The embedding concatenates the class tokens of this many final ViT blocks.
    """

    network: Any
    num_features: int
    model_args: ModelArgs
    accepts_metadata = False
    num_class_tokens = 1

    @property
    def has_class_token(self) -> bool:
        """Whether every block's class token is accessible, as in timm's VisionTransformer, Eva and Beit."""
        if getattr(self.network, "cls_token", None) is None or not hasattr(self.network, "forward_intermediates"):
            return False
        return "return_prefix_tokens" in inspect.signature(self.network.forward_intermediates).parameters

    @property
    def num_feature_layers(self) -> int:
        """The number of blocks or stages, or 0 if only the output is accessible."""
        if self.num_class_tokens > 1 or not hasattr(self.network, "forward_intermediates"):
            return 0
        return len(getattr(self.network, "feature_info", ()))

    def forward_features(self, images: Tensor) -> Tensor:
        """Return the last feature map, of shape `(batch_size, num_channels, height, width)` in a CNN."""
        raise NotImplementedError

    def get_parameter_depths(self) -> dict[str, int]:
        """Return each parameter's block index, counted from the input, by parameter name."""
        depths = group_parameters(self.network, self.network.group_matcher(coarse=False), reverse=True)
        return {f"network.{name}": depth for name, depth in depths.items()}

    def list_features(self) -> list[str]:
        """Return the names that `extract_features` accepts. The last block or stage is `output`."""
        kinds = ("class", "patches") if self.has_class_token else ("stage",)
        layer_numbers = range(1, self.num_feature_layers)
        return [OUTPUT_FEATURE, *(f"{kind}-{number}" for kind in kinds for number in layer_numbers)]

    def list_default_features(self) -> list[str]:
        """Return the default candidates of a probe's feature selection.

        The last layers specialize in the pretraining task, so the layers just before them often transfer better.
        """
        num_layers = self.num_feature_layers
        names = [OUTPUT_FEATURE, f"stage-{num_layers - 1}"]
        names += [f"class-{number}" for number in (num_layers - 1, num_layers - 2, num_layers * 5 // 6)]
        names += [f"patches-{number}" for number in (num_layers - 1, num_layers * 3 // 4)]
        return [name for name in self.list_features() if name in names]

    def extract_features(self, images: Tensor, metadata: Tensor, names: Sequence[str]) -> list[Tensor]:
        """Return one `(batch_size, feature_dim)` tensor per name. The forward pass stops at the last layer needed."""
        layer_numbers = sorted({_parse_feature_name(name)[1] for name in names if name != OUTPUT_FEATURE})
        if not layer_numbers:
            return [self(images, metadata)]

        indices_from_end = [number - 1 - self.num_feature_layers for number in layer_numbers]
        options: dict[str, Any] = {"indices": indices_from_end}
        if self.has_class_token:
            options |= {"norm": True, "return_prefix_tokens": True}
        if OUTPUT_FEATURE in names:
            final_features, intermediates = self.network.forward_intermediates(images, **options)
        else:
            final_features = None
            options |= {"stop_early": True, "intermediates_only": True}
            intermediates = self.network.forward_intermediates(images, **options)
        layer_outputs = dict(zip(layer_numbers, intermediates, strict=True))

        features = []
        for name in names:
            if name == OUTPUT_FEATURE:
                features.append(self.network.forward_head(final_features))
            else:
                kind, layer_number = _parse_feature_name(name)
                features.append(_pool_layer_output(layer_outputs[layer_number], kind))
        return features


def _parse_feature_name(name: str) -> tuple[str, int]:
    kind, layer_number = name.split("-")
    return kind, int(layer_number)


def _pool_layer_output(layer_output: Any, kind: str) -> Tensor:
    if kind == "stage":
        feature_map = layer_output.float().permute(0, 2, 3, 1)
        # Without normalization, a few very large activations would dominate the mean.
        return _pool_center_weighted(F.layer_norm(feature_map, feature_map.shape[3:]))
    patch_map, prefix_tokens = layer_output
    if kind == "class":
        return prefix_tokens[:, 0]
    return _pool_center_weighted(patch_map.float().permute(0, 2, 3, 1))


def _pool_center_weighted(feature_map: Tensor) -> Tensor:
    """Average `(batch_size, height, width, num_channels)` under a Hann window, since subjects tend to be central."""
    height, width = feature_map.shape[1:3]
    # The windows' end points are zero, so they lie outside the map.
    y_weights = torch.hann_window(height + 2, periodic=False, device=feature_map.device)[1:-1]
    x_weights = torch.hann_window(width + 2, periodic=False, device=feature_map.device)[1:-1]
    weights = torch.outer(y_weights, x_weights)
    return (feature_map * weights[..., None]).sum((1, 2)) / weights.sum()


class MetaFormerBackbone(Backbone):
    accepts_metadata = True

    def __init__(
        self, config: ModelConfig, image_size: int, metadata_dims: Sequence[int], model_args: ModelArgs
    ) -> None:
        super().__init__()
        self.network = MetaFormer(config.backbone, image_size, metadata_dims, config.drop_path)
        self.num_features = self.network.num_features
        self.model_args = model_args

    def forward(self, images: Tensor, metadata: Tensor) -> Tensor:
        if "missing_date" in self.model_args:  # set in converted checkpoints
            metadata = _fill_missing_dates(metadata, self.model_args["missing_date"])
        return self.network(images, metadata)


def _fill_missing_dates(metadata: Tensor, fill_value: float) -> Tensor:
    """Replace the (0, 0) that encodes a missing month or day in the two leading (sine, cosine) pairs."""
    date_pairs = metadata[:, :4].unflatten(1, (2, 2))
    is_missing = (date_pairs == 0).all(2, keepdim=True)
    return torch.cat([date_pairs.masked_fill(is_missing, fill_value).flatten(1), metadata[:, 4:]], 1)


class TimmBackbone(Backbone):
    """A timm network without its classifier.

    Args:
        config: Supplies `drop_path`, `output_stride` and `class_tokens`.
        image_size: Input height and width, passed to the architectures that need it.
        model_args: See `resolve_model_args`.
        pretrained_path: The downloaded weights that timm's registry lists for the architecture, if they are to be used.
    """

    def __init__(
        self, config: ModelConfig, image_size: int, model_args: ModelArgs, pretrained_path: Path | None = None
    ) -> None:
        super().__init__()
        architecture = model_args["architecture"]
        hub.validate_timm_arguments(architecture, model_args["arguments"], f"The backbone {config.backbone}")
        arguments = model_args["arguments"] | {"num_classes": 0}
        if pretrained_path:
            arguments |= _get_pretrained_arguments(architecture, pretrained_path)
        optional_arguments = {"img_size": image_size, "drop_path_rate": config.drop_path}
        if config.output_stride:
            optional_arguments["output_stride"] = config.output_stride
        self.network = _create_timm_network(architecture, arguments, optional_arguments)
        self.model_args = model_args
        self.num_class_tokens = config.class_tokens
        output_dim = getattr(self.network, "head_hidden_size", None) or self.network.num_features
        self.num_features = self.num_class_tokens * output_dim

        if self.num_class_tokens > 1:
            if not self.has_class_token:
                raise UserError(
                    f"model.class_tokens={config.class_tokens} requires a ViT with a class token, "
                    f"but model.backbone is {config.backbone}."
                )
            # `forward` skips these layers, and DDP would wait for their gradients.
            for name, parameter in self.network.named_parameters():
                if name.startswith(("fc_norm.", "attn_pool.")):
                    parameter.requires_grad_(False)

    def forward(self, images: Tensor, metadata: Tensor) -> Tensor:
        if self.num_class_tokens == 1:
            return self.network(images)
        block_outputs = self.network.forward_intermediates(
            images, indices=self.num_class_tokens, return_prefix_tokens=True, output_fmt="NLC", intermediates_only=True
        )
        class_tokens = [self.network.norm(prefix_tokens[:, 0]).float() for _, prefix_tokens in block_outputs]
        return torch.cat([F.rms_norm(token, token.shape[1:]) for token in class_tokens], 1)

    def forward_features(self, images: Tensor) -> Tensor:
        return self.network.forward_features(images)


def _get_pretrained_arguments(architecture: str, path: Path) -> dict[str, Any]:
    """Return the arguments with which `timm.create_model` loads its registered weights from `path`."""
    pretrained_cfg: Any = get_pretrained_cfg(architecture)
    if not pretrained_cfg.hf_hub_id:  # timm finds the URL's file in its cache
        return {"pretrained": True}
    # custom_load=True describes the file at the original URL, not the converted one on the hub.
    overlay = {"file": str(path), "custom_load": pretrained_cfg.custom_load == "hf"}
    return {"pretrained": True, "pretrained_cfg_overlay": overlay}


def _create_timm_network(architecture: str, arguments: dict[str, Any], optional_arguments: dict[str, Any]) -> nn.Module:
    """Call `timm.create_model`, and retry without each optional argument that the architecture rejects.

    timm does not list the arguments that an architecture supports. An unsupported one is named in a TypeError, except
    for `output_stride`, which fails an assertion.
    """
    try:
        return timm.create_model(architecture, **arguments | optional_arguments)
    except (TypeError, AssertionError) as error:
        rejected_name = next((name for name in optional_arguments if f"'{name}'" in str(error)), "output_stride")
        if rejected_name not in optional_arguments:
            raise
        remaining_arguments = {name: value for name, value in optional_arguments.items() if name != rejected_name}
        return _create_timm_network(architecture, arguments, remaining_arguments)


def create_backbone(
    config: ModelConfig, image_size: int, metadata_dims: Sequence[int], model_args: ModelArgs | None = None
) -> Backbone:
    """Create the backbone that `config.backbone` names.

    Args:
        config: The `model` section of a run's config.
        image_size: Input height and width.
        metadata_dims: Number of values in each metadata group. Only MetaFormer uses them.
        model_args: A checkpoint's stored arguments. If given, the caller loads the checkpoint's weights, so no
            pretrained weights are read and the hub is not contacted.

    Raises:
        UserError: If the backbone is unknown, does not support `image_size`, or its weights cannot be loaded.
    """
    weights_path = None
    if model_args is None:
        validate_backbone(config, image_size)
        model_args = resolve_model_args(config)
        weights_path = fetch_pretrained_weights(config)

    if config.backbone in METAFORMER_CONFIGS:
        metaformer = MetaFormerBackbone(config, image_size, metadata_dims, model_args)
        if weights_path:
            load_metaformer_weights(metaformer.network, weights_path)
        return metaformer

    if weights_path is None:
        return TimmBackbone(config, image_size, model_args)
    if config.weights or hub.is_repository(config.backbone):
        backbone = TimmBackbone(config, image_size, model_args)
        load_timm_weights(backbone.network, model_args["architecture"], weights_path)
        return backbone
    try:
        return TimmBackbone(config, image_size, model_args, pretrained_path=weights_path)
    except (SafetensorError, pickle.UnpicklingError, EOFError, OSError, RuntimeError) as error:
        raise UserError(
            f"Failed to load the weights of {config.backbone} ({format_error(error)}). "
            f"If the cached file is corrupt, delete {weights_path.resolve()} and run the same command again."
        ) from None


def validate_backbone(config: ModelConfig, image_size: int) -> None:
    """Raise UserError if the backbone cannot be built or does not support `image_size`. No weights are read."""
    validate_weights_source(config)
    if config.backbone in METAFORMER_CONFIGS:
        if image_size % 32:
            raise UserError(f"data.image_size must be divisible by 32 for {config.backbone}, but is {image_size}.")
        return

    model_args = resolve_model_args(config)
    config_json = config.model_dump_json(include={"backbone", "class_tokens", "output_stride"})
    model_args_json = json.dumps(model_args)
    # The meta device is fast but lacks a few operators, so a failure there is confirmed on the CPU.
    if _get_forward_error(config_json, model_args_json, image_size, "meta") is None:
        return
    cause = _get_forward_error(config_json, model_args_json, image_size, "cpu")
    if cause:
        pretrained_cfg = get_pretrained_cfg(model_args["architecture"]) or PretrainedCfg()
        raise UserError(
            f"{config.backbone} does not support data.image_size={image_size} ({cause}). "
            f"Set data.image_size={pretrained_cfg.input_size[-1]}, its native size, or try another multiple of 32."
        )


@cache
def _get_forward_error(config_json: str, model_args_json: str, image_size: int, device: str) -> str | None:
    """Return the error of a forward pass at `image_size`, or None. The arguments are JSON so that they are hashable."""
    config = ModelConfig.model_validate_json(config_json)
    model_args = json.loads(model_args_json)
    try:
        with torch.device(device), torch.no_grad():
            backbone = TimmBackbone(config, image_size, model_args).eval()
            backbone(torch.zeros(1, 3, image_size, image_size), torch.zeros(1, 0))
    except TypeError as error:
        raise UserError(f"timm rejects the arguments of {config.backbone} ({format_error(error)}).") from None
    except (AssertionError, RuntimeError, ValueError, ArithmeticError, LookupError) as error:
        return str(error).strip().partition("\n")[0] or type(error).__name__
    return None


def validate_weights_source(config: ModelConfig) -> None:
    """Raise UserError if `config.weights` does not exist, or if a pretrained MetaFormer has no weights file."""
    is_metaformer = config.backbone in METAFORMER_CONFIGS
    if config.weights and not find_weights_file(Path(config.weights)):
        hint = f" {_METAFORMER_WEIGHTS_HINT}" if is_metaformer else ""
        raise UserError(f"No weights file found at model.weights={config.weights}.{hint}")
    if is_metaformer and config.pretrained and not (config.weights or config.init):
        raise UserError(f"A pretrained {config.backbone} requires model.weights. {_METAFORMER_WEIGHTS_HINT}")


def fetch_pretrained_weights(config: ModelConfig) -> Path | None:
    """Return the backbone's weights file, downloading it unless it is cached. None means that no file is needed."""
    validate_weights_source(config)
    if config.init:
        return None
    if config.weights:
        return find_weights_file(Path(config.weights))
    if not config.pretrained:
        return None
    if hub.is_repository(config.backbone):
        return hub.fetch_repository_weights(config.backbone)
    return _fetch_registered_weights(config.backbone)


def _fetch_registered_weights(name: str) -> Path:
    """Fetch the weights that timm's registry lists. timm's downloader would contact the hub even for a cached file."""
    pretrained_cfg = _get_registered_cfg(name)
    if pretrained_cfg.hf_hub_id:
        filename = pretrained_cfg.hf_hub_filename or "pytorch_model.bin"
        filenames = [filename]
        if filename.endswith(".bin"):
            stem = filename.replace("pytorch_model.bin", "model.bin").removesuffix(".bin")
            filenames.insert(0, f"{stem}.safetensors")
        path = hub.fetch_hub_file(pretrained_cfg.hf_hub_id, filenames)
        if path is None:
            raise UserError(f"{pretrained_cfg.hf_hub_id} has no {' or '.join(filenames)}. Set model.weights=FILE.")
        return path
    if pretrained_cfg.url:
        return hub.fetch_url(str(pretrained_cfg.url))
    raise UserError(f"timm has no pretrained weights for {name}. Set model.weights=FILE or model.pretrained=false.")


def _get_registered_cfg(name: str) -> PretrainedCfg:
    """Return timm's pretrained config for `ARCHITECTURE[.TAG]`, or raise UserError with the closest valid name."""
    if "/" in name:
        raise UserError(f"Unknown model.backbone {name}. Did you mean hf-hub:{name} or local-dir:{name}?")
    architecture = name.partition(".")[0]
    if not timm.is_model(architecture):
        suggestion = find_closest_match(name, [*METAFORMER_CONFIGS, *timm.list_models()])
        raise UserError(f"Unknown model.backbone {name}. Did you mean {suggestion}?")
    try:
        return get_pretrained_cfg(name) or PretrainedCfg()
    except RuntimeError:
        tagged_names = timm.list_models(f"{architecture}.*", include_tags=True) or [architecture]
        suggestion = find_closest_match(name, tagged_names)
        raise UserError(f"Unknown pretrained tag in model.backbone {name}. Did you mean {suggestion}?") from None


def resolve_model_args(config: ModelConfig) -> ModelArgs:
    """Return the architecture, timm arguments and normalization statistics of a new model.

    The statistics come from `config.mean` and `config.std`, or else from the fungiclef checkpoint in `config.weights`,
    or else from the backbone's publisher.
    """
    if config.backbone in METAFORMER_CONFIGS:
        model_args: ModelArgs = {"mean": IMAGENET_DEFAULT_MEAN, "std": IMAGENET_DEFAULT_STD}
    elif hub.is_repository(config.backbone):
        model_args = hub.read_model_args(config.backbone)
    else:
        pretrained_cfg = _get_registered_cfg(config.backbone)
        model_args = {
            "architecture": config.backbone,
            "arguments": hub.get_pooling_arguments(config.backbone),
            "mean": pretrained_cfg.mean,
            "std": pretrained_cfg.std,
        }
    if config.weights:
        model_args |= _read_checkpoint_statistics(Path(config.weights), model_args)
    return model_args | config.model_dump(include={"mean", "std"}, exclude_none=True)


def _read_checkpoint_statistics(location: Path, model_args: ModelArgs) -> ModelArgs:
    """Return the `mean` and `std` of the first model of this architecture, if `location` is a fungiclef checkpoint."""
    path = find_weights_file(location)
    if path is None or not is_checkpoint_file(path):
        return {}
    with open_tensor_file(path) as (header, _):
        for model_header in header["models"]:
            stored_args = model_header["blueprint"]  # the stored key of `model_args`
            if _get_untagged_architecture(stored_args) == _get_untagged_architecture(model_args):
                return {"mean": stored_args["mean"], "std": stored_args["std"]}
    return {}


def _get_untagged_architecture(model_args: ModelArgs) -> str:
    return model_args.get("architecture", "").partition(".")[0]
