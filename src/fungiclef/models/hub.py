"""Downloads of pretrained weights, and backbones that are published as a timm or open_clip repository.

A cached file is used without contacting any server. Both repository formats are built as timm networks.
"""

import json
import re
from collections.abc import Sequence
from http.client import HTTPException
from pathlib import Path
from typing import Any

import timm
from huggingface_hub import constants as hub_constants
from huggingface_hub import errors as hub_errors
from huggingface_hub import hf_hub_download, try_to_load_from_cache
from timm.data import (
    IMAGENET_DEFAULT_MEAN,
    IMAGENET_DEFAULT_STD,
    IMAGENET_INCEPTION_MEAN,
    IMAGENET_INCEPTION_STD,
    OPENAI_CLIP_MEAN,
    OPENAI_CLIP_STD,
)
from timm.models._hub import download_cached_file

from fungiclef.errors import UserError, format_items
from fungiclef.models.weights import OPEN_CLIP_FILENAMES, WEIGHTS_FILENAMES

type ModelArgs = dict[str, Any]
"""The normalization `mean` and `std` of a backbone and, for a timm network, its `architecture` and `arguments`."""

HUB_PREFIX = "hf-hub:"
LOCAL_PREFIX = "local-dir:"
_TIMM_CONFIG_FILENAME = "config.json"
_OPEN_CLIP_CONFIG_FILENAME = "open_clip_config.json"

_MAX_TIMEOUT_SECONDS = 2_000_000  # poll() takes milliseconds as an int32, and raises OverflowError above that
_OFFLINE_HINT = (
    "Without network access, download the repository elsewhere and set model.backbone=local-dir:DIRECTORY, "
    "or name a timm architecture and set model.weights=FILE."
)

_IMAGENET_STATISTICS = (IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD)
_INCEPTION_STATISTICS = (IMAGENET_INCEPTION_MEAN, IMAGENET_INCEPTION_STD)  # all 0.5
# BVRA trains with the statistics of the base weights. In these families the architecture does not determine them.
_BVRA_STATISTICS = {
    "efficientnet": _INCEPTION_STATISTICS,
    "swin": _IMAGENET_STATISTICS,
    "convnext": _IMAGENET_STATISTICS,
    "resnet": _IMAGENET_STATISTICS,
}
# The open_clip options that change what a ViT computes, with the only values that timm's CLIP ViT implements.
_SUPPORTED_CLIP_VIT_OPTIONS = {
    "pool_type": "tok",
    "pos_embed_type": "learnable",
    "attentional_pool": False,
    "no_ln_pre": False,
    "act_kwargs": None,
    "norm_kwargs": None,
}

