"""The rows of a CSV or TSV file or a workbook, however it was saved. It knows nothing of what the columns mean."""

import csv
import re
import unicodedata
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from fedcore.core.errors import DataError, listing, suggestion
from fedcore.core.text import Encoding, encoding_of
from fedcore.data.readers import workbooks
from fedcore.data.readers.questions import AmbiguousDataError

SUFFIXES = (".csv", ".tsv", *workbooks.SUFFIXES)
SEPARATORS = ",;\t|"
MAX_TITLE_ROWS = 50
ZIP, OLD_WORKBOOK = b"PK\x03\x04", b"\xd0\xcf\x11\xe0"  # how .xlsx and .ods files begin, and how .xls files do


class BrokenTableError(DataError):
    """A table whose header was found, and whose rows cannot be told apart."""


class Candidate(NamedTuple):
    """One of the first rows, as it reads with one separator or in one sheet."""

    line: int
    way: str  # the separator, or the sheet's name
    cells: list[str]


class Row(NamedTuple):
    line: int
    cells: dict[str, str]  # by the names that the caller gave to their columns
    fault: str | None


class Table(ABC):
    """A table. Its rows can be read once `start_at` has said where they begin."""

    encoding = Encoding("utf-8")

    def __init__(self, path: Path) -> None:
        self.path, self.names = path, list[str]()
        self._first, self._has_header = Candidate(1, "", []), True

    @abstractmethod
    def first_rows(self) -> list[Candidate]:
        """The rows that may be the header. Those above the header are a title."""

    @abstractmethod
    def _records(self) -> Iterator[tuple[int, list[str]]]:
        """The cells of each row from the first on, with the line where it starts."""

    def find_header(self, is_header: Callable[[list[str]], bool]) -> bool:
        found = next((row for row in self.first_rows() if is_header(row.cells)), None)
        if found:
            self.start_at(found)
        return found is not None

    def start_at(self, row: Candidate, is_header: bool = True) -> None:
        self._first, self._has_header = row, is_header
        self.names = [cell.strip() if is_header else f"column {at}" for at, cell in enumerate(row.cells, 1)]

    def described(self) -> str:
        """Describes the table's columns, for the message that a column was not found."""
        likeliest = max((row.cells for row in self.first_rows()), key=_filled_width, default=[])
        names = [cell.strip()[:30] for cell in self.names or likeliest if cell.strip()]
        if any("\0" in name for name in names):
            return "is not text"
        return f"has the columns {listing(names, at_most=10)}" if names else "is empty"

    def records(self) -> Iterator[tuple[int, list[str]]]:
        """The rows below the header that are not blank. Where several tables were joined, their headers are dropped."""
        header = {at: column_key(name[:200]) for at, name in enumerate(self.names) if name}
        for line, cells in self._records():
            is_header = self._has_header and all(_key_at(cells, at) == key for at, key in header.items())
            if not is_header and any(cell.strip(" \t\r\n\xa0\x1a\ufeff") for cell in cells):
                yield line, [*map(_unwrapped, cells), *[""] * (len(self.names) - len(cells))]

    def rows(self, places: Mapping[str, int], *needed: str) -> Iterator[Row]:
        """The cells at the `places` of each row. A row in which one of the `needed` is empty has a fault."""
        for line, cells in self.records():
            named = {role: cells[at] for role, at in places.items()}
            fault = next((f"its {role} is empty" for role in needed if not named[role].strip()), None)
            yield Row(line, named, self.overflow(cells) or fault)

    def overflow(self, cells: list[str]) -> str | None:
        """Why the row's cells may have slipped out of their columns, or None."""
        return None


class _Dialect(NamedTuple):
    separator: str
    is_spaced: bool = False  # does a space follow each separator?
    quote: str | None = '"'


