"""Chooses the columns of a table of labels, by their names and by what they hold."""

import re
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any, NamedTuple

from fedcore.core.errors import DataError, listing, suggestion
from fedcore.data.class_names import class_key, class_name
from fedcore.data.manifest import split_named
from fedcore.data.readers.headers import lack_of_columns, named
from fedcore.data.readers.masks import is_named_as_mask
from fedcore.data.readers.paths import Locator
from fedcore.data.readers.profiles import MAX_CLASSES, Profile, profiles_of
from fedcore.data.readers.questions import question
from fedcore.data.readers.tables import Table
from fedcore.data.targets import AMBIGUOUS_NUMBER, yes_or_no_in
from fedcore.spec.dataset import NONE, DatasetSpec

# Names of columns whose ids group the examples that must share a split, from the widest unit to the narrowest.
UNITS = ("pat(ient)?|pid", "subj(ect)?|person|participant|individual|donor|animal", "case", "lesion|slide|study|exam")
ID = r"(id|uid|no|nr|num|number|code|name)"
FILES_TRIED = 10


class UnlabelledError(DataError):
    """A table that lists inputs, and has no column that could be their label."""


class Layout(NamedTuple):
    """The columns that are read."""

    input: Profile
    has_texts: bool
    label: Profile | None  # either this, or `labels`, or `value`
    labels: list[Profile]
    value: Profile | None
    split: Profile | None
    patient: Profile | None
    is_patient_inferred: bool
    site: Profile | None
    mask: Profile | None
    groups: list[Profile]
    unused: list[Profile]

    @property
    def has_only_masks(self) -> bool:
        return bool(self.mask) and not (self.label or self.labels or self.value)


def row_filter(table: Table, spec: DatasetSpec) -> Callable[[list[str]], bool]:
    """A test for the rows that the dataset file's `where` selects."""
    wanted = {place_of(table, name): set(map(_value_key, values)) for name, values in spec.where.items()}
    return lambda cells: all(_value_key(cells[at]) in keys for at, keys in wanted.items())


def selected_rows(table: Table, spec: DatasetSpec) -> Iterator[list[str]]:
    return filter(row_filter(table, spec), (cells for _, cells in table.records()))


def place_of(table: Table, name: str) -> int:
    """The index of the column with this name."""
    if not (found := named("", table.names, name)):
        raise DataError(f'{table.path} has no column "{name}". {suggestion(name, filter(None, table.names))}')
    if len(found) > 1:
        raise DataError(f'{table.path} has {len(found)} columns called "{name}". Rename or remove all but one.')
    return found[0]


