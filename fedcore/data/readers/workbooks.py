"""The sheets of an .xlsx workbook, with each cell as the text that a CSV file of it would hold."""

import warnings
import zipfile
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from fedcore.core.errors import DataError

SUFFIXES = (".xlsx", ".xlsm")
MAX_BYTES = 2**30  # once unpacked


def sheets_of(path: Path) -> list[str]:
    """The names of the sheets that a spreadsheet program shows."""
    with _opened(path) as workbook:
        return [sheet.title for sheet in workbook.worksheets if sheet.sheet_state == "visible"]


def sheet_rows(path: Path, name: str) -> Iterator[list[str]]:
    """A sheet's rows from its first. A formula gives the value that was last saved for it."""
    with _opened(path) as workbook:
        workbook[name].reset_dimensions()  # some programs record a wrong size, which would cut the table short
        for cells in workbook[name].iter_rows(values_only=True):
            yield [_as_text(cell) for cell in cells]


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    from openpyxl import load_workbook

    try:
        with path.open("rb") as stream:
            if sum(member.file_size for member in zipfile.ZipFile(stream).infolist()) > MAX_BYTES:
                raise DataError(f'{path} is over 1 GiB once unpacked. Save its table as "CSV UTF-8".')
            with warnings.catch_warnings(action="ignore"):  # of styles and extensions, which are not read
                workbook = load_workbook(stream, read_only=True, data_only=True)
            with closing(workbook):
                yield workbook
    except DataError:
        raise
    except Exception:  # zip, XML and openpyxl each have their own ways to fail
        raise DataError(f'{path} is a workbook that cannot be read. Save it as .xlsx or as "CSV UTF-8".') from None


def _as_text(cell: object) -> str:
    if isinstance(cell, bool):
        return str(cell).upper()
    return "" if cell is None else str(int(cell) if isinstance(cell, float) and cell.is_integer() else cell)
