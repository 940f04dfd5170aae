"""Reads a row's target: its class, its labels from one cell or from a column each, or its number."""

from collections import Counter

from fedcore.core.errors import DataError, listing
from fedcore.data.class_names import class_key, class_name
from fedcore.data.readers.columns import Layout, selected_rows
from fedcore.data.readers.tables import Table
from fedcore.data.targets import NO_VALUE, Labelling, joined, number_in, parts_of, separator_in, yes_or_no_in
from fedcore.spec.dataset import DatasetSpec


class UnusableRowError(ValueError):
    """A row that is skipped. The message is a reason that reads well after the row's name."""


class TargetReader:
    """Reads the rows' targets. It decides on the task from all of a dataset's tables, so that its splits agree."""

    def __init__(self, tables: list[Table], layouts: list[Layout], spec: DatasetSpec) -> None:
        self._renamed = {class_key(class_name(own)): shared for own, shared in spec.classes.items()}
        if len({(bool(layout.label), bool(layout.labels)) for layout in layouts}) > 1:
            names = listing(table.path.name for table in tables)
            raise DataError(f"{names} give their labels in different ways. Give all of them the same columns.")
        cells = sum((layout.label.values for layout in layouts if layout.label), Counter[str]())
        self._separator = separator_in(
            {cell: count for cell, count in cells.items() if class_key(cell) not in self._renamed}
        )
        has_several = self._separator or any(
            self._has_several(*pair, spec) for pair in zip(tables, layouts, strict=True)
        )
        self.task: Labelling = "regression" if layouts[0].value else "multilabel" if has_several else "multiclass"
        if layouts[0].has_only_masks:
            self.task = "segmentation"
        self.classes = {class_name(one.name) for layout in layouts for one in layout.labels if has_several}

    def of(self, layout: Layout, cells: list[str]) -> tuple[str, float | None]:
        """A row's label and its number. A number's label is the name of its column. A mask's is found later."""
        if layout.has_only_masks:
            return "", None
        if layout.value:
            if (number := number_in(cell := cells[layout.value.at])) is None:
                has_none = not cell.strip() or NO_VALUE.fullmatch(cell.strip())
                raise UnusableRowError("its value is empty" if has_none else "its value is not a plain number")
            return class_name(layout.value.name), number
        return self._in_a_cell(cells[layout.label.at]) if layout.label else joined(self._marked(layout, cells)), None

    def described(self, layout: Layout) -> str:
        if layout.has_only_masks:
            return "there is no label"
        if layout.value:
            return f"a number to predict from {layout.value.name}"
        if layout.label:
            several = f'any number of labels from {layout.label.name}, where "{self._separator}" parts them'
            return several if self._separator else f"the class from {layout.label.name}"
        what = "any number of labels from the" if self.task == "multilabel" else "the class from the one-hot"
        return f"{what} columns {listing(one.name for one in layout.labels)}"

    def _in_a_cell(self, cell: str) -> str:
        if class_key(label := class_name(cell)) in self._renamed:
            return label
        if not label:
            raise UnusableRowError('its label is empty; if that means a class, write classes: {"": NAME}')
        if NO_VALUE.fullmatch(label):
            advice = 'if it is a class, list it under "classes" in a dataset file'
            raise UnusableRowError(f'its label, "{label}", stands for none; {advice}')
        return joined(parts_of(label, self._separator)) if self._separator else label

    def _marked(self, layout: Layout, cells: list[str]) -> list[str]:
        """The columns that say yes. A blank says no, unless the row is all blanks in a table that has zeros."""
        written = [class_name(cells[one.at]) for one in layout.labels]
        values = [self._renamed.get(class_key(value), "" if NO_VALUE.fullmatch(value) else value) for value in written]
        if not any(values) and any(yes_or_no_in(value) is False for one in layout.labels for value in one.values):
            raise UnusableRowError('its labels are all empty; if that means none, write classes: {"": 0}')
        if odd := [value for value in values if value and yes_or_no_in(value) is None]:
            advice = f'say which it means, as in classes: {{"{odd[0][:20]}": 0}}'
            raise UnusableRowError(f'a label\'s column holds "{odd[0][:20]}", which is neither 1 nor 0; {advice}')
        return [class_name(one.name) for one, value in zip(layout.labels, values, strict=True) if yes_or_no_in(value)]

    def _has_several(self, table: Table, layout: Layout, spec: DatasetSpec) -> bool:
        """Whether a table with a column for each label has a row with several of them, or with none."""
        for cells in selected_rows(table, spec) if layout.labels else ():
            try:
                if cells[layout.input.at].strip() and len(self._marked(layout, cells)) != 1:
                    return True
            except UnusableRowError:
                continue
        return False
