"""Lists the rows of tables of labelled images or texts."""

import hashlib
import re
import unicodedata
from collections.abc import Iterator
from functools import lru_cache
from itertools import chain
from pathlib import Path

from fedcore.core.errors import DataError, listing
from fedcore.data.class_names import class_key, class_name
from fedcore.data.manifest import Entry, Listing, Origin, Split, split_in, split_named
from fedcore.data.readers.columns import ColumnChooser, Layout, place_of, row_filter
from fedcore.data.readers.folders import concept_entries
from fedcore.data.readers.headers import find_header, named
from fedcore.data.readers.paths import Locator, NotFoundError
from fedcore.data.readers.profiles import Profile
from fedcore.data.readers.table_labels import TargetReader, UnusableRowError
from fedcore.data.readers.tables import Table, open_table
from fedcore.data.targets import NO_MASK, NO_VALUE
from fedcore.spec.dataset import DatasetSpec

TOTAL = re.compile(r"\W*((grand |sub)?totals?|sum|summe|gesamt)\W+[\d.,]+", re.IGNORECASE)  # a text and a label
GROUPS = ("sex", "gender", "age", "patientsex", "patientgender", "patientage", "race", "ethnicity")


def opened(path: Path, spec: DatasetSpec | Origin) -> Table:
    find_header(table := open_table(path, spec.encoding, spec.sheet), spec.columns)
    return table


def images_folder(table: Path, spec: DatasetSpec) -> Path:
    if not (root := table.parent / (spec.images or Path()).expanduser()).is_dir():
        raise DataError(f'{root} is not a folder. Correct "images" in the dataset file.')
    return root


def list_tables(paths: list[Path], spec: DatasetSpec, has_labels: bool = True) -> Listing:
    """Lists one table, or several that are each one split, such as train.csv and test.csv."""
    root, tables = images_folder(paths[0], spec), [opened(path, spec) for path in paths]
    locator = Locator(root)
    layouts = [ColumnChooser(table, spec, locator).layout(has_labels) for table in tables]
    if len({layout.has_texts for layout in layouts}) > 1:
        raise DataError(f"Some tables in {paths[0].parent} hold texts, and others images. Give one kind.")
    targets = TargetReader(tables, layouts, spec)
    found = Listing(paths, has_texts=True) if layouts[0].has_texts else Listing([root])
    found.task, found.classes = targets.task, targets.classes
    found.label_cells = {value for layout in layouts for column in layout.labels for value in column.values}
    rows = [_Rows(table, layout, spec, targets, locator) for table, layout in zip(tables, layouts, strict=True)]
    entries = (own.entries(number if len(tables) > 1 else None) for number, own in enumerate(rows))
    found.entries = chain(chain.from_iterable(entries), () if found.has_texts else concept_entries(root))
    found.notes += _notes(listing(path.name for path in paths), layouts[0], targets, spec)
    found.warnings += [
        f'{table.encoding.warning} If that is wrong, name its "encoding" in a dataset file.'
        for table in tables
        if table.encoding.warning
    ]
    return found


def tidied(text: str) -> str:
    """Normalises line ends and Unicode form, so that a text does not depend on the program that saved it."""
    return unicodedata.normalize("NFC", re.sub(r"\r\n?", "\n", text).strip() or text)


def text_digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


@lru_cache(maxsize=4)  # simulated sites share one file
def texts_by_digest(origin: Origin, _modified: int) -> dict[str, str]:
    table = opened(Path(origin.root), origin)
    places = [place_of(table, origin.columns.text)] if origin.columns.text else named("text", table.names)
    texts = (tidied(cells[at]) for _, cells in table.records() for at in places)
    return {text_digest(text): text for text in texts}


