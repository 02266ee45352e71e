"""The `--set KEY=VALUE` overrides of dataset discovery: edition, tables, image directories, columns and `open_set`."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from fungiclef.competition.editions import SPLITS
from fungiclef.config.schema import METADATA_COLUMNS_KEY
from fungiclef.data.annotations import (
    FIELD_ALIASES,
    check_metadata_columns,
    has_column,
    parse_metadata_columns,
    select_column_overrides,
)
from fungiclef.errors import UserError, find_closest_match

_PATH_KEYS = tuple(f"{split}_{kind}" for split in SPLITS for kind in ("table", "photos"))
_VALID_KEYS = ("edition", "class_level", "open_set", METADATA_COLUMNS_KEY, *FIELD_ALIASES, *_PATH_KEYS)


@dataclass(frozen=True)
class DataOverrides:
    explicit: Mapping[str, str]
    """The overrides of the current command. A path or column that does not exist is an error."""
    inherited: Mapping[str, str]
    """The overrides that a model was trained with. A path or column that does not exist is ignored."""
    root: Path
    """The data directory."""

    def __post_init__(self) -> None:
        unknown_keys = [key for key in self.explicit if key not in _VALID_KEYS]
        if unknown_keys:
            key = unknown_keys[0]
            raise UserError(f"Unknown data override '{key}'. Did you mean {find_closest_match(key, _VALID_KEYS)}?")
        parse_open_set(self.explicit)  # fail early on an invalid value

    @property
    def columns(self) -> dict[str, str]:
        """The overridden column name of each field."""
        return select_column_overrides({**self.inherited, **self.explicit})

    @property
    def metadata_columns(self) -> list[str]:
        """The normalized names of the custom metadata columns."""
        return parse_metadata_columns({**self.inherited, **self.explicit})

    def check_metadata_columns(self, header: list[str], source_name: str) -> None:
        """Raise UserError unless `header`, that of the first split, has valid explicit metadata columns."""
        check_metadata_columns(parse_metadata_columns(self.explicit), header, self.filter_columns(header), source_name)

    def filter_columns(self, header: list[str]) -> dict[str, str]:
        """Return the column overrides that `header` contains. A test table, for example, has no label column."""
        entries = [*select_column_overrides(self.inherited).items(), *select_column_overrides(self.explicit).items()]
        return {field: column for field, column in entries if has_column(header, column)}

    def resolve_explicit_path(self, key: str) -> Path | None:
        """Resolve an explicit path relative to `root`, or else to the working directory. Return None if it is unset."""
        if key not in self.explicit:
            return None
        value = self.explicit[key]
        path_in_root = self.root / value
        path = path_in_root if path_in_root.exists() else Path(value).expanduser().absolute()
        if not path.exists():
            raise UserError(f"{key}={value} is invalid: {path_in_root} does not exist.")
        expects_directory = key.endswith("_photos")
        if path.is_dir() != expects_directory:
            raise UserError(
                f"{key}={value} is invalid: {path} is not a {'directory' if expects_directory else 'file'}."
            )
        return Path(os.path.normpath(path))

    def resolve_inherited_path(self, key: str) -> Path | None:
        """Resolve an inherited path relative to `root`. Return None if it is unset or does not exist."""
        if key not in self.inherited:
            return None
        path = Path(os.path.normpath(self.root / self.inherited[key]))
        return path if path.exists() else None


def parse_open_set(overrides: Mapping[str, str]) -> bool | None:
    """Return the value of the `open_set` key, or None if `overrides` lacks it."""
    if "open_set" not in overrides:
        return None
    value = overrides["open_set"]
    if value.lower() not in ("true", "false"):
        raise UserError(f"open_set={value} is invalid. Expected true or false.")
    return value.lower() == "true"