# Constructor arguments that only define the architecture. This is an allowlist because each timm release may add an
# argument that opens a file or a URL, as `checkpoint_path`, `pretrained_cfg_overlay` and `cache_dir` do.
_ALLOWED_TIMM_ARGUMENTS = """
    aa_layer aa_stem_only abs_win_pos_embed act_layer act_layers always_partition attn attn_act_layer attn_block
    attn_block_token_only attn_drop_rate attn_groups attn_head_dim_reduction attn_layer attn_mlp attn_mlp_ratio
    attn_only_layer_scale attn_pool_mlp_ratio attn_pool_num_heads attn_ratio attn_ss attn_stage attn_type attn_types
    attn_upsample aux_logits avg_down base_dim base_dims base_width bidirectional block_config block_reduce_first
    block_type block_types bn_eps bn_momentum bn_size bottle_ratio bottleneck_width_ratio cardinality ch_div
    channel_attention channel_multiplier channels class_token cls_attn_layers cls_ratio conv_bias conv_init conv_mlp
    conv_ratio cpe_act depth depth_list depth_mult depth_multiplier depth_token_only depths dim dim_heads dim_mul dims
    distillation distilled down_kernel_size down_ops down_patch_size down_stride downsample downsample_ratio downsamples
    drop_block_rate drop_block_size drop_path_rate drop_rate dynamic_img_pad dynamic_img_size embed_dim embed_dims
    embed_norm embed_norm_layer exp_ratios expand_ratio expansion_ratio extra_norm_period extra_norm_stage fc_norm
    feature_dim ffn_ratio final_chs final_norm first_stride fix_init fix_stem focal_levels focal_windows
    global_att_blocks global_attn_indexes global_pool growth_rate growth_rates head_bias head_dim head_hidden_size
    head_init_scale head_mul head_norm head_norm_first heads hidden_sizes img_size in_chans init_values inner_dim
    inplanes intermediate_size kernel_size kernel_sizes key_dim layer_scale layer_scale_init_value
    layer_scale_init_values layers layerscale_value levels local_conv_size ls_init_value mbconv_expand_ratio mlp_act
    mlp_bias mlp_layer mlp_ratio mlp_ratios neck_chans no_embed_class norm_eps norm_layer norm_layer_cl norm_layers
    num_blocks num_classes num_features num_heads num_kv_heads num_levels num_reg_tokens output_norm output_stride
    pad_type patch_drop_rate patch_kernel patch_norm patch_padding patch_size patch_sizes patch_stride
    pool_include_prefix pool_size pos_drop_rate pos_embed pos_embed_grid_size pre_norm preact pretrained_window_sizes
    proj_bias proj_drop_rate q_pool q_stride qk_dim qk_norm qkv_bias qkv_fused ref_feat_shape reg_tokens rel_pos_dim
    rel_pos_type replace_stem_pool rope_grid_indexing rope_grid_offset rope_jitter_coords rope_rescale_coords
    rope_rotate_half rope_shift_coords rope_temperature rope_theta rope_type scale_attn_inner scale_attn_norm scale_mlp
    scale_mlp_norm se_from_exp se_layer se_ratio shared_rel_pos sr_ratios stem_bias stem_chs stem_kernel_size stem_norm
    stem_size stem_stride stem_type stem_width strict_img_size stride strides swiglu_align_to swiglu_mlp token_mixers
    use_abs_pos use_abs_pos_emb use_fc_norm use_grn use_layer_scale use_naflex use_pos_emb use_pos_embed use_post_norm
    use_post_transformer_norm use_pre_transformer_norm use_rel_pos use_rel_pos_bias use_rope use_rot_pos_emb
    use_shared_rel_pos_bias weight_init widen_factor width width_factor width_mult widths window_ratio window_size
    window_sizes zero_init_last
""".split()  # noqa: SIM905 - a list literal would take one line per name
_REGISTERED_NAME = re.compile(r"\w+(\.[\w-]+)?")  # excludes the prefixes hf-hub: and local-dir:, and paths
_OPTION_NAME = re.compile(r"[\w-]*")


def validate_timm_arguments(architecture: Any, arguments: Any, source: str) -> None:
    """Raise UserError unless `timm.create_model(architecture, **arguments)` can do nothing but build a network.

    Args:
        architecture: A value from an untrusted checkpoint or repository config.
        arguments: Likewise.
        source: Names that checkpoint or repository in the error message.
    """
    if not isinstance(architecture, str) or not _REGISTERED_NAME.fullmatch(architecture):
        raise UserError(f"{source} has the architecture {architecture!r}. Expected the name of a timm network.")
    if not timm.is_model(architecture):
        raise UserError(f"{source} has the architecture {architecture}, which is not in timm {timm.__version__}.")
    if not isinstance(arguments, dict):
        raise UserError(f"{source} has the timm arguments {arguments!r}. Expected a JSON object.")
    rejected_arguments = [
        f"{name}={value!r}"
        for name, value in arguments.items()
        if name not in _ALLOWED_TIMM_ARGUMENTS or not _is_safe_value(value)
    ]
    if rejected_arguments:
        raise UserError(
            f"{source} passes {format_items(rejected_arguments)} to timm. Only arguments that define the "
            "architecture are accepted, because others can read files or execute code."
        )


