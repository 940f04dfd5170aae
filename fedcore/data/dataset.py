"""Serves the images, volumes, masks or texts of a frozen manifest."""

import copy
import hashlib
import shutil
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from PIL import Image
from pydantic import ValidationError

from fedcore.core.errors import DamagedFileError, DataError, InputError
from fedcore.core.files import DIGEST, file_digest, json_with_digest, read_checked_json, replacing, write_whole
from fedcore.data.class_names import spelt_as
from fedcore.data.intensity import DeepImage, IntensityScale
from fedcore.data.manifest import Example, Manifest, Origin, Split, uniform
from fedcore.data.preprocessing import ResizeCrop, Tokenize
from fedcore.data.raster import Raster
from fedcore.data.readers.arrays import load_arrays, row_digest
from fedcore.data.readers.decoding import Decoded, UnreadableImageError
from fedcore.data.readers.images import decoded, from_array
from fedcore.data.readers.label_maps import read_label_map
from fedcore.data.readers.label_tables import texts_by_digest
from fedcore.data.readers.torch_datasets import is_torch_dataset, item_at
from fedcore.data.readers.volumes import is_volume, read_volume
from fedcore.data.resampling import Content, Resample, nearest
from fedcore.data.targets import labels_in, renamed_label

MANIFEST, RESPLIT = "manifest.json", "resplit"
DECODER_VERSION = 2  # in cache keys. Raise it when a DICOM, TIFF or deep file is decoded to other pixels.
PHOTOS = (".jpg", ".jpeg", ".png", ".webp", ".bmp")
Preprocessor = ResizeCrop | Resample | Tokenize


class DamagedManifestError(DataError):
    pass


def freeze(manifest: Manifest, folder: Path) -> None:
    """Writes a run's manifest, and deletes the arrays that were derived from an earlier one."""
    for derived in folder.glob("*.npy"):
        derived.unlink()
    shutil.rmtree(folder / RESPLIT, ignore_errors=True)
    write_whole(folder / MANIFEST, json_with_digest(manifest.model_dump()))


@contextmanager
def temporary_dataset(manifest: Manifest) -> Iterator["Dataset"]:
    """Serves a manifest outside any run."""
    with TemporaryDirectory() as folder:
        freeze(manifest, Path(folder))
        yield Dataset(Path(folder))


def read_manifest(folder: Path) -> Manifest:
    try:
        fields = read_checked_json(folder / MANIFEST)
        return Manifest.model_validate({name: value for name, value in fields.items() if name != DIGEST})
    except (DamagedFileError, ValidationError):
        raise DamagedManifestError(f"{folder / MANIFEST} is damaged.") from None


class Rows:
    """Arrays of one shape, indexed as one array. Each is read when it is needed, so any number take the same memory."""

    def __init__(self, examples: Sequence[Example], read: Callable[[Example], np.ndarray]) -> None:
        self._examples, self._read = examples, read

    def __len__(self) -> int:
        return len(self._examples)

    def __getitem__(self, rows: np.ndarray | slice) -> np.ndarray:
        return np.array([self._read(self._examples[row]) for row in np.arange(len(self))[rows]])


