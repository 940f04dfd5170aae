"""Reads a folder of class folders, or train/, val/ and test/ folders that each hold class folders."""

import hashlib
from collections.abc import Collection, Iterator
from pathlib import Path

import numpy as np

from fedcore.data.images import UnreadableImageError, decode
from fedcore.data.manifest import Example, Manifest, Origin, Progress, Skipped, Split, class_name, in_order, split_of
from fedcore.errors import DataError

SPLIT_FOLDERS: dict[str, Split] = {"train": "train", "val": "val", "valid": "val", "validation": "val", "test": "test"}
CONCEPTS = "_concepts"  # holds a folder of examples for each of the user's own concepts, and is no class
CLUTTER = {"__MACOSX", "Thumbs.db", "desktop.ini", "@eaDir"}


def scan_folders(root: Path, wanted: Collection[str] | None, progress: Progress) -> Manifest:
    parts = _split_folders(root)
    present = frozenset(parts.values())
    files: list[tuple[Path, str, Split | None]] = []  # a concept's example is in no split
    classes, skipped = set(), []
    for part, split in parts.items():
        for entry in visible(part):
            if not entry.is_dir():
                if entry.suffix.lower() not in (".txt", ".md", ".csv", ".json", ".yaml"):
                    skipped.append(Skipped(str(entry.relative_to(root)), "it is not inside a class folder"))
            elif (label := class_name(entry.name)) != CONCEPTS and (wanted is None or label in wanted):
                classes.add(label)
                files += [(path, label, split) for path in files_below(entry)]

    for folder in visible(root / CONCEPTS) if (root / CONCEPTS).is_dir() else ():
        if folder.is_dir():
            files += [(path, class_name(folder.name), None) for path in files_below(folder)]

    examples, of_concepts = [], []
    for done, (path, label, given) in enumerate(files):
        progress(done, len(files))
        name = str(path.relative_to(root))
        try:
            digest, _ = read_image(path)
        except UnreadableImageError as error:
            skipped.append(Skipped(name, str(error)))
            continue
        if given:
            examples.append(Example(name, None, label, digest, split_of(digest, given, present)))
        else:
            of_concepts.append(Example(name, None, label, digest, "train"))
    empty = sorted(classes - {example.label for example in examples})
    return Manifest(
        origins=[Origin(str(root.absolute()))],
        examples=in_order(examples),
        skipped=skipped,
        empty_classes=empty,
        concept_examples=in_order(of_concepts),
    )


def visible(folder: Path) -> list[Path]:
    try:
        return sorted(path for path in folder.iterdir() if not path.name.startswith(".") and path.name not in CLUTTER)
    except OSError as error:
        raise DataError(f"Cannot list {folder}: {error.strerror}. Check its permissions.") from None


def _split_folders(root: Path) -> dict[Path, Split]:
    folders = [entry for entry in visible(root) if entry.is_dir() and entry.name != CONCEPTS]
    names = {folder.name.lower() for folder in folders}
    if "train" in names and names <= SPLIT_FOLDERS.keys():
        return {folder: SPLIT_FOLDERS[folder.name.lower()] for folder in folders}
    return {root: "train"}


def files_below(folder: Path, above: frozenset[Path] = frozenset()) -> Iterator[Path]:
    if (real := folder.resolve()) in above:  # a link that leads back up
        return
    for entry in visible(folder):
        if entry.is_dir():
            yield from files_below(entry, above | {real})
        else:
            yield entry


def read_image(path: Path) -> tuple[str, np.ndarray]:
    """The file's digest, and its pixels."""
    if not path.is_file():  # reading a pipe would never end
        raise UnreadableImageError("it is a broken link or not a plain file")
    try:
        content = path.read_bytes()
    except OSError as error:
        raise UnreadableImageError(f"it cannot be read ({error.strerror})") from None
    return hashlib.sha256(content).hexdigest(), decode(content)
