"""Lists a folder of class folders, or train/, val/ and test/ folders that each hold class folders."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from fedcore.core.errors import DataError
from fedcore.data.class_names import class_key, class_name
from fedcore.data.manifest import Entry, Listing, Split, split_named

CONCEPTS = "_concepts"  # holds a folder of examples for each of the user's own concepts, and is no class
CLUTTER = {"__macosx", "thumbs.db", "ehthumbs.db", "desktop.ini", "@eadir", "icon\r", "dicomdir", "lost+found"}
CLUTTER |= {"$recycle.bin", "system volume information"}
NOTES = (".txt", ".md", ".csv", ".tsv", ".json", ".yaml", ".yml", ".xlsx", ".pdf")  # beside the class folders


def list_folders(given: Path) -> Listing:
    listing = Listing([root := _unwrapped(given)], is_of_folders=True, notes=["Each folder is a class."])
    listing.entries = _entries(root, listing)
    return listing


def concept_entries(root: Path) -> Iterator[Entry]:
    for folder in folders_in(root / CONCEPTS) if (root / CONCEPTS).is_dir() else ():
        yield from _below(root, folder, class_name(folder.name), None)


def folders_in(folder: Path) -> list[Path]:
    return sorted(Path(entry) for entry in visible(folder) if _is_folder(entry) and entry.name != CONCEPTS)


def visible(folder: Path) -> Iterator[os.DirEntry[str]]:
    """A folder's entries without hidden and system files. They are unsorted, so that memory stays constant."""
    try:
        with os.scandir(folder) as entries:
            yield from (entry for entry in entries if entry.name[0] != "." and entry.name.lower() not in CLUTTER)
    except OSError as error:
        raise DataError(f"Cannot list {folder}: {error.strerror}. Check its permissions.") from None


def files_below(folder: Path, above: frozenset[Path] = frozenset(), may_skip: bool = False) -> Iterator[Path]:
    """Every visible file at any depth, following links.

    `above` holds the folders on the way here, so that a loop of links ends. `may_skip` passes over the folders that
    cannot be listed.
    """
    if any(real.is_relative_to(folder.resolve()) for real in above):  # a link that leads back up
        return
    with suppress(*[DataError] * may_skip):
        for entry in visible(folder):
            if _is_folder(entry):
                yield from files_below(Path(entry), above | {folder.resolve()}, may_skip)
            else:
                yield Path(entry)


def _entries(root: Path, listing: Listing) -> Iterator[Entry]:
    parts = _split_folders(root)
    for part in {root, *parts}:
        has_loose_files = False
        for entry in visible(part):
            if not (_is_folder(entry) or entry.name.lower().endswith(NOTES)):
                has_loose_files = True
                yield Entry(
                    str(Path(entry).relative_to(root)), fault="it is not inside a class folder, so it has no label"
                )
        # An empty split folder asks for an empty split. One that holds only unlabelled files does not.
        if part in parts and not has_loose_files:
            listing.splits.add(parts[part])
    for stray in set() if root in parts else set(folders_in(root)) - parts.keys():
        yield Entry(stray.name, fault="this folder lies beside the splits; move its images into one")
    for part, split in parts.items():
        for folder in folders_in(part):
            listing.classes.add(label := class_name(folder.name))
            for inner, own in ((part == root and _own_splits(folder)) or {folder: split}).items():
                yield from _below(root, inner, label, own)
    yield from concept_entries(root)


def _below(root: Path, folder: Path, label: str, split: Split | None) -> Iterator[Entry]:
    return (Entry(str(path.relative_to(root)), label, split) for path in files_below(folder))


def _unwrapped(root: Path) -> Path:
    """Skips a wrapping folder, since unpacking photos.zip often gives photos/photos/cat."""
    if len(inner := folders_in(root)) == 1 and (below := folders_in(inner[0])):
        holds_splits = all(split_named(folder.name) and folders_in(folder) for folder in below)
        if holds_splits or inner[0].name == root.resolve().name:
            return inner[0]
    return root


def _split_folders(root: Path) -> dict[Path, Split]:
    """The split folders. A class may be called "train" too, so splits are recognised by holding the same classes."""
    folders = folders_in(root)
    splits = {folder: split for folder in folders if (split := split_named(folder.name))}
    held = [{class_key(class_name(inner.name)) for inner in folders_in(folder)} for folder in splits]
    if splits and len(splits) == len(folders) and ("train" in splits.values() or all(held)):
        return splits
    if len(splits) > 1 and sum(map(len, held)) > len(set().union(*held)):
        return splits
    others = {class_key(class_name(folder.name)) for folder in folders if folder not in splits}
    for folder, classes in zip(splits, held, strict=True):
        if classes & others:
            raise DataError(
                f"{folder} looks like a split, but lies beside class folders. Move those into a folder called "
                f'"{"test" if splits[folder] == "train" else "train"}", or rename it if it is a class.'
            )
    return {root: "train"}


def _own_splits(folder: Path) -> dict[Path, Split]:
    """The split folders inside a class folder, as in cat/train and cat/test."""
    splits = {}
    for entry in visible(folder):
        if not (_is_folder(entry) and (split := split_named(entry.name))):
            return {}
        splits[Path(entry)] = split
    return splits


def _is_folder(entry: os.DirEntry[str]) -> bool:
    try:
        return entry.is_dir()
    except OSError:  # a link to itself
        return False
