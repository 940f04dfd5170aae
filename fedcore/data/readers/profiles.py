"""What each of a table's columns holds, from one pass over its rows and in bounded memory."""

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from fedcore.core.errors import listing
from fedcore.data.class_names import class_name
from fedcore.data.manifest import split_named
from fedcore.data.readers.headers import names_an_image
from fedcore.data.readers.masks import is_named_as_mask
from fedcore.data.readers.tables import column_key
from fedcore.data.targets import NO_VALUE, are_scores, yes_or_no_in

MAX_VALUES, MAX_LENGTH = 2000, 300  # the most distinct values counted in a column, and the characters kept of each
MIN_SHARE_OF_YES_OR_NO = 0.9  # the rest may be a row of units or totals
MAX_CLASSES = 100  # in a column that is offered as the label, though its name does not say so


@dataclass
class Profile:
    """The counts of one column's values."""

    at: int  # the column's index
    name: str
    values: Counter[str] = field(default_factory=Counter)  # the first distinct ones, without blanks
    blanks: int = 0
    uncounted: int = 0  # cells with values beyond the first MAX_VALUES

    @property
    def key(self) -> str:
        return column_key(self.name[:200])

    @property
    def filled(self) -> int:
        return self.values.total() + self.uncounted

    @property
    def repeats(self) -> bool:
        return len(self.values) < self.values.total()

    @property
    def holds_images(self) -> bool:
        return self.mostly(names_an_image)

    @property
    def holds_masks(self) -> bool:
        return self.holds_images and is_named_as_mask(self.name)

    @property
    def holds_splits(self) -> bool:
        return self.mostly(split_named)

    @property
    def holds_scores(self) -> bool:
        return are_scores(self.values)

    @property
    def holds_yes_or_no(self) -> bool:
        """Whether it says yes or no, as the column of one label does. -1 is a common way to say "unsure"."""
        answers = sum(count for value, count in self.values.items() if yes_or_no_in(value.lstrip("-")) is not None)
        return answers > MIN_SHARE_OF_YES_OR_NO * self.values.total()

    @property
    def holds_classes(self) -> bool:
        is_few = 1 < len(self.values) <= min(MAX_CLASSES, self.filled / 2)
        return is_few and not (self.holds_scores or self.holds_splits or self.holds_images)

    def mostly(self, holds: Callable[[str], object]) -> bool:
        """Whether the test holds for over half of the counted cells."""
        return 2 * sum(count for value, count in self.values.items() if holds(value)) > self.values.total()

    def described(self) -> str:
        return f"{self.name} ({listing((value[:20] for value, _ in self.values.most_common()), at_most=3)})"


def profiles_of(names: list[str], rows: Iterable[list[str]]) -> list[Profile]:
    profiles = [Profile(at, name) for at, name in enumerate(names)]
    for cells in rows:
        for profile, cell in zip(profiles, cells, strict=False):
            value = cell if cell in profile.values else class_name(cell[:MAX_LENGTH])
            if not value or NO_VALUE.fullmatch(value):
                profile.blanks += 1
            elif value in profile.values or len(profile.values) < MAX_VALUES:
                profile.values[value] += 1
            else:
                profile.uncounted += 1
    return profiles
