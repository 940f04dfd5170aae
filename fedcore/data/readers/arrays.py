"""Lists an .npz file of images and labels, as MedMNIST and Keras write them."""

import hashlib
import math
import zipfile
from collections.abc import Iterator
from functools import lru_cache
from itertools import compress
from pathlib import Path

import numpy as np

from fedcore.core.errors import DataError, listing
from fedcore.core.text import text_in
from fedcore.data.class_names import class_name
from fedcore.data.manifest import SPLITS, Entry, Listing, Split
from fedcore.data.targets import joined

PAIRS: list[tuple[str, str, Split]] = [
    *((f"{split}_images", f"{split}_labels", split) for split in SPLITS),
    *((f"x_{split}", f"y_{split}", split) for split in SPLITS),
    ("images", "labels", "train"),
]


def list_arrays(path: Path) -> Listing:
    arrays = load_arrays(path)
    pairs = [pair for pair in PAIRS if pair[0] in arrays]
    if not pairs:
        raise DataError(
            f"{path} holds {listing(arrays) or 'no arrays'}. Name the arrays train_images and train_labels "
            "(val_ and test_ are optional), or images and labels."
        )
    entries = (entry for pair in pairs for entry in _entries(path, arrays, *pair))
    note = f"The images are the rows of {listing(images for images, _, _ in pairs)} in {path.name}."
    has_several = any(_has_several(arrays.get(labels)) for _, labels, _ in pairs)
    return Listing([path], entries, task="multilabel" if has_several else "multiclass", notes=[note])


def _has_several(labels: np.ndarray | None) -> bool:
    """Whether an array has a column for each label, and a row with several of them or with none."""
    if labels is None or labels.ndim != 2 or labels.shape[1] == 1:
        return False
    return bool((np.count_nonzero(labels, axis=1) != 1).any())


def _entries(path: Path, arrays: dict[str, np.ndarray], images: str, labels: str, split: Split) -> Iterator[Entry]:
    _check_images(path, images, arrays[images])
    given = arrays.get(labels)
    if given is None or given.ndim not in (1, 2) or len(given) != len(arrays[images]):
        raise DataError(f"{path} needs an array {labels} with one label for each of the rows of {images}.")
    if given.ndim == 2 and given.shape[1] != 1:
        if given.dtype.kind not in "iubf" or not np.isin(given, (0, 1)).all():
            raise DataError(f"{path}: {labels} has a column for each label, and holds more than 1s and 0s.")
        columns = _label_names(path, np.arange(given.shape[1]))
        names = [joined(compress(columns, row)) for row in given.tolist()]
    else:
        names = _label_names(path, given.ravel())
    may_have_none = _has_several(given)
    for row, label in enumerate(names):
        pixels, fault = arrays[images][row], None if label or may_have_none else "its label is empty"
        yield Entry(
            images, label, split, fault, row, row_digest(pixels), place=f"{images}[{row}]", side=min(pixels.shape[:2])
        )


def load_arrays(path: Path) -> dict[str, np.ndarray]:
    try:
        return _load(path, path.stat().st_mtime_ns)
    except MemoryError:
        raise DataError(
            f"{path} is too large for this machine's memory. Save its images as files in class folders."
        ) from None
    except DataError:
        raise
    except Exception as error:  # zip, its decompressors and numpy's header parser each have their own ways to fail
        reason = "it holds Python objects, which are never unpickled" if "Object arrays" in str(error) else None
        reason = reason or getattr(error, "strerror", None) or "it is damaged, or of another kind"
        raise DataError(f"Cannot read {path}: {reason}. Save plain arrays with numpy.savez.") from None


def row_digest(pixels: np.ndarray) -> str:
    return hashlib.sha256(repr(pixels.shape).encode() + pixels.tobytes()).hexdigest()


@lru_cache(maxsize=4)  # simulated sites share one file
def _load(path: Path, _modified: int) -> dict[str, np.ndarray]:
    with zipfile.ZipFile(path) as archive:
        members = [member for member in archive.infolist() if not member.is_dir()]
        arrays = {member.filename.removesuffix(".npy"): _read_member(path, archive, member) for member in members}
    if arrays and all(array is None for array in arrays.values()):
        raise DataError(f"{path} is a zip of {listing(arrays, 3)}, and not of arrays. Unzip it, and give its folder.")
    return {name: array for name, array in arrays.items() if array is not None}


def _read_member(path: Path, archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> np.ndarray | None:
    """An archive's array, or None for another member. The header is checked against its size before allocating."""
    formats = np.lib.format
    with archive.open(member) as stream:
        if stream.read(len(formats.MAGIC_PREFIX)) != formats.MAGIC_PREFIX:
            return None
        stream.seek(0)
        is_first = formats.read_magic(stream) == (1, 0)
        shape, _, dtype = (formats.read_array_header_1_0 if is_first else formats.read_array_header_2_0)(stream)
        if not dtype.hasobject and math.prod(shape) * max(1, dtype.itemsize) > member.file_size:
            raise DataError(
                f"{path} is damaged: {member.filename} declares {dtype} of shape {shape}, and has only "
                f"{member.file_size:,} bytes. Save it again with numpy.savez."
            )
        stream.seek(0)
        return formats.read_array(stream, allow_pickle=False)


def _check_images(path: Path, name: str, images: np.ndarray) -> None:
    shaped = images.ndim == 3 or (images.ndim == 4 and images.shape[3] in (1, 3, 4))
    if images.dtype != np.uint8 or not shaped or 0 in images.shape[1:]:
        raise DataError(
            f"{path}: {name} is {images.dtype} of shape {images.shape}. Save images as uint8 from 0 to 255, "
            "shaped (images, height, width) or (images, height, width, 3)."
        )


def _label_names(path: Path, labels: np.ndarray) -> list[str]:
    if labels.dtype.kind == "U":
        return [class_name(label) for label in labels.tolist()]
    if labels.dtype.kind == "S":
        return [class_name(label.decode(errors="replace")) for label in labels.tolist()]
    if labels.dtype.kind not in "iub" and not (
        labels.dtype.kind == "f" and (np.abs(labels) < 2**31).all() and not (labels % 1).any()
    ):
        raise DataError(f"{path} has labels of type {labels.dtype}. Save them as whole numbers or as text.")
    numbers = labels.astype(np.int64).tolist()
    if not (legend := path.with_name("classes.txt")).is_file():
        return [str(number) for number in numbers]
    names = [class_name(line) for line in text_in(legend).splitlines()]
    if unnamed := [number for number in numbers if not 0 <= number < len(names) or not names[number]]:
        raise DataError(f"{legend} has no name for label {unnamed[0]}. Its first line names label 0, and so on.")
    return [names[number] for number in numbers]
