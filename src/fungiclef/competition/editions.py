"""The competition's editions, read from editions.yaml."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Any

import yaml

from fungiclef.errors import get_registered

SPLITS = ("train", "val", "test")
DEFAULT_EDITION = "2022"


@dataclass(frozen=True)
class Edition:
    """The file layout, submission format and metric of one edition. Each field is a key in editions.yaml."""

    name: str
    tables: dict[str, list[str]] = field(default_factory=dict)
    """For each split, glob patterns of the annotation table's name, in lower case and without the suffix."""
    image_directories: dict[str, list[str]] = field(default_factory=dict)
    """For each split, the candidate directories. The first of those with the most images is used."""
    includes: str | None = None
    """An edition whose tables come with this one's download, and therefore do not identify that edition."""
    detection_patterns: list[str] = field(default_factory=list)
    """The table patterns that identify this edition, if not all of `tables` do."""
    submission_columns: tuple[str, str] = ("ObservationId", "ClassId")
    """The headers of the observation id column and the prediction column."""
    top_k: int = 1
    """The number of ranked predictions for each observation."""
    metric: str = "macro_f1"
    open_set: bool = True
    """False if no test image belongs to an unknown class, so that -1 is never predicted."""

    @property
    def signature(self) -> list[str]:
        """The table patterns by which the edition is detected."""
        return self.detection_patterns or [pattern for patterns in self.tables.values() for pattern in patterns]


@cache
def load_editions() -> dict[str, Edition]:
    """Return all editions by name, in the order of editions.yaml."""
    entries = yaml.safe_load(Path(__file__).with_suffix(".yaml").read_bytes())
    return {name: Edition(name, **fields) for name, fields in entries.items()}


def get_edition(name: str | None) -> Edition:
    """Return the edition called `name`, or the default edition for None."""
    return get_registered(name or DEFAULT_EDITION, load_editions(), "edition")


def get_edition_from_origin(origin: Mapping[str, Any], name: str | None = None) -> Edition:
    """Return the edition of the data that a scores file came from, with that data's `open_set`.

    Args:
        origin: The `origin` of a scores file. If it does not record `open_set`, the edition's value applies.
        name: Another edition, whose format and metric to use. Closed-set data stays closed under it.
    """
    recorded = get_edition(origin.get("edition"))
    open_set = origin.get("open_set", recorded.open_set)
    if name is None or name == recorded.name:
        return replace(recorded, open_set=open_set)
    requested = get_edition(name)
    return replace(requested, open_set=open_set and requested.open_set)
