"""Finds out what a path holds, and serves the images or texts of a frozen manifest."""

import hashlib
import json
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path

import numpy as np

from fedcore.data import tables
from fedcore.data.arrays import load_arrays, row_digest, scan_arrays
from fedcore.data.folders import scan_folders, visible
from fedcore.data.framing import Framing
from fedcore.data.images import decode, from_array
from fedcore.data.manifest import Example, Manifest, Progress, Split
from fedcore.data.tokenising import Tokenising
from fedcore.errors import DataError, InputError, listing
from fedcore.files import replacing, write_whole

MANIFEST = "manifest.json"
LAYOUT = "Give a folder of class folders (cat/1.jpg, dog/2.jpg), an .npz file, or a CSV or TSV table of texts."


def scan(path: Path, classes: Collection[str] | None = None, progress: Progress = lambda done, total: None) -> Manifest:
    """Reads every image once. With `classes`, the other classes are left unread."""
    if not path.exists():
        raise DataError(f"{path} does not exist. {LAYOUT}")
    if path.is_dir():
        entries = visible(path)
        archives = [entry for entry in entries if entry.suffix.lower() == ".npz"]
        archives = archives or [entry for entry in entries if entry.suffix.lower() in tables.SUFFIXES]
        if len(archives) == 1 and not any(entry.is_dir() for entry in entries):
            return scan(archives[0], classes)
        manifest = scan_folders(path, classes, progress)
    elif path.suffix.lower() == ".npz":
        manifest = scan_arrays(path, classes)
    elif path.suffix.lower() in tables.SUFFIXES:
        manifest = tables.scan_table(path, classes)
    else:
        raise DataError(f"{path} is neither a folder nor an .npz file nor a table. {LAYOUT}")
    if not manifest.examples:
        among = f" of the classes {listing(classes)} (see spec.classes)" if classes else ""
        example = "".join(f" {file} was skipped: {reason}." for file, reason in manifest.skipped[:1])
        raise DataError(
            f"{path} holds no usable {'texts' if manifest.has_texts else 'images'}{among}.{example} {LAYOUT}"
        )
    return manifest


def freeze(manifest: Manifest, folder: Path) -> None:
    write_whole(folder / MANIFEST, json.dumps(manifest.model_dump()))  # json, as file names need not be Unicode


class Dataset:
    """A site's data as one run sees it. `folder` holds the frozen manifest and what is derived from the images."""

    def __init__(self, folder: Path) -> None:
        self.manifest = Manifest.model_validate(json.loads((folder / MANIFEST).read_text()))
        self._folder = folder

    def examples(self, *splits: Split, label: str | None = None) -> list[Example]:
        return [e for e in self.manifest.examples if e.split in splits and label in (None, e.label)]

    def labelled(
        self, split: Split, classes: Sequence[str], how: Framing | Tokenising
    ) -> tuple[np.ndarray, np.ndarray]:
        """The examples of `classes` as a model takes them, and their indices in it."""
        index = {name: position for position, name in enumerate(classes)}
        examples = [example for example in self.examples(split) if example.label in index]
        rows = self.stored([split, classes, how], len(examples), (self.prepared(example, how) for example in examples))
        return rows, np.array([index[example.label] for example in examples], np.int64)

    def prepared(self, example: Example, how: Framing | Tokenising) -> np.ndarray:
        if isinstance(how, Tokenising) != self.manifest.has_texts:
            raise InputError("Its dataset is not of the kind that the model reads: one has texts, the other images.")
        return how(self.text(example)) if isinstance(how, Tokenising) else how(self.image(example))

    def stored(self, key: object, count: int, rows: Iterable[np.ndarray]) -> np.ndarray:
        """`count` rows as one array. They are made once for the run and mapped from disk, so that any number fits."""
        if not count:
            return np.empty(0)
        path = self._folder / f"{hashlib.sha256(repr(key).encode()).hexdigest()[:32]}.npy"
        if not path.exists():
            with replacing(path) as draft, draft.open("wb") as sink:  # a full disk would kill a writer that maps it
                for row in rows:
                    if not sink.tell():
                        header = {"descr": row.dtype.str, "fortran_order": False, "shape": (count, *row.shape)}
                        np.lib.format.write_array_header_1_0(sink, header)
                    sink.write(row.tobytes())
        return np.load(path, mmap_mode="r")

    def image(self, example: Example) -> np.ndarray:
        """(height, width, 3) bytes, as they were when the run began."""
        root, camera = self.manifest.origins[example.origin]
        pixels = _unchanged(Path(root), example)
        return camera(pixels) if camera else pixels

    def text(self, example: Example) -> str:
        path, index = Path(self.manifest.origins[example.origin].root), example.row or 0
        for row in tables.rows_of(path, tables.TEXT, tables.LABEL)[index : index + 1]:
            if tables.text_digest(text := row.cells.get(tables.TEXT, "")) == example.digest:
                return text
        raise _changed(path)


def _unchanged(root: Path, example: Example) -> np.ndarray:
    try:
        if example.row is None:
            content = (root / example.file).read_bytes()
            if hashlib.sha256(content).hexdigest() == example.digest:
                return decode(content)
        elif row_digest(pixels := load_arrays(root)[example.file][example.row]) == example.digest:
            return from_array(pixels)
    except (OSError, LookupError):
        pass
    raise _changed(root / example.file if example.row is None else root)


def _changed(path: Path) -> DataError:
    return DataError(f"{path} has changed or gone since the run began. Put it back, or start a new run.")
