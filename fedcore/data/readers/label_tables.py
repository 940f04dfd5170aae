"""Lists a table of labelled images or texts, and finds its columns for the input, label, split and patient."""

import hashlib
import re
import unicodedata
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path

from fedcore.core.errors import DataError, listing, suggestion
from fedcore.data.class_names import class_name
from fedcore.data.manifest import Entry, Listing, split_named
from fedcore.data.readers.folders import concept_entries
from fedcore.data.readers.paths import IMAGE_SUFFIXES, Locator, NotFoundError
from fedcore.data.readers.tables import Header, Row, Table, column_key
from fedcore.spec.dataset import Columns, DatasetSpec

# A column with a role's own name has it. Of the other names, only one may be there.
NAMES = {
    "file": "filename filepath path image imagepath imagefile imagename imageid imageindex img imgpath imgname photo "
    "picture files images fname idcode",
    "text": "sentence content review report note body message comment description abstract tweet document texts",
    "label": "class classname classlabel category target diagnosis dx finding sentiment labels labelname y",
    "split": "set subset partition",
    "patient": "patientid subjectid personid participant participantid mrn",
}
IN_A_FILE = "in a dataset file, as in columns: {{{role}: {name}}}"
NO_VALUE = re.compile(r"na|n/a|nan|null|<na>|#n/a|#(name\?|value!|ref!|div/0!|null!|num!)", re.IGNORECASE)
TOTAL = re.compile(r"\W*((grand |sub)?totals?|sum|summe|gesamt)\W+[\d.,]+", re.IGNORECASE)  # a text and a label


def find_columns(table: Table, stated: Columns, needs_labels: bool = True) -> None:
    """Finds the header. Afterwards the table's rows have either a "file" or a "text"."""

    def by_name(cells: list[str]) -> Header | None:
        found = {role: _candidates(role, cells, getattr(stated, role)) for role in NAMES}
        has_text = stated.text or not needs_labels or (not stated.file and "text" in map(column_key, cells))
        content = "text" if has_text or not (found["file"] or stated.file) else "file"
        needed = [content, "label"] if needs_labels else [content]
        if not all(found[role] for role in needed):
            return None
        places: dict[str, int] = {}
        for role in [*needed, "split", "patient"] if needs_labels else needed:
            if (name := getattr(stated, role)) and not found[role]:
                raise DataError(f'{table.path} has no column "{name}". {suggestion(name, map(str.strip, cells))}')
            if len(found[role]) > 1:
                names = [cells[at].strip() for at in found[role]]
                how = IN_A_FILE.format(role=role, name=names[0])
                raise DataError(
                    f"{table.path}: the columns {listing(names)} could each be the {role}. "
                    + ("Rename or remove one." if len(set(names)) == 1 else f'Call one "{role}", or name it {how}.')
                )
            places |= {role: found[role][0]} if found[role] else {}
        return Header(places)

    if table.find_header(by_name):
        return
    if needs_labels and stated == Columns() and table.find_header(_by_content) and "label" in table.header.places:
        return
    if names := [name for _, name in stated if name]:
        raise DataError(
            f"{table.path} {table.described()}. Check the columns that its dataset file names: {listing(names)}."
        )
    wanted = 'one "label", and one "file" or "text"' if needs_labels else 'one "text"'
    other = f", or say which they are {IN_A_FILE.format(role='label', name='Befund, file: Datei')}" * needs_labels
    raise DataError(f"{table.path} {table.described()}. Its header must name {wanted}{other}.")


def list_tables(paths: list[Path], spec: DatasetSpec) -> Listing:
    """Lists one table, or several that are each one split, such as train.csv and test.csv."""
    tables = [_opened(path, spec.columns, spec.encoding) for path in paths]
    if len(kinds := {"text" in table.header.places for table in tables}) > 1:
        raise DataError(f"Some tables in {paths[0].parent} hold texts, and others images. Give one kind.")
    root = paths[0].parent / (spec.images or Path()).expanduser()
    if not root.is_dir():
        raise DataError(f'{root} is not a folder. Correct "images" in the dataset file.')
    listing = Listing(paths, has_texts=True) if kinds.pop() else Listing([root])
    listing.entries = _entries(tables, spec, None if listing.has_texts else root)
    listing.warnings += [
        f'{table.encoding.warning} If that is wrong, name its "encoding" in a dataset file.'
        for table in tables
        if table.encoding.warning
    ]
    return listing


def names_images(path: Path, spec: DatasetSpec) -> bool:
    try:
        return "file" in _opened(path, spec.columns, spec.encoding).header.places
    except DataError:
        return False


def tidied(text: str) -> str:
    """Normalises line ends and Unicode form, so that a text does not depend on the program that saved it."""
    return unicodedata.normalize("NFC", re.sub(r"\r\n?", "\n", text).strip() or text)


def text_digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


@lru_cache(maxsize=4)  # simulated sites share one file
def texts_by_digest(path: Path, _modified: int, columns: Columns, encoding: str | None) -> dict[str, str]:
    texts = (tidied(row.cells["text"]) for row in _opened(path, columns, encoding).rows())
    return {text_digest(text): text for text in texts}


def _candidates(role: str, cells: list[str], stated: str | None) -> list[int]:
    keys = [column_key(cell[:200]) for cell in cells]
    own = [at for at, key in enumerate(keys) if key == column_key(stated or role)]
    return own if own or stated else [at for at, key in enumerate(keys) if key in NAMES[role].split()]


def _by_content(cells: list[str]) -> Header | None:
    """Two columns, one of images' names, can be read only one way, unless a header says that the other is no label."""
    filled = [at for at, cell in enumerate(cells) if cell.strip()]
    if len(filled) != 2:
        return None
    files = [at for at in filled if cells[at].strip().lower().endswith(IMAGE_SUFFIXES)]
    if not files and any(_candidates(role, cells, None) for role in ("text", "split", "patient")):
        return Header({})  # ends the search, or this row would pass for a title and the next for an image and its label
    if len(files) != 1:
        return None
    return Header({"file": files[0], "label": sum(filled) - files[0]}, is_a_row=True)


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
