"""A CSV or TSV file's rows, however a spreadsheet saved them. It knows nothing of what the columns mean."""

import csv
import re
import unicodedata
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from fedcore.core.errors import DataError, listing
from fedcore.core.text import encoding_of

SUFFIXES = (".csv", ".tsv")
SEPARATORS = ",;\t|"
MAX_TITLE_ROWS = 50
WORKBOOKS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")  # how .xlsx, .ods and .xls files begin


class Header(NamedTuple):
    places: dict[str, int]  # of the columns that are read, by their role
    is_a_row: bool = False  # the table has no header, and this is its first row


class Row(NamedTuple):
    line: int
    cells: dict[str, str]  # by role
    fault: str | None


class _Dialect(NamedTuple):
    separator: str
    is_spaced: bool = False  # does a space follow each separator?
    quote: str | None = '"'


class Table:
    def __init__(self, path: Path, encoding: str | None = None) -> None:
        self.path = path
        try:
            if not path.is_file():
                raise DataError(f"Cannot read {path}: it is not there, or not a plain file.")
            content = path.read_bytes()
        except OSError as error:
            raise DataError(f"Cannot read {path}: {error.strerror}.") from None
        if content.startswith(WORKBOOKS):
            raise DataError(f'{path} is a workbook. In the spreadsheet program, save it as "CSV UTF-8".')
        self.encoding = encoding_of(path, content, encoding, ', or name its "encoding" in a dataset file')
        self._dialect, self._start, self._names, self.header = _Dialect(","), 0, list[str](), Header({})
        csv.field_size_limit(2**31 - 1)

    def find_header(self, recognise: Callable[[list[str]], Header | None]) -> bool:
        """Takes the first recognised row, with any separator, as the header. The rows above it are a title."""
        for line, separator, cells in self._first_rows():
            if header := recognise(cells):
                is_spaced = all(cell.startswith(" ") for cell in cells[1:] if cell) and any(cells[1:])
                self._dialect = self._with_its_quote(_Dialect(separator, is_spaced), line)
                self._start, self._names, self.header = line, list(map(column_key, cells)), header
                return True
        return False

    def described(self) -> str:
        """Describes the table's columns, for the message that its header was not found."""
        rows = (cells for _, _, cells in self._first_rows())
        likeliest = max(rows, key=lambda cells: sum(map(bool, cells)), default=[])
        names = [cell.strip()[:30] for cell in likeliest if cell.strip()]
        if any("\0" in name for name in names):
            return "is not text"
        return f"has the columns {listing(names, at_most=10)}" if names else "is empty"

    def rows(self, *needed: str) -> Iterator[Row]:
        places, width = self.header.places, len(self._names)
        for line, cells in self._records(self._dialect, self._start):
            if not self.header.is_a_row and all(_key_at(cells, at) == self._names[at] for at in places.values()):
                continue  # the header, also where several tables have been joined
            named = {role: _unwrapped(cells[at]) if at < len(cells) else "" for role, at in places.items()}
            fault = next((f"its {role} is empty" for role in needed if not named[role].strip()), None)
            if any(map(str.strip, cells[width:])):
                fault = f"it has {len(cells)} cells, not {width}; put a cell that holds the separator in quotes"
            yield Row(line, named, fault)

    def _first_rows(self) -> list[tuple[int, str, list[str]]]:
        """Parses the first lines one by one, so that a stray quote in a title cannot swallow the header."""
        with self.path.open(encoding=self.encoding.name, newline="") as source:
            lines = list(islice(((n, line) for n, line in enumerate(source, 1) if line.strip()), MAX_TITLE_ROWS))
        return [
            (number, separator, next(csv.reader([line.rstrip("\r\n")], delimiter=separator)))
            for number, line in lines
            if not re.fullmatch(r'"?sep=."?\s*', line)  # Excel's hint
            for separator in sorted(SEPARATORS, key=line.count, reverse=True)
            if separator in line or (separator == "," and not any(other in line for other in SEPARATORS))
        ]

    def _with_its_quote(self, dialect: _Dialect, start: int) -> _Dialect:
        """Turns quoting off for a TSV file in which a quote is an ordinary character."""
        try:
            if dialect.separator == "\t":
                sum(1 for _ in self._records(dialect, start))
        except DataError:
            return dialect._replace(quote=None)
        return dialect

    def _records(self, dialect: _Dialect, start: int) -> Iterator[tuple[int, list[str]]]:
        """The cells of each row that is not blank, with the line where it starts."""
        separator, is_spaced, quote = dialect
        with self.path.open(encoding=self.encoding.name, newline="") as source:
            lines, line = islice(source, start - 1, None), start
            reader = csv.reader(lines, delimiter=separator, quotechar=quote, skipinitialspace=is_spaced, strict=True)
            try:
                for cells in reader:
                    if any(cell.strip(" \t\r\n\xa0\x1a\ufeff") for cell in cells):
                        yield line, cells
                    line = start + reader.line_num
            except csv.Error:
                raise DataError(
                    f'{self.path}, line {line}: a quote is not closed where its cell ends. Inside one, write it as "".'
                ) from None


def rows_of(path: Path, *needed: str) -> Iterator[Row]:
    """The rows of a table whose header has exactly these column names."""

    def recognise(cells: list[str]) -> Header | None:
        keys = list(map(column_key, cells))
        return Header({name: keys.index(name) for name in needed}) if all(keys.count(n) == 1 for n in needed) else None

    if not (table := Table(path)).find_header(recognise):
        wanted = " and ".join(f'one "{name}"' for name in needed)
        raise DataError(f"{path} {table.described()}. Its header must name {wanted}.")
    table.encoding.warn()
    return table.rows(*needed)


def column_key(name: str) -> str:
    """A key that is equal for "File Name", "file_name" and "fileName"."""
    return "".join(filter(str.isalnum, unicodedata.normalize("NFKC", name).casefold()))


def _key_at(cells: list[str], at: int) -> str | None:
    return column_key(cells[at][:200]) if at < len(cells) else None


def _unwrapped(cell: str) -> str:
    """Exporters write ="007", so that Excel keeps the zeros."""
    return cell[2:-1] if cell.startswith('="') and cell.endswith('"') and cell.count('"') == 2 else cell
