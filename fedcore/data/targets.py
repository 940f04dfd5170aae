"""What an example is labelled with: one class, any number of labels, a number, or the structures in its mask."""

import math
import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from typing import Literal

from fedcore.data.class_names import class_key, class_name

Labelling = Literal["multiclass", "multilabel", "regression", "segmentation"]  # ordinal data is multiclass
SEVERAL = ("multilabel", "segmentation")  # the tasks in which an example has any number of labels
BAR = "|"  # joins an example's labels
VALUE = "value"  # the name of a number that has no column
NO_MASK = "it has no mask; if there is nothing to outline, give it an empty one"
OTHER_SEPARATORS = (";", ",", " ")
NO_VALUE = re.compile(r"na|n/a|nan|null|<na>|#n/a|#(name\?|value!|ref!|div/0!|null!|num!)", re.IGNORECASE)
# Such as 1,234.5 or 1.234,5 or 1 234,5: two different marks leave no doubt which is the decimal one.
IN_THOUSANDS = re.compile(r"-?[1-9]\d{0,2}(?P<mark>[,. '])\d{3}((?P=mark)\d{3})*(?!(?P=mark))[.,]\d+")
# 1,234 is over a thousand in some countries, and little over 1 in others.
AMBIGUOUS_NUMBER = re.compile(r"-?[1-9]\d{0,2},\d{3}")
YES_OR_NO = {
    **dict.fromkeys(("true", "yes", "x", "wahr", "vrai"), True),
    **dict.fromkeys(("false", "no", "falsch", "faux"), False),
}


def joined(labels: Iterable[str]) -> str:
    return BAR.join(sorted(set(labels)))


def labels_in(label: str, task: str) -> list[str]:
    """The classes to which an example with this label belongs."""
    return [name for name in label.split(BAR) if name] if task in SEVERAL else [label]


def strata_of(classes: Sequence[str], task: str) -> list[str]:
    """The sets of examples that figures are given for: each class, and with several labels also those that lack one."""
    return [*classes, *(BAR + name for name in classes if task in SEVERAL)]


def strata_in(label: str, classes: Iterable[str], task: str) -> list[str]:
    """The strata to which an example with this label belongs."""
    own = labels_in(label, task)
    return [name if name in (label, *own) else BAR + name for name in classes] if task in SEVERAL else own


def renamed_label(label: str, names: Mapping[str, str], task: str) -> str | None:
    """The label with its classes' new `names`, or None if it has none. An example of several labels keeps the rest."""
    if task in SEVERAL:
        return joined(names[name] for name in labels_in(label, task) if name in names)
    return names.get(label)


def parts_of(cell: str, separator: str) -> list[str]:
    """The labels that a cell lists. It may be written as a list in Python or JSON."""
    is_list = cell[:1] + cell[-1:] == "[]"
    parts = (part.strip().strip("'\"") for part in cell[1:-1].split(",")) if is_list else cell.split(separator)
    return [name for part in parts if (name := class_name(part))]


def separator_in(cells: Mapping[str, int]) -> str | None:
    """The character with which the cells list several labels, or None if each names one class.

    A bar or a list always does. Another character may be part of a name, as in "Carcinoma, NOS". It joins labels only
    if most of the cells that have it are made of names that also stand alone.
    """
    if any(BAR in cell or re.fullmatch(r"\[(['\"].*['\"])?\]", cell) for cell in cells):
        return BAR
    alone = set(map(class_key, cells))
    for separator in OTHER_SEPARATORS:
        lists = {cell: count for cell, count in cells.items() if separator in cell and not _is_decimal(cell)}
        composite = [cell for cell in lists if alone >= set(map(class_key, parts_of(cell, separator)))]
        if 2 * sum(lists[cell] for cell in composite) > sum(lists.values()):
            return separator
    return None


def yes_or_no_in(cell: str) -> bool | None:
    """Whether a cell in one label's own column says yes or no. None if it says neither."""
    return bool(number) if (number := number_in(cell)) in (0, 1) else YES_OR_NO.get(cell.casefold())


def number_in(cell: str) -> float | None:
    """The finite number in a cell, with a decimal point or comma. "1,234" could be either of two, and gives None."""
    if any(unicodedata.category(character) == "No" for character in cell):  # 10² must not be normalised to 102
        return None
    cell = unicodedata.normalize("NFKC", cell).strip().replace("−", "-")
    if AMBIGUOUS_NUMBER.fullmatch(cell) or "_" in cell:
        return None
    if grouped := IN_THOUSANDS.fullmatch(cell):
        cell = cell.replace(grouped["mark"], "")
    try:
        number = float(cell.replace(",", "."))
    except ValueError:
        return None
    return number if math.isfinite(number) else None


def are_scores(cells: Iterable[str]) -> bool:
    """Whether the cells are more than two numbers, of which some have a fraction. Classes seldom have such names."""
    numbers = set(map(number_in, cells))
    return len(numbers) > 2 and None not in numbers and any(number and number % 1 for number in numbers)


def _is_decimal(cell: str) -> bool:
    return bool(re.fullmatch(r"-?\d+,0+", cell))
