"""Finds the image that a table's cell names, though the table was made on another machine."""

import os
import re
import unicodedata
from functools import cached_property, lru_cache
from pathlib import Path

from fedcore.core.errors import listing
from fedcore.data.readers.folders import folders_in

IMAGE_SUFFIXES = (".jpg", ".jpeg", ".png", ".tif", ".tiff", ".webp", ".bmp", ".gif", ".ppm", ".pgm", ".dcm", ".dicom")


class NotFoundError(LookupError):
    """The message is a reason that reads well after a row's name."""


class Locator:
    def __init__(self, root: Path) -> None:
        self._root, self._names_in = root, lru_cache(maxsize=256)(_names_in)

    def find(self, cell: str) -> str:
        """The image's path, relative to the root or absolute. An ambiguous name is an error, never a guess."""
        written = os.fsdecode(cell.strip().strip('"').replace("\\", "/").encode())  # whatever the locale
        if os.path.isfile(self._root / written):  # noqa: PTH113  (Path's raises for a name that is too long)
            return written
        parts = [part for part in written.split("/") if part not in ("", ".")]
        if re.match(r"/|~/|[A-Za-z]:/|file:/", written):  # the folders above the root had other names there
            tails = [parts[start:] for start in range(len(parts))]
        else:
            tails = [parts, parts[1:]] if parts[:1] == [self._root.resolve().name] else [parts]
        for bases, ends in ([self._root], tails), (self._folders, tails[:1]):
            for tail in filter(None, ends):
                found = [os.path.relpath(path, self._root) for base in bases for path in self._matches(base, tail)]
                if len(found) > 1:
                    raise NotFoundError(f"it could be any of {listing(sorted(found), at_most=3)}; write the whole path")
                if found:
                    return found[0]
        raise NotFoundError(f'there is no such file in {self._root}; "images" in a dataset file names another folder')

    @cached_property
    def _folders(self) -> list[Path]:
        return folders_in(self._root)

    def _matches(self, folder: Path, parts: list[str]) -> list[Path]:
        """The files that match, ignoring case, Unicode form and a missing image suffix."""
        first, *rest = parts
        names = [first] if first == ".." else self._names_in(folder).get(_folded(first), [])
        paths = [folder / name for name in ([first] if first in names else names)]
        if rest:
            return [found for path in paths for found in self._matches(path, rest)]
        return [path for path in paths if not path.is_dir()]


def _names_in(folder: Path) -> dict[str, list[str]]:
    names: dict[str, list[str]] = {}
    try:
        for path in folder.iterdir():
            for name in (path.name, path.stem) if path.suffix.lower() in IMAGE_SUFFIXES else (path.name,):
                names.setdefault(_folded(name), []).append(path.name)
    except OSError:  # no folder, or none that may be read
        pass
    return names


def _folded(name: str) -> str:
    return unicodedata.normalize("NFC", os.fsencode(name).decode(errors="surrogateescape")).casefold()
