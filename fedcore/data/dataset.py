"""Serves the images or texts of a frozen manifest."""

import hashlib
import json
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np

from fedcore.data.arrays import load_arrays, row_digest
from fedcore.data.framing import Framing
from fedcore.data.images import decode, from_array
from fedcore.data.labels import texts_by_digest
from fedcore.data.manifest import Example, Manifest, Split
from fedcore.data.naming import spelt_as
from fedcore.data.tokenising import Tokenising
from fedcore.errors import DataError, InputError
from fedcore.files import replacing, write_whole

MANIFEST = "manifest.json"


def freeze(manifest: Manifest, folder: Path) -> None:
    write_whole(folder / MANIFEST, json.dumps(manifest.model_dump()))  # json, as file names need not be Unicode


class Dataset:
    """A site's data as one run sees it. `folder` holds the frozen manifest and what is derived from the images."""

    def __init__(self, folder: Path) -> None:
        self.manifest = Manifest.model_validate(json.loads((folder / MANIFEST).read_text()))
        self._folder, self.labels = folder, {example.label for example in self.manifest.examples}

    def examples(self, *splits: Split, classes: Sequence[str] | None = None) -> list[Example]:
        """With `classes`, only theirs, and labelled in their spelling."""
        names = spelt_as(self.labels, self.labels if classes is None else classes)
        found = (e for e in self.manifest.examples if e.split in splits and e.label in names)
        return [e if names[e.label] == e.label else e._replace(label=names[e.label]) for e in found]

    def labelled(
        self, split: Split, classes: Sequence[str], how: Framing | Tokenising
    ) -> tuple[np.ndarray, np.ndarray]:
        """The examples of `classes` as a model takes them, and their indices in it."""
        index = {name: position for position, name in enumerate(classes)}
        examples = self.examples(split, classes=classes)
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
        root, camera, *_ = self.manifest.origins[example.origin]
        pixels = _unchanged(Path(root), example)
        return camera(pixels) if camera else pixels

    def text(self, example: Example) -> str:
        root, _, columns, encoding = self.manifest.origins[example.origin]
        try:
            return texts_by_digest(Path(root), Path(root).stat().st_mtime_ns, columns, encoding)[example.digest]
        except (OSError, KeyError):
            raise _changed(Path(root)) from None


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
