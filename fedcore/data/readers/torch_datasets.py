"""Reads a torch Dataset that the user's code holds or makes, as FILE.py:NAME or plugin:NAME.

An item is a pair of an image and its target, or a dict that has them as "image" and "label". It is read more than once,
and must be the same each time.
"""

import re
from collections.abc import Iterator, Mapping
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from fedcore.core import own_code
from fedcore.core.errors import DataError
from fedcore.data.class_names import class_name
from fedcore.data.manifest import Entry, Listing, split_named
from fedcore.data.raster import Raster
from fedcore.data.readers.arrays import row_digest
from fedcore.data.readers.bitmaps import from_pillow
from fedcore.data.readers.decoding import Decoded, UnreadableImageError
from fedcore.data.readers.images import from_array
from fedcore.data.readers.label_maps import LabelMap, label_map_of
from fedcore.data.targets import VALUE, Labelling, joined

ITEMS = "item"  # what stands for an example's file


class Item(NamedTuple):
    digest: str  # of the image
    image: Decoded
    target: np.ndarray
    more: Mapping[str, Any]  # a dict's other fields

    @property
    def mask(self) -> LabelMap:
        axes = self.image.image.values.ndim - 1 if isinstance(self.image.image, Raster) else 2
        codes = self.target[0] if self.target.ndim > axes and len(self.target) == 1 else self.target
        affine = self.image.image.affine if isinstance(self.image.image, Raster) else None
        return label_map_of(row_digest(codes), Raster(codes[..., None].astype(np.float32), affine))


def is_torch_dataset(path: Path) -> bool:
    return bool(own_code.reference_in(str(path)) or re.fullmatch(own_code.PACKAGED, path.name))


def list_items(path: Path) -> Listing:
    (dataset, _), first = _dataset(path := path.absolute()), item_at(path, 0)
    if item_at(path, 0).digest != first.digest:
        raise DataError(
            f"{path.name} gives another image each time that an item is read. Take the random transforms out of it, "
            "and name them as spec.train.transform."
        )
    task, names = _task_of(first.target), list(map(class_name, map(str, getattr(dataset, "classes", ()))))

    def entries() -> Iterator[Entry]:
        for row in range(len(dataset)):
            yield _entry(row, item_at(path, row), task, names)

    return Listing([path], entries(), task=task, notes=[f"The examples are the items of {path.name}."])


def item_at(path: Path, row: int) -> Item:
    dataset, file = _dataset(path)
    with own_code.in_own_code(file, "dataset"):
        item = dataset[row]
        image, target, more = (item["image"], item["label"], item) if isinstance(item, Mapping) else (*item[:2], {})
        try:
            found = Decoded(from_pillow(image) if isinstance(image, Image.Image) else _image_of(image))
        except UnreadableImageError as error:
            raise DataError(f"{path.name}, item {row}: {error}.") from None
        values = found.image if isinstance(found.image, np.ndarray) else found.image.values
        return Item(row_digest(values), found, np.asarray(target), more)


@lru_cache(maxsize=4)  # simulated sites share one
def _dataset(path: Path) -> tuple[Any, str]:
    """The user's Dataset, and the name of the file that defines it."""
    if (reference := own_code.reference_in(str(path))) and not Path(reference.file).is_file():
        raise DataError(f"{reference.file} does not exist.")
    found, file = own_code.find(str(reference or path.name), "dataset")
    with own_code.in_own_code(file, "dataset"):
        dataset = found() if isinstance(found, type) or not hasattr(found, "__getitem__") else found
        if not (hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__") and len(dataset)):
            raise DataError(f"{path.name} must be a torch Dataset with a length above 0, or a function that makes one.")
    return dataset, file


def _image_of(image: Any) -> np.ndarray | Raster:
    """An item's image as RGB bytes or a raster.

    A tensor has its channels first, as in torch. A numpy array of bytes has them last, as in Pillow.
    """
    values = np.asarray(image)
    if isinstance(image, np.ndarray) and values.dtype == np.uint8 and values.shape[2:] in ((), (1,), (3,), (4,)):
        return from_array(values)
    if values.ndim not in (2, 3, 4) or values.dtype.kind not in "iuf":
        raise UnreadableImageError(f"its image is {values.dtype} of shape {values.shape}; give a tensor or a PIL image")
    values = np.moveaxis(values[None] if values.ndim == 2 else values, 0, -1)
    if values.ndim == 4:
        return Raster(values.astype(np.float32), np.asarray(getattr(image, "affine", np.eye(4)), float))
    if values.shape[2] not in (1, 3):
        return Raster(values.astype(np.float32))
    if values.dtype != np.uint8 and not 0 <= values.min() <= values.max() <= 1:
        raise UnreadableImageError(
            "its values do not lie between 0 and 1; give any normalisation as spec.model.preprocessing instead"
        )
    return from_array(values if values.dtype == np.uint8 else np.rint(255 * values).astype(np.uint8))


def _task_of(target: np.ndarray) -> Labelling:
    if target.size == 1:
        return "regression" if target.dtype.kind == "f" else "multiclass"
    return "multilabel" if target.ndim == 1 else "segmentation"


def _entry(row: int, item: Item, task: Labelling, names: list[str]) -> Entry:
    def name_of(index: Any) -> str:
        return names[index] if isinstance(index, int) and 0 <= index < len(names) else class_name(str(index))

    patient, site = (None if item.more.get(key) is None else str(item.more[key]) for key in ("patient", "site"))
    split = split_named(str(item.more.get("split", "train")))
    entry = Entry(ITEMS, given=split or "train", row=row, patient=patient, site=site, place=f"item {row}")
    if not split:
        return entry._replace(fault="its split is not train, val or test")
    if _task_of(target := item.target) != task:
        return entry._replace(fault="its target is of another kind than the first item's")
    if task == "segmentation":
        return entry._replace(mask=ITEMS)
    if task == "regression":
        return entry._replace(
            label=VALUE, value=target.item(), fault=None if np.isfinite(target) else "it has no value"
        )
    return entry._replace(
        label=joined(map(name_of, np.flatnonzero(target).tolist())) if target.size > 1 else name_of(target.item())
    )
