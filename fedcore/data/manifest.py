"""The manifest of a site's examples, labels and splits, and the raw entries from which it is built.

A run freezes its manifest, so that files added later change nothing.
"""

import hashlib
import re
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, NamedTuple

from fedcore.core.values import Value
from fedcore.data.domain_shift import Camera
from fedcore.data.raster import Geometry
from fedcore.data.targets import SEVERAL, Labelling, labels_in
from fedcore.spec.dataset import Columns

Split = Literal["train", "val", "test"]
SPLITS: tuple[Split, ...] = ("train", "val", "test")
SPLIT_NAMES: dict[str, Split] = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}
LEAK_REASONS = ("its patient", "a copy of it")  # the starts of the reasons for dropping a leaked example
Progress = Callable[[int, int], None]  # done, total


class Origin(NamedTuple):
    """Where examples are read from, and how."""

    root: str  # a folder, an .npz file or a table
    camera: Camera | None = None
    columns: Columns = Columns()  # of a table of texts
    encoding: str | None = None
    sheet: str | None = None
    frames: Literal["first", "middle"] | None = None
    structures: tuple[tuple[str, str], ...] = ()  # each value in its masks, with the class that it stands for


class Example(NamedTuple):
    """One usable image, volume or text, with its label and its split."""

    file: str  # below its origin's root, or the name of an array or a column
    row: int | None  # in that array or column
    label: str  # its class, its labels joined by bars, or the name of its value
    digest: str  # SHA-256 of the content
    split: Split
    origin: int = 0
    patient: str | None = None  # a digest of the name. Copies of an image, and their patients, count as one.
    groups: tuple[tuple[str, str], ...] = ()  # (column, value) for each of the columns of groups that has a value
    site: str | None = None  # from a table's column of sites
    mask: str | None = None  # a file, as `file` is
    value: float | None = None  # the number to predict
    mask_digest: str | None = None  # of a mask to predict
    geometry: Geometry | None = None  # of a raster

    @property
    def unit(self) -> str:
        """The patient, or else the content's digest. It decides the example's split and its simulated site."""
        return self.patient or self.digest

    @property
    def place(self) -> str:
        """The example's name in messages to its owner. It is valid Unicode, even if the file's name is not."""
        return (self.file if self.row is None else f"{self.file}[{self.row}]").encode(errors="replace").decode()


class Skipped(NamedTuple):
    file: str
    reason: str


class Manifest(Value):
    """A dataset's examples, and what was skipped."""

    format: Literal[2, 3] = 3  # fedcore 0.1.0 wrote 2, whose examples have no fields after `patient`
    origins: list[Origin]  # one, unless sites have been pooled
    examples: list[Example]  # ordered by digest, so that names and the order of folders do not matter
    skipped: list[Skipped] = []  # noqa: RUF012
    empty_classes: list[str] = []  # noqa: RUF012
    has_texts: bool = False  # in place of images
    has_deep_images: bool = False  # which need an intensity scale
    task: Labelling = "multiclass"
    concept_examples: list[Example] = []  # noqa: RUF012  (of users' own concepts, whose folders are their labels)
    withheld: list[Example] = []  # noqa: RUF012  (of classes too small in their split for the site's policy)
    dataset: str | None = None  # the site's name for it
    warnings: list[str] = []  # noqa: RUF012  (they may name files, so they stay at the site)
    reviewed: list[str] = []  # noqa: RUF012  (digests of the examples whose labels a person has decided on)

    def classes(self) -> set[str]:
        """The classes or labels that its examples have, or the name of their value."""
        return {name for label in {one.label for one in self.examples} for name in labels_in(label, self.task)}

    def fingerprint(self) -> str:
        """A digest of the examples' contents, targets, groups and splits. Their files' names do not count."""
        content = [(self.pixel_key(example), example.label, example.split) for example in self.examples]
        content += [(self.pixel_key(example), f"/{example.label}", "train") for example in self.concept_examples]
        details: list[object] = [(e.groups, e.value) for e in self.examples if e.groups or e.value is not None]
        details += [(one.mask_digest, self.origins[one.origin].structures) for one in self.examples if one.mask_digest]
        frames = [origin.frames for origin in self.origins if origin.frames == "middle"]
        return hashlib.sha256(repr([*content, *details, *frames]).encode()).hexdigest()

    def pixel_key(self, example: Example) -> str:
        """A key that is equal for two examples only if their pixels are."""
        camera = self.origins[example.origin].camera
        return example.digest + (camera.model_dump_json() if camera else "")


