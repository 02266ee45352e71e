"""Parsing of the date formats of spreadsheets, EXIF, herbarium labels and biodiversity databases."""

import re
from datetime import UTC, datetime
from functools import partial

import numpy as np
from dateutil import parser

from fungiclef.data.csv_reader import TableReader, is_missing

type PartialDate = tuple[float, float, float]
"""Year, month and day. An unknown component is NaN."""

_YEAR_FIRST = re.compile(r"(\d{4})[-:/.年] ?(\d{1,2})[-:/.月] ?(\d{1,2})(?!\d)")
_YEAR_LAST = re.compile(r"(\d{1,2})[./-] ?(\d{1,2})[./-] ?(?:\d{4}|\d{2})(?!\d)")
_INTERVAL = re.compile(r"(\d{4}(?:-\d\d){0,2})(?:T[^/]*)?/(\d{4}(?:-\d\d){0,2}|(?:\d\d-)?\d\d)(?:T.*)?")
_ROMAN_MONTH = re.compile(r"(?<=\d)[-./ ]+([ivx]{1,4})[-./ ]+(?=\d)", re.IGNORECASE)
_ROMAN_NUMERALS = ("i", "ii", "iii", "iv", "v", "vi", "vii", "viii", "ix", "x", "xi", "xii")
_UNIX_TIMESTAMP = re.compile(r"(1\d{9})(?:\d{3})?(?:\.\d+)?")
_SERIAL_DATE = re.compile(r"\d{5}([.,]\d+)?")
_FORMAT_HINT = "Write dates as YYYY-MM-DD"


def parse_date_column(reader: TableReader, rows: np.ndarray) -> np.ndarray:
    """Parse the `date` field. The order of day and month is inferred from the entire column.

    Args:
        reader: The table.
        rows: A boolean mask of the rows to parse.

    Returns:
        Year, month and day, shape `(num_selected_rows, 3)`.
    """
    matches = [match for match in map(_YEAR_LAST.match, set(reader.get_text("date"))) if match]
    has_day_first = any(int(match[1]) > 12 for match in matches)
    has_month_first = any(int(match[2]) > 12 for match in matches)
    day_first = None if has_day_first == has_month_first else has_day_first
    dates = reader.parse_column("date", partial(parse_date, day_first=day_first), rows=rows)
    return np.array(dates.tolist())


def parse_date(text: str, day_first: bool | None = None) -> PartialDate:
    """Parse a date without time zone conversion. An interval gives the components common to its start and end.

    With `day_first=None`, an ambiguous date such as 03/04/2017 raises ValueError.
    """
    if is_missing(text) or not text.strip("0:-/ "):  # a camera whose clock was never set writes zeros or blanks
        return np.nan, np.nan, np.nan

    if match := _INTERVAL.fullmatch(text):
        start, end = match.groups()
        if len(start) > 4 or len(end) >= 4:  # 2019/09 is a month, not an interval
            is_abbreviated = len(end) != 4 and len(end) <= 5  # 2019-09-14/16
            if is_abbreviated:
                end = start[: -len(end)] + end
            return _get_common_prefix(parse_date(start), parse_date(end))

    try:
        if match := _YEAR_FIRST.match(text):
            year, month, day = map(int, match.groups())
            datetime(year or 2000, month or 1, day or 1)  # raises for a day that does not exist
            return year or np.nan, month or np.nan, day or np.nan
        if match := _UNIX_TIMESTAMP.fullmatch(text):
            timestamp = datetime.fromtimestamp(int(match[1]), UTC)
            return timestamp.year, timestamp.month, timestamp.day
    except ValueError:
        raise ValueError(f"is not a date. {_FORMAT_HINT}") from None
    return _parse_free_form_date(_ROMAN_MONTH.sub(_replace_roman_month, text), day_first)


def parse_month_name(text: str) -> float:
    """Return the number of a month from its English name or abbreviation."""
    month = parser.parserinfo().month(text.rstrip("."))
    if month is None:
        raise ValueError("is not a month")
    return month


def _parse_free_form_date(text: str, day_first: bool | None) -> PartialDate:
    if _SERIAL_DATE.fullmatch(text):
        raise ValueError(f"is a spreadsheet's serial date. {_FORMAT_HINT}")
    year_last = _YEAR_LAST.match(text)
    if year_last and day_first is None and int(year_last[1]) != int(year_last[2]):
        raise ValueError(
            f"is ambiguous: the column does not show whether the day or the month is first. {_FORMAT_HINT}"
        )

    # A component that `text` lacks is taken from the default, and therefore differs between the two results.
    parse_text = partial(parser.parse, text, dayfirst=bool(year_last and day_first), ignoretz=True)
    try:
        first = parse_text(default=datetime(2000, 1, 1))
        second = parse_text(default=datetime(2004, 3, 3))
    except (ValueError, OverflowError):
        raise ValueError(f"is not a date. {_FORMAT_HINT}") from None
    return (
        first.year if first.year == second.year else np.nan,
        first.month if first.month == second.month else np.nan,
        first.day if first.day == second.day else np.nan,
    )


def _get_common_prefix(start: PartialDate, end: PartialDate) -> PartialDate:
    is_common = np.cumprod(np.equal(start, end))
    year, month, day = np.where(is_common, start, np.nan)
    return year, month, day


def _replace_roman_month(match: re.Match[str]) -> str:
    """Return the month's name for a Roman numeral, as in the 14.IX.2019 of herbarium labels."""
    numeral = match[1].lower()
    if numeral not in _ROMAN_NUMERALS:
        return match[0]
    return f" {parser.parserinfo.MONTHS[_ROMAN_NUMERALS.index(numeral)][0]} "