def _is_safe_value(value: object) -> bool:
    """Return True for None, a number, an option name such as "gelu", or a list of those."""
    if isinstance(value, list | tuple):
        return all(map(_is_safe_value, value))
    if isinstance(value, str):
        return bool(_OPTION_NAME.fullmatch(value))
    return value is None or isinstance(value, int | float)


def is_repository(backbone: str) -> bool:
    return backbone.startswith((HUB_PREFIX, LOCAL_PREFIX))


def may_be_bvra_repository(backbone: str) -> bool:
    """Return True for BVRA's hub repositories and for local directories, whose owner is unknown."""
    return backbone.lower().startswith((f"{HUB_PREFIX}bvra/", LOCAL_PREFIX))


def is_timm_config(config: dict[str, Any]) -> bool:
    return "architecture" in config


def get_pooling_arguments(architecture: str) -> dict[str, str]:
    """Return the arguments that make timm pool as the authors of the pretrained weights do.

    timm averages the patch tokens of a DINOv3 ViT, whose authors read the class token.
    """
    name = architecture.partition(".")[0]
    return {"global_pool": "token"} if name.startswith("vit_") and "_dinov3" in name else {}


def read_model_args(backbone: str) -> ModelArgs:
    """Return the model arguments of the repository `hf-hub:OWNER/NAME` or `local-dir:PATH`."""
    config = read_repository_config(backbone)
    try:
        if is_timm_config(config):
            return _parse_timm_config(config, backbone)
        return _parse_open_clip_config(config, backbone)
    except (LookupError, TypeError, AttributeError, ZeroDivisionError) as error:
        raise UserError(f"The config of {backbone} is malformed ({format_error(error)}).") from None


def read_repository_config(backbone: str) -> dict[str, Any]:
    """Return the repository's timm config, or else its open_clip config."""
    # One lookup for both: a cached open_clip repository may have no config.json, and asking for only that file
    # would contact the hub.
    path = _fetch_repository_file(backbone, [_TIMM_CONFIG_FILENAME, _OPEN_CLIP_CONFIG_FILENAME])
    if path is None:
        raise UserError(
            f"{backbone} contains neither {_TIMM_CONFIG_FILENAME} nor {_OPEN_CLIP_CONFIG_FILENAME}. "
            "Check model.backbone."
        )
    config = _read_json_object(path)
    if is_timm_config(config) or path.name == _OPEN_CLIP_CONFIG_FILENAME:
        return config
    path = _fetch_repository_file(backbone, [_OPEN_CLIP_CONFIG_FILENAME])
    if path is None:
        raise UserError(
            f"{backbone} is neither a timm model nor an open_clip model; it may be a transformers model. "
            "Many of those are also published in timm's format: see https://huggingface.co/timm."
        )
    return _read_json_object(path)


def _read_json_object(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError) as error:
        raise UserError(f"{path} is not a valid JSON object ({error}). Delete it and download it again.") from None


def _parse_timm_config(config: dict[str, Any], backbone: str) -> ModelArgs:
    architecture = config["architecture"].partition(".")[0]
    arguments = config.get("model_args") or {}
    validate_timm_arguments(architecture, arguments, backbone)
    is_fine_tuned = bool(config.get("num_classes"))  # and therefore trained with timm's pooling
    if not is_fine_tuned:
        arguments = get_pooling_arguments(architecture) | arguments
    # BVRA's configs do not state their statistics.
    mean, std = _get_bvra_statistics(architecture) if may_be_bvra_repository(backbone) else _IMAGENET_STATISTICS
    pretrained_cfg = config.get("pretrained_cfg", config)
    return {
        "architecture": architecture,
        "arguments": arguments,
        "mean": pretrained_cfg.get("mean", mean),
        "std": pretrained_cfg.get("std", std),
    }