class Dataset:
    """A site's data as one run sees it. `folder` holds the frozen manifest and what is derived from the images."""

    def __init__(self, folder: Path) -> None:
        self.manifest = read_manifest(folder)
        self._folder, self.labels = folder, self.manifest.classes()
        self._verified: dict[Path, tuple[int, ...]] = {}  # each array's file as it stood when its digest was checked
        self.scale: IntensityScale | None = None  # with which `image` reads deep images

    def scaled(self, scale: IntensityScale | None) -> "Dataset":
        """A view of the same data that reads deep images with this scale."""
        view = copy.copy(self)
        view.scale = scale
        return view

    def split_as(self, manifest: Manifest, name: str) -> "Dataset":
        """A view of the same files in other splits. It deletes the arrays of any earlier such view."""
        view = copy.copy(self)
        view.manifest, view.labels, view._folder = manifest, manifest.classes(), self._folder / RESPLIT / name
        for other in set(view._folder.parent.glob("*")) - {view._folder}:
            shutil.rmtree(other)
        return view

    def examples(self, *splits: Split, classes: Sequence[str] | None = None) -> list[Example]:
        """The examples of these splits. With `classes`, they are `relabelled`."""
        return self.relabelled((example for example in self.manifest.examples if example.split in splits), classes)

    def relabelled(self, examples: Iterable[Example], classes: Sequence[str] | None) -> list[Example]:
        """The examples that have one of `classes`, in that spelling. Of several labels, each keeps those among them."""
        examples, task = list(examples), self.manifest.task
        if classes is None:
            return examples
        written = {example.label for example in examples}
        names = spelt_as({name for label in written for name in labels_in(label, task)}, classes)
        labels = {label: new for label in written if (new := renamed_label(label, names, task)) is not None}
        kept = (example for example in examples if example.label in labels)
        return [one if labels[one.label] == one.label else one._replace(label=labels[one.label]) for one in kept]

    def having(self, name: str, *splits: Split) -> list[Example]:
        """The examples of one class or label, each labelled with that alone."""
        return [example for example in self.examples(*splits, classes=[name]) if example.label]

    def by_class(self, classes: Sequence[str], *splits: Split) -> list[list[Example]]:
        """The examples of each class. An example with several labels goes to just one, chosen by its digest."""
        found: dict[str, list[Example]] = {name: [] for name in classes}
        for example in self.examples(*splits, classes=classes):
            if own := labels_in(example.label, self.manifest.task):
                name = own[int(len(own) * uniform(example.digest, "label"))]
                found[name].append(example._replace(label=name))
        return list(found.values())

    def labelled(
        self, split: Split, classes: Sequence[str], how: Preprocessor
    ) -> tuple[np.ndarray | Rows, list[Example]]:
        """The preprocessed examples of `classes`, and the examples themselves."""
        examples = self.examples(split, classes=classes)
        if isinstance(how, Resample):
            return Rows(examples, lambda one: self._kept(one, how, lambda: self.prepared(one, how))), examples
        rows = self.stored([split, classes, how], len(examples), (self.prepared(example, how) for example in examples))
        return rows, examples

    def prepared(self, example: Example, how: Preprocessor) -> np.ndarray:
        """One example after preprocessing."""
        if isinstance(how, Tokenize) != self.manifest.has_texts:
            raise InputError("Its dataset is not of the kind that the model reads: one has texts, the other images.")
        if isinstance(how, Tokenize):
            return how(self.text(example))
        data = self.scaled(how.scale)
        return how(data.content(example)) if isinstance(how, Resample) else how(data.image(example))

    def outlined(self, example: Example, classes: Sequence[str], how: Resample) -> np.ndarray:
        """The example on its working grid, with its `outline` as one more channel."""

        def together() -> np.ndarray:
            image = how.on_grid(self.scaled(how.scale).content(example))
            return np.concatenate([image, nearest(self.outline(example, classes), image.shape[:-1])[..., None]], -1)

        return self._kept(example, [example.mask_digest, classes, how], together)

    def outline(self, example: Example, classes: Sequence[str]) -> np.ndarray:
        """The mask to predict, upright and on its own grid: 0 for the background, and the `classes` from 1."""
        origin = self.manifest.origins[example.origin]
        path, shared = Path(origin.root, example.mask or ""), spelt_as(dict(origin.structures).values(), classes)
        with suppress(UnreadableImageError):
            mask = read_label_map(path) if example.row is None else item_at(Path(origin.root), example.row).mask
            if mask.digest == example.mask_digest:
                return mask.indices({own: shared.get(name, "") for own, name in origin.structures}, classes)
        raise _changed(path)

    def _kept(self, example: Example, key: object, make: Callable[[], np.ndarray]) -> np.ndarray:
        """One example's array, made once for the run and stored in a file of its own."""
        return np.array(self.stored([self.pixel_key(example), example.origin, key], 1, (make() for _ in range(1)))[0])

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

    def content(self, example: Example) -> Content:
        """The raster, or the image as (height, width, 3) bytes. It raises DataError if its file has changed."""
        origin = self.manifest.origins[example.origin]
        content = _unchanged(origin, example).content(self.scale)
        if origin.camera and isinstance(content, Raster):
            raise InputError("--split feature is for images in colour or grey. Choose another split.")
        return origin.camera(content) if origin.camera and isinstance(content, np.ndarray) else content

    def image(self, example: Example) -> np.ndarray:
        """The image as (height, width, 3) bytes, or a picture of the raster."""
        content = self.content(example)
        return content.as_rgb(self.scale) if isinstance(content, Raster) else content

    def mask(self, example: Example, framing: ResizeCrop, side: int) -> np.ndarray | None:
        """The mask over the part that the model sees, as (side, side). None if there is none that can be read."""
        if example.mask is None:
            return None
        try:
            content = Path(self.manifest.origins[example.origin].root, example.mask).read_bytes()
            image = decoded(content, is_mask=True).as_rgb()
        except (OSError, UnreadableImageError):
            return None
        values = framing.seen(image).max(axis=2)
        is_inside = values >= max(1, int(values.max()) // 4)  # above a JPEG's ringing, and yet labels 1, 2 and 3 count
        shares = Image.fromarray(is_inside.astype(np.float32)).resize((side, side), Image.Resampling.BOX)
        return np.asarray(shares) >= 0.5

    def deep_image(self, example: Example) -> DeepImage | None:
        """The image in its own units, or None if it needs no intensity scale."""
        image = _unchanged(self.manifest.origins[example.origin], example).image
        if isinstance(image, Raster):
            return DeepImage(image.without_padding()) if image.has_absolute_values else None
        return image if isinstance(image, DeepImage) else None

    def pixel_key(self, example: Example) -> str:
        """A cache key that is equal for two examples, in any two runs, only if `image` gives them the same pixels."""
        look, frames = self.manifest.pixel_key(example), self.manifest.origins[example.origin].frames
        is_photo = example.row is not None or example.file.lower().endswith(PHOTOS)
        if is_photo and not (frames or self.scale or self.manifest.has_deep_images):
            return look
        return f"{look} {DECODER_VERSION} {frames} {self.scale}"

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
        if example.row is None and is_volume(root / example.file):
            digest, volume = read_volume(root / example.file)
            if digest == example.digest:
                return volume
        elif example.row is None:
            content = (root / example.file).read_bytes()
            if hashlib.sha256(content).hexdigest() == example.digest:
                return decoded(content, origin.frames)
        elif is_torch_dataset(root):
            if (item := item_at(root, example.row)).digest == example.digest:
                return item.image
        elif row_digest(pixels := load_arrays(root)[example.file][example.row]) == example.digest:
            return Decoded(from_array(pixels))
    except UnreadableImageError as error:  # it was read when the run began, perhaps by an earlier version
        raise DataError(f"Cannot use {root / example.file}: {error}.") from None
    except (OSError, LookupError):
        pass
    raise _changed(root / example.file if example.row is None else root)


def _changed(path: Path) -> DataError:
    return DataError(f"{path} has changed or gone since the run began. Put it back, or start a new run.")