def pooled(manifests: Iterable[Manifest]) -> Manifest:
    """One manifest with the examples of all of these."""
    origins: list[Origin] = []
    examples, manifests = [], list(manifests)
    for manifest in manifests:
        examples += [example._replace(origin=example.origin + len(origins)) for example in manifest.examples]
        origins += manifest.origins
    examples.sort(key=lambda example: (example.digest, example.label, example.split))
    widest = max(manifests, key=lambda manifest: manifest.task in SEVERAL, default=None)
    kind = widest.model_dump(include={"has_texts", "task"}) if widest else {}
    return Manifest(
        origins=origins, examples=examples, has_deep_images=any(m.has_deep_images for m in manifests), **kind
    )


def uniform(digest: str, purpose: str) -> float:
    """A pseudo-random number in [0, 1) that depends only on the digest, and is independent for each purpose."""
    return (int.from_bytes(hashlib.sha256(f"{purpose}:{digest}".encode()).digest()[:8]) >> 11) / 2**53


class Entry(NamedTuple):
    """A file or a row as a reader lists it, before it is read and becomes an `Example` or is skipped."""

    file: str  # as in an Example
    label: str = ""
    given: Split | None = "train"  # the split that the data came with, or None for a concept's example
    fault: str | None = None  # why it is skipped
    row: int | None = None
    digest: str | None = None  # None until its file has been read
    patient: str | None = None
    origin: int = 0
    place: str | None = None  # how to name it to its owner, if not by its file
    side: int | None = None  # an image's shorter side
    likely_patient: str | None = None  # from a column or a path that does not say so outright
    groups: tuple[tuple[str, str], ...] = ()
    site: str | None = None
    mask: str | None = None
    value: float | None = None


@dataclass
class Listing:
    """What a reader found, before any image is opened. Its other fields are complete once `entries` is exhausted."""

    roots: list[Path]
    entries: Iterable[Entry] = ()
    has_texts: bool = False
    is_of_folders: bool = False  # if so, no table chose the entries, and masks or slices may be among them
    task: Labelling = "multiclass"
    label_cells: set[str] = field(default_factory=set)  # the cells' values, where each label has a column
    classes: set[str] = field(default_factory=set)  # known from folders or columns, so perhaps with no entry
    splits: set[Split] = field(default_factory=set)  # known from folders, so perhaps with no entry
    warnings: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)  # how the data was read


def split_named(name: str) -> Split | None:
    return SPLIT_NAMES.get(name.strip().lower())


def split_in(name: str) -> Split | None:
    """The one split that a file's or a folder's name mentions, as train_labels does."""
    found = set(filter(None, map(split_named, re.findall(r"[A-Z]?[a-z]+|[A-Z]+", name))))
    return found.pop() if len(found) == 1 else None


def grouped(skipped: Iterable[Skipped], at_most: int = 10) -> list[str]:
    """A line for each reason for which files were skipped, with their number and the first few of them."""
    counts, names = Counter[str](), dict[str, list[str]]()
    for file, reason in skipped:
        counts[reason := reason if reason in counts or len(counts) < at_most else ""] += 1
        if counts[reason] <= 3:
            names.setdefault(reason, []).append(file)

    def line(reason: str, count: int) -> str:
        if count == 1 and reason:
            return f"{names[reason][0]}: {reason}."
        such = ", ".join(names[reason]) + (f" and {count - 3:,} more" if count > 3 else "")
        return f"{count:,} ({such}): {reason}." if reason else f"{count:,} for other reasons ({such})."

    return [line(reason, count) for reason, count in sorted(counts.items(), key=lambda pair: not pair[0])]