def _get_bvra_statistics(architecture: str) -> tuple[Any, Any]:
    for family, statistics in _BVRA_STATISTICS.items():
        if family in architecture:
            return statistics
    base_cfg = timm.models.get_pretrained_cfg(architecture) or timm.models.PretrainedCfg()
    return base_cfg.mean, base_cfg.std


def _parse_open_clip_config(config: dict[str, Any], backbone: str) -> ModelArgs:
    """Return the model arguments of the image tower, without its projection into the text embedding space."""
    vision_cfg = config["model_cfg"]["vision_cfg"]
    architecture = vision_cfg.get("timm_model_name")
    if architecture:
        pooling = vision_cfg.get("timm_pool", "avg")
        is_supported = pooling not in ("abs_attn", "rot_attn")
        arguments = vision_cfg.get("timm_model_kwargs") or {}
        if pooling:
            arguments = arguments | {"global_pool": pooling}
    else:
        is_vit = isinstance(vision_cfg.get("layers", 12), int)
        is_supported = is_vit and all(
            vision_cfg.get(option, value) == value for option, value in _SUPPORTED_CLIP_VIT_OPTIONS.items()
        )
        architecture = "vit_base_patch16_clip_224"
        embed_dim = vision_cfg.get("width", 768)
        arguments = {
            "patch_size": vision_cfg.get("patch_size", 16),
            "embed_dim": embed_dim,
            "depth": vision_cfg.get("layers", 12),
            "num_heads": embed_dim // vision_cfg.get("head_width", 64),
            "mlp_ratio": vision_cfg.get("mlp_ratio", 4.0),
            "act_layer": "quick_gelu" if config["model_cfg"].get("quick_gelu") else "gelu",
        }
    if not is_supported:
        raise UserError(
            f"The image tower of {backbone} is neither a standard ViT nor a timm network. Set another model.backbone."
        )
    validate_timm_arguments(architecture, arguments, backbone)
    preprocess_cfg = config.get("preprocess_cfg", {})
    return {
        "architecture": architecture,
        "arguments": arguments,
        "mean": preprocess_cfg.get("mean", OPENAI_CLIP_MEAN),
        "std": preprocess_cfg.get("std", OPENAI_CLIP_STD),
    }


def fetch_repository_weights(backbone: str) -> Path:
    """Return the weights file of the repository `hf-hub:OWNER/NAME` or `local-dir:PATH`."""
    # An open_clip repository may also hold a model.safetensors with the keys of the transformers library.
    filenames = WEIGHTS_FILENAMES if is_timm_config(read_repository_config(backbone)) else OPEN_CLIP_FILENAMES
    path = _fetch_repository_file(backbone, filenames)
    if path is None:
        raise UserError(f"{backbone} has no weights file. Expected one of: {', '.join(filenames)}.")
    return path


def _fetch_repository_file(backbone: str, filenames: Sequence[str]) -> Path | None:
    """Return the first of `filenames` that the repository has."""
    if backbone.startswith(HUB_PREFIX):
        return fetch_hub_file(backbone.removeprefix(HUB_PREFIX), filenames)
    directory = Path(backbone.removeprefix(LOCAL_PREFIX)).expanduser()
    if not directory.is_dir():
        raise UserError(f"model.backbone={backbone}: {directory} is not a directory.")
    return next((directory / name for name in filenames if (directory / name).is_file()), None)


