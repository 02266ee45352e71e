"""Loading of third-party weights, without executing code from the file and without skipping any tensor."""

import inspect
import math
import pickle
import re
import zipfile
from collections import Counter, OrderedDict
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any, NamedTuple

import numpy as np
import timm
import torch
import torch.nn.functional as F
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn

from fungiclef.errors import UserError, format_items
from fungiclef.models.metaformer import MetaFormer
from fungiclef.models.serialization import StateDict, strip_prefix

# The file names that fungiclef, timm and open_clip use in a run directory or a hub repository.
OPEN_CLIP_FILENAMES = ("open_clip_model.safetensors", "open_clip_pytorch_model.bin")
WEIGHTS_FILENAMES = ("model.safetensors", "pytorch_model.bin", *OPEN_CLIP_FILENAMES)

_PREFERRED_KEYS = ("model", "state_dict_ema", "state_dict")
# torch.compile, FSDP and gradient checkpointing insert these wherever they wrap a module.
_WRAPPER_PREFIX = re.compile(r"\b(_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\.")
_CONFIG_CLASSES = (
    "argparse.Namespace",
    "yacs.config.CfgNode",
    "easydict.EasyDict",
    "lightning.fabric.utilities.data.AttributeDict",
    "lightning_fabric.utilities.data.AttributeDict",
    "pytorch_lightning.utilities.parsing.AttributeDict",
)

# Substitutions from the keys of github.com/dqshuai/MetaFormer to those of `MetaFormer`, applied in order.
_METAFORMER_KEY_SUBSTITUTIONS: list[tuple[str, Any]] = [
    (r"^stage_0\.([036])\.", lambda match: f"stem.layers.{int(match[1]) // 3}.conv."),
    (r"^stage_0\.([14])\.", lambda match: f"stem.layers.{int(match[1]) // 3}.norm."),
    (r"^bn1\.", "stem.layers.2.norm."),
    (r"\._(expand|depthwise|project)_conv\.", r".\1.conv."),
    (r"\._bn0\.", ".expand.norm."),
    (r"\._bn1\.", ".depthwise.norm."),
    (r"\._bn2\.", ".project.norm."),
    (r"\._se_reduce\.", ".gate.fc1."),
    (r"\._se_expand\.", ".gate.fc2."),
    (r"^stage_([34])\.0\.patch_embed\.proj\.", r"stage\1.patch_conv."),
    (r"^stage_([34])\.0\.patch_embed\.norm\.", r"stage\1.patch_norm."),
    (r"^stage_([34])\.", r"stage\1.blocks."),
    (r"^stage_([12])\.", r"stage\1."),
    (r"\.attn\.relative_position_bias_table", ".bias_table"),
    (r"\.attn\.(qkv|proj)\.", r".\1."),
    (r"^cls_token_([12])", lambda match: f"stage{int(match[1]) + 2}.class_token"),
    (r"^meta_(\d)_head_([12])\.", lambda match: f"stage{int(match[2]) + 2}.metadata.{int(match[1]) - 1}.embed."),
    (r"embed\.3\.w1\.", "first.0."),
    (r"embed\.3\.w2\.", "second.0."),
    (r"embed\.3\.norm_fn1\.", "first.2."),
    (r"embed\.3\.norm_fn2\.", "second.2."),
    (r"^norm_([12])\.", lambda match: f"norm{int(match[1]) + 2}."),
    (r"^cl_1_fc\.", "lift."),
    (r"^aggregate\.", "mix."),
]
_METAFORMER_UNUSED_KEY = re.compile(r"relative_position_index$|^genus_head\.")
_METAFORMER_TASK_SPECIFIC_KEY = re.compile(r"^head\.|\.metadata\.")


def find_weights_file(location: Path) -> Path | None:
    """Return `location` if it is a file, or else the weights file in that run directory or repository."""
    candidates = [location, *(location / filename for filename in WEIGHTS_FILENAMES)]
    return next((path for path in candidates if path.is_file()), None)


