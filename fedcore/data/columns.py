"""Which of a table's columns hold the image or text, the label, the split and the patient."""

from fedcore.data.tables import Header, Table, column_key
from fedcore.errors import DataError, listing, suggestion
from fedcore.spec.dataset import Columns

# A column with a role's own name has it. Of the other names, only one may be there.
NAMES = {
    "file": "filename filepath path image imagepath imagefile imagename imageid imageindex img imgpath imgname photo "
    "picture files images fname idcode",
    "text": "sentence content review report note body message comment description abstract tweet document texts",
    "label": "class classname classlabel category target diagnosis dx finding sentiment labels labelname y",
    "split": "set subset partition",
    "patient": "patientid subjectid personid participant participantid mrn",
}
IMAGE_SUFFIXES = (".jpg", ".jpeg", ".png", ".tif", ".tiff", ".webp", ".bmp", ".gif", ".ppm", ".pgm", ".dcm", ".dicom")
IN_A_FILE = "in a dataset file, as in columns: {{{role}: {name}}}"


def find_columns(table: Table, stated: Columns, needs_labels: bool = True) -> None:
    """Afterwards the table's rows have either a "file" or a "text"."""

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
