"""Reads a CSV or TSV table of texts and their labels."""

import csv
import hashlib
import io
from collections.abc import Collection, Iterator
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from fedcore.data.folders import SPLIT_FOLDERS
from fedcore.data.manifest import Example, Manifest, Origin, Skipped, class_name, in_order, split_of
from fedcore.errors import DataError, listing

SUFFIXES = (".csv", ".tsv")
TEXT, LABEL, SPLIT = "text", "label", "split"


class Row(NamedTuple):
    line: int  # where it starts
    cells: dict[str, str]
    fault: str | None


def scan_table(path: Path, wanted: Collection[str] | None) -> Manifest:
    rows, examples, skipped = rows_of(path, TEXT, LABEL), [], []
    splits = [SPLIT_FOLDERS.get(row.cells.get(SPLIT, "").strip().lower() or "train") for row in rows]
    present = frozenset(filter(None, splits))
    for index, (row, split) in enumerate(zip(rows, splits, strict=True)):
        if row.fault or split is None:
            skipped.append(Skipped(f"line {row.line}", row.fault or "its split is not train, val or test"))
        elif (label := class_name(row.cells[LABEL].strip())) and (wanted is None or label in wanted):
            digest = text_digest(row.cells[TEXT])
            examples.append(Example(TEXT, index, label, digest, split_of(digest, split, present)))
    origins = [Origin(str(path.absolute()))]
    return Manifest(origins=origins, examples=in_order(examples), skipped=skipped, has_texts=True)


def rows_of(path: Path, *needed: str) -> list[Row]:
    try:
        return _rows(path, path.stat().st_mtime_ns, needed)
    except OSError as error:
        raise DataError(f"Cannot read {path}: {error.strerror}.") from None


def text_digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


def text_in(path: Path) -> str:
    content = path.read_bytes()
    try:
        return content.decode("utf-16" if content[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise DataError(f"{path}, line {line}: it is not UTF-8. Save the file in that encoding.") from None


@lru_cache(maxsize=4)  # simulated sites share one file
def _rows(path: Path, _modified: int, needed: tuple[str, ...]) -> list[Row]:
    records = _records(path, text_in(path))
    columns = [name.strip().lower() for name in next(records, (0, []))[1]]
    if any(columns.count(name) != 1 for name in needed):
        wanted = " and ".join(f'one "{name}"' for name in needed)
        found = f"has the columns {listing(name[:30] for name in columns)}" if columns else "is empty"
        raise DataError(f"{path} {found}. Its first line must name {wanted}.")

    def fault(cells: list[str]) -> str | None:
        if len(cells) != len(columns):
            return f"it has {len(cells)} cells, not {len(columns)}; put a text that holds the separator in quotes"
        return next((f"its {name} is empty" for name in needed if not cells[columns.index(name)].strip()), None)

    return [Row(line, dict(zip(columns, cells, strict=False)), fault(cells)) for line, cells in records]


def _records(path: Path, content: str) -> Iterator[tuple[int, list[str]]]:
    """With the separator that the first line has most of, as Excel writes semicolons in many countries."""
    separator = max(",\t;", key=content.partition("\n")[0].count)
    csv.field_size_limit(2**31 - 1)
    for quote in ('"', None) if separator == "\t" else ('"',):  # in many a TSV, a quote is just a character
        reader = csv.reader(io.StringIO(content, newline=""), delimiter=separator, quotechar=quote, strict=True)
        records, line = [], 1
        try:
            for cells in reader:
                records += [(line, cells)] if any(map(str.strip, cells)) else []
                line = reader.line_num + 1
        except csv.Error:
            continue
        return iter(records)
    raise DataError(f'{path}, line {line}: a quote is not closed where its cell ends. Inside a text, write it as "".')
