"""Tolerant reading of CSV and TSV files: detection of the encoding, the delimiter and the header, and typed columns."""

import csv
import io
import re
import unicodedata
import warnings
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

import charset_normalizer
import numpy as np
import pandas as pd

from fungiclef.errors import UserError, format_items

type TableSource = Path | pd.DataFrame
type FieldAliases = Mapping[str, Sequence[str]]
"""The column names under which each field may appear, in order of precedence."""

# In order of precedence. Unrestricted detection misreads a short Western European table about half of the time.
_ENCODINGS = ["utf_8", "utf_16", "cp1252"]
_DELIMITERS = ",;\t|"
_HEADER_SEARCH_LINES = 50
_HEADER_SEARCH_BYTES = 1 << 18
_MAX_HEADER_LENGTH = 100_000
_WORKBOOK_SIGNATURES = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")
_MISSING_VALUES = {"", "na", "n/a", "#n/a", "nan", "nat", "null", "none", "-", "<na>", "\\n", "?"}
_NUMERIC_TEXT = re.compile(r"[-+\N{MINUS SIGN}]?\d[\d\s.,eE+'-]*")
_FORMULA_START = re.compile(r"^(?=[-=+@\t\r'])")


@dataclass(frozen=True)
class CsvHeader:
    names: list[str]
    delimiter: str
    line_number: int
    """One-based."""


class TableReader:
    """The columns of a CSV file or a DataFrame as text, addressed by field instead of by column name.

    Blank rows and repeated header rows are dropped.

    Args:
        source: A CSV or TSV file, or a DataFrame.
        aliases: The accepted column names of each field.
        required_fields: The fields that `source` must have. Must not be empty.

    Attributes:
        name: The name of `source` in error messages.
        headers: The column name of each field that `source` has.

    Raises:
        UserError: If a required field is missing, a column name is duplicated, or there are no rows.
    """

    def __init__(self, source: TableSource, aliases: FieldAliases, required_fields: Sequence[str]) -> None:
        self.name = get_source_name(source)
        if isinstance(source, pd.DataFrame):
            header = list(map(str, source.columns))
            cells = source.reset_index(drop=True)
            self._row_unit = "row"
        else:
            csv_header, cells = read_cells(source, list_aliases(aliases))
            header = csv_header.names
            self._row_unit = "line"
        column_indices = find_column_indices(header, aliases)
        self.headers = {field: header[index] for field, index in column_indices.items()}
        self._check_header(header, aliases, required_fields)

        columns = {field: _convert_to_text(cells.iloc[:, index]) for field, index in column_indices.items()}
        key_field = required_fields[0]
        is_blank = np.logical_and.reduce([column == "" for column in columns.values()])
        is_repeated_header = columns[key_field] == self.headers[key_field]
        is_data_row = ~(is_blank | is_repeated_header)
        if not is_data_row.any():
            raise UserError(f"{self.name} has a header but no rows.")
        self._columns = {field: column[is_data_row] for field, column in columns.items()}
        self._row_numbers = cells.index[is_data_row]

    def __contains__(self, field: str) -> bool:
        return field in self._columns

    def __len__(self) -> int:
        return len(self._row_numbers)

    def get_text(self, field: str) -> np.ndarray:
        """Return the cells of `field`, shape `(num_rows,)`. They are empty strings if the table lacks the field."""
        return self._columns[field] if field in self else np.full(len(self), "", object)

    def is_numeric(self, field: str) -> bool:
        """Return True if the majority of the distinct values of `field` are numbers.

        With a majority vote, a typo among class ids is a parse error instead of turning every id into a class name.
        """
        values = [text for text in pd.unique(self.get_text(field)) if not is_missing(text)]
        numeric_count = sum(bool(_NUMERIC_TEXT.fullmatch(text)) for text in values)
        return numeric_count > len(values) / 2

    def parse_column(
        self, field: str, parser: Callable[[str], Any], dtype: Any = object, rows: np.ndarray | slice = slice(None)
    ) -> np.ndarray:
        """Apply `parser` to the cells of `field`, once per distinct value.

        Args:
            field: The field to parse.
            parser: Converts a cell. The message of its ValueError is a predicate, such as "is not an integer".
            dtype: The dtype of the result.
            rows: A boolean mask of the rows to parse.

        Raises:
            UserError: If `parser` rejects a value. The message names the line, the column and the value.
        """
        codes, distinct_values = pd.factorize(self.get_text(field)[rows])
        parsed_values = np.empty(len(distinct_values), dtype)
        for code, text in enumerate(distinct_values):
            try:
                parsed_values[code] = parser(text)
            except (ValueError, OverflowError) as error:
                row_number = self._row_numbers[rows][np.argmax(codes == code)]
                location = f"{self.name}, {self._row_unit} {row_number}"
                raise UserError(f"{location}: {self.headers[field]} '{text}' {error}.") from None
        return parsed_values[codes]

    def _check_header(self, header: list[str], aliases: FieldAliases, required_fields: Sequence[str]) -> None:
        for field in required_fields:
            if field not in self.headers:
                raise UserError(
                    f"{self.name} has no {field} column: expected one of {format_items(aliases[field])}, "
                    f"but found {format_items(header, 12) or 'no columns'}."
                )
        normalized_header = list(map(normalize_header, header))
        for name in self.headers.values():
            if normalized_header.count(normalize_header(name)) > 1:
                raise UserError(f"{self.name} has two columns named {name}. Rename one of them.")


