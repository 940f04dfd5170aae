"""Serves the images or texts of a frozen manifest."""

import copy
import hashlib
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
from pydantic import ValidationError

from fedcore.core.errors import DamagedFileError, DataError, InputError
from fedcore.core.files import DIGEST, file_digest, json_with_digest, read_checked_json, replacing, write_whole
from fedcore.data.class_names import spelt_as
from fedcore.data.intensity import DeepImage, IntensityScale
from fedcore.data.manifest import Example, Manifest, Origin, Split
from fedcore.data.preprocessing import ResizeCrop, Tokenize
from fedcore.data.readers.arrays import load_arrays, row_digest
from fedcore.data.readers.decoding import Decoded, UnreadableImageError
from fedcore.data.readers.images import decoded, from_array
from fedcore.data.readers.label_tables import texts_by_digest

MANIFEST = "manifest.json"
READING = 2  # part of the cache's keys. Raise it when a DICOM, TIFF or deep file comes to give other pixels.
PHOTOS = (".jpg", ".jpeg", ".png", ".webp", ".bmp")


class DamagedManifestError(DataError):
    pass


def freeze(manifest: Manifest, folder: Path) -> None:
    """Writes a run's manifest, and deletes the arrays that were derived from an earlier one."""
    for derived in folder.glob("*.npy"):
        derived.unlink()
    write_whole(folder / MANIFEST, json_with_digest(manifest.model_dump()))


def read_manifest(folder: Path) -> Manifest:
    try:
        fields = read_checked_json(folder / MANIFEST)
        return Manifest.model_validate({name: value for name, value in fields.items() if name != DIGEST})
    except (DamagedFileError, ValidationError):
        raise DamagedManifestError(f"{folder / MANIFEST} is damaged.") from None


class Dataset:
    """A site's data as one run sees it. `folder` holds the frozen manifest and what is derived from the images."""

    def __init__(self, folder: Path) -> None:
        self.manifest = read_manifest(folder)
        self._folder, self.labels = folder, {example.label for example in self.manifest.examples}
        self._verified: dict[Path, tuple[int, ...]] = {}  # each array's file as it stood when its digest was checked
        self.scale: IntensityScale | None = None  # with which `image` reads deep images

    def scaled(self, scale: IntensityScale | None) -> "Dataset":
        """A view of the same data that reads deep images with this scale."""
        view = copy.copy(self)
        view.scale = scale
        return view

    def examples(self, *splits: Split, classes: Sequence[str] | None = None) -> list[Example]:
        """The examples of these splits. With `classes`, only those classes' examples, relabelled in that spelling."""
        names = spelt_as(self.labels, self.labels if classes is None else classes)
        found = (e for e in self.manifest.examples if e.split in splits and e.label in names)
        return [e if names[e.label] == e.label else e._replace(label=names[e.label]) for e in found]

    def labelled(
        self, split: Split, classes: Sequence[str], how: ResizeCrop | Tokenize
    ) -> tuple[np.ndarray, np.ndarray]:
        """The preprocessed examples of `classes`, and each one's index in `classes`."""
        index = {name: position for position, name in enumerate(classes)}
        examples = self.examples(split, classes=classes)
        rows = self.stored([split, classes, how], len(examples), (self.prepared(example, how) for example in examples))
        return rows, np.array([index[example.label] for example in examples], np.int64)

    def prepared(self, example: Example, how: ResizeCrop | Tokenize) -> np.ndarray:
        if isinstance(how, Tokenize) != self.manifest.has_texts:
            raise InputError("Its dataset is not of the kind that the model reads: one has texts, the other images.")
        return how(self.text(example)) if isinstance(how, Tokenize) else how(self.scaled(how.scale).image(example))

    def stored(self, key: object, count: int, rows: Iterable[np.ndarray]) -> np.ndarray:
        """`count` rows as one array. It is built once for the run and memory-mapped, so that any number fits."""
        if not count:
            return np.empty(0)
        path = self._folder / f"{hashlib.sha256(repr(key).encode()).hexdigest()[:32]}.npy"
        if not self._is_sound(path):
            _write_rows(path, count, rows)
            self._verified[path] = _stamp_of(path)
        return np.load(path, mmap_mode="r")

    def _is_sound(self, path: Path) -> bool:
        """Whether a file matches its digest. It is hashed once in each process, and again after any write to it."""
        try:
            if (stamp := _stamp_of(path)) != self._verified.get(path):
                if file_digest(path).encode() != path.with_suffix(f".{DIGEST}").read_bytes():
                    return False
                self._verified[path] = stamp
        except FileNotFoundError:
            return False
        return True

    def image(self, example: Example) -> np.ndarray:
        """The image as (height, width, 3) bytes. It raises DataError if the file has changed since the run began."""
        origin = self.manifest.origins[example.origin]
        pixels = _unchanged(origin, example).as_rgb(self.scale)
        return origin.camera(pixels) if origin.camera else pixels

    def deep_image(self, example: Example) -> DeepImage | None:
        """The image in its own units, or None if it needs no intensity scale."""
        image = _unchanged(self.manifest.origins[example.origin], example).image
        return image if isinstance(image, DeepImage) else None

    def look_of(self, example: Example) -> str:
        """A cache key that is equal for two examples, in any two runs, only if `image` gives them the same pixels."""
        look, frames = self.manifest.look_of(example), self.manifest.origins[example.origin].frames
        is_photo = example.row is not None or example.file.lower().endswith(PHOTOS)
        if is_photo and not (frames or self.scale or self.manifest.has_deep_images):
            return look
        return f"{look} {READING} {frames} {self.scale}"

    def text(self, example: Example) -> str:
        origin = self.manifest.origins[example.origin]
        try:
            return texts_by_digest(origin, Path(origin.root).stat().st_mtime_ns)[example.digest]
        except (OSError, KeyError):
            raise _changed(Path(origin.root)) from None


def _write_rows(path: Path, count: int, rows: Iterable[np.ndarray]) -> None:
    """Writes an .npy file and its digest. It is not memory-mapped, as a full disk would then kill the process."""
    with replacing(path, durable=False) as draft, draft.open("wb") as sink:
        for row in rows:
            if not sink.tell():
                header = {"descr": row.dtype.str, "fortran_order": False, "shape": (count, *row.shape)}
                np.lib.format.write_array_header_1_0(sink, header)
            sink.write(row.tobytes())
    write_whole(path.with_suffix(f".{DIGEST}"), file_digest(path), durable=False)


def _stamp_of(path: Path) -> tuple[int, ...]:
    return (status := path.stat()).st_ino, status.st_size, status.st_ctime_ns


def _unchanged(origin: Origin, example: Example) -> Decoded:
    root = Path(origin.root)
    try:
        if example.row is None:
            content = (root / example.file).read_bytes()
            if hashlib.sha256(content).hexdigest() == example.digest:
                return decoded(content, origin.frames)
        elif row_digest(pixels := load_arrays(root)[example.file][example.row]) == example.digest:
            return Decoded(from_array(pixels))
    except UnreadableImageError as error:  # it was read when the run began, perhaps by an earlier version
        raise DataError(f"Cannot use {root / example.file}: {error}.") from None
    except (OSError, LookupError):
        pass
    raise _changed(root / example.file if example.row is None else root)


def _changed(path: Path) -> DataError:
    return DataError(f"{path} has changed or gone since the run began. Put it back, or start a new run.")