class ColumnChooser:
    """Chooses the column for each role, such as the file, the label or the patient.

    A column that the dataset file names always wins. Where several could have a role, it raises AmbiguousDataError.
    """

    def __init__(self, table: Table, spec: DatasetSpec, locator: Locator) -> None:
        self._table, self._spec, self._stated, self._locator = table, spec, spec.columns, locator
        self._check_selected_values()
        self.profiles = profiles_of(table.names, selected_rows(table, spec))

    def layout(self, has_labels: bool = True) -> Layout:
        (content, has_texts), stated = self.input(), self._stated
        split, site, mask = self._split(), self._site(), self._mask(content) if has_labels else None
        patient, groups = self._by_name("patient"), [self._group(name) for name in stated.groups]
        taken = [content, split, patient, mask, *groups]
        free = [one for one in self.profiles if one not in taken and one.filled]
        has_target = has_labels and (stated.label or stated.labels or stated.value or not mask)
        label, labels, value = self._target(free) if has_target else (None, list[Profile](), None)
        taken += [label, *labels, value]
        self._check_splits(split)
        inferred = (
            None if patient or stated.patient else self._unit([p for p in self.profiles if p not in taken], label)
        )
        site = None if site in taken and not stated.site else site
        unused = [one for one in self.profiles if one not in (*taken, inferred, site)]
        patients = patient or inferred, inferred is not None
        return Layout(content, has_texts, label, labels, value, split, *patients, site, mask, groups, unused)

    def _mask(self, content: Profile) -> Profile | None:
        """The stated column or, where no column could be a label, the only one that is named as holding masks."""
        stated = self._stated
        if stated.mask or stated.label or stated.labels or stated.value:
            return self._stated_column(stated.mask)
        found = [one for one in self.profiles if one.holds_masks and one != content]
        others = [one for one in self.profiles if one.holds_classes or one.holds_yes_or_no] + self._named("label")
        known = [*found, self._site(), self._split(), *self._named("patient"), *map(self._column, stated.groups)]
        return found[0] if len(found) == 1 and all(one in known for one in others) else None

    def _group(self, name: str) -> Profile:
        column = self._column(name)
        if doubtful := next(filter(AMBIGUOUS_NUMBER.fullmatch, column.values), None):
            raise DataError(
                f'{self._table.path}: the column {column.name} holds "{doubtful}", whose comma may mark thousands '
                "or decimals. Save its numbers without commas."
            )
        return column

    def input(self) -> tuple[Profile, bool]:
        """The column of the images' files or of the texts, and whether it is of texts."""
        stated = self._stated
        if stated.text or stated.file:
            return self._column(stated.text or stated.file or ""), bool(stated.text)
        texts, files = self._named("text"), self._named("file")
        if not any(one.key == "text" for one in texts):
            others = [one for one in self.profiles if one.holds_images and not is_named_as_mask(one.name)]
            ids = [one for one in self.profiles if re.search(f"{ID}$", one.key) and not one.repeats]
            if len(files) > 1:
                files = list(filter(self._names_files, files)) or files
            if files := files or others or list(filter(self._names_files, ids)):
                return self._only("file", self._distinct_files(files)), False
        if not texts:
            raise lack_of_columns(self._table, stated)
        return self._only("text", texts), True

    def lists_images(self) -> bool:
        content, has_texts = self.input()
        return not has_texts and self._names_files(content)

    def _target(self, free: list[Profile]) -> tuple[Profile | None, list[Profile], Profile | None]:
        """The column of classes, the columns of several labels, and the column of numbers. Only one is set."""
        stated = self._stated
        if stated.label or stated.labels or stated.value:
            labels = [self._column(name) for name in stated.labels]
            return self._stated_column(stated.label), labels, self._stated_column(stated.value)
        found = [one for one in self._named("label") if one.key != "y" or self._is_no_coordinate(one)]
        found = [one for one in found if one.filled and not one.holds_scores] or found
        free = [one for one in free if one.name and not (one.holds_images or one.holds_splits)]
        if found or (len(free) == 1 == sum(bool(one.filled) for one in self.profiles) - 1):
            if (label := self._only("label", found or free)).holds_scores:
                how = f'If they are classes, write "label" for "value". Here {label.name} is a number to predict.'
                raise self._question(f"{label.described()} holds scores. {how}", value=label.name)
            return label, [], None
        flags = [one for one in self.profiles if one in free and one.holds_yes_or_no]
        if len(flags) > 1 and self._is_one_hot(flags):
            return None, flags, None
        raise self._lack_of_label(free, flags)

    def _lack_of_label(self, free: list[Profile], flags: list[Profile]) -> DataError:
        start = f'{self._table.path} {self._table.described()}. Its header must name one "label"'
        classes = [one for one in free if one.holds_classes and (one not in flags or len(flags) == 1)]
        if not (classes or flags):
            return UnlabelledError(f"{start}, or a dataset file must, as in columns: {{label: Befund}}.")
        found = [f"These could be the class: {listing((one.described() for one in classes), 8)}."] * bool(classes)
        answer: dict[str, Any] = {"label": classes[0].name} if len(flags) < 2 else {"labels": _names(flags)}
        if len(flags) > 1:
            found.append(f"These could each be one of several labels: {listing(_names(flags), at_most=20)}.")
        if masks := [one.name for one in self.profiles if one.holds_masks and not one.blanks]:
            found.append(f"Or the task is segmentation, with the masks in {masks[0]}.")
            answer = {"mask": masks[0]}
        text = f"{start}, or a dataset file must. {' '.join(found)} Correct the columns below, if need be."
        return question(text, self._spec, self._table.path, columns=answer)

    def _split(self) -> Profile | None:
        """The column of splits. One with another name than "split", such as "set", counts only if it holds splits."""
        found = [] if self._stated.split == NONE else self._named("split")
        found = [one for one in found if self._holds_splits(one) or self._stated.split or one.key == "split"]
        return self._only("split", found) if found else None

    def _holds_splits(self, column: Profile) -> bool:
        known = set(map(_value_key, self._spec.splits))
        return column.mostly(lambda value: split_named(value) or _value_key(value) in known)

    def _check_splits(self, column: Profile | None) -> None:
        if column and column.filled and not self._holds_splits(column):
            values = [value for value, _ in column.values.most_common(MAX_CLASSES)]
            how = "To ignore it, write columns: {split: none}. Or say what each value means, and correct the guess."
            text = f'{self._table.path}: "{values[0]}" in the column {column.name} is not train, val or test. {how}'
            meanings = dict.fromkeys(values, "train") | {values[-1]: "test"}
            raise question(text, self._spec, self._table.path, splits=meanings)

    def _site(self) -> Profile | None:
        if self._stated.site:
            return self._stated_column(self._stated.site)
        found = [one for one in self._named("site") if one.holds_classes and one.blanks < one.filled]
        return found[0] if len(found) == 1 else None

    def _unit(self, free: list[Profile], label: Profile | None) -> Profile | None:
        """A column of repeated ids, such as a lesion's, which stands in for the patient.

        A column with any other name that ends in "id" needs more values than the label has, or it may just number the
        classes.
        """
        repeated = [one for one in free if one.repeats and len(one.values) > 2]
        many = [
            one for one in repeated if len(one.values) > max(len(label.values) if label else 0, one.filled / 100, 9)
        ]
        choices = [*((f"({unit}){ID}?", repeated) for unit in UNITS), (".*id", many)]
        return next((one for name, among in choices for one in among if re.fullmatch(name, one.key)), None)

    def _is_no_coordinate(self, column: Profile) -> bool:
        return column.name.casefold() == "y" and not any(one.key == "x" for one in self.profiles)

    def _is_one_hot(self, columns: list[Profile]) -> bool:
        """Whether one column says yes in every row, apart from those of units or totals, which name no image."""
        rows = selected_rows(self._table, self._spec)
        others = (cells for cells in rows if [yes_or_no_in(cells[one.at].strip()) for one in columns].count(True) != 1)
        content, has_texts = self.input()
        return not any(has_texts or self._locator.has(cells[content.at]) for cells in others)

    def _names_files(self, column: Profile) -> bool:
        return any(map(self._locator.has, islice(column.values, FILES_TRIED)))

    def _distinct_files(self, columns: list[Profile]) -> list[Profile]:
        """The column of the longest names if the others are parts of those, as an id is of its path. Otherwise all."""
        firsts = [next(iter(one.values), "") for one in columns]
        longest = max(firsts, key=len)
        return [columns[firsts.index(longest)]] if all(first and first in longest for first in firsts) else columns

    def _check_selected_values(self) -> None:
        rows = (cells for _, cells in self._table.records())
        profiles = profiles_of(self._table.names, rows) if self._spec.where else []
        for name, values in self._spec.where.items():
            column = profiles[place_of(self._table, name)]
            held = {"", *map(_value_key, column.values)}
            if not column.uncounted and held.isdisjoint(map(_value_key, values)):
                advice = suggestion(values[0], column.values)
                raise DataError(f'{self._table.path} has no row whose {column.name} is "{values[0]}". {advice}')

    def _named(self, role: str) -> list[Profile]:
        stated = getattr(self._stated, role)
        return [self._column(stated)] if stated else [self.profiles[at] for at in named(role, self._table.names)]

    def _by_name(self, role: str) -> Profile | None:
        found = [] if getattr(self._stated, role) == NONE else self._named(role)
        return self._only(role, found) if found else None

    def _column(self, name: str) -> Profile:
        return self.profiles[place_of(self._table, name)]

    def _stated_column(self, name: str | None) -> Profile | None:
        return self._column(name) if name and name != NONE else None

    def _only(self, role: str, found: list[Profile]) -> Profile:
        if len(found) == 1:
            return found[0]
        text = f"the columns {listing(_names(found))} could each be the {role}."
        if len({one.key for one in found}) == 1:
            raise DataError(f"{self._table.path}: {text} Rename or remove one.")
        held = listing(one.described() for one in found)
        raise self._question(f'{text} Call one "{role}", or choose below among {held}.', **{role: found[0].name})

    def _question(self, text: str, **columns: str) -> DataError:
        return question(f"{self._table.path}: {text}", self._spec, self._table.path, columns=columns)


def _names(columns: list[Profile]) -> list[str]:
    return [one.name for one in columns]


def _value_key(value: str) -> str:
    return class_key(class_name(value)).casefold()