def normalize_header(column_name: str) -> str:
    """Return `column_name` without case, whitespace and punctuation."""
    return re.sub(r"[\W_]", "", column_name.casefold())


def is_missing(text: str) -> bool:
    """Return True for an empty cell or a marker such as NA."""
    return text.lower() in _MISSING_VALUES


def get_source_name(source: TableSource) -> str:
    """Return the name of `source` for error messages."""
    return "The DataFrame" if isinstance(source, pd.DataFrame) else str(source)


def list_aliases(aliases: FieldAliases) -> list[str]:
    """Return the column names of all fields."""
    return list(chain.from_iterable(aliases.values()))


def find_column_indices(header: Sequence[str], aliases: FieldAliases) -> dict[str, int]:
    """Return the index in `header` of each field's first matching alias. Fields without a match are omitted."""
    indices_by_name = {normalize_header(name): index for index, name in enumerate(header)}
    column_indices = {}
    for field, names in aliases.items():
        matches = [name for name in map(normalize_header, names) if name in indices_by_name]
        if matches:
            column_indices[field] = indices_by_name[matches[0]]
    return column_indices


def read_text(path: Path) -> str:
    """Read a UTF-8, UTF-16 or Windows-1252 file, with normalized line endings."""
    return _decode_text(path.read_bytes(), path)


def read_header(path: Path, known_headers: Collection[str]) -> CsvHeader:
    """Detect the header as `read_cells` does, reading only the start of the file."""
    with path.open("rb") as file:
        prefix = file.read(_HEADER_SEARCH_BYTES)
    if len(prefix) == _HEADER_SEARCH_BYTES:
        prefix = prefix.rpartition(b"\n")[0]  # do not split a multibyte character
    return _detect_header(_decode_text(prefix, path), known_headers)


def read_cells(path: Path, known_headers: Collection[str]) -> tuple[CsvHeader, pd.DataFrame]:
    """Read a delimited file as text.

    Args:
        path: The file.
        known_headers: Expected column names. The header is the line that contains the largest number of them.

    Returns:
        The header, and the cells below it, indexed by line number and by column index.
    """
    text = read_text(path)
    header = _detect_header(text, known_headers)
    body = "".join(text.split("\n", header.line_number)[header.line_number :]).rstrip("\n")
    del text  # a table can take hundreds of MB
    if not body.strip():
        return header, pd.DataFrame(columns=range(len(header.names)))

    try:
        cells = _parse_body(body, header)
    except (pd.errors.ParserError, pd.errors.ParserWarning) as error:
        if escaped_body := _escape_stray_quotes(body, header):
            return header, _parse_body(escaped_body, header)
        # pandas counts lines from the start of the body.
        reason = re.sub(r"(?<=line )\d+", lambda match: str(int(match[0]) + header.line_number), str(error).strip())
        raise UserError(f"{path} has an unclosed quote, or a row with more cells than the header: {reason}") from None

    has_multiline_cells = len(cells) <= body.count("\n")
    if '"' in body and (has_multiline_cells or header.delimiter == "\t"):
        if escaped_body := _escape_stray_quotes(body, header):
            return header, _parse_body(escaped_body, header)
        _check_multiline_cells(cells, header, path)
    return header, cells


