"""The list of poisonous classes, by class id or by species name."""

import logging
import re
from collections.abc import Mapping
from difflib import SequenceMatcher, get_close_matches
from itertools import chain
from pathlib import Path

import numpy as np
import pandas as pd

from fungiclef.class_index import find_candidate_ids, normalize_name, strip_authors
from fungiclef.data.annotations import FIELD_ALIASES, find_label_fields
from fungiclef.data.cell_parsers import is_edibility_header, parse_class_id, parse_class_name, parse_poison_flags
from fungiclef.data.csv_reader import TableReader, find_column_indices, list_aliases, read_header, read_text
from fungiclef.errors import UserError, format_items

logger = logging.getLogger(__name__)

_ALIASES = {
    "label": (*FIELD_ALIASES["label"], "id"),
    "name": (*FIELD_ALIASES["name"], "name"),
    "poisonous": (
        *("poisonous", "is_poisonous", "poison", "poison_status", "toxic", "is_toxic", "toxicity"),
        *("non_poisonous", "non_toxic", "edible", "is_edible", "edibility", "status"),
    ),
}
_MIN_TYPO_SIMILARITY = 0.75
_MAX_TYPO_EDITS = 2
_INFRASPECIFIC_SUFFIX = re.compile(r" (var|subsp|f) .*")


