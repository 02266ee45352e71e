"""Class lists, and the species name matching that aligns the class orders and ids of different models and data sets."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from itertools import count
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from fungiclef.errors import UserError, find_closest_match, format_items
from fungiclef.taxonomy import RANKS, parse_genera

if TYPE_CHECKING:
    import pandas as pd

UNKNOWN = -1
"""The class id of a species that is not among the classes."""

_INFRASPECIFIC_RANKS = {"var": "var", "subsp": "subsp", "ssp": "subsp", "f": "f", "forma": "f", "fo": "f"}
_AUTHOR_PARTICLES = {"de", "van", "von", "der", "den", "du", "la", "le", "ex", "et", "in", "sensu", "auct"}


def normalize_name(name: str) -> str:
    """Return a key that is equal for names that differ only in case, spacing, underscores or a final period."""
    words = unicodedata.normalize("NFKC", name).replace("_", " ").casefold().split()
    return " ".join(words).removesuffix(".")


def strip_authors(name: str) -> str:
    """Return the normalized name without its author citations.

    "Amanita muscaria (L.) Lam. var. formosa Pers." becomes "amanita muscaria var formosa".
    """
    words = name.replace("_", " ").split()
    has_citation = any(re.search(r"[(.&]", word) for word in words[2:]) or (len(words) > 2 and words[1].islower())
    if not has_citation:
        return normalize_name(name)  # "Amanita Muscaria Alba" and "fly agaric" have no author

    taxon_words = words[:2]
    follows_rank = False
    is_in_citation = False
    for word, next_word in zip(words[2:], [*words[3:], ""], strict=True):
        rank = _INFRASPECIFIC_RANKS.get(word.rstrip(".")) if _is_epithet(next_word) else None
        if rank:
            taxon_words.append(rank)
        elif follows_rank or (not is_in_citation and (_is_epithet(word) or word[0].isdigit())):
            taxon_words.append(word)
        else:
            is_in_citation = True
        follows_rank = bool(rank)
    return normalize_name(" ".join(taxon_words))


def _is_epithet(word: str) -> bool:
    return bool(re.fullmatch(r"[a-z-]{2,}", word)) and word not in _AUTHOR_PARTICLES


def assign_class_ids(names: list[str]) -> dict[int, str]:
    """Return the distinct names by class id.

    If all names are integers, they are the ids. Otherwise an id is the index among the sorted names, as in DF20.
    """
    spellings = {normalize_name(name): name for name in reversed(names)}  # keeps the first of several spellings
    distinct_names = sorted(spellings.values())
    if all(re.fullmatch(r"-1|[0-9]{1,18}", name) for name in distinct_names):
        names_by_id = {int(name): name for name in distinct_names}
        if len(names_by_id) == len(distinct_names):
            return names_by_id
    return dict(enumerate(distinct_names))


def find_candidate_ids(names: Iterable[str], class_names: Mapping[int, str]) -> dict[str, list[int]]:
    """Return for each name the ids of the classes with that name, or else of those that differ only in the authors."""
    ids_by_name: dict[str, list[int]] = defaultdict(list)
    ids_by_taxon: dict[str, list[int]] = defaultdict(list)
    for class_id, name in class_names.items():
        if name:
            ids_by_name[normalize_name(name)].append(class_id)
            ids_by_taxon[strip_authors(name)].append(class_id)
    return {name: ids_by_name.get(normalize_name(name)) or ids_by_taxon.get(strip_authors(name), []) for name in names}


def match_names(names: Iterable[str], class_names: Mapping[int, str]) -> dict[str, int]:
    """Return the class id of each name that matches exactly one class."""
    return {name: ids[0] for name, ids in find_candidate_ids(names, class_names).items() if len(ids) == 1}


def describe_unmatched_name(name: str, class_names: Mapping[int, str]) -> str:
    """Format a name that `match_names` omitted, with its ambiguous matches or the closest class name."""
    candidate_ids = find_candidate_ids([name], class_names)[name]
    if candidate_ids:
        return f"{name} (could be {' or '.join(class_names[class_id] for class_id in candidate_ids)})"
    names_by_taxon = {strip_authors(class_name): class_name for class_name in class_names.values()}
    closest_taxon = find_closest_match(strip_authors(name), names_by_taxon)
    return f"{name} (closest match: {names_by_taxon[closest_taxon]})"


@dataclass(frozen=True)
class ClassIndex:
    """The classes along the last axis of a logits array: index i holds the class `ids[i]`.

    Two models, or a model and a data set, may order and number the same species differently. Classes are therefore
    matched by name. The id decides only where a name is missing or is shared by several classes.
    """

    ids: tuple[int, ...]
    names: tuple[str, ...]
    """Empty strings where the source has no names."""
    poisonous: tuple[bool, ...] | None = None
    """None if the source has no poison list."""

    @classmethod
    def from_ids(
        cls, ids: Iterable[int], names: Iterable[str] | None = None, poisonous: Iterable[bool] | None = None
    ) -> Self:
        """Create an index from any iterables, such as the arrays of a scores file."""
        class_ids = tuple(map(int, ids))
        class_names = ("",) * len(class_ids) if names is None else tuple(map(str, names))
        return cls(class_ids, class_names, None if poisonous is None else tuple(map(bool, poisonous)))

    def __len__(self) -> int:
        return len(self.ids)

    @property
    def names_by_id(self) -> dict[int, str]:
        """The names of the classes that have one."""
        return {class_id: name for class_id, name in zip(self.ids, self.names, strict=True) if name}

    def encode_labels(self, labels: np.ndarray) -> np.ndarray:
        """Return the index of each class id in `labels` (any shape), or -1 for an id that is not listed."""
        ids = np.array(self.ids, np.int64)
        if not len(ids):
            return np.full(np.shape(labels), UNKNOWN)
        order = np.argsort(ids)
        indices = order[np.searchsorted(ids, labels, sorter=order).clip(max=len(ids) - 1)]
        return np.where(ids[indices] == labels, indices, UNKNOWN)

    def find_indices(self, source: "ClassIndex") -> np.ndarray:
        """Return the index in `source` of each of these classes, or -1. No index occurs twice."""
        if (self.ids, self.names) == (source.ids, source.names):
            return np.arange(len(self))
        candidates = find_candidate_ids(self.names, source.names_by_id)
        match_counts = Counter(class_id for name in self.names for class_id in candidates[name])
        source_indices = {class_id: index for index, class_id in enumerate(source.ids)}

        def find_index(class_id: int, name: str) -> int:
            matches = candidates[name]
            if len(matches) == 1 and match_counts[matches[0]] == 1:
                return source_indices[matches[0]]
            if class_id not in source_indices:
                return UNKNOWN
            is_name_missing = not name or not source.names[source_indices[class_id]]
            is_match = class_id in matches or (is_name_missing and not match_counts[class_id])
            return source_indices[class_id] if is_match else UNKNOWN

        return np.array(list(map(find_index, self.ids, self.names)), int)

    def find_permutation(self, source: "ClassIndex", source_name: object) -> np.ndarray:
        """Like `find_indices`, but raise UserError unless `source` has exactly these classes."""
        indices = self.find_indices(source)
        missing_indices = np.flatnonzero(indices < 0)
        unexpected_indices = np.setdiff1d(np.arange(len(source)), indices)
        differences = []
        if len(missing_indices):
            differences.append(f"Missing: {self._format_classes(missing_indices)}.")
        if len(unexpected_indices):
            differences.append(f"Unexpected: {source._format_classes(unexpected_indices)}.")
        if differences:
            raise UserError(f"The classes of {source_name} differ from the other inputs'. {' '.join(differences)}")
        return indices

    def translate_labels(self, labels: np.ndarray, source: "ClassIndex") -> np.ndarray:
        """Convert class ids of `source` to these ids. Negative values stay, and unmatched classes become UNKNOWN."""
        # The appended entries are what an index of -1 selects.
        translated_ids = np.array([*self.ids, UNKNOWN])[source.find_indices(self)]
        translated = np.append(translated_ids, UNKNOWN)[source.encode_labels(labels)]
        return np.where(labels < 0, labels, translated)

    def extend(self, source: "ClassIndex") -> "ClassIndex":
        """Append the classes that only `source` has, under unused ids. The result has no poison list."""
        unused_ids = count(max((*self.ids, *source.ids)) + 1)
        indices = np.flatnonzero(source.find_indices(self) < 0)
        # A class without a name is matched by its id, so an id is kept unless it is taken.
        new_ids = [next(unused_ids) if source.ids[index] in self.ids else source.ids[index] for index in indices]
        new_names = [source.names[index] for index in indices]
        return ClassIndex((*self.ids, *new_ids), (*self.names, *new_names))

    def merge(self, source: "ClassIndex", source_name: object) -> "ClassIndex":
        """Add the names and poison flags of `source`, which must have the same classes. The order and ids stay.

        A class that either list marks as poisonous is poisonous.
        """
        indices = self.find_permutation(source, source_name)
        names = tuple(name or source.names[index] for name, index in zip(self.names, indices, strict=True))
        if source.poisonous is None:
            return replace(self, names=names)
        is_poisonous = np.array(source.poisonous)[indices] | np.array(self.poisonous or False)
        return ClassIndex.from_ids(self.ids, names, is_poisonous)

    def _format_classes(self, indices: np.ndarray) -> str:
        return format_items(self.names[index] or f"class {self.ids[index]}" for index in indices)


@dataclass(frozen=True)
class Classes:
    """A model's classes in logit order, with their training statistics. Checkpoints and decisions store the fields."""

    ids: list[int]
    names: list[str]
    counts: list[int]
    """The number of training images of each class. Empty if the source does not record them."""
    poisonous: list[bool] | None = None
    overrides_poison_lists: bool = False
    """In a decision: `poisonous` came from --poison or --data, and replaces the lists stored in the models."""
    taxonomy: dict[str, list[str]] = field(default_factory=dict)
    """The taxon of each class, or "", for the ranks that the training table had. Read it with `get_taxa`."""

    @classmethod
    def from_table(cls, table: "pd.DataFrame", poisonous_ids: set[int] | None = None) -> Self:
        """Collect the classes of an annotation table, sorted by id.

        Args:
            table: The training rows, with the columns `label` and `name`, and optionally `genus` and `family`.
            poisonous_ids: The poisonous classes. By default they come from the table's `poisonous` column, if any.
        """
        known_rows = table[table["label"] != UNKNOWN]
        class_rows = known_rows.drop_duplicates("label").sort_values("label")
        if len(class_rows) < 2:
            raise UserError(f"The training table must have at least 2 classes, but has {len(class_rows)}.")
        if poisonous_ids is None and "poisonous" in known_rows:
            poisonous_ids = set(known_rows["label"][known_rows["poisonous"].eq(True)])
        ids = class_rows["label"].tolist()
        poisonous = None if poisonous_ids is None else [class_id in poisonous_ids for class_id in ids]
        taxonomy = {rank: _find_majority_taxa(known_rows, rank, ids) for rank in RANKS if rank in known_rows}
        taxonomy = {rank: taxa for rank, taxa in taxonomy.items() if any(taxa)}
        return cls(ids, class_rows["name"].tolist(), [], poisonous, taxonomy=taxonomy).with_counts(known_rows)

    def __len__(self) -> int:
        return len(self.ids)

    @property
    def index(self) -> ClassIndex:
        return ClassIndex.from_ids(self.ids, self.names, self.poisonous)

    def get_taxa(self, rank: str) -> list[str]:
        """Return the "genus" or the "family" of each class, or "" where it is unknown.

        A genus that the training table did not give is the first word of a binomial name. A missing family is
        that of another class of the same genus.
        """
        if rank not in RANKS:
            raise UserError(f"rank must be one of {format_items(RANKS)}, got {rank!r}.")
        taxa = self.taxonomy.get(rank) or [""] * len(self)
        if rank == "genus":
            defaults = parse_genera(self.names or [""] * len(self))
        else:
            genera = self.get_taxa("genus")
            families = {genus: family for genus, family in zip(genera, taxa, strict=True) if genus and family}
            defaults = [families.get(genus, "") for genus in genera]
        return [taxon or default for taxon, default in zip(taxa, defaults, strict=True)]

    def to_table(self) -> "pd.DataFrame":
        """Return one row per class, in logit order.

        The columns are class_id, species, genus, family and, where they are known, training_photos and poisonous.
        """
        import pandas as pd

        table = pd.DataFrame({"class_id": self.ids, "species": self.names or [""] * len(self)})
        table = table.assign(**{rank: self.get_taxa(rank) for rank in RANKS})
        if self.counts:
            table["training_photos"] = self.counts
        return table if self.poisonous is None else table.assign(poisonous=self.poisonous)

    def align(self, target: ClassIndex, name: object) -> Self:
        """Return these classes in the order and numbering of `target`, with its poison list if it has one."""
        indices = target.find_permutation(self.index, name)
        merged = target.merge(self.index, name)
        poisonous = target.poisonous or merged.poisonous
        return replace(
            self,
            ids=list(merged.ids),
            names=list(merged.names),
            counts=[self.counts[index] for index in indices] if self.counts else [],
            poisonous=None if poisonous is None else list(poisonous),
            taxonomy={rank: [taxa[index] for index in indices] for rank, taxa in self.taxonomy.items()},
        )

    def with_counts(self, table: "pd.DataFrame") -> Self:
        """Return these classes with `counts` set to their number of rows in `table`."""
        class_indices = self.index.encode_labels(table["label"].to_numpy())
        counts = np.bincount(class_indices[class_indices != UNKNOWN], minlength=len(self))
        return replace(self, counts=counts.tolist())

    def to_arrays(self) -> dict[str, Any]:
        """Return the per-class arrays of a scores file."""
        return {
            "class_ids": np.array(self.ids),
            "class_names": np.array(self.names, str),
            "class_counts": np.array(self.counts),
            "poisonous": None if self.poisonous is None else np.array(self.poisonous),
        }


def _find_majority_taxa(table: "pd.DataFrame", rank: str, class_ids: list[int]) -> list[str]:
    """Return each class's most frequent value in the column `rank`, or "". Ties go to the first in sorted order."""
    row_counts = table.groupby(["label", rank], observed=True)["label"].size()
    taxa: dict[int, str] = {}
    for class_id, taxon in row_counts.sort_values(ascending=False, kind="stable").index:
        if name := str(taxon).strip():
            taxa.setdefault(class_id, name)
    return [taxa.get(class_id, "") for class_id in class_ids]
