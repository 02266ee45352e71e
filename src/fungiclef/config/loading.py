"""Load YAML files with `base:` inheritance and `section.key=value` overrides, and validate them against a schema."""

import json
import math
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, get_args

import yaml
from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from fungiclef.errors import UserError, find_closest_match

Overrides = Mapping[str, Any] | Sequence[str]
"""Either {"train.epochs": 8} or ["train.epochs=8"]."""

_PACKAGE_DIRECTORY = Path(__file__).parents[1]
# A wheel has the configs inside the package, and a checkout has them at its root.
_IS_WHEEL = (_PACKAGE_DIRECTORY / "configs").is_dir()
CONFIG_DIRECTORY = (_PACKAGE_DIRECTORY if _IS_WHEEL else _PACKAGE_DIRECTORY.parents[1]) / "configs"


def find_config_file(name: str | Path, builtin_directory: Path = CONFIG_DIRECTORY, relative_to: Path = Path()) -> Path:
    """Resolve a path, or the name of a built-in config, to a YAML file. The suffix is optional.

    Args:
        name: A path, or a name such as "finetune".
        builtin_directory: The directory of the built-in configs or recipes.
        relative_to: The base of a relative path. A file there takes precedence over a built-in one.
    """
    stem = Path(name).as_posix().removeprefix("configs/").removeprefix("recipes/").removesuffix(".yaml")
    for path in (relative_to / name, relative_to / f"{name}.yaml", builtin_directory / f"{stem}.yaml"):
        if path.is_file():
            return path
    builtin_names = [
        path.relative_to(builtin_directory).with_suffix("").as_posix() for path in builtin_directory.rglob("*.yaml")
    ]
    closest_name = find_closest_match(stem, builtin_names)
    raise UserError(f"The config file {name} does not exist. The closest built-in name is {closest_name}.")


def load_config[Schema: BaseModel](schema: type[Schema], path: Path, overrides: Overrides = ()) -> Schema:
    """Read a YAML file and its bases, apply `overrides`, and validate the result."""
    settings = apply_overrides(_read_with_bases(path), overrides)
    return validate_config(schema, settings, str(path))


def apply_overrides(settings: dict[str, Any], overrides: Overrides) -> dict[str, Any]:
    """Return the nested `settings` with `overrides` merged in. `settings` is not modified."""
    for dotted_key, value in parse_overrides(overrides).items():
        nested_value = os.fspath(value) if isinstance(value, os.PathLike) else value
        for key in reversed(dotted_key.split(".")):
            nested_value = {key: nested_value}
        settings = _merge_recursively(settings, nested_value)
    return settings


def parse_overrides(overrides: Overrides) -> dict[str, Any]:
    """Return the override values by dotted key. If a key is repeated, the last value applies."""
    if isinstance(overrides, Mapping):
        return dict(overrides)
    values = {}
    for override in overrides:
        key, separator, text = override.partition("=")
        if not separator:
            raise UserError(f"Invalid override '{override}'. Expected section.key=value, as in train.epochs=1.")
        values[key] = _parse_yaml(text, override)
    return values


def format_overrides(overrides: Mapping[str, Any]) -> list[str]:
    """Format overrides as `key=value` arguments. This is the inverse of `parse_overrides`."""
    json_values = json.loads(json.dumps(overrides, default=os.fspath))
    arguments = []
    for key, value in json_values.items():
        # Inside a list, PyYAML writes any value on one line and without a document end marker.
        list_text = yaml.safe_dump([value], default_flow_style=True, width=math.inf).strip()
        arguments.append(f"{key}={list_text[1:-1]}")
    return arguments


def validate_config[Schema: BaseModel](schema: type[Schema], settings: Any, source: str) -> Schema:
    """Validate `settings`, or raise a UserError that names `source` and each invalid key."""
    try:
        return schema.model_validate(settings)
    except ValidationError as error:
        messages = [_format_validation_error(schema, details) for details in error.errors()]
        raise UserError(f"{source}: " + "\n  ".join(messages)) from None


