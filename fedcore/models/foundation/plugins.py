"""A user's own segmenter, filter or embedder: a function that an installed package offers under an entry point."""

from importlib.metadata import EntryPoint

import numpy as np

from fedcore.core.entry_points import entry_point
from fedcore.core.errors import InputError

CONTRACTS = {
    "segmenter": "take an image, and return booleans of (masks, height, width)",
    "filter": "take a list of images and a class's name, and return a number from 0 to 1 for each image",
    "embedder": "take a list of images, and return numbers of (images, features), not all 0 for any",
}


def is_plugin(name: str) -> bool:
    return name.startswith("plugin:")


def release_of(part: str, name: str) -> str:
    entry = _entry(part, name)
    return f"{entry.value} {entry.dist.version if entry.dist else ''}"


def segmented(name: str, image: np.ndarray) -> np.ndarray:
    masks = _call("segmenter", name, bool, image)
    is_valid = not masks.size or masks.shape[1:] == image.shape[:2]
    return _checked("segmenter", name, masks, is_valid).reshape(-1, *image.shape[:2])


def filtered(name: str, views: list[np.ndarray], label: str) -> np.ndarray:
    probabilities = _call("filter", name, float, views, label)
    is_valid = probabilities.shape == (len(views),) and all((probabilities >= 0) & (probabilities <= 1))
    return _checked("filter", name, probabilities, is_valid)


def embedded(name: str, views: list[np.ndarray]) -> np.ndarray:
    """The plug-in's embeddings of `views`, L2-normalised."""
    if not views:
        return np.empty((0, width_of(name)), np.float32)
    vectors = _call("embedder", name, np.float32, views)
    is_valid = vectors.ndim == 2 and len(vectors) == len(views) and np.isfinite(vectors).all()
    _checked("embedder", name, vectors, bool(is_valid and vectors.any(axis=1).all()))
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


def width_of(embedder: str) -> int:
    return embedded(embedder, [np.full((32, 32, 3), 128, np.uint8)]).shape[1]


def _entry(part: str, name: str) -> EntryPoint:
    return entry_point(f"fedcore.{part}s", name.removeprefix("plugin:"), "at every site")


def _call(part: str, name: str, dtype: type, *arguments: object) -> np.ndarray:
    entry = _entry(part, name)
    try:
        return np.asarray(entry.load()(*arguments), dtype)
    except Exception as error:  # it is anyone's code, and its message may quote a site's data
        raise InputError(f"The {part} {name} failed with {type(error).__name__}. It must {CONTRACTS[part]}.") from error


def _checked(part: str, name: str, result: np.ndarray, is_valid: bool) -> np.ndarray:
    if not is_valid:
        raise InputError(f"The {part} {name} gave an array of shape {result.shape}. It must {CONTRACTS[part]}.")
    return result
