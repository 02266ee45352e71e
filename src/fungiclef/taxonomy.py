"""The ranks above the species: their names, the genus of a binomial name, and the grouping of classes by taxon."""

import re
from collections.abc import Sequence

RANKS = ("genus", "family")
"""In ascending order. Each is also the name of an optional column of an annotation table."""

_TWO_WORDS = re.compile(r"([A-Za-z][a-zë]+)[ _]+([a-zë][a-zë-]+)(?![^\W_])")
_LATIN_ENDINGS = ("a", "ae", "ale", "ans", "ens", "ense", "i", "is", "oides", "um", "us")


def parse_genera(names: Sequence[str]) -> list[str]:
    """Return the capitalized genus of each binomial name, and "" for any other name.

    "Fly agaric" has the form of a binomial, so the names are judged together: at least half of their second words
    must have a Latin ending. A name in lower case, such as "amanita_muscaria", must have one itself.
    """
    matches = [_TWO_WORDS.match(name.strip()) for name in names]
    is_latin = [match is not None and match[2].endswith(_LATIN_ENDINGS) for match in matches]
    if 2 * sum(is_latin) < sum(match is not None for match in matches):
        return [""] * len(names)
    return [
        match[1].capitalize() if match and (has_latin_ending or match[1].istitle()) else ""
        for match, has_latin_ending in zip(matches, is_latin, strict=True)
    ]
