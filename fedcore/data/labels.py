"""Lists a table of labelled images or texts."""

import hashlib
import re
import unicodedata
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path

from fedcore.data.columns import find_columns
from fedcore.data.folders import concept_entries
from fedcore.data.listing import Entry, Listing, split_named
from fedcore.data.locating import Locator, NotFoundError
from fedcore.data.naming import class_name
from fedcore.data.tables import Row, Table
from fedcore.errors import DataError
from fedcore.spec.dataset import Columns, DatasetSpec

NO_VALUE = re.compile(r"na|n/a|nan|null|<na>|#n/a|#(name\?|value!|ref!|div/0!|null!|num!)", re.IGNORECASE)
TOTAL = re.compile(r"\W*((grand |sub)?totals?|sum|summe|gesamt)\W+[\d.,]+", re.IGNORECASE)  # a text and a label


def list_tables(paths: list[Path], spec: DatasetSpec) -> Listing:
    """Several tables are each one split, as train.csv and test.csv are."""
    tables = [_opened(path, spec.columns, spec.encoding) for path in paths]
    if len(kinds := {"text" in table.header.places for table in tables}) > 1:
        raise DataError(f"Some tables in {paths[0].parent} hold texts, and others images. Give one kind.")
    root = paths[0].parent / (spec.images or Path()).expanduser()
    if not root.is_dir():
        raise DataError(f'{root} is not a folder. Correct "images" in the dataset file.')
    listing = Listing(paths, has_texts=True) if kinds.pop() else Listing([root])
    listing.entries = _entries(tables, spec, None if listing.has_texts else root)
    listing.warnings += [
        f"{table.path.name} is not UTF-8, and was read as Windows-1252: {table.encoding.doubt}. "
        'If that is wrong, name its "encoding" in a dataset file.'
        for table in tables
        if table.encoding.doubt
    ]
    return listing


def names_images(path: Path, spec: DatasetSpec) -> bool:
    try:
        return "file" in _opened(path, spec.columns, spec.encoding).header.places
    except DataError:
        return False


def tidied(text: str) -> str:
    """As it is whatever saved the table."""
    return unicodedata.normalize("NFC", re.sub(r"\r\n?", "\n", text).strip() or text)


def text_digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


@lru_cache(maxsize=4)  # simulated sites share one file
def texts_by_digest(path: Path, _modified: int, columns: Columns, encoding: str | None) -> dict[str, str]:
    texts = (tidied(row.cells["text"]) for row in _opened(path, columns, encoding).rows())
    return {text_digest(text): text for text in texts}


def _opened(path: Path, columns: Columns, encoding: str | None) -> Table:
    find_columns(table := Table(path, encoding), columns)
    return table


def _entries(tables: list[Table], spec: DatasetSpec, root: Path | None) -> Iterator[Entry]:
    locator = Locator(root) if root else None
    for number, table in enumerate(tables):
        prefix, default = (f"{table.path.name}, ", table.path.stem) if len(tables) > 1 else ("", "train")
        for index, row in enumerate(table.rows("file" if locator else "text", "label")):
            entry = _labelled(row, default, spec)._replace(place=f"{prefix}line {row.line}")
            if not locator:
                yield entry._replace(row=index, digest=text_digest(tidied(row.cells["text"])), origin=number)
                continue
            if written := row.cells["file"].strip():
                entry = entry._replace(place=f"{entry.place} ({written[:200]})")
            try:
                yield entry if entry.fault else entry._replace(file=locator.find(written))
            except NotFoundError as error:
                yield entry._replace(fault=str(error))
    yield from concept_entries(root) if root else ()


def _labelled(row: Row, default_split: str, spec: DatasetSpec) -> Entry:
    label, patient = class_name(row.cells["label"]), row.cells.get("patient", "").strip()
    split, fault = split_named(row.cells.get("split", "").strip() or default_split), row.fault
    if not fault and NO_VALUE.fullmatch(label) and label not in spec.classes:
        fault = f'its label, "{label}", stands for none; if it is a class, list it under "classes" in a dataset file'
    if not fault and TOTAL.fullmatch(f"{row.cells.get('text', '')[:50]} {label}"):
        fault = "it looks like a spreadsheet's row of totals"
    if not fault and split is None:
        fault = "its split is not train, val or test"
    return Entry("text", label, split, fault, patient=None if NO_VALUE.fullmatch(patient) else patient or None)
