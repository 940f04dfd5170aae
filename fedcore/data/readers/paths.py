"""Finds the image that a table's cell names, at any depth, though the table was made on another machine."""

import os
import re
import sqlite3
import unicodedata
from collections.abc import Iterator
from functools import cached_property, lru_cache
from pathlib import Path, PurePosixPath

from fedcore.core.errors import listing
from fedcore.data.manifest import Split, split_in
from fedcore.data.readers.folders import files_below
from fedcore.data.readers.masks import is_named_as_mask
from fedcore.data.readers.volumes import NIFTI, holds_a_series

IMAGE_SUFFIXES: tuple[str, ...] = (
    ".jpg",
    ".jpeg",
    ".png",
    ".tif",
    ".tiff",
    ".webp",
    ".bmp",
    ".gif",
    ".ppm",
    ".pgm",
    ".dcm",
    ".dicom",
)
IMAGE_SUFFIXES += NIFTI
MAX_MATCHES = 20


class NotFoundError(LookupError):
    """A cell that names no file, or several. The message is a reason that reads well after a row's name."""


class Locator:
    """Looks for files below `root`. A name is matched whatever its case and Unicode form, with or without a suffix."""

    def __init__(self, root: Path) -> None:
        self._root, self._elsewhere = root, lru_cache(maxsize=8)(Locator)

    def find(self, cell: str, split: Split | None = None, is_mask: bool = False) -> str:
        """The image's path, relative to the root or absolute. An ambiguous name is an error, never a guess.

        A name that fits several files means the one that is no mask, unless it `is_mask`, and lies in a folder that
        is named after its `split`.
        """
        written = os.fsdecode(cell.strip().strip('"').replace("\\", "/").encode())  # whatever the locale
        if os.path.isfile(self._root / written):  # noqa: PTH113  (Path's raises for a name that is too long)
            return written
        if os.path.isdir(self._root / written) and holds_a_series(self._root / written):  # noqa: PTH112
            return written
        if (above := re.match(r"(\./)?(\.\./)+[^/]+/", written)) and os.path.isdir(self._root / above[0]):  # noqa: PTH112
            return above[0] + self._elsewhere(self._root / above[0]).find(written[above.end() :], split, is_mask)
        found = self._matches(written)
        found = [path for path in found if is_named_as_mask(path) == is_mask] or found
        found = [path for path in found if split and split in map(split_in, PurePosixPath(path).parts[:-1])] or found
        found = [path for path in found if path.count("/") == written.strip("./").count("/")] or found
        if len(found) > 1:
            raise NotFoundError(f"it could be any of {listing(sorted(found), at_most=3)}; write the whole path")
        if not found:
            raise NotFoundError(
                f'there is no such file in {self._root}; "images" in a dataset file names another folder'
            )
        return found[0]

    def has(self, cell: str) -> bool:
        """Whether the cell names an image, or several."""
        try:
            return bool(cell.strip() and self.find(cell[:1000]))
        except NotFoundError:
            return bool(self._matches(cell[:1000].strip()))

    def _matches(self, written: str) -> list[str]:
        """The files whose paths end with `written`. If there are none, it tries again without its leading folders."""
        parts = [part for part in written.split("/") if part not in ("", ".")]
        key = _key(parts)
        if parts and (found := self._paths("key >= ? AND key < ?", key, key[:-1] + b"0")):  # "0" follows "/"
            return found
        is_absolute = re.match(r"/|~/|[A-Za-z]:/|file:/", written)
        shortest = 1 if is_absolute or parts[:1] == [self._root.resolve().name] else 2
        tails = (parts[start:] for start in range(1, len(parts) - shortest + 1))
        return next(filter(None, (self._paths("key = ?", _key(tail)) for tail in tails)), [])

    def _paths(self, condition: str, *keys: bytes) -> list[str]:
        rows = self._index.execute(f"SELECT path FROM files WHERE {condition} LIMIT {MAX_MATCHES}", keys)
        return [os.fsdecode(path) for (path,) in rows]

    @cached_property
    def _index(self) -> sqlite3.Connection:
        """Every file by its reversed path, in a temporary database, so that any number takes the same memory."""
        index = sqlite3.connect("")
        index.execute("CREATE TABLE files (key, path)")
        index.executemany("INSERT INTO files VALUES (?, ?)", self._keyed_files())
        index.execute("CREATE INDEX by_key ON files (key)")
        return index

    def _keyed_files(self) -> Iterator[tuple[bytes, bytes]]:
        for file in files_below(self._root, may_skip=True):
            *folders, name = (path := file.relative_to(self._root)).parts
            stem = Path(name.removesuffix(".gz")).stem
            for spelling in (name, stem) if name.lower().endswith(IMAGE_SUFFIXES) else (name,):
                yield _key([*folders, spelling]), os.fsencode(path)


def _key(parts: list[str]) -> bytes:
    """The parts from last to first, so that the paths that end alike are neighbours."""
    text = os.fsencode("".join(f"{part}/" for part in reversed(parts))).decode(errors="surrogateescape")
    return unicodedata.normalize("NFC", text).casefold().encode(errors="surrogateescape")
