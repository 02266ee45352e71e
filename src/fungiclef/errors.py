"""Expected failures, which the command line prints without a traceback, and helpers for their messages."""

from collections.abc import Iterable, Mapping
from difflib import get_close_matches
from itertools import islice


class UserError(Exception):
    """Invalid input or environment. The message names the cause and, where there is one, the fix."""


class Paused(Exception):
    """The work was interrupted by a signal or a time limit. The same command or call resumes it."""


def format_items(items: Iterable[object], limit: int = 5) -> str:
    """Join the first `limit` items with commas, and append an ellipsis if there are more."""
    texts = [str(item) for item in islice(items, limit + 1)]
    if len(texts) > limit:
        texts[limit] = "..."
    return ", ".join(texts)


def find_closest_match(word: str, candidates: Iterable[str]) -> str:
    """Return the candidate that is spelled most like `word`. There must be at least one."""
    return get_close_matches(word, list(candidates), n=1, cutoff=0)[0]


def get_registered[Entry](name: str, registry: Mapping[str, Entry], kind: str) -> Entry:
    """Return `registry[name]`, or raise a UserError that lists the valid names of this `kind`, such as "loss"."""
    if name not in registry:
        raise UserError(f"Unknown {kind} '{name}'. Valid values: {', '.join(registry)}.")
    return registry[name]
