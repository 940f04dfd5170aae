"""A classifier's probabilities for image files."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from fedcore.data.folders import files_below, read_image
from fedcore.data.images import UnreadableImageError
from fedcore.errors import InputError
from fedcore.models.classifier import Classifier

AT_ONCE = 32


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


def predict(model: Classifier, files: list[Path]) -> Iterator[tuple[Path, dict[str, float] | UnreadableImageError]]:
    """Each file's probability for each of the run's classes, or why it cannot be read."""
    import torch

    from fedcore.models.networks import network_of

    card, network = model.card, network_of(model)
    for start in range(0, len(files), AT_ONCE):
        readable, framed = [], []
        for path in files[start : start + AT_ONCE]:
            try:
                framed.append(card.framing(read_image(path)[1]))
                readable.append(path)
            except UnreadableImageError as error:
                yield path, error
        chances = torch.from_numpy(network.logits(np.array(framed))[:, card.outputs]).softmax(dim=1)
        for path, row in zip(readable, chances.tolist(), strict=True):
            yield path, dict(zip(card.classes, row, strict=True))
