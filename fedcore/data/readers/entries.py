"""What the readers of folders, tables and arrays each give: the entries, before any image has been opened."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from fedcore.data.manifest import Split

SPLIT_NAMES: dict[str, Split] = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}


class Entry(NamedTuple):
    file: str  # as in an Example
    label: str = ""
    given: Split | None = "train"  # None for a concept's example
    fault: str | None = None  # why it is skipped
    row: int | None = None
    digest: str | None = None  # None until its file has been read
    patient: str | None = None
    origin: int = 0
    place: str | None = None  # how to name it to its owner, if not by its file
    side: int | None = None  # an image's shorter one


@dataclass
class Listing:
    """The other fields are complete once `entries` has been gone through."""

    roots: list[Path]
    entries: Iterable[Entry] = ()
    has_texts: bool = False
    classes: set[str] = field(default_factory=set)  # those that may have no entry
    splits: set[Split] = field(default_factory=set)  # the same
    warnings: list[str] = field(default_factory=list)


def split_named(name: str) -> Split | None:
    return SPLIT_NAMES.get(name.strip().lower())
