"""A classifier's probabilities for a user's inputs."""

from collections.abc import Iterable, Iterator
from itertools import islice

import numpy as np
import torch

from fedcore.models.classifier import Classifier, ModelConfig
from fedcore.models.inputs import Input
from fedcore.models.networks import network_of


def predict(model: Classifier, inputs: Iterable[Input]) -> Iterator[tuple[str, dict[str, float]]]:
    """Each input's name, and its probability for each of the run's classes."""
    card, network = model.card, network_of(model)
    for names, prepared in in_batches(card, inputs, 32):
        chances = torch.from_numpy(network.logits(prepared)[:, card.outputs]).softmax(dim=1)
        for name, row in zip(names, chances.tolist(), strict=True):
            yield name, dict(zip(card.classes, row, strict=True))


def in_batches(card: ModelConfig, inputs: Iterable[Input], size: int) -> Iterator[tuple[tuple[str, ...], np.ndarray]]:
    """Names, and the inputs as the model takes them."""
    prepared = ((one.name, card.preparation(one.content)) for one in inputs)  # type: ignore[arg-type]
    while batch := list(islice(prepared, size)):
        names, rows = zip(*batch, strict=True)
        yield names, np.array(rows)
