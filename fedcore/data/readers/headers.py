"""Finds a table's header, and the columns whose names say what they are for."""

from collections.abc import Callable
from itertools import pairwise

from fedcore.core.errors import DataError, listing
from fedcore.data.readers.paths import IMAGE_SUFFIXES
from fedcore.data.readers.tables import Table, column_key
from fedcore.spec.dataset import Columns

# A column with a role's own name has that role. Among those with the other names, their contents decide.
NAMES = {
    "file": "filename filepath path image imagepath imagefile imagename imageid imageindex img imgpath imgname photo "
    "picture files images fname idcode",
    "text": "sentence content review report note body message comment description abstract tweet document texts",
    "label": "class classname classlabel category target diagnosis dx finding findings findinglabels sentiment labels "
    "labelname y",
    "split": "set subset partition",
    "patient": "patientid subjectid personid participant participantid mrn",
    "site": "sitename siteid hospital center centre clinic institution source domain dataset",
}


def named(role: str, cells: list[str], stated: str | None = None) -> list[int]:
    """The indices of the cells that have the `stated` name or, with none, one of the role's names."""
    if exact := [at for at, cell in enumerate(cells) if cell.strip() == stated]:
        return exact
    keys = [column_key(cell[:200]) for cell in cells]
    own = [at for at, key in enumerate(keys) if key == column_key(stated or role)]
    return own if own or stated else [at for at, key in enumerate(keys) if key in NAMES.get(role, "").split()]


def names_an_image(cell: str) -> bool:
    return cell.strip().lower().endswith(IMAGE_SUFFIXES)


def find_header(table: Table, stated: Columns) -> None:
    """Finds a table's header, or raises DataError.

    It prefers a row that names both an input and a label, then the row above the first image, and then a row that names
    either.
    """
    target = stated.label or stated.value or next(iter(stated.labels), None)

    def has_input(cells: list[str]) -> bool:
        return bool(named("file", cells, stated.file) or named("text", cells, stated.text))

    def has_target(cells: list[str]) -> bool:
        return bool(named("label", cells, target))

    if table.find_header(lambda cells: has_input(cells) and has_target(cells)) or _start_at_images(table, has_input):
        return
    for has in has_input, has_target:
        if table.find_header(_in_a_wide_row(has)):
            return
    if not table.find_header(has_input):
        raise lack_of_columns(table, stated)


def find_texts(table: Table) -> int:
    """Finds the header of a table that needs no labels, and gives the place of its texts."""
    if not table.find_header(lambda cells: bool(named("text", cells))):
        raise DataError(f'{table.path} {table.described()}. Its header must name one "text".')
    if len(found := named("text", table.names)) > 1:
        names = listing(table.names[at] for at in found)
        raise DataError(f'{table.path}: the columns {names} could each be the text. Call one "text".')
    return found[0]


def lack_of_columns(table: Table, stated: Columns) -> DataError:
    if names := [name for name in (stated.file, stated.text, stated.label, stated.value, *stated.labels) if name]:
        return DataError(
            f"{table.path} {table.described()}. Check the columns that its dataset file names: {listing(names)}."
        )
    return DataError(
        f'{table.path} {table.described()}. Its header must name one "label", and one "file" or "text", or say which '
        "they are in a dataset file, as in columns: {label: Befund, file: Datei}."
    )


def _in_a_wide_row(has: Callable[[list[str]], bool]) -> Callable[[list[str]], bool]:
    return lambda cells: has(cells) and _filled(cells) > 1


def _start_at_images(table: Table, has_input: Callable[[list[str]], bool]) -> bool:
    """Starts at the header above the first row that names an image beside something else, or at that row."""
    rows = table.first_rows()
    first = next((row for row in rows if any(map(names_an_image, row.cells)) and _filled(row.cells) > 1), None)
    if first is None:
        return False
    above = [row for row, below in pairwise(row for row in rows if row.way == first.way) if below == first]
    if above and has_input(above[0].cells):
        return table.find_header(lambda cells: cells == above[0].cells)
    has_header = bool(above) and _filled(above[0].cells) >= max(2, _filled(first.cells) - 1)
    table.start_at(above[0] if has_header else first, has_header)
    return True


def _filled(cells: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)
