"""Display names that distinguish a report's models by their paths and config differences."""

import os
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fungiclef.errors import UserError, format_items
from fungiclef.provenance import Provenance, find_config_differences, flatten_config

_SEED_KEY = "train.seed"
_SEED_DEPENDENT_PATH_KEYS = ("model.init", "data.pseudo_labels")
_MIN_NAMED_SETTINGS = 2


@dataclass(frozen=True)
class ModelName:
    """The names of one model.

    Attributes:
        file_name: The distinguishing components of its scores file's path. The CSV tables use it.
        method: The same for runs that differ only in their seed.
        title: A unique name for the page.
    """

    file_name: str
    method: str
    title: str


def create_model_names(
    paths: Sequence[Path], provenances: Sequence[Provenance], methods: Sequence[str] | None = None
) -> list[ModelName]:
    """Name each scores file. `methods` replaces the method names that are derived from the configs."""
    file_names = _shorten_paths(paths)
    methods = methods or _derive_method_names(provenances, file_names)
    titles = []
    for method, provenance in zip(methods, provenances, strict=True):
        if methods.count(method) > 1 and "config" in provenance:
            titles.append(f"{method}, seed {flatten_config(provenance['config']).get(_SEED_KEY)}")
        else:
            titles.append(method)
    return [
        ModelName(file_name, method, title if titles.count(title) == 1 else f"{method}, {file_name}")
        for file_name, method, title in zip(file_names, methods, titles, strict=True)
    ]


def _shorten_paths(paths: Sequence[Path]) -> list[str]:
    """Return the stems if they are unique, or else the paths without their common prefix and common file name."""
    paths = [Path(os.path.abspath(path)) for path in paths]  # noqa: PTH100 - resolve() would lose a symlink's name
    duplicate_paths = sorted({str(path) for path in paths if paths.count(path) > 1})
    if duplicate_paths:
        raise UserError(f"Scores files are passed more than once: {format_items(duplicate_paths)}.")
    if len({path.stem for path in paths}) == len(paths):
        return [path.stem for path in paths]
    if len({path.name for path in paths}) == 1:
        paths = [path.parent for path in paths]
    common_directory = os.path.commonpath([path.parent for path in paths])
    return [path.relative_to(common_directory).as_posix() for path in paths]


def _derive_method_names(provenances: Sequence[Provenance], file_names: Sequence[str]) -> list[str]:
    """Name each run by its architecture and the settings in which that architecture's runs differ.

    A file without a config keeps its entry of `file_names`.
    """
    indices_by_architecture: defaultdict[str, list[int]] = defaultdict(list)
    for model_index, provenance in enumerate(provenances):
        if "config" in provenance:
            indices_by_architecture[_get_architecture_name(provenance["config"])].append(model_index)

    method_names = list(file_names)
    for architecture, model_indices in indices_by_architecture.items():
        differences = find_config_differences(_get_seed_independent_config(provenances[i]) for i in model_indices)
        keys = _select_distinguishing_keys(differences)
        for model_index, settings in zip(model_indices, differences, strict=True):
            assignments = [f"{key.partition('.')[2]}={settings[key]}" for key in keys if settings.get(key) is not None]
            method_names[model_index] = ", ".join([architecture, *assignments])
    return method_names


def _get_architecture_name(config: dict[str, Any]) -> str:
    method = "probe" if config["probe"]["heads"] else config["model"]["method"]
    backbone = config["model"]["backbone"].partition(".")[0]
    return backbone if method == "plain" else f"{backbone} {method}"


def _get_seed_independent_config(provenance: Provenance) -> dict[str, dict[str, Any]]:
    """Return the run's config without the values that depend on the seed, and with the TTA that was really used."""
    settings = flatten_config(provenance["config"])
    settings.pop(_SEED_KEY, None)
    for key in _SEED_DEPENDENT_PATH_KEYS:
        settings[key] = "yes" if settings.get(key) else "no"
    settings["infer.tta"] = provenance.get("tta") or settings.get("infer.tta")

    config: dict[str, dict[str, Any]] = {}
    for key, value in settings.items():
        section, _, name = key.partition(".")
        config.setdefault(section, {})[name] = value
    return config


def _select_distinguishing_keys(differences: Sequence[dict[str, Any]]) -> list[str]:
    """Return the first `_MIN_NAMED_SETTINGS` differing keys, and each later key that distinguishes more runs."""

    def count_distinct_runs(keys: Sequence[str]) -> int:
        return len({str([settings.get(key) for key in keys]) for settings in differences})

    selected_keys: list[str] = []
    for key in dict.fromkeys(key for settings in differences for key in settings):
        is_informative = count_distinct_runs([*selected_keys, key]) > count_distinct_runs(selected_keys)
        if len(selected_keys) < _MIN_NAMED_SETTINGS or is_informative:
            selected_keys.append(key)
    return selected_keys
