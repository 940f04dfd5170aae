"""Groups of patients, such as by sex or age. Sites describe their columns, and the hub bins them alike for all.

A site names only the values that enough of its patients have. Of a column of numbers it gives a rounded range.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import Annotated

import numpy as np
from pydantic import Field

from fedcore.bus.messages import Sentence
from fedcore.core.values import Value
from fedcore.data.class_names import class_key, class_name
from fedcore.data.manifest import Example
from fedcore.data.patients import count_patients
from fedcore.data.targets import number_in

MAX_COLUMNS, MAX_VALUES, MAX_NAME = 20, 20, 100
MAX_CODES = 6  # a column with no more different numbers than this, such as a stage, is not binned
BANDS = 4  # a band is at least 1 / BANDS of the range wide. Rounding the edges can give one more band than this.
TRIMMED = 0.05  # the share of patients left out at each end of a range, so that a stray 999 does not stretch it
MAX_NUMBER = 1e15
End = Annotated[float, Field(ge=-2 * MAX_NUMBER, le=2 * MAX_NUMBER)]


class Column(Value):
    """What a site says of one of its columns of groups."""

    values: list[Sentence] = Field(max_length=MAX_VALUES)
    span: tuple[End, End] | None = None  # in place of values, for numbers


class Grouping(Value):
    """The groups of one column, as all sites use them."""

    column: str
    names: list[str]
    edges: list[float] | None = None  # between the bands of a column of numbers

    def places(self, examples: Sequence[Example]) -> np.ndarray:
        """Each example's index in `names`. It is `len(names)` for a blank, or for a value that has no group."""
        by_key, rest = {class_key(name): place for place, name in enumerate(self.names)}, len(self.names)

        def place_of(value: str) -> int:
            if self.edges is None:
                return by_key.get(class_key(value), rest)
            return rest if (number := _number(value)) is None else sum(number >= edge for edge in self.edges)

        return np.array([place_of(_value(example, self.column)) for example in examples], np.int64)


def describe(examples: Sequence[Example], wanted: Sequence[str] | None, least: int) -> dict[str, Column]:
    """Describes the `wanted` columns that a site has, or all of them. `least` is its policy's `leastGroup`."""
    own = {class_key(column): column[:MAX_NAME] for example in examples for column, _ in example.groups}
    names = sorted(own.values()) if wanted is None else [name for name in wanted if class_key(name) in own]
    return {name: _described(examples, name, least) for name in names[:MAX_COLUMNS]}


def agree(described: Iterable[dict[str, Column]]) -> list[Grouping]:
    """The groupings of the sites' columns. Names that differ only by case or spacing are one."""
    by_key: dict[str, list[tuple[str, Column]]] = defaultdict(list)
    for columns in described:
        for name, column in columns.items():
            by_key[class_key(name)].append((name, column))
    groupings = [_agreed(found[0][0], [column for _, column in found]) for found in by_key.values()]
    return [grouping for grouping in groupings if grouping.names][:MAX_COLUMNS]


def _described(examples: Sequence[Example], column: str, least: int) -> Column:
    members: dict[str, list[Example]] = defaultdict(list)
    for example in examples:
        if value := _value(example, column):
            members[class_key(value)].append(example)
    number_of = {key: _number(_value(own[0], column)) for key, own in members.items()}
    numbers = {key: number for key, number in number_of.items() if number is not None}
    if len(numbers) > max(MAX_CODES, len(members) / 2):
        return Column(values=[], span=span_of(((one, numbers[key]) for key in numbers for one in members[key]), least))
    sizes = Counter({_value(own[0], column): count_patients(own) for own in members.values()})
    return Column(values=sorted(value for value, size in sizes.most_common(MAX_VALUES) if size >= least))


def span_of(numbers: Iterable[tuple[Example, float]], least: int) -> tuple[float, float] | None:
    """A rounded range. At least `least` patients lie at or beyond each of the ends that it is rounded from."""
    ascending = sorted({example.unit: number for example, number in numbers}.values())
    if len(ascending) < 2 * (skipped := max(least, math.ceil(TRIMMED * len(ascending)))):
        return None
    low, high = ascending[skipped - 1], ascending[-skipped]
    step = _round_step((high - low or abs(high) or 1) / (2 * BANDS))
    return math.floor(low / step) * step, math.ceil(high / step) * step


def _agreed(name: str, columns: list[Column]) -> Grouping:
    values = [value for column in columns for value in column.values]
    if not (ends := [end for column in columns for end in column.span or ()]):
        spelt = {class_key(value): value for value in reversed(values)}
        names = [spelt[key] for key, _ in Counter(map(class_key, values)).most_common(MAX_VALUES)]
        return Grouping(column=name, names=sorted(names, key=lambda one: (_number(one) or 0, one.casefold())))
    ends += [number for value in values if (number := _number(value)) is not None]
    low, high = min(ends), max(ends)
    step = _round_step((high - low or 1) / BANDS)
    inner = range(math.floor(low / step + 1e-9) + 1, math.ceil(high / step - 1e-9))
    texts = [f"{multiple * step:.12g}" for multiple in inner] or [f"{high:.12g}"]
    names = [f"under {texts[0]}", *(f"{one} to under {two}" for one, two in pairwise(texts)), f"{texts[-1]} and over"]
    return Grouping(column=name, names=names, edges=[float(text) for text in texts])


def _round_step(at_least: float) -> float:
    """The smallest of 1, 2, 2.5 and 5 times a power of ten that is `at_least` this large."""
    power = 10.0 ** math.floor(math.log10(at_least))
    return next(factor * power for factor in (1, 2, 2.5, 5, 10) if factor * power >= at_least * (1 - 1e-9))


def _value(example: Example, column: str) -> str:
    key = class_key(column)
    return next((class_name(value)[:MAX_NAME] for name, value in example.groups if class_key(name) == key), "")


def _number(text: str) -> float | None:
    """The number in a cell, if it has one. It also reads an age in years as DICOM writes it, such as 058Y."""
    number = number_in(text.removesuffix("Y"))
    return number if number is not None and abs(number) < MAX_NUMBER else None
