"""Parsers for `TableReader.parse_column`, which accept the formats that spreadsheets and locales produce.

Each raises ValueError with a predicate ("is not an integer"), which the reader prefixes with the line and the value.
"""

import re
import unicodedata
from contextlib import suppress
from functools import partial

import numpy as np

from fungiclef.class_index import UNKNOWN
from fungiclef.data.csv_reader import TableReader, is_missing, normalize_header

_SCIENTIFIC_NOTATION = re.compile(r"\d(?:[.,]\d+)?e\+\d+|\d[.,]\d+e\d+", re.IGNORECASE)
_INTEGER_WITH_DECIMALS = re.compile(r"([+-]?\d+)[.,]0{1,2}")
_GROUPED_DIGITS = re.compile(r"\d{1,3}([,.' ])\d{3}(?:\1\d{3})+|\d{1,3}[,' ]\d{3}")
_BOOLEAN_WORDS = dict.fromkeys(("true", "t", "yes", "y"), True) | dict.fromkeys(("false", "f", "no", "n"), False)
# These are matched against the result of `normalize_header`.
_POISONOUS_STATUS = re.compile(r"(deadly|highly|very|mildly|slightly)?(poisonous|poison|toxic)|deadly|lethal|p")
_EDIBLE_STATUS = re.compile(r"(choice)?edible|choice|(non|not)(poisonous|toxic)|safe|e")
_EDIBLE_HEADER = re.compile(r"(?<!in)(?<!un)(?<!non)(?<!not)(edib|eatable|safe)|(non|not)(poison|toxic)")
_POISONOUS_HEADER = re.compile(r"(?<!non)(?<!not)(poison|toxic)")


def parse_identifier(text: str) -> str:
    """Return an id or a file name without spreadsheet formatting: digit grouping, ".0" or a leading apostrophe."""
    if not text:
        raise ValueError("is empty")
    if text.isdigit():
        return unicodedata.normalize("NFKC", text)
    if _SCIENTIFIC_NOTATION.fullmatch(text):
        raise ValueError("was rounded by a spreadsheet. Export the original again, with this column as text")
    if _GROUPED_DIGITS.fullmatch(text):
        return re.sub(r"\D", "", text)
    if match := _INTEGER_WITH_DECIMALS.fullmatch(text):
        return match[1]
    return text.removeprefix("'")


def parse_integer(text: str) -> int:
    digits = parse_identifier(text.replace("\N{MINUS SIGN}", "-"))
    if not re.fullmatch(r"[+-]?\d+", digits):
        raise ValueError("is not an integer")
    return int(digits)


def parse_float(text: str, minimum: float, maximum: float) -> float:
    """Parse a number in `[minimum, maximum]` with a decimal point or comma. A missing value is NaN."""
    if is_missing(text):
        return np.nan
    try:
        value = float(unicodedata.normalize("NFKC", text).replace(",", ".").replace("\N{MINUS SIGN}", "-"))
    except ValueError:
        raise ValueError("is not a number") from None
    if not minimum <= value <= maximum:
        raise ValueError(f"is not between {minimum} and {maximum}")
    return value


def parse_category(text: str) -> str:
    """Return a categorical value with normalized case and whitespace. A missing value is an empty string."""
    value = " ".join(unicodedata.normalize("NFKC", text).casefold().split())
    return "" if is_missing(value) and value != "na" else value  # NA is Namibia's country code


def parse_number_or_category(text: str) -> str:
    """Return a number in one spelling, so that 16 equals 16.0, or else a category. A missing value is empty."""
    if is_missing(text):
        return ""
    try:
        value = parse_float(text, -np.inf, np.inf)
    except ValueError:
        return parse_category(text)
    return f"{value:.12g}" if np.isfinite(value) else ""


def parse_class_id(text: str) -> int:
    class_id = parse_integer(text)
    if not UNKNOWN <= class_id < 2**63:
        raise ValueError("is not a class id: ids start at 0, and -1 means unknown")
    return class_id


def parse_class_name(text: str) -> str:
    """Return a class name with normalized whitespace. A missing value is an empty string."""
    if is_missing(text) and text.lower() != "none":  # "none" is a common name for a background class
        return ""
    return " ".join(text.removeprefix("'").split())


def parse_poison_flags(reader: TableReader, allow_missing: bool = False) -> np.ndarray:
    """Return whether each row is poisonous according to the `poisonous` field, shape `(num_rows,)`.

    A status word has the same meaning under any header. A boolean takes its polarity from the header, so `yes` is
    poisonous under `toxic` and not poisonous under `edible`. With `allow_missing`, an empty cell is False.
    """
    parser = partial(_parse_poison_flag, header=reader.headers["poisonous"], allow_missing=allow_missing)
    return reader.parse_column("poisonous", parser, bool)


def is_edibility_header(header: str) -> bool:
    """Return True if `header` names the opposite of poisonous, as `edible` and `non_toxic` do."""
    return bool(_EDIBLE_HEADER.search(normalize_header(header)))


def _parse_poison_flag(text: str, header: str, allow_missing: bool) -> bool:
    if is_missing(text):
        if allow_missing:
            return False
        raise ValueError("is missing. Expected poisonous or edible")
    if _POISONOUS_STATUS.fullmatch(normalize_header(text)):
        return True
    if _EDIBLE_STATUS.fullmatch(normalize_header(text)):
        return False

    is_word = text.lower() in _BOOLEAN_WORDS
    value = _BOOLEAN_WORDS[text.lower()] if is_word else _parse_binary_number(text)

    normalized_header = normalize_header(header)
    is_inverted = is_edibility_header(header)
    has_both_polarities = is_inverted and _POISONOUS_HEADER.search(normalized_header)
    # A label encoder numbers an edibility column alphabetically, which makes 1 poisonous.
    may_be_category_code = "edibility" in normalized_header and not is_word
    if has_both_polarities or may_be_category_code or normalized_header == "status":
        raise ValueError("could mean poisonous or edible. Rename the column to poisonous or to edible")
    return value != is_inverted


def _parse_binary_number(text: str) -> bool:
    with suppress(ValueError):
        value = parse_float(text, 0, 1)
        if value in (0, 1):
            return bool(value)
    raise ValueError("is not a poison status. Expected poisonous, edible, yes, no, 1 or 0")