class PoisonList:
    """A table with a poison status column, or a file that lists only the poisonous classes, one per line.

    Attributes:
        ids: The class ids of the poisonous rows, or None if the file has no ids.
        names: The species names of the poisonous rows.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        reader = _open_poison_table(path)
        is_poisonous = parse_poison_flags(reader) if "poisonous" in reader else np.full(len(reader), True)
        id_field, name_field = find_label_fields(reader)
        if not (id_field or name_field):
            raise UserError(f"{path} has no class column. Add a column class_id or species.")

        self.ids: set[int] | None = None
        if id_field:
            self.ids = set(reader.parse_column(id_field, parse_class_id, np.int64)[is_poisonous].tolist())
        names = reader.parse_column(name_field, parse_class_name) if name_field else np.full(len(reader), "", object)
        self.names: list[str] = [name for name in names[is_poisonous] if name]
        self._all_names: list[str] = [name for name in names if name]
        self._has_unnamed_poisonous_row = len(self.names) < is_poisonous.sum()

        class_keys = pd.Series(reader.get_text(id_field or "") + " " + names).str.strip()
        conflicts = set(class_keys[is_poisonous]) & set(class_keys[~is_poisonous])
        if conflicts:
            raise UserError(
                f"{path} lists {format_items(sorted(conflicts))} as both poisonous and edible. Keep one row per class."
            )

    @property
    def has_names(self) -> bool:
        return bool(self._all_names)

    def resolve_class_ids(self, class_names: Mapping[int, str]) -> set[int]:
        """Return the ids of the poisonous classes among `class_names`.

        Names take precedence over the list's ids, which may be those of another dataset.

        Raises:
            UserError: If no name matches a class, or a poisonous name is probably a misspelled class.
        """
        has_species_names = any(name and not name.isdigit() for name in class_names.values())
        if self.ids is not None and not (self.has_names and has_species_names):
            return self.ids

        matches = _match_species(self._all_names, class_names)
        listed_ids = set(chain(*matches.values()))
        unlisted_names = [name for class_id, name in class_names.items() if name and class_id not in listed_ids]
        self._reject_near_misses([name for name in self.names if not matches[name]], unlisted_names)
        if not listed_ids:
            class_examples = format_items(filter(None, class_names.values()), 3) or "which have no names"
            raise UserError(
                f"No species in {self.path} ({format_items(self._all_names, 3)}) matches one of the classes "
                f"({class_examples}). Spell the names as the data does, or list only class ids."
            )
        if self._has_unnamed_poisonous_row:
            raise UserError(f"{self.path} is matched by species name, but a poisonous row has no name. Fill it in.")
        return {class_id for name in self.names for class_id in matches[name]}

    def list_unmatched_names(self, class_names: Mapping[int, str]) -> list[str]:
        """Return the poisonous species that match none of `class_names`."""
        matches = _match_species(self._all_names, class_names)
        return [name for name in dict.fromkeys(self.names) if not matches[name]]

    def _reject_near_misses(self, unmatched_names: list[str], unlisted_names: list[str]) -> None:
        """Raise if a poisonous name that matches no class resembles a class that the list does not mention."""
        names_by_key = {strip_authors(name): name for name in unlisted_names}
        near_misses = []
        for name in unmatched_names:
            if key := _find_near_miss(name, list(names_by_key)):
                near_misses.append(f"{name} (closest class: {names_by_key[key]})")
        if near_misses:
            raise UserError(
                f"{self.path} has poisonous species that almost match a class: {format_items(near_misses, 20)}. "
                "Spell each as the data does. If it is a different species, delete its row or add one for the class."
            )


def read_poisonous_ids(path: Path, class_names: Mapping[int, str] | None = None) -> set[int]:
    """Return the ids of the poisonous classes in the list at `path`, and warn about names that match no class."""
    class_names = class_names or {}
    poison_list = PoisonList(path)
    class_ids = poison_list.resolve_class_ids(class_names)
    unmatched_names = poison_list.list_unmatched_names(class_names) if any(class_names.values()) else []
    if unmatched_names:
        logger.warning(
            "%d poisonous species in %s match no class: %s.", len(unmatched_names), path, format_items(unmatched_names)
        )
    return class_ids


def _match_species(names: list[str], class_names: Mapping[int, str]) -> dict[str, list[int]]:
    """Return the class ids of each name. A species also covers those of its varieties that are not in `names`."""
    matches = find_candidate_ids(names, class_names)
    listed_ids = set(chain(*matches.values()))
    parent_species = {
        class_id: _INFRASPECIFIC_SUFFIX.sub("", strip_authors(name))
        for class_id, name in class_names.items()
        if class_id not in listed_ids
    }
    variety_matches = find_candidate_ids(names, parent_species)
    return {name: [*matches[name], *variety_matches[name]] for name in names}


def _find_near_miss(listed_name: str, candidates: list[str]) -> str | None:
    """Return the candidate that `listed_name` misspells, abbreviates or contains. Candidates have no authors."""
    name = strip_authors(listed_name)
    for candidate in get_close_matches(name, candidates, cutoff=_MIN_TYPO_SIMILARITY):
        has_same_digits = re.findall(r"\d+", name) == re.findall(r"\d+", candidate)
        if has_same_digits and _count_edits(name, candidate) <= _MAX_TYPO_EDITS:
            return candidate

    words = re.sub(r" spp?$", "", " ".join(re.findall(r"\w+", name))).split()
    padded_text = " ".join(["", *re.findall(r"\w+", normalize_name(listed_name)), ""])
    for candidate in candidates:
        candidate_words = re.findall(r"\w+", candidate)
        if not words or not candidate_words:
            continue
        is_prefix = words == candidate_words[: len(words)]  # a genus
        # A variety, or a name with a common name or markup around it.
        is_contained = len(candidate_words) > 1 and " ".join(["", *candidate_words, ""]) in padded_text
        is_abbreviation = len(words) > 1 and words == [candidate[0], *candidate_words[1:]]
        if is_prefix or is_contained or is_abbreviation:
            return candidate
    return None


def _count_edits(first: str, second: str) -> int:
    """Return the number of characters to insert, delete or replace to turn `first` into `second`."""
    opcodes = SequenceMatcher(None, first, second).get_opcodes()
    return sum(max(i2 - i1, j2 - j1) for operation, i1, i2, j1, j2 in opcodes if operation != "equal")


def _open_poison_table(path: Path) -> TableReader:
    header = [name for name in read_header(path, list_aliases(_ALIASES)).names if name]
    if len(header) != 1:
        return TableReader(path, _ALIASES, required_fields=["poisonous"])

    # A single column lists the poisonous classes, with or without a header line.
    if find_column_indices(header, _ALIASES):
        reader = TableReader(path, {"name": header}, required_fields=["name"])
    else:
        lines = [line.strip('" ') for line in read_text(path).splitlines()]
        reader = TableReader(pd.DataFrame({"name": lines}), _ALIASES, required_fields=["name"])
    if is_edibility_header(header[0]) or is_edibility_header(path.stem):
        raise UserError(
            f"{path} has one column, so it must list the poisonous species, but its file name or its header "
            f"({header[0]}) says that they are edible. Use the columns species,poisonous."
        )
    if len(reader) > 2 and set(reader.get_text("name")) <= {"0", "1"}:
        raise UserError(f"{path} has only the values 0 and 1, and no classes. Add a column class_id or species.")
    return reader
