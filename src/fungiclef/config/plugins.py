"""Plugins: users' Python files that register methods and losses under the names that a config refers to."""

import importlib.util
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from fungiclef.errors import UserError

# The file that defines each registered entry, by (setting, name). None for a notebook or the main script.
_source_files: dict[tuple[str, str], Path | None] = {}


def load_plugin(path: Path) -> None:
    """Import the Python file `path`, which may import the modules beside it. Its exceptions propagate."""
    path = path.absolute()
    spec = importlib.util.spec_from_file_location(f"fungiclef_plugin_{path.stem}", path)
    if spec is None or spec.loader is None or not path.is_file():
        raise UserError(f"--plugin {path} must be an existing .py file.")
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))
    module = importlib.util.module_from_spec(spec)
    sys.modules[spec.name] = module
    spec.loader.exec_module(module)


def register_entry(registry: dict[str, Any], setting: str, name: str, entry: Callable[..., Any]) -> None:
    """Make `name` a valid value of `setting`. An earlier plugin's entry is replaced, as when a notebook cell reruns.

    Raises:
        UserError: If `name` is that of a built-in entry, which stored configs refer to.
    """
    if name in registry and not is_plugin(setting, name):
        raise UserError(f"{setting}={name} is built in. Register {entry.__name__} under another name.")
    registry[name] = entry
    # Importing the main script again would rerun it, so it does not count as a file.
    module = None if entry.__module__ == "__main__" else sys.modules.get(entry.__module__)
    filename = getattr(module, "__file__", None)
    _source_files[setting, name] = Path(filename) if filename else None


def validate_entry_name(name: object, decorator: str) -> None:
    """Reject a `decorator` that is used without parentheses, which would silently register nothing."""
    if not isinstance(name, str):
        raise UserError(f'{decorator} takes a name, as in @fungiclef.{decorator}("mine"), but got {name!r}.')


def is_plugin(setting: str, name: str) -> bool:
    return (setting, name) in _source_files


def get_plugin_file(setting: str, name: str) -> Path | None:
    return _source_files.get((setting, name))


def list_plugin_files() -> list[Path]:
    """Return the files that another process must load to have the same entries."""
    return list(dict.fromkeys(path for path in _source_files.values() if path))


def are_plugins_importable() -> bool:
    """Return False if an entry is defined in a notebook or in the main script, and so exists in this process only."""
    return all(_source_files.values())