def format_spreadsheet_csv(table: pd.DataFrame) -> str:
    """Return `table` as CSV text that is safe to open in a spreadsheet.

    Text that would run as a formula gets a leading apostrophe, which the cell parsers remove.
    """
    text_columns = table.select_dtypes(exclude=["number", "bool"])
    escaped_columns = {
        name: text_columns[name].astype(str).str.replace(_FORMULA_START, "'", regex=True) for name in text_columns
    }
    return table.assign(**escaped_columns).to_csv(index=False, float_format="%.6g", lineterminator="\n")


def _decode_text(content: bytes, path: Path) -> str:
    if content.startswith(_WORKBOOK_SIGNATURES):
        raise UserError(f"{path} is a workbook or an archive, not text. Save the table as 'CSV UTF-8'.")
    matches = charset_normalizer.from_bytes(
        content, cp_isolation=_ENCODINGS, threshold=np.inf, preemptive_behaviour=False
    )
    best_match = min(matches, key=lambda match: _ENCODINGS.index(match.encoding), default=None)
    if best_match is None:
        raise UserError(f"{path} is not UTF-8, UTF-16 or Windows-1252 text. Save the table as 'CSV UTF-8'.")
    text = str(best_match).removeprefix("\ufeff")
    text = text.replace("\r\n", "\n").replace("\r", "\n").replace("\0", "")
    if text.startswith("```"):  # pasted with its Markdown code fence
        return re.sub(r"(?m)^```\w*$", "", text)
    return text


def _detect_header(text: str, known_headers: Collection[str]) -> CsvHeader:
    known_names = set(map(normalize_header, known_headers))

    def score_header(header: CsvHeader) -> tuple[int, bool, int, int]:
        known_count = len(known_names.intersection(map(normalize_header, header.names)))
        nonempty_count = sum(map(bool, header.names))
        return known_count, nonempty_count > 1, -header.line_number, nonempty_count

    lines = text[:_HEADER_SEARCH_BYTES].split("\n")[:_HEADER_SEARCH_LINES]
    candidates = []
    for line_number, line in enumerate(lines, start=1):
        for delimiter in _DELIMITERS:
            names = [name.strip() for name in _split_line(line[:_MAX_HEADER_LENGTH], delimiter)]
            candidates.append(CsvHeader(names, delimiter, line_number))
    return max(candidates, key=score_header)


def _split_line(line: str, delimiter: str, strict: bool = False) -> list[str]:
    return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True, strict=strict), [])


def _parse_body(body: str, header: CsvHeader) -> pd.DataFrame:
    with warnings.catch_warnings(action="error", category=pd.errors.ParserWarning):
        cells = pd.read_csv(
            io.BytesIO(body.encode()),
            sep=header.delimiter,
            names=range(len(header.names)),
            index_col=False,
            dtype=object,
            na_filter=False,  # NA is Namibia's country code
            skipinitialspace=True,
            skip_blank_lines=False,
        )
    cells.index += header.line_number + 1
    return cells


def _escape_stray_quotes(body: str, header: CsvHeader) -> str | None:
    """Escape the quotes in malformed lines, because many exports never quote and so write them as literal text.

    Return None if a line still has another number of cells than the header.
    """
    lines = []
    for line in body.split("\n"):
        if line.strip() and not _is_complete_row(line, header):
            cells = line.split(header.delimiter)
            if len(cells) != len(header.names):
                return None
            line = header.delimiter.join('"' + cell.replace('"', '""') + '"' for cell in cells)
        lines.append(line)
    return "\n".join(lines)


def _is_complete_row(line: str, header: CsvHeader) -> bool:
    try:
        return len(_split_line(line, header.delimiter, strict=True)) == len(header.names)
    except csv.Error:
        return False


def _check_multiline_cells(cells: pd.DataFrame, header: CsvHeader, path: Path) -> None:
    """Raise if a multiline cell contains tabs or a full row of delimiters, which indicates an unclosed quote."""
    delimiters_per_line = 0 if header.delimiter == "\t" else max(2, len(header.names) - 1)
    for _, column in cells.items():
        is_multiline = column.str.contains("\n", regex=False, na=False)
        for line_number, cell in column[is_multiline].items():
            if cell.count(header.delimiter) >= max(1, delimiters_per_line * cell.count("\n")):
                raise UserError(
                    f"{path}, line {line_number}: an unclosed quote spans the following rows. Close or remove it."
                )


def _convert_to_text(column: pd.Series) -> np.ndarray:
    codes, distinct_values = pd.factorize(column)
    texts = [
        unicodedata.normalize("NFC", str(value).replace("\xa0", " ").strip()) for value in distinct_values.tolist()
    ]
    return np.array([*texts, ""], object)[codes]  # missing values have the code -1