class _Rows:
    """Turns one table's rows into entries."""

    def __init__(
        self, table: Table, layout: Layout, spec: DatasetSpec, targets: TargetReader, locator: Locator
    ) -> None:
        self._table, self._layout, self._targets, self._locator = table, layout, targets, locator
        self._is_selected = row_filter(table, spec)
        self._splits = {class_key(class_name(value)): split for value, split in spec.splits.items()}

    def entries(self, number: int | None) -> Iterator[Entry]:
        """The rows' entries. `number` is the table's index where each split has a table, and otherwise None."""
        table, layout = self._table, self._layout
        prefix, default = ("", "train") if number is None else (f"{table.path.name}, ", split_in(table.path.stem))
        for index, (line, cells) in enumerate(table.records()):
            if not self._is_selected(cells):
                continue
            entry, written = Entry("text", place=f"{prefix}line {line}"), cells[layout.input.at]
            if layout.has_texts:
                entry = entry._replace(row=index, digest=text_digest(tidied(written)), origin=number or 0)
            elif written.strip():
                entry = entry._replace(place=f"{entry.place} ({written.strip()[:200]})")
            try:
                yield self._filled(entry, cells, default)
            except (UnusableRowError, NotFoundError) as error:
                yield entry._replace(fault=str(error))

    def _filled(self, entry: Entry, cells: list[str], default: Split | None) -> Entry:
        layout, written = self._layout, cells[self._layout.input.at]
        if fault := self._table.overflow(cells):
            raise UnusableRowError(fault)
        if not written.strip():
            raise UnusableRowError(f"its {'text' if layout.has_texts else 'file'} is empty")
        label, value = self._targets.of(layout, cells)
        if TOTAL.fullmatch(f"{written[:50]} {label}"):
            raise UnusableRowError("it looks like a spreadsheet's row of totals")
        given = _value_in(cells, layout.split)
        if not (split := self._splits.get(class_key(given or "")) or (split_named(given) if given else default)):
            raise UnusableRowError(f'its split is not train, val or test, but "{given}"')
        patient, mask = _value_in(cells, layout.patient), _value_in(cells, layout.mask)
        if layout.has_only_masks and not mask:
            raise UnusableRowError(NO_MASK)
        return entry._replace(
            file=entry.file if layout.has_texts else self._locator.find(written, split),
            label=label,
            value=value,
            given=split,
            patient=None if layout.is_patient_inferred else patient,
            likely_patient=f"column:{patient}" if patient and layout.is_patient_inferred else None,
            site=_value_in(cells, layout.site),
            mask=self._mask(cells[layout.mask.at], split) if layout.mask and mask else None,
            groups=tuple((one.name, held) for one in layout.groups if (held := _value_in(cells, one))),
        )

    def _mask(self, written: str, split: Split) -> str:
        try:
            return self._locator.find(written, split, is_mask=True)
        except NotFoundError as error:
            raise UnusableRowError(f"its mask cannot be found: {error}") from None


def _value_in(cells: list[str], column: Profile | None) -> str | None:
    value = class_name(cells[column.at]) if column else ""
    return value if value and not NO_VALUE.fullmatch(value) else None


def _notes(names: str, layout: Layout, targets: TargetReader, spec: DatasetSpec) -> Iterator[str]:
    """Says how the tables were read, and which of their other columns could be."""
    roles = {"split": layout.split, "patient": layout.patient, "site": layout.site, "mask": layout.mask}
    others = "".join(f", the {role} from {column.name}" for role, column in roles.items() if column)
    content = f"the {'text' if layout.has_texts else 'image'} is from {layout.input.name}"
    groups = f", and groups from {listing(one.name for one in layout.groups)}" if layout.groups else ""
    yield f"In {names}, {content}, {targets.described(layout)}{others}{groups}."
    if spec.where:
        conditions = (f"{name} is {' or '.join(values)}" for name, values in spec.where.items())
        yield f"Only the rows where {' and '.join(conditions)} are read."
    if (
        (label := layout.label)
        and set(label.values) == {"0", "1"}
        and not (spec.classes or named("label", [label.name]))
    ):
        yield f'The classes are 0 and 1. To name them, write classes: {{0: "no {label.name}", 1: "{label.name}"}}.'
    if not layout.split and (splits := [one.name for one in layout.unused if one.holds_splits]):
        yield f"The splits in {listing(splits)} are not used. To use one, write columns: {{split: {splits[0]}}}."
    if not layout.groups and (found := [one.name for one in layout.unused if one.key in GROUPS]):
        yield f"For figures by group, write columns: {{groups: [{', '.join(found)}]}} in a dataset file."
