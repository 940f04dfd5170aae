"""The manifest of a site's examples, labels and splits, and the raw entries from which it is built.

A run freezes its manifest, so that files added later change nothing.
"""

import hashlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, NamedTuple

from fedcore.core.values import Value
from fedcore.data.domain_shift import Camera
from fedcore.spec.dataset import Columns

Split = Literal["train", "val", "test"]
SPLITS: tuple[Split, ...] = ("train", "val", "test")
SHARES: dict[Split, float] = {"train": 0.70, "val": 0.15, "test": 0.15}
SPLIT_NAMES: dict[str, Split] = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}
Progress = Callable[[int, int], None]  # done, total


class Origin(NamedTuple):
    root: str  # a folder, an .npz file or a table
    camera: Camera | None = None
    columns: Columns = Columns()  # of a table of texts
    encoding: str | None = None


class Example(NamedTuple):
    file: str  # below its origin's root, or the name of an array or a column
    row: int | None  # in that array or column
    label: str
    digest: str  # SHA-256 of the content
    split: Split
    origin: int = 0
    patient: str | None = None  # a digest of the name
    groups: tuple[tuple[str, str], ...] = ()  # (column, value) for each of the columns of groups that has a value

    @property
    def unit(self) -> str:
        """The patient, or else the content's digest. It decides the example's split and its simulated site."""
        return self.patient or self.digest


class Skipped(NamedTuple):
    file: str
    reason: str


class Manifest(Value):
    format: Literal[2, 3] = 3  # 2 is fedcore 0.1.0's, whose examples end with the patient
    origins: list[Origin]  # one, unless sites have been pooled
    examples: list[Example]  # ordered by digest, so that names and the order of folders do not matter
    skipped: list[Skipped] = []  # noqa: RUF012
    empty_classes: list[str] = []  # noqa: RUF012
    has_texts: bool = False  # in place of images
    concept_examples: list[Example] = []  # noqa: RUF012  (of users' own concepts, whose folders are their labels)
    withheld: list[Example] = []  # noqa: RUF012  (of classes too small in their split for the site's policy)
    dataset: str | None = None  # the site's name for it
    warnings: list[str] = []  # noqa: RUF012  (they may name files, so they stay at the site)

    def fingerprint(self) -> str:
        """A digest that is equal for two manifests exactly when they give a run the same data."""
        content = [(self.look_of(example), example.label, example.split) for example in self.examples]
        content += [(self.look_of(example), f"/{example.label}", "train") for example in self.concept_examples]
        return hashlib.sha256(repr(content).encode()).hexdigest()

    def look_of(self, example: Example) -> str:
        """A key that is equal for two examples only if their pixels are."""
        camera = self.origins[example.origin].camera
        return example.digest + (camera.model_dump_json() if camera else "")


def pooled(manifests: Iterable[Manifest]) -> Manifest:
    origins: list[Origin] = []
    examples, has_texts = [], False
    for manifest in manifests:
        has_texts = manifest.has_texts
        examples += [example._replace(origin=example.origin + len(origins)) for example in manifest.examples]
        origins += manifest.origins
    examples.sort(key=lambda example: (example.digest, example.label, example.split))
    return Manifest(origins=origins, examples=examples, has_texts=has_texts)


def uniform(digest: str, purpose: str) -> float:
    """A number in [0, 1) that depends on an image's content alone, and is independent for each purpose."""
    return (int.from_bytes(hashlib.sha256(f"{purpose}:{digest}".encode()).digest()[:8]) >> 11) / 2**53


def split_of(unit: str, given: Split = "train", present: frozenset[Split] = frozenset()) -> Split:
    """Keeps the splits that the data came with, and carves those that it lacks out of its training images."""
    if given != "train":
        return given
    draw = uniform(unit, "split")
    if draw < SHARES["test"] and "test" not in present:
        return "test"
    if draw >= 1 - SHARES["val"] and "val" not in present:
        return "val"
    return "train"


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
    side: int | None = None  # an image's shorter side


@dataclass
class Listing:
    """What a reader found, before any image is opened. Its other fields are complete once `entries` is exhausted."""

    roots: list[Path]
    entries: Iterable[Entry] = ()
    has_texts: bool = False
    classes: set[str] = field(default_factory=set)  # those that may have no entry
    splits: set[Split] = field(default_factory=set)  # those that may have no entry
    warnings: list[str] = field(default_factory=list)


def split_named(name: str) -> Split | None:
    return SPLIT_NAMES.get(name.strip().lower())
