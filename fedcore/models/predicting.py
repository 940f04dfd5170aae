"""A classifier's probabilities for image files."""

from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fedcore.data.folders import files_below, read_image
from fedcore.data.images import UnreadableImageError
from fedcore.errors import InputError
from fedcore.models.classifier import Classifier

AT_ONCE = 32


class Photo(NamedTuple):
    path: Path
    digest: str
    pixels: np.ndarray


def image_files(inputs: list[Path]) -> list[Path]:
    """A folder stands for all the files below it."""
    files = []
    for path in inputs:
        if not path.exists():
            raise InputError(f"{path} does not exist. Give image files, or folders of them.")
        found = list(files_below(path)) if path.is_dir() else [path]
        if not found:
            raise InputError(f"{path} holds no files. Give image files, or folders of them.")
        files += found
    return files


def readable(files: list[Path], refuse: Callable[[Path, UnreadableImageError], None]) -> Iterator[Photo]:
    for path in files:
        try:
            yield Photo(path, *read_image(path))
        except UnreadableImageError as error:
            refuse(path, error)


def predict(model: Classifier, photos: Iterable[Photo]) -> Iterator[tuple[Path, dict[str, float]]]:
    """Each photo's probability for each of the run's classes."""
    import torch

    from fedcore.models.networks import network_of

    card, network = model.card, network_of(model)
    framed = ((photo.path, card.framing(photo.pixels)) for photo in photos)
    while batch := list(islice(framed, AT_ONCE)):
        paths, images = zip(*batch, strict=True)
        chances = torch.from_numpy(network.logits(np.array(images))[:, card.outputs]).softmax(dim=1)
        for path, row in zip(paths, chances.tolist(), strict=True):
            yield path, dict(zip(card.classes, row, strict=True))