def validate_stored_config[Schema: BaseModel](schema: type[Schema], stored: dict[str, Any]) -> tuple[Schema, list[str]]:
    """Validate a config that another version of the code stored, dropping the keys that `schema` rejects.

    Returns:
        The config, and the dotted keys that were dropped.
    """
    try:
        return schema.model_validate(stored), []
    except ValidationError as error:
        rejected_keys = {tuple(map(str, details["loc"][:2])) for details in error.errors()}
    accepted_settings = {
        section: {key: value for key, value in values.items() if (section, key) not in rejected_keys}
        for section, values in stored.items()
        if (section,) not in rejected_keys
    }
    return schema.model_validate(accepted_settings), sorted(map(".".join, rejected_keys))


def describe_fields(schema: type[BaseModel], prefix: str = "") -> Iterator[tuple[str, str]]:
    """Yield each dotted key of `schema`, with a help text that gives its default and its description."""
    for name, field in schema.model_fields.items():
        annotations = (field.annotation, *get_args(field.annotation))
        nested_schemas = [
            annotation
            for annotation in annotations
            if isinstance(annotation, type) and issubclass(annotation, BaseModel)
        ]
        if nested_schemas:
            yield from describe_fields(nested_schemas[0], f"{prefix}{name}.")
        else:
            yield prefix + name, f"({field.default}) {field.description}"


def _format_validation_error(schema: type[BaseModel], details: ErrorDetails) -> str:
    key = ".".join(map(str, details["loc"]))
    value = details["input"]
    if details["type"] != "extra_forbidden":
        is_scalar = isinstance(value, str | int | float)
        return f"{key}: {details['msg']}" + (f" (got {value!r})" if is_scalar else "")
    if isinstance(value, dict) and value:  # a misspelled section: its first key improves the suggestion
        key += f".{next(iter(value))}"
    return f"unknown key {key}; did you mean {find_closest_match(key, dict(describe_fields(schema)))}?"


def _read_with_bases(path: Path, descendants: tuple[Path, ...] = ()) -> dict[str, Any]:
    """Read a YAML file, merged over its `base`. `descendants` are the files that inherit from it."""
    if path.resolve() in descendants:
        raise UserError(f"{path} inherits from itself through `base`.")
    settings = _parse_yaml(path.read_bytes(), path) or {}
    if not isinstance(settings, dict):
        raise UserError(f"{path} must contain a YAML mapping, but contains a {type(settings).__name__}.")
    base_name = settings.pop("base", None)
    if not base_name:
        return settings
    recipe_directory = CONFIG_DIRECTORY / "recipes"
    builtin_directory = recipe_directory if (recipe_directory / f"{base_name}.yaml").is_file() else CONFIG_DIRECTORY
    base_path = find_config_file(str(base_name), builtin_directory, relative_to=path.parent)
    base_settings = _read_with_bases(base_path, (*descendants, path.resolve()))
    return _merge_recursively(base_settings, settings)


def _merge_recursively(base: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    merged = dict(base)
    for key, value in changes.items():
        if isinstance(value, dict) and isinstance(base.get(key), dict):
            merged[key] = _merge_recursively(base[key], value)
        else:
            merged[key] = value
    return merged


def _parse_yaml(text: str | bytes, source: object) -> Any:
    try:
        return yaml.load(text, _StrictLoader)
    except yaml.YAMLError as error:
        raise UserError(f"{source} is not valid YAML: {error}") from None


class _StrictLoader(yaml.SafeLoader):
    """A safe loader that rejects duplicate keys, of which PyYAML keeps the last, and reads only decimal integers."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> Any:
        seen_keys = set()
        for key_node, _ in node.value:
            if not isinstance(key_node, yaml.ScalarNode):
                continue
            if key_node.value in seen_keys:
                line_number = key_node.start_mark.line + 1
                raise yaml.YAMLError(f"duplicate key {key_node.value} (line {line_number}). Merge the two entries.")
            seen_keys.add(key_node.value)
        return super().construct_mapping(node, deep)

    def construct_decimal_int(self, node: yaml.ScalarNode) -> int | str:
        """Keep 010 and 1:30 as text for the schema to parse. YAML 1.1 reads them as octal 8 and sexagesimal 90."""
        return node.value if re.match(r"[-+]?0\d|.*:", node.value) else self.construct_yaml_int(node)


_StrictLoader.add_constructor("tag:yaml.org,2002:int", _StrictLoader.construct_decimal_int)