def read_state_dict(path: Path) -> StateDict:
    """Return every tensor in a safetensors or `torch.save` file. The keys of nested dicts are joined with dots."""
    with path.open("rb") as file:
        signature = file.read(9)
    if signature[8:] == b"{":
        content = _read_safetensors(path)
    elif signature.startswith((b"PK", pickle.PROTO)):
        content = _read_pickle(path, is_zip=signature.startswith(b"PK"))
    else:
        raise UserError(
            f"{path} ({path.stat().st_size:,} bytes) is neither a safetensors file nor a PyTorch file. It may be an "
            "HTML page or a Git LFS pointer from a failed download. Download it again."
        )
    state_dict = {_WRAPPER_PREFIX.sub("", name): tensor for name, tensor in _flatten_tensors(content).items()}
    if not state_dict:
        raise UserError(f"{path} contains no named tensors. Save the network's state_dict().")
    return state_dict


def _read_safetensors(path: Path) -> StateDict:
    try:
        return load_file(path)
    except SafetensorError as error:
        raise UserError(f"{path} is truncated or corrupt ({error}). Copy or download it again.") from None


def _read_pickle(path: Path, is_zip: bool) -> Any:
    if is_zip and not zipfile.is_zipfile(path):  # a zip file ends with its central directory
        raise UserError(f"{path} is truncated. Copy or download it again.")
    try:
        with torch.serialization.safe_globals(_get_safe_globals()), path.open("rb") as file:
            return torch.load(file, "cpu", weights_only=True)
    except (pickle.UnpicklingError, RuntimeError, EOFError, LookupError, ValueError) as error:
        rejected_global = re.search(r"GLOBAL (\S+)", str(error))
        if rejected_global:
            raise UserError(
                f"{path} contains a Python object ({rejected_global[1]}), and unpickling it could execute code. "
                "In the program that wrote the file, save only the network's state_dict()."
            ) from None
        cause = str(error).strip().split(". ")[0] or "unexpected end of file"
        raise UserError(f"Failed to read {path} as a torch.save file: {cause}.") from None


def _get_safe_globals() -> list[Any]:
    """Return substitutes for the config objects that trainers save with the tensors, so they load as plain data."""
    numpy_scalar = np.float64(0).__reduce__()[0]
    return [
        *((OrderedDict, class_name) for class_name in _CONFIG_CLASSES),
        (numpy_scalar, "numpy.core.multiarray.scalar"),
        (numpy_scalar, "numpy._core.multiarray.scalar"),
        np.dtype,
        np.dtypes.Float64DType,
        np.dtypes.Float32DType,
        np.dtypes.Int64DType,
        (PurePosixPath, "pathlib.PosixPath"),
        (PureWindowsPath, "pathlib.WindowsPath"),
    ]


def _flatten_tensors(content: Any, prefix: str = "") -> StateDict:
    """Flatten nested dicts. `_PREFERRED_KEYS` come first, because the first of several matching prefixes is loaded."""
    if not isinstance(content, dict):
        return {}
    preferred_items = {key: content[key] for key in _PREFERRED_KEYS if key in content}
    tensors = {}
    for key, value in (preferred_items | content).items():
        if isinstance(value, Tensor):
            tensors[f"{prefix}{key}"] = value
        else:
            tensors |= _flatten_tensors(value, f"{prefix}{key}.")
    return tensors


def load_metaformer_weights(network: MetaFormer, path: Path, head: nn.Module | None = None) -> None:
    """Load a MetaFormer that was saved with its authors' keys or with fungiclef's.

    Args:
        network: Updated in place.
        path: The weights file.
        head: If given, it receives the file's classifier, and the metadata embedders are loaded too.
    """

    def should_load(name: str) -> bool:
        if _METAFORMER_UNUSED_KEY.search(name):
            return False
        return head is not None or not _METAFORMER_TASK_SPECIFIC_KEY.search(name)

    def convert_state_dict(state_dict: StateDict) -> StateDict:
        renamed = {_convert_metaformer_key(name): tensor for name, tensor in state_dict.items()}
        return {name: tensor for name, tensor in renamed.items() if should_load(name)}

    target = network.state_dict()
    if head is not None:
        target |= head.state_dict(prefix="head.")
    target = {name: tensor for name, tensor in target.items() if should_load(name)}
    _load_best_prefix(target, path, convert_state_dict)


def _convert_metaformer_key(name: str) -> str:
    for pattern, replacement in _METAFORMER_KEY_SUBSTITUTIONS:
        name = re.sub(pattern, replacement, name)
    return name