def fetch_hub_file(repository: str, filenames: Sequence[str]) -> Path | None:
    """Return the first cached one of `filenames`, or else download the first that `repository` has.

    Args:
        repository: OWNER/NAME, or OWNER/NAME@REVISION.
        filenames: Alternatives, in order of preference.

    Returns:
        The path in the hub cache, or None if the hub reports that the repository has none of the files.

    Raises:
        UserError: If the hub is unreachable, rejects the request, or does not complete the transfer.
    """
    cached_path = _find_cached_file(repository, filenames)
    if cached_path:
        return cached_path
    hub_constants.HF_HUB_ETAG_TIMEOUT = min(hub_constants.HF_HUB_ETAG_TIMEOUT, _MAX_TIMEOUT_SECONDS)
    hub_constants.HF_HUB_DOWNLOAD_TIMEOUT = min(hub_constants.HF_HUB_DOWNLOAD_TIMEOUT, _MAX_TIMEOUT_SECONDS)
    repository_id, _, revision = repository.partition("@")
    for filename in filenames:
        try:
            return Path(hf_hub_download(repository_id, filename, revision=revision or None))
        except Exception as error:  # httpx2, httpx, requests and hf_xet have no common base class
            is_cache_miss = isinstance(error, hub_errors.LocalEntryNotFoundError)
            is_absent_from_hub = isinstance(error, hub_errors.EntryNotFoundError) and not is_cache_miss
            if not is_absent_from_hub:
                reason = _describe_hub_error(error, repository_id)
                raise UserError(f"Failed to download {filename} from {repository}: {reason}") from None
    return None


def fetch_url(url: str) -> Path:
    """Return the file at `url` in torch's cache, for the timm weights that are not on the hub."""
    try:
        return Path(download_cached_file(url, check_hash=False))
    except (OSError, HTTPException) as error:
        raise UserError(
            f"Failed to download {url} ({format_error(error)}). Retry, or download it and set model.weights=FILE."
        ) from None


def format_error(error: BaseException) -> str:
    """Return the type and the first line of a library's exception."""
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line}"


def _find_cached_file(repository: str, filenames: Sequence[str]) -> Path | None:
    """Return the first of `filenames` that the hub cache holds for `repository`."""
    repository_id, _, revision = repository.partition("@")
    try:
        results = [try_to_load_from_cache(repository_id, name, revision=revision or None) for name in filenames]
    except hub_errors.HFValidationError as error:
        raise UserError(f"{repository} is not a valid repository id: {error}") from None
    return next((Path(result) for result in results if isinstance(result, str)), None)


def _describe_hub_error(error: Exception, repository_id: str) -> str:
    # huggingface_hub reports every failed metadata request, even an HTTP 503, as a cache miss with a cause.
    is_metadata_failure = isinstance(error, hub_errors.LocalEntryNotFoundError)
    cause = (error.__cause__ or error) if is_metadata_failure else error
    if isinstance(cause, hub_errors.OfflineModeIsEnabled):
        return f"it is not cached, and HF_HUB_OFFLINE is set. {_OFFLINE_HINT}"
    if isinstance(cause, hub_errors.GatedRepoError):
        return (
            f"the repository is gated. Request access at https://huggingface.co/{repository_id}, "
            "and set HF_TOKEN to a token of that account."
        )
    if isinstance(cause, hub_errors.RepositoryNotFoundError):
        return "the repository does not exist or is private. Check model.backbone; for a private one, set HF_TOKEN."
    if isinstance(cause, hub_errors.RevisionNotFoundError):
        return "the revision does not exist. Check the text after the @ in model.backbone."
    if isinstance(cause, hub_errors.HfHubHTTPError):
        return _describe_http_status(cause.response.status_code, cause.server_message)
    if is_metadata_failure or type(cause).__name__ == "ProxyError":
        return f"it is not cached, and the hub is unreachable ({format_error(cause)}). {_OFFLINE_HINT}"
    if isinstance(cause, OSError) and cause.errno and not isinstance(cause, ConnectionError | TimeoutError):
        return f"writing to {hub_constants.HF_HUB_CACHE} failed ({cause.strerror}). HF_HUB_CACHE selects another cache."
    return f"the download was interrupted ({format_error(cause)}). Run the same command again."


def _describe_http_status(status_code: int, server_message: str | None) -> str:
    status = f"HTTP {status_code}: {server_message}" if server_message else f"HTTP {status_code}"
    if status_code >= 500 or status_code in (408, 429):
        return f"the hub is temporarily unavailable ({status}). Run the same command again later."
    hint = " Check HF_TOKEN and its permissions." if status_code in (401, 403) else ""
    return f"the hub rejected the request ({status}).{hint}"