class TextTable(Table):
    """A CSV or TSV file."""

    def __init__(self, path: Path, encoding: str | None) -> None:
        super().__init__(path)
        self.encoding = encoding_of(path, path.read_bytes(), encoding, ', or name its "encoding" in a dataset file')
        self._dialect = _Dialect(",")
        csv.field_size_limit(2**31 - 1)

    def first_rows(self) -> list[Candidate]:
        """Parses the first lines one by one, so that a stray quote in a title cannot swallow the header."""
        with self.path.open(encoding=self.encoding.name, newline="") as source:
            lines = list(islice(((n, line) for n, line in enumerate(source, 1) if line.strip()), MAX_TITLE_ROWS))
        return [
            Candidate(number, separator, next(csv.reader([line.rstrip("\r\n")], delimiter=separator)))
            for number, line in lines
            if not re.fullmatch(r'"?sep=."?\s*', line)  # Excel's hint
            for separator in sorted(SEPARATORS, key=line.count, reverse=True)
            if separator in line or (separator == "," and not any(other in line for other in SEPARATORS))
        ]

    def start_at(self, row: Candidate, is_header: bool = True) -> None:
        super().start_at(row, is_header)
        is_spaced = all(cell.startswith(" ") for cell in row.cells[1:] if cell) and any(row.cells[1:])
        self._dialect = _Dialect(row.way, is_spaced)
        try:
            if row.way == "\t":
                sum(1 for _ in self._records())
        except DataError:  # in a TSV file, a quote may be an ordinary character
            self._dialect = self._dialect._replace(quote=None)

    def _records(self) -> Iterator[tuple[int, list[str]]]:
        (separator, is_spaced, quote), start = self._dialect, self._first.line
        with self.path.open(encoding=self.encoding.name, newline="") as source:
            lines, line = islice(source, start - 1, None), start
            reader = csv.reader(lines, delimiter=separator, quotechar=quote, skipinitialspace=is_spaced, strict=True)
            try:
                for cells in reader:
                    yield line, cells
                    line = start + reader.line_num
            except csv.Error:
                raise BrokenTableError(
                    f'{self.path}, line {line}: a quote is not closed where its cell ends. Inside one, write it as "".'
                ) from None

    def overflow(self, cells: list[str]) -> str | None:
        if any(cell.strip() for cell in cells[len(self.names) :]):
            return f"it has {len(cells)} cells, not {len(self.names)}; put a cell that holds the separator in quotes"
        return None


class Workbook(Table):
    """An .xlsx file, of which one sheet is the table."""

    def __init__(self, path: Path, sheet: str | None) -> None:
        super().__init__(path)
        sheets = workbooks.sheets_of(path)
        if sheet and sheet not in sheets:
            raise DataError(f'{path} has no sheet "{sheet}". {suggestion(sheet, sheets)}')
        self._first_rows = [
            Candidate(line, name, cells)
            for name in ([sheet] if sheet else sheets)
            for line, cells in enumerate(islice(workbooks.sheet_rows(path, name), 2 * MAX_TITLE_ROWS), 1)
            if any(cells)
        ]

    def first_rows(self) -> list[Candidate]:
        return self._first_rows

    def find_header(self, is_header: Callable[[list[str]], bool]) -> bool:
        if len(sheets := list(dict.fromkeys(row.way for row in self._first_rows if is_header(row.cells)))) > 1:
            raise AmbiguousDataError(
                f"{self.path}: the sheets {listing(sheets)} could each be the table. "
                f'Name one in a dataset file, as in sheet: "{sheets[0]}".'
            )
        return super().find_header(is_header)

    def _records(self) -> Iterator[tuple[int, list[str]]]:
        return islice(enumerate(workbooks.sheet_rows(self.path, self._first.way), 1), self._first.line - 1, None)


def open_table(path: Path, encoding: str | None = None, sheet: str | None = None) -> Table:
    try:
        if not path.is_file():
            raise DataError(f"Cannot read {path}: it is not there, or not a plain file.")
        with path.open("rb") as stream:
            start = stream.read(len(ZIP))
        if start == OLD_WORKBOOK:
            raise DataError(
                f'{path} is a workbook of the old kind, or has a password. Save it as .xlsx or "CSV UTF-8".'
            )
        return Workbook(path, sheet) if start == ZIP else TextTable(path, encoding)
    except OSError as error:
        raise DataError(f"Cannot read {path}: {error.strerror}.") from None


def rows_of(path: Path, *needed: str) -> Iterator[Row]:
    """The rows of a table whose header names each of the `needed` columns once."""
    table = open_table(path)
    if not table.find_header(lambda cells: all(list(map(column_key, cells)).count(name) == 1 for name in needed)):
        wanted = " and ".join(f'one "{name}"' for name in needed)
        raise DataError(f"{path} {table.described()}. Its header must name {wanted}.")
    table.encoding.warn()
    keys = list(map(column_key, table.names))
    return table.rows({name: keys.index(name) for name in needed}, *needed)


def column_key(name: str) -> str:
    """A key that is equal for "File Name", "file_name" and "fileName"."""
    return "".join(filter(str.isalnum, unicodedata.normalize("NFKC", name).casefold()))


def _filled_width(cells: list[str]) -> int:
    """How many cells are filled. The first counts anyway, as pandas gives its index no name."""
    return 1 + sum(map(bool, cells[1:]))


def _key_at(cells: list[str], at: int) -> str | None:
    return column_key(cells[at][:200]) if at < len(cells) else None


def _unwrapped(cell: str) -> str:
    """Exporters write ="007", so that Excel keeps the zeros."""
    return cell[2:-1] if cell.startswith('="') and cell.endswith('"') and cell.count('"') == 2 else cell