def load_timm_weights(network: Any, architecture: str, path: Path) -> None:
    """Load everything but the file's classifier into a timm network. timm's loader would ignore missing keys."""
    target = network.state_dict()
    non_persistent_buffers = dict(network.named_buffers()).keys() - target.keys()
    top_level_modules = {name.partition(".")[0] for name in target} - {"head"}
    # A model family's filter converts its authors' keys and resizes the position embeddings.
    family_module = inspect.getmodule(timm.model_entrypoint(architecture))
    checkpoint_filter = getattr(family_module, "checkpoint_filter_fn", None)

    def should_load(name: str) -> bool:
        # An extra key inside one of the network's modules is kept, so that a deeper network's weights are rejected.
        is_inside_network = name.partition(".")[0] in top_level_modules and name not in non_persistent_buffers
        return name in target or is_inside_network

    def convert_state_dict(state_dict: StateDict) -> StateDict:
        if checkpoint_filter:
            # The filter may fail on another architecture's weights. `copy_state_dict` then reports the differences.
            with suppress(LookupError, RuntimeError, AssertionError, AttributeError, ValueError):
                state_dict = checkpoint_filter(dict(state_dict), network)
        return {name: tensor for name, tensor in state_dict.items() if should_load(name)}

    _load_best_prefix(target, path, convert_state_dict)


def _load_best_prefix(target: StateDict, path: Path, convert_state_dict: Callable[[StateDict], StateDict]) -> None:
    """Load the first key prefix that matches `target` best. Trainers add prefixes such as `module.`."""
    state_dict = read_state_dict(path)
    prefixes = _find_common_prefixes(state_dict, min_count=len(target) // 2)
    candidates = [convert_state_dict(strip_prefix(state_dict, prefix)) for prefix in prefixes]

    def count_mismatches(candidate: StateDict) -> tuple[int, int]:
        mismatches = _find_mismatches(target, _adapt_state_dict(candidate, target))
        return len(mismatches.missing_keys), sum(map(len, mismatches))

    copy_state_dict(target, min(candidates, key=count_mismatches), path)


def _find_common_prefixes(state_dict: StateDict, min_count: int) -> list[str]:
    """Return the empty prefix, then the dotted prefixes of at least `min_count` keys, in file order."""
    counts = Counter(name[: dot.end()] for name in state_dict for dot in re.finditer(r"\.", name))
    return ["", *(prefix for prefix, count in counts.items() if count >= min_count)]


def copy_state_dict(target: StateDict, source: StateDict, source_name: Path | str) -> None:
    """Copy `source` into the tensors of `target`. MetaFormer's bias tables are resized to the target's resolution.

    Raises:
        UserError: If the keys or any other shapes differ. The message names `source_name`.
    """
    source = _adapt_state_dict(source, target)
    mismatches = _find_mismatches(target, source)
    if any(mismatches):
        labels = ("missing keys", "unexpected keys", "size mismatch for")
        details = "; ".join(
            f"{label} {format_items(names, 3)}" for label, names in zip(labels, mismatches, strict=True) if names
        )
        raise UserError(f"{source_name} does not match this model: {details}. Set model.backbone to its architecture.")
    for name, tensor in target.items():
        tensor.copy_(source[name])


class _Mismatches(NamedTuple):
    missing_keys: list[str]
    unexpected_keys: list[str]
    shape_mismatches: list[str]


def _find_mismatches(target: StateDict, source: StateDict) -> _Mismatches:
    return _Mismatches(
        missing_keys=sorted(target.keys() - source.keys()),
        unexpected_keys=sorted(source.keys() - target.keys()),
        shape_mismatches=[name for name in target if name in source and source[name].shape != target[name].shape],
    )


def _adapt_state_dict(source: StateDict, target: StateDict) -> StateDict:
    adapted = dict(source)
    for name, tensor in target.items():
        if name.endswith(".bias_table") and name in source:
            adapted[name] = _resize_bias_table(source[name], num_rows=len(tensor))
        elif name.endswith(".num_batches_tracked"):  # older files lack this counter, which nothing reads
            adapted.setdefault(name, tensor)
    return adapted


def _resize_bias_table(table: Tensor, num_rows: int) -> Tensor:
    """Interpolate the square grid of patch offsets. Row 0 belongs to the class and metadata tokens and is kept."""
    if len(table) == num_rows:
        return table
    source_size = math.isqrt(len(table) - 1)
    target_size = math.isqrt(num_rows - 1)
    offset_grid = table[1:].T.reshape(1, -1, source_size, source_size).float()
    resized_grid = F.interpolate(offset_grid, target_size, mode="bicubic")
    return torch.cat([table[:1], resized_grid.flatten(2)[0].T])
