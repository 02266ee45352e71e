"""Selects the lowest rank at which an observation can be named: its species, or else its genus, or else its family."""

from dataclasses import dataclass

import numpy as np

from fungiclef.class_index import Classes
from fungiclef.taxonomy import RANKS

MIN_TAXON_PROBABILITY = 0.5
"""A taxon is named if its probability exceeds this."""
_MAX_TAXON_PROBABILITY = 0.99  # Without an unknown score, a taxon that has all classes would be certain.


@dataclass(frozen=True)
class Taxon:
    name: str
    rank: str
    """One of "species", "genus" and "family"."""
    probability: float
    poisonous_species: tuple[str, ...] = ()
    """Its poisonous classes, however improbable they are."""


class TaxonGroups:
    """The classes grouped by their taxon at one rank. A class without a taxon is in no group.

    Args:
        taxa: The taxon of each class, or "".
    """

    def __init__(self, taxa: list[str]) -> None:
        self.names, self.taxon_indices, sizes = np.unique(taxa, return_inverse=True, return_counts=True)
        self._is_named = self.names != ""
        # The Good-Turing estimate of the probability that a new species belongs to one of these taxa.
        coverage = sizes[self._is_named & (sizes > 1)].sum() / len(taxa)
        # A taxon that has most of the classes is predicted for any image, which is no evidence about a new species.
        self._unknown_weights = coverage * (1 - sizes / len(taxa))

    def predict_proba(self, class_probabilities: np.ndarray, unknown_probability: float) -> np.ndarray:
        """Return the probability of each of `names`: that of its classes, plus that of an unknown species in it.

        Args:
            class_probabilities: One observation's, `(num_classes,)`.
            unknown_probability: The remainder to 1. A part of it is distributed like the known classes' probability.
        """
        known = np.bincount(self.taxon_indices, class_probabilities)
        unknown = unknown_probability * self._unknown_weights * known / known.sum()
        return np.where(self._is_named, np.minimum(known + unknown, _MAX_TAXON_PROBABILITY), 0)


class TaxonSelector:
    """Selects taxa for the predictions of a model with these `classes`."""

    def __init__(self, classes: Classes) -> None:
        self._species = [name or f"class {class_id}" for class_id, name in zip(classes.ids, classes.names, strict=True)]
        self._poisonous_indices = np.flatnonzero(classes.poisonous or [])
        self._groups = {rank: TaxonGroups(classes.get_taxa(rank)) for rank in RANKS}

    def select_taxon(self, class_probabilities: np.ndarray, unknown_probability: float) -> Taxon | None:
        """Return the taxon of the lowest rank whose probability exceeds `MIN_TAXON_PROBABILITY`, if there is one.

        Args:
            class_probabilities: One observation's, `(num_classes,)`.
            unknown_probability: The remainder to 1, or NaN if the model has no unknown score.
        """
        index = int(class_probabilities.argmax())
        if class_probabilities[index] > MIN_TAXON_PROBABILITY:
            name = self._species[index]
            poisonous_species = (name,) if index in self._poisonous_indices else ()
            return Taxon(name, "species", float(class_probabilities[index]), poisonous_species)

        for rank, groups in self._groups.items():
            probabilities = groups.predict_proba(class_probabilities, float(np.nan_to_num(unknown_probability)))
            index = int(probabilities.argmax())
            if probabilities[index] > MIN_TAXON_PROBABILITY:
                member_indices = self._poisonous_indices[groups.taxon_indices[self._poisonous_indices] == index]
                poisonous_members = tuple(self._species[member_index] for member_index in member_indices)
                return Taxon(str(groups.names[index]), rank, float(probabilities[index]), poisonous_members)
        return None
